"""Calls the backend's classes as SGLang's schedulers do, with every rank in this process."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import pdkv
from pdkv.integrations.sglang.decode import DecodeSide, Receiver
from pdkv.integrations.sglang.first_token import FirstToken
from pdkv.integrations.sglang.metrics import Metrics
from pdkv.integrations.sglang.place import Place
from pdkv.integrations.sglang.prefill import PrefillSide, Sender
from pdkv.integrations.sglang.rank import SchedulerRank
from pdkv.integrations.sglang.retraction import Api, Recomputer
from pdkv.integrations.sglang.transfer import Poll, Prompt, TransferError
from pdkv.integrations.sglang.weights import Weights

PAGE, ROW = 16, 3


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def metadata_buffers(logprobs=8, hidden=16):
    return SimpleNamespace(
        output_ids=torch.zeros(4, 16, dtype=torch.int32),
        output_top_logprobs_val=torch.zeros(4, logprobs),
        output_hidden_states=torch.zeros(4, hidden),
        bootstrap_room=torch.zeros(4, 8, dtype=torch.uint64),
    )


class Model(torch.nn.Module):
    """Its weights are all ones at first. It refuses a tensor that it has no parameter for."""

    def __init__(self):
        super().__init__()
        self.embedding, self.k_proj = (torch.nn.Parameter(torch.ones(8)) for _ in range(2))

    def load_weights(self, weights):
        for name, tensor in weights:
            self.get_parameter(name).data.copy_(tensor)

    def sample(self):
        with tempfile.TemporaryDirectory() as directory:
            save_file(self.state_dict(), f"{directory}/model.safetensors")
            return pdkv.WeightsSample.of_files(directory)


class Engine:
    """`pools(rank, ranks)` makes one rank's `Pools`."""

    def __init__(self, mode, pools, tp=1, *, port=0, timeout=120, rows=None, **settings):
        places = [Place(tensor_rank=rank, tensor_size=tp) for rank in range(tp)]
        self.pools = [replace(pools(each.tensor_rank, tp), shard=each.shard) for each in places]
        self.buffers = [metadata_buffers(**rows or {}) for _ in range(tp)]
        self.models = [Model() for _ in range(tp)]
        settings = pdkv.Settings.load(**{"allow_dial": "127.0.0.1"} | settings)
        barrier, values = threading.Barrier(tp, timeout=120), [None] * tp
        metrics = [Metrics(enabled=True) for _ in range(tp)]  # a real rank has a process of its own

        def start(number):
            def gather(value):
                values[number] = value
                barrier.wait()
                gathered = values[:]
                barrier.wait()
                return gathered

            buffers = self.buffers[number]
            first = FirstToken(buffers, [each.data_ptr() for each in vars(buffers).values()])
            model = self.models[number]
            weights = Weights(model.sample(), settings, gather, model)
            rank = SchedulerRank(
                place=places[number],
                pools=self.pools[number],
                first_token=first,
                settings=settings,
                metrics=metrics[number],
                gather=gather,
                gather_stages=lambda value: [value],
                gather_server=gather,
                vocabulary_size=1000,
                weights=weights,
            )
            if mode == "prefill":
                return PrefillSide(rank, port, timeout, Api(port=1))
            return DecodeSide(rank, timeout, Recomputer())

        self.sides = self.on_each_rank(start)

    def on_each_rank(self, call):
        with ThreadPoolExecutor(len(self.pools)) as threads:
            return list(threads.map(call, range(len(self.pools))))

    @property
    def address(self):
        return self.sides[0].agent.address

    def prompt(self, tokens, identity):
        return Prompt("request-1", tokens, identity, self.sides[0].rank.weights.epoch)

    def sender(self, room, prompt, **identity):
        terms = {"bootstrap_addr": "unused", "req_has_disagg_prefill_dp_rank": False}
        senders = [Sender(mgr=side, bootstrap_room=room, **terms) for side in self.sides]
        return Transfers(senders, self.prompt(prompt, identity))

    def receiver(self, address, room, prompt, **identity):
        terms = {"bootstrap_addr": address, "bootstrap_room": room}
        receivers = [Receiver(mgr=side, **terms) for side in self.sides]
        ranks = Transfers(receivers, self.prompt(prompt, identity))
        ranks.call("init", 0)
        return ranks

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for side in self.sides:
            side.close()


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


def pages(*numbers):
    return np.array(numbers, np.int32)


def begin(prefill, decode, room, tokens, into, *, states=None, hit=0):
    """Up to where the prefill server would compute the first chunk."""
    prompt = list(range(tokens))
    sender, receiver = prefill.sender(room, prompt), decode.receiver(prefill.address, room, prompt)
    receiver.reach(Poll.WAITING_FOR_INPUT)
    receiver.call("send_metadata", into, ROW, states or [], decode_prefix_len=hit)
    sender.reach(Poll.WAITING_FOR_INPUT)
    sender.call("init", -(-(tokens - sender.each[0].pop_decode_prefix_len()) // PAGE), 1)
    return sender, receiver


def finish(*transfers):
    for each in transfers:
        each.reach(Poll.SUCCESS)
        each.call("clear")


def move(prefill, decode, tokens, source, into, source_states=None, states=None, room=7):
    sender, receiver = begin(prefill, decode, room, tokens, into, states=states)
    sender.call("send", source[:1], None, num_kv_tokens=PAGE)
    sender.call("send", source[1:], source_states or [], num_kv_tokens=tokens - PAGE)
    finish(receiver, sender)


def token_rows(buffer, table, tokens):
    """A prompt's rows of a buffer that is [slot, ...]."""
    return buffer[[int(table[at // PAGE]) * PAGE + at % PAGE for at in range(tokens)]]


def joined(engine, part, dim=1):
    """`part(pool)` of every rank, side by side."""
    return torch.cat([part(each.target) for each in engine.pools], dim)
