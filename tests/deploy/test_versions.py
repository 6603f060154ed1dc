"""An agent of the last release, which speaks protocol 1, and one of this release meet."""

import pytest

import pdkv
from tests.builds import install
from tests.deploy.engines import DecodeEngine, PromptEngine
from tests.engines import eventually
from tests.remote import Remote
from tests.tools.monitor.tools import run

# No timeout can pass while a test runs, so each refusal has come at once.
PATIENT = {"lease": "2h", "policy": {"call_timeout": "1h", "pull_timeout": "2h", "max_hold": "2h"}}
SEEN_BY_NEW = "protocol version differs: 1 there, 2 here"
SEEN_BY_OLD = "protocol version differs: 2 there, 1 here"


@pytest.fixture(autouse=True, params=[None, "open sesame"], ids=["no secret", "a secret"])
def secret(request, monkeypatch):
    if request.param:
        monkeypatch.setenv("PDKV_SECRET", request.param)
        monkeypatch.setenv("PDKV_ALLOW_DIAL", "127.0.0.1")


@pytest.fixture
def old(keep):
    return lambda kind: keep(Remote(kind, "v1", installed=install(), **PATIENT))


@pytest.fixture
def new(keep):
    return lambda kind: keep(kind("v1", **PATIENT))


def test_a_new_decode_side_refuses_an_old_prompt_side(old, new):
    prompt, decode = old(PromptEngine), new(DecodeEngine)
    assert "format version 1, but this release reads 2" in decode.run("req", prompt.run("req"))
    with pytest.raises(pdkv.LinkError, match=f"CACHE_INCOMPATIBLE.*{SEEN_BY_NEW}"):
        decode.link([prompt.address])
    with pytest.raises(pdkv.AgentUnhealthyError, match=SEEN_BY_NEW):
        decode.agent.check_health()
    assert SEEN_BY_NEW in decode.run_by_name("req", prompt.address)
    stats = decode.stats()
    assert stats["refused_tickets"]["version"] == 1 and stats["refused_links"]["version"] == 2


def test_an_old_decode_side_refuses_a_new_prompt_side_which_logs_it(old, new, caplog):
    prompt, decode = new(PromptEngine), old(DecodeEngine)
    assert "format version 2, but this release reads 1" in decode.run("req", prompt.run("req"))
    with pytest.raises(pdkv.LinkError, match=f"CACHE_INCOMPATIBLE.*{SEEN_BY_OLD}"):
        decode.link([prompt.address])
    assert SEEN_BY_OLD in decode.run_by_name("req", prompt.address)
    eventually(lambda: f"refused a peer: {SEEN_BY_NEW}" in caplog.text)
    prompt.agent.check_health()


@pytest.mark.parametrize("command", ["status", "drain"])
def test_a_command_names_the_version_of_an_old_engine(old, command):
    code, output = run(command, "--timeout", "30", old(PromptEngine).address)
    assert code == 1 and SEEN_BY_NEW in output
