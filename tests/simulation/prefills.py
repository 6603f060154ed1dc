"""Offers that grow chunk by chunk, are preempted, and are found by name or delivered."""

from types import SimpleNamespace

from pdkv.core.offers.offer import Terms
from pdkv.core.pulls.order import Named
from pdkv.wire.messages import Hello, Welcome
from pdkv.wire.ticket import TICKET_VERSION, PromptDigest, Ticket
from tests.simulation.world import require

DOORS = "service", "host.name:1"  # one that is forwarded, and one that is looked up


def unknown_ticket(address, num_tokens):
    return Ticket(TICKET_VERSION, address, "", "", num_tokens, 1.0)


def prompt_of(request):
    return PromptDigest(None, str(request).encode())


class Prefill:
    """`terms` may have a name or an invitation, under which it is offered again if preempted."""

    def __init__(self, engine, request, num_tokens, deliver=lambda _: None, prompt=None, **terms):
        self.engine, self.world, self.process = engine, engine.world, engine.desk
        self.request, self.num_tokens, self.terms = request, num_tokens, terms
        self.prompt = prompt or prompt_of(request)
        self.process.step(self._start, deliver)

    def _start(self, deliver=lambda _: None):
        engine, request = self.engine, self.request
        if str(request) in engine.offers or not (tables := engine.take(request, self.num_tokens)):
            return
        terms = Terms(str(request), tables, self.num_tokens, 0, True, engine.hybrid, **self.terms)
        offer = engine.enter(terms, self.prompt)
        self.world.after(0, deliver, offer.ticket)
        self._later(self._chunk, offer, tables, 0)

    def _later(self, action, *arguments):
        seconds = self.world.random.random() * self.world.random.choice((0.002, 0.02))
        self.world.after(seconds, self.process.step, action, *arguments)

    def _interrupt(self, offer):
        """As if `offer()` had raised: the blocks are reused before the desk has heard of it."""
        self.world.seen["interrupted"] += 1
        offer.withdrawn = True
        self.engine.overwrite(str(self.request))
        self._later(self._withdraw, offer)

    def _withdraw(self, offer):
        self.process.node.desk.book.withdraw(offer)
        require(offer.ended.done, "no leak", "a withdrawn offer stays")
        self._start()

    def _chunk(self, offer, tables, start):
        """After the last chunk too it may be preempted, which is when a window or state is read."""
        engine, world, book = self.engine, self.world, self.process.node.desk.book
        if offer.ended.done or offer.withdrawn:
            return
        named = "name" in self.terms
        if named and world.chance(0.05):
            self._interrupt(offer)
        elif world.chance(0.15):
            world.seen["preempted"] += 1
            book.take_back(str(self.request))
            require(str(self.request) not in engine.offers, "no leak", "a revoke that waits")
            if world.chance(0.1):
                self._later(world.random.choice((book.revoke, book.abort)), str(self.request))
            elif named and world.random.random() < 0.5:
                self._start()
            elif named:
                self._later(self._start)
        elif start < self.num_tokens:
            stop = min(self.num_tokens, start + world.random.randint(1, 9))
            event = SimpleNamespace(passed=False)

            def write():
                event.passed = True
                if self.process.alive and not offer.withdrawn:
                    engine.write(self.request, tables, self.num_tokens, start, stop)

            ready = event if engine.single and world.random.random() < 0.5 else None
            world.after(world.random.random() * 0.01, write) if ready else write()
            book.extend(offer, tables, stop, ready, b"%d" % self.request)
            self._later(self._chunk, offer, tables, stop)


def grow(fleet, prompt, request, num_tokens):
    """One request, behind one of three kinds of router."""
    world, random = fleet.world, fleet.world.random
    decode = random.choice(fleet.decodes)
    router = random.choice(("ticket", "name", "name", "invitation"))
    world.seen[router] += 1
    if router == "ticket":
        terms = {"name": str(request)} if random.random() < 0.5 else {}
        Prefill(prompt, request, num_tokens, lambda x: fleet.route(request, x, 1), **terms)
    elif router == "name":
        address = prompt.name
        if request % 5 == 0:  # behind a door, which led to another engine a moment ago
            address = random.choice(DOORS)
            world.processes[address] = prompt.desk
        unknown = unknown_ticket(address, num_tokens)
        for asker in (request, -request) if world.chance(0.1) else (request,):  # or a stranger
            name = Named(str(request), prompt_of(asker))
            world.after(random.random() * 0.02, decode.pull, asker, unknown, None, name)
            if world.chance(0.1):  # the client leaves
                holder = decode.processes[0]
                discard = holder.node.doors.discard
                world.after(random.random() * 0.02, holder.step, discard, unknown, name)
        start = lambda: Prefill(prompt, request, num_tokens, name=str(request))  # noqa: E731
        world.after(random.random() * 0.02, start)
    else:
        holder = decode.processes[0]
        holder.step(_invite, prompt, decode, holder, request, num_tokens)


def _invite(prompt, decode, holder, request, num_tokens):
    world, name = prompt.world, holder.node.invitations.invite()
    terms = {"name": name, "invitation": (holder.address, name)}
    world.after(0.001, lambda: Prefill(prompt, request, num_tokens, **terms))

    def look(times):
        if ticket := holder.node.invitations.newest(name):
            world.after(0, decode.pull, request, ticket)
            world.after(1, holder.step, holder.node.close_invitation, name)
        elif times and not world.chance(0.1):
            world.after(0.003, holder.step, look, times - 1)
        else:  # the client has left
            holder.node.close_invitation(name)

    look(20)


def check_invitations(fleet, prompt, requests):
    """In a calm fleet, an offer that nobody waits for any more ends at once."""
    holder, request = fleet.decodes[0].processes[0], next(requests)
    replies, send = [], prompt.desk.runtime.requests.send
    for _ in range(10):  # its connection may still be to an earlier process at that address
        if not any(isinstance(reply, Welcome) for reply in replies):
            prompt.desk.step(lambda: send(holder.address, Hello()).then(replies.append))
            fleet.world.run(0.01)
    Prefill(prompt, request, 24, name="gone", invitation=(holder.address, "gone"))
    fleet.world.run(0.01)
    require(str(request) not in prompt.offers, "no leak", "an offer for a closed invitation")
    _check_repeated_prefill(fleet, prompt, holder, requests)


def _check_repeated_prefill(fleet, prompt, holder, requests):
    """Two offers answer one invitation. Their names differ, as if they were on two engines."""
    invitations, names, tickets = holder.node.invitations, [], []
    holder.step(lambda: names.append(invitations.invite()))
    fleet.world.run(0.01)
    for request in (next(requests), next(requests)):
        terms = {"name": str(request), "invitation": (holder.address, names[0])}
        Prefill(prompt, request, 24, tickets.append, **terms)
        fleet.world.run(0.01)
        newest = invitations.newest(names[0])
        require(newest == tickets[-1], "no hang", "a repeated prefill's ticket is not delivered")
    holder.step(holder.node.close_invitation, names[0])
    fleet.world.run(0.01)


def check_door(fleet, door, old, new, requests):
    """A server is replaced behind one address, and the old one still has a request to prefill."""
    world, decode, results = fleet.world, fleet.decodes[0], []
    patience = decode.policy.call_timeout
    for prompt in old, new:
        world.processes[door] = prompt.desk
        request = next(requests)
        name = Named(str(request), prompt_of(request))
        decode.pull(request, unknown_ticket(door, 7), results.append, name)
        world.after(2 * patience, lambda x=prompt, n=request: Prefill(x, n, 7, name=str(n)))
        world.run(patience / 2)
    world.run(2 * patience + 0.3)
    served = [result.ok for result in results] == [True] * 2 * len(decode.processes)
    require(served, "a replaced server's requests are served, and its successor's", results)
