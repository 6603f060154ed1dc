"""Orders pdkv's reads and writes after the work that a caller has queued on its device.

A device runs a kernel long after Python has launched it. So a call that hands blocks to pdkv
records an event on the caller's current stream, and the core waits for that event. The caller
does not.
"""

import threading
from typing import Any

from pdkv.cache.memory import torch_for
from pdkv.pump.library import select_device
from pdkv.settings.parse import invalid


class CallerStreams:
    def __init__(self, device: str) -> None:
        self.on_a_device = device != "cpu"
        self._device = device
        self._this_thread = threading.local()

    def event(self, name: str, given: object) -> object:
        """The caller's own event, or one for all that it has queued. A CPU queues nothing."""
        if given is not None and not callable(getattr(given, "query", None)):
            raise invalid(name, given, "a recorded device event, or anything else with query()")
        if given is None and self.on_a_device:
            return self.mark()[1]
        return given

    def mark(self) -> tuple[Any, Any]:
        """The current stream, and an event at its end."""
        # On a thread that has set no device, even asking for a stream would open device 0.
        if not hasattr(self._this_thread, "has_device"):
            select_device(self._device)
            self._this_thread.has_device = True
        npu = torch_for(self._device).npu
        stream, event = npu.current_stream(self._device), npu.Event()
        event.record(stream)
        return stream, event
