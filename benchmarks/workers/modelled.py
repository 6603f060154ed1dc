"""A decode device that pulls over a modelled link."""

import queue
import random
import threading
import time
import uuid
from typing import NamedTuple

import pdkv
from workers.link import ModelledLink
from workers.scaled import SCALE, STAGING_BYTES
from workers.sides import Side

NO_BLOCKS = "NO_BLOCKS"  # in place of a status, for a request that found the decode cache full
_SHUFFLED_BLOCKS = 2048


class Outcome(NamedTuple):
    """A pull of an open loop. Its times count from the loop's start."""

    blocks: int
    due: float
    started: float
    ended: float
    status: str


def _free_blocks(count):
    """Scattered ids, to be used as a stack.

    Each stretch is shuffled by itself, so that a short backlog stays in a small part of a large
    cache. Otherwise this CPU would miss its TLB on every page, which a device's large pages do not.
    """
    dice, free = random.Random(0), []
    for first in range(0, count, _SHUFFLED_BLOCKS):
        stretch = range(first, min(first + _SHUFFLED_BLOCKS, count))
        free += dice.sample(stretch, len(stretch))
    return free


class Decode(Side):
    def __init__(self, shape, profile, **settings):
        super().__init__(shape)
        self._connect(profile, settings)

    def _connect(self, profile, settings):
        self._link = ModelledLink(profile)
        backend = self._link.backend
        self.open(
            pdkv.DecodeAgent(self.cache, backend=backend, staging_bytes=STAGING_BYTES, **settings)
        )

    def restart(self, profile, **settings):
        """A new agent, which knows nothing of its link, on the same cache."""
        self.close()
        self._connect(profile, settings)

    def waves(self):
        """How many have gone each way."""
        return self.agent.stats()["waves"]

    def pull_and_check(self, address, ticket, src, dst):
        """The one pull whose bytes move. It links first, so that pdkv probes the model alone."""
        self.link(address)
        self._link.moves_bytes = True
        self.together([ticket], [dst])
        self._link.moves_bytes = False
        self.check(src, dst)

    def together(self, tickets, targets, pause=0):
        """Start them at once. Gives the start, the last one's end and the link's calls."""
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
        ended, calls = max(ends.get() for _ in pulls), self._link.take_calls()
        wanted = sum(map(len, targets)) * self.cache.block_bytes * SCALE
        if sum(call.nbytes for call in calls) < wanted:
            raise RuntimeError("the modelled link was charged for fewer bytes than were pulled")
        return started, ended, calls

    def follow(self, ticket, into):
        """Start the pull of an offer that grows."""
        self._link.take_calls()
        self._running, self._ended = self.agent.pull(ticket, into=into), queue.SimpleQueue()
        self._running.add_done_callback(lambda _: self._ended.put(time.perf_counter()))

    def followed(self):
        """Its end, and the link's calls."""
        self._running.result().raise_for_status()
        return self._ended.get(), self._link.take_calls()

    def open_loop(self, arrivals, timeout, stalls=()):
        """Start each (second, ticket, blocks) on time, however many are still running.

        `stalls` are the (second, length) of the link's stalls. Gives the outcomes, and whether a
        breaker was ever seen open.
        """
        free = _free_blocks(self.cache.num_blocks)
        names = [uuid.uuid4().hex for _ in arrivals]
        ended, outcomes, opened = queue.SimpleQueue(), [], False
        zero = time.perf_counter()

        def start(due, ticket, name, into):
            started = time.perf_counter() - zero
            pull = self.agent.pull(ticket, into=into, request_id=name, timeout=timeout)
            pull.add_done_callback(
                lambda _: ended.put((pull, into, due, started, time.perf_counter() - zero))
            )

        def collect():
            nonlocal opened
            pull, into, *times = ended.get()
            free.extend(into)
            result = pull.result()
            outcomes.append(Outcome(len(into), *times, result.status.name))
            opened = opened or (not result.ok and self.agent.stats()["open_breakers"] > 0)

        for second, length in stalls:
            threading.Timer(second, self._link.stall, [length]).start()
        for (due, ticket, blocks), name in zip(arrivals, names, strict=True):
            # Even a sleep of no length gives up the GIL, which would spread a burst out.
            if (wait := zero + due - time.perf_counter()) > 0:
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
        """The seconds, the retries and the status of a pull."""
        started = time.perf_counter()
        pull = self.agent.pull(ticket, into=[0], request_id=uuid.uuid4().hex, timeout=timeout)
        result = pull.result()
        return time.perf_counter() - started, len(result.attempts), result.status.name

    def link(self, address):
        self.agent.link([address])

    def begin(self, ticket, blocks, request_id):
        """Start a pull and leave it running."""
        into = list(range(0, 2 * blocks, 2))
        self._running = self.agent.pull(ticket, into=into, request_id=request_id, timeout=600)

    def is_running(self):
        return not self._running.done()
