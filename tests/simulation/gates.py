"""In a calm fleet, a data port admits a reader just while its library dials."""

from pdkv.wire.messages import ADMISSION_SECONDS
from tests.simulation.world import require

_SLOWEST_CLOCK = 0.7


def check_gates(fleet, prompt):
    world, process = fleet.world, fleet.decodes[0].processes[0]
    peers, admission = process.node.puller.peers, ADMISSION_SECONDS / _SLOWEST_CLOCK + 0.1
    world.run(admission)
    require(not any(rank.device.gate.hosts for rank in prompt.ranks), "a data port admits a host")
    process.spawn(lambda: peers.unlink([prompt.name]))
    world.run(0.1)
    # The library dials long after it was asked to, as when other links are before this one.
    process.device.link_seconds = admission
    process.spawn(lambda: peers.link([prompt.name], atomic=True))
    world.run(admission * len(prompt.ranks) + 1)
    process.device.link_seconds = 0.0
