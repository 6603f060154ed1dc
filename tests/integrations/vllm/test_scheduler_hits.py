"""Prefix hits that only the full-attention groups have, under vLLM's real scheduler.

The stand-in for the model checks every state and every token that it goes on from. So a request
that ran from such a hit, or from a block that no load has filled, would fail its test.
"""

import dataclasses
import random

import pytest
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import send_back, versions
from pdkv.sim import Fault, inject
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.modelless import LAYERS, cache_group, request, serve, state_group
from tests.integrations.vllm.modelless_client import Client
from tests.integrations.vllm.pair import BLOCK
from tests.integrations.vllm.siblings import PoolOfStates, beside

pytestmark = pytest.mark.timeout(600)
diverges = pytest.mark.skipif(not versions.since(0, 32), reason="no hit diverges before 0.32")

ANSWERED, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
BROKEN = Fault("pull", pdkv.Status.FAILED, landed=0.5)
WINDOW = 40
THIRD = "model.layers.2.self_attn.attn"
HISTORY = list(range(1000, 1500))
# The first turn leaves 3 blocks of full attention, and neither a state nor a window at their end.
FIRST, SECOND = HISTORY[:120], HISTORY[:250]
HIT = 3 * BLOCK


def full():
    return cache_group(LAYERS[:1])


def state():
    return state_group(LAYERS[1:], prefix_caching=True)


def window(**fields):
    return cache_group([THIRD], "SlidingWindow", sliding_window=WINDOW, **fields)


CACHES = {
    "state": lambda: [state(), full()],
    "window": lambda: [full(), window()],
    "state and window": lambda: [window(), full(), state()],
}


@pytest.fixture(params=CACHES)
def start(request, engine):
    return lambda role, **more: engine(role, groups=CACHES[request.param](), num_blocks=80, **more)


@pytest.fixture
def prompt(start):
    return start("producer")


@pytest.fixture
def after_a_turn(start, prompt):
    """Starts a decode engine that has answered the first turn."""

    def started(**options):
        decode = start("consumer", **options)
        assert ends(decode, request(FIRST, prompt.ticket(FIRST))) == (ANSWERED, 1)
        decode.computed = 0
        return decode

    return started


def ends(decode, asked):
    """How the request ends, and how many of its prompt's tokens the engine computes."""
    before = decode.computed
    decode.add(asked)
    decode.drain()
    return asked.status, decode.computed - before


@diverges
def test_a_chat_pulls_what_each_turn_adds(start, prompt):
    decode = start("consumer", on_failure="fail", local_prefill=False)
    lengths = [120, 185, 250, 315, 380, 445]
    for length in lengths:
        serve(prompt, decode, request(HISTORY[:length], prompt.ticket(HISTORY[:length])))
    hits = [length // BLOCK * BLOCK for length in lengths[:-1]]
    assert (decode.computed, decode.count("skipped_tokens")) == (6, sum(hits))
    assert decode.count("loaded_tokens") == sum(lengths) - 6 - sum(hits)


@pytest.mark.parametrize("local_prefill", [True, False])
def test_a_prompt_that_full_attention_holds_whole_still_gets_its_state_and_window(
    after_a_turn, prompt, local_prefill
):
    for length in (HIT - 1, HIT, HIT + 1, HIT + 2, BLOCK + 1, 2):
        decode = after_a_turn(on_failure="fail", local_prefill=local_prefill)
        again = request(HISTORY[:length], prompt.ticket(HISTORY[:length]))
        assert ends(decode, again) == (ANSWERED, 1)


def unloadable(prompt):
    """Requests for the second turn, none of which can load all of it."""
    spent = prompt.ticket(SECOND)
    prompt.scheduler.connector.reset_cache()
    return {
        "no ticket": request(SECOND),
        "a refused ticket": request(SECOND, prompt.ticket(SECOND[::-1])),
        "an offer that is gone": request(SECOND, spent),
        "logprobs": request(SECOND, prompt.ticket(SECOND), sampling={"prompt_logprobs": 1}),
    }


def test_a_request_that_loads_nothing_is_computed_from_the_start(after_a_turn, prompt):
    for case, asked in unloadable(prompt).items():
        assert ends(after_a_turn(), asked) == (ANSWERED, len(SECOND)), case


def test_an_engine_that_must_not_prefill_does_not_take_such_a_hit_for_a_whole_one(
    after_a_turn, prompt
):
    decode = after_a_turn(on_failure="fail", local_prefill=False)
    for case, asked in unloadable(prompt).items():
        assert ends(decode, asked) == (FAILED, 0), case
    assert ends(decode, request(HISTORY[: HIT + 1])) == (FAILED, 0)


@pytest.mark.skipif(not versions.since(0, 34), reason="earlier releases load such a prompt")
def test_a_prompt_that_is_scored_after_a_local_hit_starts_no_prefill_there(after_a_turn, prompt):
    decode = after_a_turn(on_failure="fail", local_prefill=False)
    scored = {"prompt_logprobs": 1, "skip_reading_prefix_cache": False}
    assert ends(decode, request(SECOND, prompt.ticket(SECOND), sampling=scored)) == (FAILED, 0)


def test_a_ticket_for_the_start_of_the_prompt_loads_that_much(after_a_turn, prompt):
    for covered in (HIT - 5, HIT, 200):
        asked = request(SECOND, prompt.ticket(SECOND[: covered + 1]))
        assert ends(after_a_turn(), asked) == (ANSWERED, len(SECOND) - covered)


@diverges
@pytest.mark.parametrize("on_failure", ["recompute", "fail"])
def test_a_pull_that_breaks_off_keeps_nothing_and_harms_no_shared_block(
    after_a_turn, prompt, on_failure
):
    decode = after_a_turn(on_failure=on_failure)
    sharing = decode.add(request(FIRST, prompt.ticket(FIRST), max_tokens=300))
    decode.run_until(lambda: sharing.num_output_tokens)
    skipped = decode.count("skipped_tokens")
    with inject(Fault("pull", pdkv.Status.FAILED, skip=1, times=1, landed=0.5)):
        broken = decode.add(request(SECOND, prompt.ticket(SECOND)))
        decode.run_until(broken.is_finished)
    decode.step()
    decode.abort(sharing)
    assert decode.count("skipped_tokens") - skipped == HIT
    if on_failure == "recompute":
        assert (broken.status, decode.computed) == (ANSWERED, 1 + len(SECOND))
        assert decode.count("recomputed_tokens") == len(SECOND) - 1
    else:
        assert (broken.status, decode.computed) == (FAILED, 1)
        assert ends(decode, request(SECOND)) == (ANSWERED, len(SECOND))


@diverges
def test_a_request_that_is_sent_back_pulls_only_its_new_tokens_in_the_next_round(
    after_a_turn, prompt, monkeypatch
):
    monkeypatch.setattr(send_back, "_PAUSE", 0.0)
    decode = after_a_turn(on_failure="fail", local_prefill=False, send_back=True)
    lost = unloadable(prompt)["an offer that is gone"]
    assert ends(decode, lost)[1] == 0
    assert decode.last_outputs[lost.request_id].stop_reason == "recomputed"
    loaded = decode.count("loaded_tokens")
    assert ends(decode, request(SECOND, prompt.ticket(SECOND))) == (ANSWERED, 1)
    assert decode.count("loaded_tokens") - loaded == len(SECOND) - 1 - HIT


@pytest.mark.parametrize("what", ["the client leaves", "a reset", "a preemption"])
def test_a_load_that_is_interrupted_leaves_nothing_to_go_on_from(after_a_turn, prompt, what):
    decode = after_a_turn()
    with inject(Fault("pull", pause=what != "a preemption", delay=0.001)) as faults:
        asked = decode.add(request(SECOND, prompt.ticket(SECOND), max_tokens=5))
        decode.run_until(lambda: sum(faults.fired))
        if what == "the client leaves":
            decode.abort(asked)
            decode.step()
        elif what == "a reset":
            decode.scheduler.connector.reset_cache()
        else:
            decode.run_until(lambda: asked.num_output_tokens)
            decode.scheduler.running.remove(asked)
            decode.scheduler._preempt_request(asked, 0.0)
            # Older releases expect the step that preempts a request to leave it out.
            vars(decode.scheduler).get("prev_step_scheduled_req_ids", set()).clear()
    if what == "the client leaves":
        decode.drain()
        decode.add(request(SECOND))
    decode.drain()
    assert decode.computed == len(SECOND) + (what == "a preemption")


def test_weights_that_change_between_the_lookup_and_the_load_start_no_prefill(
    after_a_turn, prompt, monkeypatch
):
    decode = after_a_turn(on_failure="fail", local_prefill=False)
    asked = decode.add(request(HISTORY[: HIT + 2], prompt.ticket(HISTORY[: HIT + 2])))
    loads = decode.scheduler.connector._sides.loads
    loads._limits = dataclasses.replace(loads._limits, most_tokens=4)  # as with 3 drafted tokens
    monkeypatch.setattr(loads._identity, "refresh", loads._identity.reset)
    decode.drain()
    assert (asked.status, decode.computed) == (FAILED, 0)


@diverges
@pytest.mark.parametrize("faults", [[], [BROKEN]], ids=["ok", "broken"])
def test_a_growing_offer_is_pulled_from_the_hit_on(after_a_turn, prompt, keep, faults):
    decode = after_a_turn()
    prompt.scheduler.reset_prefix_cache()
    prompt.scheduler.max_num_scheduled_tokens = 2 * BLOCK
    with inject(*faults):
        client = Client(keep(Proxy()), decode, SECOND)
        client.relay(prompt)
        assert client.finish(prompt) == {ANSWERED}
    assert decode.count("skipped_tokens") == HIT
    assert decode.computed == (len(SECOND) if faults else 1)


@diverges
def test_the_hit_is_the_shortest_of_the_full_attention_groups(engine):
    def groups():  # vLLM looks up groups of different kinds apart
        return [full(), cache_group([THIRD], **other), state()]

    other = {} if versions.since(0, 35) else {"sliding_window": 4096}
    prompt, decode = (engine(role, groups=groups()) for role in ("producer", "consumer"))
    first = decode.add(request(FIRST, prompt.ticket(FIRST)))
    decode.run_until(lambda: first.num_output_tokens)
    manager = decode.scheduler.kv_cache_manager
    lost = manager.get_block_ids(first.request_id)[1][1]
    decode.drain()
    manager.evict_blocks({lost})
    assert ends(decode, request(SECOND, prompt.ticket(SECOND))) == (ANSWERED, 1)
    assert decode.count("skipped_tokens") == BLOCK


@diverges
@pytest.mark.parametrize(
    ("cache", "siblings", "hit"),
    [
        ("state", beside(role="kv_both"), 0),
        ("state", beside(PoolOfStates, pool_first=True, role="kv_both"), HIT),
        ("window", beside(PoolOfStates, role="kv_both"), HIT),
        ("window", beside(PoolOfStates, pool_first=True, role="kv_both"), 0),
    ],
)
def test_under_multi_connector_no_other_child_gets_a_hit_that_it_cannot_complete(
    engine, cache, siblings, hit
):
    prompt = engine("producer", groups=CACHES[cache]())
    decode = engine("consumer", groups=CACHES[cache](), siblings=siblings)
    serve(prompt, decode, request(FIRST, prompt.ticket(FIRST)))
    with inject(BROKEN):
        assert ends(decode, request(SECOND, prompt.ticket(SECOND))) == (ANSWERED, len(SECOND))
    assert decode.count("skipped_tokens") == hit


@pytest.mark.skipif(not versions.since(0, 35), reason="0.32 has such windows only with MLA")
@pytest.mark.parametrize("siblings", [None, beside(role="kv_both")], ids=["alone", "beside a pool"])
def test_a_window_that_vllm_never_caches_is_loaded_whole_or_computed(engine, siblings):
    def groups():
        return [full(), window(bounded_replay=True)]

    prompt = engine("producer", groups=groups(), prefix_caching=False)
    decode = engine("consumer", groups=groups(), siblings=siblings)
    for length in (120, 125, HIT + 1):
        asked = request(HISTORY[:length], prompt.ticket(HISTORY[:length]))
        decode.unchecked = {asked.request_id} if siblings and length != 120 else set()
        status, computed = ends(decode, asked)
        replayed = length - HIT + WINDOW
        assert (status, computed) == (ANSWERED, replayed if decode.unchecked else 1)


def test_random_chats_with_faults_are_always_right(start, prompt):
    draw, decode = random.Random(0), start("consumer")
    manager = decode.scheduler.kv_cache_manager
    for _ in range(40):
        asked = []
        for _ in range(draw.randint(1, 3)):
            past_an_edge = draw.choice([-1, 0, 1, 2, WINDOW - 1, WINDOW, draw.randrange(BLOCK)])
            tokens = [*HISTORY[: draw.randint(1, 9) * BLOCK + past_an_edge], draw.randrange(3)]
            asked.append(request(tokens, prompt.ticket(tokens) if draw.random() < 0.9 else None))
        with inject(*[BROKEN] * (draw.random() < 0.2)):
            serve(prompt, decode, *asked)
        manager.evict_blocks(set(draw.sample(range(1, 80), 12)))
    assert decode.count("skipped_tokens") and decode.count("recomputed_tokens")
