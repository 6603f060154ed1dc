"""Engines for a fleet under watch: real agents in processes of their own, with no model."""

import contextlib
import logging
import struct
import threading
import uuid
from functools import partial

import pdkv
from pdkv.sim import inject, instances
from pdkv.tools.rig.engine import Engine as RigEngine
from pdkv.tools.rig.pattern import PatternedCache
from pdkv.wire import messages
from tests.engines import SHAPE
from tests.remote import Remote
from tests.sides import shard

TOKENS = range(32)
_BLOCKS = 8  # in a request
_CACHE = SHAPE | {"num_blocks": 1024}


class Process(RigEngine):
    """One process of an engine. With no `shape` it has no device, and is over other processes."""

    def __init__(self, make, shape=None, *, log, protocol=None, **settings):
        logging.basicConfig(filename=log, format="%(asctime)s %(process)d %(message)s")
        if protocol:
            messages.VERSION = protocol
            messages._OURS = struct.pack("!4sHH", b"pdkv", protocol, protocol)
        self._pool = pdkv.BlockPool(_CACHE["num_blocks"])
        self._faults = contextlib.ExitStack()
        if shape is None:
            super().__init__(None)
            self.adopt(make(**settings))
        else:
            cache = pdkv.KVCache.allocate(**_CACHE | shape)
            super().__init__(PatternedCache(cache), make, staging_bytes="1MiB", **settings)
            self.fill()

    def call(self, method, *args, **kwargs):
        return getattr(self.agent, method)(*args, **kwargs)

    def cluster(self):
        return instances()[-1].cluster_id

    def inject(self, *faults):
        self._faults.enter_context(inject(*faults))

    def mend(self):
        self._faults.close()

    def prefill(self, request, **terms):
        for ended in self.agent.released():
            self._pool.free(ended.blocks)
        blocks = self._pool.allocate(_BLOCKS)
        return self.agent.offer(request, blocks, len(TOKENS), tokens=TOKENS, **terms).to_dict()

    def check(self, ticket):
        return bool(self.agent.check(ticket, tokens=TOKENS))

    def load(self, ticket, *, cancel=False, **terms):
        """Start a pull, and do not wait for it."""
        blocks = self._pool.allocate(_BLOCKS)
        pull = self.agent.pull(ticket, into=blocks, tokens=TOKENS, **terms)
        pull.add_done_callback(lambda _: self._pool.free(blocks))
        if cancel:
            pull.cancel()

    def load_many(self, ticket, count):
        for _ in range(count):
            self.load(ticket)


class Member:
    """A process that many threads may call. One that is frozen or gone raises PdkvError."""

    def __init__(self, remote, patience):
        self.remote = remote
        self._patience = patience
        self._pipe = threading.Lock()
        self.freeze = remote.freeze
        self.thaw = remote.thaw
        self.kill = remote.kill

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *args, **kwargs):
        if not self._pipe.acquire(timeout=self._patience):
            raise pdkv.PdkvError("an earlier call has not returned")
        try:
            return getattr(self.remote, method)(*args, **kwargs)
        finally:
            self._pipe.release()


# By role: the agent of an engine with one device, that of each of several, and the one over those.
_AGENTS = {
    "prompt": (pdkv.PromptAgent, pdkv.PromptRank, pdkv.PromptAgent.for_ranks),
    "decode": (pdkv.DecodeAgent, pdkv.DecodeAgent, pdkv.TicketHolder.for_ranks),
    "both": (pdkv.Agent, pdkv.Agent, pdkv.Agent.for_ranks),
}


class Engine:
    """`front` answers at `address`. With one device, it is the only one of the `ranks`."""

    def __init__(self, keep, role, address, patience, *, ranks=1, shape=None, **settings):
        def start(*args, **more):
            return Member(keep(Remote(Process, *args, **settings, **more)), patience)

        self.address = address
        alone, rank, over = _AGENTS[role]
        if ranks == 1:
            self.front = start(alone, shape or {}, listen=address)
            self.ranks = [self.front]
        else:
            self.ranks = [start(rank, shard(number, ranks)) for number in range(ranks)]
            addresses = [each.remote.address for each in self.ranks]
            self.front = start(partial(over, addresses), listen=address)

    def wait_until_started(self):
        assert self.front.remote.address == self.address

    def kill(self):
        for process in (self.front, *self.ranks):
            process.kill()

    def decode(self, ticket, **terms):
        """As the connectors do: check a ticket on arrival, and pull on every rank."""
        if isinstance(ticket, pdkv.OfferName) or self.front.check(ticket):
            request = uuid.uuid4().hex
            for rank in self.ranks:
                rank.load(ticket, request_id=request, **terms)
