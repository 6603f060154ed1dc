"""Engines that both offer and pull, and what they count on once the fleet has become calm."""

import itertools

from pdkv.core.pulls.order import Order, Progress
from pdkv.wire.messages import Reader
from tests.simulation.device import BLOCKS
from tests.simulation.engines import DecodeEngine, PromptEngine
from tests.simulation.pools import loads, offer_one
from tests.simulation.world import require


class BothEngine(PromptEngine):
    """Its offers take the upper half of each device's blocks, and its `reader` the lower."""

    own_blocks = range(BLOCKS, 2 * BLOCKS)

    def __init__(self, world, name, shape, block_size, policy, lease, verify):
        self.reader = _Reader(self, world, name, shape, block_size, policy, verify)
        super().__init__(world, name, shape, block_size, policy, lease)
        self.reader.processes = self.ranks

    def boot_device(self, rank, role, address, path="auto"):
        device = super().boot_device(rank, "both", address, self.reader.path)
        self.reader.prepare(device.process)
        return device

    def start_rank(self, process):
        super().start_rank(process)
        process.node.start_puller(process.device.puller_config())


class _Reader(DecodeEngine):
    """The pulling side of a BothEngine, whose processes it shares."""

    def __init__(self, engine, *arguments):
        self.restart = engine.restart
        super().__init__(*arguments)

    def _boot(self, rank):
        return None


def _pull_from(fleet, engine, other, requests):
    request = next(requests)
    return loads(fleet, engine.reader, request, offer_one(fleet, other, request))


def _unlink(world, engine, other):
    for process in engine.ranks:
        process.spawn(lambda peers=process.node.puller.peers: peers.unlink([other.name]))
    world.run(0.3)


def check_both_ways(fleet, engines, requests):
    world, (first, second, _) = fleet.world, engines
    for engine, other in ((first, second), (second, first)):
        # This also finds any connection that is still to an earlier process at its address.
        require(_pull_from(fleet, engine, other, requests), "no hang", "after healing")
    for engine, other in itertools.product(fleet.decodes, fleet.prompts):
        for process in engine.processes:
            process.spawn(lambda p=process, at=other.name: p.node.puller.peers.unlink([at]))
    world.run(0.5)
    for engine in engines:
        for process in engine.ranks:
            require(not process.device.links, "no leak", "a link that nobody uses")

    # Each links to the other at the same moment.
    pairs = [(first, second), (second, first)]
    tickets = [(request := next(requests), offer_one(fleet, other, request)) for _, other in pairs]
    results = []
    for (engine, _), (request, ticket) in zip(pairs, tickets, strict=True):
        engine.reader.pull(request, ticket, results.append)
    world.run(0.15)
    clean = [result.ok and not result.attempts for result in results]
    wanted = len(first.ranks) + len(second.ranks)
    require(clean == [True] * wanted, "two that link at once both succeed", results)

    made = world.seen["linked"]
    _unlink(world, first, second)
    require(_pull_from(fleet, second, first, requests), "unlink() spares the other direction")
    require(world.seen["linked"] == made, "unlink() spares the other direction", "it linked again")
    require(_pull_from(fleet, first, second, requests), "a link that was kept serves again")
    _check_own_offer(fleet, first, second, requests)


def _check_own_offer(fleet, engine, other, requests):
    """A pull into the engine's own offer writes nothing. The device would notice if it did."""
    mine, theirs = next(requests), next(requests)
    my_ticket, ticket = offer_one(fleet, engine, mine), offer_one(fleet, other, theirs)
    tables, orders = engine.offers[str(mine)], []
    for rank, process in enumerate(engine.ranks):
        reader = Reader("mistaken", rank, len(engine.ranks), f"mistaken-{rank}")
        progress = Progress.start(process.device.layout.cache_groups, ticket.num_tokens, 0)
        orders.append(Order(ticket, reader, tables, progress, 3.0, nested=engine.hybrid))
        process.step(process.node.puller.pull, orders[-1], lambda _: None)
    fleet.world.run(0.01)
    require(all(order.mistake for order in orders), "no pull into a block on offer")
    require(loads(fleet, engine.reader, theirs, ticket), "a mistake spends no ticket")
    fleet.world.seen["mistake"] += 1
    other.ranks[0].step(other.ranks[0].node.discard, my_ticket)
