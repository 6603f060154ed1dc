"""Reuse across a chat's turns in real engines, with a recurrent state and with windows."""

import contextlib

import pytest

from scripts.vllm_servers import COMPUTED, LOADED
from tests.integrations.vllm.fleet import QUESTION, Chat, Fleet
from tests.integrations.vllm.pair import call

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module", params=["lfm2", "gemma3"])
def fleet(request, tmp_path_factory):
    with contextlib.closing(Fleet(request.param, tmp_path_factory.mktemp("engines"))) as fleet:
        fleet.start("prompt", "producer", policy="fail")
        fleet.start("decode", "consumer", policy="fail")
        fleet.wait_until_ready()
        yield fleet


def next_turn(fleet, chat):
    chat.say()
    return chat.turn(fleet["prompt"], fleet["decode"])


def go_on(fleet, chat, turns):
    for _ in range(turns):
        grown = next_turn(fleet, chat)
        # A prefill leaves out its last token here, and the answer's last may still need computing.
        assert grown[COMPUTED] in (QUESTION - 1, QUESTION)
        assert grown["pdkv_loaded_tokens_total"] == grown[LOADED]


def test_six_turns_compute_only_their_new_tokens(fleet):
    with fleet.nothing_alarming():
        go_on(fleet, Chat(fleet), 6)


def test_an_edited_history_loads_nothing(fleet):
    chat = Chat(fleet)
    with fleet.nothing_alarming():
        go_on(fleet, chat, 3)
        del chat.history[-5]
        assert not next_turn(fleet, chat)[LOADED]
        go_on(fleet, chat, 2)


@pytest.mark.parametrize("fault", ["FAILED,landed=0.5", "FAILED,skip=1,landed=0.5"])
def test_a_pull_that_breaks_off_is_computed(fleet, fault):
    chat = Chat(fleet)
    go_on(fleet, chat, 3)
    call(fleet["prompt"], "start_faults", f"pull:{fault}")
    try:
        next_turn(fleet, chat)
    finally:
        call(fleet["prompt"], "stop_faults")
    assert int(call(fleet["prompt"], "faults_fired"))
    go_on(fleet, chat, 2)
    fleet.wait_until_idle()
