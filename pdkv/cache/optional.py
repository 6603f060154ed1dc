"""Imports what only some users have installed."""

import importlib
from types import ModuleType

from pdkv.errors import InvalidArgumentError
from pdkv.status import Status


def require(module: str, remedy: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise InvalidArgumentError(
            f"{module} cannot be imported ({error}); {remedy}", status=Status.FEATURE_NOT_ENABLED
        ) from error
