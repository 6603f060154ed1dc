"""One run: a warm-up, a census, the faults, and a second census."""

import asyncio
import contextlib
import itertools
import random
import time
from dataclasses import dataclass

from tests.chaos.fleet import PATIENCE, Fleet, GoneError
from tests.chaos.havoc import Havoc
from tests.chaos.network import Loopback, Namespaces
from tests.chaos.record import GROWTH_ALLOWED, Record
from tests.chaos.traffic import Traffic


@dataclass(frozen=True)
class Options:
    pulls: int = 100_000
    network: str = "namespaces"
    faults: list[str] | None = None
    seed: int = 0
    call_timeout: float = 0.5
    slack: float = 0.0
    patience: float = PATIENCE
    plant: bool = False
    log: str = "CRITICAL"


def run(options, tell=print):
    """`tell` is given a line whenever something happens."""
    record = Record(options.call_timeout + options.slack, tell)
    with contextlib.closing(
        {"loopback": Loopback, "namespaces": Namespaces}[options.network]()
    ) as net:
        asyncio.run(_run(Fleet(net, record, options), options))
    return record


async def _run(fleet, options):
    record, dice = fleet.record, random.Random(options.seed)
    traffic = Traffic(fleet, random.Random(dice.random()))
    try:
        await asyncio.gather(*(engine.start() for engine in fleet.engines))
        record.note("warming up")
        traffic.start()
        while len(record.pulls) < options.pulls // 10 and not _crashed(fleet):
            await asyncio.sleep(0.1)
        await traffic.stop(PATIENCE)
        before = await _settle(fleet, options.patience, {})

        traffic.start()
        havoc = Havoc(fleet, dice, options.faults)
        await havoc.wreak(lambda: len(record.pulls) >= options.pulls or _crashed(fleet))
        await traffic.stop(PATIENCE)
        pairs = itertools.product(fleet.prompts, fleet.decodes)
        await asyncio.gather(*(_see_pair_load(traffic, fleet, *pair) for pair in pairs))
        _judge(fleet, before, await _settle(fleet, options.patience, before))
    except GoneError:
        record.violation("crash", "the run could not go on")
    finally:
        for member in fleet.members:
            member.kill()


def _crashed(fleet):
    return "crash" in fleet.record.violations


async def _see_pair_load(traffic, fleet, prompt, decode):
    deadline = time.monotonic() + 2 * PATIENCE  # a handshake that a partition caught may last 60 s
    while (failure := await traffic.try_once(prompt, decode)) and not _crashed(fleet):
        if time.monotonic() > deadline:
            fleet.record.violation("recovery", f"{decode.name} from {prompt.name}: {failure}")
            return
        await asyncio.sleep(0.2)


async def _settle(fleet, seconds, before):
    """A census of each process once all are linked and at rest, or else after `seconds`."""
    fleet.record.note("coming to rest")
    deadline = time.monotonic() + seconds
    addresses = [prompt.head.address for prompt in fleet.prompts]
    while True:
        for member in fleet.members:
            if member.role == "decode":
                await member.ask("link", addresses=addresses)
        census = {member: await member.ask("census") for member in fleet.members}
        busy = any(each["working"] or each["held"] for each in census.values())
        unsettled = busy or _stale_links(census) or list(_growth(fleet, before, census))
        if time.monotonic() > deadline or not (unsettled or any(p.offered for p in fleet.prompts)):
            return census
        await asyncio.sleep(0.25)


def _stale_links(census):
    def ends(*roles):
        return sum(
            each["stats"]["links"] for member, each in census.items() if member.role in roles
        )

    return ends("prompt", "rank") - ends("decode")


def _growth(fleet, before, after):
    for member in fleet.survivors if before else []:
        for name, allowed in GROWTH_ALLOWED.items():
            if after[member][name] > before[member][name] + allowed:
                yield name, f"{member.name}: {before[member][name]:,} -> {after[member][name]:,}"


def _judge(fleet, before, after):
    record = fleet.record
    for prompt in fleet.prompts:
        prompt.look_for_leaks(older_than=0)
    if stale := _stale_links(after):
        record.violation("leak", f"the prompt side has {stale} more links than the decode side")
    for member, census in after.items():
        if census["held"]:
            record.violation("leak", f"{member.name} still has {census['held']}")
        if census["stray_bytes"]:
            record.violation("wrong byte", f"{member.name}: a free block has been written")
    for check, text in _growth(fleet, before, after):
        record.violation(check, text)
    for member in fleet.survivors:
        record.footprints[member.name] = before[member], after[member]
        record.waves.update(after[member]["stats"]["waves"])
        record.lies += after[member]["stats"]["verify_mismatches"]
