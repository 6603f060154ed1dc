"""Offers whose start is the start of another prompt, as a chat's last turn is of its next."""

from dataclasses import replace

from msgspec import structs

from pdkv.core.pulls.order import Named, Order, Partial
from pdkv.core.pulls.prefix import cut
from pdkv.wire.messages import Reader
from pdkv.wire.ticket import Ticket
from tests.simulation.caches import WINDOW
from tests.simulation.pools import loads
from tests.simulation.prefills import Prefill, unknown_ticket
from tests.simulation.turns import WEIGHTS, Turn, offered_prompt
from tests.simulation.world import Process, require

_OFFERED, _LENGTH = 22, 30  # tokens, in a calm fleet
_LIFETIME = 0.75  # which is between the two lengths of a lease


def chat(fleet, engine, request, num_tokens, *, grows):
    """One offer, and the turns that come for it: sooner, later, or never."""
    world, random = fleet.world, fleet.world.random
    terms = {"readers": 1}
    if random.random() < 0.6:
        terms = {"readers": None, "lifetime": random.choice((0.005, 0.05, 0.5, 2.0))}
    prompt = offered_prompt(request, num_tokens)

    def deliver(ticket):
        for _ in range(random.choice((0, 1, 1, 2, 3)) if ticket.shared else 1):
            turn = Turn.random(world, request, num_tokens)
            come = random.choice((_pull_partially,) * 4 + (_match_and_pull,) * 3 + (_forge,))
            decode, wait = random.choice(fleet.decodes), random.expovariate(100)
            world.after(wait, come, decode, request, ticket, turn)
            if ticket.lifetime and world.chance(0.25):  # at about the time of its reads
                wait += 0.002 + random.random() * 0.01
                world.after(wait, engine.desk.step, _give_back, engine, engine.desk, request)

    if not grows:
        attachment = b"%d" % request
        engine.offer(
            request, num_tokens, deliver=deliver, prompt=prompt, attachment=attachment, **terms
        )
    elif random.random() < 0.3:
        Prefill(engine, request, num_tokens, prompt=prompt, name=str(request))
        _pull_by_name(random.choice(fleet.decodes), engine, request, num_tokens)
    else:
        if random.random() < 0.5:
            terms["name"] = str(request)
        Prefill(engine, request, num_tokens, deliver, prompt, **terms)


def _give_back(engine, process, request):
    """The engine needs a kept prefix's blocks, now or soon."""
    world, book = engine.world, process.node.desk.book
    if not (offer := book.by_request.get(str(request))):
        return
    world.seen["revoked while it is read"] += bool(offer.readers.claims)
    end = world.random.choice((book.abort, book.abort, book.take_back, book.revoke))
    end(str(request))
    if end != book.revoke:
        require(str(request) not in engine.offers, "a kept prefix gives way at once", request)


def _pull_partially(decode, request, ticket, turn):
    decode.pull(request, ticket, turn=turn)


def _pull_by_name(decode, engine, request, num_tokens):
    turn = Turn.random(decode.world, request, num_tokens)
    if turn.agreeing < num_tokens:
        turn = replace(turn, stranger=True)
    decode.world.seen["partial pull by name"] += 1
    name = Named(str(request), turn.prompt)
    decode.pull(request, unknown_ticket(engine.name, num_tokens), None, name, turn=turn)


def _match_and_pull(decode, request, ticket, turn, on_result=None):
    def pull(found):
        if isinstance(found, Ticket):
            after = turn.with_ticket_for(found.num_tokens)
            decode.world.after(0, lambda: decode.pull(request, found, on_result, turn=after))

    decode.match(ticket, turn, decode.world.random.choice((0.05, 3.0)), pull)


def _forge(decode, request, ticket, turn):
    """Cut the ticket anywhere, and ask nobody."""
    num_tokens = decode.world.random.randint(1, turn.length)
    after = turn.with_ticket_for(num_tokens)
    decode.world.seen["forged", "wrongly" if after.stranger else "rightly"] += 1
    decode.pull(request, cut(ticket, turn.prompt, num_tokens), turn=after)


def check_chats(fleet, engine, decode, requests):
    """`engine` and `decode` are healthy, and linked."""
    _check_turns_for_a_lifetime(fleet, engine, decode, next(requests))
    _check_reader_at_the_end_of_a_lifetime(fleet, engine, decode, next(requests))
    _check_keeper_that_is_gone(fleet, engine, decode, next(requests))
    if not fleet.world.hybrid:
        _check_reader_with_a_window(fleet, engine, decode, next(requests))
    fleet.world.seen["lifetime"] += 1


def _keep(engine, request):
    """A kept prefix that has grown whole, and when it will end by the world's clock."""
    world, tickets = engine.world, []
    end = world.now + _LIFETIME / engine.desk.rate
    prompt = offered_prompt(request, _OFFERED)
    Prefill(engine, request, _OFFERED, tickets.append, prompt, readers=None, lifetime=_LIFETIME)
    world.run(0.2)
    return tickets[0], end


def _check_turns_for_a_lifetime(fleet, engine, decode, request):
    world, results = fleet.world, []
    ticket, end = _keep(engine, request)
    for parting in (world.random.randrange(_OFFERED), _LENGTH):
        turn = Turn.of(world, request, _OFFERED, _LENGTH, parting)
        require(loads(fleet, decode, request, ticket, turn), "a turn is served", parting)
    _match_and_pull(decode, request, ticket, turn, results.append)
    world.run(end - world.now - 0.001)
    served = [result.ok for result in results] == [True] * len(decode.processes)
    require(served, "a turn is served", results)
    require(str(request) in engine.offers, "a prefix lasts for its lifetime")
    world.run(0.002)
    require(str(request) not in engine.offers, "a prefix ends with its lifetime")


def _check_reader_at_the_end_of_a_lifetime(fleet, engine, decode, request):
    world, results, matches = fleet.world, [], []
    ticket, end = _keep(engine, request)
    turn = Turn.of(world, request, _OFFERED, _LENGTH, _LENGTH)
    world.run(end - world.now - 0.02)
    for rank in engine.ranks:
        rank.device.stalls_from, rank.device.stalls_until = 0, end + 0.005
    decode.pull(request, ticket, results.append, turn=turn)
    world.run(0.021)
    decode.match(ticket, turn, 1.0, matches.append)
    world.run(0.15)
    # It has the rest of its lease, which may be too short for a crowded staging area.
    slow = engine.lease / engine.desk.rate * min(each.rate for each in decode.processes)
    spared = [each.ok or each.seconds > slow for each in results] == [True] * len(decode.processes)
    require(spared, "a lifetime's end spares those who are reading", results)
    require(not isinstance(matches[0], Ticket), "no match after a lifetime")
    require(str(request) not in engine.offers, "no leak", "a prefix outlasts its last reader")


def _check_keeper_that_is_gone(fleet, engine, decode, request):
    world, results = fleet.world, []
    ticket, end = _keep(engine, request)
    Process(world, "gone", "decode", engine.policy).kill()
    ticket = structs.replace(ticket, address="gone")
    turn = Turn.of(world, request, _OFFERED, _LENGTH, _LENGTH)
    for _ in range(engine.policy.breaker_failures):
        decode.pull(request, ticket, results.append, turn=turn)
    world.run(max(end - world.now, 5))
    require(results and not any(each.ok for each in results), "no hang", results)
    for process in decode.processes:
        failing = process.node.puller.peers.breakers.failing()
        require("gone" not in failing, "a miss opens no breaker", failing)


def _check_reader_with_a_window(fleet, engine, decode, request):
    """Its window of the tokens that agree lies in other blocks than that of the whole offer."""
    world, results = fleet.world, []
    ticket, end = _keep(engine, request)
    device = decode.boot_device(0, "decode", f"{decode.name}/windowed")
    groups = (structs.replace(device.layout.cache_groups[0], window=WINDOW),)
    device.layout = structs.replace(device.layout, cache_groups=groups)
    device.process.node.start_puller(device.puller_config())

    wanted = Partial(Turn.of(world, request, _OFFERED, _LENGTH, _OFFERED - 1).prompt, 0)
    reader, tables = Reader("windowed", 0, 1, "windowed-0"), [list(range(_LENGTH))]
    progress = wanted.progress(groups, _OFFERED)
    order = Order(ticket, reader, tables, progress, 3.0, identity=WEIGHTS, partial=wanted)
    device.owners = dict.fromkeys(tables[0], reader.attempt)
    device.process.step(device.process.node.puller.pull, order, results.append)
    world.run(end - world.now + 0.001)
    ends = [(each.ok, each.loaded_tokens, each.nbytes) for each in results]
    require(ends == [(True, 0, 0)], "a window is all or nothing", results)
