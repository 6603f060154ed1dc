"""The connector's settings, and what it must know of vllm-ascend's."""

import dataclasses
import json
import logging
import os
from typing import Any

import pdkv

log = logging.getLogger("pdkv")

_ENDPOINT_FILES = "ascend_local_comm_res_path"
# vllm-ascend reads these from the connector's extra config, whichever connector that is.
_ASCEND_KEYS = {_ENDPOINT_FILES, "use_ascend_direct", "prefill", "decode"}
_LOCAL_PREFILL = "local_prefill"
# With MLAPO, vllm-ascend's fused MLA operator, a decode engine whose batches have at most so many
# tokens frees the weights that a prefill needs.
_MLAPO_TOKENS = 1024


def settings_of(config: Any) -> pdkv.Settings:
    """pdkv's settings, from `kv_connector_extra_config` and the environment."""
    _local_prefill(config)  # so that a bad value stops an engine of either role
    extra = config.kv_transfer_config.kv_connector_extra_config
    given = {key: extra[key] for key in extra.keys() - _ASCEND_KEYS - {_LOCAL_PREFILL}}
    return pdkv.Settings.load(**given)


def with_endpoints(settings: pdkv.Settings, config: Any) -> pdkv.Settings:
    """A worker's settings, with its device's network endpoints if that is an Ascend 950.

    vllm-ascend reads the device's endpoint file, and puts its text into ASCEND_LOCAL_COMM_RES. That
    variable decides here and not the key that names the files, since under MultiConnector the key
    is in the outer connector's config.
    """
    if settings.backend_options.keys() & {"local_comm_res", "llm.LocalCommRes"}:
        return settings
    text = os.environ.get("ASCEND_LOCAL_COMM_RES", "")
    if _ENDPOINT_FILES in config.kv_transfer_config.kv_connector_extra_config and not text:
        log.warning(
            "%s is set, but vllm-ascend has read no endpoint file; it does so only on an Ascend "
            "950, and only for the outermost connector",
            _ENDPOINT_FILES,
        )
    try:
        endpoints = json.loads(text or "{}")
    except ValueError as error:
        raise pdkv.InvalidArgumentError(f"ASCEND_LOCAL_COMM_RES is not JSON: {error}") from None
    # An operator may have set the variable for another library, with only a version in it. That
    # must not switch the backend, which decides what peers this engine can link to.
    if not (isinstance(endpoints, dict) and endpoints.keys() - {"version"}):
        return settings
    options = {"transfer_backend": "hixl", "local_comm_res": text, **settings.backend_options}
    return dataclasses.replace(settings, backend_options=options)


@dataclasses.dataclass(frozen=True)
class PrefillLimits:
    """How a decode engine keeps from prefilling. The defaults are for an engine that may prefill.

    On many of vllm-ascend's decode engines, a prefill kills the worker or hangs the service. There
    it is better to wait longer for a pull, and to fail a request whose KV has not come.
    """

    most_tokens: int | None = None  # a request that has more tokens left to run fails
    pull_timeout: float | None = None  # replaces the policy's


def prefill_limits(config: Any, policy: pdkv.Policy, *, recomputes: bool) -> PrefillLimits:
    """A decode engine's limits. This also logs them, and warns of a failure policy that fits badly.

    `recomputes` says whether vLLM computes the tokens that a load has left out.
    """
    cause = why_no_prefill(config)
    if not cause:
        if not recomputes:
            log.warning(
                "a pull that fails will fail its request, unless the outermost object of "
                '--kv-transfer-config has "kv_load_failure_policy": "recompute"; under '
                "MultiConnector, only that one counts"
            )
        return PrefillLimits()
    timeout = max(policy.pull_timeout, policy.max_hold)
    if recomputes:
        log.warning(
            'this engine must not prefill, since %s, but "kv_load_failure_policy": "recompute" '
            'defeats that: it prefills whatever is not loaded. Use "fail" in the outermost object '
            'of --kv-transfer-config, or set "local_prefill": true if a prefill is safe here',
            cause,
        )
        return PrefillLimits(pull_timeout=timeout)
    log.info(
        "this engine must not prefill, since %s; so a pull may take %g s, and a request whose KV "
        "is not loaded fails",
        cause,
        timeout,
    )
    drafted = getattr(config.speculative_config, "num_speculative_tokens", 0)
    return PrefillLimits(most_tokens=1 + drafted, pull_timeout=timeout)


def why_no_prefill(config: Any) -> str | None:
    """Why a prefill would kill or hang this decode engine, if it would."""
    allowed = _local_prefill(config)
    if allowed is not None:
        return None if allowed else f"{_LOCAL_PREFILL} is false"
    ascend = config.additional_config or {}
    scheduling = ascend | (ascend.get("scheduler_config") or {})
    if _is_on(scheduling.get("recompute_scheduler_enable")):
        return "recompute_scheduler_enable is set"
    model = config.model_config
    on_npu = config.device_config.device_type == "npu" or model.quantization == "ascend"
    if (
        on_npu
        and model.use_mla
        and model.quantization
        and config.scheduler_config.max_num_batched_tokens <= _MLAPO_TOKENS
        and _is_on(ascend.get("enable_mlapo", os.environ.get("VLLM_ASCEND_ENABLE_MLAPO", True)))
        and not _is_on(ascend.get("mlapo_keep_prefill_weights"))
    ):
        return "MLAPO drops the weights for prefill"
    return None


def _is_on(flag: object) -> bool:
    return str(flag).strip().lower() in ("true", "1", "yes", "on")


def _local_prefill(config: Any) -> bool | None:
    """Whether the operator allows this engine to prefill. None leaves that to the connector."""
    given = config.kv_transfer_config.kv_connector_extra_config.get(_LOCAL_PREFILL)
    text = "auto" if given is None else str(given).strip().lower()
    if text not in ("auto", "true", "false"):
        raise pdkv.InvalidArgumentError(
            f"{_LOCAL_PREFILL} must be true, false or 'auto', but it is {given!r}"
        )
    return None if text == "auto" else text == "true"
