"""A decode engine of another model meets a fleet that has become calm."""

import dataclasses

from msgspec.structs import replace

from pdkv.core.links.mismatches import FORGET_AFTER
from pdkv.status import Status
from tests.simulation.pools import loads
from tests.simulation.world import Process, require


def check_mismatches(fleet, prompt, requests):
    """`prompt` and the last decode engine are healthy."""
    world, desk, decode = fleet.world, prompt.desk, fleet.decodes[-1]
    stranger = Process(world, "stranger", "decode", prompt.policy)
    config = decode.processes[0].device.puller_config()
    tensors = tuple(replace(each, dtype="float64") for each in config.layout.tensors)
    stranger.node.start_puller(
        dataclasses.replace(config, layout=replace(config.layout, tensors=tensors))
    )

    def complains(process):
        process.step(lambda: None)  # which brings its clock up to date
        return process.node.health().reason == "peer_incompatible"

    outcomes = []
    stranger.spawn(lambda: stranger.node.puller.peers.connect(desk.address), outcomes.append)
    world.run(0.01)
    refused = [outcome.status for outcome in outcomes] == [Status.CACHE_INCOMPATIBLE]
    require(refused and complains(stranger), "a mismatch shows", outcomes)
    if desk.old:  # it runs our code, and so would understand what the real one cannot
        require(not complains(desk), "nothing new goes to an old peer", "Mismatch")
        return
    require(complains(desk), "a mismatch shows", "not on the prompt side")
    world.seen["mismatch"] += 1

    request, tickets = next(requests), []
    prompt.offer(request, 7, 1, tickets.append)
    world.run(0.01)
    served = tickets and loads(fleet, decode, request, tickets[0])
    require(served, "a stranger fails no other's request", request)

    world.run(FORGET_AFTER / min(desk.rate, stranger.rate))
    require(not (complains(desk) or complains(stranger)), "a mismatch is forgotten")
