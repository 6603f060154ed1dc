import os
import subprocess
import sys

import pytest

from tests import ROOT


@pytest.mark.timeout(900)
def test_a_wheel_built_from_the_sdist_runs_the_demo_from_another_directory(tmp_path):
    def run(*command, cwd=tmp_path):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    def succeed(*command):
        done = run(*command)
        assert done.returncode == 0, done.stdout + done.stderr

    succeed(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # by way of the sdist
    succeed(sys.executable, "-m", "venv", "venv")
    scripts = tmp_path / "venv" / "bin"
    succeed(scripts / "pip", "install", *(tmp_path / "dist").glob("*.whl"))
    succeed(scripts / "pdkv", "demo")

    in_checkout = run(scripts / "python", "-c", "import pdkv", cwd=ROOT)
    assert "ImportError" in in_checkout.stderr
    assert "pip install -e" in in_checkout.stderr
