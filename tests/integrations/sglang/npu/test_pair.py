"""The comparison in `pair.py` finds each kind of fault, when one is planted in the backend."""

import pytest
from sglang.srt.managers.scheduler_components.state_check import StateCheckError

from pdkv.integrations.sglang import entries, pools, states
from pdkv.integrations.sglang.decode import Receiver
from pdkv.integrations.sglang.first_token import FirstToken
from tests.integrations.sglang.npu import models
from tests.integrations.sglang.npu.pair import Pair, prompt_of

FEW = "--max-running-requests 4 --disable-radix-cache"
DSPARK = "--speculative-algorithm DSPARK --speculative-draft-model-path $MODEL"


def test_another_rank_s_heads(start, monkeypatch):
    prefill = start("prefill", models.LLAMA, FEW)
    monkeypatch.setattr(pools.Heads, "held", lambda self, count: range(count))
    with pytest.raises(AssertionError, match="decode rank 1, for 9 tokens, has a wrong K 0"):
        Pair(prefill, start("decode", models.LLAMA, f"{FEW} --tp 2")).move(prompt_of(9))


def test_layers_that_are_mixed_up(start, monkeypatch):
    prefill = start("prefill", models.LLAMA, FEW)
    monkeypatch.setattr(entries, "_layers_in", lambda pool, kind: [1, 0])
    with pytest.raises(AssertionError, match="wrong K 0"):
        Pair(prefill, start("decode", models.LLAMA, FEW)).move(prompt_of(9))


def test_a_ring_that_moves_row_for_row(serve, monkeypatch):
    def block(self, ring, token):
        return ring * self.size // self.piece + token // self.piece % (2 if self.in_window else 1)

    monkeypatch.setattr(states.Ring, "block", block)
    with pytest.raises(AssertionError, match="wrong state 1"):
        serve(models.DEEPSEEK_V4, FEW, f"{FEW} {DSPARK}").move(prompt_of(14))


def test_a_write_to_a_page_of_another_request(serve, monkeypatch):
    send_metadata = Receiver.send_metadata

    def and_write(self, pages, *args, **kwargs):
        other = min({1, 2} - set(pages))
        self.kv_mgr.rank.pools.target.v_buffer[1, other, 127, 7, 127] = 0
        send_metadata(self, pages, *args, **kwargs)

    monkeypatch.setattr(Receiver, "send_metadata", and_write)
    with pytest.raises(AssertionError, match="wrote outside the request"):
        serve(models.LLAMA, FEW, FEW).move(prompt_of(9))


def test_another_first_token(serve, monkeypatch):
    write = FirstToken.write

    def and_change(self, row, attachment):
        write(self, row, attachment)
        self._buffers["output_ids"][row, 0] ^= 1

    monkeypatch.setattr(FirstToken, "write", and_change)
    with pytest.raises(AssertionError, match="another first token"):
        serve(models.LLAMA, FEW, FEW).move(prompt_of(9))


@pytest.mark.parametrize("mode", ["prefill", "decode"])
def test_a_page_that_does_not_come_back(serve, mode):
    pair = serve(models.LLAMA, FEW, FEW)
    [rank] = getattr(pair, mode).ranks
    with rank.visit():
        allocator = rank.scheduler.token_to_kv_pool_allocator
        allocator.free_pages = allocator.free_pages[1:]
    with pytest.raises(StateCheckError, match="leak"):
        pair.move(prompt_of(9))
