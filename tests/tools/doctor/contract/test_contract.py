import importlib.util

import pytest

from pdkv import PdkvError, Settings, Status
from pdkv.sim.releases import RELEASES
from pdkv.tools.doctor.contract import CHECKS, check_on, run_check
from pdkv.tools.doctor.library import sides
from pdkv.tools.doctor.subject import Subject
from tests.sides import BACKENDS

FIRST, *_, LAST = CHECKS
ABSENT = {("8.5", "hixl"), ("8.5", "hixl_cs"), ("9.0", "hixl_cs")}

OK, INVALID, FAILED = Status.SUCCESS, Status.PARAM_INVALID, Status.FAILED
UNLINKED, ALREADY = Status.NOT_YET_LINK, Status.ALREADY_LINK
RIGHT = 0  # wrong bytes


def answers(backend):
    """What the library's own code gives at each step after the two inits, run on a CPU."""
    refused, stale = (
        (Status.LINK_FAILED, Status.TIMEOUT) if backend == "default" else (FAILED, ALREADY)
    )
    pulled = [OK, RIGHT]
    return {
        "scattered_blocks_arrive_and_nothing_else_changes": [OK, *pulled, *pulled],
        "layer_ranges_select_single_tensors": [OK, *pulled],
        "the_model_id_names_the_source_cache": [OK, *pulled, Status.KV_CACHE_NOT_EXIST],
        "the_destination_alone_sets_the_size_of_a_block": [OK, *pulled],
        "the_last_run_from_a_ragged_source_is_cut_short": [OK, *pulled],
        "registered_memory_takes_other_shapes_even_after_linking": [OK, *pulled, *pulled],
        "another_shape_adds_no_address": [OK, *pulled],
        "a_codes_value_is_its_status": [OK, FAILED, INVALID, UNLINKED, ALREADY, Status.TIMEOUT],
        "a_refused_pull_writes_nothing_and_spares_the_link": (
            [UNLINKED, OK, INVALID, INVALID, INVALID, *pulled]
        ),
        "a_link_is_made_again_only_after_a_forced_unlink": (
            [OK, ALREADY, OK, OK, UNLINKED, OK, *pulled, OK]
        ),
        "a_failed_link_leaves_the_rest_of_its_batch": [[refused, OK], *pulled],
        "a_restarted_side_can_be_linked_again": [OK, *pulled, OK, stale, OK, OK, *pulled],
        "a_listen_port_in_use_fails_init": [FAILED],
        "a_killed_peer_does_not_hang_the_reader": [OK, *pulled, OK, refused],
    }


@pytest.mark.parametrize(
    ("release", "backend"),
    [(r, b) for r in RELEASES for b in BACKENDS if (r, b) not in ABSENT],
)
def test_the_simulator_answers_the_contract_as_the_library_does(monkeypatch, release, backend):
    monkeypatch.setenv("PDKV_SIM_RELEASE", release)
    seen = {}
    with sides(Subject.on_this_host(settings=Settings(backend_options=BACKENDS[backend]))) as pair:
        for name in CHECKS:
            seen[name] = [step.got for step in check_on(name, *pair)[2:]]
            for side in pair if name != LAST else ():  # which kills one
                side.finalize()
    assert seen == answers(backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CHECKS)
def test_the_real_library_keeps_the_contract(name, backend):
    if not all(map(importlib.util.find_spec, ["llm_datadist", "torch_npu"])):
        pytest.skip("needs CANN and torch-npu")
    if importlib.import_module("torch_npu").npu.device_count() < 2:
        pytest.skip("needs two NPUs")
    if backend != "default" and not hasattr(
        importlib.import_module("llm_datadist").LLMConfig, "transfer_backend"
    ):
        pytest.skip("needs CANN 9.0")
    codes = importlib.import_module("llm_datadist").LLMStatusCode
    if backend == "hixl_cs" and not issubclass(codes, int):  # as they are from that release on
        pytest.skip("needs CANN 9.1")
    settings = Settings(backend_options=BACKENDS[backend])
    steps = run_check(name, Subject.on_this_host(["npu:0", "npu:1"], settings))
    # Hardware may give another of the allowed answers, but it must reach every step.
    assert len(steps[2:]) == len(answers(backend)[name])


def test_a_library_that_loses_a_block_fails():
    with pytest.raises(PdkvError, match="counting wrong bytes gave 16384, not 0"):
        run_check(FIRST, Subject.on_this_host(module="tests.tools.doctor.contract.careless"))


def test_any_exception_of_the_library_is_reported_with_its_words():
    with pytest.raises(PdkvError, match="No module named 'no_such_library'"):
        run_check(FIRST, Subject.on_this_host(module="no_such_library"))
