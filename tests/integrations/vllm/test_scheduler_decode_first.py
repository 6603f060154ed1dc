"""Behind a proxy that calls the decode engine first, under vLLM's real scheduler."""

from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import offers
from pdkv.integrations.vllm.worker import Worker
from pdkv.sim import Fault, inject
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.modelless import TOKENS, request, serve
from tests.integrations.vllm.modelless_client import Client
from tests.integrations.vllm.pair import BLOCK, SETTINGS, eventually
from tests.integrations.vllm.test_scheduler_groups import CACHES

pytestmark = pytest.mark.timeout(600)

OTHER = range(5000, 5200)
ANSWERED = RequestStatus.FINISHED_LENGTH_CAPPED


@pytest.fixture
def proxy(keep):
    return keep(Proxy())


@pytest.fixture
def decode(engine):
    return engine("consumer", on_failure="fail")


def chunked(prompt):
    prompt.scheduler.max_num_scheduled_tokens = 2 * BLOCK
    return prompt


def reads():
    return inject(Fault("pull", delay=0.0001))


@pytest.mark.parametrize("cache", ["plain", *CACHES])
def test_the_pull_follows_the_prefill_chunk_by_chunk(engine, proxy, cache):
    options = CACHES.get(cache, dict)
    prompt = chunked(engine("producer", tp=3, **options()))
    decode = engine("consumer", tp=3, on_failure="fail", **options())
    client = Client(proxy, decode, TOKENS)
    prefill = client.relay(prompt)
    with reads() as read:
        for _ in range(2 * (cache != "window")):  # a window moves only at the end
            before = sum(read.fired)
            prompt.step()
            decode.run_until(lambda before=before: sum(read.fired) > before)
        assert not prefill.is_finished()
    assert client.finish(prompt) == {ANSWERED}
    assert (decode.computed, decode.count("loaded_tokens")) == (1, 199)
    assert prompt.count("offers_released[pulled]") == 1


def test_a_chunk_is_offered_only_when_every_device_has_ended_it(prompt, decode, proxy, monkeypatch):
    Client(proxy, decode, TOKENS).relay(chunked(prompt))
    happened, agent = mock.Mock(), prompt.scheduler.connector._side.agent
    monkeypatch.setattr(Worker, "event", lambda _: happened.event)
    monkeypatch.setattr(agent, "extend", happened.extend)
    prompt.step()
    assert [name for name, *_ in happened.mock_calls] == ["event.synchronize", "extend"]
    assert happened.extend.call_args.kwargs == {"written": 2 * BLOCK, "ready": True}


@pytest.mark.parametrize("cache", ["plain", "window+full", "state"])
@pytest.mark.parametrize("in_a_read", [False, True])
def test_the_pull_survives_a_preemption_that_reuses_the_blocks(engine, proxy, cache, in_a_read):
    options = CACHES.get(cache, dict)() | {"prefix_caching": False}
    prompt = chunked(engine("producer", **options))
    decode = engine("consumer", on_failure="fail", **options)
    client = Client(proxy, decode, TOKENS)
    prefill = client.relay(prompt)
    with inject(Fault("pull", pause=in_a_read, delay=0.0001)) as read:
        prompt.step()
        decode.run_until(lambda: sum(read.fired))
        prompt.step()
        prompt.scheduler.reset_prefix_cache(reset_running_requests=True)
        prompt.step(scribble=True)
    assert client.finish(prompt) == {ANSWERED} and prefill.num_preemptions == 1
    assert (decode.computed, decode.count("loaded_tokens")) == (1, 199)


@pytest.mark.parametrize("chunks", [0, 2])
def test_a_client_that_leaves_frees_both_caches(prompt, decode, proxy, chunks):
    client = Client(proxy, decode, TOKENS)
    prefill = client.relay(chunked(prompt))
    with reads() as read:
        for _ in range(chunks):
            prompt.step()
            decode.run_until(lambda: sum(read.fired))
    decode.abort(*client.decoding)
    decode.drain()
    assert not prefill.is_finished()
    prompt.drain()  # the proxy aborts no prefill, and the lease is ten minutes
    assert prefill.status == ANSWERED


@pytest.mark.parametrize("how", ["abort", "reset"])
def test_a_prefill_that_is_given_up_leaves_the_rest_to_compute(engine, prompt, proxy, how):
    decode = engine("consumer")
    client = Client(proxy, decode, TOKENS)
    prefill = client.relay(chunked(prompt))
    with reads() as read:
        prompt.step()
        decode.run_until(lambda: sum(read.fired))
    prompt.abort(prefill) if how == "abort" else prompt.scheduler.connector.reset_cache()
    assert client.finish(prompt) == {ANSWERED}
    assert decode.computed == 200 - decode.count("loaded_tokens") >= 200 - 2 * BLOCK


def test_a_list_of_prompts_is_pulled_whole_even_if_some_need_nothing(prompt, decode, proxy):
    serve(prompt, decode, request(OTHER[:65]))
    client = Client(proxy, decode, [5], TOKENS, OTHER[:65], TOKENS[::-1])
    client.relay(prompt)
    assert client.finish(prompt) == {ANSWERED}
    assert (decode.computed, prompt.count("offers")) == (65 + 4, 2)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_share_one_prefill_s_offer(engine, prompt, proxy, monkeypatch, prefix_caching):
    monkeypatch.setattr(offers, "_LINGER", 0.01)
    decode = engine("consumer", on_failure="fail", prefix_caching=prefix_caching)
    client = Client(proxy, decode, TOKENS, samples=3)
    client.relay(prompt)
    assert client.finish(prompt) == {ANSWERED}
    assert (decode.computed, prompt.count("offers"), len(proxy.posts)) == (3, 1, 1)


def refused(*_):
    raise ConnectionRefusedError


@pytest.mark.parametrize("prefill", [refused, lambda *_: None], ids=["an error", "no ticket"])
@pytest.mark.parametrize("on_failure", ["recompute", "fail"])
def test_a_prefill_that_never_comes_is_a_failed_load(engine, prompt, proxy, prefill, on_failure):
    policy = SETTINGS["policy"] | {"pull_timeout": 0.05}
    decode = engine("consumer", on_failure=on_failure, policy=policy)
    ends = Client(proxy, decode, TOKENS, prefill=prefill).finish(prompt)
    assert ends == {ANSWERED if on_failure == "recompute" else RequestStatus.FINISHED_ERROR}
    assert decode.count("unusable_tickets") == 1


def test_a_ticket_for_other_weights_is_given_back(engine, proxy):
    prompt, decode = engine("producer", weights="v1"), engine("consumer", weights="v2")
    client = Client(proxy, decode, TOKENS)
    client.relay(prompt)
    assert client.finish(prompt) == {ANSWERED} and decode.computed == 200


def test_only_a_url_that_the_settings_allow_is_called(engine, prompt, proxy, caplog):
    decode = engine("consumer", allow_dial="127.0.0.1:1")
    assert Client(proxy, decode, TOKENS).finish(prompt) == {ANSWERED}
    assert "is not in the setting allow_dial" in caplog.text
    decode, rest = engine("consumer"), proxy.url.removeprefix("http://")
    urls = [5, "", [], "\ud800", "http://[", "http://127.0.0.1:x", f"ftp://{rest}"]
    urls += [f"http://user@{rest}", f"{proxy.url}\n"]
    serve(prompt, decode, *(request(TOKENS, proxy.parameters | {"metaserver": u}) for u in urls))
    assert decode.count("unusable_tickets") == len(urls) and not proxy.posts


def test_no_malformed_post_raises_or_holds_blocks(prompt, decode, proxy):
    Client(proxy, decode, TOKENS)
    decode.step()
    eventually(lambda: proxy.posts)
    good = proxy.posts[0]["pdkv_invitation"]
    junk = [None, -1, 200, True, 1.5, "", "\ud800", [], {"a": []}, [[1]]]
    posts = [{"pdkv_invitation": good | {key: each}} for key in good for each in junk]
    posts += [{"pdkv_invitation": good | {"note": good["note"] | {"salt": each}}} for each in junk]
    keys = "pdkv_invitation", "batch_kv_transfer_params"
    posts += [{key: each} for key in keys for each in junk[1:]]
    prompt.add(*(request(TOKENS, {"do_remote_decode": True} | each) for each in posts))
    prompt.drain()
    assert prompt.count("offers") == 0

    sound = prompt.add(request(TOKENS, {"do_remote_decode": True, "pdkv_invitation": good}))
    prompt.run_until(sound.is_finished)
    assert prompt.count("offers") == 1
