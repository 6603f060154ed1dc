"""Windows and recurrent state beside full attention, under vLLM's real scheduler."""

from types import SimpleNamespace

import pytest
from vllm.config import VllmConfig
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.sim import Fault, inject
from tests.integrations.vllm.modelless import (
    LAYERS,
    TOKENS,
    cache_group,
    image,
    request,
    serve,
    state_group,
)
from tests.integrations.vllm.pair import BLOCK

pytestmark = pytest.mark.timeout(600)


FAILED = pdkv.Status.FAILED
WINDOW = 50
THIRD = "model.layers.2.self_attn.attn"


def window(*layers):
    return cache_group(list(layers), "SlidingWindow", sliding_window=WINDOW)


def hybrid(prefix_caching, **state):
    full = cache_group(LAYERS[:1])
    groups = [full, state_group(LAYERS[1:], prefix_caching=prefix_caching, **state)]
    return {"groups": groups, "prefix_caching": prefix_caching}


CACHES = {
    "window": lambda: {"groups": [window(*LAYERS)]},
    "window+full": lambda: {"groups": [window(LAYERS[0]), cache_group(LAYERS[1:]), window(THIRD)]},
    "state": lambda: hybrid(False),
    "cached state": lambda: hybrid(True),
    "state with scratch blocks": lambda: hybrid(False, num_speculative_blocks=2),
}


@pytest.fixture(params=CACHES)
def start(request, engine):
    return lambda role, **more: engine(role, **CACHES[request.param](), **more)


def test_the_decode_engine_computes_only_the_last_token(start):
    prompt, decode = start("producer"), start("consumer", on_failure="fail")
    edges = BLOCK, WINDOW, 2 * BLOCK, BLOCK + WINDOW, 3 * BLOCK + WINDOW
    lengths = [2, *(edge + more for edge in edges for more in (-1, 0, 1, 2))]
    for length in lengths:
        tokens = range(length, 2 * length)
        serve(prompt, decode, request(tokens, prompt.ticket(tokens)))
    assert decode.computed == len(lengths)
    assert prompt.computed == decode.count("loaded_tokens") == sum(lengths) - len(lengths)


def test_a_prompt_that_is_computed_in_chunks_or_hit_is_offered_as_well(start):
    prompt, decode = start("producer"), start("consumer", on_failure="fail")
    prompt.scheduler.max_num_scheduled_tokens = 2 * BLOCK
    for length in (2 * BLOCK + 2, 4 * BLOCK, 4 * BLOCK + 1, 200):
        decode.scheduler.reset_prefix_cache()
        serve(prompt, decode, request(TOKENS[:length], prompt.ticket(TOKENS[:length])))
    assert decode.computed == 4


def test_groups_are_paired_by_their_layers_under_any_parallelism(engine):
    groups = CACHES["window+full"]()["groups"]
    prompt = engine("producer", groups=groups, tp=3, pp=2)
    decode = engine("consumer", groups=groups[::-1], on_failure="fail")
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert decode.computed == 1


@pytest.mark.parametrize("cache", ["window", "window+full", "cached state"])
@pytest.mark.parametrize("length", [2 * BLOCK + 9, 200])
@pytest.mark.parametrize("faults", [[], [Fault("pull", FAILED, landed=0.5)]], ids=["ok", "broken"])
def test_a_local_hit_is_left_alone(engine, cache, length, faults):
    prompt, decode = (engine(role, **CACHES[cache]()) for role in ("producer", "consumer"))
    running = decode.add(request(TOKENS[: 2 * BLOCK + 1], max_tokens=300))
    decode.run_until(lambda: running.num_output_tokens)
    with inject(*faults):
        loading = decode.add(request(TOKENS[:length], prompt.ticket(TOKENS[:length])))
        decode.run_until(loading.is_finished)
    decode.step()
    decode.abort(running)
    assert decode.count("skipped_tokens") == 2 * BLOCK
    assert decode.count("loaded_tokens") == (0 if faults else length - 1 - 2 * BLOCK)


@pytest.mark.parametrize("on_failure", ["recompute", "fail"])
def test_a_load_that_breaks_off_on_one_rank_counts_for_nothing(start, on_failure):
    prompt, decode = start("producer", tp=3), start("consumer", tp=3, on_failure=on_failure)
    with inject(Fault("pull", FAILED, skip=2, times=1, landed=0.5)):
        loading = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.drain()
    prompt.drain()
    if on_failure == "fail":
        assert (loading.status, decode.computed) == (RequestStatus.FINISHED_ERROR, 0)
    else:
        assert (loading.status, decode.computed) == (RequestStatus.FINISHED_LENGTH_CAPPED, 200)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_load_from_before_a_reset_is_computed_from_the_start(start, has_ended):
    prompt, decode = start("producer"), start("consumer")
    prompt.weights = 2  # the stand-in for the model would notice any of its KV
    with inject(Fault("pull", pause=not has_ended, delay=0.001)) as faults:
        decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(lambda: decode.loads_ended if has_ended else sum(faults.fired))
        decode.scheduler.connector.reset_cache()
    serve(prompt, decode)
    assert decode.computed == 200


def test_an_engine_that_must_not_prefill_fails_a_request_with_no_ticket(start):
    decode = start("consumer", on_failure="fail", local_prefill=False)
    failing = decode.add(request(TOKENS, {"do_remote_prefill": True}))
    decode.drain()
    assert (failing.status, decode.computed) == (RequestStatus.FINISHED_ERROR, 0)


def test_only_a_request_that_is_offered_stops_early_and_after_one_step(engine):
    prompt = engine("producer", **hybrid(False))
    asked = {"do_remote_decode": True}
    plain, offered = request(TOKENS), request(TOKENS, asked, max_tokens=5)
    scored = request(TOKENS, asked, sampling={"prompt_logprobs": 1})
    prompt.add(plain, offered, scored)
    prompt.run_until(lambda: plain.is_finished() and scored.is_finished())
    ends = [(each.num_prompt_tokens, each.num_output_tokens) for each in (plain, offered, scored)]
    assert ends == [(200, 3), (199, 1), (200, 3)] and prompt.count("offers") == 1
    ends_in_an_image = request(TOKENS[:12], asked, **image("cat"))
    prompt.scheduler.connector.on_new_request(ends_in_an_image)
    assert ends_in_an_image.num_prompt_tokens == 12


@pytest.mark.skipif(not versions.since(0, 26), reason="it zeroes them before a load starts")
def test_vllm_does_not_zero_the_blocks_that_are_being_loaded(engine):
    prompt, decode = (engine(role, **hybrid(False)) for role in ("producer", "consumer"))
    decode.add(request(TOKENS, prompt.ticket(TOKENS)), request(range(40)))
    plan = decode.scheduler.schedule()
    (load,) = plan.kv_connector_metadata.loads
    zeroed = set(plan.new_block_ids_to_zero)
    assert zeroed and not any(zeroed.intersection(table) for table in load.tables)


@pytest.mark.skipif(not versions.since(0, 27), reason="it has no multi-module MTP")
@pytest.mark.parametrize("cache", [dict, CACHES["state"]], ids=["plain", "state"])
def test_tokens_whose_draft_rests_on_guesses_are_left_to_the_decode_engine(
    engine, monkeypatch, cache
):
    if versions.since(0, 31):
        monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", 4)
    else:  # only the draft's configuration tells, and this engine cannot run a draft
        draft = SimpleNamespace(num_speculative_tokens=4, use_multi_module_mtp=lambda: True)
        guessed = versions.guessed_tokens(SimpleNamespace(speculative_config=draft))
        monkeypatch.setattr(versions, "guessed_tokens", lambda config: guessed)
    prompt, decode = engine("producer", **cache()), engine("consumer", **cache())
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert (decode.computed, decode.count("loaded_tokens")) == (3, 197)
    assert prompt.ticket(TOKENS[:3]) is None
