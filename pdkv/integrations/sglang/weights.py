"""Follows one rank's weights through every way in which SGLang changes them.

Most updates pass through the model's `load_weights`, where the sample sees each tensor. The methods
here deal with those that do not: they make the weights unknown, and then no KV moves until the
weights have a name again.

KV from before an update must not move after it either, and SGLang can keep some: in its prefix
cache, if it is told not to flush that, and in requests that were paused. So every update starts a
new *epoch*. A request belongs to the epoch in which it arrived, shares prefixes only within it, and
fails if the epoch ends before its KV has moved. One that was retracted has no KV, and arrives anew.

A draft model's weights are not compared. The target model checks each token that a draft proposes,
so a draft's KV from other weights costs speed and changes no answer.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import WeightsNaming, sample_tensors, unmatched_name, watch_loads

_NO_VERSION = "default"  # what SGLang has without --weight-version

# Takes this rank's value, waits until every rank of some set has given one, and returns them all.
Gather = Callable[[Any], list[Any]]


class Weights:
    """The name and the epoch of one rank's weights. The hooks in `updates.py` keep them current."""

    def __init__(
        self,
        sample: pdkv.WeightsSample,
        settings: pdkv.Settings,
        gather: Gather,
        model: Any,
        drafts: Sequence[Any] = (),
        version: str | None = None,
    ) -> None:
        self.epoch = 0
        self.cache_namespace = ""  # for the prefix cache's keys in this epoch
        self.on_new_epoch: Callable[[], None] = lambda: None
        self._sample = sample
        self._naming = WeightsNaming(settings, sample)
        self._gather = gather
        self._model = model
        self._drafts = drafts
        self._shared_name = self._sample_shared_with_drafts()
        self._show: Callable[[str], None] = lambda _: None
        self._session: str | None = None  # the weights' name during an update of many requests
        self._session_version: str | None = None
        watch_loads(model, lambda: sample)
        self._agree_with_other_ranks()
        if version != _NO_VERSION:
            self.set_version(version)

    @property
    def name(self) -> str:
        return self._session or self._naming.name(self._sample)

    def show_in(self, show: Callable[[str], None]) -> None:
        """Keep the name in an agent's stats, also while no request comes."""
        self._show = show
        show(self.name)

    def update(self, change: Callable[[], Any]) -> Any:
        """Run something that may change the weights, and start a new epoch. Every rank must."""
        self._show(self.name)  # a name that the operator has given by now is for the old weights
        try:
            result = change()
            self._agree_with_other_ranks()
            return result
        finally:
            # The sample is in the key because servers may share a store of prefixes.
            digest = hashlib.sha256(self._sample.name.encode()).hexdigest()[:16]
            self.epoch += 1
            self.cache_namespace = f"|pdkv-weights={self.epoch}:{digest}"
            self.on_new_epoch()
            self._show(self.name)

    def load(self, model: Any, write: Callable[[], tuple[bool, str]], *, watched: bool) -> Any:
        """Run the part of an update that writes to one model, which is the target or a draft.

        It is `watched` if it writes only through `load_weights`.
        """
        before = self._sample.name
        succeeded = False
        try:
            result = write()
            succeeded = result[0]
            return result
        finally:
            # A load that failed is harmless only if it wrote nothing, or was rolled back.
            seen = watched and (succeeded or self._sample.name == before)
            self._after_writing(model, seen=seen)

    def begin_session(self, model: Any) -> None:
        """An update of many requests begins, and the weights match no others until it ends.

        Meanwhile they are partly new, and a trainer may write to their memory from afar.
        """
        if model is self._model:
            self._session = f"in an update, {unmatched_name()}"

    def end_session(self, model: Any, *, seen: bool) -> None:
        self._after_writing(model, seen=seen)
        if model is self._model:
            version = self._session_version
            self._session = None
            self._session_version = None
            self.set_version(version)

    def set_version(self, version: str | None) -> None:
        """A version that is given during a session is for the weights at the session's end."""
        if version and self._session:
            self._session_version = version
        elif version:
            self._naming.set_version(version, self._sample)
            self._show(self.name)

    def forget(self) -> None:
        self._sample.forget()

    def _after_writing(self, model: Any, *, seen: bool) -> None:
        """Make the weights unknown, unless the sample has `seen` all that was written to them."""
        shared_name = self._sample_shared_with_drafts()
        if model is not self._model:  # a draft, which matters only if it wrote a shared tensor
            seen = shared_name == self._shared_name
        self._shared_name = shared_name
        if not seen:
            self.forget()

    def _sample_shared_with_drafts(self) -> str | None:
        """The name of a sample of the target's tensors that a draft uses too, if there are any.

        A draft often uses the target's own embedding, which an update of the draft may then write.
        """
        theirs = {each.data_ptr() for draft in self._drafts for each in draft.parameters()}
        if not theirs:
            return None
        named = self._model.named_parameters()
        shared = [(name, tensor) for name, tensor in named if tensor.data_ptr() in theirs]
        return sample_tensors(shared).name if shared else None

    def _agree_with_other_ranks(self) -> None:
        """Make the weights unknown on every rank, if the ranks' samples differ.

        A load may fail on one rank alone, and the first rank would still offer for all. This covers
        one stage of a pipeline. Between stages, the names are compared for each request.
        """
        names = self._gather(self._sample.name if self._sample.known else None)
        if len(set(names)) > 1:
            self.forget()
