"""Engines that freeze for long, several at once, in a fleet that has become calm."""

from tests.simulation.pools import loads, offer_one
from tests.simulation.world import require

_STALL = 8.0  # longer than any lease, than all of a pull's tries, and than a link or a rank is kept
_AT_ONCE = 0.3  # links and prices a link, and moves a few requests


def check_stalls(fleet, frozen, healthy, requests):
    """The `frozen` engines' pulls wait, nobody else's do, and all are served when they are back."""
    world, random = fleet.world, fleet.world.random
    thaw = world.now + _STALL
    patient, expected, unlucky = [], 0, []
    for prompt in frozen:
        request = next(requests)
        unlucky.append((request, offer_one(fleet, prompt, request)))
        tickets = []
        for decode in fleet.decodes:
            request = next(requests)
            tickets.append((decode, request, offer_one(fleet, prompt, request)))
        for decode, request, ticket in tickets:
            decode.pull(request, ticket, patient.append, timeout=2 * _STALL)
            expected += len(decode.processes)
        world.run(random.random() * 0.006)  # so the pulls are at any of their steps
        whole = random.random() < 0.5
        for process in prompt.processes if whole else [random.choice(prompt.processes)]:
            process.pause(thaw - world.now)
        world.seen["stalled", "engine" if whole else "process"] += 1

    for _ in range(healthy.policy.breaker_failures):
        for decode in fleet.decodes:
            request = next(requests)
            served = loads(fleet, decode, request, offer_one(fleet, healthy, request))
            require(served, "no hang", "a healthy peer's pull waits for frozen ones")
        # Some pulls give up meanwhile, which must not be held against the others.
        for request, ticket in unlucky:
            decode.pull(request, ticket, timeout=2.5 * healthy.policy.call_timeout)
        world.run(_STALL / 4)

    blamed = [each.node.stats().open_breakers for each in decode.processes]
    require(not any(blamed), "a silent peer opens no breaker")
    world.run(thaw - world.now + 0.002)
    failed = [result for result in patient if not result.ok]
    require(not failed, "a silent peer costs only time", failed)
    for prompt in frozen:
        request = next(requests)
        decode.pull(request, offer_one(fleet, prompt, request), patient.append)
        expected += len(decode.processes)
    world.run(_AT_ONCE)
    require(all(result.ok for result in patient), "a silent peer costs only time", patient)
    require(len(patient) == expected, "a peer that is back is served at once", len(patient))
