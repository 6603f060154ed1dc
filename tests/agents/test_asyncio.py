"""Nothing in asyncio may say that a pull is over while it can still write."""

import asyncio
import sys
import threading

import pytest

import pdkv
from pdkv.driver.threads import Promise
from tests.engines import eventually
from tests.sides import ELSEWHERE, PATIENCE, WAVE


@pytest.fixture
def pull(prompt, decode):
    """Its read is stuck halfway, until a while after it has been cancelled."""
    decode.stall(prompt.put())

    def resume():
        eventually(lambda: decode.has_stopped_a_pull() or decode.stalled.done())
        decode._stall.close()

    thread = threading.Thread(target=resume)
    thread.start()
    yield decode.stalled
    thread.join()
    assert decode.sound(decode.stalled).loaded_tokens >= WAVE


async def cancelled(awaitable, steps):
    task = asyncio.ensure_future(awaitable)
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    await task


async def cancelled_often(pull):
    task = asyncio.ensure_future(pull)
    while task.cancel():
        await asyncio.sleep(0)
    await task


async def awaiting(awaitable):
    return await awaitable


async def timed_out(pull, seconds):
    async with asyncio.timeout(seconds):
        await pull


async def beside_a_failure(pull):
    async with asyncio.TaskGroup() as group:
        group.create_task(awaiting(pull))
        await asyncio.sleep(0)
        raise KeyError


Cancelled, Timeout = asyncio.CancelledError, asyncio.TimeoutError
WAYS = {
    "wait_for 0": (lambda pull: asyncio.wait_for(pull, 0), Timeout),
    "wait_for -1": (lambda pull: asyncio.wait_for(pull, -1), Timeout),
    "wait_for 1 ns": (lambda pull: asyncio.wait_for(pull, 1e-9), Timeout),
    "wait_for 10 ms": (lambda pull: asyncio.wait_for(pull, 0.01), Timeout),
    "wait_for gather": (lambda pull: asyncio.wait_for(asyncio.gather(pull), 0), Timeout),
    "wait_for, cancelled": (lambda pull: cancelled(asyncio.wait_for(pull, 99), 1), Cancelled),
    "a task before its first step": (lambda pull: cancelled(pull, 0), Cancelled),
    "a task after it": (lambda pull: cancelled(pull, 2), Cancelled),
    "a task again and again": (cancelled_often, Cancelled),
    "gather": (lambda pull: cancelled(asyncio.gather(pull), 0), Cancelled),
}
if sys.version_info >= (3, 11):
    WAYS |= {
        "timeout 0": (lambda pull: timed_out(pull, 0), Timeout),
        "timeout 10 ms": (lambda pull: timed_out(pull, 0.01), Timeout),
        "TaskGroup": (beside_a_failure, ExceptionGroup),  # noqa: F821
    }


@pytest.mark.parametrize("eager", [False, True][: 1 + (sys.version_info >= (3, 12))])
@pytest.mark.parametrize("way", WAYS)
def test_giving_up_raises_only_once_the_pull_has_ended(pull, way, eager):
    async def main():
        if eager:
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        give_up, error = WAYS[way]
        with pytest.raises(error):
            await give_up(pull)
        assert pull.done() and not pull.result().ok

    asyncio.run(main())


@pytest.mark.parametrize("steps", [0, 2])
def test_a_cancelled_gather_waits_for_its_slowest_pull(prompt, decode, steps):
    decode.stall(prompt.put())
    quick = decode.pull(prompt.put("quick", ELSEWHERE), into=ELSEWHERE)

    async def main():
        giving_up = asyncio.ensure_future(cancelled(asyncio.gather(quick, decode.stalled), steps))
        await quick
        assert not (await asyncio.wait([giving_up], timeout=0.05))[0]
        decode._stall.close()
        with pytest.raises(Cancelled):
            await giving_up
        assert decode.stalled.done()

    asyncio.run(main())


def test_the_end_of_asyncio_run_waits_for_a_pull_that_was_left(pull):
    async def main():
        return asyncio.ensure_future(pull)

    assert asyncio.run(main()).cancelled() and pull.done()


def test_a_task_that_was_cancelled_before_its_loop_ran_waits_too(pull):
    loop = asyncio.new_event_loop()
    task = asyncio.ensure_future(pull, loop=loop)
    task.cancel()
    with pytest.raises(Cancelled):
        loop.run_until_complete(task)
    loop.close()
    assert pull.done()


@pytest.mark.parametrize("when", ["ALL_COMPLETED", "FIRST_COMPLETED", "FIRST_EXCEPTION"])
def test_wait_wakes_when_the_pull_ends_and_cancels_nothing(prompt, decode, when):
    decode.stall(prompt.put())

    async def main():
        done, pending = await asyncio.wait([decode.stalled], timeout=0.01, return_when=when)
        assert not done and len(pending) == 1
        asyncio.get_running_loop().call_soon(decode._stall.close)
        (done,), pending = await asyncio.wait(pending, return_when=when)
        assert done.result().ok and done.exception() is None and not pending
        assert (await asyncio.wait([decode.stalled]))[0]

    asyncio.run(main(), debug=True)  # which also refuses a call from the wrong thread


def test_shield_and_as_completed_leave_the_pull_running(prompt, decode):
    decode.stall(prompt.put())

    async def main():
        with pytest.raises(Timeout):
            await asyncio.wait_for(asyncio.shield(decode.stalled), 0)
        with pytest.raises(Timeout):
            await next(iter(asyncio.as_completed([decode.stalled], timeout=0.01)))
        decode._stall.close()
        assert [(await each).ok for each in asyncio.as_completed([decode.stalled])] == [True]
        assert (await asyncio.wait_for(decode.stalled, PATIENCE)).ok

    asyncio.run(main())


def test_the_pull_s_own_cancel_gives_a_result_and_callbacks_keep_their_thread(pull):
    threads, called = [], threading.Event()

    async def main():
        pull.add_done_callback(threads.append)
        assert pull.remove_done_callback(threads.append) == 1
        pull.add_done_callback(lambda _: (threads.append(threading.get_ident()), called.set()))
        pull.cancel()
        assert called.wait(PATIENCE)
        return await pull

    assert asyncio.run(main()).status is pdkv.Status.REQUEST_ALREADY_COMPLETED
    assert len(threads) == 1 and threads != [threading.get_ident()] and not pull.cancelled()


@pytest.mark.parametrize("kind", [pdkv.AgentDeadError, pdkv.InvalidArgumentError])
@pytest.mark.parametrize("steps", [None, 0, 2])
def test_the_pull_s_own_error_is_passed_on_even_by_a_cancelled_await(kind, steps):
    promise, error = Promise(), kind("it failed")
    pull = pdkv.Pull(promise, cancel=lambda: promise.set(error), callbacks=None)

    async def main():
        if steps is None:
            asyncio.get_running_loop().call_soon(pull.cancel)
            await pull
        else:
            await cancelled(pull, steps)

    with pytest.raises(kind) as raised:
        asyncio.run(main())
    assert raised.value is error and pull.exception() is error
