"""Tells one set of weights from another by reading a little of their files."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pdkv.parse import invalid

# Two sides compare these samples, so any change here needs a new version of the protocol.
_READS = 1024  # at even distances, over all the files; and as many again, one in each tensor
_READS_PER_FILE = 4  # at least
_READ_BYTES = 4096
_MAX_HEADER = 100_000_000  # the safetensors format's own limit
_FORMATS = (".safetensors", ".gguf", ".bin", ".pt", ".pth")  # an engine loads the first that it has
_TRAINING_STATE = ("optimizer", "rng_state", "scaler", "scheduler", "training_args")
_DESCRIPTIONS = ("adapter_config.json", "quant_model_description.json")  # they scale the weights
_THREADS = 16


def sample_weights(path: str | os.PathLike[str]) -> str:
    """A name for the checkpoint or adapter in a directory or file, whatever its path.

    It reads about 8 MiB, however large they are. If they cannot be read, the name is the path.
    """
    if not isinstance(path, str | os.PathLike):
        raise invalid("path", path, "the path of a directory or a file")
    try:
        root = Path(path).expanduser()
        if files := [root] if root.is_file() else _weight_files(root):
            reads = max(_READS // len(files), _READS_PER_FILE)
            with ThreadPoolExecutor(_THREADS) as pool:
                parts = list(pool.map(partial(_sample_file, reads=reads), files))
            parts += [
                (root / name).read_bytes() for name in _DESCRIPTIONS if (root / name).exists()
            ]
            return f"files {hashlib.sha256(b''.join(parts)).hexdigest()[:32]}"
    except (OSError, ValueError, RuntimeError):  # the last two: no such path can exist
        pass
    return f"path {os.path.normpath(path)}"


def _weight_files(directory: Path) -> list[Path]:
    """Those that an engine loads. One host may have downloaded more formats than another."""
    names = sorted(n for n in os.listdir(directory) if not n.startswith((".", *_TRAINING_STATE)))
    if any(name.startswith("model") and name.endswith(".safetensors") for name in names):
        names = [name for name in names if not name.startswith("consolidated")]  # a second copy
    formats = ([directory / name for name in names if name.endswith(each)] for each in _FORMATS)
    return next(filter(None, formats), [])


def _sample_file(path: Path, reads: int) -> bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        last = max(0, size - _READ_BYTES)
        offsets = {last * each // (reads - 1) for each in range(reads)}
        if size <= reads * _READ_BYTES:
            offsets = set(range(0, size, _READ_BYTES))
        elif tensors := _tensor_middles(file):
            offsets.update(tensors[len(tensors) * each // reads] for each in range(reads))
        digest = hashlib.sha256(b"%d:" % size)
        for offset in sorted(offsets):
            digest.update(os.pread(file.fileno(), _READ_BYTES, offset))
    return digest.digest()


def _tensor_middles(file: BinaryIO) -> list[int]:
    """Of a safetensors file. Even distances miss small tensors, such as norms and scales."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length)) if length <= _MAX_HEADER else {}
        spans = [each["data_offsets"] for name, each in header.items() if name != "__metadata__"]
        middles = (max(start, (start + stop - _READ_BYTES) // 2) for start, stop in spans)
        return sorted(8 + length + middle for middle in middles)
    except (ValueError, TypeError, KeyError, AttributeError):  # it is in another format
        return []
