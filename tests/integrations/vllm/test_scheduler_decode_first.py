"""Behind a proxy that calls the decode engine first, under vLLM's real scheduler."""

import queue
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import offers
from pdkv.integrations.vllm.worker import Worker
from pdkv.sim import Fault, inject
from scripts import vllm_servers as servers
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
    happened, agent = mock.Mock(), prompt.scheduler.connector._sides.agent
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


class Prefills:
    """The proxy's calls to prompt engines. Each lasts until the test says how it has ended."""

    def __init__(self, proxy, decode, **options):
        self._posts, self._ends, self._decode = queue.Queue(), queue.Queue(), decode
        self.client = Client(proxy, decode, TOKENS, prefill=self._call, **options)

    def _call(self, _, post):
        self._posts.put(post)
        if not self._ends.get(timeout=600):
            raise ConnectionResetError

    def start(self, prompt):
        """The proxy makes its next call."""
        self._decode.run_until(self._posts.qsize)
        self._post = self._posts.get()
        return self.retry(prompt)

    def retry(self, prompt):
        """The proxy repeats its call."""
        return self.client.send(prompt, self._post)

    def end(self, *, ok):
        self._ends.put(ok)


def pull_two_chunks(prompt, decode):
    """With one rank on each side, the first has been confirmed when the second is read."""
    with reads() as read:
        for _ in range(2):
            before = sum(read.fired)
            prompt.step()
            decode.run_until(lambda before=before: sum(read.fired) > before)


@pytest.mark.parametrize(
    ("first", "on_failure", "cache", "samples"),
    [
        ("aborted before it starts", "fail", "plain", 1),
        ("aborted", "fail", "plain", 1),
        ("aborted", "recompute", "plain", 1),
        ("aborted", "fail", "state", 1),
        ("aborted", "fail", "plain", 3),
        ("aborted after the retry starts", "fail", "plain", 1),
        ("on an engine that restarts", "fail", "plain", 1),
        ("on an engine that hangs", "fail", "plain", 1),
        ("on an engine that hangs", "recompute", "window+full", 1),
    ],
)
def test_the_proxy_s_retry_of_a_prefill_serves_the_request(
    engine, proxy, monkeypatch, first, on_failure, cache, samples
):
    monkeypatch.setattr(offers, "_LINGER", 0.01)
    options = CACHES.get(cache, dict)
    listen = f"{servers.HOST}:{servers.free_port()}"
    tp = 1 if first == "aborted" else 3
    prompt = chunked(engine("producer", tp=tp, listen=listen, **options()))
    decode = engine("consumer", tp=tp, on_failure=on_failure, **options())
    prefills = Prefills(proxy, decode, samples=samples)
    failing = prefills.start(prompt)
    if "before" not in first:
        pull_two_chunks(prompt, decode)
    if "restarts" in first:
        prompt.__exit__()
        prompt = engine("producer", listen=listen)
    elif "hangs" in first:
        prompt = engine("producer", **options())
    elif "after" in first:
        prompt.scheduler.max_num_scheduled_tokens += BLOCK
        prompt.scheduler.scheduler_config.long_prefill_token_threshold = BLOCK
    else:
        for each in list(prompt.scheduler.requests.values()):
            prompt.abort(each)
    prefills.retry(prompt)
    if "after" in first:
        prompt.run_until(lambda: len(prompt.scheduler.running) == 2)
        prompt.abort(failing)
    assert prefills.client.finish(prompt) == {ANSWERED}
    prefills.end(ok=True)
    assert (decode.computed, decode.count("recomputed_tokens")) == (samples, 0)
    if cache == "plain" and first == "aborted":
        assert decode.count("skipped_tokens") >= 2 * BLOCK, "what was confirmed is kept"


@pytest.mark.parametrize("chunks", [False, True])
def test_when_the_proxy_gives_a_prompt_engine_up_it_is_asked_for_another(
    engine, decode, proxy, chunks
):
    lost, other = chunked(engine("producer")), engine("producer")
    prefills = Prefills(proxy, decode)
    prefills.start(lost)
    if chunks:
        pull_two_chunks(lost, decode)
    prefills.end(ok=False)
    prefills.start(other)
    assert prefills.client.finish(other) == {ANSWERED} and decode.computed == 1
    prefills.end(ok=True)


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
    assert len(proxy.posts) == (1 if on_failure == "recompute" else 4)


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
