"""What an operator counts on in `pdkv drain`, checked in a fleet that has become calm."""

from pdkv.core.service import Follower
from pdkv.wire.messages import Drain, Hello
from tests.simulation.pools import loads
from tests.simulation.world import Process, require


def check_drains(fleet, prompt, requests):
    """`prompt` and the decode engines are healthy, and linked."""
    world, decode = fleet.world, fleet.decodes[0]
    operator = Process(world, "operator", "visitor", prompt.policy)

    def ask(process, request):
        replies = []
        send = operator.runtime.requests.send
        operator.step(lambda: send(process.address, request).then(replies.append))
        world.run(0.005)
        return replies[0]

    def draining(process):
        return process.node.health().reason == "draining"

    sent = {}
    for process in (prompt.desk, *decode.processes):
        sent[process] = Drain(ask(process, Drain()).position, on=True)
        ask(process, sent[process])
        require(draining(process), "a drain shows", process.address)
        world.seen["drain"] += 1

    request, tickets = next(requests), []
    prompt.offer(request, 7, 1, tickets.append)
    world.run(0.01)
    served = tickets and loads(fleet, decode, request, tickets[0])
    require(served, "a drain fails no request", request)

    for process, drain in sent.items():
        ask(process, Drain(ask(process, drain).position, on=False))
        ask(process, drain)  # a copy that was delayed
        require(not draining(process), "a late drain changes nothing", "it was undone")
    process = decode.processes[0]
    decode.restart(process)
    world.run(0.6)
    ask(process, Hello())  # which finds that the old connection has closed
    ask(process, sent[process])
    require(not draining(decode.processes[0]), "a late drain changes nothing", "a successor")


def check_followers(fleet, policy):
    """An engine leaves service and comes back, and is killed the moment that its last step ends."""
    world, random = fleet.world, fleet.world.random
    engine = Process(world, "followed", "decode", policy)
    node = engine.node
    monitor, leaver = (Process(world, name, "visitor", policy) for name in ("monitor", "leaver"))
    follower = Follower(monitor.runtime, engine.address)
    monitor.spawn(follower.follow)
    leaver.spawn(Follower(leaver.runtime, engine.address).follow)
    world.run(0.01)
    if random.random() < 0.5:
        leaver.kill()

    async def switch(on):
        position = (await node._serve(Drain(), "operator")).position
        await node._serve(Drain(position, on), "operator")

    rests = [(lambda: node.drain(0), node.wake), (node.sleep, node.wake)]
    rests += [(lambda: switch(on=True), lambda: switch(on=False))]
    steps = [step for rest in random.sample(rests, len(rests)) for step in rest]

    async def live():
        for step in steps[: random.choice((5, 6))]:
            monitor.pause(random.random() * policy.call_timeout / 10)
            began = engine.runtime.now
            await step()
            brief = engine.runtime.now - began < 0.6 * policy.call_timeout
            require(brief, "a monitor delays a drain only briefly")
            knows = follower.in_service == (not node.health().reason)
            require(knows, "a monitor knows who is in service", node.health())
        engine.kill()

    engine.spawn(live)
    world.run(12 * policy.call_timeout)
    require(not engine.alive, "no hang", "a drain, a sleep or a wake")
    require(follower.in_service == (not node.health().reason), "a monitor knows", "after a stop")
    world.seen["followed"] += 1
