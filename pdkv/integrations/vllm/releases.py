"""Refuses, at start-up, a release of vLLM or vllm-ascend that lacks a name in `required.py`.

A release that is newer than any tested one starts with a warning, if it has all that the newest
tested one has.
"""

import functools
import importlib.metadata
import logging
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.required import NEEDS, Need

log = logging.getLogger("pdkv")

OLDEST = (0, 23)
NEWEST = (0, 36)

_TESTED = f"vLLM {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
_REMEDY = (
    f"use {_TESTED}. For a build from source, set VLLM_VERSION to the release that it is closest to"
)


def check_classes(config: Any, *, in_worker: bool) -> None:
    """Check the release's number, and the names that its modules and classes must have."""
    if versions.release() < OLDEST:
        raise unsupported(f"vLLM {versions.name()}", _REMEDY)
    for purpose, need in applicable():
        if need.in_workers and not in_worker:
            continue
        if need.device not in (None, config.device_config.device_type):
            continue
        try:
            owner = pkgutil.resolve_name(need.owner)
        except (ImportError, AttributeError) as error:
            raise _refusal(need, need.owner.replace(":", "."), purpose) from error
        for name in () if need.in_instances else need.names.split():
            if not _declares(owner, name):
                raise _refusal(need, f"{need.short_owner}.{name}", purpose)
    if versions.release() > NEWEST and not in_worker:
        log.warning(
            "pdkv was tested with %s. vLLM %s has every name that the connector needs, but may "
            "mean something else by one, so compare its answers with a single engine's",
            _TESTED,
            versions.name(),
        )


def check_scheduler(scheduler: Any) -> None:
    """Check a scheduler whose constructor has ended, and a request such as it will get."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    request = Request("probe", [0], SamplingParams(), None)
    _check_instances([scheduler, request])
    _check_instances([scheduler.encoder_cache_manager])


def check_layers(config: Any) -> None:
    """Check a worker's model: its configuration, its layers and their attention backends."""
    layers = list(config.compilation_config.static_forward_context.values())
    backends = [layer.impl for layer in layers if hasattr(layer, "impl")]
    _check_instances([config.model_config, *layers, *backends])


def applicable() -> Iterator[tuple[str, Need]]:
    """The needs that apply to the releases in this process, each with its purpose."""
    for purpose, needs in NEEDS.items():
        for need in needs:
            if need.package not in sys.modules:  # vllm-ascend is not in use
                continue
            release = versions.parse(_version_of(need.package))
            if need.since <= release and (need.before is None or release < need.before):
                yield purpose, need


def _check_instances(instances: list[Any]) -> None:
    # Classes are told by name, since vllm-ascend replaces some of vLLM's with subclasses.
    for purpose, need in applicable():
        for instance in instances if need.in_instances else ():
            if need.short_owner not in (base.__name__ for base in type(instance).__mro__):
                continue
            for name in need.names.split():
                if not hasattr(instance, name):
                    raise _refusal(need, f"{need.short_owner}.{name}", purpose)


def _declares(owner: Any, name: str) -> bool:
    """A dataclass's field is no attribute of the class if it has no default."""
    fields = getattr(owner, "__dataclass_fields__", ())
    return name in fields or getattr(owner, name, None) is not None


def _version_of(package: str) -> str:
    """vllm-ascend is numbered as vLLM is, so vLLM's version stands in if it has no true one.

    A checkout on the path has no version, and a build from a shallow clone has one such as 0.1.
    """
    if package == "vllm":
        return versions.name()
    installed = _installed_version(package)
    if package == "vllm_ascend" and versions.parse(installed) < OLDEST:
        return versions.name()
    return installed


@functools.cache
def _installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "of an unknown version"


def _refusal(need: Need, lacking: str, purpose: str) -> Exception:
    package = {"vllm": "vLLM", "vllm_ascend": "vllm-ascend"}.get(need.package, need.package)
    what = f"{package} {_version_of(need.package)} without {lacking}, through which it {purpose}"
    return unsupported(what, _REMEDY)
