"""Draining, sleeping, changing role, dying and closing."""

import gc
import json
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import pdkv
from pdkv import Status
from pdkv.cache.memory import allocate_bytes
from pdkv.core.offers.book import Book
from pdkv.core.offers.desk import Desk
from pdkv.plan.cost import Pace
from pdkv.pump.copier import Copier
from pdkv.pump.places import host_copier
from pdkv.sim import Fault, inject, instances
from tests import ROOT
from tests.engines import eventually, make_cache
from tests.remote import Remote
from tests.sides import ELSEWHERE, INTO, PATIENCE, TOKENS, WAVE, Decode, Prompt, RankSide, health


def footprint():
    gc.collect()
    me = psutil.Process()
    return {"threads": me.num_threads(), "descriptors": me.num_fds(), "libraries": len(instances())}


def returns_to(before):
    return eventually(lambda: all(now <= before[name] for name, now in footprint().items()))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("secret", [None, "open sesame"])
def test_close_leaves_no_thread_or_descriptor(monkeypatch, vacant, transport, secret):
    def use():
        with (
            Prompt(secret=secret) as prompt,
            Decode(secret=secret, path="staged") as decode,
            pdkv.TicketHolder(secret=secret) as holder,
        ):
            holder.hold(prompt.put("held", ELSEWHERE))
            decode.link([vacant], atomic=False)
            with inject(Fault("pull", Status.TIMEOUT, times=1)):
                pull = decode.pull(prompt.put(), into=INTO)
                pull.add_done_callback(print)
                assert pull.result().ok

    monkeypatch.setenv("PDKV_SIM_TRANSPORT", transport)
    before = footprint()
    for _ in range(3):
        use()
    assert returns_to(before)


def test_a_start_that_fails_leaves_nothing_behind(vacant):
    before = footprint()
    for call in "init", "register":
        with inject(Fault(call, Status.FAILED)), pytest.raises(pdkv.PdkvError):
            Prompt()
    with pytest.raises(pdkv.LinkError):
        pdkv.PromptAgent.for_ranks([vacant])
    assert returns_to(before)


def test_peers_that_come_and_go_leave_nothing_behind(prompt, decode):
    def visit():
        with Prompt() as other_prompt, Decode() as other_decode:
            assert decode.load(other_prompt.put()).ok and other_decode.load(prompt.put()).ok
        prompt.ends()

    visit()
    before = footprint()["descriptors"]
    for _ in range(8):
        visit()
    eventually(lambda: not (decode.linked_clusters() or prompt.linked_clusters()))
    assert eventually(lambda: footprint()["descriptors"] <= before)


@pytest.mark.parametrize("kind", [pdkv.PromptAgent, pdkv.DecodeAgent])
def test_a_closed_agent_lets_go_of_its_cache(kind):
    cache = make_cache()
    agent, alive = kind(cache), weakref.ref(cache)
    del cache
    agent.close()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("kind", [pdkv.PromptAgent, pdkv.DecodeAgent])
def test_an_agent_that_sleeps_lets_go_of_its_staging_area(keep, monkeypatch, kind):
    def allocate(*arguments, **options):
        areas.append(weakref.ref(area := allocate_bytes(*arguments, **options)))
        return area

    areas = []
    monkeypatch.setattr("pdkv.driver.executor.allocate_bytes", allocate)
    agent = keep(kind(make_cache()))
    gc.disable()
    try:
        agent.sleep()
        assert areas[0]() is None
    finally:
        gc.enable()


def test_a_copy_that_never_returns_ends_the_pulls_of_every_link(keep, monkeypatch):
    def stuck(self, cache, staging, _, started):
        self.native = host_copier(cache, staging)
        self.native.use_thread()
        started.set_result(None)
        over.wait()
        self.native.serve()

    prompts, over = [keep(Prompt()) for _ in range(2)], threading.Event()
    monkeypatch.setattr(Copier, "_run", stuck)
    decode = keep(Decode(path="staged", policy={"call_timeout": 0.5, "pull_timeout": PATIENCE}))
    try:
        pulls = [
            decode.pull(prompt.put(), into=into)
            for prompt, into in zip(prompts, (INTO, ELSEWHERE), strict=True)
        ]
        assert all(isinstance(pull.exception(), pdkv.AgentDeadError) for pull in pulls)
    finally:
        over.set()


def test_a_program_that_forgets_to_close_still_exits():
    program = (
        "from tests.sides import *\n"
        "from tests.engines import Event\n"
        "prompt, decode = Prompt().__enter__(), Decode()\n"
        "decode.pull(prompt.put(), into=INTO, after=Event(), timeout=1000)\n"
    )
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, timeout=90, stderr=-1)
    assert ended.returncode == 0 and b"Traceback" not in ended.stderr


def test_a_closed_agent_refuses_work_and_still_answers(prompt, decode):
    ticket = prompt.put()
    for agent in prompt, decode, prompt, decode:
        agent.close()
    assert prompt.released(1000)[0].reason == "revoked" and prompt.released(1000) == []
    for new_work in (
        prompt.put,
        prompt.check_health,
        prompt.drain,
        prompt.sleep,
        prompt.wake,
        lambda: decode.pull(ticket, into=INTO),
        lambda: decode.link([prompt.address]),
        lambda: decode.unlink([prompt.address]),
    ):
        with pytest.raises(pdkv.AgentDeadError, match="closed") as caught:
            new_work()
        assert caught.value.status is Status.ENGINE_FINALIZED
    prompt.revoke("req")
    decode.hold(ticket)
    decode.discard(ticket)
    assert decode.check(ticket) == ticket and decode.links == []
    assert json.loads(json.dumps(decode.stats()))["state"] == "dead"


def test_close_wakes_a_thread_that_waits_for_releases(prompt):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(prompt.released, 2 * PATIENCE)
        eventually(lambda: prompt._ledger._news._callbacks)
        prompt.close()
        assert waiting.result(PATIENCE) == []


@pytest.mark.parametrize("verb", ["close", "sleep"])
def test_closing_or_sleeping_waits_for_the_wave_in_flight(prompt, decode, verb):
    decode.stall(prompt.put())
    queued = decode.pull(prompt.put("queued", ELSEWHERE), into=ELSEWHERE)
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(getattr(decode, verb))
        assert queued.result().recompute == range(TOKENS)
        assert not (stopping.done() or decode.stalled.done())
        decode.wipe(ELSEWHERE)
        assert WAVE <= decode.resume().loaded_tokens <= 3 * WAVE
        stopping.result()
    assert prompt.ends(2).keys() == {"req", "queued"}
    assert not prompt.linked_clusters()


def test_pulls_that_race_with_close_all_end(prompt):
    ticket = prompt.put(readers=None)

    def client(decode, block):
        pulls = 0
        while True:
            try:
                pull = decode.pull(ticket, into=[block])
            except pdkv.AgentDeadError:
                return pulls
            assert pull.result().loaded_tokens in (0, 4)  # a raise would mean a lost block
            pulls += 1

    for _ in range(10):
        with ThreadPoolExecutor(4) as threads, Decode() as decode:
            clients = [threads.submit(client, decode, block) for block in range(4)]
            eventually(lambda decode=decode: decode.stats()["loaded_tokens"])
        assert sum(each.result() for each in clients)


def test_a_draining_decode_agent_finishes_old_work_and_refuses_new(prompt, decode):
    decode.stall(prompt.put())
    assert decode.drain(0.05) is False and health(decode) == "draining"
    ticket = prompt.put("new", ELSEWHERE)
    with pytest.raises(pdkv.AgentUnhealthyError, match="draining"):
        decode.pull(ticket, into=ELSEWHERE)
    assert decode.resume().ok and decode.drain(PATIENCE) is True
    decode.wake()
    assert decode.load(ticket, "new").ok


def test_an_idle_agent_drains_at_once(prompt, decode):
    assert prompt.drain(0) is True and decode.drain(0) is True


def test_a_drain_does_not_wait_for_a_shared_prefix(prompt):
    prompt.put(readers=None)
    assert prompt.drain(PATIENCE) is True and prompt.ends() == {"req": "revoked"}


def test_a_sleeping_prompt_agent_gives_back_its_offers_and_wakes_as_a_new_peer(prompt, decode):
    assert decode.load(prompt.put("first"), "first").ok
    old = prompt.put()
    prompt.sleep()
    prompt.sleep()
    assert prompt.ends(2) == {"first": "pulled", "req": "revoked"}
    assert prompt.cluster not in [each.cluster_id for each in instances()]
    for new_work in prompt.put, prompt.check_health:
        with pytest.raises(pdkv.AgentSleepingError) as caught:
            new_work()
        assert caught.value.reason == "sleeping"
    assert decode.load(old).recompute == range(TOKENS)
    prompt.wake()
    prompt.wake()
    new = prompt.put("new")
    assert decode.load(old).status is Status.KV_CACHE_NOT_EXIST
    assert decode.load(new, "new").ok and len(decode.linked_clusters()) == 1


def test_a_pull_under_a_prompt_agent_that_sleeps_keeps_only_what_was_confirmed(keep, decode):
    prompt = keep(Prompt(policy={"call_timeout": 0.3}))
    decode.stall(prompt.put())
    prompt.sleep()
    prompt.wake()
    prompt.put("next")
    assert WAVE <= decode.resume().loaded_tokens <= 2 * WAVE


def test_a_sleeping_decode_agent_has_no_link_and_links_again_after_waking(prompt, decode):
    for _ in range(3):
        assert decode.load(prompt.put()).ok and prompt.ends()
        decode.sleep()
        assert decode.links == [] and not prompt.linked_clusters()
        with pytest.raises(pdkv.AgentSleepingError):
            decode.pull({}, into=INTO)
        with pytest.raises(pdkv.AgentSleepingError):
            decode.link([prompt.address])
        decode.wake()


def test_a_wake_that_fails_can_be_tried_again(prompt, decode):
    prompt.sleep()
    with inject(Fault("register", Status.FAILED)), pytest.raises(pdkv.PdkvError, match="register"):
        prompt.wake()
    assert health(prompt) == "sleeping"
    prompt.wake()
    assert decode.load(prompt.put()).ok


def test_a_cache_changes_role_and_passes_on_what_it_pulled(keep, prompt, decode):
    assert decode.load(prompt.put()).ok
    prompt.close()
    decode.close()
    now_prompt = keep(Prompt(cache=decode.cache, listen=decode.address))
    now_decode = keep(Decode(cache=prompt.cache, listen=prompt.address))
    assert now_decode.load(now_prompt.offer("req", INTO, TOKENS), into=ELSEWHERE).ok


def test_a_ticket_for_an_agent_that_has_changed_role_is_refused(keep, prompt, decode):
    ticket = prompt.put()
    prompt.close()
    keep(Decode(cache=prompt.cache, listen=prompt.address))
    assert decode.load(ticket).recompute == range(TOKENS)


def test_an_internal_error_is_the_root_cause_and_loses_no_block(prompt, decode, monkeypatch):
    monkeypatch.setattr(Desk, "serve", lambda *_: {}["root cause"])
    assert decode.load(prompt.put()).recompute == range(TOKENS)
    assert prompt.ends() == {"req": "revoked"}
    prompt.close()
    for new_work in prompt.put, prompt.check_health:
        with pytest.raises(pdkv.AgentDeadError, match="root cause"):
            new_work()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_close_returns_after_a_bug_that_strikes_again_in_the_clean_up(monkeypatch):
    monkeypatch.setattr(Book, "release", lambda *_: {}["root cause"])
    with pdkv.PromptAgent(make_cache(), lease=0.01) as prompt:
        prompt.offer("req", [0], 1)
        eventually(lambda: prompt.stats()["state"] == "dead")
    with pytest.raises(pdkv.AgentDeadError, match="root cause"):
        prompt.check_health()


def test_a_bug_that_follows_a_read_kills_the_agent_and_ends_every_wait(prompt, decode, monkeypatch):
    decode.stall(prompt.put())
    monkeypatch.setattr(Pace, "observe", lambda *_: {}["root cause"])
    for waiting in decode.resume, decode.check_health:
        with pytest.raises(pdkv.AgentDeadError, match="root cause"):
            waiting()


@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_silent_decode_agent_is_reaped_with_all_that_it_held(keep, fate):
    prompt = keep(Prompt(lease=2))
    decode = keep(Remote(Decode, path="staged", policy={"heartbeat": 0.1, "call_timeout": 0.5}))
    decode.link([prompt.address])
    decode.stall(prompt.put())
    getattr(decode, fate)()
    assert prompt.ends() == {"req": "expired"}
    eventually(lambda: not prompt.linked_clusters())
    stats = prompt.stats()
    assert (stats["reaped_peers"], stats["staging_bytes_used"]) == (1, 0)
    if fate == "freeze":
        prompt.prefill("next", list(range(32)), 128)
        decode.thaw()
        assert decode.resume().loaded_tokens <= 2 * WAVE
        assert decode.load(prompt.put()).ok


def test_the_link_to_a_frozen_prompt_agent_is_dropped_and_made_again_unaided(keep):
    prompt = keep(Remote(Prompt))
    decode = keep(Decode(policy={"heartbeat": 0.1, "call_timeout": 0.4}))
    decode.link([prompt.address])
    prompt.freeze()
    eventually(lambda: not decode.linked_clusters())
    prompt.thaw()
    eventually(lambda: decode.links)
    assert decode.load(prompt.put()).ok


def test_every_listener_stays_inside_the_port_range(keep, prompt):
    def listening():
        sockets = psutil.Process().net_connections("tcp")
        return {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}

    before, ports = listening(), range(26200, 26264)
    for kind in Prompt, Decode, RankSide:
        keep(kind(ports=ports))
    assert len(listening() - before) == 5 and listening() - before <= set(ports)
