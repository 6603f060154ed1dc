"""A decode device that pulls real bytes over one of the simulator's transports."""

import os
import time

import pdkv
from workers.sides import ENGINES, Prompt, Side


def shape_of(workload):
    return {
        "layers": workload.layers,
        "num_blocks": workload.pool_blocks,
        "block_size": workload.block_size,
        "kv_heads": workload.kv_heads,
        "head_dim": workload.head_dims,
    }


def start_pair(stack, build, workload, transport):
    """A prompt process with its cache filled, and a decode process."""
    shape = shape_of(workload)
    prompt = build.start(stack, Prompt, shape, transport != "shm")
    decode = build.start(stack, Decode, shape, transport)
    prompt.fill()
    return prompt, decode


def _python(turns):
    started, total = time.perf_counter(), 0
    for number in range(turns):
        total += number & 7
    return time.perf_counter() - started


class Decode(Side):
    """A job is a ticket, its blocks and their destination. Each method checks its last job."""

    def __init__(self, shape, transport, **settings):
        super().__init__(shape, private=transport != "shm")
        os.environ |= {"PDKV_SIM_TRANSPORT": transport, "PDKV_SIM_PROFILE": ""}
        for rows in self.words():
            rows[:] = 0  # so that no pull pays for page faults
        self.open(pdkv.DecodeAgent(self.cache, **settings))

    def stats(self):
        return self.agent.stats()

    def _start(self, jobs):
        return [self.agent.pull(ticket, into=dst) for ticket, _, dst in jobs]

    def _finish(self, pulls):
        for pull in pulls:
            pull.result().raise_for_status()

    def in_batches(self, jobs, size):
        """The seconds of each batch, whose pulls start at once."""
        times = []
        for first in range(0, len(jobs), size):
            started = time.perf_counter()
            self._finish(self._start(jobs[first : first + size]))
            times.append(time.perf_counter() - started)
        self.check(*jobs[-1][1:])
        return times

    def stepping(self, jobs, size):
        """An engine's steps, of which every other one starts `size` pulls.

        Gives the seconds of (a step, its Python) without pulls, and with them.
        """
        python, device = ENGINES["stepping"]
        turns = round(100_000 * python / min(_python(100_000) for _ in range(3)))

        def step(batch):
            started = time.perf_counter()
            pulls = self._start(batch)
            _python(turns)
            computed = time.perf_counter()
            time.sleep(device)
            ended = time.perf_counter()
            self._finish(pulls)
            return ended - started, computed - started

        steps = [(step([]), step(jobs[at : at + size])) for at in range(0, len(jobs), size)]
        self.check(*jobs[-1][1:])
        return steps


def offer(prompt, walk, count):
    """The next `count` jobs. `walk` gives pairs of source and destination blocks."""
    pairs = [next(walk) for _ in range(count)]
    tickets = prompt.offer([src for src, _ in pairs])
    return [(ticket, *pair) for ticket, pair in zip(tickets, pairs, strict=True)]
