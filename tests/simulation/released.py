"""Makes a process look like release 0.1.0 to its peers."""

from msgspec.structs import replace

from pdkv.control.messages import Attach, Claim, Staged, Welcome
from pdkv.core.runtime.area import Area
from pdkv.core.runtime.kernel import Tokens


class Slots(Area):
    """Its staging area is eight slots, and it grants any of them."""

    def __init__(self, kernel, size):
        super().__init__(kernel, size)
        self._slots = Tokens(kernel, size.nbytes // size.slot_bytes)

    async def take(self, nbytes, unless, seconds=None, *, alignment=1):
        slot = await self._slots.take(unless, seconds)
        self.used = self._slots.used
        return slot and slot * self.size.slot_bytes

    def give(self, offset):
        self._slots.give(offset // self.size.slot_bytes)
        self.used = self._slots.used


def as_sent(process, message):
    if isinstance(message, Attach | Claim | Welcome):
        return replace(message, features=())
    if isinstance(message, Staged):
        return Staged(message.offset // process.device.size.slot_bytes, message.generation)
    return message


def as_heard(message):
    """It ignores the fields that it does not know."""
    if isinstance(message, Welcome):
        return Welcome(message.incarnation, tuple(replace(r, features=()) for r in message.ranks))
    if isinstance(message, Staged):
        return Staged(message.slot, message.generation)
    return message
