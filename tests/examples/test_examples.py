import re
import sys

import pytest

from tests import ROOT
from tests.cli.commands import run


def test_two_processes(tmp_path):
    lines = run(sys.executable, ROOT / "examples/two_processes.py", cwd=tmp_path).splitlines()
    assert sorted(lines) == [
        "decode: 40 tokens; blocks 0 to 2 hold [7.0, 3.0, 9.0]",
        "prompt: req-1 was pulled; blocks [7, 3, 9] are free",
    ]


@pytest.mark.timeout(600)
def test_three_failures_each_end_in_the_tokens_of_one_process(tmp_path):
    story = run(sys.executable, ROOT / "examples/recovery.py", cwd=tmp_path)
    _, unlinked, short, dry = story.split("\n\n")
    assert "NOT_YET_LINK -> link" in unlinked
    assert "DEVICE_OUT_OF_MEMORY -> incremental" in short
    assert "NO_FREE_BLOCK -> recompute" in dry
    counts = [tuple(map(int, pair)) for pair in re.findall(r"loaded (\d+).*computed (\d+)", story)]
    total = counts[0][0]
    assert counts == [(total, 0), (total, 0), (32, total - 32)]
    assert story.count("the same 32 tokens") == 3
