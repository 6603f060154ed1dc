"""The last release, which this one must work with: its recorded formats, and its own code."""

import fcntl
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import ROOT

COMMIT = "50ba518"
RECORDED = Path(__file__).parent


def install(commit=COMMIT):
    """Build a commit from git history, once, and give the directory that it is in."""
    target = ROOT / "build" / f"released-{commit}-{sys.implementation.cache_tag}"
    target.mkdir(parents=True, exist_ok=True)
    with open(target / "installed", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        if not stamp.seek(0, 2):
            with tempfile.TemporaryDirectory() as source:
                archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
                subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
                pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
                subprocess.run([*pip, "--target", target, source], check=True)
            stamp.write(commit)
    return target
