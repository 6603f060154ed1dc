"""A prefill that starts from another engine's KV, under vLLM's real scheduler.

The stand-in for the model checks every token and state that it goes on from. So a prefill that
took KV from beyond the first token that differs would fail its test.
"""

import logging

import pytest
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.sim import Fault, inject
from tests.integrations.vllm.modelless import image, request
from tests.integrations.vllm.pair import BLOCK, SETTINGS, eventually
from tests.integrations.vllm.test_scheduler_hits import CACHES

pytestmark = pytest.mark.timeout(600)

ANSWERED = RequestStatus.FINISHED_LENGTH_CAPPED
QUESTION = list(range(1000, 1150))
ANSWER = [7] * 10  # as the stand-in gives it
HISTORY = QUESTION + ANSWER
KEPT = len(HISTORY) - 1  # the last token was sampled, but never run
NEXT = list(range(2000, 2100))


@pytest.fixture
def start(engine):
    def started(role, cache=None, **options):
        groups = CACHES[cache]() if cache else None
        options = {"num_blocks": 80, "bidirectional_kv_xfer": True} | options
        return engine(role, groups=groups, **options)

    return started


@pytest.fixture
def prompt(start):
    return start("producer", on_failure="fail")


@pytest.fixture
def decode(start):
    return start("consumer", on_failure="fail")


def prefill(prompt, tokens, last_turn, **more):
    """The parameters for the decode engine, and the number of tokens that were computed."""
    before = prompt.computed
    parameters = (last_turn or {}) | {"do_remote_decode": True, "do_remote_prefill": False}
    asked = prompt.add(request(tokens, parameters, max_tokens=1, **more))
    prompt.run_until(asked.is_finished)
    assert asked.status == ANSWERED
    return prompt.parameters[asked.request_id], prompt.computed - before


def turn(prompt, decode, tokens, last_turn=None, **more):
    """The parameters for the next turn, and the tokens that the prompt engine has computed."""
    parameters, computed = prefill(prompt, tokens, last_turn, **more)
    before = decode.computed
    asked = decode.add(request(tokens, parameters, max_tokens=len(ANSWER), **more))
    decode.drain()
    prompt.drain()
    assert (asked.status, decode.computed - before) == (ANSWERED, 1)
    return decode.parameters[asked.request_id], computed


@pytest.fixture
def first_turn(start, decode):
    """What the first turn returns. Its prompt engine is another than the test's."""
    return turn(start("producer"), decode, QUESTION)[0]


def outcomes(prompt):
    names = ("loaded", "needless", "missed", "failed")
    return {name: count for name in names if (count := prompt.count(f"reuse_tickets[{name}]"))}


@pytest.mark.parametrize("cache", [None, *CACHES])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_each_turn_computes_only_its_new_tokens(start, cache, prefix_caching):
    prefix_caching = prefix_caching or bool(cache)
    options = {"prefix_caching": prefix_caching, "kv_recompute_threshold": 0}
    prompts = [start("producer", cache, **options) for _ in range(2)]
    decode = start("consumer", cache, on_failure="fail", **options)
    tokens, last_turn = [], None
    for number in range(6):
        new = list(range(100 * number, 100 * number + 61))
        tokens += new
        last_turn, computed = turn(prompts[number % 2], decode, tokens, last_turn)
        # With a window or a state, the prompt engine leaves the last token to the decode engine.
        assert computed == len(new) + bool(number) - bool(cache)
        tokens += ANSWER
    assert [outcomes(each) for each in prompts] == [{"loaded": 2}, {"loaded": 3}]


@pytest.mark.parametrize(("there", "here"), [((1, 1), (3, 2)), ((3, 2), (1, 1))])
def test_engines_may_differ_in_their_ranks(start, there, here):
    decode = start("consumer", tp=there[0], pp=there[1])
    last_turn, _ = turn(start("producer"), decode, QUESTION)
    prompt = start("producer", tp=here[0], pp=here[1])
    assert turn(prompt, decode, HISTORY + NEXT, last_turn)[1] == len(NEXT) + 1


@pytest.mark.parametrize("at", [0, BLOCK - 1, 2 * BLOCK, 3 * BLOCK - 1, 150, KEPT - 1, KEPT])
def test_an_edited_history_is_reused_up_to_the_block_of_the_edit(start, decode, first_turn, at):
    prompt = start("producer", kv_recompute_threshold=0)
    tokens = HISTORY + NEXT
    tokens[at] = 5
    reused = KEPT if at == KEPT else at // BLOCK * BLOCK
    assert turn(prompt, decode, tokens, first_turn)[1] == len(tokens) - reused
    assert prompt.count("loaded_tokens") == reused
    assert outcomes(prompt) == {"loaded" if reused else "missed": 1}


def test_a_turn_that_is_asked_again_leaves_a_token_to_run(start, decode, first_turn):
    for tokens in (QUESTION, HISTORY[:KEPT], HISTORY[: 4 * BLOCK]):
        reused = (len(tokens) - 1) // BLOCK * BLOCK
        prompt = start("producer")
        assert prefill(prompt, tokens, first_turn)[1] == len(tokens) - reused


@pytest.mark.parametrize("cache", CACHES)
def test_windows_and_state_are_not_taken_from_an_edited_history(start, cache):
    decode, prompt = start("consumer", cache), start("producer", cache)
    last_turn, _ = turn(start("producer", cache), decode, QUESTION)
    tokens = QUESTION + ANSWER[:5] + NEXT
    assert turn(prompt, decode, tokens, last_turn)[1] == len(tokens) - 1
    assert outcomes(prompt) == {"missed": 1}


def test_a_state_from_inside_a_block_is_never_cached_as_that_of_its_edge(start):
    decode, prompt = start("consumer", "state"), start("producer", "state")
    last_turn, _ = turn(start("producer", "state"), decode, QUESTION[:140])
    tokens = QUESTION[:140] + ANSWER + NEXT
    turn(prompt, decode, tokens, last_turn)
    assert outcomes(prompt) == {"loaded": 1}
    edge = 5 * BLOCK
    assert prefill(prompt, tokens[:edge] + [5] * 70, None)[1] == 69


def test_a_load_must_save_as_many_tokens_as_the_threshold(start, first_turn):
    for threshold, outcome in ((KEPT, "loaded"), (KEPT + 1, "needless")):
        prompt = start("producer", kv_recompute_threshold=threshold)
        prefill(prompt, HISTORY + NEXT, first_turn)
        assert outcomes(prompt) == {outcome: 1}


def test_by_default_a_short_answer_after_a_prefix_hit_is_computed(prompt, decode):
    last_turn, _ = turn(prompt, decode, QUESTION)
    hit = len(QUESTION) // BLOCK * BLOCK
    assert turn(prompt, decode, HISTORY + NEXT, last_turn)[1] == len(HISTORY + NEXT) - hit
    assert outcomes(prompt) == {"needless": 1}


def test_the_samples_of_a_request_load_once(prompt, first_turn):
    samples = [
        request(HISTORY + NEXT, dict(first_turn), max_tokens=1, request_id=f"{index}_parent")
        for index in range(3)
    ]
    prompt.add(*samples)
    prompt.run_until(lambda: all(each.is_finished() for each in samples))
    assert prompt.count("loaded_tokens") == KEPT
    assert prompt.computed < 3 * (len(NEXT) + BLOCK)


def at(position, shows):
    (feature,) = image(shows)["mm_features"]
    feature.mm_position = PlaceholderRange(position, 8)
    return feature


@pytest.mark.parametrize(("second", "reused"), [("dog", KEPT), ("bird", 3 * BLOCK)])
def test_kv_is_reused_as_far_as_the_images_agree(start, prompt, decode, second, reused):
    media = {"mm_features": [at(4, "cat"), at(100, "dog")]}
    last_turn, _ = turn(start("producer"), decode, QUESTION, **media)
    media = {"mm_features": [at(4, "cat"), at(100, second), at(200, "new")]}
    turn(prompt, decode, HISTORY + NEXT, last_turn, **media)
    assert prompt.count("loaded_tokens") == reused


def test_the_last_turn_s_position_offset_does_not_reach_the_model(prompt, first_turn):
    asked = prompt.add(request(NEXT, first_turn | {"mrope_position_delta": -9}, max_tokens=1))
    assert "mrope_position_delta" not in asked.sampling_params.extra_args["kv_transfer_params"]


@pytest.fixture
def computes_all(prompt, caplog):
    """The prompt engine computes the whole of a second turn, and counts no KV as lost.

    Its log has one warning, with the words in `warning`; or none.
    """

    def warnings():
        lines = [each.message for each in caplog.records if each.name == "pdkv"]
        return [line for line in lines if "lost the link" not in line]

    def check(last_turn, *, warning, **more):
        with caplog.at_level(logging.WARNING, "pdkv"):
            caplog.clear()
            parameters, computed = prefill(prompt, HISTORY + NEXT, last_turn, **more)
            eventually(lambda: warnings() or not warning)
        assert (computed, "pdkv" in parameters) == (len(HISTORY + NEXT), True)
        assert outcomes(prompt) == {"missed": 1}
        assert prompt.count("unusable_tickets") == prompt.count("recomputed_tokens") == 0
        assert len(warnings()) == bool(warning)
        assert all(warning in line for line in warnings())

    return check


@pytest.mark.parametrize("ticket", ["text", 5, {}, [], {"version": 1}])
def test_a_malformed_ticket_is_computed(computes_all, ticket):
    computes_all({"pdkv": ticket}, warning="ticket")


def test_another_cache_salt_is_computed(computes_all, first_turn):
    computes_all(first_turn, cache_salt="another tenant", warning="another context")


def test_another_adapter_is_computed(prompt, computes_all, first_turn):
    prompt.adapters[1] = "values"
    adapter = LoRARequest("adapter", 1, "/nowhere")
    computes_all(first_turn, lora_request=adapter, warning="refused")


def test_other_weights_are_computed(start, computes_all):
    old = {"weights": "old"}
    last_turn, _ = turn(start("producer", **old), start("consumer", **old), QUESTION)
    computes_all(last_turn, warning="weights")


def test_a_decode_engine_that_has_stopped_is_computed(decode, computes_all, first_turn):
    decode.__exit__()
    computes_all(first_turn, warning="unreachable")


def test_a_ticket_that_has_lapsed_is_computed(start, computes_all):
    decode = start("consumer", decoder_kv_blocks_ttl=0.05)
    last_turn, _ = turn(start("producer"), decode, QUESTION)
    eventually(lambda: decode.step() or decode.count("kept_ended[lapsed]"))
    computes_all(last_turn, warning=None)


def test_a_decode_engine_that_is_silent_is_computed(start, decode, first_turn):
    prompt = start("producer", on_failure="fail", policy=SETTINGS["policy"] | {"call_timeout": 3})
    with decode.scheduler.connector._sides.agent._loop._lock:
        assert prefill(prompt, HISTORY + NEXT, first_turn)[1] == len(HISTORY + NEXT)
    assert outcomes(prompt) == {"missed": 1}


@pytest.mark.parametrize("on_failure", ["fail", "recompute"])
@pytest.mark.parametrize("role", ["producer", "both"])
@pytest.mark.parametrize("cache", [None, "state and window"])
def test_what_a_pull_leaves_is_computed_under_either_policy(start, cache, role, on_failure):
    decode = start("consumer", cache)
    last_turn, _ = turn(start("producer", cache), decode, QUESTION)
    prompt = start(role, cache, on_failure=on_failure)
    with inject(Fault("pull", pdkv.Status.FAILED, landed=0.5, skip=2)):
        parameters, computed = prefill(prompt, HISTORY + NEXT, last_turn)
    loaded = prompt.count("loaded_tokens")
    assert loaded == 0 if cache else 2 * BLOCK <= loaded < KEPT
    assert computed == len(HISTORY + NEXT) - loaded - bool(cache)
    assert outcomes(prompt) == {"failed": 1}
    asked = decode.add(request(HISTORY + NEXT, parameters))
    decode.drain()
    prompt.drain()
    assert asked.status == ANSWERED and decode.computed == 2


def test_blocks_that_are_taken_back_after_the_match_are_computed(prompt, decode, first_turn):
    asked = prompt.add(request(HISTORY + NEXT, first_turn, max_tokens=1))
    (wanted,) = prompt.scheduler.connector._sides.loads._waiting.values()
    assert wanted.match.result().num_tokens == KEPT
    for first in range(3000, 9000, 1000):
        decode.add(request(range(first, first + 500)))
        decode.drain()
    prompt.run_until(asked.is_finished)
    assert (asked.status, prompt.computed) == (ANSWERED, len(HISTORY + NEXT))
    assert outcomes(prompt) == {"failed": 1}


@pytest.mark.parametrize("steps", [0, 1])
def test_an_abort_gives_every_block_back(prompt, first_turn, steps):
    with inject(Fault("pull", delay=0.05)):
        asked = prompt.add(request(HISTORY + NEXT, first_turn, max_tokens=1))
        if steps:
            prompt.run_until(lambda: asked.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        prompt.abort(asked)
        prompt.drain()
    assert prompt.count("offers") == 0


def test_a_reset_during_the_load_drops_what_it_brings(prompt, first_turn):
    with inject(Fault("pull", delay=0.05)):
        asked = prompt.add(request(HISTORY + NEXT, first_turn, max_tokens=1))
        prompt.run_until(lambda: asked.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        prompt.scheduler.connector.reset_cache()
        prompt.run_until(asked.is_finished)
    assert (asked.status, prompt.computed) == (ANSWERED, len(HISTORY + NEXT))


def test_without_the_setting_nothing_is_kept_or_reused(engine, first_turn):
    prompt, decode = engine("producer"), engine("consumer")
    assert turn(prompt, decode, HISTORY + NEXT, first_turn) == (None, len(HISTORY + NEXT))
    kinds = [type(each.workers[0]._worker.agent) for each in (prompt, decode)]
    assert kinds == [pdkv.PromptRank, pdkv.DecodeAgent]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bidirectional_kv_xfer", "maybe"),
        ("decoder_kv_blocks_ttl", -1),
        ("decoder_kv_blocks_ttl", "soon"),
        ("decoder_kv_blocks_ttl", True),
        ("kv_recompute_threshold", float("nan")),
        ("kv_recompute_threshold", [64]),
    ],
)
def test_a_bad_setting_stops_the_engine(start, key, value):
    with pytest.raises(pdkv.InvalidArgumentError, match=f"{key} must be"):
        start("producer", **{key: value})
