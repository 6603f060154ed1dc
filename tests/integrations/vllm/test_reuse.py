"""Chats over two real prompt engines and a decode engine, whose KV the next turn reuses.

There is a prompt engine under each failure policy. Every turn must give one engine's answer.
"""

import contextlib
import itertools

import pytest

from scripts import vllm_servers as servers
from scripts.vllm_servers import CACHED, COMPUTED, LOADED
from tests.integrations.vllm.fleet import ANSWER, QUESTION, Chat, Fleet, alone
from tests.integrations.vllm.pair import BLOCK, call, eventually, together

pytestmark = pytest.mark.timeout(1800)

POLICIES = ["recompute", "fail"]
DECODE_BLOCKS = 64
NEW = QUESTION + 1  # no engine has computed the KV of an answer's last token
TURN = QUESTION + ANSWER


def start_decode(fleet):
    flags = f"--num-gpu-blocks-override {DECODE_BLOCKS}"
    fleet.start("decode", "consumer", policy="fail", flags=flags)
    fleet.wait_until_ready()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with contextlib.closing(Fleet("llama", tmp_path_factory.mktemp("engines"))) as fleet:
        for policy in POLICIES:
            fleet.start(policy, "producer", policy=policy)
        fleet.start("forgetful", "consumer", decoder_kv_blocks_ttl=1)
        start_decode(fleet)
        yield fleet


class RotatingChat(Chat):
    """Its turns go to the prompt engines in rotation, and the fourth to the one with `policy`."""

    def __init__(self, fleet, policy):
        super().__init__(fleet)
        (other,) = set(POLICIES) - {policy}
        self.rotation = itertools.cycle([fleet[other], fleet[policy]])

    def next_turn(self, **more):
        return self.turn(next(self.rotation), self._fleet["decode"], **more)

    def go_on(self, turns):
        """These turns must compute their new tokens and nothing else."""
        for _ in range(turns):
            new = NEW if self.history else QUESTION
            self.say()
            grown = self.next_turn()
            assert grown[COMPUTED] == new
            assert grown["pdkv_loaded_tokens_total"] == grown[LOADED]


def after_three_turns(fleet, policy):
    chat = RotatingChat(fleet, policy)
    chat.go_on(3)
    return chat


def test_six_turns_compute_only_their_new_tokens(fleet):
    with fleet.nothing_alarming():
        RotatingChat(fleet, "fail").go_on(6)


def test_without_the_ticket_a_turn_computes_what_the_other_engines_have_added(fleet):
    chat = after_three_turns(fleet, "fail")
    chat.last_turn = None
    chat.say()
    grown = chat.next_turn()
    assert grown[COMPUTED] >= 2 * TURN and not grown[LOADED]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("start", "end", "inserted"),
    [
        pytest.param(10, 11, 1, id="early"),
        pytest.param(3 * TURN - 5, 3 * TURN - 4, 1, id="late"),
        pytest.param(3 * TURN - ANSWER, 3 * TURN - 20, 0, id="reasoning dropped"),
        pytest.param(3 * TURN - 20, 3 * TURN, 0, id="answer cut short"),
    ],
)
def test_an_edited_history_is_reused_only_as_far_as_it_agrees(fleet, policy, start, end, inserted):
    with fleet.nothing_alarming():
        chat = after_three_turns(fleet, policy)
        before = chat.history[start]
        chat.history[start:end] = chat.words(inserted)
        chat.say()
        assert chat.history[start] != before
        grown = chat.next_turn()
        assert grown[CACHED] + grown[LOADED] == start // BLOCK * BLOCK
        assert bool(grown[LOADED]) == (start > BLOCK)
        chat.go_on(2)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_turn_that_is_asked_again_reuses_its_prompt(fleet, policy):
    """The ticket then has more tokens than the prompt."""
    with fleet.nothing_alarming():
        chat = after_three_turns(fleet, policy)
        del chat.history[-ANSWER:]
        grown = chat.next_turn()
        assert grown[LOADED] and 1 <= grown[COMPUTED] <= BLOCK
        chat.go_on(2)


def test_branches_of_a_chat_share_one_ticket(fleet):
    with fleet.nothing_alarming():
        trunk = after_three_turns(fleet, "fail")
        branches = [RotatingChat(fleet, policy) for policy in POLICIES]
        for branch in branches:
            branch.history = list(trunk.history)
            branch.last_turn = trunk.last_turn
            branch.say()
            assert branch.prefill(next(branch.rotation))[COMPUTED] == NEW
        for branch in branches:  # the first answer ends the trunk's offer
            expected = alone(fleet["fail"], fleet.body(branch.history))
            assert branch.decode(fleet["decode"]) == expected
        for branch in branches:
            branch.go_on(1)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_ticket_gives_another_tenant_nothing(fleet, policy):
    chat = after_three_turns(fleet, policy)
    chat.say()
    length = len(chat.history)
    assert chat.next_turn(cache_salt="another tenant")[COMPUTED] == length


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("fault", ["FAILED,landed=0.5", "FAILED,skip=1,landed=0.5"])
def test_a_pull_that_breaks_off_is_computed(fleet, policy, fault):
    chat = after_three_turns(fleet, policy)
    chat.say()
    call(fleet[policy], "start_faults", f"pull:{fault}")
    try:
        grown = chat.next_turn()
    finally:
        call(fleet[policy], "stop_faults")
    assert int(call(fleet[policy], "faults_fired"))
    assert grown["pdkv_loaded_tokens_total"] < 3 * TURN - 1 - grown[CACHED]
    chat.go_on(2)
    fleet.wait_until_idle()


def test_a_full_decode_cache_gives_up_what_it_kept_and_preempts_nothing(fleet):
    with fleet.nothing_alarming():
        chats = [after_three_turns(fleet, policy) for policy in POLICIES]
        # Three requests that run together, and need all but vLLM's own null block.
        tokens = (DECODE_BLOCKS - 1) // 3 * BLOCK
        crowd = [Chat(fleet) for _ in range(3)]
        for each in crowd:
            each.say(tokens - ANSWER)
            each.prefill(fleet["recompute"])
        with fleet["decode"].counting() as grown:
            together(lambda each: each.decode(fleet["decode"]), crowd)
        assert grown[LOADED] == 3 * (tokens - ANSWER - 1)
        assert not grown["vllm:num_preemptions_total"]
        for chat in chats:
            chat.say()
            assert not chat.next_turn()[LOADED]
            chat.go_on(2)


def test_a_frozen_decode_engine_costs_only_the_reuse(fleet):
    chats = [after_three_turns(fleet, policy) for policy in POLICIES]
    for chat in chats:
        chat.say()
    expected = [alone(fleet["fail"], fleet.body(chat.history)) for chat in chats]
    with servers.frozen([fleet["decode"]]):
        counts = together(lambda chat: chat.prefill(next(chat.rotation)), chats)
    assert not any(grown[LOADED] for grown in counts)
    assert [chat.decode(fleet["decode"]) for chat in chats] == expected
    for chat in chats:
        chat.go_on(2)


def test_a_decode_engine_that_restarts_between_turns_costs_only_one_turn_s_reuse(fleet):
    chats = [after_three_turns(fleet, policy) for policy in POLICIES]
    start_decode(fleet)
    for chat in chats:
        chat.say()
        assert not chat.next_turn()[LOADED]
        chat.go_on(2)


def test_a_ticket_that_has_expired_is_no_fault(fleet):
    with fleet.nothing_alarming():
        for policy in POLICIES:
            chat = Chat(fleet)
            chat.say()
            chat.turn(fleet[policy], fleet["forgetful"])
            assert chat.last_turn["pdkv"]
            eventually(lambda: not fleet.stats("forgetful")["kept_open"])
            chat.say()
            assert not chat.turn(fleet[policy], fleet["forgetful"])[LOADED]
