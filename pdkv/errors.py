"""The exceptions.

A caller's own mistake raises. A pull that fails because of its peer or its ticket does not: its
PullResult says what went wrong.
"""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from pdkv.status import Status


class PdkvError(Exception):
    """The base of pdkv's exceptions. `status` is the matching return code."""

    status = Status.FAILED

    def __init__(self, message: str, *, status: Status | None = None) -> None:
        super().__init__(message)
        if status is not None:
            self.status = status


class InvalidArgumentError(PdkvError, ValueError):
    """A bad argument or setting. Nothing was changed."""

    status = Status.PARAM_INVALID


class LinkError(PdkvError):
    """Linking failed and was rolled back. `results` has a status for each address."""

    status = Status.LINK_FAILED
    results: dict[str, Status]

    def __init__(
        self,
        message: str,
        *,
        status: Status | None = None,
        results: Mapping[str, Status] | None = None,
    ) -> None:
        super().__init__(message, status=status)
        self.results = dict(results or {})


class PullError(PdkvError):
    """A pull left tokens to recompute. Raised only by `PullResult.raise_for_status`."""


class AgentUnhealthyError(PdkvError):
    """The agent is alive but not ready. `reason` is one word, and `details` is JSON."""

    status = Status.LINK_BUSY
    reason: str
    details: dict[str, Any]

    def __init__(
        self, message: str, *, reason: str = "", details: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.details = dict(details or {})


class AgentSleepingError(AgentUnhealthyError):
    """The agent sleeps until `wake()`."""


class AgentDeadError(PdkvError):
    """The agent is closed, or has failed for good. The message has the root cause."""

    status = Status.ENGINE_FINALIZED


def require(module: str, remedy: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise InvalidArgumentError(
            f"{module} cannot be imported ({error}); {remedy}", status=Status.FEATURE_NOT_ENABLED
        ) from error
