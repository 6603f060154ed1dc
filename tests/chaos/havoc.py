"""The faults. They come one at a time, so that each can be measured, except in a storm."""

import asyncio
import math
import time
from typing import NamedTuple

from tests.chaos.fleet import LEASE, PATIENCE

_ROLES = "prompt", "rank", "desk", "decode"
KINDS = [f"{verb} {role}" for verb in ("kill", "freeze") for role in _ROLES]
KINDS += ["partition prompt", "partition decode", "storm"]


class Episode(NamedTuple):
    kind: str
    victim: object  # an engine; None for a calm or a storm
    start: float
    end: float


class Havoc:
    def __init__(self, fleet, dice, kinds):
        self._fleet, self._dice = fleet, dice
        possible = [k for k in KINDS if fleet.network.can_partition or "partition" not in k]
        self._single = [kind for kind in possible if kind != "storm"]
        self._kinds = possible if kinds is None else kinds

    async def wreak(self, until):
        """Go through the kinds in random order: once at least, and on until `until()`."""
        rounds = 0
        while not (rounds and until()):
            for kind in self._dice.sample(self._kinds, len(self._kinds)):
                if rounds and until():
                    break
                await self._episode(kind)
                await asyncio.sleep(0.5)
                await self._calm()
            if not self._kinds:
                await self._calm()
            rounds += 1

    async def _calm(self):
        start = time.monotonic()
        await asyncio.sleep(0.5)
        self._fleet.record.episodes.append(Episode("calm", None, start, time.monotonic()))

    async def _episode(self, kind):
        start, victim = time.monotonic(), None
        if kind == "storm":
            kinds = self._dice.sample(self._single, 4)
            blows = {member.engine: (k, member) for k in kinds for member in [self._choose(k)]}
            await asyncio.gather(*(self._strike(*blow) for blow in blows.values()))
        else:
            member = self._choose(kind)
            victim = member.engine
            await self._strike(kind, member)
        self._fleet.record.episodes.append(Episode(kind, victim, start, time.monotonic()))

    def _choose(self, kind):
        verb, role = kind.split()
        spared = self._fleet.survivors if verb == "kill" else []
        roles = ("prompt", "desk") if kind == "partition prompt" else (role,)
        return self._dice.choice(
            [each for each in self._fleet.members if each.role in roles and each not in spared]
        )

    async def _strike(self, kind, member):
        engine, network = member.engine, self._fleet.network
        # Some outlast a call, a lease, a pull or the heartbeats, and some none of them.
        seconds = self._dice.uniform(0.05, 2 * LEASE)
        self._fleet.record.note(f"{kind}: {member.name}")
        if kind.startswith("kill"):
            member.kill()
            if member is engine.head:
                engine.look_for_leaks(older_than=PATIENCE / 2)
                engine.forget_offers()
            await asyncio.sleep(seconds / 2)
            await member.start()
        elif kind.startswith("freeze"):
            member.stopped.append(span := [time.monotonic(), math.inf])
            member.child.freeze()
            await asyncio.sleep(seconds)
            member.child.thaw()
            span[1] = time.monotonic()
        else:
            network.cut(engine.number)
            await asyncio.sleep(seconds)
            network.heal(engine.number)
