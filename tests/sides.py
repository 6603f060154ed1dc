"""Agents over the rig's patterned caches, which check the promise as a test goes along.

Each class is a real agent with a few methods added, so that a test calls the public API itself.
The rig's `Engine` wraps an agent instead, for tools that drive it in batches from another process.

Unless a test says otherwise, a request has 30 tokens in 8 scattered blocks and moves in 4 waves.
"""

import contextlib
from collections import Counter

import pdkv
from pdkv.sim import Fault, inject, instances
from tests.engines import UNTOUCHED, assert_sound, holds, make_cache, patterned, prefill

BLOCKS = [7, 3, 9, 12, 1, 20, 5, 16]
INTO = [2, 11, 4, 30, 8, 0, 17, 6]
ELSEWHERE = list(range(21, 29))  # clear of both
TOKENS = 30
WAVE = 8  # tokens
PATIENCE = 30  # seconds, for what should take none

# The `backend_options` that choose each of the library's backends.
BACKENDS = {
    "default": {},
    "hixl": {"transfer_backend": "hixl"},
    "hixl_cs": {"transfer_backend": "hixl", "local_comm_res": {"version": "1.3"}},
}


class OnDevice:
    """Mixed into an agent of one device, this gives it a patterned cache."""

    def __init__(self, shape=None, *, cache=None, **settings):
        self.cache = cache or make_cache(**shape or {})
        super().__init__(self.cache, **settings)
        self.cluster = instances()[-1].cluster_id

    def prefill(self, request, blocks, num_tokens):
        prefill(self.cache, request, blocks, num_tokens)

    def library(self):
        """What the simulator knows of this device."""
        return next(each for each in instances() if each.cluster_id == self.cluster)

    def linked_clusters(self):
        return {link.peer for link in self.library().links}


class _Offers:
    """Leaving its `with` block checks that every offer came back exactly once."""

    def __enter__(self):
        self._open = Counter()
        self._shared = set()
        return self

    def put(self, request="req", blocks=BLOCKS, num_tokens=TOKENS, **terms):
        for device in self.devices:
            device.prefill(request, blocks, num_tokens)
        return self.offer(request, blocks, num_tokens, **terms)

    def offer(self, request, blocks, num_tokens, **terms):
        ticket = super().offer(request, blocks, num_tokens, **terms)
        if ticket not in self._shared:
            self._open[request, tuple(map(int, blocks))] += 1
        if ticket.shared:
            self._shared.add(ticket)
        return ticket

    def extend(self, request, blocks, **terms):
        before = next((key for key in +self._open if key[0] == request), None)
        if extended := super().extend(request, blocks, **terms):
            self._open.subtract([before])
            self._open[request, tuple(blocks)] += 1
        return extended

    def released(self, timeout=0):
        ended = super().released(timeout)
        self._open.subtract((each.request_id, tuple(each.blocks)) for each in ended)
        return ended

    def ends(self, count=1):
        """Wait for so many offers to end, and give the reason for each request."""
        ended = []
        while len(ended) < count:
            more = self.released(PATIENCE)
            assert more, f"only {len(ended)} of {count} offers were released"
            ended += more
        return {each.request_id: each.reason for each in ended}

    def __exit__(self, *_):
        self.close()
        self.released()
        assert not any(self._open.values()), f"offers less releases: {self._open}"


class Prompt(_Offers, OnDevice, pdkv.PromptAgent):
    @property
    def devices(self):
        return [self]


class RankSide(OnDevice, pdkv.PromptRank):
    pass


class Desk(_Offers, pdkv.PromptAgent):
    @classmethod
    def over(cls, ranks, **settings):
        desk = cls.for_ranks([rank.address for rank in ranks], **settings)
        desk.devices = list(ranks)
        return desk


class Decode(OnDevice, pdkv.DecodeAgent):
    def __init__(self, shape=None, *, policy=None, read_cost=0, **settings):
        self._stall = contextlib.ExitStack()
        policy = {"wave_blocks": 2} | (policy or {})
        super().__init__(shape, policy=policy, read_cost=read_cost, **settings)

    def wipe(self, blocks=slice(None)):
        patterned(self.cache).wipe(UNTOUCHED, blocks)

    def sound(self, pull, request="req", into=INTO, skip_tokens=0):
        """The result of the only pull since the last wipe, checked byte by byte."""
        result = pull.result()
        assert_sound(self.cache, request, into, result, skip_tokens)
        return result

    def load(self, ticket, request="req", into=INTO, **terms):
        self.wipe()
        pull = self.pull(ticket, into=into, **terms)
        return self.sound(pull, request, into, terms.get("skip_tokens", 0))

    def load_beside(self, ticket, request="req", **terms):
        """Load while another pull is using INTO, and leave no trace."""
        result = self.pull(ticket, into=ELSEWHERE, **terms).result()
        assert holds(self.cache, request, ELSEWHERE, range(result.loaded_tokens))
        self.wipe(ELSEWHERE)
        return result

    def stall(self, ticket, status=None, *, reused=False, **terms):
        """Start `self.stalled`, and return when its third wave has paused halfway.

        By then the first wave counts, and the second may.
        """
        self.wipe()
        pause = {"skip": 2, "times": 1, "landed": 0.5, "pause": True, "reused": reused}
        faults = self._stall.enter_context(
            inject(Fault("pull", status, local=self.cluster, **pause))
        )
        self.stalled = self.pull(ticket, into=INTO, **terms)
        faults.wait_paused(PATIENCE)

    def has_stopped_a_pull(self):
        """Whether a pull has been told to stop, and has yet to end."""
        transfers = self._puller.transfers.values()
        return self._loop.ask(lambda: any(each._stopped.done for each in transfers))

    def go_on(self):
        self._stall.close()

    def resume(self, request="req"):
        self.go_on()
        return self.sound(self.stalled, request)

    def __exit__(self, *_):
        self._stall.close()
        self.close()


def shard(rank, world_size, kv_heads=2, **shape):
    """The shape of one tensor-parallel rank of a model with `kv_heads`."""
    held = max(1, kv_heads // world_size)
    first = rank * kv_heads // world_size
    place = pdkv.Shard(rank=rank, world_size=world_size, heads=range(first, first + held))
    return {"kv_heads": held, "shard": place} | shape


def decisions(result):
    return [(attempt.status, attempt.action) for attempt in result.attempts]


def health(agent):
    """The reason why the agent is not ready, or an empty string."""
    try:
        agent.check_health()
    except pdkv.AgentUnhealthyError as error:
        return error.reason
    return ""
