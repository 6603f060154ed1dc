"""The acceptance run: its steps, in their order.

Whoever runs it has the NPUs for a short time, and sends one report. So each step has processes of
its own, which are killed if they stop answering; whatever a step raises is only its own result;
and a fault that would fail every later step is worked round.
"""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from pdkv.errors import PdkvError
from pdkv.settings.parse import unknown_name
from pdkv.tools.doctor import contract, device, links, memory, pulls, questions, streams
from pdkv.tools.doctor.findings import Answer, Finding
from pdkv.tools.doctor.pair import PATHS, EnginePair, examine
from pdkv.tools.doctor.report import Report
from pdkv.tools.doctor.subject import Conditions, Subject
from pdkv.tools.rig.roles import RoleLostError

_MINUTES = 45  # after which no step begins


class Step(NamedTuple):
    """`section` and `name` are its place in the report. `conditions` override the run's."""

    section: str
    name: str
    take: Callable[[Subject], Answer]
    conditions: Conditions = Conditions()


def _with_agents(
    section: str, check: Callable[[EnginePair], Answer], name: str = "", **conditions: Any
) -> Step:
    return Step(section, name or check.__name__, partial(examine, check), Conditions(**conditions))


def _bare(section: str, question: Callable[[Any], Answer], **conditions: Any) -> Step:
    take = partial(questions.ask, question)
    return Step(section, question.__name__, take, Conditions(**conditions))


_PATIENT = questions.LONGEST_LINK_SECONDS

# Those that a user's KV rests on come first, in case the time runs out. Those that misuse the
# library, and so are likeliest to upset a device, come last.
STEPS = (
    *(Step("device", check.__name__, partial(device.run, check)) for check in device.CHECKS),
    _bare("link", questions.time_to_link, expandable_segments=False),
    _with_agents("memory", memory.plain_segments, expandable_segments=False),
    _with_agents("memory", memory.expandable_segments, expandable_segments=True),
    *(_with_agents("pulls", partial(pulls.by_path, path), f"{path}_pull") for path in PATHS),
    _with_agents("pulls", pulls.verify),
    _with_agents("streams", streams.pulls_wait_for_the_engines_stream),
    _with_agents("streams", streams.the_pump_beside_a_loaded_task_queue),
    _with_agents("memory", memory.the_far_end_of_a_large_allocation, link_timeout=_PATIENT),
    _with_agents("link", links.the_gate_on_the_data_port),
    _with_agents("link", links.both_directions_at_once),
    _bare("link", questions.bandwidth),
    _with_agents("link", pulls.share_of_the_link),
    *(
        _with_agents("conversions", partial(pulls.converted, source, target), name)
        for name, (source, target) in pulls.CONVERSIONS.items()
    ),
    _with_agents("streams", streams.graphs_beside_an_agent),
    _with_agents("memory", memory.device_memory),
    _with_agents("memory", memory.the_memory_of_sleep_mode, expandable_segments=False),
    _with_agents("memory", memory.the_largest_registered_cache, link_timeout=_PATIENT),
    _with_agents("link", links.the_pin, "the_pin_on_hixl", engine="hixl"),
    _with_agents("link", links.the_pin, "the_pin_on_hixl_cs", engine="hixl_cs"),
    *(Step("contract", name, partial(contract.answer, name)) for name in contract.CHECKS),
    *(_bare("questions", question) for question in questions.QUESTIONS),
)
# A CPU has neither streams nor these kinds of memory.
_ONLY_ON_AN_NPU = (
    "plain_segments",
    "expandable_segments",
    "pulls_wait_for_the_engines_stream",
    "the_pump_beside_a_loaded_task_queue",
    "graphs_beside_an_agent",
    "device_memory",
    "the_memory_of_sleep_mode",
)


def choose_steps(only: str | None) -> list[Step]:
    """The steps that `only` names, by themselves or by their sections; or all."""
    if only is None:
        return list(STEPS)
    names = [name.strip() for name in only.split(",")]
    known = dict.fromkeys(name for step in STEPS for name in (step.section, step.name))
    for name in names:
        if name not in known:
            raise unknown_name("check", name, known)
    return [step for step in STEPS if step.section in names or step.name in names]


def acceptance_run(subject: Subject, report: Report, steps: Sequence[Step]) -> Iterator[Finding]:
    """Take the steps, add each answer to `report`, and yield a line for the screen."""
    deadline = time.monotonic() + 60 * _MINUTES
    left = list(steps)
    why = f"the run's {_MINUTES} minutes were over"
    while left and time.monotonic() < deadline:
        step = left.pop(0)
        check = step.name.replace("_", " ")
        report.begin(step.name)
        try:
            answer = take(step, subject)
        except RoleLostError as lost:
            report.add(step.section, step.name, Answer("FAIL", str(lost), {}))
            yield Finding("FAIL", check, str(lost), "look at that host, and start both again")
            why = "the prompt host was lost"
            break
        report.add(step.section, step.name, answer)
        timed = "GB/s" in answer.found or " ms" in answer.found
        label = f" ({report.figures})" if report.simulated and timed else ""
        yield Finding(answer.verdict, check, answer.found + label)
        subject = _learn(subject, step, answer)
    if left:
        for step in left:
            report.add(step.section, step.name, Answer("skip", f"not run: {why}", {}))
        fix = "run them with --only; the report names them"
        yield Finding("FAIL", "the rest", f"{len(left)} checks were not run: {why}", fix)
    else:
        report.finish(every_check=len(steps) == len(STEPS))
    found = f"{report.path}; it holds no secret, but names the addresses of hosts"
    yield Finding("note", "report", found)


def take(step: Step, subject: Subject) -> Answer:
    """It raises only if the prompt host is lost."""
    if step.name in _ONLY_ON_AN_NPU and not subject.decode.npu:
        return Answer("skip", "it needs an NPU", {})
    subject = subject.under(step.conditions)
    started = time.monotonic()
    try:
        answer = step.take(subject)
    except RoleLostError:
        raise
    except PdkvError as breach:
        # Some questions misuse the library on purpose, so an error there is no fault.
        answer = Answer("warn" if step.section == "questions" else "FAIL", str(breach), {})
    except Exception as error:
        found = f"the check itself failed: {type(error).__name__}: {error}"
        answer = Answer("FAIL", found, {"traceback": traceback.format_exc()})
    about = {
        "conditions": msgspec.to_builtins(subject.conditions),
        "step_seconds": round(time.monotonic() - started, 1),
    }
    return answer._replace(facts=answer.facts | about)


def _learn(subject: Subject, step: Step, answer: Answer) -> Subject:
    """The subject for the steps after this one."""
    if step.name == "time_to_link" and "advised_link_timeout" in answer.facts:
        return subject.under(Conditions(link_timeout=answer.facts["advised_link_timeout"]))
    if step.name == "expandable_segments" and answer.verdict == "FAIL":
        return subject.under(Conditions(expandable_segments=False))
    if step.name == "bandwidth" and answer.verdict == "ok":
        return subject._replace(peak_gb_s=max(answer.facts["gb_s_by_read_bytes"].values()))
    return subject
