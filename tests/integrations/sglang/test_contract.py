"""All that SGLang may ask of a backend has been decided on. No server runs.

When one of these fails after an upgrade of SGLang, read what the new name does. Then implement it
or refuse it, and add it to docs/sglang-options.md, or to `NEVER_NEEDED` with the reason.
"""

import inspect
import re
from fnmatch import fnmatchcase
from types import SimpleNamespace

import msgspec
import pytest
from sglang.srt.arg_groups.fields.disagg import Disagg
from sglang.srt.arg_groups.fields.memory import Memory
from sglang.srt.arg_groups.fields.parallel import Parallel
from sglang.srt.disaggregation.base import conn as base
from sglang.srt.environ import EnvField, envs

import pdkv
from pdkv.integrations.sglang import hooks, options
from pdkv.integrations.sglang.transfer import Poll
from tests import ROOT
from tests.integrations.sglang import contract
from tests.integrations.sglang.backend.ranks import Receiving, Sending, Server

PAGE = (ROOT / "docs/sglang-options.md").read_text()

# What SGLang's schedulers use on some backends, and why they do not need it of ours
NEVER_NEEDED = {
    "a prefill server is always known, and is said to have one engine": [
        "try_ensure_parallel_info",
        "_ensure_prefill_recompute_executor",
    ],
    "release is not deferred": [
        "bootstrap_infos",
        "clear_deferred_abort_state",
        "ensure_abort_notified",
        "is_abort_release_safe",
    ],
    "SGLang's staging is refused": [
        "_prefetch_staging_reqs",
        "_staging_handler",
        "enable_staging",
        "set_kv_buffer_tensors",
        "transfer_infos",
    ],
    "the policy prefill_complete is refused": ["conclude_state"],
    "only used on SGLang's own classes": [
        "attn_cp_rank",
        "attn_cp_size",
        "awaits_dequeued_chunk",
        "decode_pulls_last_pp_stage",
        "is_hybrid_mla_backend",
        "request_status",
        "send_counts",
        "set_draft_kv_tensors",
    ],
    "without the first, SGLang gives page numbers that are on the host already": [
        "supports_host_tensor_indices",
        "enable_all_cp_ranks_for_transfer",
        "filters_shard_indices_after_copy",
        "kv_shard_size",
    ],
    "without it, the decode server stores the prompt's KV in an external store too": [
        "prefill_info"
    ],
    "looked up for a line of the log, on an object that need not be a sender": ["req"],
}


@pytest.fixture(scope="module")
def ours():
    """Real objects, since some attributes exist only on those."""
    with Server("prefill") as prefill, Server("decode") as decode:
        sender, receiver = Sending(prefill, 1).ranks[0], Receiving(decode, prefill, 1).ranks[0]
        yield {
            "manager": [prefill.sides[0], decode.sides[0]],
            "sender": [sender],
            "receiver": [receiver],
            "poller": [sender],  # a receiver is only polled
            "bootstrap_server": [hooks._NoBootstrapServer("127.0.0.1", 0)],
        }


BASES = {
    "manager": base.BaseKVManager,
    "sender": base.BaseKVSender,
    "receiver": base.BaseKVReceiver,
    "bootstrap_server": base.BaseKVBootstrapServer,
}


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_sglang_has_no_other_base_class():
    assert {name for name in vars(base) if name.startswith("Base")} == {
        each.__name__ for each in BASES.values()
    }


@pytest.mark.parametrize("kind", BASES)
def test_every_member_of_a_base_class_is_there_with_the_same_parameters(ours, kind):
    theirs = BASES[kind]
    for each in ours[kind]:
        made_by_sglang = hooks._Unstarted if kind == "manager" else type(each)
        assert parameters(made_by_sglang.__init__) == parameters(theirs.__init__)
        for name in {*dir(theirs), *inspect.get_annotations(theirs)}:
            if name.startswith("_"):
                continue
            assert hasattr(each, name), f"{type(each).__name__} lacks {name}"
            if inspect.isfunction(method := getattr(theirs, name, None)):
                assert parameters(getattr(each, name)) == parameters(method), name


def test_the_answers_to_a_poll_are_sglang_s():
    theirs = {name.lower(): value for name, value in vars(base.KVPoll).items() if name[0] != "_"}
    assert {each.name.replace("_", "").lower(): each.value for each in Poll} == theirs


def test_all_else_that_the_schedulers_use_is_there_or_is_never_needed(ours):
    lacking = {
        name
        for kind, name in contract.attributes_used()
        if not any(hasattr(each, name) for each in ours[kind])
    }
    assert lacking == {name for names in NEVER_NEEDED.values() for name in names}


def names_in(section=""):
    """The names in the manual, or in one of its sections."""
    text = PAGE.partition(f"\n## {section}\n")[2].partition("\n## ")[0] if section else PAGE
    return re.findall(r"`((?:--|[A-Z])[\w*-]+)`", text)


def missing(names, patterns):
    return sorted(name for name in names if not any(fnmatchcase(name, x) for x in patterns))


def flag(option):
    return "--" + option.replace("_", "-")


def all_options():
    declared = (path.read_text() for path in (contract.SOURCE / "arg_groups/fields").glob("*.py"))
    return {name for text in declared for name in re.findall(r"^    (\w+): ", text, re.MULTILINE)}


def test_the_manual_decides_on_every_option():
    every = all_options()
    bearing = {*Disagg.__struct_fields__, *(contract.options_read() & every)}
    bearing |= {name for name in every if re.search(r"disagg|(^|_)pd(_|$)", name)}
    assert {"disaggregation_enable_kv_checksum", "load_balance_method"} <= bearing
    assert missing(map(flag, bearing), names_in()) == []
    plain = [name for name in names_in() if name.startswith("--") and "*" not in name]
    assert missing(plain, list(map(flag, every))) == [], "SGLang no longer has these"


def test_the_manual_decides_on_every_variable():
    declared = [name for name, each in vars(type(envs)).items() if isinstance(each, EnvField)]
    bearing = contract.variables_read() | {x for x in declared if re.search("DISAGG|_PD_", x)}
    assert {"ASCEND_MF_STORE_URL", "SGLANG_ENABLE_PP_PD_PREFILL_EARLY_SEND"} <= bearing
    assert missing(bearing, names_in()) == []
    assert set(options.WITHOUT_EFFECT) <= set(names_in("Without effect"))


def sglang_options(mode, **given):
    """SGLang's own sets of options, at their defaults but for those that are given."""
    sets = {"disagg": Disagg(disaggregation_mode=mode), "parallel": Parallel(), "memory": Memory()}
    for name, value in given.items():
        (at,) = [at for at, each in sets.items() if name in each.__struct_fields__]
        sets[at] = msgspec.structs.replace(sets[at], **{name: value})
    return sets


REFUSED = {
    "dcp_size": 2,
    "attn_cp_size": 2,
    "cp_kv_layout": "any",
    "enable_kv_cache_sharding": True,
    "enable_dsa_cache_layer_split": True,
    "enable_hisparse": True,
    "disaggregation_decode_host_receive_threshold": 0.5,
    "enable_unified_memory": True,
    "disaggregation_decode_allocation_policy": "prefill_complete",
    "disaggregation_ib_device": "mlx5_0",
}


def test_what_the_manual_calls_refused_is_refused_by_name(monkeypatch):
    options.check_options(sglang_options("decode"), envs)
    options.check_options(sglang_options("prefill", attn_cp_size=4, pp_size=4, dp_size=2), envs)
    refused = set()

    def is_refused(name, **given):
        with pytest.raises(pdkv.InvalidArgumentError, match=f"leave out {name}$"):
            options.check_options(sglang_options("decode", **given), envs)
        refused.add(name)

    for name, value in REFUSED.items():
        is_refused(flag(name), **{name: value})
    is_refused("--enable-prefill-cp", enable_cp_tp_group_sharing=True)
    for name in filter(str.isupper, names_in("Refused at start-up")):
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            is_refused(name)
    assert refused | {"--enable-cp-tp-group-sharing"} == set(names_in("Refused at start-up"))


def test_a_server_that_may_switch_is_refused_what_either_role_is(monkeypatch):
    switching = {"enable_pd_role_switch": True}
    for mode in options.BOTH:
        options.check_options(sglang_options(mode, dp_size=2, **switching), envs)
    why = "since with --enable-pd-role-switch this may be a decode server"
    with pytest.raises(pdkv.InvalidArgumentError, match=f"leave out --attn-cp-size, {why}"):
        options.check_options(sglang_options("prefill", attn_cp_size=2, **switching), envs)
    monkeypatch.setenv("SGLANG_NPU_ENABLE_SPARSE_KV_OFFLOAD", "1")
    with pytest.raises(pdkv.InvalidArgumentError, match=f"SPARSE_KV_OFFLOAD, {why}"):
        options.check_options(sglang_options("prefill", **switching), envs)


@pytest.mark.parametrize(("switches", "verify"), [(False, "off"), (True, "all")])
def test_a_prefill_server_that_may_switch_heeds_the_flag_for_checksums(
    monkeypatch, switches, verify
):
    monkeypatch.setenv("PDKV_VERIFY", "off")
    given = {"disaggregation_enable_kv_checksum": True, "enable_pd_role_switch": switches}
    assert options.settings_for(sglang_options("prefill", **given)["disagg"], envs).verify == verify


def test_a_variable_without_effect_is_named_in_the_log(monkeypatch, caplog):
    monkeypatch.setenv("ASCEND_MF_STORE_URL", "tcp://127.0.0.1:24670")
    options.log_variables_without_effect()
    assert "ASCEND_MF_STORE_URL has no effect" in caplog.text


@pytest.mark.parametrize(("policy", "max_hold"), [("{}", 1500), ('{"max_hold": 50}', 50)])
def test_an_offer_lasts_as_long_as_sglang_s_timeouts_allow(monkeypatch, policy, max_hold):
    monkeypatch.setenv("PDKV_POLICY", policy)
    monkeypatch.setenv("SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT", "1200")
    disagg = SimpleNamespace(disaggregation_enable_kv_checksum=False)
    assert options.settings_for(disagg, envs).policy.max_hold == max_hold
