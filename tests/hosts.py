"""Two hosts. Each is a network namespace, with a wire to the other and to nothing else."""

import contextlib
import shutil
import subprocess

import pytest

from tests.tools.cli.commands import run, started

PROMPT, DECODE = "10.77.0.1", "10.77.0.2"


@contextlib.contextmanager
def two_hosts():
    """The words that run a command on the prompt host, and on the decode host."""
    first = ["unshare", "--map-root-user", "--net"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("it needs unshare, nsenter and ip")
    if subprocess.run([*first, "true"]).returncode:
        pytest.skip("this host forbids user namespaces")
    with contextlib.ExitStack() as stack:

        def make(*unshare):
            holder = stack.enter_context(started(*unshare, "sh", "-c", "echo; exec cat"))
            assert holder.stdout.readline(), holder.stderr.read()
            enter = ["nsenter", f"--target={holder.pid}", "--user", "--net"]
            return [*enter, "--preserve-credentials"], holder.pid

        prompt, _ = make(*first)
        decode, pid = make(*prompt, "unshare", "--net")
        run(*prompt, *f"ip link add wire type veth peer name wire netns {pid}".split())
        for host, address in ((prompt, PROMPT), (decode, DECODE)):
            run(*host, "ip", "address", "add", f"{address}/30", "dev", "wire")
            for device in ("lo", "wire"):
                run(*host, "ip", "link", "set", device, "up")
        yield prompt, decode
