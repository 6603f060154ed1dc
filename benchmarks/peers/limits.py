"""Builds and drives limits.cpp, which times this host's bare copies, with no protocol at all."""

import os
import platform
import subprocess
from pathlib import Path

import click

SOURCE = Path(__file__).parent.parent / "limits.cpp"
VARIANTS = {
    "shm": ("memcpy", "streaming stores"),
    "cma": ("process_vm_readv",),
    "tcp": ("writev", "vmsplice"),
}


def build(folder):
    program = Path(folder) / "limits"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-Wall", "-Wextra", "-pthread"]
    command += ["-march=native"] if platform.machine() == "x86_64" else []
    try:
        subprocess.run([*command, SOURCE, "-o", program], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise click.ClickException(f"the limits need a C++20 compiler: {error}") from None
    return program


class Limit:
    def __init__(self, stack, program, transport, workload):
        sizes = [workload.pool_blocks, workload.pull_blocks, *workload.page_bytes]
        command = [program, transport, *map(str, sizes)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self.sample(threads=1, variant=0, seconds=0.1)

    def sample(self, threads, variant, seconds):
        print(threads, variant, seconds, file=self._process.stdin)
        line = self._process.stdout.readline()
        if not line.endswith("\n"):
            raise click.ClickException(f"the limits ended with code {self._process.wait()}")
        return [float(word) for word in line.split()]
