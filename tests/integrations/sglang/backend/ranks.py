"""A server's ranks in this process, over plain caches. They take SGLang's steps as a test says."""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

import pdkv
from pdkv.integrations.sglang.agents import Agents
from pdkv.integrations.sglang.decode import DecodeSide, Receiver
from pdkv.integrations.sglang.first_token import FirstToken
from pdkv.integrations.sglang.metrics import Metrics
from pdkv.integrations.sglang.place import Place
from pdkv.integrations.sglang.prefill import PrefillSide, Sender
from pdkv.integrations.sglang.rank import SchedulerRank
from pdkv.integrations.sglang.retraction import Api, Recomputer
from pdkv.integrations.sglang.transfer import Poll, Prompt, TransferError
from scripts.vllm_servers import free_port
from tests.engines import eventually

PAGE, PAGES, LAYERS, HEADS = 16, 12, 4, 2
TOKENS = 3 * PAGE + 5
ROW = 1
PATIENCE = 120


def right_kv(room, layer):
    """[token, head, value]"""
    generator = torch.Generator().manual_seed(room * LAYERS + layer)
    return torch.randn(4 * PAGE, HEADS, 8, generator=generator)


class PlainPools:
    """Stands in for `Pools`. Odd layers keep a state too, so that stages differ in their groups."""

    block_size = PAGE
    args = SimpleNamespace(kv_item_lens=[1])

    def __init__(self, place):
        self.place = place
        layers, heads = LAYERS // place.stages, HEADS // place.tensor_size
        self.layers = range(place.stage * layers, (place.stage + 1) * layers)
        self.heads = range(place.tensor_rank * heads, (place.tensor_rank + 1) * heads)
        self.kv = {layer: torch.randn(PAGES, PAGE, heads, 8) for layer in self.layers}
        self.states = {layer: torch.randn(PAGES, 1, heads, 8) for layer in self.layers if layer % 2}

    def groups(self):
        groups = [pdkv.CacheGroup({f"kv.{n}": x for n, x in self.kv.items()}, block_size=PAGE)]
        states = {
            f"state.{layer}": pdkv.CacheTensor(tensor, heads=self.heads)
            for layer, tensor in self.states.items()
        }
        return [*groups, pdkv.CacheGroup(states, state=True)] if states else groups

    def cache(self, groups=None):
        shard = replace(self.place.shard, heads=self.heads)
        return pdkv.KVCache.of_groups(groups or self.groups(), shard=shard)

    def tables(self, blocks, state_indices, *_):
        return [blocks, list(state_indices or [])] if self.states else [blocks]

    def _right(self, room, layer):
        return right_kv(room, layer)[:, self.heads.start : self.heads.stop]

    def write(self, room, pages, places):
        """Compute some `places` of a table. The state's slot has the first page's number."""
        for layer, at in itertools.product(self.layers, places):
            right = self._right(room, layer)
            self.kv[layer][pages[at]] = right[at * PAGE : (at + 1) * PAGE]
            if layer in self.states:
                self.states[layer][pages[0]] = right[at]

    def holds(self, room, pages, tokens=TOKENS):
        for layer in self.layers:
            right = self._right(room, layer)
            if not torch.equal(self.kv[layer][pages].flatten(0, 1)[:tokens], right[:tokens]):
                return False
            has_state = layer in self.states and tokens == TOKENS
            if has_state and not torch.equal(self.states[layer][pages[0], 0], right[3]):
                return False
        return True


class Gathers:
    """Collectives among threads. Those who give the same `key` are one group."""

    def __init__(self):
        self._groups = {}
        self._values = defaultdict(dict)

    def over(self, key, member, size):
        barrier = self._groups.setdefault(key, threading.Barrier(size, timeout=PATIENCE))

        def gather(value):
            self._values[key][member] = value
            barrier.wait()
            gathered = [each for _, each in sorted(self._values[key].items())]
            barrier.wait()
            return gathered

        return gather


class Server:
    """With `replicas`, its engines have no process group in common."""

    def __init__(
        self,
        mode,
        *,
        dp=1,
        pp=1,
        cp=1,
        tp=1,
        drafts=False,
        replicas=False,
        api=None,
        timeout=PATIENCE,
    ):
        api = api or Api(free_port())
        sizes = {
            "engines": dp,
            "stages": pp,
            "context_size": cp,
            "tensor_size": tp,
            "drafts": drafts,
        }
        places = [
            Place(engine=engine, stage=stage, context_rank=context, tensor_rank=tensor, **sizes)
            for engine, stage, context, tensor in itertools.product(*map(range, (dp, pp, cp, tp)))
        ]
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        self.buffers = {}
        gathers = Gathers()

        def start(place):
            engine, in_stage = place.engine, (place.context_rank, place.tensor_rank)
            world = (engine, pp * cp * tp) if replicas else (None, len(places))
            buffers = self.buffers[place] = SimpleNamespace(token=torch.zeros(2, 1).int())
            rank = SchedulerRank(
                place=place,
                pools=PlainPools(place),
                first_token=FirstToken(buffers, [buffers.token.data_ptr()]),
                settings=pdkv.Settings.load(policy={"heartbeat": 0.2}),
                metrics=Metrics(enabled=False),
                gather=gathers.over(("stage", engine, place.stage), in_stage, cp * tp),
                gather_stages=gathers.over(("pipeline", engine, in_stage), place.stage, pp),
                gather_server=gathers.over(("world", world[0]), places.index(place), world[1]),
                vocabulary_size=1000,
                weights=SimpleNamespace(name="v1", epoch=0, show_in=lambda _: None),
            )
            agents = Agents(rank, (mode,), port)
            if mode == "prefill":
                return PrefillSide(rank, agents, timeout, api)
            return DecodeSide(rank, agents, timeout, Recomputer(key="the key"))

        with ThreadPoolExecutor(len(places)) as threads:
            self.sides = list(threads.map(start, places))

    def engine(self, number=0, stage=None):
        return [
            side
            for side in self.sides
            if side.rank.place.engine == number and stage in (None, side.rank.place.stage)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ThreadPoolExecutor(len(self.sides)) as threads:
            list(threads.map(lambda side: side.close(), self.sides))


def prompt(room, **more):
    tokens = [room + at for at in range(TOKENS)]
    return Prompt(f"request-{room}", tokens, {}, epoch=0, row=lambda: ROW, **more)


class _Request:
    def reach(self, state):
        eventually(lambda: self.poll() in (state, Poll.FAILED, Poll.SUCCESS))
        assert self.poll() == state, self.failure()

    def failure(self):
        """Wait for it, and give what the ranks' exceptions say."""
        eventually(lambda: self.poll() in (Poll.FAILED, Poll.SUCCESS))
        assert self.poll() == Poll.FAILED
        reasons = []
        for each in self.ranks:
            try:
                each.failure_exception()
            except TransferError as error:
                reasons.append(str(error))
        return "; ".join(reasons)

    def finish(self):
        self.reach(Poll.SUCCESS)
        for each in self.ranks:
            each.clear()


class Sending(_Request):
    """A request in one engine of a prefill server. Each stage has it in other pages."""

    def __init__(self, server, room, engine=0, first_page=0):
        self.server, self.room, self._first_page = server, room, first_page
        self.ranks = [Sender(side, server.address, room) for side in server.engine(engine)]
        for each in self.ranks:
            each.open(prompt(room))

    def poll(self):
        return min([each.poll_pp_consensus() for each in self.of(stage=0)])

    def of(self, **where):
        def is_there(place):
            return all(getattr(place, name) == value for name, value in where.items())

        return [each for each in self.ranks if is_there(each.kv_mgr.rank.place)]

    def admit(self):
        self.reach(Poll.WAITING_FOR_INPUT)
        for each in self.ranks:
            each.init(4, ROW)
        return self

    def _pages(self, rank):
        return [(self._first_page + rank.place.stage + 2 * at) % PAGES for at in range(4)]

    def write(self, places, ranks=None):
        for each in ranks or self.ranks:
            each.kv_mgr.rank.pools.write(self.room, self._pages(each.kv_mgr.rank), places)

    def send(self, places, ranks=None, event=None):
        for each in ranks or self.ranks:
            rank = each.kv_mgr.rank
            pages = self._pages(rank)
            self.server.buffers[rank.place].token[ROW] = self.room
            each._next_send_wait_event = event
            each.send(np.array(pages)[places], pages[:1] if 3 in places else None)

    def compute(self, places=(0, 1, 2, 3), ranks=None):
        self.write(places, ranks)
        self.send(list(places), ranks)


class Receiving(_Request):
    def __init__(self, server, source, room, pages=(7, 1, 4, 2), engine=0, **more):
        self.server, self.room, self.pages = server, room, list(pages)
        self.ranks = [Receiver(side, source.address, room) for side in server.engine(engine)]
        for each in self.ranks:
            each.open(prompt(room, **more))
            each.init(0)
            each.send_metadata(np.array(pages), ROW, self.pages[:1])

    def poll(self):
        return min([each.poll() for each in self.ranks])

    def holds(self, tokens=TOKENS):
        return all(x.kv_mgr.rank.pools.holds(self.room, self.pages, tokens) for x in self.ranks)

    def first_tokens(self):
        return {int(self.server.buffers[x.kv_mgr.rank.place].token[ROW]) for x in self.ranks}


def complete(sending, receiving):
    """The KV must move though the prefill server does not poll, as in a long batch or a pause."""
    receiving.finish()
    sending.finish()
    assert receiving.holds() and receiving.first_tokens() == {sending.room}
