import contextlib
import os

import pytest


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PDKV_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def keep():
    """`keep(agent)` returns it, and closes it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
