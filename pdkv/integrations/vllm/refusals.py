"""How PdkvConnector refuses an engine at start-up."""

import pdkv

NO_HYBRID_MANAGER = "--disable-hybrid-kv-cache-manager"


def unsupported(what: str, remedy: str) -> pdkv.InvalidArgumentError:
    return pdkv.InvalidArgumentError(
        f"PdkvConnector does not support {what}; {remedy}", status=pdkv.Status.FEATURE_NOT_ENABLED
    )
