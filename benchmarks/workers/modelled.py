"""Engines with scaled caches, of which the decode side pulls over a modelled link."""

import math
import queue
import random
import threading
import time
from typing import NamedTuple

import pdkv
from pdkv.tools.rig.engine import Engine
from workers.link import ModelledLink
from workers.scaled import SCALE, STAGING_BYTES

NO_BLOCKS = "NO_BLOCKS"  # in place of a status, for a request that found the decode cache full
_SHUFFLED_BLOCKS = 2048


class Outcome(NamedTuple):
    """How one pull of `Decode.open_loop` went. Its times count from the start of the loop."""

    blocks: int
    due: float
    started: float
    ended: float
    status: str


def _free_blocks(count):
    """Scattered ids, to be used as a stack.

    Each stretch is shuffled by itself, so that a short backlog stays in a small part of a large
    cache. Otherwise this CPU would miss its TLB on every block, which a device does not.
    """
    dice = random.Random(0)
    free = []
    for first in range(0, count, _SHUFFLED_BLOCKS):
        stretch = range(first, min(first + _SHUFFLED_BLOCKS, count))
        free += dice.sample(stretch, len(stretch))
    return free


def start_rank(shape):
    return Engine(shape.allocate(), pdkv.PromptRank, staging_bytes=STAGING_BYTES)


def start_desk(ranks, **settings):
    engine = Engine(None)
    engine.start_desk(ranks, **settings)
    return engine


class Prompt(Engine):
    """A prompt engine of one device, which can also offer a prompt while it "computes" it."""

    def __init__(self, shape, **settings):
        super().__init__(
            shape.allocate(), pdkv.PromptAgent, staging_bytes=STAGING_BYTES, **settings
        )

    def offer_unwritten(self, num_tokens):
        self._growing = self.new_request_id()
        return self.agent.offer(self._growing, [], num_tokens, written=0).to_dict()

    def prefill(self, blocks, num_tokens, chunk, seconds):
        """Extend the unwritten offer by `chunk` tokens every `seconds`.

        Returns the time at which the last chunk was written.
        """
        for written in [*range(chunk, num_tokens, chunk), num_tokens]:
            time.sleep(seconds)
            ended = time.perf_counter()
            so_far = blocks[: math.ceil(written / self.kv.cache.block_size)]
            self.agent.extend(self._growing, so_far, written=written)
        return ended


class Decode(Engine):
    def __init__(self, shape, profile, **settings):
        super().__init__(shape.allocate())
        self.use_link(profile, **settings)

    def use_link(self, profile, **settings):
        """Start a new agent on a new link, of which it has yet to learn the costs."""
        self._link = ModelledLink(profile)
        self.restart(
            pdkv.DecodeAgent, backend=self._link.backend, staging_bytes=STAGING_BYTES, **settings
        )

    def pull_and_check(self, address, ticket, src, dst):
        """A pull whose bytes all move, and are checked."""
        self.link([address])  # first, so that pdkv's probes time the model and not real copies
        self._link.moves_bytes = True
        self.together([ticket], [dst])
        self._link.moves_bytes = False
        self.kv.check(src, dst)

    def together(self, tickets, targets, pause=0):
        """Wait for `pause`, and then start the pulls at once.

        Returns the time of the start, the time of the last pull's end, and the link's calls.
        """
        time.sleep(pause)
        ends = queue.SimpleQueue()
        self._link.take_calls()
        started = time.perf_counter()
        pulls = [
            self.agent.pull(ticket, into=into, timeout=60)
            for ticket, into in zip(tickets, targets, strict=True)
        ]
        for pull in pulls:
            pull.add_done_callback(lambda _: ends.put(time.perf_counter()))
        for pull in pulls:
            pull.result().raise_for_status()
        ended = max(ends.get() for _ in pulls)
        calls = self._link.take_calls()
        wanted = sum(map(len, targets)) * self.kv.cache.block_bytes * SCALE
        if sum(call.nbytes for call in calls) < wanted:
            raise RuntimeError("the modelled link was charged for fewer bytes than were pulled")
        return started, ended, calls

    def follow(self, ticket, into):
        """Start the pull of an offer that grows."""
        self._link.take_calls()
        self._ended = queue.SimpleQueue()
        self._running = self.agent.pull(ticket, into=into)
        self._running.add_done_callback(lambda _: self._ended.put(time.perf_counter()))

    def followed(self):
        """Wait for the pull that `follow` started. Returns its end time and the link's calls."""
        self._running.result().raise_for_status()
        return self._ended.get(), self._link.take_calls()

    def open_loop(self, arrivals, timeout, stalls=()):
        """Start each (second, ticket, blocks) on time, however many are still running.

        `stalls` are the (second, length) of the link's stalls. Returns the outcomes, and whether a
        breaker was ever seen open.
        """
        free = _free_blocks(self.kv.cache.num_blocks)
        names = [self.new_request_id() for _ in arrivals]
        ended = queue.SimpleQueue()
        outcomes = []
        opened = False
        zero = time.perf_counter()

        def start(due, ticket, name, into):
            started = time.perf_counter() - zero
            pull = self.agent.pull(ticket, into=into, request_id=name, timeout=timeout)
            pull.add_done_callback(
                lambda _: ended.put((pull, into, due, started, time.perf_counter() - zero))
            )

        def collect():
            nonlocal opened
            pull, into, due, started, finished = ended.get()
            free.extend(into)
            result = pull.result()
            outcomes.append(Outcome(len(into), due, started, finished, result.status.name))
            if not opened and not result.ok:
                opened = self.stats()["open_breakers"] > 0

        for second, length in stalls:
            threading.Timer(second, self._link.stall, [length]).start()
        for (due, ticket, blocks), name in zip(arrivals, names, strict=True):
            # Even a sleep of no length gives up the GIL, which would spread a burst out.
            wait = zero + due - time.perf_counter()
            if wait > 0:
                time.sleep(wait)
            while not ended.empty():
                collect()
            if len(free) < blocks:
                now = time.perf_counter() - zero
                outcomes.append(Outcome(blocks, due, now, now, NO_BLOCKS))
                continue
            start(due, ticket, name, free[-blocks:])
            del free[-blocks:]
        while len(outcomes) < len(arrivals):
            collect()
        return outcomes, opened

    def one_block(self, ticket, timeout):
        """Pull one block. Returns the seconds, the number of retries and the status."""
        started = time.perf_counter()
        pull = self.agent.pull(ticket, into=[0], request_id=self.new_request_id(), timeout=timeout)
        result = pull.result()
        return time.perf_counter() - started, len(result.attempts), result.status.name

    def begin(self, ticket, blocks, request_id):
        """Start a pull and leave it running."""
        into = list(range(0, 2 * blocks, 2))
        self._running = self.agent.pull(ticket, into=into, request_id=request_id, timeout=600)

    def is_running(self):
        return not self._running.done()
