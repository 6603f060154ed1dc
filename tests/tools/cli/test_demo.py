import os
import re
import signal
import sys

import pytest

from tests.tools.cli.commands import PDKV, SMOLLM, children_of, is_running, run, started

DECISIONS = [
    "LINK_BUSY -> retry",
    "LINK_BUSY -> retry",
    "DEVICE_OUT_OF_MEMORY -> incremental",
    "TIMEOUT -> relink",
    "TIMEOUT -> relink",
    "TIMEOUT -> recompute",
]
# The first read waits, so that a test can act while the demo runs.
SLOW = {"PDKV_SIM_FAULTS": "pull:delay=1.5,times=1"}


def test_it_shows_a_retry_an_incremental_pull_and_a_partial_recompute(tmp_path):
    story = run(*PDKV, "demo", cwd=tmp_path)
    assert len(set(re.findall(r"pid (\d+)", story))) == 2
    assert re.findall(r"\w+ -> \w+", story) == DECISIONS
    assert re.findall(r"(\d+) of 256 tokens loaded", story) == ["256", "256", "256", "128"]
    assert "recompute range(128, 256)" in story
    assert story.count("33,554,432 loaded bytes are right") == 3
    assert story.count("16,777,216 loaded bytes are right") == 1


def test_a_pull_that_fails_unplanned_fails_the_demo():
    errors = run(*PDKV, "demo", env={"PDKV_SIM_FAULTS": "pull:KV_CACHE_NOT_EXIST"}, code=1)
    assert "KV_CACHE_NOT_EXIST" in errors


@pytest.mark.parametrize("ending", ["ctrl-c", "the child dies"])
def test_it_leaves_no_process_behind(ending):
    with started(*PDKV, "demo", env=SLOW) as demo:
        (child,) = children_of(demo, 1)
        assert any("pulling blocks" in line for line in demo.stdout)
        if ending == "ctrl-c":
            os.killpg(demo.pid, signal.SIGINT)
        else:
            child.kill()
        _, errors = demo.communicate()
    assert demo.returncode == 1 and "Traceback" not in errors and not is_running(child)
    assert (
        "Aborted!" if ending == "ctrl-c" else f"prompt process (pid {child.pid}) died"
    ) in errors


@pytest.mark.timeout(600)
def test_a_real_model_answers_the_users_prompt_through_every_fault():
    asked = "--model", SMOLLM, "--prompt", "What is the capital of France?"
    story = run(*PDKV, "demo", *asked, env={"PDKV_SIM_COPIER": "torch"})
    assert story.count(" staged wave(s)") == 4 and "direct" not in story
    assert re.findall(r"\w+ -> \w+", story) == DECISIONS
    assert story.count("Paris") >= 4
    assert story.count("all 32 greedy tokens equal those of one process alone") == 4


def test_a_missing_library_is_named_with_its_extra():
    without = "import sys; sys.modules['torch'] = None; from pdkv.tools.cli import main; main()"
    errors = run(sys.executable, "-c", without, "demo", "--model", SMOLLM, code=2)
    assert "torch cannot be imported" in errors and ".[model]" in errors


def test_a_prompt_needs_a_model():
    assert "--prompt needs --model" in run(*PDKV, "demo", "--prompt", "Hello", code=2)
