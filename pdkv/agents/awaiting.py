"""Awaiting a pull, so that asyncio never reports its end while it can still write."""

import asyncio
import contextlib
import inspect
import types
from collections.abc import Callable, Generator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pdkv.driver.promise import Promise

# For each event loop, the pulls whose awaits are being cancelled at this moment.
_cancelled: WeakKeyDictionary[asyncio.AbstractEventLoop, list[Promise[Any]]] = WeakKeyDictionary()


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the event loop has closed
        loop.call_soon_threadsafe(callback, *args)


def until_ended(
    promise: Promise[Any], cancel: Callable[[], object], early: bool
) -> Generator[Any, None, None]:
    """Cancelling this cancels the pull, and is passed on once that has ended.

    It is `early` when `start_early` takes the first step, and not a task.
    """
    try:
        if early:
            yield
        yield from _wait(promise).__await__()
    except asyncio.CancelledError:
        cancel()
        yield from _outlast(promise).__await__()
        raise


async def _wait(promise: Promise[Any]) -> None:
    if not promise.done:
        ended = asyncio.Event()
        promise.then(partial(call_on, asyncio.get_running_loop(), ended.set))
        await ended.wait()


async def _outlast(promise: Promise[Any]) -> None:
    """Pulls that are cancelled together end together: `gather` raises when its first child does."""
    loop = asyncio.get_running_loop()
    if loop not in _cancelled:
        # Tasks that were cancelled with this one hear of it within a round or two.
        loop.call_soon(loop.call_soon, _cancelled.pop, loop)
    together = _cancelled.setdefault(loop, [])
    together.append(promise)
    while _cancelled.get(loop) is together:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
    while together:
        with contextlib.suppress(asyncio.CancelledError):
            last = together[-1]
            await _wait(last)
            if together and together[-1] is last:
                together.pop()


def start_early(frame: types.FrameType | None, start: Callable[[Any], object]) -> None:
    """If `frame` is `ensure_future`, give `start` the coroutine that it is about to make a task of.

    A task that is cancelled before its first step ends at once, and never tells what it was to
    await; `wait_for(pull, 0)` does just that. asyncio has no hook for it, so we take that step.
    """
    if not (frame and frame.f_code.co_name.endswith("ensure_future")):
        return

    def before_the_task() -> None:
        for value in list(frame.f_locals.values()):
            if inspect.iscoroutine(value) and inspect.getcoroutinestate(value) == "CORO_CREATED":
                start(value)
            if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == "GEN_CREATED":
                start(value)  # before Python 3.12

    with contextlib.suppress(RuntimeError):  # no event loop, as ensure_future will say itself
        (frame.f_locals.get("loop") or asyncio.get_event_loop()).call_soon(before_the_task)
