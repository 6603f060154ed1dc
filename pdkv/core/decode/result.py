"""How a pull ended."""

from dataclasses import dataclass

from pdkv.core.runtime.attempts import Attempt
from pdkv.errors import PullError
from pdkv.status import Status


@dataclass(frozen=True, slots=True)
class PullResult:
    """The first `loaded_tokens` tokens are verified and in `blocks`; `recompute` is the rest.

    `attempts` has every decision that a failure led to, so a clean pull has none. `nbytes` and
    `reads` count what crossed the link, whether or not it was kept.
    """

    status: Status
    message: str
    loaded_tokens: int
    recompute: range
    blocks: list[int]
    attempts: tuple[Attempt, ...]
    nbytes: int
    reads: int
    seconds: float

    @property
    def ok(self) -> bool:
        return self.status is Status.SUCCESS

    def raise_for_status(self) -> None:
        if not self.ok:
            raise PullError(
                f"{self.status}: {self.message}; recompute tokens {self.recompute.start} to "
                f"{self.recompute.stop}",
                status=self.status,
            )
