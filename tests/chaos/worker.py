"""One agent's process. It obeys lines of JSON, and checks every byte that it pulls.

Each head of each token holds (request, position, tensor, head), over and over. Free blocks are
zero on the decode side, and -1 on the prompt side from the moment of their release.
"""

import logging
import os
import threading
import time

import msgspec
import numpy as np
import psutil

import pdkv
from tests.chaos.planted import plant
from tests.remote import pipe_to_parent

LAYERS, KV_HEADS, HEAD_DIM = 2, 2, 16
NUM_BLOCKS, MAX_TOKENS = 1024, 128


class Memory:
    def __init__(self, block_size, layout, rank, world_size):
        held = KV_HEADS // world_size
        heads = range(rank * held, (rank + 1) * held)
        self.cache = pdkv.KVCache.allocate(
            layers=LAYERS,
            num_blocks=NUM_BLOCKS,
            block_size=block_size,
            kv_heads=held,
            head_dim=HEAD_DIM,
            dtype="float32",
            layout=layout,
            shard=pdkv.Shard(rank=rank, world_size=world_size, heads=heads),
        )
        self.block_size = block_size
        views = [tensor.view(np.int32) for layer in self.cache.tensors for tensor in layer]
        self.views = [view if layout == "NHD" else view.swapaxes(1, 2) for view in views]
        self._pattern = np.zeros((len(views), MAX_TOKENS, held, HEAD_DIM), np.int32)
        for word, values in enumerate(np.ix_(range(len(views)), range(MAX_TOKENS), heads)):
            self._pattern[..., (2, 1, 3)[word] :: 4] = values[..., None]

    def right(self, request, start, stop):
        kv = self._pattern[:, start:stop].copy()
        kv[..., ::4] = request
        return kv

    def read(self, blocks):
        """As [tensor, token, head, word]."""
        kv = np.array([view[blocks] for view in self.views])
        return kv.reshape(len(kv), -1, *kv.shape[3:])

    def prefill(self, request, blocks, written):
        right = self.right(request, 0, len(blocks) * self.block_size)
        right[:, written:] = -1
        for view, kv in zip(self.views, right, strict=True):
            view[blocks] = kv.reshape(len(blocks), *view.shape[1:])

    def fill(self, blocks, value):
        for view in self.views:
            view[blocks] = value


class Worker:
    """Each public method is a command. It returns the answer, or None if it has none yet."""

    def __init__(self, output):
        self._output, self._lock = output, threading.Lock()
        self.agent = self.memory = None
        self.pool = pdkv.BlockPool(NUM_BLOCKS)

    def say(self, number, answer):
        with self._lock:
            self._output.write(msgspec.json.encode([number, answer]) + b"\n")
            self._output.flush()

    def start(self, _, role, shape, settings, ranks):
        if role == "desk":
            self.agent = pdkv.PromptAgent.for_ranks(ranks, **settings)
        else:
            self.memory = Memory(**shape)
            kind = {"prompt": pdkv.PromptAgent, "rank": pdkv.PromptRank, "decode": pdkv.DecodeAgent}
            self.agent = kind[role](self.memory.cache, **settings)
        if role in ("desk", "prompt"):
            threading.Thread(target=self._reuse_released, daemon=True).start()
        return {}

    def _reuse_released(self):
        while True:
            for ended in self.agent.released(1):
                if self.memory:
                    self.memory.fill(ended.blocks, -1)
                self.say("released", [int(ended.request_id), ended.blocks, ended.reason])
            if self.agent.stats()["state"] == "dead":
                return

    def prefill(self, _, request, blocks, written):
        self.memory.prefill(request, blocks, written)
        return {}

    def reuse(self, _, blocks):
        self.memory.fill(blocks, -1)

    def offer(self, _, request, blocks, num_tokens, **terms):
        try:
            ticket = self.agent.offer(
                str(request), blocks, num_tokens, tokens=[request] * num_tokens, **terms
            )
        except pdkv.AgentUnhealthyError:
            return {"ticket": None}
        return {"ticket": ticket.to_dict()}

    def extend(self, _, request, blocks, written):
        self.agent.extend(str(request), blocks, written=written)

    def revoke(self, _, request, now=False):
        self.agent.revoke(str(request), now=now)

    def hold(self, _, ticket):
        self.agent.hold(ticket)

    def discard(self, _, ticket):
        self.agent.discard(ticket)

    def link(self, _, addresses):
        return {"all": not any(self.agent.link(addresses, atomic=False).values())}

    def pull(self, number, request, ticket, reader, skip, pooled, cancel, timeout):
        wrong, own = [], []
        if not pooled:
            own = self.pool.allocate(-(-ticket["num_tokens"] // self.memory.block_size))
            own = own[::2] + own[1::2]
            if self.memory.read(own).any():
                wrong.append("a block was written while it was free")
        started = time.monotonic()
        pull = self.agent.pull(
            pdkv.OfferName(**ticket) if "name" in ticket else ticket,
            timeout=timeout,
            into=self.pool if pooled else own,
            request_id=reader,
            skip_tokens=skip,
            tokens=[request] * ticket["num_tokens"],
        )

        def report(_):
            answer = {"started": started, "ended": time.monotonic()}
            try:
                answer |= self._check(pull.result(), request, ticket, skip, own, wrong)
            except Exception as error:
                answer = {"error": repr(error)}
            self.say(number, answer)

        pull.add_done_callback(report)
        if cancel:
            threading.Timer(cancel, pull.cancel).start()

    def _check(self, result, request, ticket, skip, own, wrong):
        memory, loaded = self.memory, result.loaded_tokens
        skipped, kept = skip // memory.block_size, -(-loaded // memory.block_size)
        skipped = kept if skip >= ticket["num_tokens"] else skipped
        first = min(skipped * memory.block_size, loaded)
        found = memory.read(own[skipped:kept] if own else result.blocks)[:, : loaded - first]
        right = memory.right(request, first, loaded)
        if found.shape != right.shape or result.recompute != range(loaded, ticket["num_tokens"]):
            wrong.append(f"the result does not add up: {result}")
        elif (misplaced := np.argwhere(found != right)).size:
            *head, word = misplaced[0]
            place = (*head, slice(word - word % 4, word - word % 4 + 4))
            wrong.append(f"(request, position, tensor, head) {right[place]} holds {found[place]}")
        if memory.read(own[:skipped] + own[kept:]).any():
            wrong.append("a block that does not count was left written")
        memory.fill(own or result.blocks, 0)
        self.pool.free(own or result.blocks)
        ending = {"status": result.status.name, "message": result.message}
        return ending | {"tokens": loaded - first, "wrong": wrong}

    def census(self, _):
        me, stats = psutil.Process(), self.agent.stats()
        memory = me.memory_info()
        decodes = isinstance(self.agent, pdkv.DecodeAgent)
        held = (
            "offers_open",
            "holds",
            "names_awaited",
            "staging_bytes_used",
            "pulls_running",
            "pulls_waiting",
        )
        return {
            "stats": stats,
            "held": {name: stats[name] for name in held if stats.get(name)}
            | ({"blocks": out} if (out := NUM_BLOCKS - self.pool.available) else {}),
            "stray_bytes": decodes and any(bool(view.any()) for view in self.memory.views),
            "working": any(thread.name == "pdkv-worker" for thread in threading.enumerate()),
            "memory": memory.rss - memory.shared,
            "threads": me.num_threads(),
            "descriptors": me.num_fds(),
        }


def main():
    logging.getLogger("pdkv").setLevel(os.environ["CHAOS_LOG"])
    logging.basicConfig(format=f"%(asctime)s {os.environ['CHAOS_NAME']} %(message)s")
    pipe = pipe_to_parent()
    with (
        open(pipe.fileno(), "rb", closefd=False) as lines,
        open(os.dup(pipe.fileno()), "wb") as out,
    ):
        worker = Worker(out)
        if os.environ["CHAOS_PLANT"]:
            plant(worker)
        for line in lines:
            number, command, arguments = msgspec.json.decode(line)
            try:
                answer = getattr(worker, command)(number, **arguments)
            except Exception as error:
                answer = {"error": repr(error)}
            if answer is not None:
                worker.say(number, answer)


if __name__ == "__main__":
    main()
