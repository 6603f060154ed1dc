"""A pull as the caller asked for it."""

from typing import Any

from msgspec import Struct

from pdkv.cache.layout import Tables
from pdkv.core.pulls.progress import Progress
from pdkv.status import Outcome
from pdkv.wire.messages import Reader
from pdkv.wire.refusals import subject
from pdkv.wire.ticket import PromptDigest, Ticket


class Order(Struct):
    """It goes into `tables`, or into blocks from `pool`."""

    ticket: Ticket
    reader: Reader
    tables: Tables
    progress: Progress
    timeout: float
    patient: bool = False  # the timeout starts again while the desk says that more is to come
    nested: bool = False  # the caller gave a list of tables
    pool: Any = None
    after: object = None
    identity: dict[str, str] = {}
    name: tuple[str, PromptDigest] | None = None  # by which to find the rest of the ticket
    refusal: Outcome | None = None  # why it must not be tried at all
    cause: str = ""  # of `refusal`, if that is the ticket's fault

    def __str__(self) -> str:
        return subject(self.reader.name, self.ticket.offer)
