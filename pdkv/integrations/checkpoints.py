"""Finds the files of a model that an engine was given by its path or by its name on the hub."""

import os
from typing import Any

from huggingface_hub import try_to_load_from_cache

import pdkv


def directory_of(name: str, member: str, revision: str | None = None, cache: Any = None) -> str:
    """Where a model or adapter lies, if it was given by its name on the hub. It asks no server."""
    if not os.path.exists(os.path.expanduser(name)):
        try:
            if isinstance(found := try_to_load_from_cache(name, member, cache, revision), str):
                return os.path.dirname(found)
        except ValueError:  # not a name on the hub either
            pass
    return name


def sample_model(name: str, revision: str | None, cache: Any, load_format: str) -> str:
    """A name for a model's weights, which is the same wherever its files lie."""
    if load_format == "dummy":
        return "dummy"
    members = "model.safetensors.index.json", "model.safetensors", "config.json"
    places = (directory_of(name, each, revision, cache) for each in members)
    return pdkv.sample_weights(next((each for each in places if each != name), name))
