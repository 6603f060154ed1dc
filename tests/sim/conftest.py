import functools

import pytest

from pdkv import Status, sim
from tests.sim.nodes import Node

forbidden = functools.cache(sim.transports)


@pytest.fixture(params=["shm", "cma", "tcp"])
def transport(request, monkeypatch):
    if reason := forbidden()[request.param]:
        pytest.skip(reason)
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", request.param)
    return request.param


@pytest.fixture
def node(keep):
    return lambda *args, **keywords: keep(Node(*args, **keywords))


@pytest.fixture
def pair(node):
    """A source and a reader that has linked to it."""
    source, reader = node(source=True), node()
    assert reader.link(source) == [Status.SUCCESS]
    return source, reader
