"""One process of the fleet: the rig's engine, driven by lines of JSON. It checks what it pulls.

The rig's `Child` waits for each answer in turn. Here many pulls are open at once and the process
may be frozen, so commands are numbered, and each is answered whenever it ends.

The lower half of a cache is for pulls, and its free blocks are zero. The upper half is for offers,
and its blocks are UNTOUCHED from the moment of their release, so that a late read of one is seen.
"""

import logging
import math
import os
import threading
import time

import msgspec
import psutil

import pdkv
import pdkv.sim
from pdkv.tools.rig.child import die_with_parent
from pdkv.tools.rig.engine import Engine
from pdkv.tools.rig.pattern import UNTOUCHED, PatternedCache
from tests.chaos.planted import plant

LAYERS = 2
KV_HEADS = 2
HEAD_DIM = 16
MAX_TOKENS = 128
PULL_BLOCKS = range(1024)
OFFER_BLOCKS = range(1024, 2048)

_ON_A_DEVICE = {
    "prompt": pdkv.PromptAgent,
    "rank": pdkv.PromptRank,
    "decode": pdkv.DecodeAgent,
    "agent": pdkv.Agent,
    "agent rank": pdkv.Agent,
}
_OVER_RANKS = {"desk": pdkv.PromptAgent, "agent desk": pdkv.Agent}
_OFFERING = ("prompt", "desk", "agent", "agent desk")

# The gauges that must be 0 when the fleet is at rest.
_HELD = (
    "offers_open",
    "holds",
    "names_awaited",
    "staging_bytes_used",
    "pulls_running",
    "pulls_waiting",
)


def _make_kv(block_size, layout, rank, world_size):
    held = KV_HEADS // world_size
    cache = pdkv.KVCache.allocate(
        layers=LAYERS,
        num_blocks=OFFER_BLOCKS.stop,
        block_size=block_size,
        kv_heads=held,
        head_dim=HEAD_DIM,
        dtype="float32",
        layout=layout,
        shard=pdkv.Shard(
            rank=rank, world_size=world_size, heads=range(rank * held, (rank + 1) * held)
        ),
    )
    kv = PatternedCache(cache, layout)
    kv.wipe(UNTOUCHED, list(OFFER_BLOCKS))
    return kv


class Worker:
    """Each method after `say` is a command. It returns the answer, or None if it has none yet.

    A command's first argument is its number, which a later answer must carry.
    """

    def __init__(self, output):
        self._output = output
        self._lock = threading.Lock()
        self.agent = None
        self.kv = None  # a desk over ranks has no cache
        self.pool = pdkv.BlockPool(len(PULL_BLOCKS))

    def say(self, number, answer):
        with self._lock:
            self._output.write(msgspec.json.encode([number, answer]) + b"\n")
            self._output.flush()

    def start(self, _, role, shape, settings, ranks):
        if role in _OVER_RANKS:
            engine = Engine(None)
            engine.adopt(_OVER_RANKS[role].for_ranks(ranks, **settings))
        else:
            self.kv = _make_kv(**shape)
            engine = Engine(self.kv, _ON_A_DEVICE[role], **settings)
        self.agent = engine.agent
        if role in _OFFERING:
            threading.Thread(target=self._reuse_released, daemon=True).start()
        return {}

    def _reuse_released(self):
        while True:
            for ended in self.agent.released(1):
                if self.kv:
                    self.kv.wipe(UNTOUCHED, list(ended.blocks))
                self.say("released", [int(ended.request_id), ended.blocks, ended.reason])
            if self.agent.stats()["state"] == "dead":
                return

    def prefill(self, _, request, blocks, written):
        self.kv.prefill(request, blocks, range(written))
        return {}

    def reuse(self, _, blocks):
        self.kv.wipe(UNTOUCHED, blocks)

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

    def link(self, number, addresses):
        self._beside_pulls(number, lambda: self.agent.link(addresses, atomic=False))

    def unlink(self, number, addresses):
        self._beside_pulls(number, lambda: self.agent.unlink(addresses))

    def _beside_pulls(self, number, action):
        """Runs `link` or `unlink`, which block, on a thread of its own."""

        def run():
            try:
                answer = {"all": not any(action().values())}
            except Exception as error:
                answer = {"error": repr(error)}
            self.say(number, answer)

        threading.Thread(target=run, daemon=True).start()

    def pull(self, number, request, ticket, reader, skip, pooled, cancel, timeout):
        num_tokens = ticket["num_tokens"]
        own = []  # the blocks that the pull is given, unless it takes them from the pool
        if not pooled:
            own = self.pool.allocate(math.ceil(num_tokens / self.kv.cache.block_size))
            own = own[::2] + own[1::2]
        wrong = ["a block was written while it was free"] if self._any_written(own) else []
        started = time.monotonic()
        pull = self.agent.pull(
            pdkv.OfferName(**ticket) if "name" in ticket else ticket,
            timeout=timeout,
            into=self.pool if pooled else own,
            request_id=reader,
            skip_tokens=skip,
            tokens=[request] * num_tokens,
        )

        def answer(_):
            ending = {"started": started, "ended": time.monotonic()}
            try:
                ending |= self._check(pull.result(), request, num_tokens, skip, own)
                ending["wrong"] += wrong
            except Exception as error:
                ending = {"error": repr(error)}
            self.say(number, ending)

        pull.add_done_callback(answer)
        if cancel:
            threading.Timer(cancel, pull.cancel).start()

    def _check(self, result, request, num_tokens, skip, own):
        """Compares a pull's blocks with its result, and then zeroes and frees them."""
        block_size = self.kv.cache.block_size
        loaded = result.loaded_tokens
        kept = math.ceil(loaded / block_size)
        skipped = kept if skip >= num_tokens else skip // block_size
        read = range(min(skipped * block_size, loaded), loaded)
        # A pool gives no blocks for the skipped tokens.
        table = own or [-1] * skipped + list(result.blocks)
        wrong = []
        adds_up = len(table) >= kept if own else len(table) == max(kept, skipped)
        if not adds_up or result.recompute != range(loaded, num_tokens):
            wrong.append(f"the result does not add up: {result}")
        elif not self.kv.holds(request, table, read):
            bad = [at for at in read if not self.kv.holds(request, table, range(at, at + 1))]
            wrong.append(f"of tokens {read.start} to {loaded - 1}, these are wrong: {bad}")
        if self._any_written(own[:skipped] + own[kept:]):
            wrong.append("a block that does not count was left written")
        taken = own or list(result.blocks)
        self.kv.wipe(0, taken)
        self.pool.free(taken)
        return {
            "status": result.status.name,
            "message": result.message,
            "tokens": len(read),
            "wrong": wrong,
        }

    def _any_written(self, blocks):
        return any(tensor.raw[blocks].any() for tensor in self.kv.tensors)

    def census(self, _):
        stats = self.agent.stats()
        held = {name: stats[name] for name in _HELD if stats.get(name)}
        if self.pool.available < len(PULL_BLOCKS):
            held["blocks"] = len(PULL_BLOCKS) - self.pool.available
        cluster = None
        records = []  # of links, in the library
        for instance in pdkv.sim.instances():  # one, or none in a desk
            cluster = instance.cluster_id
            records = [(link.peer, link.inbound) for link in instance.links]
        me = psutil.Process()
        memory = me.memory_info()
        return {
            "stats": stats,
            "held": held,
            "cluster": cluster,
            "records": records,
            "stray_bytes": bool(self.kv) and self._any_written(slice(PULL_BLOCKS.stop)),
            "memory": memory.rss - memory.shared,
            "threads": me.num_threads(),
            "descriptors": me.num_fds(),
        }


def main(pipe):
    die_with_parent()
    logging.getLogger("pdkv").setLevel(os.environ["CHAOS_LOG"])
    logging.basicConfig(format=f"%(asctime)s {os.environ['CHAOS_NAME']} %(message)s")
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
