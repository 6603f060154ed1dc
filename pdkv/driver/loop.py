"""Drives one Node with real sockets and a real clock, and hands its jobs to workers."""

import logging
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

from pdkv.control.endpoint import Endpoint
from pdkv.control.keys import derive
from pdkv.core.node import CLOSED, Node, State
from pdkv.core.runtime.effects import Answer, HangUp, Note, Run, Send
from pdkv.core.runtime.runtime import Runtime
from pdkv.driver.executor import Executor
from pdkv.driver.promise import Promise
from pdkv.driver.workers import Workers
from pdkv.errors import AgentDeadError
from pdkv.parse import printable
from pdkv.settings import Settings
from pdkv.status import Outcome, Status

T = TypeVar("T")

log = logging.getLogger("pdkv")
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

_Task = tuple[Executor, Run]


class Loop:
    """Other threads `post` work to it, or enter it with `with` for a quick look at the node.

    A turn delivers the news, runs the node and carries out what it asks for. The loop's own thread
    takes most turns. A worker takes the one after its job, and goes on with the next job itself:
    beside a busy Python thread, each change of thread waits 5 ms for the GIL.
    """

    def __init__(self, settings: Settings, role: str, *, listen: bool = True) -> None:
        self.executor: Executor | None = None
        self._endpoint = Endpoint([derive(secret) for secret in settings.secret])
        try:
            port = self._endpoint.listen(settings.listen, settings.ports) if listen else 0
        except BaseException:
            self._endpoint.close()
            raise
        jitter, fresh_id = random.Random().random, partial(_fresh_id, [])
        self._runtime = Runtime(time.monotonic(), settings.policy, jitter, fresh_id)
        self.node = Node(self._runtime, role, f"{settings.host}:{port}")
        self._workers = Workers("pdkv-worker")
        self._turn_lock = threading.Lock()  # and with it, the sockets
        self._core_lock = threading.RLock()
        self._post_lock = threading.Lock()
        self._inbox: deque[Callable[[], object]] = deque()
        self._awaited: set[Promise[Any]] = set()
        self._woken = self._stopping = self._stopped = False
        self._next_turn = 0.0  # when the loop's thread takes a turn at the latest
        self._thread = threading.Thread(target=self._run, name=f"pdkv-{role}", daemon=True)
        self._thread.start()

    def __enter__(self) -> Node:
        self._core_lock.acquire()
        self._runtime.now = time.monotonic()
        return self.node

    def __exit__(self, *_: object) -> None:
        urgent = self._runtime.outputs or self._runtime.next_due() < self._next_turn
        self._core_lock.release()
        if urgent:
            self.post(_nothing)

    def post(self, work: Callable[[], object], awaited: Promise[Any] | None = None) -> None:
        """Run `work` in the next turn. If the loop ends first, `awaited` gets the cause."""
        with self._post_lock:
            if not self._stopped:
                if awaited:
                    self._awaited.add(awaited)
                self._inbox.append(work)
                if not self._woken:
                    self._woken = True
                    self._endpoint.wake()
                return
        if awaited:
            awaited.set(self.death())

    def resolve(self, awaited: Promise[T], value: T | BaseException) -> None:
        self._awaited.discard(awaited)
        awaited.set(value)

    def call(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run one of the core's coroutines, and wait for it."""
        result: Promise[T] = Promise()
        self.post(lambda: self._runtime.spawn(start()).then(partial(self.resolve, result)), result)
        return result.result()

    def death(self, consequence: str = "") -> AgentDeadError:
        dead = self._runtime.dead
        status, message = dead.value if dead.done else CLOSED
        return AgentDeadError(f"{message} ({status}){consequence}", status=status)

    def _run(self) -> None:
        try:
            while not self._stopping:
                news = self._endpoint.wait(self._next_turn - time.monotonic())
                with self._turn_lock:
                    self._woken = False
                    self._turn(news, by_worker=False)
        finally:
            with self._turn_lock, self._post_lock:
                self._stopping = self._stopped = True
            for awaited in list(self._awaited):
                self.resolve(awaited, self.death())
            self._endpoint.close()

    def _work(self, task: _Task | None) -> None:
        while task:
            executor, run = task
            report = partial(self._runtime.jobs.on_result, run.number, executor.run(run.job))
            # Timers are left to the loop's thread, which first looks for their replies.
            if time.monotonic() >= self._next_turn or not self._turn_lock.acquire(blocking=False):
                self.post(report)
                return
            try:
                self._inbox.append(report)
                task = self._turn((), by_worker=True)
            finally:
                self._turn_lock.release()

    def _turn(self, news: Iterable[tuple[int, int]], *, by_worker: bool) -> _Task | None:
        """Gives a worker its next job, if there is one."""
        runtime, endpoint, kept = self._runtime, self._endpoint, None
        if self._stopping:
            return None
        try:
            with self._core_lock:
                runtime.now = time.monotonic()
                for _ in range(len(self._inbox)):
                    self._inbox.popleft()()
                endpoint.receive(news, self.node)
                runtime.run()
                outputs = runtime.outputs[:]
                runtime.outputs.clear()
                due = runtime.next_due()
                if not by_worker:
                    self._next_turn = due
            for output in outputs:
                if not isinstance(output, Run):
                    self._carry_out(output)
                    continue
                assert self.executor
                if by_worker and not kept:
                    kept = self.executor, output
                else:
                    self._workers.submit(partial(self._work, (self.executor, output)))
            if not kept:  # a send lets go of the GIL, and the next job should not wait for that
                endpoint.flush()
            if endpoint.busy() or due < self._next_turn:
                self.post(_nothing)
        except BaseException as error:
            self._fail(error)
            return None
        return kept

    def _carry_out(self, output: Send | Answer | HangUp | Note) -> None:
        if isinstance(output, Send):
            self._endpoint.send(output.address, output.number, output.request)
        elif isinstance(output, Answer):
            self._endpoint.reply(output.sender, output.number, output.reply)
        elif isinstance(output, HangUp):
            self._endpoint.hang_up(output.address)
        elif log.isEnabledFor(level := _LEVELS[output.level]):
            log.log(level, "%s", printable(output.text))

    def _fail(self, error: BaseException) -> None:
        self._stopping = True
        self.post(_nothing)
        with self._core_lock:
            self._runtime.dead.set(Outcome(Status.UNKNOWN_ERROR, f"internal error: {error!r}"))
            self.node.state = State.DEAD
            log.error("the agent's thread has failed", exc_info=error)
            if self.node.desk:
                self.node.desk.abandon()

    def stop(self) -> None:
        self._stopping = True
        self.post(_nothing)
        self._thread.join()
        self._workers.close(0.0 if self._runtime.jobs.running else 1.0)


def _fresh_id(spare: list[str]) -> str:
    """Many are drawn at a time, since each draw is a system call that lets go of the GIL."""
    if not spare:
        spare += secrets.token_bytes(16 * 256).hex(" ", 16).split()
    return spare.pop()


def _nothing() -> None:
    pass
