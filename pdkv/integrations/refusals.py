"""The error with which a connector refuses, at start-up, an engine whose KV it cannot move."""

import pdkv


def unsupported(what: str, remedy: str) -> pdkv.InvalidArgumentError:
    return pdkv.InvalidArgumentError(
        f"pdkv's connector does not support {what}; {remedy}",
        status=pdkv.Status.FEATURE_NOT_ENABLED,
    )
