"""The faults. They come one at a time, so that each can be measured, except in a storm."""

import asyncio
import math
import time
from typing import NamedTuple

from tests.chaos.fleet import LONGEST_FAULT

_ROLES = "prompt", "rank", "desk", "decode", "agent", "agent rank", "agent desk"
KINDS = [f"{verb} {role}" for verb in ("kill", "freeze") for role in _ROLES]
KINDS += ["partition prompt", "partition decode", "partition agent", "relink agent", "storm"]
_RELINKS = 10  # in one episode


class Episode(NamedTuple):
    kind: str
    victim: object  # an engine; None for a calm or a storm
    start: float
    end: float


class Havoc:
    def __init__(self, fleet, dice, kinds):
        self._fleet = fleet
        self._dice = dice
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
        """The process to strike. A partition or a relink strikes its whole engine."""
        verb, role = kind.split(maxsplit=1)
        if verb in ("partition", "relink"):
            members = [engine.head for engine in self._fleet.engines if engine.kind == role]
        else:
            members = [member for member in self._fleet.members if member.role == role]
        if verb == "kill":
            members = [member for member in members if member not in self._fleet.survivors]
        return self._dice.choice(members)

    async def _strike(self, kind, member):
        async with member.lock:
            if member.up:  # or it has crashed
                await self._hit(kind, member)

    async def _hit(self, kind, member):
        engine, network = member.engine, self._fleet.network
        # Some outlast a call, a lease, a pull or the heartbeats, and some none of them.
        seconds = self._dice.uniform(0.05, LONGEST_FAULT)
        self._fleet.record.note(f"{kind}: {member.name}")
        if kind.startswith("kill"):
            member.kill_and_forget()
            await asyncio.sleep(seconds / 2)
            await member.start()
        elif kind.startswith("freeze"):
            span = [time.monotonic(), math.inf]
            member.stopped.append(span)
            member.child.freeze()
            await asyncio.sleep(seconds)
            member.child.thaw()
            span[1] = time.monotonic()
        elif kind.startswith("relink"):
            await self._relink(engine)
        else:
            network.cut(engine.number)
            await asyncio.sleep(seconds)
            network.heal(engine.number)

    async def _relink(self, engine):
        """It and another agent unlink from each other at the same moment, and then link so."""
        fleet = self._fleet
        for _ in range(_RELINKS):
            other = self._dice.choice([each for each in fleet.agents if each is not engine])
            for command in ("unlink", "link"):
                await asyncio.gather(
                    fleet.change_links(engine, command, [other]),
                    fleet.change_links(other, command, [engine]),
                )
