"""Takes a scheduler's steps by hand, on a real server whose event loops do not run.

So a test can stop between any two steps, or do what SGLang seldom does.
"""

import time

import numpy as np
import pytest
import torch

from pdkv.integrations.sglang.decode import Receiver
from pdkv.integrations.sglang.prefill import Sender
from pdkv.integrations.sglang.transfer import Poll, Prompt, TransferError
from tests.integrations.sglang.npu import models

PAGE, ROW = 16, 3


def pages(*numbers):
    return np.array(numbers, np.int32)


SOURCE, INTO, TOKENS = pages(5, 2, 7, 1), pages(3, 4, 1, 6), 3 * PAGE + 5
PROMPT = list(range(TOKENS))
SMALL = f"--page-size {PAGE} --max-total-tokens {8 * PAGE} --max-running-requests 4"
CHECKPOINT = models.Checkpoint(models.llama(4, head_dim=8))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Engine:
    """A server of one engine, with random values other than zero in its pools."""

    def __init__(self, server):
        self.server = server
        self.sides = [rank.manager for rank in server.ranks]
        self.pools = [side.rank.pools.target for side in self.sides]
        self.buffers = [rank.scheduler.disagg_metadata_buffers for rank in server.ranks]
        for pool in self.pools:
            for buffer in (pool.k_buffer, pool.v_buffer):
                buffer.copy_(torch.randint(1, 200, buffer.shape))

    @property
    def address(self):
        return self.sides[0].agent.address

    @property
    def keys(self):
        """Those of the first layer on the first rank, as [page, token, head, value]."""
        return self.pools[0].k_buffer[0]

    def kv(self, table, tokens=TOKENS):
        """A prompt's keys and values on all the ranks, by token."""
        of_ranks = [torch.cat([pool.k_buffer, pool.v_buffer]) for pool in self.pools]
        of_pages = torch.cat(of_ranks, dim=3)[:, table.tolist()]
        return of_pages.flatten(1, 2).transpose(0, 1)[:tokens]

    def prompt(self, tokens, identity):
        epoch = self.sides[0].rank.weights.epoch
        return Prompt("request-1", tokens, identity, epoch, row=lambda: ROW)

    def sender(self, room, prompt, **identity):
        senders = [Sender(side, self.address, room) for side in self.sides]
        return Transfers(senders, self.prompt(prompt, identity))

    def receiver(self, address, room, prompt, **identity):
        receivers = [Receiver(side, address, room) for side in self.sides]
        ranks = Transfers(receivers, self.prompt(prompt, identity))
        ranks.call("init", 0)
        return ranks


class Transfers:
    """One request's senders or receivers, one for each rank."""

    def __init__(self, each, prompt):
        self.each = each
        self.call("open", prompt)

    def call(self, method, *args, **kwargs):
        for rank in self.each:
            getattr(rank, method)(*args, **kwargs)

    def poll(self):
        return min([rank.poll() for rank in self.each])

    def reach(self, state):
        wait_for(lambda: self.poll() in (state, Poll.FAILED, Poll.SUCCESS))
        assert self.poll() == state, self.failure()

    def failure(self):
        """Waits for it, and gives what the ranks' exceptions say."""
        wait_for(lambda: self.poll() in (Poll.FAILED, Poll.SUCCESS))
        assert self.poll() == Poll.FAILED
        reasons = []
        for rank in self.each:
            with pytest.raises(TransferError) as raised:
                rank.failure_exception()
            rank.clear()
            reasons.append(str(raised.value))
        return "; ".join(reasons)


def begin(prefill, decode, room, tokens, into, *, hit=0):
    """Up to where the prefill server would compute the first chunk."""
    prompt = list(range(tokens))
    sender, receiver = prefill.sender(room, prompt), decode.receiver(prefill.address, room, prompt)
    receiver.reach(Poll.WAITING_FOR_INPUT)
    receiver.call("send_metadata", into, ROW, [], decode_prefix_len=hit)
    sender.reach(Poll.WAITING_FOR_INPUT)
    sender.call("init", -(-(tokens - sender.each[0].pop_decode_prefix_len()) // PAGE), 1)
    return sender, receiver


def finish(*transfers):
    for each in transfers:
        each.reach(Poll.SUCCESS)
        each.call("clear")


def move(prefill, decode, tokens, source, into, room=7):
    sender, receiver = begin(prefill, decode, room, tokens, into)
    sender.call("send", source[:1], None, num_kv_tokens=PAGE)
    sender.call("send", source[1:], [], num_kv_tokens=tokens - PAGE)
    finish(receiver, sender)
