"""Drives one Node with real sockets and a real clock, and runs its jobs."""

import contextlib
import logging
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
from pdkv.core.effects import Answer, HangUp, Note, QueryEvents, Run, Send
from pdkv.core.node import CLOSED, Node, State
from pdkv.core.runtime import Runtime
from pdkv.driver import resources, threads
from pdkv.driver.executor import Executor, query_events
from pdkv.driver.threads import Promise, Worker, join_device
from pdkv.errors import AgentDeadError
from pdkv.pump.reads import make_reads
from pdkv.settings.parse import printable
from pdkv.settings.settings import Settings
from pdkv.status import Outcome, Status
from pdkv.wire.endpoint import Endpoint
from pdkv.wire.keys import derive

_LONGEST_WAIT = 3600.0


class Alarm:
    """Each piece of news wakes one of the threads that wait: the one that came last."""

    def __init__(self, descriptors: Iterable[int]) -> None:
        self.due = math.inf
        self._reminded_by = 0.0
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

    def post(self, inbox: deque[Any], work: object) -> None:
        """Only the first piece of work wakes a thread, which must then empty the inbox."""
        _native.post(inbox, work, self._wakeup)

    def wake_within(self, seconds: float) -> None:
        """For any thread, always with the same `seconds`."""
        if (now := time.monotonic()) >= self._reminded_by:
            with contextlib.suppress(OSError):  # it is closed
                _native.set_timer(self._reminder, math.ceil(seconds * 1e9))
            self._reminded_by = now + seconds

    def wake_at(self, due: float, now: float) -> None:
        """No later than `due`. An earlier time that was set before stands."""
        if self.due <= now:
            self.due = math.inf
        if due < self.due:
            self.due = min(due, now + _LONGEST_WAIT)
            _native.set_timer(self._timer, max(1, math.ceil((self.due - now) * 1e9)))

    def close(self) -> None:
        self._wakeup = self._reminder = -1  # another thread may still call wake()
        self._resources.close()


T = TypeVar("T")

log = logging.getLogger("pdkv")
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_IDLE_MILLISECONDS, _LOG_SECONDS = 5000, 1.0
_FIRST_THREADS, _SPARE_THREADS = 2, 4
# The switch interval stays short for this long after a transfer: its caller has yet to wake, and a
# rank does not see a pull coming.
_LINGER = 0.5

_Task = Callable[[], Callable[[], object] | None]  # it gives what tells the node of its end


class Loop:
    """Other threads `post` work to it and never take its lock, since a signal may stop them.

    A turn delivers the news, runs the node and sends what it asks for. All the loop's threads are
    alike: whichever hears some news takes the turn, and then runs the job or makes the reads
    that came of it. So a pull seldom changes threads, which beside a busy Python thread means
    waiting for the GIL. One thread is always left to listen, since a job may never return.
    """

    def __init__(
        self, settings: Settings, role: str, *, listen: bool = True, device: str = "cpu"
    ) -> None:
        self._device = device
        self.executor: Executor | None = None
        self._forks = threads.forks
        with contextlib.ExitStack() as stack:
            resources.make_sure_of_room()
            self._endpoint = Endpoint([derive(secret) for secret in settings.secret])
            stack.callback(self._endpoint.close)
            where = settings.listen, settings.ports, settings._first_engine
            port = self._endpoint.listen(*where) if listen else 0
            self._alarm = Alarm(self._endpoint.own_descriptors)
            stack.callback(self._alarm.close)
            self._endpoint.start(self._alarm.epoll.fileno())
            self.sockets = self._endpoint.sockets
            self._resources = stack.pop_all()
        jitter, fresh_id = random.Random().random, partial(_fresh_id, [])
        self._runtime = Runtime(time.monotonic(), settings.policy, jitter, fresh_id)
        self._runtime.slow_pull = settings.slow_pull
        self.node = Node(self._runtime, role, f"{settings.host}:{port}")
        self._switch_interval = settings.switch_interval
        self._hurried_until = math.inf  # while the switch interval is short
        self._lock = threading.RLock()  # of the node, the sockets, and the next three
        self._tasks: deque[_Task] = deque()
        self._threads: set[threading.Thread] = set()
        self._free: set[threading.Thread] = set()  # those that are not running a job
        self._inbox: deque[Callable[[], object]] = deque()
        self._awaited: dict[Promise[Any], bool] = {}
        self._stopping = False
        # A handler may be slow, or wait for a lock that a signal has caught the caller holding.
        self._logger = Worker("pdkv-log", device)
        try:
            self._logger.start()
            with self._lock:
                for _ in range(_FIRST_THREADS):
                    self._add_thread()
        except BaseException:
            self.stop()
            raise
        self._alarm.wake()  # the first turn checks every socket

    def post(self, work: Callable[[], object], awaited: Promise[Any] | None = None) -> None:
        """Run `work` in the next turn. If the loop ends first, `awaited` gets the cause."""
        threads.check_not_forked(self._forks)
        if awaited:
            self._awaited[awaited] = True
        self._alarm.post(self._inbox, work)
        if self._stopping:
            self._inbox.clear()
            if awaited:
                self.resolve(awaited, self.death())

    def post_within(self, seconds: float, work: Callable[[], object]) -> None:
        """Wake no thread now. `work` still runs before any later `ask`, `call` or request."""
        self.node.arrivals.append(work)
        self._alarm.wake_within(seconds)
        self.hurry()

    def hurry(self) -> None:
        """A transfer is about to start, and the loop's first wake should be quick too."""
        if self._switch_interval:
            self._hurried_until = time.monotonic() + _LINGER
            threads.shorten_gil_waits(self, self._switch_interval)
            if self._stopping:
                threads.restore_gil_waits(self)

    def resolve(self, awaited: Promise[T], value: T | BaseException) -> None:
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
        """Run it in the next turn, and wait; or run it here, once there are no more turns."""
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
        dead = self._runtime.dead
        status, message = dead.value if dead.done else CLOSED
        return AgentDeadError(f"{message} ({status}){consequence}", status=status)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=f"pdkv-{self.node.role}", daemon=True)
        resources.start(thread)
        self._threads.add(thread)
        self._free.add(thread)

    def _work(self) -> None:
        me = threading.current_thread()
        join_device(self._device)
        pump_news = [self.sockets.bell]
        while not self._stopping:
            news = self.sockets.wait(_IDLE_MILLISECONDS)
            if not news and self._retire(me):
                return
            task = self._turn(me, None if news == pump_news else news)
            while task:
                task = self._turn(me, None, task())
        self._alarm.wake()  # the next thread

    def _run_job(self, executor: Executor | None, run: Run) -> Callable[[], object]:
        if isinstance(run.job, QueryEvents):
            result = query_events(run.job)
        else:
            assert executor
            result = executor.run(run.job)
        return partial(self._runtime.jobs.on_result, run.number, result)

    def _retire(self, me: threading.Thread) -> bool:
        with self._lock:
            if len(self._free) <= _SPARE_THREADS:
                return False
            self._free.discard(me)
            self._threads.discard(me)
            return True

    def _turn(
        self,
        me: threading.Thread,
        news: Iterable[int] | None,
        report: Callable[[], object] | None = None,
    ) -> _Task | None:
        """Gives this thread its next task, if there is one.

        With neither news nor a report, it is the pump that has woken it, most often for a read.
        """
        try:
            with self._lock:
                self._free.add(me)
                if self._stopping:
                    return None
                if report:
                    report()
                pump = self.executor.reader_pump if self.executor else None
                if news is not None or report or not pump or pump.has_ends():
                    self._run_node(news or ())
                    self._set_alarm()
                return self._take_task(me, pump)
        except BaseException as error:
            self._fail(error)
            return None

    def _run_node(self, news: Iterable[int]) -> None:
        runtime, endpoint, inbox = self._runtime, self._endpoint, self._inbox
        runtime.now = now = time.monotonic()
        if now >= self._alarm.due:  # after a pause of this process, replies come before timeouts
            news = endpoint.descriptors
        self.node.catch_up()
        while inbox:
            inbox.popleft()()
        endpoint.receive(news, self.node)
        for _ in range(2):  # a send can swallow the sign of other news
            self.node.hear_pumps()
            runtime.run()
            for output in runtime.outputs:
                if isinstance(output, Send):
                    endpoint.send(output.address, output.number, output.request)
                elif isinstance(output, Answer):
                    endpoint.reply(output.sender, output.number, output.reply)
                elif isinstance(output, Run):
                    self._tasks.append(partial(self._run_job, self.executor, output))
                elif isinstance(output, HangUp):
                    endpoint.hang_up(output.address)
                else:
                    self._logger.submit(partial(_log, output))
            runtime.outputs.clear()
            endpoint.flush()
            endpoint.receive((), self.node)
            if not runtime.outputs and runtime.next_due() > now:
                break
        if runtime.outputs or endpoint.busy():
            self._alarm.wake()

    def _set_alarm(self) -> None:
        now = self._runtime.now
        if self.node.transferring():
            self.hurry()
        elif self._hurried_until <= now:
            self._hurried_until = math.inf
            threads.restore_gil_waits(self)
        self._alarm.wake_at(min(self._runtime.next_due(), self._hurried_until), now)

    def _take_task(self, me: threading.Thread, pump: _native.ReaderPump | None) -> _Task | None:
        """A read comes first, since the link waits for it."""
        if len(self._free) == 1 and (self._tasks or (pump and pump.can_read())):
            try:
                self._add_thread()
            except RuntimeError:  # the task waits for a thread that is running another
                return None
        task: _Task
        if pump and len(self._free) > 1 and (read := pump.take_read()):
            assert self.executor and self.node.puller
            task = partial(
                make_reads, self.executor.library, pump, self.node.puller.pumping.parts, read
            )
        else:
            if pump and pump.has_ends():  # they must not wait for this thread's job
                self._alarm.wake()
            if not self._tasks:
                return None
            task = self._tasks.popleft()
        self._free.discard(me)
        if self._tasks:
            self._alarm.wake()
        return task

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._runtime.dead.set(Outcome(Status.UNKNOWN_ERROR, f"internal error: {error!r}"))
            self._stopping, self.node.state = True, State.DEAD
            self._logger.submit(partial(log.error, "the agent's thread has failed", exc_info=error))
            try:
                if self.node.desk:
                    self.node.desk.abandon()
            finally:
                self._abandon()
                self._release()

    def _abandon(self) -> None:
        for awaited in list(self._awaited):
            self.resolve(awaited, self.death())

    def _release(self) -> None:
        threads.restore_gil_waits(self)
        self._tasks.clear()
        self._inbox.clear()
        self.node.arrivals.clear()
        self._endpoint.close()
        self._alarm.wake()

    def stop(self) -> None:
        """A thread whose job has not returned is left behind."""
        with self._lock:
            self._stopping = True
            self._release()
            waiting = self._free - {threading.current_thread()}
        self._abandon()
        for thread in waiting:
            thread.join()
        self._resources.close()
        self._logger.flush(_LOG_SECONDS)
        self._logger.close()


def _log(note: Note) -> None:
    with contextlib.suppress(Exception):  # a handler of the program's own
        log.log(_LEVELS[note.level], "%s", printable(note.text))


def _fresh_id(spare: list[str]) -> str:
    """Many are drawn at a time, since each draw is a system call that lets go of the GIL."""
    while True:
        try:
            return spare.pop()
        except IndexError:  # not checked beforehand, since callers' threads draw too
            spare += secrets.token_bytes(16 * 256).hex(" ", 16).split()
