"""Each check of the bare library runs on the NPU's own lines, and notices the fault it is for."""

import contextlib
import enum

import pytest

import pdkv.sim
from pdkv import Status
from pdkv.sim import BlocksCacheKey, Fault, LLMDataDist, LLMException, inject, transfers
from pdkv.sim.transfers import CacheManager
from pdkv.tools.doctor.contract import CHECKS
from tests.tools.doctor import stand_in_host
from tests.tools.doctor.planting import ON_A_CPU, assert_finds, check, refuse, wrap


def drops_the_last_block(pull, manager, key, cache, src, dst, **keywords):
    if len(src) > 1:
        pull(manager, key, cache, src[:-1], dst[:-1], **keywords)


def starts_at_the_first_layer(pull, *args, src_layer_range, **keywords):
    pull(*args, src_layer_range=range(len(src_layer_range)), **keywords)


def reads_cache_0_for_an_unknown_id(pull, manager, key, *args, **keywords):
    try:
        pull(manager, key, *args, **keywords)
    except LLMException:
        pull(manager, BlocksCacheKey(key.cluster_id, 0), *args, **keywords)


def compares_the_shapes(match, link, model_id, local, *args):
    if link.by_model[model_id].entry.stride != local.entry.stride:
        refuse(Status.PARAM_INVALID)
    return match(link, model_id, local, *args)


def skips_the_short_run(plan, *args):
    return plan(*args)[:-1]


def counts_each_view(register, manager, *args, **keywords):
    if sum(len(each.addresses) for each in manager._instance.table.entries()) >= 240:
        refuse()
    return register(manager, *args, **keywords)


def hides_its_errors(call, *args, **keywords):
    with contextlib.suppress(LLMException):
        call(*args, **keywords)


def keeps_the_link(unlink, *args, **keywords):
    return Status.SUCCESS, [Status.SUCCESS]


def fails_the_whole_batch(link, instance, clusters, timeout):
    overall, codes = link(instance, clusters, timeout)
    return overall, [overall] * len(codes)


def forgets_that_it_was_linked(link, instance, clusters, timeout):
    instance.unlink_clusters(clusters, timeout, force=True)
    return link(instance, clusters, timeout)


def cannot_unlink(unlink, *args, **keywords):
    return Status.UNLINK_FAILED, [Status.UNLINK_FAILED]


PULL, REGISTER = (CacheManager, "pull_blocks"), (CacheManager, "register_blocks_cache")
LINK, UNLINK = (LLMDataDist, "link_clusters"), (LLMDataDist, "unlink_clusters")
MATCH, RAGGED, INIT = (transfers, "_match"), (transfers, "_plan_ragged"), (LLMDataDist, "init")
FAULTS = {
    "scattered_blocks_arrive_and_nothing_else_changes": (PULL, drops_the_last_block),
    "layer_ranges_select_single_tensors": (PULL, starts_at_the_first_layer),
    "the_model_id_names_the_source_cache": (PULL, reads_cache_0_for_an_unknown_id),
    "the_destination_alone_sets_the_size_of_a_block": (MATCH, compares_the_shapes),
    "the_last_run_from_a_ragged_source_is_cut_short": (RAGGED, skips_the_short_run),
    "registered_memory_takes_other_shapes_even_after_linking": (MATCH, compares_the_shapes),
    "another_shape_adds_no_address": (REGISTER, counts_each_view),
    "a_refused_pull_writes_nothing_and_spares_the_link": (PULL, hides_its_errors),
    "a_link_is_made_again_only_after_a_forced_unlink": (UNLINK, keeps_the_link),
    "a_failed_link_leaves_the_rest_of_its_batch": (LINK, fails_the_whole_batch),
    "a_restarted_side_can_be_linked_again": (LINK, forgets_that_it_was_linked),
    "a_listen_port_in_use_fails_init": (INIT, hides_its_errors),
    "a_killed_peer_does_not_hang_the_reader": (UNLINK, cannot_unlink),
}


@pytest.mark.parametrize("name", [name for name in CHECKS if name != "a_codes_value_is_its_status"])
def test_a_library_that_breaks_one_term_of_the_contract(monkeypatch, name):
    stand_in_host.install(monkeypatch)
    assert_finds(check(name), "ok")
    call, fault = FAULTS[name]
    wrap(monkeypatch, *call, fault)
    answer = check(name)
    assert answer.verdict == "FAIL" and (" gave " in answer.found or "planted" in answer.found)


def test_a_library_with_other_codes(monkeypatch):
    codes = {name: code.value for name, code in pdkv.sim.LLMStatusCode.__members__.items()}
    changed = enum.Enum("LLMStatusCode", codes | {"LLM_TIMEOUT": 77})
    monkeypatch.setitem(vars(pdkv.sim), "LLMStatusCode", changed)
    assert_finds(check("a_codes_value_is_its_status", ON_A_CPU), "FAIL", "gave 77")
    answer = check("codes_that_the_source_never_returns", ON_A_CPU)
    assert_finds(answer, "warn", "unknown to pdkv: LLM_TIMEOUT")


@pytest.mark.parametrize(
    "name",
    [
        "a_finer_view_of_registered_memory",
        "overlapping_registrations",
        "memory_that_is_not_aligned",
        "one_address_over_the_limit",
    ],
)
def test_a_library_that_takes_odd_memory_and_then_moves_wrong_bytes(monkeypatch, name):
    stand_in_host.install(monkeypatch)
    monkeypatch.setattr("pdkv.sim.table._check_limits", lambda *_: None)
    assert_finds(check(name), "note", "pulls the right bytes")
    wrap(monkeypatch, *PULL, drops_the_last_block)
    assert_finds(check(name), "warn", "wrong bytes")


@pytest.mark.parametrize("name", ["direct_pull", "share_of_the_link"])
def test_no_speed_is_reported_for_a_link_that_flips_bits(name):
    with inject(Fault("pull", flip=True)):
        answer = check(name, ON_A_CPU)
    pull = answer.facts["pulls"][-1]  # a new link's sample may, rarely, have found the bit first
    assert answer.verdict == "FAIL" and (pull["wrong_bytes"] or pull["verify_mismatches"])
