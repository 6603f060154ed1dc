"""The tests in this folder need vLLM, and `scripts/test vllm` runs them in environments with it.

Those in `mocked/` use stand-ins for vLLM's objects, and run with the rest of the suite.
"""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]


@pytest.fixture
def engine(keep):
    """`engine(role)` starts vLLM's scheduler around a stand-in for the model."""
    from tests.integrations.vllm.modelless import Engine

    return lambda role, **options: keep(Engine(role, **options))


@pytest.fixture
def prompt(engine):
    return engine("producer")


@pytest.fixture
def decode(engine):
    return engine("consumer")
