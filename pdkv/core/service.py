"""Whether an engine is meant to serve, and how a monitor comes to know that before it stops.

An engine that stops has failed, unless it was drained or asleep. Once it has stopped, nobody can
ask it which. Polling cannot tell either, since a stop may follow a drain within a millisecond. Nor
will a goodbye do, because a drained engine is often killed.

So a monitor *follows* the engine: it always has a question open there, which is answered as soon as
the engine leaves service or comes back. Its next question shows that it has heard. A drain, a sleep
or a wake ends only when every follower has, so whatever the caller does next, the monitor knows.
"""

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.status import Status
from pdkv.wire.messages import Drain, Draining, Follow, Followed, Health, Reply, refuse

RESTING = ("draining", "sleeping")  # the reasons of an engine that is not in service
DRAINING = Health(
    "draining", "`pdkv drain` has asked routers to avoid it; it serves what still reaches it"
)
_MOST_FOLLOWERS = 64
_LONGEST_QUESTION = 1.0  # seconds; a monitor that has gone is forgotten soon after
_PAUSE = 0.5  # seconds between questions to an engine that is not there


class DrainSwitch:
    """An operator's drain, which `pdkv drain` asks for from outside the engine's process.

    It changes only the engine's health, so that routers stop choosing it. Requests that reach the
    engine all the same are served: to refuse their KV would fail them on a decode engine that
    cannot compute prompts.

    Each position of the switch has a name that never comes again, even after a restart. A request
    must name the position that it changes, so a late or repeated one changes nothing.
    """

    def __init__(self, runtime: Runtime, agent: str) -> None:
        self.on = False
        self._runtime = runtime
        self._agent = agent
        self._changes = 0

    @property
    def _position(self) -> str:
        return f"{self._agent}-{self._changes}"

    def serve(self, request: Drain) -> Draining:
        if request.position == self._position and request.on != self.on:
            self.on = request.on
            self._changes += 1
            self._runtime.note(
                "info", "`pdkv drain` has " + ("begun" if self.on else "been undone")
            )
        return Draining(self.on, self._position)


class Followers:
    """The engine's end. `agent` is a name that is new at every start."""

    def __init__(self, runtime: Runtime, agent: str) -> None:
        self._runtime = runtime
        self._agent = agent
        self._changes = 0
        self._news = Followed(in_service=True, number=agent)
        self._changed: Signal[None] = Signal(runtime)
        self._until: dict[str, float] = {}  # by name: when each is taken to have gone
        self._informed: set[str] = set()  # those that have heard the latest news
        self._question_came: Signal[None] = Signal(runtime)

    async def serve(self, request: Follow) -> Reply:
        runtime, name = self._runtime, request.name
        self._forget_the_gone()
        if name not in self._until and len(self._until) >= _MOST_FOLLOWERS:
            cause = f"{_MOST_FOLLOWERS} monitors follow this engine, which is the limit"
            return refuse(Status.LINK_BUSY, cause)
        patience = min(request.patience, _LONGEST_QUESTION)
        self._until[name] = runtime.now + patience + runtime.policy.call_timeout
        if request.heard == self._news.number:
            self._informed.add(name)
            self._question_came.set(None)
            self._question_came = Signal(runtime)
            await runtime.wait(self._changed, seconds=patience)
        return self._news

    def tell(self, health: Health) -> Signal[None]:
        """The signal is set when all know whether an engine of this health is in service.

        A death changes nothing: what counts is whether the engine was in service until then.
        """
        in_service = health.reason not in RESTING
        if health.reason != "dead" and in_service != self._news.in_service:
            self._changes += 1
            self._news = Followed(in_service, number=f"{self._agent}-{self._changes}")
            self._informed.clear()
            self._changed.set(None)
            self._changed = Signal(self._runtime)
        if self._until.keys() <= self._informed:
            return self._runtime.resolved(None)
        return self._runtime.spawn(self._until_informed())

    async def _until_informed(self) -> None:
        """A monitor that is frozen or gone must not keep `pdkv drain` from its answer."""
        runtime = self._runtime
        late: Signal[None] = Signal(runtime)
        timer = runtime.after(runtime.policy.call_timeout / 2, lambda: late.set(None))
        self._forget_the_gone()
        while self._until.keys() - self._informed and not late.done:
            await runtime.wait(self._question_came, late)
        timer.cancel()
        if late.done:  # those that are behind count again when they next ask
            self._until = {name: at for name, at in self._until.items() if name in self._informed}

    def _forget_the_gone(self) -> None:
        now = self._runtime.now
        self._until = {name: until for name, until in self._until.items() if until > now}
        self._informed &= self._until.keys()


class Follower:
    """The monitor's end, for the engine at `address`. Any thread may read `in_service`."""

    def __init__(self, runtime: Runtime, address: str) -> None:
        self.in_service: bool | None = None  # the engine's last word, if it has ever answered
        self._runtime = runtime
        self._address = address
        self._heard = ""  # the number of the latest news, if the latest question was answered
        self._asked: Signal[None] = Signal(runtime)  # the open question, or the next, has ended
        self._ask_now: Signal[None] = Signal(runtime)

    async def follow(self) -> None:
        runtime = self._runtime
        name = runtime.fresh_id()
        while True:
            self._ask_now = Signal(runtime)
            request = Follow(name, self._heard, patience=runtime.policy.call_timeout / 2)
            reply = await runtime.requests.send(self._address, request)
            if isinstance(reply, Followed):
                self.in_service = reply.in_service
                self._heard = reply.number
            else:
                self._heard = ""
            self._asked.set(None)
            self._asked = Signal(runtime)
            if not self._heard:
                await runtime.wait(self._ask_now, seconds=_PAUSE)

    async def catch_up(self) -> None:
        """The engine has been seen to be there, so do not leave it until the pause is over."""
        if not self._heard:
            self._ask_now.set(None)
            await self._asked
