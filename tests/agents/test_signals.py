"""A signal may land anywhere in a public call: to raise there, or to run a handler there."""

import dis
import itertools
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import pdkv
from pdkv.sim import instances
from tests import ROOT
from tests.agents.test_life import footprint, returns_to
from tests.engines import UNTOUCHED, Event, eventually, filled_with, holds, make_cache, prefill
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, Decode

pytestmark = pytest.mark.timeout(180)
PACKAGE = Path(pdkv.__file__).parent
STATEFUL = tuple(str(PACKAGE / part) for part in ("agents", "driver", "cache/pool.py"))


def interrupt():
    raise KeyboardInterrupt


class Landing:
    """Runs `handler` at the n-th step of a call, in the code that has state."""

    def __init__(self, n, handler, step):
        self._left, self._handler, self._step = n, handler, step
        self.landed = self.raised = False

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(STATEFUL):
            return None
        frame.f_trace_opcodes = self._step == "opcode"
        # Python delivers no signal as a frame returns: the next place is in its caller.
        returning = frame.f_code.co_code[frame.f_lasti] == RETURN
        if event in ("call", self._step) and not (returning or self.landed):
            self._left -= 1
            if self._left < 0:
                self.landed = True
                self._handler()
        return self._trace

    def __call__(self, call, *args, **keywords):
        before = sys.gettrace()
        sys.settrace(self._trace)
        try:
            return call(*args, **keywords)
        except (KeyboardInterrupt, pdkv.AgentDeadError, pdkv.AgentUnhealthyError):
            self.raised = True
            return None
        finally:
            sys.settrace(before)


RETURN = dis.opmap["RETURN_VALUE"]


def everywhere(handler=interrupt, step="opcode" if sys.version_info[:2] == (3, 11) else "line"):
    for n in itertools.count():
        yield (landing := Landing(n, handler, step))
        if not landing.landed:
            assert n > 2
            return


def test_an_interrupted_offer_makes_no_offer():
    with pdkv.PromptAgent(make_cache()) as prompt:
        for landing in everywhere():
            if not landing(prompt.offer, "req", BLOCKS, TOKENS):
                assert prompt.stats()["offers_open"] == 0 and prompt.released() == []
                prompt.offer("req", BLOCKS, TOKENS)
            prompt.revoke("req")
            assert prompt.released() == [pdkv.Released("req", BLOCKS, "revoked")]


def test_an_interrupted_repeat_of_a_shared_prefix_leaves_the_first(prompt, decode):
    ticket = prompt.put(readers=None)
    for landing in everywhere(step="line"):
        landing(pdkv.PromptAgent.offer, prompt, "req", BLOCKS, TOKENS, readers=None)
    assert decode.load(ticket).ok


def test_an_interrupted_released_loses_no_entry():
    with pdkv.PromptAgent(make_cache()) as prompt:
        for landing in everywhere():
            for name in "ab":
                prompt.offer(name, BLOCKS, TOKENS)
                prompt.revoke(name)
            ended = landing(prompt.released, PATIENCE) or prompt.released()
            assert [each.request_id for each in ended] == ["a", "b"] and not prompt.released()


@pytest.mark.parametrize("from_pool", [False, True])
def test_an_interrupted_pull_has_ended_and_keeps_no_block(prompt, decode, from_pool):
    ticket, pool = prompt.put(readers=None), pdkv.BlockPool(8)
    into, terms = (pool, {}) if from_pool else (INTO, {"after": Event(), "timeout": 1000})
    for landing in everywhere(step="line") if from_pool else everywhere():
        if pull := landing(decode.pull, ticket, into=into, **terms):
            pull.cancel()
            pool.free(pull.result().blocks)
        stats = decode.stats()
        assert stats["pulls_running"] + stats["pulls_waiting"] == 0
        assert pool.available == 8 and not any(decode._writing.flags) and not decode._loop._awaited
    assert decode.load(ticket).ok


def test_an_interrupted_refusal_leaves_the_other_pull_its_blocks(prompt, decode):
    ticket = prompt.put(readers=None)
    decode.stall(ticket)

    def clash():
        with pytest.raises(pdkv.InvalidArgumentError, match="still writing"):
            decode.pull(ticket, into=INTO)

    for landing in everywhere(step="line"):
        landing(clash)
    clash()
    assert decode.resume().ok


def test_an_interrupted_allocation_takes_no_block():
    pool = pdkv.BlockPool(4)
    for landing in everywhere():
        blocks = landing(pool.allocate, 3) or []
        assert pool.available == 4 - len(blocks)
        pool.free(blocks)


def test_the_other_calls_leave_the_agents_whole(prompt, decode):
    ticket = prompt.put("held", ELSEWHERE, readers=None)
    done = decode.pull(ticket, into=INTO)
    for call, *args in (
        (done.result,),
        (done.cancel,),
        (done.add_done_callback, id),
        (decode.hold, ticket),
        (decode.discard, ticket),
        (decode.link, [prompt.address]),
        (decode.unlink, [prompt.address]),
        (getattr, decode, "links"),
        (prompt.revoke, "none"),
        (prompt.released, 0.001),
        (prompt.stats,),
        (prompt.check_health,),
        (prompt.drain, 0),
    ):
        for landing in everywhere(step="line"):
            landing(call, *args)
    prompt.wake()
    assert done.result().ok and decode.load(prompt.put()).ok


def test_an_interrupted_sleep_or_wake_happens_whole_or_not_at_all(prompt, decode):
    libraries = len(instances())
    for landing in everywhere(step="line"):
        landing(decode.sleep)
        decode.sleep()
        assert len(instances()) == libraries - 1
        decode.wake()
    for landing in everywhere(step="line"):
        decode.sleep()
        landing(decode.wake)
        decode.wake()
        assert len(instances()) == libraries
    assert decode.load(prompt.put()).ok


def test_an_interrupted_start_or_close_leaves_nothing_behind():
    cache, before = make_cache(), footprint()
    for landing in everywhere(step="line"):
        if agent := landing(pdkv.DecodeAgent, cache, staging_bytes=0):
            agent.close()
    for landing in everywhere(step="line"):
        agent = pdkv.DecodeAgent(cache, staging_bytes=0)
        landing(agent.close)
        agent.close()
    assert returns_to(before)


@pytest.mark.parametrize("verb", ["close", "sleep"])
@pytest.mark.parametrize("call", ["offer", "released", "stats", "sleep", "close"])
def test_a_handler_may_stop_a_prompt_agent_anywhere(verb, call):
    cache, ended, interval = make_cache(), [], sys.getswitchinterval()

    def handler():
        prompt.stats()
        getattr(prompt, verb)()
        ended.extend(prompt.released())

    for landing in everywhere(handler, "line"):
        ended.clear()
        with pdkv.PromptAgent(cache, staging_bytes=0) as prompt:
            prompt.offer("old", ELSEWHERE, TOKENS)
            prompt.revoke("old")
            args = ("new", BLOCKS, TOKENS) if call == "offer" else ()
            value = landing(getattr(prompt, call), *args)
        ended += prompt.released() + (value if call == "released" else [])
        expected = ["new", "old"] if call == "offer" and value else ["old"]
        assert sorted(each.request_id for each in ended) == expected
        assert sys.getswitchinterval() == pytest.approx(interval)


STOPPED_BY = {"close": pdkv.Status.ENGINE_FINALIZED, "sleep": pdkv.Status.LINK_BUSY}


@pytest.mark.parametrize("verb", STOPPED_BY)
@pytest.mark.parametrize("from_pool", [False, True])
def test_a_handler_may_stop_a_decode_agent_anywhere_in_a_pull(prompt, verb, from_pool):
    ticket = prompt.put(readers=None)
    refused = stopped = 0
    for landing in everywhere(lambda: getattr(decode, verb)(), "line"):
        pool = pdkv.BlockPool(8)
        with Decode(staging_bytes=0) as decode:
            pull = landing(decode.pull, ticket, into=pool if from_pool else INTO)
            if landing.raised:
                refused += 1
                assert pool.available == 8 and filled_with(decode.cache, range(32), UNTOUCHED)
            else:
                result = pull.result()  # it raises if the pull's blocks are lost
                stopped += not result.ok
                assert result.ok or result.status is STOPPED_BY[verb]
                assert holds(decode.cache, "req", result.blocks, range(result.loaded_tokens))
                assert pool.available == 8 - (len(result.blocks) if from_pool else 0)
            if verb == "sleep":  # the pull has left no mark on its blocks that would refuse another
                decode.wake()
                assert decode.load(ticket).ok
    assert refused and stopped


@pytest.mark.parametrize("verb", ["close", "sleep"])
def test_stopping_while_reclaim_runs_loses_no_block(prompt, decode, verb):
    entered, go_on, threads = threading.Event(), threading.Event(), []

    def reclaim(_):
        threads.append(threading.current_thread())
        entered.set()
        go_on.wait(PATIENCE)
        pool.free(others)

    pool = pdkv.BlockPool(8, reclaim=reclaim)
    others = pool.allocate(6)
    pull = decode.pull(prompt.put(), into=pool)
    assert entered.wait(PATIENCE)
    getattr(decode, verb)()
    pool.free(pull.result().blocks)
    go_on.set()
    eventually(lambda: pool.available == 8)
    decode.close()
    threads[0].join(PATIENCE)
    assert pool.available == 8


def test_reclaim_may_close_the_agent(prompt, decode):
    pool = pdkv.BlockPool(8, reclaim=lambda _: decode.close())
    pool.allocate(8)
    assert decode.pull(prompt.put(), into=pool).result().status is pdkv.Status.ENGINE_FINALIZED


def serve_until_terminated():
    """Interrupts arrive all the time, and SIGTERM's handler closes both agents."""
    prompt, decode = pdkv.PromptAgent(make_cache()), pdkv.DecodeAgent(make_cache())
    interrupts = 0

    def on_alarm(_, frame):
        nonlocal interrupts
        while frame and frame.f_code.co_name not in ("offer", "pull", "released"):
            frame = frame.f_back
        if frame and frame.f_back.f_code.co_name == "serve_until_terminated":
            interrupts += 1
            raise KeyboardInterrupt

    def on_term(*_):
        signal.setitimer(signal.ITIMER_REAL, 0)
        decode.close()
        prompt.close()
        sys.exit(0)

    signal.signal(signal.SIGALRM, on_alarm)
    signal.signal(signal.SIGTERM, on_term)
    for n in itertools.count():
        ticket = pull = ended = None
        signal.setitimer(signal.ITIMER_REAL, (1 + n % 100) * 1e-6)
        try:
            ticket = prompt.offer("req", BLOCKS, TOKENS)
            pull = decode.pull(ticket, into=INTO)
            ended = prompt.released(PATIENCE)
        except KeyboardInterrupt:
            pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert not pull or pull.result().ok
        prompt.revoke("req")
        assert len(ended or prompt.released(PATIENCE if ticket else 0)) == bool(ticket)
        if interrupts == 200:
            print("enough", flush=True)


def test_real_signals_in_a_real_process():
    program = "from tests.agents.test_signals import serve_until_terminated as serve; serve()"
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stdout=-1) as child:
        try:
            assert child.stdout.readline() == b"enough\n"
            child.terminate()
            assert child.wait(PATIENCE) == 0
        finally:
            child.kill()


@pytest.mark.parametrize("twice", [False, True])
def test_a_reader_that_waits_for_an_interrupted_offer_gets_only_the_next_one(keep, twice):
    prompt, decode = keep(pdkv.PromptAgent(cache := make_cache())), keep(Decode())
    tokens, caught = list(range(TOKENS)), 0

    def let_the_reader_claim_and_interrupt():
        nonlocal caught
        prompt.stats()  # the desk catches up
        if "req" in prompt._desk.book.by_request:
            eventually(lambda: prompt.claimed("req"))
            caught += 1
            if twice:
                interrupt_the_next_question()
        raise KeyboardInterrupt

    def interrupt_the_next_question():
        def ask(_):
            del prompt._loop.ask
            raise KeyboardInterrupt

        prompt._loop.ask = ask

    for number, landing in enumerate(everywhere(let_the_reader_claim_and_interrupt, "line")):
        terms = {"name": f"room {number}", "tokens": tokens}
        name = pdkv.OfferName(prompt.address, terms["name"], TOKENS)
        decode.wipe()
        pull = decode.pull(name, into=INTO, tokens=tokens, after=(may_write := Event()))
        prefill(cache, "req", BLOCKS, TOKENS)
        if landing(prompt.offer, "req", BLOCKS, TOKENS, **terms):
            may_write.set()
        else:
            prefill(cache, "the next request", BLOCKS, TOKENS)
            may_write.set()
            assert prompt.stats()["offers_open"] == 0 and prompt.released() == []
            prefill(cache, "req", ELSEWHERE, TOKENS)
            prompt.offer("req", ELSEWHERE, TOKENS, **terms)
        assert decode.sound(pull).ok
        assert [each.reason for each in prompt.released(PATIENCE)] == ["pulled"]
    assert caught
    prompt.check_health()
