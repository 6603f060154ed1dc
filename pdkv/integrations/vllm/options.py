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
_MLAPO_TOKENS = 1024  # a decode engine with no larger batches drops the weights for prefill


def settings_of(config: Any) -> pdkv.Settings:
    extra = config.kv_transfer_config.kv_connector_extra_config
    _local_prefill(config)
    given = {key: extra[key] for key in extra.keys() - _ASCEND_KEYS - {_LOCAL_PREFILL}}
    return pdkv.Settings.load(**given)


def with_endpoints(settings: pdkv.Settings, config: Any) -> pdkv.Settings:
    """A worker's settings, with its Ascend 950's endpoint file, which vllm-ascend has read."""
    options, text = settings.backend_options, os.environ.get("ASCEND_LOCAL_COMM_RES", "")
    if options.keys() & {"local_comm_res", "llm.LocalCommRes"}:
        return settings
    # The key cannot be seen under MultiConnector. A variable that an operator has set for another
    # library holds only a version, and must not change which peers this engine can link to.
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
    if not (isinstance(endpoints, dict) and endpoints.keys() - {"version"}):
        return settings
    options = {"transfer_backend": "hixl", "local_comm_res": text, **options}
    return dataclasses.replace(settings, backend_options=options)


def why_no_prefill(config: Any) -> str | None:
    """Why a prefill would kill or hang this decode engine, if it would."""
    if (allowed := _local_prefill(config)) is not None:
        return None if allowed else f"{_LOCAL_PREFILL} is false"
    ascend, model = config.additional_config or {}, config.model_config
    scheduling = ascend | (ascend.get("scheduler_config") or {})
    if _is_on(scheduling.get("recompute_scheduler_enable")):
        return "recompute_scheduler_enable is set"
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
    given = config.kv_transfer_config.kv_connector_extra_config.get(_LOCAL_PREFILL)
    text = "auto" if given is None else str(given).strip().lower()
    if text not in ("auto", "true", "false"):
        raise pdkv.InvalidArgumentError(
            f"{_LOCAL_PREFILL} must be true, false or 'auto', but it is {given!r}"
        )
    return None if text == "auto" else text == "true"
