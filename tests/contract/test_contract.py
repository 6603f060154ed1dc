import importlib.util

import pytest

from pdkv.backend.contract import CHECKS, run_check, run_checks

FIRST = next(iter(CHECKS))


@pytest.mark.parametrize("name", CHECKS)
def test_the_simulator_keeps_the_contract(name):
    assert run_check(name, "pdkv.sim") == (name, True, "")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", CHECKS)
def test_the_real_library_keeps_the_contract(name):
    if not all(map(importlib.util.find_spec, ["llm_datadist", "torch_npu"])):
        pytest.skip("needs CANN and torch-npu")
    if importlib.import_module("torch_npu").npu.device_count() < 2:
        pytest.skip("needs two NPUs")
    assert run_check(name, "llm_datadist", ["npu:0", "npu:1"]) == (name, True, "")


def test_a_library_that_loses_a_block_fails():
    verdict = next(run_checks("tests.contract.careless"))
    assert verdict == (FIRST, False, "counting wrong bytes gave 16384, not 0")


def test_a_missing_library_is_a_verdict_and_not_an_exception():
    verdict = run_check(FIRST, "no_such_library")
    assert not verdict.passed
    assert "No module named 'no_such_library'" in verdict.detail
