"""The caller's handle on the question of how much of an offer is the start of its prompt."""

from pdkv.driver import threads
from pdkv.driver.threads import Promise
from pdkv.errors import AgentDeadError
from pdkv.settings.parse import parse_seconds
from pdkv.wire.ticket import Ticket


class PrefixMatch:
    """What `match_prefix` finds. The promise gives the cut ticket, or why there is none."""

    def __init__(self, promise: Promise[Ticket | str]) -> None:
        self._promise = promise
        self._forks = threads.forks

    def done(self, timeout: float = 0) -> bool:
        """Whether the answer has come; wait up to `timeout` for it."""
        threads.check_not_forked(self._forks)
        self._promise.wait(parse_seconds("timeout", timeout, zero=True))
        return self._promise.done

    def result(self) -> Ticket | None:
        """Wait for the answer: a ticket for the tokens that agree, or None if there are none."""
        answer = self._answer()
        return answer if isinstance(answer, Ticket) else None

    @property
    def why(self) -> str:
        """Why `result()` is None, if it is."""
        answer = self._answer()
        return answer if isinstance(answer, str) else ""

    def _answer(self) -> Ticket | str:
        threads.check_not_forked(self._forks)
        try:
            return self._promise.result()
        except AgentDeadError as error:
            return str(error)
