"""Requests between two servers whose weights SGLang's own updater changes."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput

from pdkv.integrations.sglang.transfer import UPDATED
from tests.integrations.sglang.npu.by_hand import (
    CHECKPOINT,
    INTO,
    PAGE,
    PROMPT,
    ROW,
    SOURCE,
    TOKENS,
    begin,
    finish,
    move,
)

NEW = 2.0


@pytest.fixture
def pair(engine):
    return engine("prefill", 2), engine("decode", 2)


def update(engine, *weights):
    """Each rank loads the weight in its own place, or else the last. None keeps the old one."""

    def on_rank(rank):
        weight = weights[min(rank.rank, len(weights) - 1)] or CHECKPOINT.weight
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "model"
            replace(CHECKPOINT, weight=weight).save(path)
            request = UpdateWeightFromDiskReqInput(model_path=str(path), load_format="auto")
            assert rank.scheduler.weight_updater.update_weights_from_disk(request).success

    engine.server.on_each_rank(on_rank)


def refusal(prefill, decode, there=None, here=None):
    prefill.sender(3, PROMPT, **there or {})
    receiver = decode.receiver(prefill.address, 3, PROMPT, **here or {})
    receiver.call("send_metadata", INTO, ROW, [])
    return receiver.failure()


def test_kv_moves_again_once_both_have_updated(pair, engine):
    prefill, decode = pair
    update(prefill, NEW)
    restarted = engine("prefill", checkpoint=replace(CHECKPOINT, weight=NEW))
    assert prefill.sides[0].agent.stats()["weights"] == restarted.sides[0].rank.weights.name
    assert "'weights' differs" in refusal(prefill, decode)
    update(decode, NEW)
    move(prefill, decode, TOKENS, SOURCE, INTO)
    assert torch.equal(decode.kv(INTO), prefill.kv(SOURCE))


def test_an_update_that_reaches_only_the_first_rank_moves_nothing(pair):
    prefill, decode = pair
    update(prefill, NEW, None)
    update(decode, NEW)
    assert "'weights' differs" in refusal(prefill, decode)


def test_a_request_s_own_parts_are_compared(pair):
    assert "'adapter' differs" in refusal(*pair, {"adapter": "one"}, {"adapter": "none"})


def test_a_chunk_from_new_weights_does_not_join_an_offer_of_the_old(pair):
    prefill, decode = pair
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:1], None, num_kv_tokens=PAGE)
    update(prefill, NEW)
    sender.call("send", SOURCE[1:], [], num_kv_tokens=TOKENS - PAGE)
    assert UPDATED in sender.failure() and receiver.failure()


def test_kv_that_was_complete_before_an_update_still_goes_to_a_server_with_the_old_weights(pair):
    prefill, decode = pair
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE, [], num_kv_tokens=TOKENS)
    update(prefill, NEW)
    finish(receiver, sender)


def test_a_pull_that_began_before_an_update_fails(pair):
    prefill, decode = pair
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    update(decode, NEW)
    sender.call("send", SOURCE, [], num_kv_tokens=TOKENS)
    assert UPDATED in receiver.failure()
