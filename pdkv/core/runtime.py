"""All that the core's coroutines can ask of the world: requests to peers, jobs, and log lines.

The core does none of these itself. It appends each to `outputs`, and gets a `Signal` to await. The
driver carries the outputs out, and hands back replies and results, which set those signals. So the
same core runs on real sockets and in the seeded simulation.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from pdkv.core.effects import HangUp, Job, JobResult, Note, Output, QueryEvents, Run, Send
from pdkv.core.kernel import Kernel, Signal, Timer
from pdkv.settings import limits
from pdkv.settings.parse import printable
from pdkv.settings.policy import Policy
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import Reply, Request, refuse
from pdkv.wire.stats import LastRefusal, Stats

_IDLE_SECONDS = 60.0


class _Pending(Struct):
    reply: Signal[Reply]
    deadline: float
    replies_before: int  # on its connection, when it was sent


@dataclass
class _Connection:
    used: float
    replies: int = 0
    pending: dict[int, _Pending] = field(default_factory=dict)  # by number; the oldest is first
    timer: Timer | None = None  # one serves for all, since their deadlines are in order


class Requests:
    """Requests to other agents, each of which gets a reply or times out."""

    def __init__(self, kernel: Kernel, outputs: list[Output], timeout: float) -> None:
        self.timed_out = -math.inf  # when the last request did
        self._kernel = kernel
        self._outputs = outputs
        self._timeout = timeout
        self._connections: dict[str, _Connection] = {}
        self._numbers = itertools.count(1)

    def send(self, address: str, request: Request) -> Signal[Reply]:
        """The reply; or a Refusal of our own, after one call timeout at the latest."""
        kernel, connection = self._kernel, self._connections.get(address)
        if connection is None:
            if len(self._connections) >= limits.PEERS:
                cause = f"this agent already talks to {limits.PEERS} peers, which is its limit"
                return kernel.resolved(refuse(Status.CLUSTER_NUM_EXCEED_LIMIT, cause))
            connection = self._connections[address] = _Connection(kernel.now)
            self._close_when_idle(address, connection)
        connection.used = kernel.now
        number = next(self._numbers)
        reply: Signal[Reply] = Signal(kernel)
        connection.pending[number] = _Pending(reply, kernel.now + self._timeout, connection.replies)
        if connection.timer is None:
            connection.timer = kernel.after(self._timeout, lambda: self._time_out(address))
        self._outputs.append(Send(address, number, request))
        return reply

    def keep_open(self, address: str) -> bool:
        """Whether there is a connection on which the peer has answered. It then counts as used."""
        connection = self._connections.get(address)
        if connection is None or not connection.replies:
            return False
        connection.used = self._kernel.now
        return True

    def _time_out(self, address: str) -> None:
        kernel, connection = self._kernel, self._connections[address]
        silence = Outcome(Status.WAIT_PROC_TIMEOUT, f"no answer in {self._timeout:g} s")
        connection.timer = None
        for number, request in list(connection.pending.items()):
            left = request.deadline - kernel.now
            if left > 1e-6:
                connection.timer = kernel.after(left, lambda: self._time_out(address))
                return
            self.timed_out = kernel.now
            # With no reply to anything meanwhile, the connection may be dead without our knowing.
            if connection.replies == request.replies_before:
                self.hang_up(address, silence)
                return
            del connection.pending[number]
            request.reply.set(refuse(silence.status, silence.message))

    def on_reply(self, address: str, number: int, reply: Reply) -> None:
        connection = self._connections.get(address)
        if connection and (waiting := connection.pending.pop(number, None)):
            connection.replies += 1
            waiting.reply.set(reply)

    def hang_up(self, address: str, cause: Outcome) -> None:
        if connection := self._connections.pop(address, None):
            self._outputs.append(HangUp(address))
            if connection.timer:
                connection.timer.cancel()
            for request in connection.pending.values():
                request.reply.set(refuse(cause.status, cause.message))

    def _close_when_idle(self, address: str, connection: _Connection) -> None:
        if self._connections.get(address) is not connection:
            return
        if connection.pending or self._kernel.now - connection.used < _IDLE_SECONDS:
            self._kernel.after(_IDLE_SECONDS, lambda: self._close_when_idle(address, connection))
        else:
            self.hang_up(address, OK)

    def unanswered(self) -> list[Signal[Reply]]:
        return [sent.reply for each in self._connections.values() for sent in each.pending.values()]


_FIRST_POLL, _SLOWEST_POLL = 0.0005, 0.005


class RunningJob(NamedTuple):
    job: Job
    started: float
    result: Signal[JobResult]


class Jobs:
    """Calls that block, which the driver runs on another thread."""

    def __init__(self, kernel: Kernel, outputs: list[Output]) -> None:
        self.running: dict[int, RunningJob] = {}
        self._kernel = kernel
        self._outputs = outputs
        self._numbers = itertools.count(1)

    def start(self, job: Job) -> Signal[JobResult]:
        number = next(self._numbers)
        result: Signal[JobResult] = Signal(self._kernel)
        self.running[number] = RunningJob(job, self._kernel.now, result)
        self._outputs.append(Run(number, job))
        return result

    def on_result(self, number: int, result: JobResult) -> None:
        self.running.pop(number).result.set(result)


class Events:
    """Waits for a device's events. One job polls them all, so any number need only one thread."""

    def __init__(self, kernel: Kernel, jobs: Jobs) -> None:
        self._kernel = kernel
        self._jobs = jobs
        self._awaited: dict[Signal[Outcome], object] = {}
        self._added: Signal[None] | None = None  # wakes the poller; None while none is running

    async def wait_for(self, event: object, unless: Signal[Any]) -> Outcome:
        """Until the event has passed or failed; or until `unless`, which the caller must check."""
        passed: Signal[Outcome] = Signal(self._kernel)
        self._awaited[passed] = event
        if self._added is None:
            self._added = Signal(self._kernel)
            self._kernel.spawn(self._poll())
        self._added.set(None)
        await self._kernel.wait(passed, unless)
        self._awaited.pop(passed, None)
        return passed.value if passed.done else OK

    async def _poll(self) -> None:
        pause = _FIRST_POLL
        while awaited := dict(self._awaited):
            added: Signal[None] = Signal(self._kernel)
            self._added = added
            query = await self._jobs.start(QueryEvents(list(awaited.values())))
            for passed, outcome in zip(awaited, query.value, strict=True):
                if outcome:
                    passed.set(outcome)
                    self._awaited.pop(passed, None)
            if self._awaited:
                await self._kernel.wait(added, seconds=pause)
            pause = _FIRST_POLL if added.done else min(2 * pause, _SLOWEST_POLL)
        self._added = None


BURST = 10  # lines of one kind
PAUSE = 10.0  # seconds between the lines that follow those


class Throttle:
    """Bounds the rate of log lines that can come with every request, for each kind of line.

    Kinds must come from a fixed list. It takes no lock, so a race may let one more line pass.
    """

    def __init__(self) -> None:
        self._due: dict[str, float] = {}  # when each kind may log a whole burst again
        self._dropped: dict[str, int] = {}

    def line(self, kind: str, text: str, now: float) -> str | None:
        """What to log, if anything."""
        due = max(self._due.get(kind, now), now)
        if due - now > (BURST - 1) * PAUSE + 1e-6:
            self._dropped[kind] = self._dropped.get(kind, 0) + 1
            return None
        self._due[kind] = due + PAUSE
        dropped = self._dropped.pop(kind, 0)
        return f"{text} ({dropped:,} more like this were not logged)" if dropped else text


_LONGEST_REFUSAL = 400  # characters
STUCK_CALLS = 5  # a job that outlasts this many call timeouts is taken never to return


class Runtime(Kernel):
    """The kernel of one node, with the parts that all its coroutines use.

    Chance comes from outside too: `jitter` gives a number in [0, 1), and `fresh_id` an unguessable
    hex string.
    """

    def __init__(
        self, now: float, policy: Policy, jitter: Callable[[], float], fresh_id: Callable[[], str]
    ) -> None:
        super().__init__(now, pause=policy.call_timeout / 2)
        self.policy = policy
        self.jitter = jitter
        self.fresh_id = fresh_id
        self.outputs: list[Output] = []
        self.requests = Requests(self, self.outputs, policy.call_timeout)
        self.jobs = Jobs(self, self.outputs)
        self.events = Events(self, self.jobs)
        self.stats = Stats()
        self._last_refusals: dict[str, tuple[float, str]] = {}  # when and why, by cause
        self.dead: Signal[Outcome] = Signal(self)
        self.slow_pull = math.inf  # a pull of this many seconds is logged
        self._throttle = Throttle()

    def note(self, level: str, text: str) -> None:
        self.outputs.append(Note(level, text))

    def warn(self, kind: str, text: str) -> None:
        """For a warning that every request may bring. Only so many of one kind are logged."""
        if line := self._throttle.line(kind, text, self.now):
            self.note("warning", line)

    def count_refusal(self, cause: str, why: str) -> None:
        """A ticket has been refused. `cause` is from wire/refusals.py."""
        self.stats.refused_tickets[cause] += 1
        self._last_refusals[cause] = self.now, printable(why[:_LONGEST_REFUSAL])

    def count_refused_reader(self, cause: str, why: str) -> None:
        """The same on the offering side, for a claim or an invitation."""
        self.count_refusal(cause, why)
        self.stats.refused_readers[cause] += 1

    def snapshot(self) -> Stats:
        """A copy of the counters, for the agent's parts to add their gauges to."""
        stats = copy.deepcopy(self.stats)
        for cause, (when, why) in self._last_refusals.items():
            stats.last_refusals[cause] = LastRefusal(round(self.now - when, 1), why)
        return stats

    def die(self, cause: Outcome) -> None:
        if not self.dead.done:
            self.note("error", f"the agent is dead: {cause.status}: {cause.message}")
            self.dead.set(cause)

    async def finishes(self, call: Signal[Any], what: str) -> bool:
        """Wait for a job that cannot be abandoned. If it never returns, the agent dies."""
        # Several short waits, so that a pause of this whole process uses up only one of them.
        for _ in range(STUCK_CALLS):
            await self.wait(call, seconds=self.policy.call_timeout)
            if call.done:
                return True
        self.die_stuck(what)
        return False

    def die_stuck(self, what: str) -> None:
        seconds = STUCK_CALLS * self.policy.call_timeout
        self.die(Outcome(Status.TIMEOUT, f"{what} has not returned in {seconds:g} s"))
