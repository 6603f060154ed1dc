"""In the scheduler: the name of the weights that the engine's workers hold now."""

import contextlib
import copy
import logging
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import WeightsNaming, sample_checkpoint
from pdkv.integrations.vllm import parameters, versions
from pdkv.integrations.vllm.ranks import draft_of

log = logging.getLogger("pdkv")


def _sample_of(model: Any, load: Any) -> pdkv.WeightsSample:
    name = model.model_weights or model.model
    return sample_checkpoint(name, model.revision, load.download_dir, load.load_format)


class Weights:
    """It asks the workers before and after each RPC, on the scheduler's thread.

    So no step is planned, no offer made and no load accepted between a change and its new name.
    """

    def __init__(self, config: Any, settings: pdkv.Settings) -> None:
        self._sample = _sample_of(config.model_config, config.load_config)
        self._first_sample: pdkv.WeightsSample | None = self._sample  # until the workers have it
        self._naming = WeightsNaming(settings, self._sample)
        self._settings = settings
        self._setting = settings.weights_name()
        self._given: str | None = None
        self._executor: Any = None  # once there has been an RPC
        self._names_by_rank: list[str] = []  # of the workers' samples, when they were last asked
        self._unsettled: str | None = None  # a name that no engine shares, while the weights change
        self._version: str | None = None
        self._version_of = self._sample.name  # the weights that had the last version, or the first
        self._version_follows_a_change = False
        self._draft: str | None = None
        draft = draft_of(config)
        if draft and draft.model != config.model_config.model and not self._setting:
            sample = _sample_of(draft, config.load_config)
            self._draft = sample.name if sample.known else None  # the model checks every draft

    def parts(self) -> dict[str, str]:
        """The parts of the identity that the weights decide. It follows `weights_file`."""
        name = self._naming.name(self._sample)
        parts = {"weights": self._unsettled or name} | self._version_parts()
        return parts | {"draft_weights": self._draft} if self._draft else parts

    def _version_parts(self) -> dict[str, str]:
        """Two engines compare only the parts that both have.

        So two versions must be equal, and a version for an update that pdkv has seen does not keep
        an engine from a fresh one that has none. But a version for no such update may stand for one
        that pdkv has missed, so that engine matches only those that have a version too.
        """
        if not self._version or self._version_of != self._sample.name:
            return {"has_weight_version": "no"}
        if self._version_follows_a_change:
            return {"weight_version": self._version}
        return {"weight_version": self._version, "has_weight_version": "yes"}

    def has_name(self, name: str) -> bool:
        """False for a name from `parts` that only stands in for one."""
        return not self._unsettled and (self._sample.known or name != self._sample.name)

    def take_given_name(self) -> str | None:
        """The name or version that the operator has given since the last call, if any."""
        with contextlib.suppress(pdkv.InvalidArgumentError):  # `parts` reports it
            if (setting := self._settings.weights_name()) != self._setting:
                self._setting = self._given = setting
        given, self._given = self._given, None
        return given

    def set_version(self, version: str) -> None:
        if not version or version == self._version:
            return  # an old version does not name new weights
        self._version_follows_a_change = self._version_of != self._sample.name
        self._version = self._given = version
        self._version_of = self._sample.name
        self._naming.set_version(version, self._sample)

    def before_rpc(self, executor: Any, method: object) -> None:
        self._executor = executor
        # A worker in this process would otherwise share the sample with the scheduler.
        first, self._first_sample = copy.deepcopy(self._first_sample), None
        self._ask_workers(parameters.begin, _name_of(method), first)

    def after_rpc(self, method: object, *, failed: bool) -> set[int]:
        """Gives the ids of the adapters that the RPC has loaded."""
        findings = self._ask_workers(parameters.end, _name_of(method), failed)
        if method == versions.START_DRAFT and not failed:
            self._draft = None  # one role may train its draft alone
        return self._hear(findings)

    def look(self) -> None:
        """Ask the workers what they hold, in case they have loaded something between RPCs."""
        if self._executor:
            self._hear(self._ask_workers(parameters.look))

    def _hear(self, findings: list[Any]) -> set[int]:
        # After an RPC that failed on several ranks, vLLM may give that one's replies to the next.
        if not (findings and all(isinstance(each, parameters.Finding) for each in findings)):
            log.warning("the weights are not known, since the workers did not say what they hold")
            self._sample = pdkv.WeightsSample()
            self._unsettled = None
            return set()
        samples = [each.sample for each in findings]
        if None in samples:
            self.unsettle()
        else:
            self._unsettled = None
            self._adopt(samples)
        return {number for each in findings for number in each.adapters}

    def unsettle(self) -> None:
        """The weights are changing. They have no name until the workers say that this has ended."""
        if not self._unsettled:
            self._unsettled = pdkv.WeightsSample().name
            log.info("no KV is moved while the weights change")

    def _adopt(self, samples: list[pdkv.WeightsSample]) -> None:
        names = [sample.name for sample in samples]
        if len(set(names)) == 1:
            self._sample = copy.deepcopy(samples[0])
        elif names != self._names_by_rank:
            if all(sample.known for sample in samples):
                log.warning("the weights are not known, since the ranks have loaded other tensors")
            self._sample = pdkv.WeightsSample()
        self._names_by_rank = names

    def _ask_workers(self, function: Any, *args: Any) -> list[Any]:
        """It must not fail the operator's own RPC, which may be what repairs the engine."""
        try:
            return list(self._executor.collective_rpc(function, args=args))
        except Exception as error:
            log.error("the workers cannot be asked about their weights: %r", error)
            return []


def _name_of(method: object) -> str | None:
    """An RPC may also be a function."""
    return method if isinstance(method, str) else None
