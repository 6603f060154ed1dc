"""Engines that move real bytes over one of the simulator's transports."""

import os
import time
from typing import NamedTuple

import pdkv
from pdkv.tools.rig.engine import ACTIVITIES, Engine, next_jobs
from pdkv.tools.rig.workloads import Side, routes


def side_for(workload, transport):
    """Only shm needs a cache that the peer can map."""
    return Side(workload, shared=transport == "shm")


def start_prompt(side):
    kv = side.allocate()
    kv.fill()
    return Engine(kv, pdkv.PromptAgent)


class Engines:
    """A prompt process and a decode process, both of one build. They end with `stack`."""

    def __init__(self, stack, build, workload, transport):
        side = side_for(workload, transport)
        self._prompt = build.start(stack, start_prompt, side)
        self.decode = build.start(stack, Decode, side, transport)
        self._routes = routes(side, side)

    def jobs(self, count):
        return next_jobs(self._prompt.offer, self._routes, count)


class StepTime(NamedTuple):
    seconds: float
    python_seconds: float  # the part before it waits for the device


def _time_python(turns):
    started = time.perf_counter()
    total = 0
    for number in range(turns):
        total += number & 7
    return time.perf_counter() - started


class Decode(Engine):
    """Each method checks the bytes of its last job, outside the timing."""

    def __init__(self, side, transport, **settings):
        os.environ |= {"PDKV_SIM_TRANSPORT": transport, "PDKV_SIM_PROFILE": ""}
        kv = side.allocate()
        kv.wipe()  # so that no pull pays for page faults
        super().__init__(kv, pdkv.DecodeAgent, **settings)

    def in_batches(self, jobs, size):
        """Start `size` pulls at once, wait for them, and repeat. Returns each batch's seconds."""
        times = []
        for first in range(0, len(jobs), size):
            results, seconds = self.pull(jobs[first : first + size])
            for result in results:
                result.raise_for_status()
            times.append(seconds)
        self.kv.check(jobs[-1].src, jobs[-1].dst)
        return times

    def stepping(self, jobs, size):
        """Take an engine's steps on this thread. Every other step starts `size` pulls.

        Returns pairs of StepTimes: a step without pulls, and the next one with them.
        """
        python_seconds, device_seconds = ACTIVITIES["stepping"]
        turns = round(100_000 * python_seconds / min(_time_python(100_000) for _ in range(3)))

        def step(batch):
            started = time.perf_counter()
            pulls = self.start_pulls(batch)
            _time_python(turns)
            computed = time.perf_counter()
            time.sleep(device_seconds)
            ended = time.perf_counter()
            for pull in pulls:
                pull.result().raise_for_status()
            return StepTime(ended - started, computed - started)

        steps = [(step([]), step(jobs[at : at + size])) for at in range(0, len(jobs), size)]
        self.kv.check(jobs[-1].src, jobs[-1].dst)
        return steps
