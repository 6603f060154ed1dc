"""The connector's settings, and what it must know of vllm-ascend's."""

import dataclasses
import json
import logging
import os
from typing import Any

import pdkv
from pdkv.integrations.refusals import unsupported

log = logging.getLogger("pdkv")

_ENDPOINT_FILES = "ascend_local_comm_res_path"
# vllm-ascend reads these from the connector's extra config, whichever connector that is.
_ASCEND_KEYS = {_ENDPOINT_FILES, "use_ascend_direct", "prefill", "decode"}
_LOCAL_PREFILL = "local_prefill"
_SEND_BACK = "send_back"
_SWITCHES = {_LOCAL_PREFILL, _SEND_BACK}  # the connector's own keys
# With MLAPO, vllm-ascend's fused MLA operator, a decode engine whose batches have at most so many
# tokens frees the weights that a prefill needs.
_MLAPO_TOKENS = 1024


def settings_of(config: Any) -> pdkv.Settings:
    """pdkv's settings, from `kv_connector_extra_config` and the environment."""
    for key in _SWITCHES:
        _switch(config, key)  # so that a bad value stops an engine of either role
    extra = config.kv_transfer_config.kv_connector_extra_config
    given = {key: extra[key] for key in extra.keys() - _ASCEND_KEYS - _SWITCHES}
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefillLimits:
    """What a decode engine does about KV that has not come, and how long it waits for it.

    On many of vllm-ascend's decode engines, a prefill kills the worker or hangs the service. Where
    a pull that fails ends its request, it is better to wait long for the pull.
    """

    policy: pdkv.Policy
    computes_rest: bool  # it computes the tokens that a load has left out
    most_tokens: int | None = None  # a request that has more tokens left to run ends
    sends_back: bool = False  # its proxy takes a request back, to have it prefilled again
    waits_long: bool = False

    @property
    def may_prefill(self) -> bool:
        return self.most_tokens is None

    def timeout(self, ticket: pdkv.Ticket, *, can_send_back: bool) -> float | None:
        """For a pull of this ticket. None leaves it to the policy."""
        if not self.waits_long:
            return None
        seconds = self.policy.max_hold
        if can_send_back:
            # After a stall this long, a prefill on another engine is the better hope.
            seconds = min(seconds, 2 * ticket.lease)
        return max(seconds, self.policy.pull_timeout)


def prefill_limits(
    config: Any, policy: pdkv.Policy, *, recomputes: bool, has_nz_order: bool
) -> PrefillLimits:
    """A decode engine's limits. This also logs them, and warns of a failure policy that fits badly.

    `recomputes` says whether vLLM's failure policy is to compute what a load has left out.
    """
    cause = why_no_prefill(config)
    if has_nz_order:
        _refuse_prefills(config, recomputes=recomputes)
        cause = "its cache is in the NZ order, which only a decode step writes"
    if recomputes:
        if cause:
            log.warning(
                'this engine must not prefill, since %s, but "kv_load_failure_policy": "recompute" '
                'defeats that: it prefills whatever is not loaded. Use "fail" in the outermost '
                'object of --kv-transfer-config, or set "local_prefill": true if a prefill is safe '
                "here",
                cause,
            )
        return PrefillLimits(policy=policy, computes_rest=True, waits_long=bool(cause))
    sends_back = _sends_back(config)
    if not cause:
        if not sends_back:
            log.warning(
                "a pull that fails will fail its request, unless the outermost object of "
                '--kv-transfer-config has "kv_load_failure_policy": "recompute"; under '
                "MultiConnector, only that one counts"
            )
        waits_long = policy.pull_timeout == pdkv.Policy().pull_timeout  # none was chosen
        return PrefillLimits(
            policy=policy, computes_rest=False, sends_back=sends_back, waits_long=waits_long
        )
    if sends_back:
        outcome = "goes back to the proxy if another prefill can mend that, and otherwise fails"
    else:
        outcome = f'fails. Behind vllm-ascend\'s load-balance proxy, set "{_SEND_BACK}": true'
    log.info(
        "this engine must not prefill, since %s; so a request whose KV is not loaded %s",
        cause,
        outcome,
    )
    drafted = getattr(config.speculative_config, "num_speculative_tokens", 0)
    return PrefillLimits(
        policy=policy,
        computes_rest=False,
        most_tokens=1 + drafted,
        sends_back=sends_back,
        waits_long=True,
    )


def _refuse_prefills(config: Any, *, recomputes: bool) -> None:
    """vllm-ascend's prefill ignores the NZ order, so on such a cache it would answer wrongly."""
    where = "on a decode engine with enable_kv_nz, C8 or int8 FA, which cannot prefill"
    if recomputes:
        raise unsupported(f'"kv_load_failure_policy": "recompute" {where}', 'use "fail"')
    if _switch(config, _LOCAL_PREFILL):
        raise unsupported(f'"{_LOCAL_PREFILL}": true {where}', "leave that out")


def why_no_prefill(config: Any) -> str | None:
    """Why a prefill would kill or hang this decode engine, if it would."""
    allowed = _switch(config, _LOCAL_PREFILL)
    if allowed is not None:
        return None if allowed else f"{_LOCAL_PREFILL} is false"
    if _has_recompute_scheduler(config):
        return "recompute_scheduler_enable is set"
    ascend = config.additional_config or {}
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


def _has_recompute_scheduler(config: Any) -> bool:
    ascend = config.additional_config or {}
    scheduling = ascend | (ascend.get("scheduler_config") or {})
    return _is_on(scheduling.get("recompute_scheduler_enable"))


def _sends_back(config: Any) -> bool:
    """vllm-ascend's recompute scheduler needs a proxy that takes requests back, so there is one.

    Any other proxy would pass such an ending on to its client, as an empty answer.
    """
    chosen = _switch(config, _SEND_BACK)
    return _has_recompute_scheduler(config) if chosen is None else chosen


def _is_on(flag: object) -> bool:
    return str(flag).strip().lower() in ("true", "1", "yes", "on")


def _switch(config: Any, key: str) -> bool | None:
    """The operator's choice for one of `_SWITCHES`. None leaves it to the connector."""
    given = config.kv_transfer_config.kv_connector_extra_config.get(key)
    text = "auto" if given is None else str(given).strip().lower()
    if text not in ("auto", "true", "false"):
        raise pdkv.InvalidArgumentError(f"{key} must be true, false or 'auto', but it is {given!r}")
    return None if text == "auto" else text == "true"
