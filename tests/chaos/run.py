"""One run: a warm-up, a census, the faults, a second census, and a third after unlinking."""

import asyncio
import contextlib
import random
import time
from dataclasses import dataclass

from tests.chaos.fleet import LONGEST_FAULT, PATIENCE, Fleet, GoneError
from tests.chaos.havoc import Havoc
from tests.chaos.network import Loopback, Namespaces
from tests.chaos.record import GROWTH_ALLOWED, Record
from tests.chaos.traffic import Traffic


@dataclass(frozen=True)
class Options:
    pulls: int = 100_000
    network: str = "namespaces"
    backend: str = "default"
    faults: list[str] | None = None
    seed: int = 0
    call_timeout: float = 0.5
    slack: float = 0.0
    patience: float = PATIENCE
    plant: bool = False
    log: str = "CRITICAL"


def run(options, tell=print):
    """`tell` is given a line whenever something happens."""
    lateness = options.call_timeout + options.slack
    if options.backend == "hixl":
        # A pull whose read has failed keeps its blocks until its peer can be unlinked. After a
        # partition, TCP may wait as long again before it retries.
        lateness += 2 * LONGEST_FAULT
    record = Record(lateness, tell)
    network = Loopback() if options.network == "loopback" else Namespaces()
    with contextlib.closing(network):
        asyncio.run(_run(Fleet(network, record, options), options))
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
        await asyncio.gather(
            *(_see_pair_load(traffic, fleet, prompt, decode) for prompt, decode in fleet.pairs)
        )
        _judge(fleet, before, await _settle(fleet, options.patience, before))
        await _see_links_go(fleet, options.patience)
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
    while True:
        for decode in fleet.decodes:
            await fleet.change_links(decode, "link", fleet.prompts)
        census = await _census(fleet)
        busy = any(each["held"] for each in census.values())
        unsettled = busy or _stale_links(fleet, census) or list(_growth(fleet, before, census))
        if time.monotonic() > deadline or not (unsettled or any(p.offered for p in fleet.prompts)):
            return census
        await asyncio.sleep(0.25)


async def _census(fleet):
    return {member: await member.ask("census") for member in fleet.members}


def _linked_clusters(fleet, census):
    """The peer of each record in one process's library, among those that pdkv can remove."""
    return [peer for peer, inbound in census["records"] if not (inbound and fleet.one_way)]


def _stale_links(fleet, censuses):
    """Describes each record in a library that is a duplicate, or lacks its other half."""
    by_cluster = {census["cluster"]: member for member, census in censuses.items()}
    stale = []
    for member, census in censuses.items():
        peers = _linked_clusters(fleet, census)
        for peer in set(peers):
            other = by_cluster.get(peer)
            if other is None:
                stale.append(f"{member.name} has a link to a process that is gone")
            elif peers.count(peer) > 1:
                stale.append(f"{member.name} has {peers.count(peer)} links to {other.name}")
            elif census["cluster"] not in [back for back, _ in censuses[other]["records"]]:
                stale.append(f"{member.name} has a link to {other.name}, which has no half of it")
    return stale


async def _see_links_go(fleet, seconds):
    """Every engine unlinks from every other. Then neither pdkv nor the library may have a link."""
    fleet.record.note("unlinking")
    await asyncio.gather(
        *(fleet.change_links(decode, "unlink", fleet.prompts) for decode in fleet.decodes)
    )
    deadline = time.monotonic() + seconds
    while True:
        left = []
        for member, census in (await _census(fleet)).items():
            counted = census["stats"].get("links", 0)
            records = len(_linked_clusters(fleet, census))
            if counted or records:
                left.append(f"{member.name} still counts {counted}, and its library has {records}")
        if not left or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.25)
    for text in left:
        fleet.record.violation("leaked link", text)


def _growth(fleet, before, after):
    for member in fleet.survivors if before else []:
        for name, allowed in GROWTH_ALLOWED.items():
            if after[member][name] > before[member][name] + allowed:
                yield name, f"{member.name}: {before[member][name]:,} -> {after[member][name]:,}"


def _judge(fleet, before, after):
    record = fleet.record
    for prompt in fleet.prompts:
        prompt.look_for_leaks(older_than=0)
    for stale in _stale_links(fleet, after):
        record.violation("leaked link", stale)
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
