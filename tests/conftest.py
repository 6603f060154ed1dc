import contextlib
import os
import signal

import pytest

# A shell ignores Ctrl-C in its background jobs, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PDKV_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def keep():
    """`keep(agent)` returns it, and closes it when the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
