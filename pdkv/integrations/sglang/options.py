"""What becomes of SGLang's options and variables that bear on the transfer.

Most need nothing of a backend. docs/sglang-options.md lists them all, and a test keeps that page
complete. Here are those that are refused, that change pdkv's settings, or that have no effect.
"""

import dataclasses
import logging
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import pdkv
from pdkv.integrations.refusals import unsupported

log = logging.getLogger("pdkv")

Roles = tuple[str, ...]  # as --disaggregation-mode names them
PREFILL: Roles = ("prefill",)
DECODE: Roles = ("decode",)
BOTH = PREFILL + DECODE

_SWITCH = "--enable-pd-role-switch"
_MLAPO = "SGLANG_NPU_USE_MLAPO"


def roles_of(disagg: Any) -> Roles:
    """The roles that a server may have in its life."""
    return BOTH if disagg.enable_pd_role_switch else (disagg.disaggregation_mode,)


class Refused(NamedTuple):
    """An option or a variable that a server must not use if it may have one of `roles`."""

    name: str  # an option's in SGLang's code, or a variable's
    what: str
    is_used: Callable[[Any], bool] = bool
    roles: Roles = BOTH

    @property
    def shown(self) -> str:
        return self.name if self.name.isupper() else "--" + self.name.replace("_", "-")


# By the set of options that has them. SGLang refuses some of these too, by the backend's name.
REFUSED_OPTIONS = {
    "disagg": [
        Refused("disaggregation_ib_device", "choosing network cards"),
        Refused(
            "disaggregation_decode_allocation_policy",
            "allocating only after the prefill",
            is_used=lambda policy: policy != "early",
        ),
        Refused(
            "disaggregation_decode_host_receive_threshold",
            "pulling into host memory",
            is_used=lambda threshold: threshold < 1,
            roles=DECODE,
        ),
    ],
    "parallel": [
        Refused(
            "attn_cp_size",
            "context parallelism in a decode server",
            is_used=lambda size: size > 1,
            roles=DECODE,
        ),
        Refused("dcp_size", "decode context parallelism", is_used=lambda size: size > 1),
        Refused("cp_kv_layout", "KV that is split over context ranks"),
        Refused("enable_kv_cache_sharding", "KV that is split over ranks by page"),
        Refused("enable_dsa_cache_layer_split", "KV that is split over context ranks by layer"),
    ],
    "memory": [
        Refused("enable_hisparse", "HiSparse"),
        Refused("enable_unified_memory", "pages that move while they are on offer"),
    ],
}
REFUSED_VARIABLES = [
    Refused("SGLANG_DISAGG_STAGING_BUFFER", "SGLang's staging, since it has its own"),
    Refused("SGLANG_NPU_ENABLE_SPARSE_KV_OFFLOAD", "KV in host memory", roles=DECODE),
]
# These tune a part of SGLang's own backends, which pdkv replaces. The recipes set some of them.
WITHOUT_EFFECT = [
    "ASCEND_MF_*",
    "ENABLE_ASCEND_TRANSFER_WITH_MOONCAKE",
    "SGLANG_DISAGGREGATION_BOOTSTRAP_ENTRY_CLEANUP_INTERVAL",
    "SGLANG_DISAGGREGATION_BOOTSTRAP_LISTEN_BACKLOG",
    "SGLANG_DISAGGREGATION_ENGINE_INIT_TIMEOUT",
    "SGLANG_DISAGGREGATION_HEARTBEAT_*",
    "SGLANG_DISAGGREGATION_MAX_HEADER_VER",
    "SGLANG_DISAGGREGATION_NIXL_*",
    "SGLANG_DISAGGREGATION_QUEUE_SIZE",
    "SGLANG_DISAGGREGATION_ZMQ_*",
    "SGLANG_ENABLE_FAILED_SESSION_PROBE",
    "SGLANG_ENABLE_PP_PD_PREFILL_EARLY_SEND",
    "SGLANG_FAILED_SESSION_*",
]


def check_options(options: dict[str, Any], variables: Any) -> None:
    """Refuse a server that the backend cannot serve. `options` has SGLang's sets of them."""
    roles = roles_of(options["disagg"])
    for name, refused in REFUSED_OPTIONS.items():
        for each in refused:
            _refuse_if_used(each, getattr(options[name], each.name), roles)
    for each in REFUSED_VARIABLES:
        _refuse_if_used(each, getattr(variables, each.name).get(), roles)
    if options["parallel"].enable_cp_tp_group_sharing:  # SGLang sets it by the model
        raise unsupported(
            "context parallelism for a model whose recurrent state is then split over those ranks",
            "leave out --enable-prefill-cp",
        )


def _refuse_if_used(refused: Refused, value: Any, roles: Roles) -> None:
    if set(roles).isdisjoint(refused.roles) or not refused.is_used(value):
        return
    remedy = f"leave out {refused.shown}"
    if roles == BOTH and refused.roles != BOTH:
        remedy += f", since with {_SWITCH} this may be a {refused.roles[0]} server"
    raise unsupported(refused.what, remedy)


def check_switch(disagg: Any, *, has_sparse_mla: bool, has_windows_or_state: bool) -> None:
    """Refuse a server that may switch roles, if SGLang could compute wrongly after a switch."""
    # SGLang builds the prefix cache once. A decode server's may match a prefix whose window or
    # state is gone, since those come with each transfer. A prefill would go on without them. And
    # one that was built for a prefill has not been checked for decoding.
    if has_windows_or_state and disagg.disaggregation_decode_enable_radix_cache:
        raise unsupported(
            "switching roles with a prefix cache for decoding, for a model with windows or state",
            f"leave out --disaggregation-decode-enable-radix-cache or {_SWITCH}",
        )
    # The first decode step may free a weight that only a prefill reads, and nothing loads it again.
    if has_sparse_mla and os.environ.get(_MLAPO, "").lower() in ("1", "true"):
        raise unsupported(
            f"switching roles under {_MLAPO}, with which a decode server frees weights that this "
            "model needs for a prefill",
            f"leave out {_MLAPO} or {_SWITCH}",
        )


def log_variables_without_effect() -> None:
    for name in sorted(os.environ):
        if any(fnmatchcase(name, pattern) for pattern in WITHOUT_EFFECT):
            log.warning("%s has no effect with pdkv; see its docs/sglang-options.md", name)


def settings_for(disagg: Any, variables: Any) -> pdkv.Settings:
    """The settings from the PDKV_* variables, with what SGLang's own options ask for."""
    settings = pdkv.Settings.load()
    if disagg.disaggregation_enable_kv_checksum and "decode" in roles_of(disagg):
        settings = dataclasses.replace(settings, verify="all")
    # An offer waits for its decode server, and then for the prefill.
    longest_wait = (
        variables.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
        + variables.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
    )
    if settings.policy.max_hold == pdkv.Policy().max_hold < longest_wait:
        policy = dataclasses.replace(settings.policy, max_hold=longest_wait)
        settings = dataclasses.replace(settings, policy=policy)
    return settings
