"""What engines in a pool count on, checked in a fleet that has become calm."""

from tests.simulation.world import Process, require

LINGER = 0.01


def offer_one(fleet, prompt, request, linger=0.0, readers=1):
    tickets = []
    prompt.offer(request, 7, readers, tickets.append, linger)
    fleet.world.run(0.01)
    return tickets[0]


def loads(fleet, decode, request, ticket, turn=None):
    results = []
    decode.pull(request, ticket, results.append, turn=turn)
    fleet.world.run(0.09)
    return [result.ok for result in results] == [True] * len(decode.processes)


def check_holds(fleet, prompt, requests):
    """`prompt` and the decode engines are healthy, and linked."""
    world, (first, second, _) = fleet.world, fleet.decodes
    holder, lease = second.processes[0], prompt.lease / prompt.desk.rate

    request = next(requests)
    ticket = offer_one(fleet, prompt, request, LINGER)
    holder.step(holder.node.hold, ticket)
    world.run(0.005)
    loaded = [loads(fleet, decode, request, ticket) for decode in (first, second)]
    require(all(loaded), "holds last", f"two samples: {loaded}")
    # A short lease is renewed meanwhile, and a renewal that the release overtakes is a new hold.
    world.run(0.05 if prompt.lease >= 1 else 0.05 + lease)
    require(str(request) not in prompt.offers, "no leak", "an offer lingers after its last reader")

    # Two requests wait on one engine. The first one's end leaves the second's hold.
    request = next(requests)
    ticket = offer_one(fleet, prompt, request, readers=2)
    for _ in range(2):
        holder.step(holder.node.hold, ticket)
    loaded = [loads(fleet, second, request, ticket)]
    world.run(2 * lease)
    loaded.append(loads(fleet, second, request, ticket))
    require(all(loaded), "holds last", f"two readers on one engine: {loaded}")
    require(str(request) not in prompt.offers, "no leak", "an offer outlasts its two readers")

    # A scheduler discards after its ranks have pulled, and a second engine has yet to come.
    request, scheduler = next(requests), Process(world, "scheduler", "decode", prompt.policy)
    ticket = offer_one(fleet, prompt, request, readers=2)
    first.pull(request, ticket)
    world.run(0.04)
    scheduler.step(scheduler.node.discard, ticket)
    world.run(0.005)
    require(loads(fleet, second, request, ticket), "holds last", "a scheduler's discard")

    # One engine lets go of an offer that another still waits for.
    request, quitter = next(requests), first.processes[0]
    ticket = offer_one(fleet, prompt, request)
    holder.step(holder.node.hold, ticket)
    world.run(0.005)
    quitter.step(quitter.node.discard, ticket)
    world.run(0.005)
    require(loads(fleet, second, request, ticket), "holds last", "another engine's discard")

    if prompt.lease >= 1 and holder.rate >= prompt.desk.rate:
        request = next(requests)
        holder.step(holder.node.hold, offer_one(fleet, prompt, request))
        world.run(0.005)
        cut = frozenset((holder.address, prompt.desk.address))
        world.cuts.add(cut)
        world.after(0.4 * lease, world.cuts.discard, cut)
        world.run(2 * lease)
        require(str(request) in prompt.offers, "holds last", "a short silence ended a hold")
