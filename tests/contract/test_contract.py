import importlib.util

import pytest

from pdkv import PdkvError
from pdkv.cli.doctor.contract import CHECKS, run_check
from pdkv.cli.doctor.library import Subject

FIRST = next(iter(CHECKS))


@pytest.mark.parametrize("name", CHECKS)
def test_the_simulator_keeps_the_contract(name):
    run_check(name, Subject("pdkv.sim"))


@pytest.mark.parametrize("name", CHECKS)
def test_the_real_library_keeps_the_contract(name):
    if not all(map(importlib.util.find_spec, ["llm_datadist", "torch_npu"])):
        pytest.skip("needs CANN and torch-npu")
    if importlib.import_module("torch_npu").npu.device_count() < 2:
        pytest.skip("needs two NPUs")
    run_check(name, Subject("llm_datadist", ["npu:0", "npu:1"]))


def test_a_library_that_loses_a_block_fails():
    with pytest.raises(PdkvError, match="counting wrong bytes gave 16384, not 0"):
        run_check(FIRST, Subject("tests.contract.careless"))


def test_any_exception_of_the_library_is_reported_with_its_words():
    with pytest.raises(PdkvError, match="No module named 'no_such_library'"):
        run_check(FIRST, Subject("no_such_library"))
