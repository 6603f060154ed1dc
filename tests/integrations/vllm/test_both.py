"""Two real `kv_both` engines, one under each failure policy, that take either role."""

import contextlib

import pytest

from scripts import vllm_servers as servers
from scripts.vllm_servers import COMPUTED, LOADED
from tests.integrations.vllm.fleet import QUESTION, Chat, Fleet, alone
from tests.integrations.vllm.pair import BLOCK, call, ids, together

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with contextlib.closing(Fleet("llama", tmp_path_factory.mktemp("engines"))) as fleet:
        fleet.start("one", "both", policy="recompute")
        fleet.start("other", "both", policy="fail")
        fleet.wait_until_ready()
        yield fleet


def test_each_of_six_turns_computes_only_its_new_tokens(fleet):
    chat = Chat(fleet)
    with fleet.nothing_alarming():
        for turn in range(6):
            chat.say()
            grown = chat.turn(fleet["one"], fleet["other"])
            # No engine has computed the KV of an answer's last token.
            assert grown[COMPUTED] == QUESTION + (turn > 0)
            assert grown["pdkv_loaded_tokens_total"] == grown[LOADED]


def test_a_turn_is_computed_from_the_bytes_that_the_decode_engine_kept(fleet):
    """The control: spoiling them behind its back must change the answer."""
    chat = Chat(fleet)
    chat.say()
    chat.turn(fleet["one"], fleet["other"])
    chat.say(5)
    expected = alone(fleet["one"], fleet.body(chat.history))
    call(fleet["other"], "zero_cache")
    assert chat.prefill(fleet["one"])[LOADED]
    fleet["other"].post("/reset_prefix_cache", {})  # or it would answer from its own zeros
    assert chat.decode(fleet["other"]) != expected


def test_engines_swap_roles_under_load(fleet):
    """Eight requests are under way at any time, and the roles change after every fifth."""
    engines = [fleet["one"], fleet["other"]]
    chat = Chat(fleet)
    bodies = [fleet.body(chat.words(20 + 7 * number), max_tokens=12) for number in range(40)]
    expected = together(lambda body: alone(engines[0], body), bodies)

    def serve(number):
        prompt, decode = engines if number // 5 % 2 else reversed(engines)
        ticketed = servers.ask_prompt_engine(prompt, bodies[number])
        return ids(decode.post("/v1/completions", ticketed))

    with fleet.nothing_alarming(), engines[0].counting() as one, engines[1].counting() as other:
        assert together(serve, range(len(bodies))) == expected
    loaded = [grown["pdkv_loaded_tokens_total"] for grown in (one, other)]
    assert all(loaded)
    assert sum(loaded) == sum(len(body["prompt"]) - 1 for body in bodies)


def test_chats_go_on_while_their_engines_swap_roles(fleet):
    """An engine may then be brought its own ticket, or one for the blocks that it is loading."""
    engines = [fleet["one"], fleet["other"]]

    def hold(turns_between_swaps):
        chat = chats[turns_between_swaps]
        for turn in range(4):
            prompt, decode = engines if turn // turns_between_swaps % 2 else reversed(engines)
            chat.say(80)
            chat.turn(prompt, decode, max_tokens=16)

    chats = {turns: Chat(fleet) for turns in (1, 2, 3, 4)}
    with fleet.nothing_alarming():
        together(hold, chats)


def test_one_prompt_engine_hands_a_prefix_to_the_other(fleet):
    giver, taker = fleet["one"], fleet["other"]
    chat = Chat(fleet)
    prefix = chat.words(200)
    body = fleet.body(prefix + chat.words(QUESTION))
    expected = alone(giver, body)
    with fleet.nothing_alarming():
        handed = servers.ask_prompt_engine(giver, fleet.body(prefix))["kv_transfer_params"]
        with taker.counting() as grown:
            ticketed = servers.ask_prompt_engine(taker, body, last_turn=handed)
        assert ids(giver.post("/v1/completions", ticketed)) == expected
    assert QUESTION <= grown[COMPUTED] <= QUESTION + BLOCK
    assert grown["pdkv_loaded_tokens_total"] == len(body["prompt"]) - grown[COMPUTED]
