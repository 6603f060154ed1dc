"""Runs the project's commands and scripts as a user does, and watches their processes."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.engines import eventually

PDKV = [sys.executable, "-m", "pdkv"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ESTABLISHED = "01"


@contextlib.contextmanager
def started(*command, env=None, cwd=None):
    """In a process group of its own, as at a terminal. It is killed if it outlasts the block."""
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env=os.environ | {"COLUMNS": "200"} | (env or {}),
        start_new_session=True,
        # A shell's background job ignores SIGINT, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*command, code=0, **where):
    """Its standard output; or if it is meant to fail, its errors."""
    with started(*command, **where) as process:
        out, err = process.communicate()
    assert process.returncode == code, out + err
    assert "Traceback" not in err, err
    return err if code else out


def children_of(process, count):
    """Wait for that many children that host an object."""

    def found():
        assert process.poll() is None, process.communicate()
        hosts = []
        for child in psutil.Process(process.pid).children():
            with contextlib.suppress(psutil.Error):
                if "rig.child" in " ".join(child.cmdline()):
                    hosts.append(child)
        return len(hosts) >= count and sorted(hosts, key=psutil.Process.create_time)

    return eventually(found, seconds=100)


def is_running(child):
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_links(child):
    """psutil would look for its connections in our network namespace, and not in its own."""
    folder, held = Path(f"/proc/{child.pid}"), set()
    for descriptor in (folder / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    rows = map(str.split, (folder / "net/tcp").read_text().splitlines())
    return any(row[3] == _ESTABLISHED and f"socket:[{row[9]}]" in held for row in rows)
