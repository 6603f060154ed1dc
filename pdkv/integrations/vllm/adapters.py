"""In the scheduler: a name for the values of each LoRA adapter that the workers have loaded."""

import os
from dataclasses import dataclass
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import directory_of


@dataclass(frozen=True)
class _Files:
    listing: object  # their names, sizes and times, which are quicker to read than a sample
    sample: str | None


def _listing(path: str) -> object:
    try:
        stats = {each.path: each.stat() for each in os.scandir(os.path.expanduser(path))}
    except (OSError, ValueError):
        return None
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _unknown() -> str:
    """A name that no other engine has."""
    return pdkv.WeightsSample().name


class Adapters:
    def __init__(self) -> None:
        self._files: dict[str, _Files] = {}  # by path
        self._loaded: dict[int, str] = {}  # by id: the sample of its files when it was loaded
        self._unread: dict[int, str] = {}  # by id: those whose values were not in files to be read
        self._nameless: set[int] = set()  # those of them that the operator has yet to name
        self._altered = f"{_unknown()}: its files have changed since it was loaded"

    def name(self, adapter: Any) -> str:
        number, sample = adapter.lora_int_id, self._sample(adapter.lora_path)
        # A request makes the workers load an adapter that they lack, or that is to be reloaded.
        if sample and (adapter.load_inplace or not self._has(number)):
            self.load(adapter)
        if number in self._unread:
            return self._unread[number]
        # A worker reads the files again if it has evicted the adapter, so it may have either.
        if number not in self._loaded or sample not in (None, self._loaded[number]):
            return self._altered
        return self._loaded[number]

    def load(self, adapter: Any) -> None:
        """The workers keep what they have under its id, unless it is to be loaded in place."""
        number = adapter.lora_int_id
        if self._has(number) and not adapter.load_inplace:
            return
        self.remove(number)
        if sample := self._sample(adapter.lora_path):
            self._loaded[number] = sample
        else:
            self.load_unread(number)

    def load_unread(self, number: int) -> None:
        self._unread[number] = _unknown()
        self._nameless.add(number)

    def remove(self, number: int) -> None:
        self._loaded.pop(number, None)
        self._unread.pop(number, None)
        self._nameless.discard(number)

    def give_name(self, name: str) -> None:
        """The operator's new name for the weights also names the adapters that have none."""
        self._unread |= dict.fromkeys(self._nameless, name)
        self._nameless.clear()

    def _has(self, number: int) -> bool:
        return number in self._loaded or number in self._unread

    def _sample(self, given: str) -> str | None:
        """None if its files cannot be read."""
        path = directory_of(given, "adapter_config.json")
        if not (listing := _listing(path)):
            return None
        if path not in self._files or self._files[path].listing != listing:
            sample = pdkv.WeightsSample.of_files(path)
            self._files[path] = _Files(listing, sample.name if sample.known else None)
        return self._files[path].sample
