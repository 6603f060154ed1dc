"""Where the peers run: a Python environment and a network namespace, both their own."""

import fcntl
import os
import shutil
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import click

VENV = Path(__file__).resolve().parents[2] / ".venv-peers"
# They are installed without their dependencies, which are for GPUs and for Mooncake's store.
PEERS = ("nixl-cu12==1.5.2", "mooncake-transfer-engine-non-cuda==0.3.13.post1")

_FIRST_NAMESPACE = "BENCHMARK_STARTED_IN"
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def install():
    """Make the peers' environment, which also sees our packages and pdkv. Returns its Python."""
    python = VENV / "bin" / "python"
    stamp = VENV / "installed"
    if Path(sys.prefix).resolve() == VENV:
        return python
    wanted = "\n".join([sys.version, sys.prefix, *PEERS])
    if not stamp.exists() or stamp.read_text() != wanted:
        click.echo(f"Installing the peers into {VENV} ...", err=True)
        venv.create(VENV, clear=True, symlinks=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": VENV}))
        lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
        (packages / "pdkv.pth").write_text("".join(lines))
        for arguments in (["--no-deps", *PEERS], ["matplotlib"]):
            if subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments]).returncode:
                raise click.ClickException("pip failed; --installed runs the peers that are here")
        stamp.write_text(wanted)
    return python


def restart(python):
    """Start this script again with `python`, in a new network namespace if the host allows it."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    allowed = shutil.which("unshare") and not subprocess.run([*unshare, "true"]).returncode
    command = [*(unshare if allowed else []), str(python), *sys.orig_argv[1:]]
    variables = {_FIRST_NAMESPACE: _namespace(), "HF_HUB_OFFLINE": "1"}  # it has no way out
    os.execvpe(command[0], command, os.environ | variables)


def _namespace():
    return os.readlink("/proc/self/ns/net")


def has_restarted():
    return _FIRST_NAMESPACE in os.environ


def is_isolated():
    return os.environ.get(_FIRST_NAMESPACE, _namespace()) != _namespace()


def prepare_namespace():
    """Raise loopback, and give everyone reno, since BBR's pacing halves the speed on loopback."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    try:
        Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    except OSError as error:
        click.echo(f"The peers keep the host's congestion control: {error}", err=True)
