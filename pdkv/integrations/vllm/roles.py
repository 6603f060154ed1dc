"""What an engine does with KV, from its `kv_role` and the settings for chats.

| role        | offers             | pulls                    |
|-------------|--------------------|--------------------------|
| kv_producer | prefills           |                          |
|   for chats | prefills           | the start of a prompt    |
| kv_consumer |                    | prefills                 |
|   for chats | finished requests  | prefills                 |
| kv_both     | prefills           | both                     |
|   for chats | both               | both                     |
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import pdkv

# These have NixlConnector's names and defaults, so that its configurations and proxies carry over.
_CHATS = "bidirectional_kv_xfer"
_KEEP_SECONDS = "decoder_kv_blocks_ttl"
_LEAST_REUSED = "kv_recompute_threshold"
KEYS = {_CHATS, _KEEP_SECONDS, _LEAST_REUSED}


@dataclass(frozen=True, kw_only=True)
class Role:
    prefills: bool  # it offers the KV of a request with `do_remote_decode`
    decodes: bool  # it pulls that of a request with `do_remote_prefill`
    reuses: bool  # a prefill may start from the KV that its ticket names
    least_reused: float  # it computes fewer tokens than so many, and does not pull them
    keep_seconds: float  # for which a finished request stays on offer; 0 if it does not

    @classmethod
    def of(cls, config: Any) -> "Role":
        transfer = config.kv_transfer_config
        extra = transfer.kv_connector_extra_config
        prefills, decodes = transfer.is_kv_producer, transfer.is_kv_consumer
        chats = _flag(extra, _CHATS)
        keep_seconds = _amount(extra, _KEEP_SECONDS, "seconds", default=480)
        return cls(
            prefills=prefills,
            decodes=decodes,
            reuses=prefills and (decodes or chats),
            least_reused=_amount(extra, _LEAST_REUSED, "tokens", default=64),
            keep_seconds=keep_seconds if decodes and chats else 0,
        )

    def keeping_nothing(self) -> "Role":
        return replace(self, keep_seconds=0)

    @property
    def offers(self) -> bool:
        return self.prefills or self.keep_seconds > 0

    @property
    def pulls(self) -> bool:
        return self.decodes or self.reuses

    @property
    def name(self) -> str:
        """As pdkv's tools show it."""
        if self.prefills and self.decodes:
            return "both"
        return "prompt" if self.prefills else "decode"


def _flag(extra: dict[str, Any], key: str) -> bool:
    given = extra.get(key)
    text = "false" if given is None else str(given).strip().lower()
    if text not in ("true", "false"):
        raise pdkv.InvalidArgumentError(f"{key} must be true or false, but it is {given!r}")
    return text == "true"


def _amount(extra: dict[str, Any], key: str, unit: str, *, default: float) -> float:
    given = extra.get(key)
    try:
        amount = default if given is None else float(str(given))
    except ValueError:
        amount = math.nan
    if not 0 <= amount < math.inf:
        raise pdkv.InvalidArgumentError(
            f"{key} must be a number of {unit}, 0 or more, but it is {given!r}"
        )
    return amount
