"""A decode device that pulls over a modelled link."""

import queue
import time
import uuid
from typing import NamedTuple

import numpy as np

import pdkv
from workers.link import SCALE, STAGING_BYTES, ModelledLink
from workers.sides import Side


class Outcome(NamedTuple):
    """A pull of an open loop. Its times count from the loop's start."""

    blocks: int
    started: float
    ended: float
    status: str


class Decode(Side):
    def __init__(self, shape, profile, slowdown=1, **settings):
        super().__init__(shape)
        self._link = ModelledLink(profile, slowdown)
        settings |= {"backend": self._link.backend, "staging_bytes": STAGING_BYTES}
        self.open(pdkv.DecodeAgent(self.cache, **settings))

    def together(self, tickets, targets, pause=0):
        """Start them at once. Gives the start, the last one's end and the link's calls."""
        time.sleep(pause)
        ends = queue.SimpleQueue()
        self._link.calls.clear()
        started = time.perf_counter()
        pulls = [
            self.agent.pull(ticket, into=into, timeout=60)
            for ticket, into in zip(tickets, targets, strict=True)
        ]
        for pull in pulls:
            pull.add_done_callback(lambda _: ends.put(time.perf_counter()))
        for pull in pulls:
            pull.result().raise_for_status()
        ended, calls = max(ends.get() for _ in pulls), sorted(self._link.calls)
        wanted = sum(map(len, targets)) * self.cache.block_bytes * SCALE
        if sum(call.nbytes for call in calls) < wanted:
            raise RuntimeError("the modelled link was charged for fewer bytes than were pulled")
        return started, ended, calls

    def follow(self, ticket, into):
        """Start the pull of an offer that grows."""
        self._link.calls.clear()
        self._running, self._ended = self.agent.pull(ticket, into=into), queue.SimpleQueue()
        self._running.add_done_callback(lambda _: self._ended.put(time.perf_counter()))

    def followed(self):
        """Its end, and the link's calls."""
        self._running.result().raise_for_status()
        return self._ended.get(), sorted(self._link.calls)

    def open_loop(self, arrivals, timeout):
        """Start each (second, shared ticket, blocks) on time, however many are still running.

        Gives the outcomes, and whether a breaker was ever seen open.
        """
        free = np.random.default_rng(0).permutation(self.cache.num_blocks).tolist()
        ended, outcomes, opened = queue.SimpleQueue(), [], False
        zero = time.perf_counter()

        def start(ticket, into):
            started = time.perf_counter() - zero
            pull = self.agent.pull(ticket, into=into, request_id=uuid.uuid4().hex, timeout=timeout)
            pull.add_done_callback(
                lambda _: ended.put((into, started, time.perf_counter() - zero, pull))
            )

        def collect():
            nonlocal opened
            into, *times, pull = ended.get()
            free.extend(into)
            result = pull.result()
            outcomes.append(Outcome(len(into), *times, result.status.name))
            opened = opened or (not result.ok and self.agent.stats()["open_breakers"] > 0)

        for second, ticket, blocks in arrivals:
            time.sleep(max(zero + second - time.perf_counter(), 0))
            while not ended.empty():
                collect()
            if len(free) < blocks:
                raise RuntimeError("the pulls in flight have filled the decode cache")
            start(ticket, free[-blocks:])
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
