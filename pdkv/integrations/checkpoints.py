"""Which model an engine runs: its configuration and its weights, as parts of `identity=`.

KV may move only between engines that would compute the same KV. A model's path or served name does
not settle that: the same weights lie under different paths, and a trainer replaces the weights of a
running engine. So a connector compares the model's config.json, and a `pdkv.WeightsSample` that
starts from the checkpoint's files and then follows every tensor that the engine loads.
"""

import functools
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

import pdkv

log = logging.getLogger("pdkv")

# Keys of a model's configuration that change no KV, or that a connector compares in another way.
_IGNORED_KEYS = {
    "_name_or_path",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "head_dtype",
    "max_model_len",
    "max_position_embeddings",
    "num_nextn_predict_layers",
    "pad_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}

_WHY_NO_NAME = (
    "pdkv could not read them, or they changed in a way that it cannot follow; give the engine a "
    "weight version for them, or put a new name in the file that PDKV_WEIGHTS_FILE points to"
)


def directory_of(name: str, member: str, revision: str | None = None, cache: Any = None) -> str:
    """The local directory of a model or adapter that is given by its path or its name on the hub.

    A name is looked up in the hub's local `cache`, by the file `member`; no server is asked. A
    path, or a name that is not in the cache, is returned as it is.
    """
    if os.path.exists(os.path.expanduser(name)):
        return name
    try:
        found = try_to_load_from_cache(name, member, cache, revision)
    except ValueError:  # it is not a valid name on the hub either
        return name
    return os.path.dirname(found) if isinstance(found, str) else name


def read_json(name: str, member: str, revision: str | None) -> Any:
    """One of a model's files, such as config.json. None if it cannot be read."""
    try:
        return json.loads(Path(directory_of(name, member, revision), member).read_bytes())
    except (OSError, ValueError):
        return None


def as_text(value: object) -> str:
    """A value as text that is the same in every process. A function is written as its name."""
    return json.dumps(value, sort_keys=True, default=lambda v: getattr(v, "__qualname__", str(v)))


def kv_relevant(fields: Any) -> Any:
    """A model's configuration, or overrides of it, without the keys that are not compared."""
    if not isinstance(fields, dict):
        return fields
    return {key: kv_relevant(value) for key, value in fields.items() if key not in _IGNORED_KEYS}


def kv_relevant_overrides(overrides: Any, stored: Mapping[str, Any] | None) -> Any:
    """Those of an operator's overrides that change the `stored` configuration, and matter to KV.

    vLLM also takes a function for its overrides, which is returned as it is.
    """
    if stored and isinstance(overrides, dict):
        overrides = {key: value for key, value in overrides.items() if stored.get(key) != value}
    return kv_relevant(overrides)


def scaled_ropes(text_config: Any) -> dict[str, dict[str, Any]]:
    """The parameters of each kind of scaled RoPE that a model uses, by kind, such as "yarn".

    Each connector decides which kinds depend on a length, since the engines compute them in
    different ways.
    """
    given = getattr(text_config, "rope_parameters", None)
    given = given or getattr(text_config, "rope_scaling", None) or {}
    # A model with several types of layer may have one set of parameters for each type.
    by_layer_type = [each for each in given.values() if isinstance(each, dict)]
    scaled = {}
    for parameters in by_layer_type or [given]:
        kind = parameters.get("rope_type", parameters.get("type"))
        if kind not in (None, "default"):
            scaled[kind] = parameters
    return scaled


def unmatched_name() -> str:
    """A new name for weights that are not known. No other engine's weights have it."""
    return pdkv.WeightsSample().name


def sample_tensors(named_tensors: Iterable[tuple[str, Any]]) -> pdkv.WeightsSample:
    sample = pdkv.WeightsSample()
    for _ in sample.watch(named_tensors):
        pass
    return sample


def sample_checkpoint(
    name: str, revision: str | None, cache: Any, load_format: str
) -> pdkv.WeightsSample:
    """A sample of the files of a model that is given by its path or its name on the hub."""
    if load_format == "dummy":
        import torch

        # Engines that make up their weights, as for a benchmark, all count as having the same.
        return sample_tensors([("dummy weights", torch.empty(0, device="cpu"))])
    for member in ("model.safetensors.index.json", "model.safetensors", "config.json"):
        directory = directory_of(name, member, revision, cache)
        if directory != name:
            return pdkv.WeightsSample.of_files(directory)
    return pdkv.WeightsSample.of_files(name)


def watch_loads(model: Any, sample: Callable[[], pdkv.WeightsSample]) -> None:
    """From now on, whatever passes through `model.load_weights` also goes into `sample()`.

    That method gets whole tensors under the checkpoint's names, before they are fused or sharded.
    """
    load_weights = model.load_weights

    @functools.wraps(load_weights)
    def watched(weights: Iterable[tuple[str, Any]], *args: Any, **kwargs: Any) -> Any:
        passing: Iterable[tuple[str, Any]] = sample().watch(weights)
        try:
            if isinstance(weights, Collection):
                passing = list(passing)  # a model that is given a list may go through it twice
            return load_weights(passing, *args, **kwargs)
        except BaseException:
            sample().forget()  # there is no telling which of the tensors were written
            raise

    model.load_weights = watched


class WeightsNaming:
    """Chooses the text that stands for an engine's weights in `identity=`.

    There are three candidates: the name that the operator has given in pdkv's settings, the name of
    the weights' sample, and the engine's own weight version. They count in that order, except that
    on an engine with an operator's name, a version comes before the sample.

    A name or a version holds only for the weights that it was given to, so one that is left in
    place across an update cannot pass the new weights off as the old. If no candidate will do, the
    text is one that no other engine has, and so no KV moves.
    """

    def __init__(self, settings: pdkv.Settings, sample: pdkv.WeightsSample) -> None:
        self._settings = settings
        self._given = settings.weights_name()
        self._given_to = sample.name
        self._version = ""
        self._version_of: str | None = None
        self._unreadable = unmatched_name()  # stands in while `weights_file` is unreadable
        self._last_logged: str | None = None

    def set_version(self, version: str, sample: pdkv.WeightsSample) -> None:
        """The engine was told that the weights which it holds now have this version."""
        self._version = version
        self._version_of = sample.name

    def name(self, sample: pdkv.WeightsSample, *, quiet: bool = False) -> str:
        """The text for the weights that the engine holds now, whose sample this is.

        If `weights_file` has a new name, that name is hereby given to these weights. A change
        is logged by the first call that is not `quiet`.
        """
        problem = _WHY_NO_NAME
        try:
            name = self._choose(sample)
        except pdkv.InvalidArgumentError as error:
            name = self._unreadable
            problem = str(error)
        if name != self._last_logged and not quiet:
            self._last_logged = name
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
        if given and sample.known:
            return f"{given}, updated to {sample.name}"
        return sample.name
