"""The operator's tools, on engines that keep prefixes for their chats' next turns."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import pdkv
from pdkv.sim import Fault, inject
from tests.agents.test_both_ways import Both
from tests.engines import eventually
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt
from tests.tools.monitor.prometheus import again_and_again, alerts, scrape
from tests.tools.monitor.test_incidents import TIMED, status
from tests.tools.monitor.tools import Monitor, run

NEXT_TURN = range(TOKENS + 2)
SLOW = {"call_timeout": PATIENCE, "pull_timeout": PATIENCE}
BY_SPEED = TIMED | {("PdkvSlowLink", engine) for engine in range(2)}  # on a busy machine


class Engine(Both):
    def keep(self, request, lifetime=600):
        self.prefill(request, BLOCKS, TOKENS)
        terms = {"tokens": range(TOKENS), "readers": None, "lifetime": lifetime}
        return self.offer(request, BLOCKS, TOKENS, **terms)

    def match(self, ticket):
        return self.match_prefix(ticket, tokens=NEXT_TURN, block_size=4).result()

    def reuse(self, ticket):
        return self.pull(ticket, into=INTO, tokens=NEXT_TURN, partial=True).result()


def fired(monitor, before, minutes=30):
    return alerts(again_and_again(before, scrape(monitor), minutes)) - BY_SPEED


def test_a_drain_waits_for_no_kept_prefix_while_they_come_are_read_and_go(keep):
    decode, prompt = keep(Engine()), keep(Engine())
    reader = keep(Decode(policy=SLOW))
    reader.stall(decode.keep("req"))
    with ThreadPoolExecutor() as threads:
        draining = threads.submit(run, "drain", "--idle", "0.5", "--deadline", "20", decode.address)
        for number in itertools.count():
            assert prompt.reuse(decode.keep("req")).ok
            decode.offer(f"lapses {number}", ELSEWHERE, TOKENS, readers=None, lifetime=0.01)
            decode.offer(f"aborted {number}", ELSEWHERE, TOKENS, readers=None, lifetime=600)
            decode.abort(f"aborted {number}")
            decode.released()
            if draining.done():
                break
    assert draining.result() == (0, f"{decode.address}: idle\n") and number > 1
    assert reader.resume().ok


def test_they_are_no_load_and_show_by_themselves(keep):
    decode, prompt = keep(Engine()), keep(Engine())
    tickets = [decode.keep(f"chat {number}") for number in range(3)]
    decode.offer("system prompt", ELSEWHERE, TOKENS, readers=None)
    decode.put("for a reader")
    decode.abort("chat 0")
    decode.released(PATIENCE)
    assert [bool(prompt.match(ticket)) for ticket in tickets] == [False, True, True]

    monitor = keep(Monitor(decode, prompt))
    assert monitor.loads()[0]["disaggregation"]["prefill_inflight_queue_reqs"] == 1
    expected = {
        ("pdkv_kept_prefixes_total", "0"): 3,
        ("pdkv_kept_prefixes_open", "0"): 2,
        ("pdkv_kept_prefixes_open_tokens", "0"): 2 * TOKENS,
        ("pdkv_offers_open", "0"): 2,
        ("pdkv_prefix_matches_total", "1", "matched"): 2,
        ("pdkv_prefix_matches_total", "1", "lapsed"): 1,
    }
    samples = monitor.samples()
    assert {name: samples[name] for name in expected} == expected
    _, rows, output = status(decode, prompt)
    assert (rows[decode.address]["open"], rows[decode.address]["ended"]) == ("2+0", "0+0")
    assert f"{decode.address}: prefixes kept: 2, with 60 tokens" in output
    assert f"{prompt.address}: prefixes asked for: lapsed 1, matched 2" in output


def test_an_engine_that_shows_one_role_has_it_in_the_loads_and_still_shows_its_pulls(keep):
    decode, prompt = keep(Engine()), keep(Engine())
    decode.show_role("decode")
    prompt.show_role("prompt")
    assert prompt.reuse(decode.keep("chat")).ok
    loads = keep(Monitor(decode, prompt)).loads()
    assert [each["disaggregation"]["mode"] for each in loads] == ["decode", "prefill"]
    row = status(prompt)[1][prompt.address]
    assert (row["role"], row["ended"]) == ("prompt", "0+1")


def test_a_cache_full_of_them_and_tickets_that_have_lapsed_set_off_no_alert(keep):
    decode, prompt = keep(Engine()), keep(Engine())
    monitor = keep(Monitor(decode, prompt))
    before = scrape(monitor)
    decode.offer("fills the cache", range(32), 128, readers=None, lifetime=600)
    lapsed, evicted = decode.keep("lapses", lifetime=0.01), decode.keep("evicted")
    matched = prompt.match(evicted)
    decode.abort("evicted")
    eventually(lambda: decode.stats()["kept_open"] == 1)
    assert not prompt.pull(matched, into=INTO).result().ok
    for ticket in (lapsed, evicted):
        assert not prompt.match(ticket) and not prompt.reuse(ticket).ok
    assert fired(monitor, before, minutes=40) == set()


def test_a_prompt_engine_whose_decode_peer_has_gone_stays_ready(keep):
    decode, prompt = keep(Engine()), keep(Engine())
    ticket = decode.keep("chat")
    assert prompt.reuse(ticket).ok
    monitor = keep(Monitor(prompt))
    before = scrape(monitor)
    decode.close()
    eventually(lambda: prompt.stats()["peers"][decode.address]["failure"])
    for _ in range(pdkv.Policy().breaker_failures):
        assert not prompt.match(ticket) and not prompt.reuse(ticket).ok

    assert monitor.reasons("/ready") == monitor.reasons("/health") == (200, [None])
    assert "unhealthy" not in monitor.loads()[0] and status(prompt)[0] == 0
    assert fired(monitor, before) == set()
    # No ticket lives so long, so its engine is there and cannot be reached.
    assert fired(monitor, before, minutes=40) == {("PdkvReuseFailing", 0)}


def test_kept_prefixes_do_not_hide_that_offers_expire(keep):
    engine = keep(Engine(lease=0.05, policy={"call_timeout": 0.05, "heartbeat": 0.05}))
    monitor = keep(Monitor(engine))
    before = scrape(monitor)
    for number in range(200):
        engine.keep(f"chat {number}", lifetime=0.01)
    engine.put("nobody comes")
    eventually(lambda: not engine.stats()["kept_open"] and not engine.stats()["offers_open"])
    assert fired(monitor, before) == {("PdkvOffersExpiring", 0)}


def test_a_link_that_fails_is_a_fault_though_it_is_only_for_kept_prefixes(keep):
    decode, prompt = keep(Engine()), keep(Engine(policy={"max_attempts": 1}))
    monitor = keep(Monitor(prompt))
    before = scrape(monitor)
    with inject(Fault("link", pdkv.Status.LINK_FAILED)):
        assert not any(prompt.reuse(decode.keep(f"chat {number}")).ok for number in range(3))
        assert fired(monitor, before) == {("PdkvPullsFailing", 0)}


@pytest.mark.parametrize(("served", "expected"), [(30, set()), (3, {("PdkvEnginesDisagree", 0)})])
def test_an_engine_that_only_offers_judges_a_refused_reader_by_its_offers(keep, served, expected):
    prompt, decode = keep(Engine(weights="v2")), keep(Engine(weights="v2"))
    stale = keep(Engine(weights="v1"))
    monitor = keep(Monitor(prompt))
    before = scrape(monitor)
    for number in range(served):
        decode.load(prompt, f"out {number}")
    assert not stale.pull(prompt.put("refused"), into=INTO).result().ok
    assert prompt.released(PATIENCE)
    assert fired(monitor, before) == expected


def test_one_full_staging_area_of_two_shows_as_full(keep):
    small = {"staging_bytes": 2048}
    prompt = keep(Prompt(**small))
    decode = keep(Engine(path="staged", policy=SLOW, **small))
    monitor = keep(Monitor(decode))
    with inject(Fault("pull", local=decode.cluster, pause=True, times=1)) as faults:
        pull = decode.pull(prompt.put(), into=INTO)
        faults.wait_paused(PATIENCE)
        samples = monitor.samples()
    of_both = samples["pdkv_staging_used_bytes", "0"] / samples["pdkv_staging_bytes", "0"]
    assert samples["pdkv_staging_fullest_ratio", "0"] == 2 * of_both > 0 and pull.result().ok
