"""Keeps a buffer of the hixl backends alive, on a device that both offers and pulls.

Those backends make a buffer when a link call starts, and free it when the last outbound link has
gone. But every inbound link that was made meanwhile has bound that buffer. HCCL then refuses to
deregister it, the library frees it all the same, and each later link binds freed memory.

The library has no option for this. A link call holds the buffer while it waits for its peer,
though, and holds up no other call. So we keep one waiting, on a socket of our own that never
answers.
"""

import contextlib
import socket
import threading
from collections.abc import Callable

from pdkv.errors import PdkvError
from pdkv.pump.device_thread import DeviceThread

_LONGEST_CALL = (2**31 - 1) / 1000  # seconds; the library counts milliseconds in an int32
_RENEWAL = 86_400.0  # seconds after which a new call takes over, well before that

Dial = Callable[[str, int, float], object]  # links to a host and a port, within so many seconds


class _WaitingCall:
    def __init__(self, dial: Dial, device: str, patience: float) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            host, port = listener.getsockname()

            def call() -> None:
                with contextlib.suppress(Exception):  # it ends by failing
                    dial(host, port, _LONGEST_CALL)

            self._thread = DeviceThread("pdkv-pin", device, call)
            self._thread.start()
            listener.settimeout(patience)
            try:
                self._connection, _ = listener.accept()
            except TimeoutError:
                raise PdkvError(
                    f"the transfer library has not dialled {host}:{port} in {patience:g} s, which "
                    "an Agent needs on the hixl backends; `pdkv doctor` checks this host"
                ) from None

    @property
    def waits(self) -> bool:
        return self._thread.is_alive()

    def end(self, patience: float) -> None:
        with self._connection, contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # a forked child may have it open too
        self._thread.join(patience)


class BufferPin:
    """Close it before the library is finalized, which waits for every call."""

    def __init__(self, dial: Dial, device: str, patience: float) -> None:
        self._dial = dial
        self._device = device
        self._patience = patience
        self._closed = threading.Event()
        self._call = _WaitingCall(dial, device, patience)
        self._keeper = DeviceThread("pdkv-pin", device, self._keep)
        try:
            self._keeper.start()
        except BaseException:
            self._call.end(patience)
            raise

    @property
    def holds(self) -> bool:
        """False if the library has ended the call by itself, which its source never does."""
        return self._call.waits

    def _keep(self) -> None:
        while not self._closed.wait(_RENEWAL):
            try:
                successor = _WaitingCall(self._dial, self._device, self._patience)
            except (PdkvError, OSError, RuntimeError):
                continue  # the present call lasts for many more tries
            earlier, self._call = self._call, successor
            earlier.end(self._patience)
        self._call.end(self._patience)

    def close(self) -> None:
        self._closed.set()
        self._keeper.join()
