"""How links come and go, on the library's default backend and on the two engines of hixl.

On the default backend a link is one communicator with a record at each end, and either end can pull
over it. On hixl a link goes one way, and only the dialler has a record that it can unlink.
Each awkward outcome here is the library's.
"""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pdkv.sim.codes import LLMException, invalid, status_of
from pdkv.sim.config import LLMClusterInfo, Settings, ip_text
from pdkv.sim.dial import Dialler, MisdialledError
from pdkv.sim.faults import Strike
from pdkv.sim.instance import MAX_LINKS, Instance, live
from pdkv.sim.link import Link
from pdkv.sim.listener import Listener
from pdkv.status import Status

_HIXL_UNLINK_SECONDS = 30.0  # to connect, whatever the caller's timeout is
_HIXL_PAUSE_SECONDS = 0.1  # for late bytes, in an unlink after a failed read
_FAREWELL_SECONDS = 0.2  # for the peer's answer to an unlink on hixl_cs


class _Backend(Instance):
    """An instance with its data port, and the steps of linking that the backends share."""

    def __init__(self, cluster_id: int, settings: Settings) -> None:
        super().__init__(cluster_id, settings)
        self._listener = self._listen(settings.listen) if settings.listen else None
        live[self] = None

    def close(self) -> None:
        """Waits for running calls. Peers keep their records."""
        self.stop_calls()
        if self._listener:
            self._listener.close()
        self.release()
        del live[self]

    def _listen(self, address: tuple[str, int]) -> Listener:
        try:
            return Listener(address, self)
        except OSError as error:
            raise LLMException(
                f"cannot listen on {address[0]}:{address[1]}: {os.strerror(error.errno or 0)}",
                status_code=Status.FAILED,
            ) from error

    def _before_linking(self, strike: Strike | None) -> None:
        if not self.settings.can_link:
            raise invalid("hixl_cs needs the hixl backend, and CANN 9.1 or later")
        if strike:
            strike.hold()  # like a frozen peer, this keeps no other link waiting

    def _connect(self, dialler: Dialler, info: LLMClusterInfo, strike: Strike | None) -> Link:
        """Runs the handshake. The link that it gives is not yet recorded at this end."""
        if not self.host_ip and info.local_ip_info_list:
            self.host_ip = ip_text(info.local_ip_info_list[0][0])
        communicator_seconds = strike.fault.delay if strike else 0.0
        lifeline = self._listener.lifeline if self._listener else None
        try:
            link = dialler.link(communicator_seconds, lifeline)
        except LLMException:
            if strike:
                strike.fail()
            raise
        with _closed_on_failure(link):
            self.read_table_on_linking(link)
        return link


class DefaultBackend(_Backend):
    """One record for each peer, under the id that the peer reports, whichever end dialled.

    A dialler that has no record makes both ends destroy any that they have, and each end records
    the new link when its own communicator is ready. Nothing orders two such handshakes that cross.
    """

    def link(self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None) -> None:
        dialler = Dialler(self, _address(info), timeout)
        has_record = self.knows(peer)  # a held call stands for one that is under way
        self._before_linking(strike)
        if has_record:
            if dialler.knows_us():
                raise LLMException(f"{peer} is already linked", status_code=Status.ALREADY_LINK)
            # The peer makes its half, and waits in vain for ours.
            time.sleep(math.ceil(timeout))
            raise LLMException(
                f"{peer} is linked at this end only: unlink by force", status_code=Status.TIMEOUT
            )
        link = self._connect(dialler, info, strike)
        with _closed_on_failure(link):
            self.add_link(link)
        if strike and strike.fault.status:
            # The library's worst case: both ends keep a record of a link that does not work.
            link.refuse_calls("linking failed: unlink by force and link again")
            if strike.fault.landed:  # it was the peer's set-up that failed, so it keeps nothing
                dialler.unlink()
            strike.fail()

    def unlink(
        self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None, force: bool
    ) -> None:
        if strike:
            strike.wait()
        if not force:
            Dialler(self, _address(info), timeout).unlink()
        self._destroy_record(peer, abort_succeeds=not _fails(strike))
        if strike:
            strike.fail()

    def knows(self, peer: int) -> bool:
        return peer in self.links or peer in self.readers

    def drop_reader(self, peer: int) -> None:
        if peer in self.links:  # the record that this end pulls over is the same one
            self._destroy_record(peer, abort_succeeds=True)
        super().drop_reader(peer)

    def _destroy_record(self, peer: int, *, abort_succeeds: bool) -> None:
        with self.links_lock:
            link = self.remove_link(peer)
            if link:
                link.abort(succeeds=abort_succeeds)
            self.readers.pop(peer, None)


class HixlBackend(_Backend):
    """A link goes one way. It is a record under the id that the caller gave, over a *channel*.

    The library keeps one channel for each address, and closes it only when its record is unlinked.
    So a channel that has lost its record, or never got one, blocks that address until finalize.
    """

    def __init__(self, cluster_id: int, settings: Settings) -> None:
        # For each channel's address, the last local cache whose memory the channel uses.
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
            link = self._connect(Dialler(self, address, timeout), info, strike)
        except MisdialledError as error:
            self._check_no_channel(error.listen)
            self._channels[error.listen] = self.table.last_id
            raise
        self._channels[address] = link.last_cache_id
        if strike and strike.fault.status:
            link.close()
            strike.fail()
        link.peer = peer
        with self.links_lock:
            displaced = self.remove_link(peer)
            if displaced:
                displaced.close()
        try:
            self.add_link(link)
        except LLMException:
            link.close()
            del self._channels[address]
            raise

    def unlink(
        self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None, force: bool
    ) -> None:
        """Ignores `force`, and waits for the peer's answer. No pull can start meanwhile."""
        with self.links_lock:
            link = self.remove_link(peer)
            if link is None:
                return
            if strike:
                strike.wait()
            dialler = Dialler(self, link.address, _HIXL_UNLINK_SECONDS)
            error = self._tell_peer(dialler, link)
            if error and not dialler.reached and status_of(error) is Status.TIMEOUT:
                link.abort(succeeds=False)  # the library gives up before it closes the channel
                raise error
            self._channels.pop(link.address, None)
            self._tear_down(link, succeeds=not _fails(strike))
            if error and dialler.reached:  # a refused connection is no failure, but no answer is
                raise LLMException(*error.args, status_code=Status.FAILED) from error
            if strike:
                strike.fail()

    def last_cache_in_use(self) -> int:
        return max([super().last_cache_in_use(), *self._channels.copy().values()])

    def add_reader(self, peer: int, transport: str, handshake: bytes) -> None:
        # No call can unlink a dead reader's half, and the library drops it after 120 s of silence.
        # Here the oldest half makes room. If its reader is alive after all, that one reads on.
        if len(self.readers) >= MAX_LINKS:
            self.drop_reader(next(iter(self.readers)))
        super().add_reader(peer, transport, handshake)

    def _tell_peer(self, dialler: Dialler, link: Link) -> LLMException | None:
        """Asks the peer to drop its half. Returns the failure, if there is one."""
        try:
            dialler.unlink()
        except LLMException as error:
            return error
        return None

    def _tear_down(self, link: Link, *, succeeds: bool) -> None:
        if succeeds and link.read_failed and self.settings.release.hixl_pauses:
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
    def _active_channel(self) -> Iterator[None]:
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
        link.around_read = self._active_channel
        # Linking reads the peer's table, so it too needs a channel.
        with _closed_on_failure(link), self.table_buffer, self._active_channel():
            return link

    def unlink(
        self, peer: int, info: LLMClusterInfo, timeout: float, strike: Strike | None, force: bool
    ) -> None:
        link = self.links.get(peer)
        try:
            super().unlink(peer, info, timeout, strike, force)
        finally:
            if link:
                self._say_farewell(Dialler(self, link.address, _HIXL_UNLINK_SECONDS), link)

    def _tell_peer(self, dialler: Dialler, link: Link) -> None:
        """Nothing waits for the peer under the lock, so a frozen one stalls no other link."""

    def _say_farewell(self, dialler: Dialler, link: Link) -> None:
        """The library just closes a socket. Here a peer that can answer has a moment to do so.

        The message may arrive much later, after another link has been made, so it names this one.
        """

        def tell() -> None:
            with suppress(LLMException):
                dialler.unlink(only=link.handshake)

        thread = threading.Thread(target=tell, name="pdkv-sim-unlink", daemon=True)
        thread.start()
        thread.join(_FAREWELL_SECONDS)


@contextmanager
def _closed_on_failure(link: Link) -> Iterator[None]:
    try:
        yield
    except LLMException:
        link.close()
        raise


def _fails(strike: Strike | None) -> bool:
    return strike is not None and strike.fault.status is not None


def backend_for(settings: Settings) -> type[DefaultBackend | HixlBackend]:
    if settings.hixl_cs:
        return HixlCsBackend
    return HixlBackend if settings.hixl else DefaultBackend


def _address(info: LLMClusterInfo) -> tuple[str, int]:
    if len(info.remote_ip_info_list) != 1:
        raise invalid(f"a cluster needs 1 remote address, not {len(info.remote_ip_info_list)}")
    ip, port = info.remote_ip_info_list[0]
    return ip_text(ip), port
