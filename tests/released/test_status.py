"""The operator's commands over a fleet that is half upgraded."""

import pytest

import pdkv
from tests.observe.tools import Monitor, run
from tests.released.agents import Decode, Prompt
from tests.sides import health


def test_status_and_the_monitor_tell_the_two_releases_apart(keep, old, new):
    prompt, decode = old(Prompt), new(Decode, weights="v1")
    code, output = run("status", prompt.address, decode.address)
    assert code == 0
    assert f"pdkv 0.1.0, with features: none\n  weights not named: {prompt.address}\n" in output
    assert f"\n  weights v1: {decode.address}\n" in output
    monitor = keep(Monitor(prompt, decode))
    assert monitor.reasons("/ready") == (200, [None, None])
    builds = {name[1:] for name in monitor.samples() if name[0] == "pdkv_build_info"}
    assert builds == {("0", "0.1.0", ""), ("1", pdkv.__version__, "v1")}


def test_an_old_prompt_engine_of_another_model_is_told_nothing_new(old, new):
    prompt, decode = old(Prompt, {"model": "a"}), new(Decode, {"model": "b"})
    with pytest.raises(pdkv.LinkError, match="CACHE_INCOMPATIBLE"):
        decode.link([prompt.address])
    assert health(decode) == "peer_incompatible"
    prompt.check_health()
