"""The acceptance run's report. Keys are only ever added, so every report is of version 1."""

import errno
import itertools
import json
import os
import platform
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

import pdkv
from pdkv.pump.library import transfer_backend_of
from pdkv.tools.doctor.findings import Answer, Finding
from pdkv.tools.doctor.subject import Conditions, Place

_VERSION = 1

# The variables that the report records. A prefix could match a secret, so each is named.
_VARIABLES = (
    # CANN's runtime
    "ASCEND_RT_VISIBLE_DEVICES", "ASCEND_GLOBAL_LOG_LEVEL", "AUTO_USE_UC_MEMORY",
    # torch_npu's task queue, streams and allocator
    "TASK_QUEUE_ENABLE", "PER_STREAM_QUEUE", "ASCEND_LAUNCH_BLOCKING", "CPU_AFFINITY_CONF",
    "STREAMS_PER_DEVICE", "ACL_STREAM_TIMEOUT", "ACL_DEVICE_SYNC_TIMEOUT", "ACL_OP_INIT_MODE",
    "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_NPU_MEMORY_CACHING",
    # HCCL and the library
    "HCCL_OP_EXPANSION_MODE", "HCCL_INTRA_ROCE_ENABLE", "HCCL_INTRA_PCIE_ENABLE", "HCCL_BUFFSIZE",
    "HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "HCCL_RDMA_TC", "HCCL_RDMA_SL",
    "HCCL_RDMA_TIMEOUT", "HCCL_RDMA_RETRY_CNT",
    # The simulator
    "PDKV_SIM_COPIER", "PDKV_SIM_FAULTS", "PDKV_SIM_PROFILE", "PDKV_SIM_RELEASE",
    "PDKV_SIM_TRANSPORT",
)  # fmt: skip


class HostFacts(msgspec.Struct):
    """What the report records about one host and its device."""

    pdkv: str
    platform: str
    device: str
    environment: dict[str, str]
    engine_environment: dict[str, str]  # what the run sets for its processes, as an engine would
    backend_options: list[str]
    settings: dict[str, Any]
    findings: list[Finding]

    def entries(self) -> dict[str, Any]:
        entries = msgspec.structs.asdict(self)
        del entries["device"]
        entries["host"] = [finding._asdict() for finding in entries.pop("findings")]
        return entries


def this_host(place: Place, findings: Sequence[Finding]) -> HostFacts:
    settings = place.settings
    return HostFacts(
        pdkv=pdkv.__version__,
        platform=platform.platform(),
        device=place.device,
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        engine_environment=Conditions().environment() if place.npu else {},
        backend_options=sorted(map(str, settings.backend_options)),
        settings={
            "engine": transfer_backend_of(settings.backend_options),
            "staging_bytes": settings.staging_bytes,
            "call_timeout": settings.policy.call_timeout,
            "link_timeout": settings.policy._link_seconds,
        },
        findings=[finding for finding in findings if finding.check != "secret"],
    )


class Report:
    """The JSON report. It is saved before and after each step, which may take the host down."""

    def __init__(
        self, path: Path, prompt: HostFacts, decode: HostFacts, *, two_hosts: bool
    ) -> None:
        self.path = path
        self.simulated = decode.device == "cpu"
        self.figures = "measured on NPUs"
        if self.simulated:
            profile = decode.environment.get("PDKV_SIM_PROFILE")
            self.figures = f"modelled as {profile}" if profile else "simulated on a CPU"
        self.entries: dict[str, Any] = {
            "report": "pdkv doctor --hardware",
            "version": _VERSION,
            "simulated": self.simulated,
            "figures": self.figures,
            "finished": False,
            "passed": False,
            "every_check": False,
            "running": None,
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "devices": [prompt.device, decode.device],
            **decode.entries(),
            "prompt_host": prompt.entries() if two_hosts else None,
        }
        self._passing = all(each.verdict != "FAIL" for each in prompt.findings + decode.findings)
        self._save()

    def begin(self, name: str) -> None:
        self.entries["running"] = name
        self._save()

    def add(self, section: str, name: str, answer: Answer) -> None:
        if answer.verdict == "FAIL":
            self._passing = False
        entry = {"verdict": answer.verdict, "found": answer.found} | answer.facts
        self.entries.setdefault(section, {})[name] = entry
        self.entries["running"] = None
        self._save()

    def finish(self, *, every_check: bool) -> None:
        self.entries |= {"finished": True, "passed": self._passing, "every_check": every_check}
        self._save()

    def _save(self) -> None:
        """Whenever the host goes down, the disk has a whole report: this one, or the last."""
        path = self.path.resolve()
        draft = path.with_name(f".{path.name}.new")
        try:
            if path.exists() and not path.is_file():
                raise OSError(errno.EINVAL, "it is not an ordinary file")
            with draft.open("w") as file:
                file.write(json.dumps(self.entries, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError as error:
            raise _cannot_write(self.path, error) from None


def set_aside(path: Path) -> Path | None:
    """Give an earlier run's report a number, so that this run keeps it. Returns its new path."""
    if not path.is_file():
        return None
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    try:
        return path.rename(next(each for each in numbered if not each.exists()))
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> pdkv.InvalidArgumentError:
    return pdkv.InvalidArgumentError(
        f"cannot write {str(path)!r}: {error.strerror}; name another file with --report"
    )
