"""The acceptance run's pulls: two real agents in two processes, and every byte compared."""

import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import pdkv
from pdkv.cache.memory import torch_for
from pdkv.doctor.library import PATIENCE, read, write
from pdkv.doctor.probe import noise
from pdkv.doctor.questions import Answer
from pdkv.rig.child import Child
from pdkv.settings import Settings

# One block of one tensor is 32 KiB, as in a 70B model over eight devices.
_BLOCKS, _BLOCK_SIZE, _PAGE = 128, 128, 32 << 10
_SHAPE: dict[str, Any] = {"layers": 8, "block_size": _BLOCK_SIZE, "kv_heads": 1, "head_dim": 128}
_PULLS, _PULLED_BLOCKS = 3, 96
_PULL_SECONDS = 60.0


class _Agent:
    """In a child process. Tensor i of the prompt side holds noise(i)."""

    def __init__(self, role: str, device: str, settings: dict[str, Any]) -> None:
        on_npu = device != "cpu"
        cache = pdkv.KVCache.allocate(
            **_SHAPE, num_blocks=_BLOCKS, device=device if on_npu else None
        )
        byte = torch_for(device).uint8 if on_npu else np.uint8
        self._tensors = [t.view(byte).reshape(-1) for layer in cache.tensors for t in layer]
        if role == "prompt":
            for tensor, content in self._contents():
                write(tensor, content.reshape(-1))
            self._prompt = pdkv.PromptAgent(cache, **settings)
        else:
            self._decode = pdkv.DecodeAgent(cache, **settings)

    def _contents(self) -> Iterator[tuple[Any, Any]]:
        for seed, tensor in enumerate(self._tensors):
            yield tensor, noise(seed, _BLOCKS * _PAGE).reshape(_BLOCKS, _PAGE)

    def offer(self, blocks: list[int]) -> dict[str, Any]:
        return self._prompt.offer("doctor", blocks, len(blocks) * _BLOCK_SIZE).to_dict()

    def released(self) -> list[str]:
        return [each.reason for each in self._prompt.released(_PULL_SECONDS)]

    def pull(self, ticket: dict[str, Any], src: list[int], dst: list[int]) -> dict[str, Any]:
        for tensor in self._tensors:
            write(tensor, 0)
        result = self._decode.pull(ticket, into=dst, timeout=_PULL_SECONDS).result()
        wrong = 0
        for tensor, source in self._contents():
            expected = np.zeros_like(source)
            expected[dst] = source[src]
            wrong += int(np.count_nonzero(read(tensor) != expected.reshape(-1)))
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
    prompt, decode = (
        Child(role, partial(_Agent, role, device, given), patience=PATIENCE)
        for role, device in zip(("prompt", "decode"), devices, strict=True)
    )
    with prompt, decode:
        for _ in range(_PULLS):
            src, dst = (shuffle(_BLOCKS)[:_PULLED_BLOCKS].tolist() for _ in range(2))
            pulls.append(pull := decode.call(_Agent.pull, prompt.call(_Agent.offer, src), src, dst))
            if pull["status"] != "SUCCESS":
                return Answer("FAIL", f"{pull['status']}: {pull['message']}", facts)
            if pull["wrong_bytes"]:
                return Answer("FAIL", f"{pull['wrong_bytes']:,} bytes are wrong", facts)
            if pull["paths"] != [path]:
                return Answer("FAIL", f"it went by {' and '.join(pull['paths'])}", facts)
            if (released := prompt.call(_Agent.released)) != ["pulled"]:
                return Answer("FAIL", f"the offer ended as {released}, not as pulled", facts)
    rate = max(pull["bytes"] / pull["seconds"] for pull in pulls) / 1e9
    found = f"every byte is right in {_PULLS} pulls, the best at {rate:.1f} GB/s"
    if retries := [retry for pull in pulls for retry in pull["retries"]]:
        return Answer("warn", f"{found}, but after {', '.join(retries)}", facts)
    return Answer("ok", found, facts)
