"""An engine's offers as its caller sees them, from `offer()` until `released()` names them."""

import contextlib
import itertools
import time
from collections import deque
from functools import partial

from pdkv.core.node import State
from pdkv.core.prompt.desk import Desk
from pdkv.core.prompt.offer import Offer, Released
from pdkv.driver.loop import Loop
from pdkv.driver.promise import Promise

_LONGEST_DELAY = 0.1  # before the desk hears of an offer, and starts its lease


class Ledger:
    """A signal may land anywhere in a caller's thread, so that takes no lock and never changes the
    desk. Each thing that it does change is one call into C, which nothing can interrupt.
    """

    def __init__(self, loop: Loop, lease: float) -> None:
        self.open: dict[str, Offer] = {}  # by request; it includes those on their way to the desk
        self._loop = loop
        self._delay = min(_LONGEST_DELAY, lease / 10)
        self._released: deque[Released] = deque()
        self._news: Promise[None] = Promise()  # set, and replaced, at each release
        self._ending = self._ended = False
        ended: Promise[None] = Promise()
        ended.then(self._end)

        def start() -> None:
            loop.node.keep_desk(lease, self._on_release)
            loop.node.ended.then(partial(loop.resolve, ended))

        loop.post(start, ended)

    def enter(self, desk: Desk, offer: Offer) -> bool:
        """False if the request has an offer. No thread is woken for it."""
        if self.open.setdefault(offer.request_id, offer) is not offer:
            return False
        self._loop.post_within(self._delay, partial(self._add, desk, offer))
        if self._ending and self.open.pop(offer.request_id, None) is offer:
            raise self._loop.death()
        return True

    def withdraw(self, desk: Desk, offer: Offer) -> None:
        """The caller never got the ticket, so the blocks are still its own."""
        offer.blocks.clear()  # its `Released` has the same list, and `take` leaves that out

        def forget() -> None:
            if self.open.get(offer.request_id) is offer:
                desk.revoke(offer.request_id)
                self.open.pop(offer.request_id, None)

        self._loop.ask(forget)

    def take(self, seconds: float) -> list[Released]:
        queue, deadline = self._released, time.monotonic() + seconds
        taken: list[Released] = []
        try:
            while True:
                news, ended = self._news, self._ended
                if queue:
                    with contextlib.suppress(IndexError):  # another thread has taken some
                        taken.extend(map(deque.popleft, itertools.repeat(queue, len(queue))))
                    taken = [each for each in taken if each.blocks]
                if taken or ended or (left := deadline - time.monotonic()) <= 0:
                    return taken
                news.wait(left)
        except BaseException:
            queue.extendleft(reversed(taken))
            self._loop.post(self._announce)
            raise

    def _add(self, desk: Desk, offer: Offer) -> None:
        if self._loop.node.state is State.READY and not desk.retired:
            desk.add(offer)
        else:  # it raced with a drain, a sleep or the loss of a rank
            self._on_release(Released(offer.request_id, offer.blocks, "revoked"))

    def _on_release(self, released: Released) -> None:
        if self.open.pop(released.request_id, None):
            self._released.append(released)
            self._announce()

    def _announce(self) -> None:
        news, self._news = self._news, Promise()
        news.set(None)

    def _end(self) -> None:
        self._ending = True
        for offer in list(self.open.values()):
            self._on_release(Released(offer.request_id, offer.blocks, "revoked"))
        self._ended = True
        self._announce()
