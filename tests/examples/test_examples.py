import re
import sys

from tests import ROOT
from tests.tools.cli.commands import run


def test_two_processes(tmp_path):
    lines = run(sys.executable, ROOT / "examples/two_processes.py", cwd=tmp_path).splitlines()
    assert sorted(lines) == [
        "decode: 40 tokens; blocks 0 to 2 hold [7.0, 3.0, 9.0]",
        "prompt: req-1 was pulled; blocks [7, 3, 9] are free",
    ]


def test_three_failures_each_end_in_the_right_bytes(tmp_path):
    output = run(sys.executable, ROOT / "examples/recovery.py", cwd=tmp_path)
    unlinked, short, dry = output.strip().split("\n\n")
    assert "NOT_YET_LINK -> link" in unlinked
    assert "DEVICE_OUT_OF_MEMORY -> incremental" in short
    assert "NO_FREE_BLOCK -> recompute" in dry
    counts = [tuple(map(int, pair)) for pair in re.findall(r"loaded (\d+).*computed (\d+)", output)]
    assert counts == [(70, 0), (70, 0), (32, 38)]
    assert output.count("every byte is right") == 3
