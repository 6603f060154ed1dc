"""In a worker: weights that a sleep has dropped, and whether they have been replaced since.

A sleep of level 2 gives the parameters' memory back, and waking maps new memory in its place. The
sample that names the weights knows nothing of that: it still has a digest for every tensor that was
ever loaded. So it must not speak for the model until the model is whole again.

Clearing the sample would not do. It would then wait for every tensor of the checkpoint, and a
trainer sends only those that the model uses. So the parameters themselves are followed.
"""

from typing import Any

import pdkv
from pdkv.integrations.checkpoints import sample_tensors

Contents = dict[str, str | None]  # a digest of each parameter, by its name


def content_of(parameter: Any) -> str | None:
    return None if parameter.is_meta else sample_tensors([("parameter", parameter)]).name


def contents_of(model: Any) -> Contents:
    named = model.named_parameters(remove_duplicate=False)
    return {name: content_of(each) for name, each in named}


class LostWeights:
    """`name` and `contents` are those of the weights when they were last whole."""

    def __init__(self, name: str, contents: Contents) -> None:
        self.adapters: set[int] = set()  # the ids of those that were lost with them
        self._name = name
        self._contents = contents
        self._unfilled: set[str] = set()
        self._stand_in: pdkv.WeightsSample | None = None
        self._stands_in_for = name

    def on_dropped(self, parameters: set[str]) -> None:
        self._unfilled |= parameters
        self._stand_in = None

    def on_filled(self, parameters: set[str]) -> None:
        self._unfilled -= parameters

    def are_replaced(self, model: Any, sample: pdkv.WeightsSample) -> bool:
        """New weights must have filled every parameter, and the old must be just as they were."""
        if sample.name == self._name:
            return contents_of(model) == self._contents
        return not self._unfilled

    def stand_in(self, sample: pdkv.WeightsSample) -> pdkv.WeightsSample:
        """An unknown sample, which an operator may name. Each change of the weights voids that."""
        if self._stand_in is None or self._stands_in_for != sample.name:
            self._stand_in = pdkv.WeightsSample()
            self._stands_in_for = sample.name
        return self._stand_in
