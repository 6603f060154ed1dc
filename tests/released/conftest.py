import pytest

from tests.released import install
from tests.remote import Remote


@pytest.fixture(scope="session")
def installed():
    return install()


@pytest.fixture
def old(keep, installed):
    """`old(kind, ...)` starts an agent of the last release."""
    return lambda *args, **settings: keep(Remote(*args, installed=installed, **settings))


@pytest.fixture
def new(keep):
    return lambda kind, *args, **settings: keep(kind(*args, **settings))


@pytest.fixture(params=["old prompt side", "old decode side"])
def sides(request, old, new):
    """What starts the prompt side's agents, and what starts the decode side's."""
    return (old, new) if request.param == "old prompt side" else (new, old)
