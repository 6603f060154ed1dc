"""Finds a fleet from some of its engines, by asking each which others it knows of.

An address is asked as soon as any answer names it, and a silent engine names nobody. So however
many are silent, a survey takes about one timeout.

Engines remember peers that have long been retired, so an address whose port is closed is only
*gone*. Whether it should have gone is for its monitor to say. A deleted pod does not even refuse a
connection. But nor does a lost host, or a frozen process whose backlog has filled. So such an
address is gone only if no engine's pulls wait for it or have failed on it.
"""

import itertools
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from pdkv.errors import InvalidArgumentError
from pdkv.settings.parse import WILDCARD, Address, is_loopback, parse_address
from pdkv.settings.settings import Settings
from pdkv.tools.monitor.readings import NO_CONNECTION, Observer, Reading
from pdkv.wire.messages import MOST_NEIGHBOURS

MOST_FOLLOWED = 512  # addresses; each may take a thread and a descriptor


@dataclass
class Survey:
    named: list[Reading] = field(default_factory=list)  # one for each address that was given
    engines: list[Reading] = field(default_factory=list)  # each once, and the named ones first
    gone: list[str] = field(default_factory=list)
    not_followed: dict[str, str] = field(default_factory=dict)  # why, by address
    # The name that each named engine was given, by the address that its peers know it by.
    names: dict[str, str] = field(default_factory=dict)

    @property
    def found(self) -> list[Reading]:
        """The engines that were not named."""
        named = {reading.address for reading in self.named}
        return [reading for reading in self.engines if reading.address not in named]


class Fleet:
    """Use it from one thread. Unless it `follows`, it asks only the named addresses."""

    def __init__(self, settings: Settings, named: Sequence[Address], *, follows: bool) -> None:
        self._settings = settings
        self._observer = Observer(settings, dict(enumerate(named)), visits=MOST_FOLLOWED)
        self._follows = follows
        self._found: list[Address] = []  # last time; they stay though nobody names them any more
        self._own_address: dict[Address, str] = {}  # of each named engine that has ever answered

    def close(self) -> None:
        self._observer.close()

    def survey(self) -> Survey:
        survey = Survey()
        named = [self._observer.read(index) for index in self._observer.engines]
        visits = self._follow(named, survey.not_followed) if self._follows else {}
        survey.named = [each.result() for each in named]
        for reading in survey.named:
            if reading.stats:
                self._own_address[reading.address] = reading.stats.address
            survey.names.setdefault(self._known_as(reading), str(reading.address))

        # An engine that was named is judged by that name. Its own address may be out of our reach.
        found = []
        results = {address: visit.result() for address, visit in visits.items()}
        missed = _missed_peers([*survey.named, *filter(None, results.values())])
        for address, visited in results.items():
            if visited and visited.health is NO_CONNECTION and str(address) not in missed:
                visited = None
            is_named = str(address) in survey.names
            if visited and (visited.stats or not is_named):
                found.append(visited)
            elif not is_named:
                survey.gone.append(str(address))
        for own_address in survey.names:
            survey.not_followed.pop(own_address, None)
        survey.engines = self._each_engine_once([*survey.named, *sorted(found, key=_place)])
        self._found = [reading.address for reading in survey.found]
        return survey

    def _follow(
        self, named: list["Future[Reading]"], not_followed: dict[str, str]
    ) -> dict[Address, "Future[Reading | None]"]:
        """Visit every address that an answer names, and wait until all have been asked."""
        visits = {address: self._observer.visit(address) for address in self._found}
        known = {str(address) for address in (*self._observer.engines.values(), *visits)}
        waiting: set[Future[Any]] = {*named, *visits.values()}
        while waiting:
            done, _ = wait(waiting, return_when=FIRST_COMPLETED)
            waiting -= done
            for reading in filter(None, (each.result() for each in done)):
                for lead in _leads(reading):
                    if lead in known:
                        continue
                    if why := self._objection(lead, reading.address, len(visits)):
                        not_followed[lead] = why
                        continue
                    known.add(lead)
                    not_followed.pop(lead, None)
                    address = parse_address("a peer", lead)
                    visits[address] = self._observer.visit(address)
                    waiting.add(visits[address])
        return visits

    def _objection(self, lead: str, named_by: Address, followed: int) -> str:
        """Why an address that an engine has named must not be dialled, if it must not.

        An engine is trusted as its tickets are. But `allow_dial` holds too, if it is set.
        """
        settings = self._settings
        try:
            address = parse_address("a peer", lead)
        except InvalidArgumentError:
            return "there is no such port"
        if address.host == WILDCARD:  # to dial it is to dial our own loopback
            return "it names no host"
        if is_loopback(lead) and not is_loopback(named_by.host):
            return "it may be another host's loopback"
        if not (is_loopback(lead) or settings.secret or settings.insecure):
            return "beyond loopback, a secret or --insecure is needed"
        if settings.allow_dial is not None and not settings.allows(address.host, address.port):
            return "allow_dial does not allow it"
        if followed >= MOST_FOLLOWED:
            return f"at most {MOST_FOLLOWED} are followed"
        return ""

    def _each_engine_once(self, readings: list[Reading]) -> list[Reading]:
        """Without the ranks whose engines are there, and without an engine's second name."""
        own_addresses = set(map(self._known_as, readings))
        # Two engines that are reached through tunnels may have one address, so each that answers
        # is also told by its incarnation.
        engines: dict[tuple[str, str], Reading] = {}
        for reading in readings:
            if not (self._follows and reading.engine in own_addresses):
                engines.setdefault((self._known_as(reading), reading.incarnation), reading)
        return list(engines.values())

    def _known_as(self, reading: Reading) -> str:
        """The address by which its peers know it."""
        if reading.stats:
            return reading.stats.address
        return self._own_address.get(reading.address, str(reading.address))


def _leads(reading: Reading) -> list[str]:
    """The addresses that an answer names."""
    engine = [reading.engine] if reading.engine else []
    peers = (reading.stats and reading.stats.peers) or {}
    return [*engine, *itertools.islice(peers, MOST_NEIGHBOURS), *reading.neighbours]


def _missed_peers(readings: list[Reading]) -> set[str]:
    """The addresses on which pulls are open, or have lately failed."""
    return {
        address
        for reading in readings
        for address, peer in ((reading.stats and reading.stats.peers) or {}).items()
        if peer.open or peer.failed
    }


def _place(reading: Reading) -> tuple[bool, list[int], int]:
    """Prompt engines come first, and then the order is that of the addresses."""
    prefills = bool(reading.stats and reading.stats.role == "prompt")
    host, port = reading.address
    return not prefills, [int(part) for part in host.split(".")], port
