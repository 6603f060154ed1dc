"""Drives two engines through a check, and compares every byte that they pull."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import pdkv
from pdkv.tools.doctor.cache import BLOCK_SIZE, Form
from pdkv.tools.doctor.engine import DoctorEngine, Offer
from pdkv.tools.doctor.findings import Answer, Verdict
from pdkv.tools.doctor.subject import Process, Subject
from pdkv.tools.rig.roles import RoleLostError

EngineProcess = Process[DoctorEngine]

PATHS = "direct", "staged"
SMALL = Form(tensors=4, blocks=128)
SMALL_PULL = 64 * BLOCK_SIZE - 28  # tokens, in 8 MiB; the rest of the last block must be zeroed


class Move(NamedTuple):
    """One pull, from when its offer is made."""

    source: EngineProcess
    reader: EngineProcess
    offer: Offer
    into: list[int]

    def begin(self) -> None:
        self.reader.run(DoctorEngine.begin_pull, self.offer, self.into)


class EnginePair:
    """`facts` grows with each pull, so a fault does not lose earlier pulls."""

    def __init__(self, subject: Subject, prompt: EngineProcess, decode: EngineProcess) -> None:
        self.subject = subject
        self.prompt = prompt
        self.decode = decode
        self.sides = {"prompt": prompt, "decode": decode}
        self.pulls: list[dict[str, Any]] = []
        self.facts: dict[str, Any] = {"pulls": self.pulls}
        self.doing = ""  # says where in a check a fault has come
        self.path = "auto"  # that every pull must take

    def hold(self, form: Form, tokens: int, decode_form: Form | None = None) -> None:
        """Give both sides a cache, from which each pull will take so many tokens."""
        self._used = form.used_blocks
        self._tokens = tokens
        self._count = math.ceil(tokens / BLOCK_SIZE)
        self.prompt.run(DoctorEngine.hold, form)
        self.decode.run(DoctorEngine.hold, decode_form or form)

    def serve(self) -> None:
        self.address = self.prompt.run(DoctorEngine.start, "prompt")

    def connect(self, path: str = "auto", verify: str = "off") -> float:
        """Start a new decode agent, and give the seconds that it takes to link."""
        self.path = path
        self.decode.run(DoctorEngine.start, "decode", path, verify)
        seconds = self.decode.run(DoctorEngine.time_link, self.address)
        self.facts["link_seconds"] = seconds
        return seconds

    def offer(self) -> Move:
        """Offer scattered blocks, for others on the decode side. The highest of those is last."""
        src = random.sample(self._used, self._count)
        dst = random.sample(self._used, self._count)
        dst.sort(key=max(dst).__eq__)
        return self._offer(self.prompt, self.decode, src, dst)

    def offer_both_ways(self) -> list[Move]:
        blocks = random.sample(self._used, 2 * self._count)
        src, dst = blocks[: self._count], blocks[self._count :]
        return [
            self._offer(self.prompt, self.decode, src, dst),
            self._offer(self.decode, self.prompt, src, dst),
        ]

    def _offer(
        self, source: EngineProcess, reader: EngineProcess, src: list[int], dst: list[int]
    ) -> Move:
        return Move(source, reader, source.run(DoctorEngine.make_offer, src, self._tokens), dst)

    def judge(self, move: Move) -> float:
        """Wait for a pull, and raise unless all is right. Gives its GB/s."""
        pull = move.reader.run(DoctorEngine.judge_pull, move.offer, move.into)
        self.pulls.append(pull)
        if pull["verify_mismatches"]:
            raise pdkv.PdkvError(f"waves whose digests differed: {pull['verify_mismatches']}")
        if pull["status"] != "SUCCESS":
            raise pdkv.PdkvError(f"{pull['status']}: {pull['message']}")
        if pull["wrong_bytes"]:
            raise pdkv.PdkvError(f"{pull['wrong_bytes']:,} bytes are wrong")
        if self.path != "auto" and pull["paths"] != [self.path]:
            raise pdkv.PdkvError(f"it went by {' and '.join(pull['paths'])}")
        reasons = move.source.run(DoctorEngine.release_reasons)
        if reasons != ["pulled"]:
            raise pdkv.PdkvError(f"the offer ended as {reasons}, not as pulled")
        return float(pull["bytes"] / pull["seconds"] / 1e9)

    def pull(self) -> float:
        self.decode.run(DoctorEngine.refill)
        move = self.offer()
        move.begin()
        return self.judge(move)

    def close_agents(self) -> None:
        self.doing = "as the agents closed"
        for side in (self.decode, self.prompt):
            side.run(DoctorEngine.close_agents)
        self.doing = ""

    def answer(self, verdict: Verdict, found: str) -> Answer:
        retries = [retry for pull in self.pulls for retry in pull["retries"]]
        if retries and verdict == "ok":
            return Answer("warn", f"{found}, but after {', '.join(retries)}", self.facts)
        return Answer(verdict, found, self.facts)


def examine(check: Callable[[EnginePair], Answer], subject: Subject) -> Answer:
    """Run `check` on fresh processes. It may raise for a fault."""
    pair = None
    try:
        with subject.start(DoctorEngine) as (prompt, decode):
            pair = EnginePair(subject, prompt, decode)
            answer = check(pair)
            if answer.verdict != "skip":
                pair.close_agents()
            return answer
    except pdkv.PdkvError as fault:
        if pair is None or isinstance(fault, RoleLostError):
            raise
        return pair.answer("FAIL", f"{pair.doing}: {fault}" if pair.doing else str(fault))
