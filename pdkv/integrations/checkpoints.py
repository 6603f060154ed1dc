"""How a connector knows which weights its engine holds: from the files, then from each update."""

import functools
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

import pdkv

log = logging.getLogger("pdkv")

# Keys of a model's configuration that change no KV, or that a connector compares in another way.
_IDLE_KEYS = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}
_IDLE_KEYS |= {"bos_token_id", "eos_token_id", "pad_token_id", "max_model_len", "head_dtype"}
_IDLE_KEYS |= {"num_nextn_predict_layers", "max_position_embeddings"}

_NO_NAME = (
    "pdkv could not read them, or they changed in a way that it cannot follow; give the engine a "
    "weight version for them, or put a new name in the file that PDKV_WEIGHTS_FILE points to"
)


def directory_of(name: str, member: str, revision: str | None = None, cache: Any = None) -> str:
    """Where a model or adapter lies, if it was given by its name on the hub. It asks no server."""
    if not os.path.exists(os.path.expanduser(name)):
        try:
            if isinstance(found := try_to_load_from_cache(name, member, cache, revision), str):
                return os.path.dirname(found)
        except ValueError:  # not a name on the hub either
            pass
    return name


def read_json(name: str, member: str, revision: str | None) -> Any:
    """One of a model's files, such as config.json. None if it cannot be read."""
    try:
        return json.loads(Path(directory_of(name, member, revision), member).read_bytes())
    except (OSError, ValueError):
        return None


def as_text(value: object) -> str:
    """The same in every process. A function, as an override may be, has only its name."""
    return json.dumps(value, sort_keys=True, default=lambda v: getattr(v, "__qualname__", str(v)))


def without_idle_keys(fields: Any) -> Any:
    """What matters to the KV in a model's configuration, or in overrides of it."""
    if not isinstance(fields, dict):
        return fields
    return {key: without_idle_keys(value) for key, value in fields.items() if key not in _IDLE_KEYS}


def sample_checkpoint(
    name: str, revision: str | None, cache: Any, load_format: str
) -> pdkv.WeightsSample:
    """Of the model that an engine was given by its path or by its name on the hub."""
    if load_format == "dummy":
        return _dummy_sample()
    members = "model.safetensors.index.json", "model.safetensors", "config.json"
    places = (directory_of(name, each, revision, cache) for each in members)
    return pdkv.WeightsSample.of_files(next((each for each in places if each != name), name))


def _dummy_sample() -> pdkv.WeightsSample:
    """Engines that make up their weights, as for a benchmark, all count as having the same."""
    import torch

    sample = pdkv.WeightsSample()
    list(sample.watch([("dummy weights", torch.empty(0, device="cpu"))]))
    return sample


def watch_loads(model: Any, sample: Callable[[], pdkv.WeightsSample]) -> None:
    """From now on, whatever passes through `model.load_weights` also goes into `sample()`.

    That method gets whole tensors under the checkpoint's names, before they are fused or sharded.
    """
    load_weights = model.load_weights

    @functools.wraps(load_weights)
    def watched(weights: Iterable[tuple[str, Any]], *args: Any, **kwargs: Any) -> Any:
        passing = sample().watch(weights)
        try:
            # A model that is given a list may go through it twice.
            given = list(passing) if isinstance(weights, Collection) else passing
            return load_weights(given, *args, **kwargs)
        except BaseException:
            sample().forget()  # there is no telling which of the tensors were written
            raise

    model.load_weights = watched


class WeightsNaming:
    """Chooses the text that stands for an engine's weights in `identity=`.

    The operator's name for the weights comes first, then their sample, and then the engine's own
    weight version. Where the operator gives names, a version that comes with an update is the next
    one. A name or a version holds only for the weights that it was given to, so one that is left in
    place across an update cannot pass the new weights off as the old. If none of the three will do,
    the text is one that no other engine has, and so no KV moves.
    """

    def __init__(self, settings: pdkv.Settings, sample: pdkv.WeightsSample) -> None:
        self._settings = settings
        self._given = settings.weights_name()
        self._given_to = sample.name
        self._version = ""
        self._version_of: str | None = None
        self._unreadable = pdkv.WeightsSample().name  # stands in while `weights_file` is unreadable
        self._last: str | None = None

    def set_version(self, version: str, sample: pdkv.WeightsSample) -> None:
        """The engine was told that the weights which it holds now have this version."""
        self._version = version
        self._version_of = sample.name

    def name(self, sample: pdkv.WeightsSample) -> str:
        """A new name in `weights_file` is given to the weights of the first call that reads it."""
        try:
            name, problem = self._choose(sample), _NO_NAME
        except pdkv.InvalidArgumentError as error:
            name, problem = self._unreadable, str(error)
        if name != self._last:
            self._last = name
            if name == self._unreadable or (name == sample.name and not sample.known):
                log.error("no KV is moved until the weights have a name: %s", problem)
            else:
                log.info("the weights are known as %r", name)
        return name

    def _choose(self, sample: pdkv.WeightsSample) -> str:
        given = self._settings.weights_name()
        if given != self._given:
            self._given = given
            self._given_to = sample.name
        if given and self._given_to == sample.name:
            return given
        if self._version and self._version_of == sample.name and (given or not sample.known):
            return self._version
        return f"{given}, updated to {sample.name}" if given and sample.known else sample.name
