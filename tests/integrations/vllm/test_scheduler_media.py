"""A decode engine that was told of a prefill answers only about the media that were prefilled."""

import json

import pytest
from vllm.config import MultiModalConfig
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import offers
from pdkv.sim import Fault, inject
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.modelless import TOKENS, image, request, serve
from tests.integrations.vllm.modelless_client import Client
from tests.integrations.vllm.pair import BLOCK
from tests.integrations.vllm.test_scheduler import FAILED, adapter
from tests.integrations.vllm.test_scheduler_decode_first import ANSWERED, OTHER, refused
from tests.integrations.vllm.test_scheduler_groups import CACHES

pytestmark = pytest.mark.timeout(600)

SCORED = {"sampling": {"prompt_logprobs": 1}}
UNHASHED = {
    "prefix_caching": False,
    "model": {"multimodal_config": MultiModalConfig(mm_processor_cache_gb=0)},
}
# What the prompt engine and the decode engine get.
DIFFERENT = {
    "image": lambda: (image("cat"), image("blank")),
    "audio": lambda: (image("bark", modality="audio"), image("silence", modality="audio")),
    "video": lambda: (image("film", modality="video"), image("blank", modality="video")),
    "none here": lambda: (image("cat"), {}),
    "none there": lambda: ({}, image("cat")),
    "one uuid": lambda: (image("cat", identifier="id"), image("blank", identifier="id")),
    "another salt too": lambda: (image("cat"), image("blank") | {"cache_salt": "b"}),
    "no offer": lambda: (image("cat") | SCORED, image("blank") | SCORED),
}


@pytest.fixture
def proxy(keep):
    return keep(Proxy())


@pytest.fixture(autouse=True)
def short_linger(monkeypatch):
    monkeypatch.setattr(offers, "_LINGER", 0.01)


def check_failed(prompt, decode, *failing, cause="other_media", computed=0):
    """Their clients are told, nothing is computed, and both caches are empty without a lease."""
    decode.drain()
    decode.step()  # 0.23 collects the counts in the step after
    prompt.drain()
    assert {decode.finish_reasons[each.request_id] for each in failing} == {FinishReason.ERROR}
    assert (decode.computed, decode.count(f"refused_tickets[{cause}]")) == (computed, len(failing))


def fails(prompt, decode, failing, **expected):
    check_failed(prompt, decode, decode.add(failing), **expected)


@pytest.mark.parametrize("case", DIFFERENT)
def test_other_media_fail_the_request(prompt, decode, caplog, case):
    there, here = DIFFERENT[case]()
    fails(prompt, decode, request(TOKENS, prompt.ticket(TOKENS, **there), **here))
    assert "fails (other_media)" in caplog.text and "send both engines the same" in caplog.text


@pytest.mark.parametrize("case", DIFFERENT)
def test_other_media_fail_it_behind_a_decode_first_proxy(prompt, decode, proxy, case):
    there, here = DIFFERENT[case]()
    client = Client(proxy, decode, TOKENS, **here)
    client.relay(prompt, there)
    assert client.finish(prompt) == {RequestStatus.FINISHED_ERROR}
    check_failed(prompt, decode, *client.decoding)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"on_failure": "fail"},
        lambda: {"weights": "v2"},
        lambda: {"siblings": lambda own: [own]},
        lambda: UNHASHED,
    ],
    ids=["fail", "other weights", "MultiConnector", "unhashed"],
)
def test_they_fail_it_in_any_decode_engine(engine, prompt, options):
    decode, ticket = engine("consumer", **options()), prompt.ticket(TOKENS, **image("cat"))
    fails(prompt, decode, request(TOKENS, ticket, **image("blank")))
    assert decode.scheduler.recompute_kv_load_failures == ("on_failure" not in options())


def test_they_fail_it_where_the_prompt_engine_stops_early(engine):
    prompt, decode = (engine(role, **CACHES["state"]()) for role in ("producer", "consumer"))
    fails(prompt, decode, request(TOKENS, prompt.ticket(TOKENS, **image("cat")), **image("blank")))


def test_engines_that_only_number_their_media_compare_them_too(engine, proxy):
    prompt, decode = engine("producer", **UNHASHED), engine("consumer", **UNHASHED)
    ticket = prompt.ticket(TOKENS, **image("cat", identifier="0"))
    fails(prompt, decode, request(TOKENS, ticket, **image("blank", identifier="0")))
    serve(prompt, decode, request(TOKENS, ticket, **image("cat", identifier="1")))
    client = Client(proxy, decode, OTHER, **image("cat", identifier="2"))
    client.relay(prompt, image("cat", identifier="3"))
    assert client.finish(prompt) == {ANSWERED} and decode.computed == 2 * 200


def test_one_value_that_differs_is_enough(prompt, decode):
    here = image("cat")
    here["mm_features"][0].data["pixels"].data[3, 333] += 0.001
    fails(prompt, decode, request(TOKENS, prompt.ticket(TOKENS, **image("cat")), **here))


def test_a_stand_in_of_another_size_fails(prompt, decode):
    ticket, shorter = prompt.ticket(TOKENS, **image("cat")), [*TOKENS[:6], *TOKENS[12:]]
    fails(prompt, decode, request(shorter, ticket, **image("blank", length=2)))


def test_every_sample_fails(prompt, decode):
    ticket = prompt.ticket(TOKENS, request_id="0_cmpl-a", **image("cat"))
    samples = [request(TOKENS, ticket, request_id=f"{at}_b", **image("blank")) for at in range(3)]
    decode.add(*samples)
    check_failed(prompt, decode, *samples)


@pytest.mark.parametrize("first", ["prompt", "decode"])
def test_a_full_prefix_hit_on_the_stand_in_fails(prompt, decode, proxy, first):
    tokens = TOKENS[: 2 * BLOCK + 1]
    serve(prompt, decode, request(tokens, **image("blank")))
    if first == "prompt":
        ticket = prompt.ticket(tokens, **image("cat"))
        failing = decode.add(request(tokens, ticket, **image("blank")))
    else:
        client = Client(proxy, decode, tokens, **image("blank"))
        client.relay(prompt, image("cat"))
        client.finish(prompt)
        (failing,) = client.decoding
    check_failed(prompt, decode, failing, computed=len(tokens))


@pytest.mark.parametrize("note", [None, "junk", {"salt": []}])
def test_media_that_no_note_confirms_fail(prompt, decode, caplog, note):
    ticket = prompt.ticket(TOKENS, **image("cat")) | {"pdkv_media": note}
    fails(prompt, decode, request(TOKENS, ticket, **image("blank")), cause="unconfirmed_media")
    assert "no valid pdkv_media" in caplog.text


def test_media_that_no_prefill_confirms_fail(prompt, decode, proxy):
    client = Client(proxy, decode, TOKENS, prefill=refused, **image("blank"))
    check_failed(prompt, decode, *client.decoding, cause="unconfirmed_media")


def test_a_forged_note_loads_no_kv(prompt, decode):
    forged = prompt.ticket(TOKENS, **image("dog"))["pdkv_media"]
    ticket = prompt.ticket(TOKENS, **image("cat")) | {"pdkv_media": forged}
    decode.add(request(TOKENS, ticket, **image("dog")))
    decode.drain()
    assert (decode.computed, decode.encoded) == (200, 1)


def test_the_same_media_are_pulled_and_not_encoded_again(prompt, decode, proxy):
    ticket = json.loads(json.dumps(prompt.ticket(TOKENS, **image("cat"))), parse_int=float)
    serve(prompt, decode, request(TOKENS, ticket, **image("cat")))
    client = Client(proxy, decode, OTHER, samples=2, **image("dog"))
    client.relay(prompt)
    assert client.finish(prompt) == {ANSWERED}
    assert (decode.count("loaded_tokens"), decode.encoded) == (2 * 199 + 199 % BLOCK, 0)


@pytest.mark.parametrize(
    ("tokens", "here"),
    [
        (OTHER, image("dog")),
        (OTHER, {}),
        (TOKENS, image("cat") | {"cache_salt": "b"}),
        (TOKENS, image("cat") | adapter("b")),
        (TOKENS, image("cat", identifier="hashed with another model's path")),
    ],
    ids=["a list", "a list's text", "salt", "adapter", "path"],
)
def test_an_honest_request_that_cannot_use_the_ticket_leaves_it_alone(prompt, decode, tokens, here):
    decode.adapters[1] = "b"
    ticket = prompt.ticket(TOKENS, **image("cat"))
    serve(prompt, decode, request(tokens, ticket, **here), request(TOKENS, ticket, **image("cat")))
    assert decode.computed == 200 + 1


def test_the_same_media_are_computed_if_their_pull_fails(prompt, decode):
    with inject(Fault("pull", FAILED)):
        ticket = prompt.ticket(TOKENS, **image("cat"))
        serve(prompt, decode, request(TOKENS, ticket, **image("cat")))
    assert (decode.computed, decode.encoded) == (200, 1)


def test_a_scored_prompt_that_waited_for_the_verdict_takes_no_hit(prompt, decode, proxy):
    serve(prompt, decode, request(TOKENS, **image("cat")))
    client = Client(proxy, decode, TOKENS, **image("cat"), **SCORED)
    client.relay(prompt)
    assert client.finish(prompt) == {ANSWERED} and decode.computed == 2 * 200
