"""Engines behind one front, and their ranks' reports, in a fleet that has become calm."""

from types import SimpleNamespace

from pdkv.core.pulls.order import Named
from tests.simulation.prefills import Prefill, prompt_of, unknown_ticket
from tests.simulation.world import require


def check_front(fleet, front, behind, requests):
    """The first listing is lost, and the reader comes just before the second."""
    world, decode, results = fleet.world, fleet.decodes[0], []
    request = next(requests)
    behind.desk.step(behind.desk.node.list_at, front.name)
    name = Named(str(request), prompt_of(request))
    cut = frozenset((front.name, behind.name))
    world.cuts.add(cut)
    Prefill(behind, request, 7, name=str(request))
    offer = behind.desk.node.desk.book.by_request[str(request)]
    behind.desk.step(behind.desk.node.hold, offer.ticket)  # its lease may be short
    world.run(0.01)
    world.cuts.discard(cut)
    world.run((behind.policy.call_timeout + behind.policy.max_backoff) / behind.desk.rate - 0.1)
    decode.pull(request, unknown_ticket(front.name, 7), results.append, name)
    world.run(1)
    behind.desk.step(behind.desk.node.holds.let_go, offer.ticket)
    served = [result.ok for result in results] == [True] * len(decode.processes)
    require(served, "an offer is found at its front", results)
    require(not front.desk.node.stats().names_awaited, "no leak", "a question at a front")
    world.seen["front"] += 1


def check_reports(fleet, prompt):
    """A report waits for its event, and then outlasts a cut in the network."""
    if prompt.single:
        return
    world, rank, arrived = fleet.world, prompt.ranks[-1], prompt.desk.node.reports.arrived
    event = SimpleNamespace(passed=False)
    rank.spawn(lambda: rank.node.reports.send(rank.node.engine_desk, b"written", event))
    world.run(0.02)
    require(not arrived, "a report follows its writes", prompt.name)
    cut = frozenset((prompt.name, rank.address))
    world.cuts.add(cut)
    event.passed = True
    world.run(0.02)
    world.cuts.discard(cut)
    world.run(2 * prompt.policy.call_timeout / rank.rate + 0.1)
    require(set(arrived) == {b"written"}, "a report arrives", prompt.name)
    require(not rank.node.reports.on_their_way, "no leak", "a report")
    world.seen["report"] += 1
