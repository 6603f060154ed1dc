"""The acceptance run's report. Keys are only ever added, so every report is of version 1."""

import json
import os
import platform
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

import pdkv
from pdkv.tools.doctor.findings import Answer, Finding
from pdkv.tools.doctor.subject import Place

_VERSION = 1

# The variables that the report records. A prefix could match a secret, so each is named.
_VARIABLES = (
    "ASCEND_RT_VISIBLE_DEVICES", "AUTO_USE_UC_MEMORY", "HCCL_INTRA_ROCE_ENABLE", "HCCL_RDMA_TC",
    "HCCL_RDMA_SL", "HCCL_RDMA_TIMEOUT", "HCCL_RDMA_RETRY_CNT", "PDKV_SIM_COPIER",
    "PDKV_SIM_FAULTS", "PDKV_SIM_PROFILE", "PDKV_SIM_RELEASE", "PDKV_SIM_TRANSPORT",
)  # fmt: skip


class HostFacts(msgspec.Struct):
    """What the report records about one host and its device."""

    pdkv: str
    platform: str
    device: str
    environment: dict[str, str]
    backend_options: list[str]
    findings: list[Finding]

    def entries(self) -> dict[str, Any]:
        entries = msgspec.structs.asdict(self)
        del entries["device"]
        entries["host"] = [finding._asdict() for finding in entries.pop("findings")]
        return entries


def this_host(place: Place, findings: Sequence[Finding]) -> HostFacts:
    return HostFacts(
        pdkv=pdkv.__version__,
        platform=platform.platform(),
        device=place.device,
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        backend_options=sorted(map(str, place.settings.backend_options)),
        findings=[finding for finding in findings if finding.check != "secret"],
    )


class Report:
    """The JSON report. It is saved after every step, since the next may take the host down."""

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
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "devices": [prompt.device, decode.device],
            **decode.entries(),
            "prompt_host": prompt.entries() if two_hosts else None,
        }
        self._passing = all(each.verdict != "FAIL" for each in prompt.findings + decode.findings)
        self._save()

    def add(self, section: str, name: str, answer: Answer) -> None:
        if answer.verdict == "FAIL":
            self._passing = False
        entry = {"verdict": answer.verdict, "found": answer.found} | answer.facts
        self.entries.setdefault(section, {})[name] = entry
        self._save()

    def finish(self) -> None:
        self.entries |= {"finished": True, "passed": self._passing}
        self._save()

    def _save(self) -> None:
        try:
            self.path.write_text(json.dumps(self.entries, indent=2) + "\n")
        except OSError as error:
            raise pdkv.InvalidArgumentError(
                f"cannot write {str(self.path)!r}: {error.strerror}; name another file with "
                "--report"
            ) from None
