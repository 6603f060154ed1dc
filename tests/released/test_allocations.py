"""The last release knows no planes, and meets a cache whose allocation is registered once."""

import sys

import pytest

import pdkv.sim
from tests.backend import stand_in_npu
from tests.released.agents import Decode, Prompt
from tests.sides import BLOCKS, INTO, TOKENS


@pytest.fixture(autouse=True)
def npu(monkeypatch):
    """The caches of this process, each in one allocation, pass for an NPU's."""
    monkeypatch.setitem(sys.modules, "llm_datadist", pdkv.sim)
    stand_in_npu.install(monkeypatch)


def load(prompt, decode):
    prompt.prefill("req", BLOCKS, TOKENS)
    return decode.load(prompt.ticket("req", BLOCKS, TOKENS), "req", INTO)


def test_a_released_reader_stages_and_cannot_read_in_place(old, new):
    prompt = new(Prompt)
    assert prompt.cache._layout.planes
    assert load(prompt, old(Decode)) == ("SUCCESS", TOKENS)
    assert load(prompt, old(Decode, path="direct")) == ("CACHE_INCOMPATIBLE", 0)


def test_a_released_prompt_side_is_read_in_place(old, new):
    decode = new(Decode, path="direct")
    assert decode.cache._layout.planes
    assert load(old(Prompt), decode) == ("SUCCESS", TOKENS)
