"""The kind of thread on which all of an agent's Python runs: the loop, its workers, the copier."""

import contextlib
import mmap
import threading
from collections.abc import Callable

from pdkv.pump.library import select_device

_ROOM_BYTES = 16 << 20  # the usual stack of 8 MiB, and as much again


class DeviceThread(threading.Thread):
    """A daemon thread that makes `device` its current device before it does any `work`.

    It is a daemon because a call into the library may never return, and must not keep the process
    from exiting. It sets the device even if its work never touches one, because any thread may drop
    the last reference to a caller's event. torch_npu destroys an event on the thread's current
    device, which is NPU 0 until another is set, and it would open NPU 0 to do so.
    """

    def __init__(self, name: str, device: str, work: Callable[[], object]) -> None:
        super().__init__(target=work, name=name, daemon=True)
        self._device = device

    def start(self) -> None:
        """Raises RuntimeError if the system refuses the thread, or the memory for it.

        `Thread.start` waits for the new thread to say that it runs. A thread that gets its stack
        but no memory beyond it dies before it can say so, and that wait never ends. So the memory
        is asked for first.
        """
        try:
            mmap.mmap(-1, _ROOM_BYTES, flags=mmap.MAP_PRIVATE).close()
        except OSError as error:
            raise RuntimeError("no memory for a new thread") from error
        super().start()

    def run(self) -> None:
        with contextlib.suppress(Exception):  # the agent's start meets the same error and raises it
            select_device(self._device)
        super().run()
