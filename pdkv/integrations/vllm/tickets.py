"""The tickets that a decode engine's requests use.

Several requests may bring the same ticket: with `n > 1`, with a list of prompts, after a proxy's
retry, and when vLLM tells of a rejected request. So a ticket is held as long as any request here
uses it. The first of them pulls it, which *spends* it. Only a shared prefix or an offer that
lingers is pulled by each of them, for what the prefix cache lacks.
"""

from collections import Counter, OrderedDict

import pdkv
from pdkv.integrations.vllm.proxy import AwaitedTicket, Proxy
from pdkv.integrations.vllm.shortfalls import Cause

AnyTicket = pdkv.Ticket | AwaitedTicket

_REMEMBERED = 4096
_USED = Cause("an earlier request has used its ticket", mendable=True)


class Tickets:
    def __init__(self, agent: pdkv.Agent | pdkv.TicketHolder, proxy: Proxy) -> None:
        self._agent = agent
        self._proxy = proxy
        self._users: Counter[AnyTicket] = Counter()  # requests that wait, load or are held back
        self._spent: OrderedDict[AnyTicket, Cause] = OrderedDict()  # the latest ones

    def use(self, ticket: AnyTicket) -> None:
        self._users[ticket] += 1

    def use_and_hold(self, ticket: pdkv.Ticket) -> None:
        """It is held now and not in a step, since a paused engine takes no steps."""
        self.use(ticket)
        if not (self.why_spent(ticket) or self.is_shared(ticket)):
            self._agent.hold(ticket)

    def is_shared(self, ticket: AnyTicket) -> bool:
        return self._users[ticket] > 1

    def stop_using(self, ticket: AnyTicket, failure: Cause | None = None) -> None:
        """`failure` is that of the request's pull. A retry with the same ticket shares it."""
        self._users[ticket] -= 1
        if not self._users[ticket]:
            del self._users[ticket]
            self.give_back_if_unused(ticket)
        if failure and ticket in self._spent:
            self.spend(ticket, failure)

    def give_back_if_unused(self, ticket: AnyTicket) -> None:
        if ticket in self._users:
            return
        if ticket not in self._spent:
            self.spend(ticket)
        if isinstance(ticket, AwaitedTicket):
            self._proxy.end(ticket)
        else:
            self._agent.discard(ticket)

    def spend(self, ticket: AnyTicket, cause: Cause = _USED) -> None:
        if isinstance(ticket, pdkv.Ticket) and ticket.shared:
            return
        self._spent[ticket] = cause
        if len(self._spent) > _REMEMBERED:
            self._spent.popitem(last=False)

    def why_spent(self, ticket: AnyTicket) -> Cause | None:
        return self._spent.get(ticket)
