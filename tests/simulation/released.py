"""Makes a process look like release 0.1.0 to its peers."""

from msgspec.structs import replace

from pdkv.control.messages import Attach, Claim, Staged, Welcome
from pdkv.core.runtime.area import Area


class Slots(Area):
    """Its staging area is eight slots, and it grants any of them."""

    async def take(self, nbytes, unless, seconds=None, *, alignment=1):
        return await super().take(self.size.slot_bytes, unless, seconds)

    def _find(self, waiter, kept):
        slots = range(0, 8 * self.size.slot_bytes, self.size.slot_bytes)
        return next((offset for offset in slots if offset not in self._taken), None)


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
