"""The acceptance run, and the report that it leaves."""

import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

import pdkv
from pdkv.doctor import contract, questions
from pdkv.doctor.findings import Finding
from pdkv.doctor.library import Subject
from pdkv.doctor.pulls import verified_pull
from pdkv.doctor.questions import Answer
from pdkv.errors import InvalidArgumentError, PdkvError
from pdkv.settings import Settings

REPORT_VERSION = 1

# By name, never by prefix, so that no secret can come along.
_VARIABLES = (
    "ASCEND_RT_VISIBLE_DEVICES", "AUTO_USE_UC_MEMORY", "HCCL_INTRA_ROCE_ENABLE", "HCCL_RDMA_TC",
    "HCCL_RDMA_SL", "HCCL_RDMA_TIMEOUT", "HCCL_RDMA_RETRY_CNT", "PDKV_SIM_FAULTS",
    "PDKV_SIM_PROFILE", "PDKV_SIM_RELEASE", "PDKV_SIM_TRANSPORT",
)  # fmt: skip


def acceptance_run(
    settings: Settings, devices: Sequence[str], host: Sequence[Finding], path: Path
) -> Iterator[Finding]:
    simulated = devices[0] == "cpu"
    figures = "measured on NPUs"
    if simulated:
        profile = os.environ.get("PDKV_SIM_PROFILE")
        figures = f"modelled as {profile}" if profile else "simulated on a CPU"
    report: dict[str, Any] = {
        "report": "pdkv doctor --hardware",
        "version": REPORT_VERSION,
        "simulated": simulated,
        "figures": figures,
        "finished": False,
        "passed": False,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "pdkv": pdkv.__version__,
        "platform": platform.platform(),
        "devices": list(devices),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "backend_options": sorted(map(str, settings.backend_options)),
        "host": [finding._asdict() for finding in host if finding.check != "secret"],
    }
    _save(report, path)
    passed = all(finding.verdict != "FAIL" for finding in host)
    for section, name, step in _steps(settings, devices):
        try:
            answer = step()
        except PdkvError as breach:
            # A question may well crash the library, and that answers it.
            answer = Answer("warn" if section == "questions" else "FAIL", str(breach), {})
        passed &= answer.verdict != "FAIL"
        entry = {"verdict": answer.verdict, "found": answer.found} | answer.facts
        report.setdefault(section, {})[name] = entry
        _save(report, path)  # after every step, since the next may take the host down
        label = f" ({figures})" if simulated and "GB/s" in answer.found else ""
        yield Finding(answer.verdict, name.replace("_", " "), answer.found + label)
    _save(report | {"finished": True, "passed": passed}, path)
    yield Finding("note", "report", f"{path}; it holds no secret, but names this host's addresses")


def _steps(
    settings: Settings, devices: Sequence[str]
) -> Iterator[tuple[str, str, Callable[[], Answer]]]:
    module = "pdkv.sim" if devices[0] == "cpu" else "llm_datadist"
    subject = Subject(module, devices, settings.backend_options)
    for name in contract.CHECKS:
        yield "contract", name, partial(_contract, name, subject)
    for path in ("direct", "staged"):
        yield "pulls", f"{path}_pull", partial(verified_pull, path, settings, devices)
    yield "link", "bandwidth", partial(questions.ask, questions.bandwidth, subject)
    for question in questions.QUESTIONS:
        yield "questions", question.__name__, partial(questions.ask, question, subject)


def _contract(name: str, subject: Subject) -> Answer:
    contract.run_check(name, subject)
    return Answer("ok", "holds", {})


def _save(report: dict[str, Any], path: Path) -> None:
    try:
        path.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write {str(path)!r}: {error.strerror}; name another file with --report"
        ) from None
