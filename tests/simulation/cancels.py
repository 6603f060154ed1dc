"""A request that is given up, and a ticket that is spent. The desk gives both the same code."""

from pdkv.core.offers.offer import Terms
from pdkv.core.pulls.order import Named
from tests.simulation.pools import loads, offer_one
from tests.simulation.prefills import prompt_of, unknown_ticket
from tests.simulation.world import require

_TOKENS = 7


def check_cancels(fleet, prompt, requests):
    """`prompt` and the decode engines are healthy, and linked."""
    world, decode = fleet.world, fleet.decodes[0]

    def pull(request, ticket, name=None):
        results = []
        decode.pull(request, ticket, results.append, name)
        world.run(0.09)
        return results

    def begin_prefill(request):
        tables = prompt.take(request, _TOKENS)
        terms = Terms(str(request), tables, _TOKENS, 0, True, prompt.hybrid, name=str(request))
        prompt.enter(terms, prompt_of(request))

    request = next(requests)
    prompt.desk.step(begin_prefill, request)
    name = Named(str(request), prompt_of(request))
    results = pull(request, unknown_ticket(prompt.name, _TOKENS), name)
    prompt.desk.step(prompt.desk.node.desk.book.cancel, str(request))
    world.run(0.09)
    routine = [each.cancelled and not each.attempts for each in results]
    require(routine == [True] * len(decode.processes), "a cancel is no failure", results)

    request = next(requests)
    ticket = offer_one(fleet, prompt, request)
    require(loads(fleet, decode, request, ticket), "no hang", "after a cancel")
    results = pull(request, ticket)
    passed_off = [each for each in results if each.cancelled]
    require(results and not passed_off, "a spent ticket is no cancel", results)
