"""The connector's settings, and what it must know of vllm-ascend's."""

import dataclasses
import json
import logging
import os
from typing import Any

import pdkv
from pdkv.integrations.refusals import unsupported
from pdkv.integrations.vllm import roles, versions
from pdkv.integrations.vllm.ranks import drafted_tokens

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
# With any of these above 1, vllm-ascend's ranks can take only steps of a decode's shape.
_FINE_GRAINED_TP = ("oproj", "mlp", "shared_expert", "gproj", "qkv_iproj")


def settings_of(config: Any) -> pdkv.Settings:
    """pdkv's settings, from `kv_connector_extra_config` and the environment."""
    for key in _SWITCHES:
        _switch(config, key)  # so that a bad value stops an engine of either role
    extra = config.kv_transfer_config.kv_connector_extra_config
    given = {key: extra[key] for key in extra.keys() - _ASCEND_KEYS - _SWITCHES - roles.KEYS}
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
    gets_later_turns: bool = False  # with no prefill, and may leave them to a prompt engine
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
    config: Any, role: roles.Role, policy: pdkv.Policy, *, recomputes: bool, has_nz_order: bool
) -> PrefillLimits:
    """An engine's limits. This also logs them, and warns of a failure policy that fits badly.

    `recomputes` says whether vLLM's failure policy is to compute what a load has left out.
    """
    if not role.decodes:
        return PrefillLimits(policy=policy, computes_rest=True)
    cause = why_no_prefill(config)
    if has_nz_order:
        cause = "its cache is in the NZ order, which only a decode step writes"
    if cause and role.prefills:
        what = f"kv_role 'kv_both' on an engine that must not prefill, since {cause}"
        raise unsupported(what, "change that, or use 'kv_consumer'")
    if has_nz_order:
        _refuse_prefills(config, recomputes=recomputes)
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
    gets_later_turns = _appends(config)
    if gets_later_turns:
        log.warning(
            "append-prefill is enabled, but this engine must not prefill, since %s; so its proxy "
            "will send a chat's later turns through a prompt engine too",
            cause,
        )
    return PrefillLimits(
        policy=policy,
        computes_rest=False,
        most_tokens=1 + drafted_tokens(config),
        sends_back=sends_back,
        gets_later_turns=gets_later_turns,
        waits_long=True,
    )


def _refuse_prefills(config: Any, *, recomputes: bool) -> None:
    """vllm-ascend's prefill ignores the NZ order, so on such a cache it would answer wrongly."""
    where = "on a decode engine with enable_kv_nz, C8 or int8 FA, which cannot prefill"
    if recomputes:
        raise unsupported(f'"kv_load_failure_policy": "recompute" {where}', 'use "fail"')
    if _switch(config, _LOCAL_PREFILL):
        raise unsupported(f'"{_LOCAL_PREFILL}": true {where}', "leave that out")
    if _appends(config):
        raise unsupported(f"append-prefill {where}", "turn decoder_append_prefill_enable off")


def why_no_prefill(config: Any) -> str | None:
    """Why a prefill would kill or hang this decode engine, if it would."""
    allowed = _switch(config, _LOCAL_PREFILL)
    if allowed is not None:
        return None if allowed else f"{_LOCAL_PREFILL} is false"
    if _has_recompute_scheduler(config):
        if not _appends(config):
            return "recompute_scheduler_enable is set"
        if feature := _decode_only_feature(config):
            return f"recompute_scheduler_enable is set, with {feature}"
    if _mlapo_may_drop_weights(config) and not (_appends(config) and _mlapo_keeps_weights(config)):
        return "MLAPO drops the weights for prefill"
    return None


def _decode_only_feature(config: Any) -> str | None:
    """What rules out a prefill under the recompute scheduler, even with append-prefill.

    With append-prefill, vllm-ascend lets its data-parallel ranks agree on each step's size again,
    so one of them may prefill. These features still count on every step being a decode.
    """
    sizes = (config.additional_config or {}).get("finegrained_tp_config") or {}
    for part in _FINE_GRAINED_TP:
        key = f"{part}_tensor_parallel_size"
        if int(sizes.get(key, 0)) > 1:
            return key
    backend = config.attention_config.backend
    if backend and backend.name == "FLASHMLA_MEGA_ATTN_DSV41":
        return f"the attention backend {backend.name}"
    engram = config.engram_config
    parallel = config.parallel_config
    replicas = parallel.data_parallel_size * parallel.prefill_context_parallel_size
    if engram and replicas > 1 and not engram.dp_shared_memory:
        return "Engram tables that are split over ranks"
    return None


def _mlapo_may_drop_weights(config: Any) -> bool:
    ascend = config.additional_config or {}
    model = config.model_config
    on_npu = config.device_config.device_type == "npu" or model.quantization == "ascend"
    return bool(
        on_npu
        and model.use_mla
        and model.quantization
        and config.scheduler_config.max_num_batched_tokens <= _MLAPO_TOKENS
        and _is_on(ascend.get("enable_mlapo", os.environ.get("VLLM_ASCEND_ENABLE_MLAPO", True)))
        and not _is_on(ascend.get("mlapo_keep_prefill_weights"))
    )


def _mlapo_keeps_weights(config: Any) -> bool:
    """Whether it needs them itself, or is not used, in the releases that have append-prefill."""
    if config.parallel_config.decode_context_parallel_size > 1:
        return True
    if "index_topk" in config.model_config.hf_text_config.to_dict():  # sparse attention
        return True
    return config.device_config.device_type == "npu" and versions.is_ascend_950()


def _has_recompute_scheduler(config: Any) -> bool:
    return _is_on(_scheduling(config).get("recompute_scheduler_enable"))


def _appends(config: Any) -> bool:
    """Whether vllm-ascend's append-prefill is on, by its option or by one of its schedulers."""
    if not versions.since(0, 30):  # those releases of vllm-ascend ignore the option
        return False
    if _is_on(_scheduling(config).get("decoder_append_prefill_enable")):
        return True
    return "DecoderAppendPrefill" in str(config.scheduler_config.scheduler_cls)


def _scheduling(config: Any) -> dict[str, Any]:
    ascend: dict[str, Any] = config.additional_config or {}
    return ascend | (ascend.get("scheduler_config") or {})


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
