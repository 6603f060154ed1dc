"""Every code, as the library returns it from a pull, a link and an unlink."""

import json

import pytest

import pdkv
from pdkv import Action, Status
from pdkv.sim import Fault, inject
from pdkv.sim.transfers import CacheManager
from tests.engines import eventually
from tests.sides import INTO, TOKENS, WAVE, Decode, Prompt, decisions

HEALS = {
    Status.WAIT_PROC_TIMEOUT: Action.RETRY,
    Status.NOT_YET_LINK: Action.LINK,
    Status.ALREADY_LINK: Action.RELINK,
    Status.LINK_FAILED: Action.ROLL_BACK,
    Status.UNLINK_FAILED: Action.FORCE,
    Status.NOTIFY_PROMPT_UNLINK_FAILED: Action.FORCE,
    Status.CLUSTER_NUM_EXCEED_LIMIT: Action.SPLIT,
    Status.PROCESSING_LINK: Action.RETRY,
    Status.DEVICE_OUT_OF_MEMORY: Action.INCREMENTAL,
    Status.NO_FREE_BLOCK: Action.RECLAIM,
    Status.BLOCKS_OUT_OF_MEMORY: Action.INCREMENTAL,
    Status.COPY_CACHE_FAILED: Action.RETRY,
    Status.EXIST_LINK: Action.DRAIN,
    Status.TIMEOUT: Action.RELINK,
    Status.LINK_BUSY: Action.RETRY,
    Status.OUT_OF_MEMORY: Action.INCREMENTAL,
    Status.FAILED: Action.REPORT,
    Status.UNKNOWN_ERROR: Action.REPORT,
}
ENDS = {
    Status.KV_CACHE_NOT_EXIST: Action.RECOMPUTE,
    Status.REPEAT_REQUEST: Action.REJECT,
    Status.REQUEST_ALREADY_COMPLETED: Action.RECOMPUTE,
    Status.PARAM_INVALID: Action.REJECT,
    Status.PREFIX_ALREADY_EXIST: Action.REUSE,
    Status.PREFIX_NOT_EXIST: Action.RECOMPUTE,
    Status.SEQ_LEN_OVER_LIMIT: Action.RECOMPUTE,
    Status.CACHE_INCOMPATIBLE: Action.RECOMPUTE,
    Status.CACHE_KEY_ALREADY_EXIST: Action.REJECT,
    Status.CACHE_ID_ALREADY_EXIST: Action.REJECT,
    Status.FEATURE_NOT_ENABLED: Action.RECOMPUTE,
}
KILLS = [Status.ENGINE_FINALIZED, Status.DEVICE_MEM_ERROR]
NEEDS_A_NEW_LINK = [
    Status.NOT_YET_LINK,
    Status.ALREADY_LINK,
    Status.EXIST_LINK,
    Status.TIMEOUT,
    Status.FAILED,
    Status.UNKNOWN_ERROR,
]
SHORT_OF_MEMORY = [status for status in HEALS if HEALS[status] is Action.INCREMENTAL]
# A link or an unlink has no wave to halve, and at that point this code gives up.
HEALS_ON_A_LINK = sorted(HEALS.keys() - {Status.BLOCKS_OUT_OF_MEMORY})

each_path = pytest.mark.parametrize("path", ["direct", "staged"])


def each_of(statuses):
    return pytest.mark.parametrize("status", statuses, ids=str)


def in_third_wave(status, times=1):
    return inject(Fault("pull", status, skip=2, times=times, landed=0.5))


@pytest.fixture
def waves(monkeypatch):
    """The number of blocks in each call that the library is given."""
    sizes, pull_blocks = [], CacheManager.pull_blocks

    def record(manager, key, cache, src, dst, **more):
        sizes.append(len(src))
        pull_blocks(manager, key, cache, src, dst, **more)

    monkeypatch.setattr(CacheManager, "pull_blocks", record)
    return sizes


def test_these_tests_cover_every_code():
    assert {*HEALS, *ENDS, *KILLS, Status.SUSPECT_REMOTE_ERROR, Status.SUCCESS} == set(Status)


@each_path
@each_of(HEALS)
def test_a_pull_survives_a_code_that_can_heal(keep, prompt, path, status):
    decode = keep(Decode(path=path))
    with in_third_wave(status):
        result = decode.load(prompt.put())
    assert result.ok and result.recompute == range(TOKENS, TOKENS) and result.blocks == INTO
    assert decisions(result) == [(status, HEALS[status])]
    assert 0 < result.attempts[0].seconds <= result.seconds
    assert decode.stats()["decisions"] == {f"{status}/{HEALS[status]}": 1}
    assert prompt.ends() == {"req": "pulled"}
    if status in NEEDS_A_NEW_LINK:
        assert decode.library().link_calls == (1, 1)
    elif HEALS[status] in (Action.RETRY, Action.INCREMENTAL):
        assert decode.library().link_calls == (1,)


@each_path
@each_of(ENDS)
def test_a_code_that_cannot_heal_keeps_the_prefix_and_names_the_tail(keep, prompt, path, status):
    decode = keep(Decode(path=path))
    with in_third_wave(status):
        result = decode.load(prompt.put())
    assert not result.ok and result.status is status and prompt.address in result.message
    assert result.recompute == range(2 * WAVE, TOKENS) and result.blocks == INTO[:4]
    assert decisions(result) == [(status, ENDS[status])]
    with pytest.raises(pdkv.PullError, match=status.name) as caught:
        result.raise_for_status()
    assert caught.value.status is status
    assert prompt.ends().keys() == {"req"}
    assert decode.load(prompt.put()).ok


@each_path
@each_of(HEALS)
def test_a_code_that_never_heals_is_tried_a_bounded_number_of_times(keep, prompt, path, status):
    decode = keep(Decode(path=path, policy={"max_attempts": 3, "backoff": 0.001}))
    with in_third_wave(status, times=None) as faults:
        result = decode.load(prompt.put())
    assert result.status is status and result.recompute == range(2 * WAVE, TOKENS)
    assert decisions(result)[-1] == (status, Action.RECOMPUTE)
    assert 2 <= len(result.attempts) == faults.fired[0] <= 4
    assert prompt.ends().keys() == {"req"}
    eventually(lambda: not prompt.stats()["staging_bytes_used"])


@each_path
@each_of(KILLS)
def test_a_fatal_code_keeps_the_prefix_and_kills_the_agent(keep, prompt, path, status):
    decode = keep(Decode(path=path))
    with in_third_wave(status):
        result = decode.load(prompt.put())
    assert result.status is status and result.recompute == range(2 * WAVE, TOKENS)
    assert decisions(result) == [(status, Action.DEAD)]
    assert prompt.ends().keys() == {"req"}
    ticket = prompt.put()
    for new_work in (
        lambda: decode.pull(ticket, into=INTO),
        lambda: decode.link([prompt.address]),
        decode.check_health,
        decode.wake,
    ):
        with pytest.raises(pdkv.AgentDeadError, match=f"injected {status}") as caught:
            new_work()
        assert caught.value.status is status


@each_path
def test_suspect_memory_voids_all_that_was_read(keep, prompt, path):
    decode = keep(Decode(path=path))
    with in_third_wave(Status.SUSPECT_REMOTE_ERROR):
        result = decode.load(prompt.put())
    assert result.recompute == range(TOKENS) and result.blocks == []
    assert decisions(result) == [(Status.SUSPECT_REMOTE_ERROR, Action.QUARANTINE)]
    assert prompt.ends().keys() == {"req"}


@each_of([*SHORT_OF_MEMORY, Status.TIMEOUT, Status.FAILED])
def test_the_wave_is_halved_and_grows_again(keep, prompt, waves, status):
    decode = keep(Decode(policy={"wave_blocks": 8}))
    blocks = list(range(28))
    with inject(Fault("pull", status, skip=1, times=1)):
        assert decode.load(prompt.put("req", blocks, 112), into=blocks).ok
    assert waves == [8, 8, 4, 8, 8]


@pytest.mark.parametrize(
    ("status", "at_one_block"),
    [
        (Status.DEVICE_OUT_OF_MEMORY, Action.RETRY),
        (Status.OUT_OF_MEMORY, Action.RETRY),
        (Status.BLOCKS_OUT_OF_MEMORY, Action.RECOMPUTE),
    ],
    ids=str,
)
def test_halving_stops_at_one_block(keep, prompt, waves, status, at_one_block):
    decode = keep(Decode(policy={"wave_blocks": 8}))
    with inject(Fault("pull", status, times=4)):
        result = decode.load(prompt.put())
    assert waves[:4] == [8, 4, 2, 1]
    assert decisions(result) == [(status, Action.INCREMENTAL)] * 3 + [(status, at_one_block)]
    assert result.ok == (at_one_block is Action.RETRY)


@each_of([Status.FAILED, Status.UNKNOWN_ERROR])
def test_a_plain_failure_is_reported_and_retried_once(decode, prompt, caplog, status):
    with in_third_wave(status, times=None):
        result = decode.load(prompt.put(), request_id="reader")
    assert decisions(result) == [(status, Action.REPORT), (status, Action.RECOMPUTE)]
    report = json.dumps(decode.stats()["fault_reports"][0])
    assert status.name in report and prompt.address in report and "reader" in report
    eventually(lambda: "fault report" in caplog.text)


@pytest.mark.parametrize(
    "error", [KeyError("odd"), pdkv.sim.LLMException("odd"), SystemExit("odd")], ids=repr
)
def test_any_other_exception_is_an_unknown_error(decode, prompt, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(CacheManager, "pull_blocks", fail)
    result = decode.load(prompt.put())
    assert result.status is Status.UNKNOWN_ERROR and "odd" in result.message
    assert result.recompute == range(TOKENS)


def test_fault_reports_are_bounded_in_number_and_size(keep, prompt, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("x" * 1_000_000)

    monkeypatch.setattr(CacheManager, "pull_blocks", fail)
    monkeypatch.setattr(pdkv.driver.threads.log, "disabled", True)
    decode = keep(Decode(policy={"breaker_failures": 100, "backoff": 0.001}))
    for number in range(20):
        decode.load(prompt.put(f"r{number}"), request_id=f"reader-{number}")
    reports = decode.stats()["fault_reports"]
    assert len(reports) == 16 and "reader-19" in json.dumps(reports[-1])
    assert len(json.dumps(reports)) < 64_000


@each_of(HEALS_ON_A_LINK)
def test_a_pull_survives_a_code_from_its_link_call(decode, prompt, status):
    with inject(Fault("link", status, times=1)):
        result = decode.load(prompt.put())
    assert result.ok and [attempt.status for attempt in result.attempts] == [status]
    assert prompt.linked_clusters() == {decode.cluster}


@each_of([*ENDS, *KILLS, Status.SUSPECT_REMOTE_ERROR, Status.BLOCKS_OUT_OF_MEMORY])
def test_a_link_call_that_cannot_heal_ends_the_pull_and_releases_the_offer(decode, prompt, status):
    with inject(Fault("link", status, times=1)):
        result = decode.load(prompt.put())
    assert result.status is status and result.recompute == range(TOKENS)
    assert prompt.ends().keys() == {"req"}


@each_of(sorted({*HEALS_ON_A_LINK} - {Status.LINK_FAILED}))
def test_link_survives_a_code_that_can_heal(keep, decode, prompt, status):
    given = [prompt.address, keep(Prompt()).address]
    with inject(Fault("link", status, times=1)) as faults:
        assert decode.link(given) == dict.fromkeys(given, Status.SUCCESS)
    assert faults.fired == [1]
    result = decode.load(prompt.put())
    assert result.ok and not result.attempts


@each_of(sorted(set(Status) - {Status.SUCCESS}))
def test_link_rolls_back_after_any_code_that_persists(keep, prompt, status):
    culprit, decode = keep(Prompt()), keep(Decode(policy={"backoff": 0.001}))
    fault = Fault("link", status, peer=culprit.cluster)
    with inject(fault), pytest.raises(pdkv.LinkError) as caught:
        decode.link([prompt.address, culprit.address])
    assert caught.value.results == {prompt.address: Status.NOT_YET_LINK, culprit.address: status}
    assert not (decode.links or prompt.linked_clusters() or culprit.linked_clusters())
    if status in KILLS:
        with pytest.raises(pdkv.AgentDeadError, match=status.name):
            decode.check_health()
    else:
        assert not decode.linked_clusters()


def test_a_batch_that_is_too_large_is_split(keep, decode):
    given = [keep(Prompt()).address for _ in range(8)]
    with inject(Fault("link", Status.CLUSTER_NUM_EXCEED_LIMIT, times=8)):
        assert decode.link(given) == dict.fromkeys(given, Status.SUCCESS)
    assert decode.library().link_calls == (8, 4, 4)


@pytest.mark.parametrize("side", ["decode", "prompt"])
@each_of(sorted({*HEALS_ON_A_LINK} - {Status.NOT_YET_LINK}))
def test_unlink_survives_a_code_that_can_heal(decode, prompt, side, status):
    decode.link([prompt.address])
    struck = decode if side == "decode" else prompt
    with inject(Fault("unlink", status, local=struck.cluster, times=1)) as faults:
        assert decode.unlink([prompt.address]) == {prompt.address: Status.SUCCESS}
    assert faults.fired == [1]
    assert not (decode.linked_clusters() or prompt.linked_clusters())


@each_of([Status.UNLINK_FAILED, Status.FAILED, *ENDS])
def test_an_unlink_that_fails_leaves_the_rest_unlinked_and_the_peer_usable(keep, prompt, status):
    culprit, decode = keep(Prompt()), keep(Decode(policy={"backoff": 0.001}))
    given = [prompt.address, culprit.address]
    decode.link(given)
    with inject(Fault("unlink", status, peer=culprit.cluster)):
        assert decode.unlink(given) == {prompt.address: Status.SUCCESS, culprit.address: status}
    assert not (decode.links or prompt.linked_clusters())
    result = decode.load(culprit.put())
    assert result.ok and not result.attempts  # even a failed unlink removes the library's record


@each_of(KILLS)
def test_a_fatal_code_on_the_prompt_side_gives_back_every_offer(decode, prompt, status):
    decode.link([prompt.address])
    ticket = prompt.put()
    with inject(Fault("unlink", status, local=prompt.cluster)):
        decode.unlink([prompt.address])
    assert prompt.ends() == {"req": "revoked"}
    with pytest.raises(pdkv.AgentDeadError, match=status.name):
        prompt.put()
    assert decode.load(ticket).recompute == range(TOKENS)
    assert decode.stats()["state"] == "ready"
