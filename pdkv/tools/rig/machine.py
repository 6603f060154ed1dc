"""What a file of results says about where and when it was made."""

import os
import platform
import re
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pdkv
from pdkv import _native

FORMAT = 1  # raised only when a field of a results file is removed or changes its meaning


def heading() -> dict[str, Any]:
    cpu = re.search(r"model name\s*:\s*(.+)", _read("/proc/cpuinfo"))
    huge = re.search(r"\[(\w+)\]", _read("/sys/kernel/mm/transparent_hugepage/enabled"))
    return {
        "format": FORMAT,
        "pdkv": pdkv.__version__,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": {
            "cpu": cpu[1] if cpu else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "load": round(os.getloadavg()[0], 2),
            "kernel": platform.release(),
            "huge_pages": huge[1] if huge else None,
            "python": platform.python_version(),
            "copy_kernel": _native.copy_kernel(),
        },
    }


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
