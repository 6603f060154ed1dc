"""The thread that drives one Node: it owns the sockets, and hands the jobs to workers."""

import logging
import os
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from pdkv.agents.device import Device
from pdkv.agents.settings import Settings
from pdkv.agents.workers import Workers
from pdkv.config import printable
from pdkv.control.endpoint import Endpoint
from pdkv.control.keys import derive
from pdkv.core.actions import Answer, HangUp, Output, Run, Send
from pdkv.core.context import Context
from pdkv.core.node import CLOSED, Node, State
from pdkv.errors import AgentDeadError
from pdkv.status import Outcome, Status

T = TypeVar("T")

log = logging.getLogger("pdkv")
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class Loop:
    """Other threads `post` work to it, or enter it with `with` for a quick look at the node."""

    def __init__(self, settings: Settings, role: str, *, listen: bool = True) -> None:
        self.device: Device | None = None
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._endpoint = Endpoint([derive(secret) for secret in settings.secret], self._wakeup)
        try:
            port = self._endpoint.listen(settings.listen, settings.ports) if listen else 0
        except BaseException:
            self._endpoint.close()
            os.close(self._wakeup)
            raise
        fresh_id = partial(secrets.token_hex, 16)
        self._context = Context(time.monotonic(), settings.policy, random.Random().random, fresh_id)
        self.node = Node(self._context, role, f"{settings.host}:{port}")
        self._workers = Workers("pdkv-worker")
        self._core_lock = threading.RLock()
        self._post_lock = threading.Lock()
        self._inbox: deque[Callable[[], object]] = deque()
        self._awaited: set[Future[Any]] = set()
        self._woken = self._stopping = self._stopped = False
        self._due: float | None = None
        self._thread = threading.Thread(target=self._run, name=f"pdkv-{role}", daemon=True)
        self._thread.start()

    def __enter__(self) -> Node:
        self._core_lock.acquire()
        self._context.now = time.monotonic()
        return self.node

    def __exit__(self, *_: object) -> None:
        due = self._context.next_due()
        sooner = due is not None and (self._due is None or due < self._due)
        self._core_lock.release()
        if sooner or self._context.outputs:
            self.post(_nothing)

    def post(self, work: Callable[[], object], awaited: "Future[Any] | None" = None) -> None:
        """Run `work` on the loop's thread. If the loop ends first, `awaited` gets the cause."""
        with self._post_lock:
            if not self._stopped:
                self._inbox.append(work)
                if awaited:
                    self._awaited.add(awaited)
                if not self._woken:
                    self._woken = True
                    os.eventfd_write(self._wakeup, 1)
                return
        if awaited:
            awaited.set_exception(self.death())

    def resolve(self, awaited: "Future[T]", value: T | BaseException) -> None:
        self._awaited.discard(awaited)
        if isinstance(value, BaseException):
            awaited.set_exception(value)
        else:
            awaited.set_result(value)

    def call(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run one of the core's coroutines, and wait for it."""
        result: Future[T] = Future()
        self.post(lambda: self._context.spawn(start()).then(partial(self.resolve, result)), result)
        return result.result()

    def death(self, consequence: str = "") -> AgentDeadError:
        dead = self._context.dead
        status, message = dead.value if dead.done else CLOSED
        return AgentDeadError(f"{message} ({status}){consequence}", status=status)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._turn()
        except BaseException as error:
            log.exception("the agent's thread has failed")
            with self._core_lock:
                self._context.dead.set(Outcome(Status.UNKNOWN_ERROR, f"internal error: {error!r}"))
                self.node.state = State.DEAD
                if self.node.desk:
                    self.node.desk.abandon()
        finally:
            with self._post_lock:
                self._stopped = True
            self._endpoint.close()
            os.close(self._wakeup)
            for awaited in list(self._awaited):
                self.resolve(awaited, self.death())

    def _turn(self) -> None:
        context, due = self._context, self._due
        ready = self._endpoint.wait(None if due is None else max(0.0, due - time.monotonic()))
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
            self._woken = False
        with self._core_lock:
            context.now = time.monotonic()
            for _ in range(len(self._inbox)):
                self._inbox.popleft()()
            self._endpoint.receive(ready, self.node)
            context.run()
            outputs = context.outputs[:]
            context.outputs.clear()
            self._due = context.next_due()
        for output in outputs:
            self._carry_out(output)
        self._endpoint.flush()

    def _carry_out(self, output: Output) -> None:
        if isinstance(output, Send):
            self._endpoint.send(output.address, output.number, output.request)
        elif isinstance(output, Answer):
            self._endpoint.reply(output.route, output.number, output.reply)
        elif isinstance(output, Run):
            assert self.device
            self._workers.submit(partial(self._work, self.device, output))
        elif isinstance(output, HangUp):
            self._endpoint.hang_up(output.address)
        elif log.isEnabledFor(level := _LEVELS[output.level]):
            log.log(level, "%s", printable(output.text))

    def _work(self, device: Device, run: Run) -> None:
        self.post(partial(self._context.on_result, run.number, device.run(run.job)))

    def stop(self) -> None:
        self._stopping = True
        self.post(_nothing)
        self._thread.join()
        self._workers.close(0.0 if self._context.jobs else 1.0)


def _nothing() -> None:
    pass
