"""Questions about the bare library that its source cannot answer, and only hardware can.

Most answers are only recorded. One is a fault only if pdkv relies on the opposite.
"""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from pdkv.cache.memory import ALIGNMENT
from pdkv.errors import PdkvError
from pdkv.settings.limits import CLUSTERS_PER_CALL
from pdkv.status import Status
from pdkv.tools.doctor.findings import Answer, Verdict
from pdkv.tools.doctor.library import InstanceProcess, expect, sides
from pdkv.tools.doctor.probe import BLOCK_BYTES, Probe
from pdkv.tools.doctor.subject import Subject

_SMALL = 8 << 20
_LARGE = 128 << 20  # the total that Huawei's published curves were measured with
_READ_SIZES = [BLOCK_BYTES << doubling for doubling in range(8)]
_REPEATS = 3
_LINKS = 5
LONGEST_LINK_SECONDS = 100
_WATCH_SECONDS = 0.5
_PAUSE_SECONDS = 0.1  # how long pdkv waits after an unlink, for reads to stop
_DOCUMENTED_ADDRESSES = 240


class _Pair:
    """A prompt side and a reader, each a Probe in a fresh process."""

    def __init__(
        self, prompt: InstanceProcess, decode: InstanceProcess, link_timeout: float
    ) -> None:
        self.prompt = prompt
        self.decode = decode
        self.peer = prompt.cluster
        self.address = prompt.free_address()
        self.link_timeout = link_timeout

    def start(self, nbytes: int, *, registered: bool = True, **terms: int) -> None:
        for side, port in ((self.prompt, self.address.port), (self.decode, None)):
            expect("init", side.begin(port, **terms))
            side.allocate(nbytes, filled=side is self.prompt)
            if registered:
                expect("registering", side.view(0, [0], nbytes // BLOCK_BYTES))

    def link(self, **terms: int) -> Status:
        return Status(self.decode.link((self.peer, self.address), **terms)[0])

    def then_pull(
        self, registering: Status, start: int, size: int, src: int = 0, model: int = 0
    ) -> Answer:
        """After a registration that gave `registering`, link and pull, and say how far that got.

        It pulls block `src` into the cache `model`, which should fill `size` bytes at `start`.
        """
        facts: dict[str, Any] = {}
        for step, attempt in (
            ("registering", lambda: registering),
            ("linking", self.link),
            ("pulling", lambda: self.decode.fetch(self.peer, [src], [src], model)),
        ):
            status = attempt()
            facts[step] = status.name
            if status is not Status.SUCCESS:
                return Answer("note", f"{step} gives {status}", facts)
        wrong = facts["wrong_bytes"] = self.decode.wrong_bytes(start, size)
        if wrong:
            return Answer("warn", f"a pull succeeds, with {wrong:,} wrong bytes", facts)
        return Answer("note", "it registers, links and pulls the right bytes", facts)


def ask(question: Callable[[_Pair], Answer], subject: Subject) -> Answer:
    with sides(subject, Probe) as (prompt, decode):
        return question(_Pair(prompt, decode, subject.link_timeout))


def time_to_link(pair: _Pair) -> Answer:
    """A process's first link may take much longer than its later ones."""
    pair.start(_SMALL)
    steps: dict[str, Callable[[], Status]] = {
        "link": lambda: pair.link(wait_ms=1000 * LONGEST_LINK_SECONDS),
        "first_pull": lambda: pair.decode.fetch(pair.peer, [0], [0]),
        "unlink": lambda: pair.decode.unlink(pair.peer),
    }
    facts: dict[str, Any] = {f"{name}_seconds": [] for name in steps}
    for _ in range(_LINKS):
        for name, step in steps.items():
            started = time.perf_counter()
            expect(f"the {name.replace('_', ' ')}", step())
            facts[f"{name}_seconds"].append(time.perf_counter() - started)
    links = facts["link_seconds"]
    first, *later = links
    allowed = facts["link_timeout"] = pair.link_timeout
    found = f"{first * 1000:,.0f} ms at first, then {statistics.median(later) * 1000:,.0f} ms"
    verdict, remedy = judge_link_time(max(links), allowed)
    if remedy:
        facts["advised_link_timeout"] = _advised_link_timeout(max(links))
    return Answer(verdict, found + remedy, facts)


def judge_link_time(seconds: float, allowed: float) -> tuple[Verdict, str]:
    """The verdict on a link that took so long, and any remedy, as the end of a sentence."""
    if seconds <= allowed / 2:
        return "ok", ""
    remedy = f"; raise link_timeout from {allowed:g} s to {_advised_link_timeout(seconds)} s"
    return "FAIL" if seconds > allowed else "warn", remedy


def _advised_link_timeout(seconds: float) -> int:
    return math.ceil(3 * seconds)


def bandwidth(pair: _Pair) -> Answer:
    """The bare library's speed for each size of read: the best of a few, checked byte by byte."""
    pair.start(_LARGE)
    started = time.perf_counter()
    expect("linking", pair.link())
    link_seconds = time.perf_counter() - started
    rates = {}
    for size in _READ_SIZES:
        pair.decode.wipe()
        tries = [pair.decode.fetch_all(pair.peer, size) for _ in range(_REPEATS)]
        for status, _ in tries:
            expect(f"a pull in reads of {size} bytes", status)
        if wrong := pair.decode.wrong_bytes():
            raise PdkvError(f"reads of {size} bytes left {wrong:,} wrong bytes")
        rates[size] = round(_LARGE / min(seconds for _, seconds in tries) / 1e9, 3)
    curve = ", ".join(f"{size >> 10}K {rate:.1f}" for size, rate in rates.items())
    facts = {"total_bytes": _LARGE, "gb_s_by_read_bytes": rates, "link_seconds": link_seconds}
    return Answer("ok", f"GB/s by size of read: {curve}", facts)


def writes_after_a_timeout(pair: _Pair) -> Answer:
    """pdkv hands back a timed-out wave's blocks once its link is down, so nothing may land then."""
    pair.start(_LARGE, wait_ms=1)
    decode = pair.decode
    facts: dict[str, Any] = {}
    for moment in ("after_teardown", "before_teardown"):
        expect("linking", pair.link())
        pulls = (decode.fetch_all(pair.peer, size)[0] for size in reversed(_READ_SIZES))
        if Status.TIMEOUT not in pulls:
            return Answer("warn", "unanswered: no pull timed out, even in 1 ms", facts)
        if moment == "after_teardown":
            expect("a forced unlink", decode.unlink(pair.peer))
            time.sleep(_PAUSE_SECONDS)
        late = facts[f"bytes_{moment}"] = decode.written_within(_WATCH_SECONDS)
        if late and moment == "after_teardown":
            found = f"{late:,} bytes landed after the link was torn down; pdkv is not safe here"
            return Answer("FAIL", found, facts)
    again = facts["next_pull_on_that_link"] = decode.fetch(pair.peer, [0], [0]).name
    found = f"{late:,} bytes land before teardown and none after; the next pull gives {again}"
    return Answer("ok", found, facts)


def a_pull_from_a_dead_peer(pair: _Pair) -> Answer:
    pair.start(_SMALL)
    expect("linking", pair.link())
    expect("a pull", pair.decode.fetch(pair.peer, [0], [0]))
    pair.prompt.kill()
    pair.decode.wipe()
    status, seconds = pair.decode.fetch_all(pair.peer, BLOCK_BYTES)
    facts = {"status": status.name, "seconds": seconds, "wrong_bytes": pair.decode.wrong_bytes()}
    return Answer("note", f"{status} after {seconds:.3f} s", facts)


def a_finer_view_of_registered_memory(pair: _Pair) -> Answer:
    """May the reader register its memory a second time, with smaller blocks?"""
    pair.start(_SMALL)
    fine = BLOCK_BYTES // 4
    registering = pair.decode.view(1, [0], _SMALL // fine, fine)
    return pair.then_pull(registering, 5 * fine, fine, src=5, model=1)


def overlapping_registrations(pair: _Pair) -> Answer:
    pair.start(_SMALL)
    registering = pair.prompt.view(1, [ALIGNMENT], ALIGNMENT // BLOCK_BYTES)
    return pair.then_pull(registering, 0, BLOCK_BYTES)


def memory_that_is_not_aligned(pair: _Pair) -> Answer:
    pair.start(_SMALL, registered=False)
    statuses = [side.view(0, [4096], 8) for side in (pair.prompt, pair.decode)]
    failures = [status for status in statuses if status is not Status.SUCCESS]
    return pair.then_pull(failures[0] if failures else Status.SUCCESS, 4096, BLOCK_BYTES)


def one_address_over_the_limit(pair: _Pair) -> Answer:
    pair.start(_SMALL, registered=False)
    for side in (pair.prompt, pair.decode):
        expect("registering", side.view(0, [0], 1))
    more = [(1 + number) * BLOCK_BYTES for number in range(_DOCUMENTED_ADDRESSES)]
    return pair.then_pull(pair.prompt.view(1, more, 1), 0, BLOCK_BYTES)


def codes_that_the_source_never_returns(pair: _Pair) -> Answer:
    """The library declares codes that its published source never returns, but a release might.

    This tries to provoke the two whose cause is documented, and lists codes that pdkv lacks.
    """
    pair.start(_SMALL)
    expect("linking", pair.link())
    at_once = pair.decode.fetch_twice_at_once(pair.peer, list(range(_SMALL // BLOCK_BYTES)))
    closed = pair.prompt.free_address()
    peers = [(1 + number, closed) for number in range(CLUSTERS_PER_CALL + 1)]
    too_many = pair.decode.link(*peers)
    codes = pair.decode.status_codes()
    unknown = sorted(name for name, code in codes.items() if Status(code) != code)
    facts: dict[str, Any] = {
        "two_pulls_on_one_link": sorted({status.name for status in at_once}),
        f"{len(peers)}_absent_clusters_in_one_call": sorted({status.name for status in too_many}),
        "codes_unknown_to_pdkv": unknown,
    }
    found = "; ".join(
        f"{key.replace('_', ' ')}: {', '.join(names) or 'none'}" for key, names in facts.items()
    )
    return Answer("warn" if unknown else "note", found, facts | {"codes": codes})


QUESTIONS = (
    writes_after_a_timeout,
    a_pull_from_a_dead_peer,
    a_finer_view_of_registered_memory,
    overlapping_registrations,
    memory_that_is_not_aligned,
    one_address_over_the_limit,
    codes_that_the_source_never_returns,
)
