"""In the scheduler: a text for the values of each LoRA adapter that the workers have loaded.

An adapter's name and id say nothing of its values, and the scheduler never sees its tensors. So it
samples the adapter's files at the moment when the workers load them. If the values did not come
from files that can be read, the text is one that no other engine has, until the operator gives a
name.

Each `adapter` here is one of vLLM's `LoRARequest` objects.
"""

import os
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import directory_of, unmatched_name

_Listing = dict[str, tuple[int, int]]  # each file's size and time of change, by its path


@dataclass(frozen=True)
class _Files:
    """A directory's sample, which is taken again only when the cheaper listing has changed."""

    listing: _Listing
    sample: str | None


def _listing(path: str) -> _Listing:
    try:
        stats = {each.path: each.stat() for each in os.scandir(os.path.expanduser(path))}
    except (OSError, ValueError):
        return {}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


class Adapters:
    def __init__(self) -> None:
        self._files: dict[str, _Files] = {}  # by path
        # An adapter that the workers have is in one of these two, by its id.
        self._sampled: dict[int, str] = {}  # the sample of its files when it was loaded
        self._unknown: dict[int, str] = {}  # the operator's name for it, or an unmatched one
        self._nameless: set[int] = set()  # the unknown ones that the operator has yet to name
        self._altered = f"{unmatched_name()}: its files have changed since it was loaded"

    def values_of(self, adapter: Any) -> str:
        """The text for the values that a request with this adapter will run with."""
        adapter_id = adapter.lora_int_id
        sample = self._sample(adapter.lora_path)
        if sample:
            self.on_load(adapter)  # a request makes the workers load it, as `add_lora` does
        if adapter_id in self._unknown:
            return self._unknown[adapter_id]
        when_loaded = self._sampled.get(adapter_id)
        # A worker that has evicted the adapter reads its files again. So if they have changed,
        # there is no telling whether it has the old values or the new.
        if not when_loaded or (sample and sample != when_loaded):
            return self._altered
        return when_loaded

    def on_load(self, adapter: Any) -> None:
        adapter_id = adapter.lora_int_id
        is_loaded = adapter_id in self._sampled or adapter_id in self._unknown
        if is_loaded and not adapter.load_inplace:
            return  # the workers keep the values that they have under this id
        self.on_removal(adapter_id)
        if sample := self._sample(adapter.lora_path):
            self._sampled[adapter_id] = sample
        else:
            self.on_load_of_unknown_values(adapter_id)

    def on_load_of_unknown_values(self, adapter_id: int) -> None:
        self._unknown[adapter_id] = unmatched_name()
        self._nameless.add(adapter_id)

    def on_removal(self, adapter_id: int) -> None:
        self._sampled.pop(adapter_id, None)
        self._unknown.pop(adapter_id, None)
        self._nameless.discard(adapter_id)

    def give_name(self, name: str) -> None:
        """The operator's new name for the weights also names the adapters that have none."""
        for adapter_id in self._nameless:
            self._unknown[adapter_id] = name
        self._nameless.clear()

    def _sample(self, lora_path: str) -> str | None:
        """The name of a sample of an adapter's present files. None if they cannot be read."""
        path = directory_of(lora_path, "adapter_config.json")
        listing = _listing(path)
        if not listing:
            return None
        if path not in self._files or self._files[path].listing != listing:
            sample = pdkv.WeightsSample.of_files(path)
            self._files[path] = _Files(listing, sample.name if sample.known else None)
        return self._files[path].sample
