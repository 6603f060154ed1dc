"""One offer for a prefill engine whose teams of ranks (see `Place.team`) each go at their own pace.

Each team says how far it has come with a request, and the offer has what all of them have written.
The stages of a pipeline have an allocator each, and nothing makes those agree on a block's number.
So the engine's cache lists every stage's groups side by side, and the offer every stage's tables.
"""

from dataclasses import replace
from typing import Any

import msgspec

import pdkv
from pdkv.integrations.sglang.place import Place
from pdkv.integrations.sglang.rank import SchedulerRank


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
    tables: list[list[Any]] = []  # a stage's ranks have the same, so only its first team gives them
    failure: str = ""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Progress":
        return msgspec.msgpack.decode(data, type=cls)


class Teams:
    """The furthest that each team of an engine has come with one request."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._furthest: dict[int, Progress] = {}

    def note(self, progress: Progress) -> None:
        before = self._furthest.get(progress.team)
        if before is None or progress.written > before.written:
            self._furthest[progress.team] = progress

    @property
    def written(self) -> int:
        """The tokens that every team has written."""
        if len(self._furthest) < self._place.teams:
            return 0
        return min(each.written for each in self._furthest.values())

    @property
    def tables(self) -> list[list[Any]]:
        """A table for each group of `engine_cache`, once anything is `written`."""
        teams = range(self._place.teams)
        return [table for team in teams for table in self._furthest[team].tables]
