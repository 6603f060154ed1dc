import socket

import pytest

from tests.sides import Decode, Prompt


@pytest.fixture
def prompt(keep):
    return keep(Prompt())


@pytest.fixture
def decode(keep):
    return keep(Decode())


@pytest.fixture
def vacant(keep):
    """A loopback address of ours that refuses connections."""
    port = keep(socket.socket())
    port.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{port.getsockname()[1]}"
