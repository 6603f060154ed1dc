"""What a decode engine keeps of a finished request, and when it gives that up.

A prompt engine pulls each ticket, and its model checks every number that it has loaded.
"""

import random

import pytest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import finished, kept, versions
from pdkv.integrations.vllm.turns import Turns
from pdkv.sim import Fault, inject
from tests.integrations.vllm.modelless import LAYERS, cache_group, request
from tests.integrations.vllm.pair import BLOCK
from tests.integrations.vllm.pipelined import AFTER_STOP, STOP, Pipelined
from tests.integrations.vllm.test_scheduler_groups import WINDOW, hybrid, window
from tests.integrations.vllm.test_scheduler_updates import patch
from tests.integrations.vllm.test_scheduler_weights import files, load_adapter  # noqa: F401
from tests.tools.monitor.tools import run

pytestmark = pytest.mark.timeout(600)

CHATS = {"bidirectional_kv_xfer": True}
PROXIED = {"do_remote_decode": False}  # it brings no ticket, so the engine computes its prompt
QUESTION = list(range(1000, 1000 + 2 * BLOCK + 5))
ANSWER = list(range(2000, 2010))
FOLLOW_UP = list(range(3000, 3020))
CHAT = [*QUESTION, *ANSWER, STOP, AFTER_STOP, *FOLLOW_UP]
DRAFTS = 2

CACHES = {
    "full": lambda drafts: {},
    "window": lambda drafts: {"groups": [window(LAYERS[0]), cache_group(LAYERS[1:])]},
    "state": lambda drafts: hybrid(False, num_speculative_blocks=drafts),
    "cached state": lambda drafts: hybrid(True, num_speculative_blocks=drafts),
}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


AHEAD = [slow(0), 1]  # without async scheduling, and with it


@pytest.fixture
def pair(engine, keep):
    """`pair()` starts a prompt engine that has no prefix cache, and a decode engine."""

    def start(cache="full", *, drafts=0, **options):
        reader = hybrid(False) if "state" in cache else CACHES[cache](0)
        reader |= {"prefix_caching": False, "kv_recompute_threshold": 1}
        options = CACHES[cache](drafts) | CHATS | options
        return engine("producer", **reader, **CHATS), keep(Pipelined(drafts=drafts, **options))

    return start


def answered(decode, question=QUESTION, answer=ANSWER, **more):
    """The `kv_transfer_params` that the client gets."""
    asked = decode.ask(question, PROXIED, answer, **more)
    decode.run_until(asked.is_finished)
    return decode.parameters[asked.request_id]


def reused(prompt, parameters, tokens=CHAT, **more):
    """How many of a prompt's tokens the prompt engine does not compute."""
    before = prompt.computed
    asked = prompt.add(request(tokens, parameters, max_tokens=1, **more))
    prompt.run_until(asked.is_finished)
    assert asked.status == RequestStatus.FINISHED_LENGTH_CAPPED
    prompt.scheduler.connector.reset_cache()  # nobody will come for its own offer
    prompt.drain()
    return asked.num_prompt_tokens - (prompt.computed - before)


def offered(parameters):
    return parameters["pdkv"]["num_tokens"]


def fill(decode, blocks, first=5000):
    """Run a request of so many blocks, which keeps nothing."""
    asked = decode.ask(range(first, first + blocks * BLOCK - 2), None, [])
    decode.run_until(asked.is_finished)
    assert not asked.num_preemptions


def assert_nothing_is_left(decode):
    """No offer, no record of one, and every block once in vLLM's queue of free ones."""
    decode.drain()
    decode.settle()
    decode.step()
    sides = decode.scheduler.connector._sides
    assert sides.agent.stats()["kept_open"] == 0
    parts = sides.kept, sides.kept._spare, sides.kept._turns
    records = (each for part in parts for each in vars(part).values())
    assert [each for each in records if each and isinstance(each, dict | set)] == []
    assert sides.kept._num_tokens == 0
    pool = decode.scheduler.kv_cache_manager.block_pool
    free = sorted(block.block_id for block in pool.free_block_queue.get_all_free_blocks())
    assert free == list(range(1, len(pool.blocks)))


# Which tokens are kept


@pytest.mark.parametrize("ahead", AHEAD)
@pytest.mark.parametrize("cache", CACHES)
def test_every_token_that_was_computed_is_kept_wherever_the_answer_ends(pair, cache, ahead):
    prompt, decode = pair(cache, ahead=ahead)
    for edge in (3 * BLOCK, BLOCK + WINDOW):
        for length in range(edge - 2, edge + 2):
            question = [length, *QUESTION[1:]]
            said = [*question, *range(2000, 2000 + length - len(question))]
            parameters = answered(decode, question, said[len(question) :])
            decode.settle()
            takes_the_stop = ahead and "state" in cache
            assert reused(prompt, parameters, [*said, STOP, *FOLLOW_UP]) == length + takes_the_stop


@pytest.mark.parametrize("ahead", AHEAD)
@pytest.mark.parametrize("cache", CACHES)
def test_an_answer_that_reaches_its_length_keeps_all_but_its_last_token(pair, cache, ahead):
    prompt, decode = pair(cache, ahead=ahead)
    for length in (1, 4):
        decode.scheduler.reset_prefix_cache()
        parameters = answered(decode, max_tokens=length)
        assert reused(prompt, parameters) == len(QUESTION) + length - 1


@pytest.mark.parametrize("ahead", AHEAD)
@pytest.mark.parametrize("cache", [slow("full"), slow("window"), slow("state"), "cached state"])
def test_nothing_of_a_rejected_draft_is_kept(pair, cache, ahead):
    chance = random.Random(1)
    accepted = [chance.randint(0, DRAFTS) for _ in range(101)]
    prompt, decode = pair(cache, ahead=ahead, drafts=DRAFTS, accepted=accepted)
    lengths = range(2 * BLOCK + 10, 3 * BLOCK + 10)
    tickets = 0
    for length in lengths:
        said = [length, *range(2000, 2000 + length - 1)]
        parameters = answered(decode, said[:-9], said[-9:])
        decode.settle()
        if parameters:
            tickets += 1
            chat = [*said, STOP, *[AFTER_STOP] * DRAFTS, *FOLLOW_UP]
            assert reused(prompt, parameters, chat) == offered(parameters) >= length - DRAFTS - 1
    # Only a state whose drafts could reach a block's edge is given up. And vLLM 0.23 may move a
    # window too far.
    may_miss = cache == "cached state" or (cache == "window" and not versions.since(0, 24))
    assert tickets >= len(lengths) - (2 * DRAFTS + 3 if may_miss else 0)


def test_a_reader_waits_for_the_step_that_still_writes_the_state(pair):
    prompt, decode = pair("state", ahead=1)
    asked = prompt.add(request(CHAT, answered(decode), max_tokens=1))
    prompt.run_until(lambda: asked.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    agent = decode.scheduler.connector._sides.kept._agent
    (name,) = decode.scheduler.connector._sides.kept._offers
    prompt.run_until(lambda: agent.claimed(name))
    decode.settle()
    prompt.run_until(asked.is_finished)
    assert prompt.computed == asked.num_prompt_tokens - len([*QUESTION, *ANSWER, STOP])


def test_a_state_whose_last_step_was_dropped_is_not_read(pair):
    prompt, decode = pair("state", ahead=1)
    parameters = answered(decode)
    decode._planned.clear()
    decode.step()
    assert reused(prompt, parameters) == 0


@pytest.mark.parametrize(("cache", "keeps"), [("full", True), ("state", False)])
def test_two_steps_in_flight_spoil_only_a_state(pair, cache, keeps):
    prompt, decode = pair(cache, ahead=2)
    parameters = answered(decode)
    decode.settle()
    assert bool(parameters) == keeps
    if keeps:
        assert reused(prompt, parameters) == len(QUESTION + ANSWER)


def test_a_prefill_whose_draft_may_still_run_is_not_kept(pair):
    _, decode = pair(drafts=DRAFTS)
    assert answered(decode, max_tokens=1) is None


def test_tokens_whose_draft_kv_rests_on_guesses_are_left_out(pair, monkeypatch):
    prompt, decode = pair(ahead=1, drafts=DRAFTS)
    monkeypatch.setattr(decode.scheduler.connector._sides.kept._finished, "_guessed", 1)
    parameters = answered(decode)
    decode.settle()
    assert reused(prompt, parameters) == len(QUESTION + ANSWER) - 1


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_request_that_was_preempted_keeps_only_what_is_right(pair, ahead):
    prompt, decode = pair(ahead=ahead, num_blocks=9, prefix_caching=False)
    answer = list(range(2000, 2000 + 2 * BLOCK))
    first = decode.ask(range(5000, 5000 + len(QUESTION)), None, answer)
    second = decode.ask(QUESTION, PROXIED, answer)
    decode.run_until(lambda: first.is_finished() and second.is_finished())
    decode.settle()
    assert second.num_preemptions
    parameters = decode.parameters[second.request_id]
    assert bool(parameters) == versions.preempted_kv_is_sound()
    if parameters:
        assert reused(prompt, parameters, [*QUESTION, *answer, STOP, 9]) == len(QUESTION + answer)


def test_a_request_that_is_preempted_while_its_last_step_runs_keeps_nothing(pair):
    _, decode = pair(ahead=1)
    asked = decode.ask(QUESTION, PROXIED, ANSWER)
    decode.run_until(lambda: asked.num_output_tokens == len(ANSWER))
    decode.scheduler.running.remove(asked)
    decode.scheduler._preempt_request(asked, 0.0)
    if not versions.since(0, 32):  # as its reset of running requests does
        decode.scheduler.prev_step_scheduled_req_ids.clear()
    decode.run_until(asked.is_finished)
    assert decode.parameters[asked.request_id] is None


def test_only_an_answer_through_a_proxy_is_kept(pair):
    _, decode = pair()
    direct = decode.ask(QUESTION, None, ANSWER)
    decode.run_until(direct.is_finished)
    aborted = decode.ask(QUESTION, PROXIED, ANSWER)
    decode.run_until(lambda: aborted.num_output_tokens)
    decode.abort(aborted)
    decode.drain()
    assert_nothing_is_left(decode)
    assert answered(decode)
    assert decode.count("kept_requests[kept]") == 1


@pytest.mark.parametrize("ahead", [0, 1])
def test_after_a_stop_string_the_turn_before_stays_on_offer(pair, ahead):
    """The API server finds the string, and answers with no ticket while it aborts the request."""
    prompt, decode = pair(ahead=ahead)
    before = answered(decode)
    stopped = decode.ask(CHAT, PROXIED, ANSWER)
    decode.run_until(lambda: stopped.num_output_tokens == 5)
    decode.abort(stopped)
    decode.drain()
    assert decode.count("kept_requests[kept]") == 1
    assert reused(prompt, before, [*CHAT, *ANSWER[:3], *FOLLOW_UP]) == len(QUESTION + ANSWER)


def test_a_stop_string_that_ends_with_the_answer_is_not_reused(pair):
    """The ticket then has tokens that the API server has cut off."""
    prompt, decode = pair()
    assert reused(prompt, answered(decode), [*QUESTION, *ANSWER[:-3], *FOLLOW_UP]) == 2 * BLOCK


def test_each_sample_keeps_its_own_answer(pair):
    prompt, decode = pair()
    answers = [ANSWER, ANSWER, ANSWER[::-1]]
    samples = [
        decode.ask(QUESTION, PROXIED, answer, request_id=f"{number}_chat")
        for number, answer in enumerate(answers)
    ]
    decode.drain()
    for sample, answer in zip(samples, answers, strict=True):
        parameters = decode.parameters[sample.request_id]
        assert reused(prompt, parameters, [*QUESTION, *answer, STOP, 9]) == len(QUESTION + answer)


@pytest.mark.parametrize(
    ("cache", "drafts", "change", "cause"),
    [
        ("full", 0, "prefix LM", "depends on where the prompt ends"),
        ("state", DRAFTS, "no spare blocks", "may hold drafted tokens"),
        ("state", DRAFTS, "guesses", "rests on guesses"),
        ("state", 0, "data-parallel", "idle data-parallel rank"),
    ],
)
def test_an_engine_says_why_it_keeps_nothing(pair, monkeypatch, cache, drafts, change, cause):
    _, decode = pair(cache, drafts=drafts)
    scheduler, prompts = decode.scheduler, decode.scheduler.connector._prompts
    assert finished.obstacle(scheduler, prompts) is None
    if change == "prefix LM":
        text = decode.config.model_config.hf_text_config
        monkeypatch.setattr(text, "prefix_lm", True, raising=False)
    elif change == "no spare blocks":
        scheduler.kv_cache_manager.coordinator.single_type_managers[1].num_speculative_blocks = 0
    elif change == "guesses":
        monkeypatch.setattr(versions, "guessed_tokens", lambda _: 1)
    else:
        monkeypatch.setattr(versions, "idle_steps_spare_states", lambda: False)
        decode.config.parallel_config.data_parallel_size = 2
    assert cause in finished.obstacle(scheduler, prompts)


# Room


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_kept_blocks_are_free_and_are_the_last_to_be_used(pair, prefix_caching, ahead):
    prompt, decode = pair(num_blocks=11, prefix_caching=prefix_caching, ahead=ahead)
    parameters = answered(decode)
    decode.drain()  # the engine is idle, and vLLM counts no block as used
    others = 10 - -(-offered(parameters) // BLOCK)
    for _ in range(3):
        fill(decode, others)
        decode.settle()
    assert reused(prompt, parameters) == len(QUESTION + ANSWER)

    fill(decode, others + 1, first=7000)
    assert decode.count("kept_ended[room]") == 1
    assert reused(prompt, parameters) == 0


def test_the_oldest_offer_makes_room_first_and_all_its_blocks_then_serve(pair):
    prompt, decode = pair(num_blocks=10, prefix_caching=False)
    chats = [[first, *CHAT[1:]] for first in (11, 12, 13)]
    tickets = [answered(decode, chat[: len(QUESTION)]) for chat in chats]
    fill(decode, 1)
    fill(decode, 3)
    found = [reused(prompt, each, chat) for each, chat in zip(tickets, chats, strict=True)]
    assert found == [0, len(QUESTION + ANSWER), len(QUESTION + ANSWER)]


def test_a_kept_block_that_a_load_is_given_is_off_offer_first(pair):
    prompt, decode = pair(num_blocks=5, on_failure="fail")
    parameters = answered(decode)
    other = range(5000, 5000 + 4 * BLOCK - 4)
    asked = decode.ask(other, prompt.ticket(other), [])
    decode.run_until(asked.is_finished)
    assert decode.count("loaded_tokens") == len(other) - 1
    assert reused(prompt, parameters) == 0


@pytest.mark.parametrize(("cache", "tp"), [("full", 3), ("state", 1)])
def test_a_read_that_is_under_way_neither_holds_its_blocks_nor_counts(pair, cache, tp):
    prompt, decode = pair(cache, num_blocks=8, tp=tp)
    parameters = answered(decode)
    with inject(Fault("pull", pause=True, times=1)) as injection:
        asked = prompt.add(request(CHAT, parameters, max_tokens=1))
        prompt.run_until(lambda: asked.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        injection.wait_paused(60)
        fill(decode, 6 if cache == "state" else 7)
        assert decode.count("kept_ended[room]") == 1
    prompt.run_until(asked.is_finished)
    assert prompt.count("reuse_tickets[failed]") == 1
    assert prompt.computed == asked.num_prompt_tokens
    assert_nothing_is_left(decode)


@pytest.mark.parametrize("cache", ["full", slow("window"), slow("state"), slow("cached state")])
def test_a_busy_engine_with_a_small_cache_never_gives_a_wrong_number(pair, cache):
    """Tickets are used in any order, while other requests take blocks and hit the kept ones."""
    prompt, decode = pair(cache, ahead=1, num_blocks=30)
    chance = random.Random(2)
    running, found = [], []
    while len(found) < 30:
        if len(running) < 5:
            said = QUESTION[: chance.choice((0, 2 * BLOCK))]
            said += chance.choices(range(100, 999), k=chance.randint(20, 50))
            cut = chance.randint(1, 15)
            running.append((decode.ask(said[:-cut], PROXIED, said[-cut:]), said))
        decode.step()
        asked, said = chance.choice(running)
        if asked.is_finished() and chance.random() < 0.2:
            running.remove((asked, said))
            if chance.random() < 0.2:
                fill(decode, 10, first=chance.randrange(5000, 9000))
            decode.settle()
            parameters = decode.parameters[asked.request_id] or {"do_remote_decode": True}
            found.append(reused(prompt, parameters, [*said, STOP, *FOLLOW_UP]))
    decode.drain()
    assert decode.count("kept_ended[room]")
    assert sum(map(bool, found)) > 5
    decode.settle()
    assert decode.scheduler.reset_prefix_cache()
    assert_nothing_is_left(decode)


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_turn_ends_the_offer_of_the_one_before_and_spares_other_chats(pair, prefix_caching):
    prompt, decode = pair(num_blocks=20, prefix_caching=prefix_caching)
    same_question = answered(decode, answer=ANSWER[::-1])
    said = QUESTION
    for _ in range(5):
        parameters = answered(decode, said)
        said = [*said, *ANSWER, STOP, 9]
    assert (decode.count("kept_ended[next_turn]"), decode.count("kept_ended[room]")) == (4, 0)
    assert reused(prompt, parameters, said) == len(said) - 2
    other_chat = [*QUESTION, *ANSWER[::-1], STOP, 9]
    assert reused(prompt, same_question, other_chat) == len(other_chat) - 2


def test_a_turn_whose_reasoning_is_dropped_ends_too_once_it_was_read(pair):
    prompt, decode = pair()
    edited = [*QUESTION[:-2], *FOLLOW_UP]
    assert reused(prompt, answered(decode), edited) == 2 * BLOCK
    answered(decode, edited)
    assert decode.count("kept_ended[next_turn]") == 1


def test_earlier_turns_are_found_at_any_length():
    tokens = list(range(300))
    turns = Turns()
    for length in range(10, 200):
        turns.add(str(length), b"", tokens[:length], num_prompt_tokens=length - 1)
    for length in (10, 63, 64, 65, 128, 129, 300):
        found = {int(name): whole for name, whole in turns.before(b"", tokens[:length])}
        assert found == {each: each < length for each in range(10, min(200, length + 9))}
    assert turns.before(b"another adapter", tokens) == turns.before(b"", tokens[1:]) == []
    for length in range(10, 200):
        turns.remove(str(length))
    assert vars(turns) == vars(Turns())


@pytest.mark.parametrize(("limit", "value"), [("_MOST_OFFERS", 2), ("_MOST_TOKENS", 200)])
def test_past_a_limit_the_oldest_offer_ends(pair, monkeypatch, limit, value):
    monkeypatch.setattr(kept, limit, value)
    prompt, decode = pair()
    tickets = [answered(decode) for _ in range(3)]
    assert [bool(reused(prompt, each)) for each in tickets] == [False, True, True]


def test_the_blocks_of_an_offer_that_has_lapsed_are_used_first(pair):
    prompt, decode = pair(decoder_kv_blocks_ttl=0.01, prefix_caching=False)
    asked = decode.ask(QUESTION, PROXIED, ANSWER)
    decode.run_until(lambda: asked.num_output_tokens == len(ANSWER))
    manager = decode.scheduler.kv_cache_manager
    (blocks,) = manager.get_block_ids(asked.request_id)
    decode.run_until(lambda: decode.count("kept_ended[lapsed]"))
    assert reused(prompt, decode.parameters[asked.request_id]) == 0
    assert_nothing_is_left(decode)
    first = manager.block_pool.get_new_blocks(len(blocks))
    assert {block.block_id for block in first} == set(blocks)


# Operators


@pytest.mark.parametrize(("cache", "ahead"), [("full", 0), ("state", 1)])
def test_an_offer_holds_up_no_drain_or_pause_and_outlasts_them(pair, cache, ahead):
    prompt, decode = pair(cache, ahead=ahead)
    parameters = answered(decode)
    decode.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    decode.drain()
    decode.settle()
    address = decode.scheduler.connector._sides.agent.address
    assert run("drain", "--idle", "0", "--deadline", "0", address) == (0, f"{address}: idle\n")
    assert reused(prompt, parameters) == len(QUESTION + ANSWER) + ahead


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_reset_of_the_prefix_cache_ends_the_offers_if_vllm_allows_it(pair, prefix_caching):
    prompt, decode = pair(prefix_caching=prefix_caching)
    parameters = answered(decode)
    running = decode.ask(FOLLOW_UP, None, ANSWER)
    decode.run_until(lambda: running.num_output_tokens)
    assert not decode.scheduler.reset_prefix_cache()
    assert reused(prompt, parameters) == len(QUESTION + ANSWER)
    decode.drain()
    assert decode.scheduler.reset_prefix_cache()
    assert reused(prompt, parameters) == 0
    assert_nothing_is_left(decode)


def test_new_weights_end_the_offers_and_an_answer_across_them_keeps_nothing(pair):
    prompt, decode = pair()
    before = answered(decode)
    across = decode.ask(FOLLOW_UP, PROXIED, ANSWER)
    decode.run_until(lambda: across.num_output_tokens)
    decode.core.collective_rpc(lambda worker: patch(worker.model))
    decode.drain()
    assert decode.count("kept_ended[revoked]") == 1
    assert reused(prompt, before) == 0
    assert decode.parameters[across.request_id] is None
    assert_nothing_is_left(decode)


def test_a_reset_ends_the_offers_and_what_has_begun_keeps_nothing(pair):
    prompt, decode = pair(max_num_seqs=1, prefix_caching=False)
    before = answered(decode)
    begun, waiting = (decode.ask(QUESTION, PROXIED, ANSWER) for _ in range(2))
    decode.run_until(lambda: begun.num_output_tokens)
    decode.scheduler.connector.reset_cache()
    decode.drain()
    assert reused(prompt, before) == 0
    assert decode.parameters[begun.request_id] is None
    assert reused(prompt, decode.parameters[waiting.request_id]) == len(QUESTION + ANSWER)


def test_a_change_of_one_adapter_ends_only_its_own_offers(pair, files):  # noqa: F811
    prompt, decode = pair()
    plain = answered(decode)
    tuned = answered(decode, **load_adapter(decode, files("old", "a")))
    same = load_adapter(prompt, files("same", "a"))
    assert reused(prompt, tuned, **same) == len(QUESTION + ANSWER)

    here = load_adapter(decode, files("new", "bb"), load_inplace=True)
    there = load_adapter(prompt, files("also new", "bb"), load_inplace=True)
    assert reused(prompt, tuned, **there) == 0
    retuned = answered(decode, **here)
    assert decode.count("kept_ended[revoked]") == 1
    assert reused(prompt, retuned, **there) == reused(prompt, plain) == len(QUESTION + ANSWER)
