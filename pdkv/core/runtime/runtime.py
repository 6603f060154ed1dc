"""What the parts of one node share: requests and jobs in flight, the policy and the counters."""

import itertools
from collections.abc import Callable
from typing import Any

from pdkv.control.messages import Reply, Request, refuse
from pdkv.core import limits
from pdkv.core.counters import Counters
from pdkv.core.policy import Policy
from pdkv.core.runtime.effects import HangUp, Job, JobResult, Note, Output, QueryEvent, Run, Send
from pdkv.core.runtime.kernel import Kernel, Signal, Timer
from pdkv.status import OK, Outcome, Status

IDLE_CONNECTION_SECONDS = 60.0
STUCK_CALLS = 5  # a job that outlasts this many call timeouts is taken never to return
_FIRST_POLL, _SLOWEST_POLL = 0.0005, 0.005


class _Connection:
    def __init__(self, now: float) -> None:
        self.pending: dict[int, tuple[Signal[Reply], Timer]] = {}
        self.replies = 0
        self.used = now


class Context(Kernel):
    """`jitter` gives a number in [0, 1), and `fresh_id` an unguessable hex string."""

    def __init__(
        self, now: float, policy: Policy, jitter: Callable[[], float], fresh_id: Callable[[], str]
    ) -> None:
        super().__init__(now)
        self.policy = policy
        self.jitter = jitter
        self.fresh_id = fresh_id
        self.outputs: list[Output] = []
        self.counters = Counters()
        self.dead: Signal[Outcome] = Signal(self)
        self.jobs: dict[int, tuple[Job, float, Signal[JobResult]]] = {}
        self._connections: dict[str, _Connection] = {}
        self._numbers = itertools.count(1)

    def note(self, level: str, text: str) -> None:
        self.outputs.append(Note(level, text))

    def die(self, cause: Outcome) -> None:
        if not self.dead.done:
            self.note("error", f"the agent is dead: {cause.status}: {cause.message}")
            self.dead.set(cause)

    def request(self, address: str, request: Request) -> Signal[Reply]:
        """The reply; or a Refusal of our own, after one call timeout at the latest."""
        connection = self._connections.get(address)
        if connection is None:
            if len(self._connections) >= limits.PEERS:
                cause = f"this agent already talks to {limits.PEERS} peers, which is its limit"
                return self.resolved(refuse(Status.CLUSTER_NUM_EXCEED_LIMIT, cause))
            connection = self._connections[address] = _Connection(self.now)
            self._close_when_idle(address, connection)
        connection.used = self.now
        number, replies = next(self._numbers), connection.replies

        def time_out() -> None:
            silence = f"no answer in {self.policy.call_timeout:g} s"
            if connection.replies == replies:  # the connection may be dead without our knowing
                self.hang_up(address, Outcome(Status.WAIT_PROC_TIMEOUT, silence))
            else:
                connection.pending.pop(number)[0].set(refuse(Status.WAIT_PROC_TIMEOUT, silence))

        reply: Signal[Reply] = Signal(self)
        connection.pending[number] = reply, self.after(self.policy.call_timeout, time_out)
        self.outputs.append(Send(address, number, request))
        return reply

    def on_reply(self, address: str, number: int, reply: Reply) -> None:
        connection = self._connections.get(address)
        if connection and (waiting := connection.pending.pop(number, None)):
            connection.replies += 1
            waiting[1].cancel()
            waiting[0].set(reply)

    def hang_up(self, address: str, cause: Outcome) -> None:
        if connection := self._connections.pop(address, None):
            self.outputs.append(HangUp(address))
            for reply, timer in connection.pending.values():
                timer.cancel()
                reply.set(refuse(*cause))

    def _close_when_idle(self, address: str, connection: _Connection) -> None:
        if self._connections.get(address) is not connection:
            return
        if connection.pending or self.now - connection.used < IDLE_CONNECTION_SECONDS:
            self.after(IDLE_CONNECTION_SECONDS, lambda: self._close_when_idle(address, connection))
        else:
            self.hang_up(address, OK)

    def unanswered(self) -> list[Signal[Reply]]:
        return [reply for each in self._connections.values() for reply, _ in each.pending.values()]

    def start(self, job: Job) -> Signal[JobResult]:
        number = next(self._numbers)
        result: Signal[JobResult] = Signal(self)
        self.jobs[number] = job, self.now, result
        self.outputs.append(Run(number, job))
        return result

    def on_result(self, number: int, result: JobResult) -> None:
        self.jobs.pop(number)[2].set(result)

    async def finishes(self, call: Signal[Any], what: str) -> bool:
        """Wait for a job that cannot be abandoned. If it never returns, the agent dies."""
        # Counted in steps, so that a pause of this whole process uses up only one of them.
        for _ in range(STUCK_CALLS):
            await self.wait(call, seconds=self.policy.call_timeout)
            if call.done:
                return True
        seconds = STUCK_CALLS * self.policy.call_timeout
        self.die(Outcome(Status.TIMEOUT, f"{what} has not returned in {seconds:g} s"))
        return False

    async def passes(self, event: object, unless: Signal[Any]) -> Outcome:
        """Wait for a device event, or for `unless`, which the caller must check."""
        pause = _FIRST_POLL
        while not unless.done:
            query = self.start(QueryEvent(event))
            await self.wait(query, unless)
            if query.done and (query.value.value or not query.value.outcome.ok):
                return query.value.outcome
            await self.wait(unless, seconds=pause)
            pause = min(2 * pause, _SLOWEST_POLL)
        return OK
