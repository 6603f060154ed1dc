"""Names a model's weights by a sample of each tensor, wherever the tensors are found.

Two engines may share KV only if they hold the same weights now. A path does not show that, nor does
a count of updates, and a hash of everything would read a terabyte. So a few places in each tensor
are hashed, and the digest is kept under the tensor's name. The places depend only on that name and
the tensor's size, so a tensor has one digest in a checkpoint's files and on its way into the model.
An update replaces the digests of the tensors that it loads, just as it replaces their values.

Two sides compare the result, so a change to what is sampled keeps two releases from sharing KV.
"""

import bisect
import hashlib
import json
import logging
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from pdkv.settings.parse import invalid

log = logging.getLogger("pdkv")

_PLACE_BYTES = 256
_PLACES = 16  # in a tensor that is not an expert's
_EXPERT = re.compile(r"experts?[._]\d+\.")
_EXPERT_SHARE = 4  # one in so many of the experts' tensors is sampled
_EXPERT_PLACES = 3
_STACKED_PLACES = 256  # in a tensor that holds all the experts of a layer
_OPAQUE_PLACES = 8192  # over all the files, if they are not safetensors
_ALIGNMENT = 16  # bytes; a place starts at a whole element of any dtype
_BATCH = 4096  # tensors whose samples leave a device together

_MAX_HEADER = 100_000_000  # the safetensors format's own limit
_INDEX = "model.safetensors.index.json"
_FORMATS = (".safetensors", ".gguf", ".bin", ".pt", ".pth")  # an engine loads the first that it has
_TRAINING_STATE = ("optimizer", "rng_state", "scaler", "scheduler", "training_args")
_DESCRIPTIONS = ("adapter_config.json", "quant_model_description.json")  # they scale the weights
_OPAQUE = "files in another format"  # stands in the place of a tensor's name
_THREADS = 16


def sample_weights(path: str | os.PathLike[str]) -> str:
    """A name for the checkpoint or adapter in a directory or file, whatever its path."""
    return WeightsSample.of_files(path).name


class WeightsSample:
    """A digest of each sampled tensor of one model. A new one is empty. Use it on one thread."""

    def __init__(self) -> None:
        self._digests: dict[str, bytes | None] = {}  # None if the tensor's values are not known
        self._descriptions = b""
        self._in_files: frozenset[str] = frozenset()
        self._loaded_in: dict[str, int] = {}  # the number of the `watch` that saw each tensor last
        self._watches = 0
        self._on_device: list[tuple[str, int, Any]] = []  # name, size in bytes, sampled bytes
        self._salt = secrets.token_hex(16)  # keeps unknown weights from matching any others
        self._name: str | None = None

    @classmethod
    def of_files(cls, path: str | os.PathLike[str]) -> "WeightsSample":
        """Sample the checkpoint or adapter at `path`. It is not `known` if it cannot be read."""
        if not isinstance(path, str | os.PathLike):
            raise invalid("path", path, "the path of a directory or a file")
        sample = cls()
        try:
            root = Path(path).expanduser()
            digests = _sample_files([root] if root.is_file() else _weight_files(root))
            described = [root / name for name in _DESCRIPTIONS if (root / name).exists()]
            sample._descriptions = b"".join(each.read_bytes() for each in described)
        except (OSError, ValueError, RuntimeError) as error:  # RuntimeError: no such home directory
            log.warning(
                "the weights at %r cannot be read, so they match no others: %s", path, error
            )
            sample._digests[_OPAQUE] = None
        else:
            sample._digests.update(digests)
            sample._in_files = frozenset(digests)
        return sample

    def watch(self, named_tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Yield the same (name, torch tensor) pairs, and replace each one's digest as it passes."""
        self._watches += 1
        for pair in named_tensors:
            name, tensor = pair
            if places := _places_in(name):
                self._take(name, tensor, places)
            yield pair
        self._fetch()

    def forget(self) -> None:
        """The weights have changed unseen. They are known again once all have passed `watch`."""
        self._fetch()
        self._digests = dict.fromkeys(self._digests or [_OPAQUE])
        self._salt = secrets.token_hex(16)
        self._name = None

    @property
    def known(self) -> bool:
        return not self.name.startswith("unknown")

    @property
    def name(self) -> str:
        """The text that two engines compare. If the weights are not known, no other has it."""
        if self._name is None:
            self._fetch()
            self._name = self._compute_name()
        return self._name

    def __getstate__(self) -> dict[str, Any]:
        self._fetch()
        return self.__dict__

    def _take(self, name: str, tensor: Any, places: int) -> None:
        """Sample a tensor on its own device. `_fetch` turns the sample into a digest later."""
        self._name = None
        self._loaded_in[name] = self._watches
        try:
            self._on_device.append((name, tensor.nbytes, _sample_tensor(tensor, places)))
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            if None not in self._digests.values():
                log.warning("%s cannot be sampled, so the weights are not known: %s", name, error)
            self._fetch()
            self._digests[name] = None
            self._salt = secrets.token_hex(16)
        if len(self._on_device) >= _BATCH:
            self._fetch()

    def _fetch(self) -> None:
        """Hash the samples that were taken, with one copy from each device and so one wait."""
        if not self._on_device:
            return
        import torch

        taken, self._on_device = self._on_device, []
        copies = {}
        for device in {sampled.device for _, _, sampled in taken}:
            here = [sampled for _, _, sampled in taken if sampled.device == device]
            copies[device] = iter(torch.cat(here).cpu().split([len(each) for each in here]))
        for name, size, sampled in taken:
            self._digests[name] = _digest(size, next(copies[sampled.device]).numpy().tobytes())

    def _compute_name(self) -> str:
        # A tensor that the files lack may be another name for some that they have, as a fused
        # `qkv_proj` is. Then it matters which was loaded last. So each tensor's entry also counts
        # how many such tensors were loaded in earlier updates than it was, which is mostly none.
        extras = sorted(at for name, at in self._loaded_in.items() if name not in self._in_files)
        whole = hashlib.sha256(self._descriptions)
        for name in sorted(self._digests):
            earlier = bisect.bisect_left(extras, self._loaded_in.get(name, 0))
            whole.update(repr((name, self._digests[name], earlier)).encode())
        if not self._digests or None in self._digests.values():
            whole.update(self._salt.encode())
            return f"unknown {whole.hexdigest()[:32]}"
        return f"sample {whole.hexdigest()[:32]}"


def _places_in(name: str) -> int:
    """How many places of a tensor are sampled. Experts' tensors are many, so most get none."""
    if _EXPERT.search(name):
        chosen = hashlib.sha256(ascii(name).encode()).digest()[0] % _EXPERT_SHARE == 0
        return _EXPERT_PLACES if chosen else 0
    return _STACKED_PLACES if ".experts." in name else _PLACES


def _spread(size: int, places: int) -> tuple[int, int]:
    """How many places are read in `size` bytes, and their length. A small tensor is read whole."""
    if size <= places * _PLACE_BYTES:
        return 1, size
    return places, _PLACE_BYTES


def _start_of(place: Any, size: int, places: int) -> Any:
    """Where place number `place` starts; it may be a tensor of numbers. Places run end to end."""
    last = (size - _PLACE_BYTES) // _ALIGNMENT
    return place * last // (places - 1) * _ALIGNMENT


def _digest(size: int, sampled: bytes) -> bytes:
    return hashlib.sha256(b"%d:%b" % (size, sampled)).digest()[:16]


def _sample_tensor(tensor: Any, places: int) -> Any:
    """The bytes that a file would have at those places. They stay on the tensor's device."""
    import torch

    if tensor.is_meta or hasattr(tensor, "to_local"):  # only a DTensor has `to_local`
        raise ValueError("its values are not all in this process")
    width = tensor.element_size()
    count, length = _spread(tensor.nbytes, places)
    starts = _start_of(torch.arange(count, device=tensor.device), tensor.nbytes, places)
    indices = starts[:, None] // width + torch.arange(length // width, device=tensor.device)
    # `take` counts elements in row-major order whatever the strides, but lacks the 8-bit floats.
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    elements = tensor.detach().view(integers.get(width, tensor.dtype))
    return elements.take(indices.flatten()).view(torch.uint8)


def _weight_files(directory: Path) -> list[Path]:
    """The files that an engine loads. One host may have downloaded more formats than another."""
    names = sorted(n for n in os.listdir(directory) if not n.startswith((".", *_TRAINING_STATE)))
    if _INDEX in names and any(name.endswith(".safetensors") for name in names):
        match json.loads((directory / _INDEX).read_bytes()):
            case {"weight_map": dict(files)}:
                listed = sorted({directory / str(name) for name in files.values()})
                if present := [path for path in listed if path.exists()]:
                    return present
    if any(name.startswith("model") and name.endswith(".safetensors") for name in names):
        names = [name for name in names if not name.startswith("consolidated")]  # a second copy
    for suffix in _FORMATS:
        if found := [directory / name for name in names if name.endswith(suffix)]:
            return found
    raise ValueError(f"it has no file that ends in any of {', '.join(_FORMATS)}")


def _sample_files(files: list[Path]) -> dict[str, bytes]:
    opaque_places = max(_OPAQUE_PLACES // len(files), _PLACES)
    digests: dict[str, bytes] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for of_file in pool.map(lambda path: _sample_file(path, opaque_places), files):
            for name, digest in of_file.items():
                digests[name] = digests.get(name, b"") + digest  # several files may have a name
    return digests


def _sample_file(path: Path, opaque_places: int) -> dict[str, bytes]:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # turns read-ahead off
        spans = _tensor_spans(file)
        if spans is None:
            size = os.fstat(file.fileno()).st_size
            return {_OPAQUE: _sample_span(file, range(size), opaque_places)}
        return {
            name: _sample_span(file, span, places)
            for name, span in spans.items()
            if (places := _places_in(name))
        }


def _sample_span(file: BinaryIO, span: range, places: int) -> bytes:
    count, length = _spread(len(span), places)
    starts = (span.start + _start_of(place, len(span), places) for place in range(count))
    sampled = b"".join(os.pread(file.fileno(), length, start) for start in starts)
    if len(sampled) != count * length:
        raise ValueError(f"{file.name} is shorter than its header says")
    return _digest(len(span), sampled)


def _tensor_spans(file: BinaryIO) -> dict[str, range] | None:
    """Where each tensor lies in a safetensors file. None if the file is in another format."""
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER:
        return None
    try:
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        offsets = {name: entry["data_offsets"] for name, entry in header.items()}
        data = 8 + length
        return {name: range(data + start, data + stop) for name, (start, stop) in offsets.items()}
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
