"""The acceptance run's pulls: two real agents in two processes, and every byte compared."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import pdkv
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.subject import Place, Process, Subject
from pdkv.tools.rig.engine import Engine, Job
from pdkv.tools.rig.roles import RoleLostError
from pdkv.tools.rig.workloads import Side, Workload, routes


def _side(*, layers: int, pool_blocks: int, pull_blocks: int) -> Side:
    """One block of one tensor is 32 KiB, as in a 70B model over eight devices."""
    workload = Workload(
        "doctor",
        layers=layers,
        kv_heads=1,
        head_dims=(128, 128),
        block_size=128,
        pool_blocks=pool_blocks,
        pull_blocks=pull_blocks,
    )
    return Side(workload)


_SHORT = _side(layers=8, pool_blocks=128, pull_blocks=96)  # 48 MiB a pull
_LONG = _side(layers=80, pool_blocks=320, pull_blocks=256)  # 1.25 GiB: a prompt of 32,768 tokens
_PULLS = 3
_PULL_SECONDS = 60.0


class PromptSide(Engine):
    """Runs in a child process. Another host may ask for these methods, so they are narrow."""

    def __init__(self, place: Place, side: Side) -> None:
        kv = side.allocate(device=place.npu)
        kv.fill()
        super().__init__(kv, pdkv.PromptAgent, **place.settings.for_rank())

    def control_address(self) -> str:
        return self.address

    def ticket(self, blocks: list[int]) -> dict[str, Any]:
        (ticket,) = self.offer([blocks])
        return ticket

    def release_reasons(self) -> list[str]:
        return [each.reason for each in self.released(_PULL_SECONDS)]

    def keep_busy(self) -> None:
        self.set_activity("busy")


class _DecodeSide(Engine):
    """Runs in a child process."""

    def __init__(self, place: Place, side: Side) -> None:
        super().__init__(side.allocate(device=place.npu))
        self._settings = place.settings.for_rank() | {"path": "auto", "verify": "off"}

    def connect(self, address: str, settings: dict[str, Any]) -> float:
        """Start a new agent with these settings, and return the seconds that it takes to link."""
        self.restart(pdkv.DecodeAgent, **self._settings | settings)
        started = time.perf_counter()
        self.link([address])
        return time.perf_counter() - started

    def pull_and_compare(self, job: Job) -> dict[str, Any]:
        """The report's entry for one pull. A write outside its blocks counts as wrong bytes."""
        self.kv.wipe()
        before = self.stats()
        (result,), _ = self.pull([job], timeout=_PULL_SECONDS)
        after = self.stats()
        return {
            "status": result.status.name,
            "message": result.message,
            "retries": [f"{each.status}/{each.action}" for each in result.attempts],
            "wrong_bytes": self.kv.wrong_bytes(job.src, job.dst) + self.kv.stray_bytes(job.dst),
            "bytes": result.nbytes,
            "reads": result.reads,
            "seconds": result.seconds,
            "paths": sorted(Counter(after["waves"]) - Counter(before["waves"])),
            "verified_bytes": after["verified_bytes"] - before["verified_bytes"],
            "verify_mismatches": after["verify_mismatches"] - before["verify_mismatches"],
        }


class _Pair:
    """Drives both sides. `facts` grows with each pull, so a fault does not lose earlier pulls."""

    def __init__(
        self, prompt: Process[PromptSide], decode: Process[_DecodeSide], side: Side
    ) -> None:
        self._prompt = prompt
        self._decode = decode
        self._pull_bytes = side.workload.pull_bytes
        self._routes = routes(side, side)
        self.pulls: list[dict[str, Any]] = []
        self.facts: dict[str, Any] = {"pulls": self.pulls}

    def connect(self, **settings: Any) -> None:
        address = self._prompt.run(PromptSide.control_address)
        self.facts["link_seconds"] = self._decode.run(_DecodeSide.connect, address, settings)

    def keep_busy(self) -> None:
        self._prompt.run(PromptSide.keep_busy)
        self._decode.run(Engine.set_activity, "busy")

    def pull(self) -> list[float]:
        """Pull a few times, with scattered blocks on both sides. Returns each one's GB/s."""
        rates = []
        for _ in range(_PULLS):
            src, dst = next(self._routes)
            ticket = self._prompt.run(PromptSide.ticket, src)
            pull = self._decode.run(_DecodeSide.pull_and_compare, Job(ticket, src, dst))
            self.pulls.append(pull)
            if pull["verify_mismatches"]:
                raise pdkv.PdkvError(f"waves whose digests differed: {pull['verify_mismatches']}")
            if pull["status"] != "SUCCESS":
                raise pdkv.PdkvError(f"{pull['status']}: {pull['message']}")
            if pull["wrong_bytes"]:
                raise pdkv.PdkvError(f"{pull['wrong_bytes']:,} bytes are wrong")
            reasons = self._prompt.run(PromptSide.release_reasons)
            if reasons != ["pulled"]:
                raise pdkv.PdkvError(f"the offer ended as {reasons}, not as pulled")
            rates.append(self._pull_bytes / pull["seconds"] / 1e9)
        return rates


def _examine(subject: Subject, side: Side, experiment: Callable[[_Pair], str]) -> Answer:
    """Run `experiment` on fresh processes. It returns what it found, or raises for a fault."""
    with (
        subject.prompt.start("prompt", PromptSide, side) as prompt,
        subject.decode.start("decode", _DecodeSide, side) as decode,
    ):
        pair = _Pair(prompt, decode, side)
        try:
            found = experiment(pair)
        except RoleLostError:
            raise
        except pdkv.PdkvError as fault:
            return Answer("FAIL", str(fault), pair.facts)
    retries = [retry for pull in pair.pulls for retry in pull["retries"]]
    if retries:
        return Answer("warn", f"{found}, but after {', '.join(retries)}", pair.facts)
    return Answer("ok", found, pair.facts)


def by_path(subject: Subject, path: str) -> Answer:
    """Whether every byte is right when pulls are forced to be "direct" or "staged"."""

    def experiment(pair: _Pair) -> str:
        pair.connect(path=path)
        rate = max(pair.pull())
        paths = {each for pull in pair.pulls for each in pull["paths"]}
        if paths != {path}:
            raise pdkv.PdkvError(f"it went by {' and '.join(sorted(paths))}")
        return f"every byte is right in {_PULLS} pulls, the best at {rate:.1f} GB/s"

    return _examine(subject, _SHORT, experiment)


def with_verify(subject: Subject) -> Answer:
    """Whether the two devices' digests agree on right bytes, and what the digests cost."""

    def experiment(pair: _Pair) -> str:
        rates = pair.facts["gb_s"] = {}
        for verify in ("all", "sample", "off"):
            pair.connect(verify=verify)
            rates[verify] = round(max(pair.pull()), 3)
        checked = min(pull["verified_bytes"] for pull in pair.pulls[:_PULLS])
        whole = _SHORT.workload.pull_bytes
        if checked < whole:
            raise pdkv.PdkvError(f"verify='all' compared only {checked:,} of {whole:,} bytes")
        speeds = ", ".join(f"{verify} {rate:.1f}" for verify, rate in rates.items())
        return f"the two sides' digests agree; GB/s with verify: {speeds}"

    return _examine(subject, _SHORT, experiment)


def share_of_the_link(subject: Subject, peak: float) -> Answer:
    """How close whole pulls come to `peak`, the bare library's best GB/s (0 if it is unknown)."""

    def experiment(pair: _Pair) -> str:
        pair.connect()
        rates = {"idle": statistics.median(pair.pull())}
        pair.keep_busy()
        rates["busy"] = statistics.median(pair.pull())
        shares = {}
        phrases = []
        for activity, rate in rates.items():
            phrase = f"{rate:.1f} GB/s beside {activity} engines"
            if peak:
                shares[activity] = round(rate / peak, 3)
                phrase += f", {shares[activity]:.2f} of the peak"
            phrases.append(phrase)
        pair.facts |= {"gb_s": rates, "peak_gb_s": peak, "shares": shares}
        return "; ".join(phrases)

    # A simulated figure says nothing about a link, so it is not worth gigabytes of host memory.
    return _examine(subject, _LONG if subject.decode.npu else _SHORT, experiment)
