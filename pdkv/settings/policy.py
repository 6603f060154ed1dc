"""What pdkv does about each return code, and the deadlines that go with it.

A link, an unlink or a pull can fail with any of CANN's codes, whether the library returns it or
pdkv detects the condition itself. So that no caller has to handle codes one by one, two tables
decide everything. `TABLE` gives each code an `Action`, and `EFFECTS` says what each action
involves: whether to try again, to drop the link, or to halve the wave. The core reads those, and a
user changes a row of `TABLE` through `Policy.actions`. docs/return-codes.md is generated from both.
"""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple

from pdkv.errors import InvalidArgumentError
from pdkv.settings import parse
from pdkv.settings.parse import invalid, parse_choice, parse_mapping, unknown_name
from pdkv.status import Status


class Action(Enum):
    """What pdkv does about a return code."""

    PROCEED = "proceed"
    RETRY = "retry"
    INCREMENTAL = "incremental"
    RECLAIM = "reclaim"
    LINK = "link"
    RELINK = "relink"
    ROLL_BACK = "roll_back"
    FORCE = "force"
    SPLIT = "split"
    DRAIN = "drain"
    REPORT = "report"
    REUSE = "reuse"
    RECOMPUTE = "recompute"
    REJECT = "reject"
    QUARANTINE = "quarantine"
    DEAD = "dead"

    def __str__(self) -> str:
        return self.value


class Effect(NamedTuple):
    """What an action involves."""

    text: str  # for the manual
    again: bool = False  # the work is tried again
    drops_link: bool = False  # the link is torn down first
    halves: bool = False  # the next wave is half as large


EFFECTS: Mapping[Action, Effect] = {
    Action.PROCEED: Effect("Carry on."),
    Action.RETRY: Effect("Try again after a jittered, exponential backoff.", again=True),
    Action.INCREMENTAL: Effect(
        "Halve the wave and go on from the last loaded token; it grows again on success. "
        "At one block, retry.",
        again=True,
        halves=True,
    ),
    Action.RECLAIM: Effect(
        "Call the pool's `reclaim` and pull as blocks come free, until the deadline. "
        "With no pool, retry.",
        again=True,
    ),
    Action.LINK: Effect("Forget the link, make it, and try again.", again=True, drops_link=True),
    Action.RELINK: Effect(
        "Tear the link down at both ends, make a new one, and try again at half size.",
        again=True,
        drops_link=True,
        halves=True,
    ),
    Action.ROLL_BACK: Effect(
        "`link()` undoes the links that it made. A pull retries.", again=True, drops_link=True
    ),
    Action.FORCE: Effect(
        "Unlink by force here, and tell the prompt side to drop its half.",
        again=True,
        drops_link=True,
    ),
    Action.SPLIT: Effect("Send half as many clusters in each call.", again=True),
    Action.DRAIN: Effect(
        "Wait for the link's running call, unlink, and try again.", again=True, drops_link=True
    ),
    Action.REPORT: Effect(
        "Write a fault report and drop the link. Try once more on a new link, at half size.",
        again=True,
        drops_link=True,
        halves=True,
    ),
    Action.REUSE: Effect(
        "`offer()` returns the first ticket if the prefix is the same, and otherwise rejects."
    ),
    Action.RECOMPUTE: Effect("End the pull. The confirmed prefix stays; `recompute` is the rest."),
    Action.REJECT: Effect(
        "Raise `InvalidArgumentError` for the caller's own mistake. Otherwise, recompute."
    ),
    Action.QUARANTINE: Effect(
        "Trip the peer's breaker. Every running pull from it recomputes all that it read.",
        drops_link=True,
    ),
    Action.DEAD: Effect(
        "End every pull once its writes have stopped. New work raises `AgentDeadError`.",
        drops_link=True,
    ),
}

# These actions are taken even if the work that failed had already been told to stop.
GRAVE = (Action.QUARANTINE, Action.DEAD)


class Row(NamedTuple):
    """One return code's action, and the manual's words about the code."""

    action: Action
    meaning: str
    detected: str = ""  # when pdkv raises the code itself
    at_one_block: Action = Action.RETRY  # replaces INCREMENTAL when the wave cannot be halved


_S = Status
_A = Action
# fmt: off
TABLE: Mapping[Status, Row] = {
    _S.SUCCESS: Row(_A.PROCEED, "No error"),
    _S.WAIT_PROC_TIMEOUT: Row(_A.RETRY, "Waited too long for a turn",
        "The prompt side does not answer, or the deadline passes before any read"),
    _S.KV_CACHE_NOT_EXIST: Row(_A.RECOMPUTE, "The prompt side has no such KV",
        "The offer is unknown, expired, revoked or for other tokens, or its agent restarted"),
    _S.REPEAT_REQUEST: Row(_A.REJECT, "A request id was used twice",
        "An id is already on offer, or an offer has all its readers"),
    _S.REQUEST_ALREADY_COMPLETED: Row(_A.RECOMPUTE, "The request has ended",
        "The ticket is spent, or the pull was cancelled"),
    _S.PARAM_INVALID: Row(_A.REJECT, "A parameter is wrong",
        "An argument or a ticket is malformed"),
    _S.ENGINE_FINALIZED: Row(_A.DEAD, "Used after `finalize`", "The agent is closed"),
    _S.NOT_YET_LINK: Row(_A.LINK, "There is no link to the cluster",
        "The link went while the read was queued, or was rolled back"),
    _S.ALREADY_LINK: Row(_A.RELINK, "The library has a record of a link, which is stale"),
    _S.LINK_FAILED: Row(_A.ROLL_BACK, "Linking failed", "The peer is unreachable or refuses"),
    _S.UNLINK_FAILED: Row(_A.FORCE, "Unlinking failed"),
    _S.NOTIFY_PROMPT_UNLINK_FAILED: Row(_A.FORCE, "The prompt side was not told of an unlink",
        "The peer does not answer an unlink; it reaps its half after a silence"),
    _S.CLUSTER_NUM_EXCEED_LIMIT: Row(_A.SPLIT, "Too many clusters in one call"),
    _S.PROCESSING_LINK: Row(_A.RETRY, "A link or an unlink is under way",
        "An earlier link call to the peer has not returned"),
    _S.DEVICE_OUT_OF_MEMORY: Row(_A.INCREMENTAL, "No room for all of the KV at once",
        "No room in staging comes free in time"),
    _S.PREFIX_ALREADY_EXIST: Row(_A.REUSE, "The shared prefix exists",
        "A shared prefix is offered twice"),
    _S.PREFIX_NOT_EXIST: Row(_A.RECOMPUTE, "The shared prefix is gone",
        "A prefix's ticket outlives it"),
    _S.SEQ_LEN_OVER_LIMIT: Row(_A.RECOMPUTE, "More tokens than the blocks hold",
        "A pull has too few blocks, and has loaded what fits; an offer with too few raises"),
    _S.NO_FREE_BLOCK: Row(_A.RECLAIM, "No block is free", "The `BlockPool` is empty"),
    _S.BLOCKS_OUT_OF_MEMORY: Row(_A.INCREMENTAL, "The preallocated memory is too small",
        "One row of one tensor does not fit an eighth of staging, or stalled peers hold it all",
        at_one_block=_A.RECOMPUTE),
    _S.CACHE_INCOMPATIBLE: Row(_A.RECOMPUTE, "The caches do not match",
        "Layers, heads, dtypes, layouts, model fingerprints, transfer backends or protocol "
        "versions differ"),
    _S.CACHE_KEY_ALREADY_EXIST: Row(_A.REJECT, "A key was registered twice",
        "Two ranks claim one place in an engine"),
    _S.COPY_CACHE_FAILED: Row(_A.RETRY, "A copy failed",
        "A [copy on the device](ascend.md#copies-on-the-device) fails"),
    _S.CACHE_ID_ALREADY_EXIST: Row(_A.REJECT, "An id was registered twice"),
    _S.EXIST_LINK: Row(_A.DRAIN, "Links are still open"),
    _S.FEATURE_NOT_ENABLED: Row(_A.RECOMPUTE, "Not enabled or not supported"),
    _S.TIMEOUT: Row(_A.RELINK, "A transfer timed out, and its link is beyond repair",
        "A link call overruns, or the deadline passes between reads"),
    _S.LINK_BUSY: Row(_A.RETRY, "The link is in use",
        "The pull cannot end in time on an overloaded link, or the agent is at a limit or asleep"),
    _S.OUT_OF_MEMORY: Row(_A.INCREMENTAL, "The library's own pool is exhausted"),
    _S.DEVICE_MEM_ERROR: Row(_A.DEAD, "This device's memory is faulty"),
    _S.SUSPECT_REMOTE_ERROR: Row(_A.QUARANTINE, "The peer's memory is suspect"),
    _S.FAILED: Row(_A.REPORT, "Any other failure, a dead link and a full device among them"),
    _S.UNKNOWN_ERROR: Row(_A.REPORT, "Any other value", "The library raises some other exception"),
}
# fmt: on

_LINK_CALLS = 5  # call timeouts in the default link timeout

# After these codes, reads may still be on the wire, so the link is torn down whatever the action.
UNSETTLED = frozenset(
    {_S.TIMEOUT, _S.FAILED, _S.UNKNOWN_ERROR, _S.SUSPECT_REMOTE_ERROR, _S.DEVICE_MEM_ERROR}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Policy:
    """Overrides rows of the table, and sets deadlines (in seconds), backoff and wave size."""

    actions: Mapping[Status, Action] = dataclasses.field(default_factory=dict)
    pull_timeout: float = 10.0
    call_timeout: float = 2.0
    max_attempts: int = 6
    backoff: float = 0.01
    max_backoff: float = 1.0
    wave_seconds: float = 0.04
    wave_blocks: int | None = None
    breaker_failures: int = 3
    heartbeat: float = 2.0
    max_hold: float = 600.0
    link_timeout: float | None = None
    name_timeout: float = 300.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "actions":
                value = MappingProxyType(_parse_actions(value))
            elif value is None and field.default is None:
                continue
            elif field.type in (float, float | None):
                value = parse.parse_seconds(field.name, value)
            else:
                value = parse.parse_int(field.name, value, 1)
            object.__setattr__(self, field.name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the fields as a plain mapping, since a MappingProxyType cannot be pickled."""
        return parse_policy, ("policy", vars(self) | {"actions": dict(self.actions)})

    @property
    def _link_seconds(self) -> float:
        return self.link_timeout or _LINK_CALLS * self.call_timeout

    def action(self, status: Status) -> Action:
        return self.actions.get(status) or TABLE[status].action


def _parse_actions(given: object) -> dict[Status, Action]:
    actions = {}
    for code, action in parse_mapping("actions", given).items():
        status = Status.__members__.get(str(code).strip().upper())
        if status is None:
            raise unknown_name("status", code, Status.__members__)
        actions[status] = Action(parse_choice("action", action, [each.value for each in Action]))
        if (status is Status.SUCCESS) != (actions[status] is Action.PROCEED):
            raise InvalidArgumentError(
                f"{status} cannot map to {actions[status]}: SUCCESS proceeds, and nothing else does"
            )
    return actions


def parse_policy(name: str, value: object) -> Policy:
    if isinstance(value, Policy):
        return value
    if not isinstance(value, str | Mapping):
        raise invalid(name, value, "a pdkv.Policy, or its fields as a mapping or JSON")
    given = parse_mapping(name, value)
    known = [field.name for field in dataclasses.fields(Policy)]
    for key in given:
        if key not in known:
            raise unknown_name("policy field", key, known)
    return Policy(**given)
