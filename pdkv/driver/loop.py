"""Drives one Node with real sockets, a real clock and real threads.

The node does no I/O and never blocks. The loop runs it in *turns*: under one lock, a turn delivers
what has happened, lets the node react, and sends what the node asks to send. What may block is a
*task*, which runs outside the lock: one of the node's jobs, or a read that the pump asks for.

The usual design has one thread for the turns and a pool for the tasks. But each hand-over between
threads costs a wake-up, and beside a busy engine a wait for the GIL too. So here all threads are
alike. They wait on the same descriptors, and the one that is woken takes the turn, runs the task
that came of it, and takes the next turn itself to deliver the result.

A task may never return, so the last free thread starts another before it takes one, and somebody is
always left to listen. A burst of reads on many links can so start many threads. Those that then
stay idle end again, since the engine shares its limit on threads with us.

The callers' threads never take the lock, because a signal may stop them anywhere. They `post` work
for the next turn.
"""

import contextlib
import math
import os
import random
import secrets
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

from pdkv import _native
from pdkv.core.effects import Answer, HangUp, QueryEvents, Resolve, Run, Send
from pdkv.core.node import CLOSED, Node, State
from pdkv.core.runtime import Runtime
from pdkv.driver import resources, threads
from pdkv.driver.executor import Executor, query_events, resolve
from pdkv.driver.threads import LogQueue, Promise
from pdkv.errors import AgentDeadError
from pdkv.pump.device_thread import DeviceThread
from pdkv.pump.reads import make_reads
from pdkv.settings.settings import Settings
from pdkv.status import Outcome, Status
from pdkv.wire.endpoint import Endpoint
from pdkv.wire.keys import derive
from pdkv.wire.ports import port_before

T = TypeVar("T")

_Work = Callable[[], object]  # it runs in a turn, so it may use the node and must not block
_Task = Callable[[], _Work | None]  # it may block, and gives the work that delivers its result

_LONGEST_TIMER = 3600.0

_FIRST_THREADS = 2  # one for a task, and one to listen meanwhile
# A thread that has been idle for so long ends, unless no more than so many are free.
_IDLE_MILLISECONDS = 5000
_SPARE_THREADS = 4

# The switch interval stays short for so many seconds after a transfer. The transfer's caller has
# yet to wake, and a rank gets no notice of the next pull.
_LINGER = 0.5


class Alarm:
    """The epoll on which the loop's free threads wait, and the ways to wake one of them.

    Its descriptors are edge-triggered, so each piece of news wakes only one thread. The kernel
    picks the thread that began to wait last, which leaves the spare ones idle.
    """

    def __init__(self, descriptors: Iterable[int]) -> None:
        self.due = math.inf  # when the timer of `wake_at` goes off
        self._reminder_due = 0.0  # and the timer of `wake_within`
        with contextlib.ExitStack() as stack:
            self.epoll = stack.enter_context(select.epoll())
            self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            stack.callback(os.close, self._wakeup)
            self._timer = _native.make_timer()
            stack.callback(os.close, self._timer)
            self._reminder = _native.make_timer()
            stack.callback(os.close, self._reminder)
            for descriptor in (self._wakeup, self._timer, self._reminder, *descriptors):
                self.epoll.register(descriptor, select.EPOLLIN | select.EPOLLET)
            self._resources = stack.pop_all()

    def wake(self) -> None:
        _native.ring(self._wakeup)

    def post(self, inbox: deque[_Work], work: _Work) -> None:
        """Add `work` to `inbox`, and wake a thread only if it was empty.

        So a turn that leaves work in the inbox must call `wake`.
        """
        _native.post(inbox, work, self._wakeup)

    def wake_within(self, seconds: float) -> None:
        """Wake a thread in at most `seconds`, which must be the same in every call.

        This has a timer of its own, so that the callers' threads can set it without the lock.
        """
        now = time.monotonic()
        if now >= self._reminder_due:
            with contextlib.suppress(OSError):  # the alarm has been closed
                _native.set_timer(self._reminder, math.ceil(seconds * 1e9))
            self._reminder_due = now + seconds

    def wake_at(self, due: float, now: float) -> None:
        """Wake a thread at `due`, unless the timer is set to go off sooner. Only for a turn."""
        if self.due <= now:
            self.due = math.inf
        if due < self.due:
            self.due = min(due, now + _LONGEST_TIMER)
            _native.set_timer(self._timer, max(1, math.ceil((self.due - now) * 1e9)))

    def close(self) -> None:
        # Another thread may still call `wake`, and must not write to a descriptor that is reused.
        self._wakeup = -1
        self._reminder = -1
        self._resources.close()


class Loop:
    """A node, its control sockets, and the threads that run it. Any thread may call its methods."""

    def __init__(
        self, settings: Settings, role: str, *, listen: bool = True, device: str = "cpu"
    ) -> None:
        self._device = device
        self._settings = settings
        self.executor: Executor | None = None
        self._forks = threads.forks
        with contextlib.ExitStack() as stack:
            resources.check_room_for_zeromq()
            self._endpoint = Endpoint([derive(secret) for secret in settings.secret])
            stack.callback(self._endpoint.close)
            port = 0
            if listen:
                port = self._endpoint.listen(
                    settings.listen, settings.ports, settings._first_engine
                )
            self._alarm = Alarm(self._endpoint.own_descriptors)
            stack.callback(self._alarm.close)
            self._endpoint.start(self._alarm.epoll.fileno())
            self.sockets = self._endpoint.sockets
            self._resources = stack.pop_all()
        jitter = random.Random().random
        fresh_id = partial(_fresh_id, [])
        self._runtime = Runtime(time.monotonic(), settings.policy, jitter, fresh_id)
        self._runtime.slow_pull = settings.slow_pull
        self.node = Node(self._runtime, role, f"{settings.host}:{port}")
        if listen and (sibling := port_before(settings.listen.port, settings._first_engine)):
            self.node.neighbours.introduce_to(f"{settings.host}:{sibling}")
        self._switch_interval = settings.switch_interval
        self._hurried_until = math.inf  # when the switch interval is to be restored
        self._lock = threading.RLock()  # guards the node, the endpoint, `_jobs` and `_free`
        self._jobs: deque[_Task] = deque()  # the node's jobs that no thread has taken yet
        self._free: set[threading.Thread] = set()  # the threads that are not running a task
        self._inbox: deque[_Work] = deque()
        # The promises that the loop owes. A dict, since its `pop` tests and removes in one step.
        self._awaited: dict[Promise[Any], bool] = {}
        self._stopping = False
        self._log = LogQueue(device)  # a turn must not log by itself
        try:
            self._log.start()
            with self._lock:
                for _ in range(_FIRST_THREADS):
                    self._add_thread()
        except BaseException:
            self.stop()
            raise
        self._alarm.wake()  # the first turn checks every socket

    # ---- For the callers' threads

    def post(self, work: _Work, awaited: Promise[Any] | None = None) -> None:
        """Run `work` in the next turn.

        `awaited` is a promise that `work` will `resolve`, at once or later. If the loop ends before
        that, the promise gets an AgentDeadError.
        """
        threads.check_not_forked(self._forks)
        if awaited:
            self._awaited[awaited] = True
        self._alarm.post(self._inbox, work)
        if self._stopping:
            self._inbox.clear()
            if awaited:
                self.resolve(awaited, self.death())

    def post_within(self, seconds: float, work: _Work) -> None:
        """Run `work` within `seconds`, and spare the caller the cost of waking a thread now.

        It runs before any later `ask`, `call` or peer's request, so none of them can miss it.
        """
        self.node.arrivals.append(work)
        self._alarm.wake_within(seconds)
        self.hurry()

    def hurry(self) -> None:
        """Shorten the waits for the GIL, for a transfer that is open or about to start."""
        if self._switch_interval:
            self._hurried_until = time.monotonic() + _LINGER
            threads.shorten_gil_waits(self, self._switch_interval)
            if self._stopping:
                threads.restore_gil_waits(self)

    def resolve(self, awaited: Promise[T], value: T | BaseException) -> None:
        """Set a promise that was given to `post`, unless it has been set already."""
        if self._awaited.pop(awaited, False):
            awaited.set(value)

    def call(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run one of the core's coroutines, and wait for it."""
        result: Promise[T] = Promise()

        def work() -> None:
            self.node.catch_up()
            self._runtime.spawn(start()).then(partial(self.resolve, result))

        self.post(work, result)
        return result.result()

    def ask(self, question: Callable[[], T]) -> T:
        """Run `question` in the next turn, and wait. If the loop has ended, run it here."""
        answer: Promise[T] = Promise()

        def work() -> None:
            self.node.catch_up()
            self.resolve(answer, question())

        self.post(work, answer)
        try:
            return answer.result()
        except AgentDeadError:
            return question()

    def death(self, consequence: str = "") -> AgentDeadError:
        """The error that says why the agent no longer works."""
        dead = self._runtime.dead
        status, message = dead.value if dead.done else CLOSED
        return AgentDeadError(f"{message} ({status}){consequence}", status=status)

    def stop(self) -> None:
        """End the loop, and wait for its free threads. One that is in a task is left behind."""
        with self._lock:
            self._stopping = True
            self._drop_all_work()
            free = self._free - {threading.current_thread()}
        self._fail_promises()
        for thread in free:
            thread.join()
        self._resources.close()
        self._log.close()

    # ---- The loop's own threads

    def _add_thread(self) -> None:
        thread = DeviceThread(f"pdkv-{self.node.role}", self._device, self._serve)
        thread.start()
        self._free.add(thread)

    def _serve(self) -> None:
        me = threading.current_thread()
        only_the_bell = [self.sockets.bell]
        while not self._stopping:
            news = self.sockets.wait(_IDLE_MILLISECONDS)
            if not news and self._retire(me):
                return
            task = self._turn(me, news=None if news == only_the_bell else news)
            while task:
                task = self._turn(me, deliver=task())
        self._alarm.wake()  # so that the next free thread sees that the loop has stopped

    def _retire(self, me: threading.Thread) -> bool:
        with self._lock:
            if len(self._free) <= _SPARE_THREADS:
                return False
            self._free.discard(me)
            return True

    def _turn(
        self,
        me: threading.Thread,
        *,
        news: Iterable[int] | None = None,
        deliver: _Work | None = None,
    ) -> _Task | None:
        """Take a turn, and give this thread's next task if there is one.

        `news` has the descriptors that woke the thread, and `deliver` is what its last task gave.
        With neither, only the reader's pump has something new. That is most often the next read of
        a wave, which is no concern of the node's, so the node runs only if a wave has ended.
        """
        try:
            with self._lock:
                self._free.add(me)
                if self._stopping:
                    return None
                if deliver:
                    deliver()
                pump = self.executor.reader_pump if self.executor else None
                if news is not None or deliver or not pump or pump.has_ends():
                    self._run_node(news or ())
                    self._set_alarm()
                return self._take_task(me, pump)
        except BaseException as error:
            self._fail(error)
            return None

    def _run_node(self, news: Iterable[int]) -> None:
        runtime = self._runtime
        endpoint = self._endpoint
        now = time.monotonic()
        runtime.now = now
        if now >= self._alarm.due:
            # A timeout may be due only because this process was paused. So every socket is read
            # first, in case the reply has come meanwhile.
            news = endpoint.descriptors
        self.node.catch_up()
        # Callers may post as fast as they are answered, so what comes meanwhile waits for a turn.
        for _ in range(len(self._inbox)):
            self._inbox.popleft()()
        endpoint.receive(news, self.node)
        # A send can swallow a socket's sign that frames have come, so each round ends by receiving.
        # What two rounds leave undone goes to another turn, so that a flood cannot hold up tasks.
        for _ in range(2):
            self.node.hear_pumps()
            runtime.run()
            self._carry_out_outputs()
            endpoint.receive((), self.node)
            if not runtime.outputs and runtime.next_due() > now:
                break
        if self._inbox or runtime.outputs or endpoint.busy():
            self._alarm.wake()

    def _carry_out_outputs(self) -> None:
        endpoint = self._endpoint
        for output in self._runtime.outputs:
            if isinstance(output, Send):
                endpoint.send(output.address, output.number, output.request)
            elif isinstance(output, Answer):
                endpoint.reply(output.sender, output.number, output.reply)
            elif isinstance(output, Run):
                self._jobs.append(partial(self._run_job, self.executor, output))
            elif isinstance(output, HangUp):
                endpoint.hang_up(output.address)
            else:
                self._log.add(output.level, output.text)
        self._runtime.outputs.clear()
        endpoint.flush()

    def _set_alarm(self) -> None:
        now = self._runtime.now
        if self.node.transferring():
            self.hurry()
        elif self._hurried_until <= now:
            self._hurried_until = math.inf
            threads.restore_gil_waits(self)
        self._alarm.wake_at(min(self._runtime.next_due(), self._hurried_until), now)

    def _take_task(self, me: threading.Thread, pump: _native.ReaderPump | None) -> _Task | None:
        """Give this thread a read or else a job, and wake another thread for what is left."""
        if len(self._free) == 1 and (self._jobs or (pump and pump.can_read())):
            # If the system refuses, the task waits until a busy thread comes back.
            with contextlib.suppress(RuntimeError):
                self._add_thread()
        another_listens = len(self._free) > 1

        task: _Task | None = None
        if another_listens and pump:
            task = self._take_read(pump)  # a read comes first, since its link is waiting
        if not task and pump and pump.has_ends():
            self._alarm.wake()  # a wave has ended late in this turn, and must not wait for a job
        if not task and another_listens and self._jobs:
            task = self._jobs.popleft()

        if task:
            self._free.discard(me)
            if self._jobs:
                self._alarm.wake()
        return task

    def _take_read(self, pump: _native.ReaderPump) -> _Task | None:
        """The pump itself wakes another thread if it has more than this read for us."""
        read = pump.take_read()
        if read is None:
            return None
        assert self.executor and self.node.puller
        parts = self.node.puller.pumping.parts
        return partial(make_reads, self.executor.library, pump, parts, read)

    def _run_job(self, executor: Executor | None, run: Run) -> _Work:
        if isinstance(run.job, QueryEvents):
            result = query_events(run.job)
        elif isinstance(run.job, Resolve):
            result = resolve(run.job, self._settings)
        else:
            assert executor
            result = executor.run(run.job)
        return partial(self._runtime.jobs.on_result, run.number, result)

    # ---- Ending

    def _fail(self, error: BaseException) -> None:
        """A turn has raised, so the node's state cannot be trusted, and the agent dies."""
        with self._lock:
            self._runtime.dead.set(Outcome(Status.UNKNOWN_ERROR, f"internal error: {error!r}"))
            self._stopping = True
            self.node.state = State.DEAD
            self._log.add("error", "the agent's thread has failed", error)
            try:
                if self.node.desk:
                    self.node.desk.abandon()
            finally:
                self._fail_promises()
                self._drop_all_work()

    def _fail_promises(self) -> None:
        for awaited in list(self._awaited):
            self.resolve(awaited, self.death())

    def _drop_all_work(self) -> None:
        threads.restore_gil_waits(self)
        self._jobs.clear()
        self._inbox.clear()
        self.node.arrivals.clear()
        self._endpoint.close()
        self._alarm.wake()


def _fresh_id(spare: list[str]) -> str:
    """A random id. `spare` is refilled in bulk, since each draw lets go of the GIL."""
    while True:
        try:
            return spare.pop()
        except IndexError:  # a check beforehand could race with a caller's thread
            spare += secrets.token_bytes(16 * 256).hex(" ", 16).split()
