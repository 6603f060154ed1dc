"""The acceptance run: its steps, in their order."""

from collections.abc import Callable, Iterator
from functools import partial

from pdkv.errors import PdkvError
from pdkv.tools.doctor import contract, device, pulls, questions
from pdkv.tools.doctor.findings import Answer, Finding
from pdkv.tools.doctor.report import Report
from pdkv.tools.doctor.subject import Subject
from pdkv.tools.rig.roles import RoleLostError


def acceptance_run(subject: Subject, report: Report) -> Iterator[Finding]:
    """Take every step, add its answer to `report`, and yield a line for the screen."""
    for section, name, step in _steps(subject, report):
        check = name.replace("_", " ")
        try:
            answer = step()
        except RoleLostError as lost:
            report.add(section, name, Answer("FAIL", str(lost), {}))
            yield Finding("FAIL", check, str(lost), "look at that host, and start both again")
            break
        except PdkvError as breach:
            # Some questions misuse the library on purpose, so an error there is no fault.
            answer = Answer("warn" if section == "questions" else "FAIL", str(breach), {})
        report.add(section, name, answer)
        timed = "GB/s" in answer.found or " ms" in answer.found
        label = f" ({report.figures})" if report.simulated and timed else ""
        yield Finding(answer.verdict, check, answer.found + label)
    else:
        report.finish()
    found = f"{report.path}; it holds no secret, but names the addresses of hosts"
    yield Finding("note", "report", found)


def _steps(subject: Subject, report: Report) -> Iterator[tuple[str, str, Callable[[], Answer]]]:
    """Each step, after its section and its name in the report."""
    # First, since a link that is slower than link_timeout would fail every step that follows.
    yield "link", "time_to_link", partial(questions.ask, questions.time_to_link, subject)
    for name in contract.CHECKS:
        yield "contract", name, partial(_contract, name, subject)
    for check in device.CHECKS:
        yield "device", check.__name__, partial(device.run, check, subject.decode)
    for path in ("direct", "staged"):
        yield "pulls", f"{path}_pull", partial(pulls.by_path, subject, path)
    yield "pulls", "verify", partial(pulls.with_verify, subject)
    yield "link", "bandwidth", partial(questions.ask, questions.bandwidth, subject)
    rates = report.entries["link"]["bandwidth"].get("gb_s_by_read_bytes", {})
    peak = max(rates.values(), default=0.0)
    yield "link", "share_of_the_link", partial(pulls.share_of_the_link, subject, peak)
    for question in questions.QUESTIONS:
        yield "questions", question.__name__, partial(questions.ask, question, subject)


def _contract(name: str, subject: Subject) -> Answer:
    if subject.two_hosts and contract.CHECKS[name] in contract.ON_ONE_HOST:
        return Answer("skip", "it needs both sides on one host", {})
    contract.run_check(name, subject)
    return Answer("ok", "holds", {})
