"""What an operator counts on in `pdkv drain`, checked in a fleet that has become calm."""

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
