"""Builds of earlier commits, which tests and benchmarks run beside today's code.

A child process on such a build still takes `pdkv.tools` from this checkout.
"""

import fcntl
import subprocess
import sys
import tempfile

from tests import ROOT

RELEASED = "0ca9d32"  # the last release, which speaks protocol 1


def install(commit=RELEASED):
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
