"""Checks of this host's Ascend software and devices. They only read, and open no device."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from pdkv.pump.library import is_950
from pdkv.tools.doctor.findings import Finding

_OLDEST_CANN = 8, 5
_OLDEST_FOR_HIXL_CS = {"CANN": (9, 1), "driver": (25, 5)}
_DRIVER = "usr/local/Ascend/driver"
_HCCN_CONF = "etc/hccn.conf"
_IMPORT_SECONDS = 120
_TOOL_SECONDS = 10

_IMPORT_LIBRARY = "from llm_datadist import LLMDataDist, LLMConfig; LLMConfig.local_comm_res"
_IMPORT_TORCH = """
import torch_npu, torch
count = torch.npu.device_count()
if not count:
    raise SystemExit("it imports, but sees no NPU")
if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 10):
    raise SystemExit(f"pdkv's copies need torch 2.10 or later, and this is {torch.__version__}")
chip = torch.npu.get_device_name(0)
print(f"{torch_npu.__version__} with torch {torch.__version__}; NPUs: {count} of {chip}")
"""


class Ascend:
    """The Ascend installation in the file system at `root`, which tests replace."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._files = {
            int(path.name.removeprefix("davinci")): path
            for path in root.glob("dev/davinci*")
            if re.fullmatch(r"davinci\d+", path.name)
        }

    @property
    def present(self) -> bool:
        """Whether this host looks as if it is meant to have an NPU."""
        return bool(self._files) or (self._root / _DRIVER).exists()

    def check(self, engine: str = "default") -> Iterator[Finding]:
        """`engine` is the one of the library's that the settings select."""
        driver, cann = self._driver(), self._cann()
        yield driver
        yield cann
        yield _imports(
            "llm_datadist",
            _IMPORT_LIBRARY,
            "it comes with CANN, not from PyPI: source CANN's set_env.sh, and use a Python that "
            "this CANN supports",
        )
        torch_npu = _imports(
            "torch-npu",
            _IMPORT_TORCH,
            "install pdkv's 'ascend' extra, with the torch-npu that matches torch and CANN; "
            "and check ASCEND_RT_VISIBLE_DEVICES",
        )
        yield torch_npu
        if is_950(torch_npu.found):
            # The library takes its endpoints from the driver's topology, or from the user's file.
            yield Finding("ok", "device IPs", f"an Ascend 950 needs none in /{_HCCN_CONF}")
            yield from _too_old_for_hixl_cs(cann)  # a 950's drivers have numbers of their own
        else:
            yield from self._network()
            if engine == "hixl_cs":
                yield from _too_old_for_hixl_cs(driver, cann)

    def _driver(self) -> Finding:
        if not self._files:
            fix = (
                "install the Ascend driver until `npu-smi info` works; give a container "
                "/dev/davinciN, /dev/davinci_manager, /dev/devmm_svm and /dev/hisi_hdc"
            )
            return Finding("FAIL", "driver", "there is no /dev/davinciN", fix)
        for path in [*self._files.values(), self._root / "dev/davinci_manager"]:
            if not os.access(path, os.R_OK | os.W_OK):
                fix = "give the container that device, and this user the group that owns it"
                return Finding("FAIL", "driver", f"{path} cannot be opened", fix)
        devices = f"devices {', '.join(map(str, sorted(self._files)))}"
        if version := _value(self._root / _DRIVER / "version.info", "version"):
            return Finding("ok", "driver", f"{version}, with {devices}")
        fix = f"mount /{_DRIVER} into the container"
        return Finding("warn", "driver", f"{devices}, but no /{_DRIVER}/version.info", fix)

    def _cann(self) -> Finding:
        install = "install the CANN toolkit, {}.{} or later".format(*_OLDEST_CANN)
        home = os.environ.get("ASCEND_HOME_PATH")
        if not home:
            script = min(self._root.glob("usr/local/Ascend/*/set_env.sh"), default=None)
            fix = f"source {script}" if script else f"{install}, and source its set_env.sh"
            return Finding("FAIL", "CANN", "ASCEND_HOME_PATH is not set", fix)
        records = Path(home).glob("*-linux/ascend_toolkit_install.info")
        version = next((_value(record, "version") for record in records), "")
        numbers = _release(version)
        if not numbers:
            fix = f"source the set_env.sh of a whole installation, or {install}"
            return Finding("warn", "CANN", f"{home} has no record of a toolkit's version", fix)
        if numbers < _OLDEST_CANN:
            return Finding("FAIL", "CANN", f"{version} is too old", install)
        return Finding("ok", "CANN", f"{version} in {home}")

    def _network(self) -> Iterator[Finding]:
        conf = self._root / _HCCN_CONF
        tool = shutil.which(self._root / _DRIVER / "tools/hccn_tool") or shutil.which("hccn_tool")
        if not (conf.exists() or tool):
            fix = f"mount the host's /{_HCCN_CONF} or /{_DRIVER} into the container"
            yield Finding("FAIL", "device IPs", f"there is no /{_HCCN_CONF} and no hccn_tool", fix)
            return
        for device in sorted(self._files):
            check = f"device {device} IP"
            fix = f"hccn_tool -i {device} -ip -s address ADDRESS netmask MASK"
            # As in the library, the tool is not asked if the file exists.
            if conf.exists():
                ip = _value(conf, f"address_{device}") or _value(conf, f"IPv6address_{device}")
                lack = f"no address_{device} can be read from /{_HCCN_CONF}"
            else:
                found = re.search(r"ipaddr:\s*(\S+)", _ask(tool, device, "-ip"))
                ip = found[1] if found else ""
                lack = "hccn_tool shows no IPv4 address"
            if not ip:
                yield Finding("FAIL", check, lack, fix)
            elif "DOWN" in _ask(tool, device, "-link"):
                fix = f"RoCE needs its cable and switch port; see hccn_tool -i {device} -link -g"
                yield Finding("warn", check, f"{ip}, but its network link is down", fix)
            else:
                yield Finding("ok", check, ip)


def _release(text: str) -> tuple[int, ...]:
    """The first two numbers of the version with which `text` begins, if it begins with one."""
    numbers = re.match(r"(\d+)\.(\d+)", text)
    return tuple(map(int, numbers.groups())) if numbers else ()


def _too_old_for_hixl_cs(*parts: Finding) -> Iterator[Finding]:
    for part in parts:
        oldest = _OLDEST_FOR_HIXL_CS[part.check]
        if (release := _release(part.found)) and release < oldest:
            found = "it needs {} {}.{}, and this is {}.{}".format(part.check, *oldest, *release)
            yield Finding("FAIL", "hixl_cs", found, f"install a later {part.check}")


def _value(path: Path, key: str) -> str:
    """The value of `key` in a file of `key=value` lines, or "" if there is none."""
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return ""
    found = re.search(rf"^{key}=(.*)$", text, re.IGNORECASE | re.MULTILINE)
    return found[1].strip() if found else ""


def _run(command: list[str], seconds: float) -> tuple[bool, str]:
    """Run a command. Returns True and its output, or False and a line that says what failed."""
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
        )
    except OSError as error:
        return False, str(error)
    try:
        output, errors = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        process.kill()  # with no wait, since one that is stuck in the driver may outlast this
        return False, f"it has not finished in {seconds:g} s"
    if process.returncode:
        return False, _last_line(errors) or f"it ended with status {process.returncode}"
    return True, output


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _ask(tool: str | None, device: int, subject: str) -> str:
    """What hccn_tool says about a device, or "" if the tool is missing."""
    if not tool:
        return ""
    _, text = _run([tool, "-i", str(device), subject, "-g"], _TOOL_SECONDS)
    return text


def _imports(check: str, code: str, fix: str) -> Finding:
    """Run `code` in a process of its own, since a mismatched library may crash or hang."""
    ok, text = _run([sys.executable, "-c", code], _IMPORT_SECONDS)
    if ok:
        return Finding("ok", check, _last_line(text) or "it imports")
    return Finding("FAIL", check, text, fix)
