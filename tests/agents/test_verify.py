"""A link or a copy that reports success with the wrong bytes gives no wrong token."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from msgspec.structs import replace

import pdkv
from pdkv import Action, Status
from pdkv.core.links.peers import Route
from pdkv.core.links.queue import LinkQueue
from pdkv.pump.copier import Copier
from pdkv.settings import limits
from pdkv.sim import Fault, inject
from tests.agents.test_resharding import caches, transfer
from tests.engines import byte_views, eventually, holds
from tests.sides import BLOCKS, INTO, PATIENCE, TOKENS, WAVE, Decode, Prompt, decisions, health

each_path = pytest.mark.parametrize("path", ["direct", "staged"])
each_lie = pytest.mark.parametrize("lie", [{"flip": True}, {"swap": True}], ids=["flip", "swap"])
REPORTED = Status.FAILED, Action.REPORT


@pytest.fixture(params=["native", "torch"])
def copier(request, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_COPIER", request.param)


@pytest.fixture
def hold_digests(monkeypatch):
    """Holds the digests of one agent until `go` is set."""
    begun, go, digest = threading.Event(), threading.Event(), Copier.digest

    def hold(agent):
        def held(copier, selection):
            if copier is agent._loop.executor._copier(serving=agent._serves):
                begun.set()
                assert go.wait(PATIENCE)
            return digest(copier, selection)

        monkeypatch.setattr(Copier, "digest", held)
        return begun, go

    yield hold
    go.set()


@each_path
@each_lie
def test_without_verify_a_lie_after_a_links_proof_goes_unseen(keep, prompt, path, lie):
    decode = keep(Decode(path=path))
    with inject(Fault("pull", skip=1, times=1, **lie)):
        assert decode.pull(prompt.put(), into=INTO).result().ok
    assert not holds(decode.cache, "req", INTO, range(TOKENS))
    assert decode.stats()["verified_bytes"] == 0


@each_path
@each_lie
@pytest.mark.parametrize("wave", [0, 3])
def test_a_lie_is_reported_and_read_again_on_a_new_link(keep, copier, path, lie, wave):
    prompt, decode = keep(Prompt()), keep(Decode(path=path, verify="all"))
    with inject(Fault("pull", skip=wave, times=1, **lie), Fault("link", delay=1e-6)) as faults:
        result = decode.load(prompt.put())
    assert result.ok and decisions(result) == [REPORTED] and faults.fired == [1, 2]
    stats = decode.stats()
    assert stats["verify_mismatches"] == 1 and "differ" in stats["fault_reports"][0]["message"]
    assert stats["verified_bytes"] == TOKENS * decode.cache._layout.block_bytes // 4
    assert prompt.ends() == {"req": "pulled"}


@each_path
@each_lie
def test_a_link_that_goes_on_lying_leaves_the_prefix_before_it(keep, prompt, path, lie):
    decode = keep(Decode(path=path, verify="all"))
    with inject(Fault("pull", skip=2, **lie)):
        result = decode.load(prompt.put())
    assert (result.status, result.loaded_tokens) == (Status.FAILED, 2 * WAVE)
    assert decisions(result) == [REPORTED, (Status.FAILED, Action.RECOMPUTE)]
    assert f"differ from the KV at {prompt.address}" in result.message


def test_a_wrong_scatter_is_caught(keep, copier, monkeypatch):
    def into_the_wrong_tensors(queue, part, submit=LinkQueue.submit):
        part.read.mine = replace(part.read.mine, cuts=part.read.mine.cuts[::-1])
        submit(queue, part)

    prompt, decode = keep(Prompt()), keep(Decode(path="staged", verify="all"))
    assert decode.load(prompt.put("first"), "first").ok  # or the new link's sample would catch it
    monkeypatch.setattr(LinkQueue, "submit", into_the_wrong_tensors)
    result = decode.load(prompt.put())
    assert (result.status, result.loaded_tokens) == (Status.FAILED, 0)
    assert "verify: blocks 0 to" in result.attempts[0].message


@each_lie
@pytest.mark.parametrize(
    ("there", "here"),
    [
        ((2, {}), (2, {})),
        ((3, {"block_size": 3}), (2, {"block_size": 16, "layout": "HND"})),
        ((1, {"block_size": 16, "memory": "padded"}), (3, {"memory": "tiled"})),
        ((3, {"layout": "packed"}), (2, {"layout": "packed"})),
    ],
)
def test_any_two_layouts_with_ranks(keep, copier, monkeypatch, lie, there, here):
    monkeypatch.setattr(limits, "DIGEST_BYTES", 2000)  # so that a wave takes several
    sources = caches([range(1), range(1, 3)], 6, there[0], **there[1])
    targets = caches([range(3)], 6, here[0], **here[1])
    monkeypatch.setattr(Route, "lacks_proof", lambda *_: False)  # so no sample catches the lie
    with inject(Fault("pull", times=1, **lie)):
        results = transfer(keep, sources, targets, 43, skip=17, verify="all", read_cost=0)
    assert all(result.ok for result in results)
    assert [each for result in results for each in decisions(result)] == [REPORTED]


def test_it_needs_no_staging_and_ignores_what_follows_the_last_token(keep, copier):
    prompt, decode = keep(Prompt(staging_bytes=0)), keep(Decode(staging_bytes=0, verify="all"))
    ticket = prompt.put(blocks=BLOCKS[:1], num_tokens=3)
    with inject(Fault("pull", landed=1, pause=True)) as faults:
        pull = decode.pull(ticket, into=INTO[:1])
        faults.wait_paused(PATIENCE)
        for _, _, view in byte_views(prompt.cache):
            view[BLOCKS[0], 3:] ^= 1
    assert pull.result().ok and not pull.result().attempts
    assert decode.stats()["verified_bytes"] == decode.cache._layout.block_bytes * 3 // 4


def test_a_sample_is_a_block_of_a_small_wave_and_in_time_any_block(keep, prompt):
    policy = {"wave_blocks": 4, "breaker_failures": 1000}
    decode = keep(Decode(verify="sample", policy=policy))
    assert decode.load(prompt.put(num_tokens=32)).ok
    assert decode.stats()["verified_bytes"] == 2 * decode.cache._layout.block_bytes
    with inject(Fault("pull", flip=True)):
        pulls = (decode.pull(prompt.put(f"r{n}"), into=INTO).result() for n in range(100))
        assert any(REPORTED in decisions(result) for result in pulls)


def test_an_offer_that_has_lapsed_is_not_blamed_on_the_link(keep, hold_digests):
    prompt = keep(Prompt(lease=1.5))
    decode = keep(Decode(verify="all", policy={"wave_blocks": 8, "call_timeout": 10}))
    begun, go = hold_digests(prompt)
    decode.wipe()
    pull = decode.pull(prompt.put(), into=INTO)
    assert begun.wait(PATIENCE)
    prompt.revoke("req")
    assert list(prompt.ends()) == ["req"]
    prompt.prefill("next", BLOCKS, TOKENS)
    go.set()
    result, stats = decode.sound(pull), decode.stats()
    assert (result.status, result.loaded_tokens) == (Status.KV_CACHE_NOT_EXIST, 0)
    assert (stats["verify_mismatches"], stats["fault_reports"], stats["links"]) == (0, [], 1)


@pytest.mark.parametrize("side", [0, 1], ids=["prompt", "decode"])
def test_sleep_waits_for_a_digest(keep, hold_digests, side):
    prompt, decode = agents = keep(Prompt()), keep(Decode(verify="all"))
    begun, go = hold_digests(agents[side])
    decode.wipe()
    pull = decode.pull(prompt.put(), into=INTO)
    assert begun.wait(PATIENCE)
    pull.cancel()
    assert decode.sound(pull).loaded_tokens == 0
    with ThreadPoolExecutor() as threads:
        asleep = threads.submit(agents[side].sleep)
        eventually(lambda: health(agents[side]) == "sleeping")  # so it has begun
        assert not wait([asleep], 0.2).done
        go.set()
        asleep.result(PATIENCE)


def test_a_wrong_setting_is_named():
    with pytest.raises(pdkv.InvalidArgumentError, match="verify"):
        pdkv.Settings.load(verify="some")
