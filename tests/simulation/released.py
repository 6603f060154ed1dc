"""Makes a process look like release 0.1.0 to its peers."""

from msgspec.structs import replace

from pdkv.control.messages import Attach, Claim, Claimed, NotReady, Refusal, Staged, Welcome
from pdkv.core.runtime.area import Area


class Slots(Area):
    """Its staging area is eight slots, and it grants any of them."""

    def lend(self, nbytes, **_):
        slots = range(0, 8 * self.size.slot_bytes, self.size.slot_bytes)
        offset = next((offset for offset in slots if offset not in self._lent), None)
        return None if offset is None else self._lend_at(offset, self.size.slot_bytes)

    lend_start = lend


def as_sent(process, message):
    if isinstance(message, Claim):
        message = replace(message, identity={})
    if isinstance(message, Attach | Claim | Welcome):
        return replace(message, features=())
    if isinstance(message, Staged):
        return Staged(message.offset // process.device.size.slot_bytes, message.generation)
    return message


def as_heard(message):
    """It ignores the fields that it does not know."""
    if isinstance(message, Claim):
        return replace(message, identity={})
    if isinstance(message, Claimed):
        return Claimed(message.blocks)
    if isinstance(message, NotReady):
        return NotReady()
    if isinstance(message, Refusal):
        return Refusal(message.code, message.message)
    if isinstance(message, Welcome):
        return Welcome(message.incarnation, tuple(replace(r, features=()) for r in message.ranks))
    if isinstance(message, Staged):
        return Staged(message.slot, message.generation)
    return message
