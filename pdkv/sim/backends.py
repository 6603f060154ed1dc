"""How links come and go, on the library's default backend and on the two engines of hixl."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pdkv.sim.codes import LLMException, invalid
from pdkv.sim.config import LLMClusterInfo, Settings, ip_text
from pdkv.sim.dial import Dialler, MisdialledError
from pdkv.sim.faults import Strike
from pdkv.sim.instance import MAX_LINKS, Instance
from pdkv.sim.link import Link
from pdkv.status import Status

_HIXL_UNLINK_SECONDS = 30.0  # to connect, whatever the caller's timeout is
_HIXL_PAUSE_SECONDS = 0.1
_FAREWELL_SECONDS = 0.2


class _Backend(Instance):
    def _dialler(self, address: tuple[str, int], timeout: float) -> Dialler:
        return Dialler(address, timeout, self.cluster_id, self.settings)

    def _before_linking(self, strike: Strike | None) -> None:
        if not self.settings.can_link:
            raise invalid("hixl_cs needs the hixl backend, and CANN 9.1 or later")
        if strike:
            strike.hold()  # like a frozen peer, this keeps no other link waiting

    def _connect(self, dialler: Dialler, info: LLMClusterInfo, strike: Strike | None) -> Link:
        if not self.identity and info.local_ip_info_list:
            self.identity = ip_text(info.local_ip_info_list[0][0])
        seconds = strike.fault.delay if strike else 0.0
        try:
            link = dialler.link(self.table.last_id, self.identity, self.communicators, seconds)
        except LLMException:
            if strike:
                strike.fail()
            raise
        try:
            with self.table_buffer:
                self.faults.suffer("table", link.peer, link.port)
        except LLMException:
            link.close()
            raise
        return link


class DefaultBackend(_Backend):
    """One record for each peer, under the id that the peer reports, whichever end dialled."""

    def link(self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None) -> None:
        dialler = self._dialler(_address(info), timeout)
        self._before_linking(strike)
        if self.knows(peer):
            if dialler.knows_us():
                raise LLMException(f"{peer} is already linked", status_code=Status.ALREADY_LINK)
            # The peer makes its half, and waits in vain for ours.
            time.sleep(math.ceil(timeout))
            raise LLMException(
                f"{peer} is linked at this end only: unlink by force", status_code=Status.TIMEOUT
            )
        link = self._connect(dialler, info, strike)
        self.record(link)
        if strike and strike.fault.status:
            # The library's worst case: both ends keep a record of a link that does not work.
            link.refusal = Status.NOT_YET_LINK, "linking failed: unlink by force and link again"
            if strike.fault.landed:  # it was the peer's set-up that failed, so it keeps nothing
                dialler.unlink()
            strike.fail()

    def unlink(
        self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None, force: bool
    ) -> None:
        if strike:
            strike.wait()
        if not force:
            self._dialler(_address(info), timeout).unlink()
        self._forget(peer, aborted=not (strike and strike.fault.status))
        if strike:
            strike.fail()

    def knows(self, peer: int) -> bool:
        return peer in self.outbound or peer in self.inbound

    def dismiss(self, reader: int) -> None:
        if reader in self.outbound:
            self._forget(reader, aborted=True)
        super().dismiss(reader)

    def _forget(self, peer: int, *, aborted: bool) -> None:
        with self.gate:
            if link := self.remove(peer):
                self.keep_until_closed(link)
                link.abort(succeeds=aborted)
            self.inbound.pop(peer, None)


class HixlBackend(_Backend):
    """A link goes one way. It is a record under the caller's id, over a channel to an address.

    Only unlinking a record closes a channel, so a channel without one stays until finalize.
    """

    def __init__(self, cluster_id: int, settings: Settings) -> None:
        # For each channel's address, the last local cache that was registered before it.
        self._channels: dict[tuple[str, int], int] = {}
        super().__init__(cluster_id, settings)

    def link(self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None) -> None:
        address = _address(info)
        if address == self.settings.listen:
            raise invalid("the hixl backend cannot link to itself")
        self._check_no_channel(address)
        self._before_linking(strike)
        if strike and strike.fault.status and not strike.fault.landed:
            time.sleep(self.communicators.join(strike.fault.delay))
            strike.fail()
        try:
            link = self._connect(self._dialler(address, timeout), info, strike)
        except MisdialledError as error:
            self._check_no_channel(error.listen)
            self._channels[error.listen] = self.table.last_id
            raise
        self._channels[address] = link.bound
        if strike and strike.fault.status:
            link.close()
            strike.fail()
        link.peer = peer
        with self.gate:
            if displaced := self.remove(peer):
                displaced.close()
        try:
            self.record(link)
        except LLMException:
            del self._channels[address]
            raise

    def unlink(
        self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None, force: bool
    ) -> None:
        """It ignores `force`, and waits for the peer's answer while no pull can start."""
        with self.gate:
            link = self.remove(peer)
            if link is None:
                return
            self.keep_until_closed(link)
            if strike:
                strike.wait()
            try:
                self._tell_peer(self._dialler(link.address, _HIXL_UNLINK_SECONDS))
            finally:
                self._channels.pop(link.address, None)
                self._tear_down(link, succeeds=not (strike and strike.fault.status))
            if strike:
                strike.fail()

    def last_bound(self) -> int:
        return max([super().last_bound(), *self._channels.copy().values()])

    def admit(self, reader: int, transport: str) -> str:
        # Nobody can unlink a dead reader's half. The library drops it after 120 s of silence;
        # here the oldest half makes room, which its reader would not notice.
        if len(self.inbound) >= MAX_LINKS:
            self.dismiss(next(iter(self.inbound)))
        return super().admit(reader, transport)

    def _tell_peer(self, dialler: Dialler) -> None:
        try:
            dialler.unlink()
        except LLMException as error:
            if dialler.reached:  # a peer that is gone is no failure, but one that is mute is
                raise LLMException(*error.args, status_code=Status.FAILED) from error

    def _tear_down(self, link: Link, *, succeeds: bool) -> None:
        if succeeds and link.broken and self.settings.release.hixl_pauses:
            time.sleep(_HIXL_PAUSE_SECONDS)
            link.close()
        else:
            link.abort(succeeds=succeeds)

    def _check_no_channel(self, address: tuple[str, int]) -> None:
        if address in self._channels:
            raise LLMException(
                f"{address[0]}:{address[1]} already has a channel", status_code=Status.ALREADY_LINK
            )


class HixlCsBackend(HixlBackend):
    """The hixl_cs engine. Only so many links can read at once, and an unlink needs no answer."""

    def __init__(self, cluster_id: int, settings: Settings) -> None:
        self._active_channels = threading.Semaphore(settings.channels)
        super().__init__(cluster_id, settings)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A read that finds every channel active fails at once, and leaves its link sound."""
        if not self._active_channels.acquire(blocking=False):
            raise LLMException(
                f"all {self.settings.channels} channels of hixl_cs are active: read from fewer "
                "peers at once, or raise max_active_channels",
                status_code=Status.FAILED,
            )
        try:
            yield
        finally:
            self._active_channels.release()

    def _connect(self, dialler: Dialler, info: LLMClusterInfo, strike: Strike | None) -> Link:
        link = super()._connect(dialler, info, strike)
        link.reading = self._reading
        try:
            with self.table_buffer, self._reading():  # linking reads the peer's table
                return link
        except LLMException:
            link.close()
            raise

    def _tell_peer(self, dialler: Dialler) -> None:
        """The library just closes a socket. Here a peer that can answer has a moment to do so."""

        def tell() -> None:
            with suppress(LLMException):
                dialler.unlink()

        thread = threading.Thread(target=tell, name="pdkv-sim-unlink", daemon=True)
        thread.start()
        thread.join(_FAREWELL_SECONDS)


def backend_for(settings: Settings) -> type[DefaultBackend | HixlBackend]:
    if settings.hixl_cs:
        return HixlCsBackend
    return HixlBackend if settings.hixl else DefaultBackend


def _address(info: LLMClusterInfo) -> tuple[str, int]:
    if len(info.remote_ip_info_list) != 1:
        raise invalid(f"a cluster needs 1 remote address, not {len(info.remote_ip_info_list)}")
    ip, port = info.remote_ip_info_list[0]
    return ip_text(ip), port
