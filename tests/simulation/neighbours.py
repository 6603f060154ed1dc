"""What `pdkv status` counts on to find a fleet, checked in one that has become calm."""

from pdkv.core.watch import MISSES
from pdkv.wire.messages import Inspect
from tests.simulation.engines import SHAPES, DecodeEngine, PromptEngine
from tests.simulation.pools import loads, offer_one
from tests.simulation.world import Process, require


def check_neighbours(fleet, policy, requests):
    """A reader freezes until it is reaped, and a sibling's first introduction is lost."""
    world = fleet.world
    prompt = PromptEngine(world, "named", world.random.choice(list(SHAPES)), 4, policy, lease=1)
    decode = DecodeEngine(world, "found", "one device", 4, policy, "off")
    world.run(0.1)
    request = next(requests)
    require(loads(fleet, decode, request, offer_one(fleet, prompt, request)), "no hang", request)
    reader = decode.processes[0]

    def neighbours(process):
        return process.node._inspected(Inspect()).neighbours

    require(prompt.name in neighbours(reader), "a fleet is found", "from a decode engine")

    sibling = Process(world, "sibling", "prompt", policy)
    cut = frozenset((sibling.address, prompt.name))
    world.cuts.add(cut)
    sibling.step(sibling.node.neighbours.introduce_to, prompt.name)
    world.after(0.01, world.cuts.discard, cut)

    seconds = 2 * (MISSES + 2) * (policy.heartbeat + policy.call_timeout)
    reader.pause(seconds)
    world.run(seconds - 0.1)
    require(reader.address in neighbours(prompt.desk), "a fleet is found", "with a frozen reader")
    both_ways = sibling.address in neighbours(prompt.desk) and prompt.name in neighbours(sibling)
    require(both_ways, "a fleet is found", "with its siblings")
    world.seen["found"] += 1
