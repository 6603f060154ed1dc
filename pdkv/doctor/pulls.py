"""The acceptance run's pulls: two real agents in two processes, and every byte compared."""

import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import pdkv
from pdkv.doctor.library import PATIENCE, read, write
from pdkv.doctor.questions import Answer
from pdkv.rig.child import Child
from pdkv.rig.pool import Pool
from pdkv.rig.prompt import Host, Offering
from pdkv.rig.workloads import Side, Workload
from pdkv.settings import Settings

# One block of one tensor is 32 KiB, as in a 70B model over eight devices.
_BLOCKS, _PULLED_BLOCKS, _PULLS = 128, 96, 3
_SIDE = Side(Workload("doctor", 8, 1, (128, 128), 128, _BLOCKS, _PULLED_BLOCKS))
_PULL_SECONDS = 60.0


class _Reader:
    """In a child process. It compares the whole cache, so it also sees a write to other blocks."""

    def __init__(self, host: Host) -> None:
        self._pool, self._sources = Pool(_SIDE, device=host.device), Pool(_SIDE).fill().raw
        self._decode = pdkv.DecodeAgent(self._pool.cache, **host.settings)

    def pull(self, ticket: dict[str, Any], src: list[int], dst: list[int]) -> dict[str, Any]:
        for tensor in self._pool.raw:
            write(tensor, 0)
        result = self._decode.pull(ticket, into=dst, timeout=_PULL_SECONDS).result()
        wrong = 0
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
            "paths": sorted(self._decode.stats()["waves"]),
        }


def verified_pull(path: str, settings: Settings, devices: Sequence[str]) -> Answer:
    """Scattered blocks into scattered blocks. The first pull also makes the link."""
    given = {
        "listen": "127.0.0.1:0",
        "advertise": "127.0.0.1",
        "secret": secrets.token_hex(32),
        "backend_options": settings.backend_options,
        "path": path,
    }
    pulls: list[dict[str, Any]] = []
    facts, shuffle = {"pulls": pulls}, np.random.default_rng().permutation
    there, here = (Host(given, None if device == "cpu" else device) for device in devices)
    with (
        Child("prompt", partial(Offering, _SIDE, there), patience=PATIENCE) as prompt,
        Child("decode", partial(_Reader, here), patience=PATIENCE) as decode,
    ):
        for _ in range(_PULLS):
            src, dst = (shuffle(_BLOCKS)[:_PULLED_BLOCKS].tolist() for _ in range(2))
            (ticket,) = prompt.call(Offering.offer, [src], _SIDE.workload.tokens)
            pulls.append(pull := decode.call(_Reader.pull, ticket, src, dst))
            if pull["status"] != "SUCCESS":
                return Answer("FAIL", f"{pull['status']}: {pull['message']}", facts)
            if pull["wrong_bytes"]:
                return Answer("FAIL", f"{pull['wrong_bytes']:,} bytes are wrong", facts)
            if pull["paths"] != [path]:
                return Answer("FAIL", f"it went by {' and '.join(pull['paths'])}", facts)
            released = [each.reason for each in prompt.call(Offering.released, _PULL_SECONDS)]
            if released != ["pulled"]:
                return Answer("FAIL", f"the offer ended as {released}, not as pulled", facts)
    rate = max(pull["bytes"] / pull["seconds"] for pull in pulls) / 1e9
    found = f"every byte is right in {_PULLS} pulls, the best at {rate:.1f} GB/s"
    if retries := [retry for pull in pulls for retry in pull["retries"]]:
        return Answer("warn", f"{found}, but after {', '.join(retries)}", facts)
    return Answer("ok", found, facts)
