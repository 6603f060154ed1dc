"""These tests need vLLM. `scripts/test vllm` runs them in environments that have it."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("vllm") else ["*.py"]


@pytest.fixture
def engine(keep):
    """`engine(role)` starts vLLM's scheduler around a stand-in for the model."""
    from tests.vllm.modelless import Engine

    return lambda role, **options: keep(Engine(role, **options))


@pytest.fixture
def prompt(engine):
    return engine("producer")


@pytest.fixture
def decode(engine):
    return engine("consumer")
