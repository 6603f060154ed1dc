"""Pulls and offers as spans, seen through OpenTelemetry's own SDK."""

import random
import subprocess
import sys
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, Tracer, TracerProvider
from opentelemetry.trace import StatusCode

import pdkv
from pdkv import Status
from pdkv.settings import limits
from pdkv.sim import Fault, inject
from tests import ROOT
from tests.engines import eventually, make_cache
from tests.sides import BLOCKS, INTO, PATIENCE, TOKENS, Decode, Desk, Prompt, RankSide, shard

TRACE, SPAN = 0x0AF7651916CD43DD8448EB211C80319C, 0xB7AD6B7169203331
HEADERS = {"traceparent": f"00-{TRACE:032x}-{SPAN:016x}-01"}
PROMPT = list(range(TOKENS))


class Recorder(SpanProcessor):
    def __init__(self):
        self.reset()

    def reset(self):
        self.ended, self.before_each = [], lambda: None

    def on_end(self, span):
        self.before_each()
        self.ended.append(span)

    def named(self, name, count=1):
        """Wait for them. A span ends after its children."""

        def found():
            return [each for each in self.ended if each.name == name]

        eventually(lambda: len(found()) >= count)
        assert len(found()) == count
        return found()

    def phases(self, span):
        return [x for x in self.ended if x.parent and x.parent.span_id == span.context.span_id]


@pytest.fixture(scope="module")
def recorder():
    recorder, provider = Recorder(), TracerProvider()
    provider.add_span_processor(recorder)
    trace.set_tracer_provider(provider)
    return recorder


@pytest.fixture
def spans(recorder):
    recorder.reset()
    return recorder


def seconds(span):
    return (span.end_time - span.start_time) / 1e9


def facts(span_or_event):
    return {name.removeprefix("pdkv."): x for name, x in span_or_event.attributes.items()}


def events(span, name):
    return [facts(each) for each in span.events if each.name == name]


def test_a_pull_and_its_offer_go_under_the_current_span(spans, prompt, decode):
    with trace.get_tracer("engine").start_as_current_span("request"):
        ticket = prompt.put()
        result = decode.load(ticket, request_id="reader")
        prompt.ends()
    (request,), (pull,), (offer,) = map(spans.named, ("request", "pdkv.pull", "pdkv.offer"))
    for span in pull, offer:
        assert span.parent == request.context and span.status.status_code is StatusCode.UNSET
        assert request.start_time < span.start_time < span.end_time < request.end_time
        assert (facts(span)["offer"], facts(span)["tokens"]) == (ticket.offer[:12], TOKENS)
        phases = spans.phases(span)
        assert sum(map(seconds, phases)) == pytest.approx(seconds(span), abs=1e-6)
        assert f"{span.name}.read" in {each.name for each in phases}
    expected = {"peer": prompt.address, "address": decode.address, "request_id": "reader"}
    expected |= {"status": "SUCCESS", "bytes": result.nbytes, "loaded_tokens": TOKENS}
    assert facts(pull).items() >= expected.items()
    assert facts(pull)["seconds.read"] == pytest.approx(result.phases["read"])
    held = sum(tensor[BLOCKS].nbytes for layer in prompt.cache.tensors for tensor in layer)
    assert facts(offer).items() >= {"reason": "pulled", "bytes": held, "request_id": "req"}.items()
    assert events(offer, "claimed") == events(offer, "left") == [{"reader": "reader", "rank": 0}]


@pytest.mark.parametrize("form", ["span", "context", "headers", "headers in capitals"])
def test_another_parent_may_be_given(spans, prompt, decode, form):
    span = trace.NonRecordingSpan(trace.SpanContext(TRACE, SPAN, True, trace.TraceFlags(1)))
    given = {
        "span": span,
        "context": trace.set_span_in_context(span),
        "headers": HEADERS,
        "headers in capitals": {"Traceparent": HEADERS["traceparent"], "Other": 7},
    }[form]
    with trace.get_tracer("engine").start_as_current_span("another request"):
        assert decode.load(prompt.put(trace=given), trace=given).ok
    for (each,) in map(spans.named, ("pdkv.pull", "pdkv.offer")):
        assert (each.context.trace_id, each.parent.span_id) == (TRACE, SPAN)


@pytest.mark.parametrize(
    "given",
    [False, {}, {"traceparent": "00-nonsense"}, {"traceparent": HEADERS["traceparent"][:-1] + "0"}],
    ids=["False", "no header", "malformed", "not sampled"],
)
def test_there_is_no_span_without_a_parent_that_is_sampled(spans, prompt, decode, given):
    with trace.get_tracer("engine").start_as_current_span("another request"):
        assert decode.load(prompt.put(trace=given), trace=given).ok
    assert decode.load(prompt.put("next"), "next").ok
    prompt.close()
    decode.close()
    assert [each.name for each in spans.ended] == ["another request"]


def test_a_parent_of_another_type_is_refused(prompt, decode):
    ticket = prompt.put()
    with pytest.raises(pdkv.InvalidArgumentError, match="trace must be a span, a context"):
        decode.pull(ticket, into=INTO, trace=HEADERS["traceparent"])
    with pytest.raises(pdkv.InvalidArgumentError, match="trace must be a span, a context"):
        prompt.offer("other", BLOCKS, TOKENS, trace=True)


def test_opentelemetry_is_never_imported_for_a_program_that_does_not_use_it():
    program = f"""
import sys, threading, pdkv
from tests.engines import make_cache
with pdkv.PromptAgent(make_cache()) as prompt, pdkv.DecodeAgent(make_cache()) as decode:
    for name, given in ("plain", None), ("headers", {HEADERS}):
        ticket = prompt.offer(name, [1], 4, trace=given)
        assert decode.pull(ticket, into=[2], trace=given).result().ok
    assert "pdkv-spans" not in [each.name for each in threading.enumerate()]
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_decisions_are_events_and_a_failure_is_an_error(spans, prompt, decode):
    busy, gone = Fault("pull", Status.LINK_BUSY, times=1), Fault("pull", Status.KV_CACHE_NOT_EXIST)
    with inject(busy, gone):
        result = decode.load(prompt.put(), trace=HEADERS)
    (pull,) = spans.named("pdkv.pull")
    made = [(each["status"], each["action"]) for each in events(pull, "decision")]
    assert made == [("LINK_BUSY", "retry"), ("KV_CACHE_NOT_EXIST", "recompute")]
    assert pull.status.status_code is StatusCode.ERROR and result.message in pull.status.description
    assert facts(pull)["missing_tokens"] == TOKENS
    assert all(pull.start_time <= each.timestamp <= pull.end_time for each in pull.events)


def test_a_cancel_is_no_error_but_an_offer_that_expires_is(spans, keep, prompt, decode):
    ticket = prompt.offer("req", [], TOKENS, written=0, trace=HEADERS)
    pull = decode.pull(ticket, into=INTO, trace=HEADERS)
    eventually(lambda: prompt.claimed("req"))
    pull.cancel()
    (cancelled,), (discarded,) = spans.named("pdkv.pull"), spans.named("pdkv.offer")
    assert cancelled.status.is_ok and facts(cancelled)["cancelled"]
    assert discarded.status.is_ok and facts(discarded)["reason"] == "discarded"
    keep(Prompt(lease=0.05)).put(trace=HEADERS)
    expired = spans.named("pdkv.offer", 2)[1]
    assert not expired.status.is_ok and facts(expired)["slowest_phase"] == "wait"


def test_a_long_prefill_keeps_its_longest_phases_and_all_their_totals(
    spans, prompt, decode, monkeypatch
):
    monkeypatch.setattr(limits, "SPAN_PARTS", 5)
    prompt.prefill("req", BLOCKS, TOKENS)
    prompt.offer("req", [], TOKENS, written=0, name="room", tokens=PROMPT)
    name = pdkv.OfferName(prompt.address, "room", TOKENS)
    pull = decode.pull(name, into=INTO, tokens=PROMPT, trace=HEADERS)
    for count in range(1, len(BLOCKS) + 1):
        prompt.extend("req", BLOCKS[:count], written=min(4 * count, TOKENS))
        eventually(lambda count=count: sum(decode.stats()["waves"].values()) >= count)
    result, (span,) = pull.result(), spans.named("pdkv.pull")
    kept, omitted = spans.phases(span), facts(span)["omitted_phases"]
    assert len(kept) == 5 and omitted >= len(BLOCKS) and facts(span)["offer"]
    mean_of_omitted = (seconds(span) - sum(map(seconds, kept))) / omitted
    assert min(map(seconds, kept)) >= mean_of_omitted
    assert facts(span)["seconds.read"] == pytest.approx(result.phases["read"])


def test_the_slow_rank_of_the_peer_is_named(spans, keep):
    ranks = [keep(RankSide(shard(rank, 2))) for rank in range(2)]
    desk, decode = keep(Desk.over(ranks)), keep(Decode(policy={"wave_blocks": None}))
    with inject(Fault("pull", peer=ranks[1].cluster, delay=0.5)):
        assert decode.load(desk.put(), trace=HEADERS).ok
    (pull,) = spans.named("pdkv.pull")
    by_rank = {each["rank"]: each for each in events(pull, "reads")}
    assert [by_rank[at]["peer"] for at in range(2)] == [each.address for each in ranks]
    assert sum(each["bytes"] for each in by_rank.values()) == facts(pull)["bytes"]
    assert by_rank[1]["seconds"] >= 0.5 and facts(pull)["slowest_peer_rank"] == 1


def test_each_rank_of_a_reader_has_its_own_span(spans, keep, prompt):
    ticket = prompt.put(trace=HEADERS)
    for rank in range(2):
        assert keep(Decode(shard(rank, 2))).load(ticket, request_id="r", trace=HEADERS).ok
    ranks = {(facts(x)["rank"], facts(x)["world_size"]) for x in spans.named("pdkv.pull", 2)}
    assert ranks == {(0, 2), (1, 2)}
    assert [each["rank"] for each in events(*spans.named("pdkv.offer"), "left")] == [0, 1]


def test_ids_are_unique_though_every_rank_seeds_its_random_numbers_alike(spans, prompt, decode):
    before = random.getstate()
    for count in (1, 2):
        random.setstate(before)
        pdkv.tracer().start_span("request").end()
        assert decode.load(prompt.put(), trace=HEADERS).ok and prompt.ends()
        spans.named("pdkv.pull", count)
        assert random.getstate() == before
    assert len({each.context.span_id for each in spans.ended}) == len(spans.ended)
    assert len({each.context.trace_id for each in spans.named("request", 2)}) == 2


def test_no_span_has_a_secret_or_raw_text(spans, keep):
    secret, text = "a secret of the fleet", "one\ntwo\x1b[2J"
    prompt, decode = keep(Prompt(secret=secret)), keep(Decode(secret=secret))
    invitation = decode.invite()
    ticket = prompt.put(text, invitation=invitation, trace=HEADERS)
    refused = decode.pull({"signature": ticket.signature}, into=INTO, trace=HEADERS).result()
    assert ticket.signature[:8] in refused.message
    assert decode.load(ticket, text, request_id=text, trace=HEADERS).ok
    first, second = spans.named("pdkv.pull", 2)
    (offer,) = spans.named("pdkv.offer")
    assert not first.status.is_ok and facts(offer)["peer"] == decode.address
    assert facts(second)["request_id"] == facts(offer)["request_id"] == "one\\ntwo\\x1b[2J"
    written = "".join(each.to_json() for each in spans.ended)
    private = secret, ticket.signature[:8], ticket.offer, invitation["id"], invitation["signature"]
    assert [each for each in private if each in written] == []


def test_a_tracer_that_hangs_holds_up_no_pull_and_loses_only_spans(
    spans, prompt, decode, monkeypatch, caplog
):
    monkeypatch.setattr(limits, "SPANS", 3)
    hanging, go_on = threading.Event(), threading.Event()
    spans.before_each = lambda: (hanging.set(), go_on.wait())
    try:
        for _ in range(5):
            pull, called = decode.pull(prompt.put(), into=INTO, trace=HEADERS), threading.Event()
            pull.add_done_callback(lambda _, called=called: called.set())
            assert called.wait(PATIENCE) and pull.result().ok and prompt.ends()
            assert hanging.wait(PATIENCE)
    finally:
        go_on.set()
    spans.named("pdkv.pull", 3)
    eventually(lambda: "2 spans were dropped" in caplog.text)


def test_a_tracer_that_raises_loses_only_that_span(spans, prompt, caplog, monkeypatch):
    monkeypatch.setattr(Tracer, "start_span", lambda *_, **__: 1 / 0)
    with pdkv.DecodeAgent(make_cache()) as decode:
        assert decode.pull(prompt.put(), into=INTO, trace=HEADERS).result().ok
        eventually(lambda: "a span is lost: ZeroDivisionError" in caplog.text)
        monkeypatch.undo()
        assert decode.pull(prompt.put("next"), into=INTO, trace=HEADERS).result().ok
    spans.named("pdkv.pull")
