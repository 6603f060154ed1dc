"""The acceptance run's pulls: two real agents in two processes, and every byte compared."""

import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import pdkv
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.library import read, write
from pdkv.tools.doctor.subject import Place, Process, Subject
from pdkv.tools.rig.pool import Pool
from pdkv.tools.rig.prompt import Host, Offering
from pdkv.tools.rig.roles import RoleLostError
from pdkv.tools.rig.workloads import Side, Workload

# One block of one tensor is 32 KiB, as in a 70B model over eight devices. A pull is 48 MiB, or with
# all the model's layers, 1.25 GiB: a prompt of 32,768 tokens.
_SHORT = Side(Workload("doctor", 8, 1, (128, 128), 128, 128, 96))
_LONG = Side(Workload("doctor", 80, 1, (128, 128), 128, 320, 256))
_PULLS = 3
_PULL_SECONDS = 60.0


class _InAnEngine:
    """Something that can share its interpreter with a thread that always wants the GIL."""

    _busy = False

    def keep_busy(self) -> None:
        self._busy = True
        threading.Thread(target=self._spin, daemon=True).start()

    def _spin(self) -> None:
        while self._busy:
            pass


class Source(_InAnEngine):
    """The prompt side, in a child process."""

    def __init__(self, place: Place, side: Side) -> None:
        self._offering = Offering(side, Host(place.settings.for_rank(), place.npu))
        self._tokens = side.workload.tokens

    def address(self) -> str:
        return self._offering.agent.address

    def ticket(self, blocks: list[int]) -> dict[str, Any]:
        return self._offering.offer([blocks], self._tokens)[0]

    def endings(self) -> list[str]:
        return [each.reason for each in self._offering.released(_PULL_SECONDS)]

    def close(self) -> None:
        self._busy = False
        self._offering.close()


class _Reader(_InAnEngine):
    """In a child process. It compares the whole cache, so it also sees a write to other blocks."""

    def __init__(self, place: Place, side: Side) -> None:
        self._pool, self._sources = Pool(side, device=place.npu), Pool(side).fill().raw
        self._settings = place.settings.for_rank() | {"path": "auto", "verify": "off"}
        self._agent: pdkv.DecodeAgent | None = None

    def connect(self, address: str, settings: dict[str, Any]) -> float:
        """With a new agent. Gives the seconds that linking took."""
        self.close()
        self._agent = pdkv.DecodeAgent(self._pool.cache, **self._settings | settings)
        started = time.perf_counter()
        self._agent.link([address])
        return time.perf_counter() - started

    def pull(self, ticket: dict[str, Any], src: list[int], dst: list[int]) -> dict[str, Any]:
        assert self._agent, "connect() comes first"
        for tensor in self._pool.raw:
            write(tensor, 0)
        before = self._agent.stats()
        result = self._agent.pull(ticket, into=dst, timeout=_PULL_SECONDS).result()
        after, wrong = self._agent.stats(), 0
        for tensor, source in zip(self._pool.raw, self._sources, strict=True):
            expected = np.zeros_like(source)
            expected[dst] = source[src]
            wrong += int(np.count_nonzero(read(tensor) != expected))
        return {
            "status": result.status.name,
            "message": result.message,
            "retries": [f"{each.status}/{each.action}" for each in result.attempts],
            "wrong_bytes": wrong,
            "bytes": result.nbytes,
            "reads": result.reads,
            "seconds": result.seconds,
            "paths": sorted(w for w, n in after["waves"].items() if n > before["waves"].get(w, 0)),
        } | {key: after[key] - before[key] for key in ("verified_bytes", "verify_mismatches")}

    def close(self) -> None:
        self._busy = False
        if self._agent:
            self._agent.close()


class _Pair:
    """`facts` has every pull so far, so that the report keeps those before a fault."""

    def __init__(self, prompt: Process[Source], decode: Process[_Reader], side: Side) -> None:
        self._prompt, self._decode, self._work = prompt, decode, side.workload
        self.pulls: list[dict[str, Any]] = []
        self.facts: dict[str, Any] = {"pulls": self.pulls}

    def connect(self, **settings: Any) -> None:
        address = self._prompt.call(Source.address)
        self.facts["link_seconds"] = self._decode.call(_Reader.connect, address, settings)

    def keep_busy(self) -> None:
        self._prompt.call(Source.keep_busy)
        self._decode.call(_Reader.keep_busy)

    def pull(self) -> list[float]:
        """A few times, from scattered blocks into scattered blocks. Gives each one's GB/s."""
        work, shuffle = self._work, np.random.default_rng().permutation
        for _ in range(_PULLS):
            src, dst = (shuffle(work.pool_blocks)[: work.pull_blocks].tolist() for _ in range(2))
            ticket = self._prompt.call(Source.ticket, src)
            self.pulls.append(pull := self._decode.call(_Reader.pull, ticket, src, dst))
            if pull["verify_mismatches"]:
                raise pdkv.PdkvError(f"waves whose digests differed: {pull['verify_mismatches']}")
            if pull["status"] != "SUCCESS":
                raise pdkv.PdkvError(f"{pull['status']}: {pull['message']}")
            if pull["wrong_bytes"]:
                raise pdkv.PdkvError(f"{pull['wrong_bytes']:,} bytes are wrong")
            if (endings := self._prompt.call(Source.endings)) != ["pulled"]:
                raise pdkv.PdkvError(f"the offer ended as {endings}, not as pulled")
        return [work.pull_bytes / pull["seconds"] / 1e9 for pull in self.pulls[-_PULLS:]]


def _examine(subject: Subject, side: Side, experiment: Callable[[_Pair], str]) -> Answer:
    with (
        subject.prompt.start("prompt", Source, side) as prompt,
        subject.decode.start("decode", _Reader, side) as decode,
    ):
        pair = _Pair(prompt, decode, side)
        try:
            found = experiment(pair)
        except RoleLostError:
            raise
        except pdkv.PdkvError as fault:
            return Answer("FAIL", str(fault), pair.facts)
    if retries := [retry for pull in pair.pulls for retry in pull["retries"]]:
        return Answer("warn", f"{found}, but after {', '.join(retries)}", pair.facts)
    return Answer("ok", found, pair.facts)


def by_path(subject: Subject, path: str) -> Answer:
    def experiment(pair: _Pair) -> str:
        pair.connect(path=path)
        rate = max(pair.pull())
        if (paths := {each for pull in pair.pulls for each in pull["paths"]}) != {path}:
            raise pdkv.PdkvError(f"it went by {' and '.join(sorted(paths))}")
        return f"every byte is right in {_PULLS} pulls, the best at {rate:.1f} GB/s"

    return _examine(subject, _SHORT, experiment)


def with_verify(subject: Subject) -> Answer:
    """Whether the two devices' digests agree on right bytes, and what they cost."""

    def experiment(pair: _Pair) -> str:
        rates = pair.facts["gb_s"] = {}
        for verify in ("all", "sample", "off"):
            pair.connect(verify=verify)
            rates[verify] = round(max(pair.pull()), 3)
        checked = min(pull["verified_bytes"] for pull in pair.pulls[:_PULLS])
        if checked < (whole := _SHORT.workload.pull_bytes):
            raise pdkv.PdkvError(f"verify='all' compared only {checked:,} of {whole:,} bytes")
        speeds = ", ".join(f"{verify} {rate:.1f}" for verify, rate in rates.items())
        return f"the two sides' digests agree; GB/s with verify: {speeds}"

    return _examine(subject, _SHORT, experiment)


def share_of_the_link(subject: Subject, peak: float) -> Answer:
    """`peak` is the bare library's best, in GB/s, or 0 if that could not be measured."""

    def experiment(pair: _Pair) -> str:
        pair.connect()
        rates = {"idle": statistics.median(pair.pull())}
        pair.keep_busy()
        rates["busy"] = statistics.median(pair.pull())
        shares = {engines: round(rate / peak, 3) for engines, rate in rates.items() if peak}
        pair.facts |= {"gb_s": rates, "peak_gb_s": peak, "shares": shares}
        return "; ".join(
            f"{rate:.1f} GB/s beside {engines} engines"
            + (f", {shares[engines]:.2f} of the peak" if peak else "")
            for engines, rate in rates.items()
        )

    # A simulated figure says nothing about a link, so it is not worth 5 GiB of a host's memory.
    return _examine(subject, _LONG if subject.decode.npu else _SHORT, experiment)
