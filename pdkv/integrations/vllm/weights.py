"""In the scheduler: the name of the weights that the engine's workers hold now.

The name starts as a sample of the checkpoint's files. An operator changes weights through an RPC to
the workers, so the workers are asked what they hold around each RPC; `parameters.py` is their side.
That happens on the scheduler's thread. So no step is planned, no offer made and no load accepted
between a change and its new name.
"""

import contextlib
import copy
import logging
from typing import Any

import pdkv
from pdkv.integrations.checkpoints import WeightsNaming, sample_checkpoint, unmatched_name
from pdkv.integrations.vllm import parameters, versions
from pdkv.integrations.vllm.ranks import draft_of

log = logging.getLogger("pdkv")


def _sample_of(model: Any, load: Any) -> pdkv.WeightsSample:
    name = model.model_weights or model.model
    return sample_checkpoint(name, model.revision, load.download_dir, load.load_format)


class Weights:
    def __init__(self, config: Any, settings: pdkv.Settings) -> None:
        self.asleep = False  # the workers have unmapped them, so nothing can read or change them
        self.quiet = False  # the engine has yet to wake fully, so to have no name is no fault
        self._sample = _sample_of(config.model_config, config.load_config)
        self._first_sample: pdkv.WeightsSample | None = self._sample  # until the workers have it
        self._naming = WeightsNaming(settings, self._sample)
        self._settings = settings
        self._name_in_settings = settings.weights_name()
        self._newly_given: str | None = None  # see `take_given_name`
        self._executor: Any = None  # once there has been an RPC
        self._names_by_rank: list[str] = []  # of the workers' samples, when they were last asked
        self._unsettled: str | None = None  # a name that no engine shares, while the weights change
        self._version: str | None = None
        # The weights that were given the last version. At first, those that the engine started
        # with.
        self._version_of = self._sample.name
        self._version_follows_a_change = False
        self._draft: str | None = None
        draft = draft_of(config)
        if draft and draft.model != config.model_config.model and not self._name_in_settings:
            sample = _sample_of(draft, config.load_config)
            # A draft that cannot be read is left out. Its KV can cost speed, but change no answer.
            self._draft = sample.name if sample.known else None

    def parts(self) -> dict[str, str]:
        """The parts of the identity that the weights decide, with `weights_file` as it is now."""
        name = self._naming.name(self._sample, quiet=self.quiet)
        parts = {"weights": self._unsettled or name} | self._version_parts()
        if self._draft:
            parts["draft_weights"] = self._draft
        return parts

    def _version_parts(self) -> dict[str, str]:
        """The parts for vLLM's own weight version. Engines compare only the parts that both have.

        - Two engines that both have a version must have the same.
        - If the version came with an update that pdkv saw, the sample describes the new weights. So
          the engine may also match one that started from those weights, and has no version.
        - If pdkv saw no update, the version may stand for one that it missed. Then the part
          `has_weight_version` keeps the engine from any that has no version.
        """
        if not self._version or self._version_of != self._sample.name:
            return {"has_weight_version": "no"}
        if self._version_follows_a_change:
            return {"weight_version": self._version}
        return {"weight_version": self._version, "has_weight_version": "yes"}

    def can_be_matched(self, name: str) -> bool:
        """False if this name from `parts` is a random one, for weights that are not known."""
        return not self._unsettled and (self._sample.known or name != self._sample.name)

    def take_given_name(self) -> str | None:
        """The name or version that the operator has given since this was last asked, if any."""
        with contextlib.suppress(pdkv.InvalidArgumentError):  # `parts` logs that
            name = self._settings.weights_name()
            if name != self._name_in_settings:
                self._name_in_settings = name
                self._newly_given = name
        given, self._newly_given = self._newly_given, None
        return given

    def set_version(self, version: str) -> None:
        if not version or version == self._version:
            return  # an old version does not name new weights
        self._version_follows_a_change = self._version_of != self._sample.name
        self._version = version
        self._newly_given = version
        self._version_of = self._sample.name
        self._naming.set_version(version, self._sample)

    def before_rpc(self, executor: Any, method: object) -> None:
        self._executor = executor
        self._ask_workers(parameters.begin, _name_of(method), self._take_first_sample())

    def _take_first_sample(self) -> pdkv.WeightsSample | None:
        # It is copied, or a worker in this process would share the sample with the scheduler.
        first = copy.deepcopy(self._first_sample)
        self._first_sample = None
        return first

    def before_sleep(self, executor: Any) -> None:
        if not self.asleep:
            self._executor = executor
            self._ask_workers(parameters.before_sleep, self._take_first_sample())
            self.asleep = True
            self.quiet = True

    def after_wake(self) -> set[int]:
        """Learn whether the sleep has kept the weights. It gives adapters as `after_rpc` does."""
        self.asleep = False
        return self._take_findings(self._ask_workers(parameters.after_wake))

    def after_rpc(self, method: object, *, failed: bool) -> set[int]:
        """Learn what the workers hold now, and give the ids of adapters with unknown values."""
        findings = self._ask_workers(parameters.end, _name_of(method), failed)
        if method == versions.START_DRAFT and not failed:
            self._draft = None  # a trainer may update only one side's draft, so stop comparing it
        return self._take_findings(findings)

    def look(self) -> set[int]:
        """Ask the workers what they hold, in case they have loaded something between RPCs."""
        if self.asleep or not self._executor:
            return set()
        return self._take_findings(self._ask_workers(parameters.look))

    def _take_findings(self, findings: list[Any]) -> set[int]:
        # After an RPC has failed on several ranks, vLLM may hand its leftover replies to the next
        # RPC, so these need not be the answers to our question.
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
            self._unsettled = unmatched_name()
            log.info("no KV is moved while the weights change")

    def _adopt(self, samples: list[pdkv.WeightsSample]) -> None:
        """Take the workers' sample as the engine's, if they all have the same."""
        names = [sample.name for sample in samples]
        if len(set(names)) == 1:
            self._sample = copy.deepcopy(samples[0])
        elif names != self._names_by_rank:
            if all(sample.known for sample in samples):
                log.warning("the weights are not known, since the ranks have loaded other tensors")
            self._sample = pdkv.WeightsSample()
        self._names_by_rank = names

    def _ask_workers(self, function: Any, *args: Any) -> list[Any]:
        """Run the function in every worker. If that fails, there are no answers.

        It does not raise, since that would fail the operator's own RPC, which may be a repair.
        """
        try:
            return list(self._executor.collective_rpc(function, args=args))
        except Exception as error:
            log.error("the workers cannot be asked about their weights: %r", error)
            return []


def _name_of(method: object) -> str | None:
    """The name of an RPC's method. None if the RPC sends a function to run."""
    return method if isinstance(method, str) else None
