"""One offer for a prefill engine whose teams of ranks (see `Place.team`) each go at their own pace.

Each team says how far it has come with a request, and the offer has what all of them have written.
The stages of a pipeline have an allocator each, and nothing makes those agree on a block's number.
So the engine's cache lists every stage's groups side by side, and the offer every stage's tables.

SGLang polls a request only between two batches, and not at all in a pause. So a thread of ours
takes the other teams' reports, and extends the offer at once.
"""

import contextlib
import threading
from dataclasses import replace
from typing import Any

import msgspec

import pdkv
from pdkv.integrations.sglang.place import Place
from pdkv.integrations.sglang.rank import SchedulerRank

_WAIT = 60  # seconds for a report, before the thread asks again

PromptAgent = pdkv.PromptAgent | pdkv.Agent  # the second, in a server that may switch roles


def engine_cache(rank: SchedulerRank) -> pdkv.KVCache:
    """This rank's cache, with an empty group for each of the other stages'. Every rank must ask."""
    own = rank.pools.groups()
    of_stages = rank.gather_stages([replace(group, layers={}) for group in own])
    of_stages[rank.place.stage] = own
    return rank.pools.cache([group for groups in of_stages for group in groups])


class Progress(msgspec.Struct, frozen=True):
    """One team's word on one request. Words may come twice, and out of order."""

    name: str  # of the offer
    serial: int  # a room may be used again, so every rank also counts the requests
    team: int
    weights: str
    written: int = 0
    tables: list[list[Any]] = []  # a stage's ranks have the same, so only its first gives them
    failure: str = ""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Progress":
        return msgspec.msgpack.decode(data, type=cls)


class Growth:
    """Grows one offer to what every team has written. Any thread may call it.

    `start` is the first rank's progress before any chunk. If `failure` is set, the caller must end
    the offer.
    """

    def __init__(self, agent: PromptAgent, place: Place, start: Progress, tokens: int) -> None:
        self.failure = ""
        self.attachment = b""  # set it before the first rank's last chunk is noted
        self.offered_tokens = 0
        self.furthest: dict[int, Progress] = {}  # by team
        self._agent = agent
        self._teams = place.teams
        self._start = start
        self._tokens = tokens
        self._lock = threading.Lock()
        self._on_offer = False

    def note_own(self, progress: Progress, event: Any) -> None:
        """There may be an `event` to wait for only if the agent has the engine's one device."""
        with self._lock:
            self._note(progress)
            self._extend(ready=True if event is None else event)

    def note_report(self, progress: Progress) -> None:
        if progress.serial != self._start.serial:
            return
        if progress.failure:
            self.failure = progress.failure
        elif progress.weights != self._start.weights:
            self.failure = "the ranks of this server have different weights; update them again"
        else:
            with self._lock:
                self._note(progress)
                self._extend(ready=True)

    def begin(self) -> None:
        """The offer has been made. An optimistic prefill may have written some chunks already."""
        with self._lock:
            self._on_offer = True
            self._extend(ready=True)

    def stop(self) -> None:
        """After this it extends nothing, so another offer may take the name."""
        with self._lock:
            self._on_offer = False

    def _note(self, progress: Progress) -> None:
        before = self.furthest.get(progress.team)
        if before is None or progress.written > before.written:
            self.furthest[progress.team] = progress

    def _extend(self, *, ready: Any) -> None:
        if not self._on_offer or self.failure or len(self.furthest) < self._teams:
            return
        written = min(each.written for each in self.furthest.values())
        if written <= self.offered_tokens:
            return
        self.offered_tokens = written
        tables = [table for team in range(self._teams) for table in self.furthest[team].tables]
        attachment = self.attachment if written == self._tokens else b""
        try:
            self._agent.extend(
                self._start.name, tables, written=written, ready=ready, attachment=attachment
            )
        except pdkv.PdkvError as error:
            self.failure = str(error)


def pass_reports_on(agent: PromptAgent, growths: dict[str, Growth]) -> None:
    """Start a thread that gives each report to the growth of its name, until the agent ends."""

    def run() -> None:
        with contextlib.suppress(pdkv.AgentDeadError):
            while True:
                for data in agent.reports(timeout=_WAIT):
                    progress = Progress.decode(data)
                    if growth := growths.get(progress.name):
                        growth.note_report(progress)

    threading.Thread(target=run, name="pdkv-reports", daemon=True).start()
