"""The hooks on SGLang's ways to change weights. Each tells `Weights` what happened.

SGLang updates in two layers. The scheduler's updater gets a request on every rank, and hands it to
a runner's updater for each model that the request selects: the target, and any drafts. A hook on
the outer layer starts a new epoch, and one on the inner layer tells whether the sample saw all
writes.
"""

from collections.abc import Callable
from typing import Any

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.sglang.weights import Weights

SCHEDULER_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_RUNNER_UPDATER = "model_executor.model_runner_components.weight_updater.WeightUpdater"

# Methods of the scheduler's updater
_UPDATES = (
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "begin_weight_update",
    "end_weight_update",
)
# Methods of a runner's updater that always go through the model's `load_weights`
_LOADS = ("update_weights_from_disk", "load_weights_from_distributed", "update_weights_from_ipc")
# The formats in which `update_weights_from_tensor` does so. "direct" and a user's loader do not.
_THROUGH_LOAD_WEIGHTS = (None, "flattened_bucket")

Function = Callable[..., Any]


def hooks(features: Callable[[], Any]) -> dict[str, Function]:
    """The hooks, by the method that each wraps.

    A hook gets the `Weights`, the original method, and then that method's arguments. `features`
    gives SGLang's set of options of that name.
    """

    def release(weights: Weights, original: Function, updater: Any, request: Any) -> Any:
        """Releasing the weights' memory loses their values, unless they have a backup."""
        result = original(updater, request)
        discards = updater.memory_saver_adapter.enabled and not features().enable_weights_cpu_backup
        if discards and "weights" in updater.offload_tags:
            weights.update(weights.forget)
        return result

    return {
        **{f"{SCHEDULER_UPDATER}.{name}": _update for name in _UPDATES},
        f"{SCHEDULER_UPDATER}.plugin_weight_update": _update_through_platform,
        f"{SCHEDULER_UPDATER}.check_weights": _check,
        f"{SCHEDULER_UPDATER}.release_memory_occupation": release,
        **{f"{_RUNNER_UPDATER}.{name}": _load for name in _LOADS},
        f"{_RUNNER_UPDATER}.update_weights_from_tensor": _load_tensors,
        f"{_RUNNER_UPDATER}.begin_weight_update": _begin_session,
        f"{_RUNNER_UPDATER}.end_weight_update": _end_session,
        "managers.scheduler.Scheduler.record_weight_version_change": _set_version,
    }


def refuse_other_updates(scheduler_updater: type) -> None:
    """Refuse a release that has a way to update weights for which there is no hook here."""
    for name in dir(scheduler_updater):
        if name.startswith("update_weights") and name not in _UPDATES:
            raise unsupported(
                f"this release's {name}, which would change the weights unseen",
                "use a release of SGLang that docs/sglang.md names",
            )


def _update(weights: Weights, original: Function, updater: Any, request: Any) -> Any:
    return weights.update(lambda: original(updater, request))


def _update_through_platform(
    weights: Weights, original: Function, updater: Any, request: Any
) -> Any:
    """A platform's transport hands its tensors to `load_weights`, or else writes them itself."""

    def update() -> Any:
        result = original(updater, request)
        if not any(result.received_tensor_counts):
            weights.forget()
        return result

    return weights.update(update)


def _check(weights: Weights, original: Function, updater: Any, request: Any) -> Any:
    """One of the checker's actions fills the weights with noise."""
    if request.action == "reset_tensors":
        weights.update(weights.forget)
    return original(updater, request)


def _load(weights: Weights, original: Function, updater: Any, *args: Any, **kwargs: Any) -> Any:
    model = updater.get_model()
    return weights.load(model, lambda: original(updater, *args, **kwargs), watched=True)


def _load_tensors(
    weights: Weights,
    original: Function,
    updater: Any,
    named_tensors: Any,
    load_format: str | None = None,
) -> Any:
    return weights.load(
        updater.get_model(),
        lambda: original(updater, named_tensors, load_format),
        watched=load_format in _THROUGH_LOAD_WEIGHTS,
    )


def _begin_session(weights: Weights, original: Function, updater: Any) -> None:
    weights.begin_session(updater.get_model())
    original(updater)


def _end_session(weights: Weights, original: Function, updater: Any, *, run_post_load: bool) -> Any:
    """`run_post_load` says that SGLang loaded nothing, so the trainer wrote to memory itself."""
    error = original(updater, run_post_load=run_post_load)
    weights.end_session(updater.get_model(), seen=error is None and not run_post_load)
    return error


def _set_version(
    weights: Weights, original: Function, scheduler: Any, new_version: str | None
) -> None:
    original(scheduler, new_version)
    weights.set_version(new_version)
