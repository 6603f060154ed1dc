"""An engine's offers as its caller sees them, from `offer()` until `released()` names them."""

import contextlib
import itertools
import time
from collections import deque
from functools import partial

from pdkv.core.node import State
from pdkv.core.offers.desk import Desk
from pdkv.core.offers.offer import Offer, Released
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
        self._released: deque[tuple[Offer, Released]] = deque()
        self._news: Promise[None] = Promise()  # set, and replaced, at each release
        self._ending = self._ended = False
        ended: Promise[None] = Promise()
        ended.then(self._end)

        def start() -> None:
            loop.node.keep_desk(lease, self._on_release)
            loop.node.ended.then(partial(loop.resolve, ended))

        loop.post(start, ended)

    def enter(self, desk: Desk, offer: Offer) -> bool:
        """False if the request has an offer. No thread is woken, unless a reader may be waiting."""
        if self.open.setdefault(offer.terms.request_id, offer) is not offer:
            return False
        self._loop.post_within(self._delay, partial(self._add, desk, offer))
        if self._ending and self.open.pop(offer.terms.request_id, None) is offer:
            raise self._loop.death()
        if offer.terms.name:
            self._loop.ask(lambda: None)
        return True

    def withdraw(self, desk: Desk, offer: Offer) -> None:
        """The caller never got the ticket, so the blocks are still its own."""
        offer.withdrawn = True

        def forget() -> None:
            if self.open.get(offer.terms.request_id) is offer:
                desk.withdraw(offer)
                self.open.pop(offer.terms.request_id, None)

        while self.open.get(offer.terms.request_id) is offer:
            with contextlib.suppress(KeyboardInterrupt):  # a second one must not leave it on offer
                self._loop.ask(forget)

    def take(self, seconds: float) -> list[Released]:
        queue, deadline = self._released, time.monotonic() + seconds
        taken: list[tuple[Offer, Released]] = []
        try:
            while True:
                news, ended = self._news, self._ended
                if queue:
                    with contextlib.suppress(IndexError):  # another thread has taken some
                        taken.extend(map(deque.popleft, itertools.repeat(queue, len(queue))))
                    taken = [each for each in taken if not each[0].withdrawn]
                if taken or ended or (left := deadline - time.monotonic()) <= 0:
                    return [released for _, released in taken]
                news.wait(left)
        except BaseException:
            queue.extendleft(reversed(taken))
            self._loop.post(self._announce)
            raise

    def _add(self, desk: Desk, offer: Offer) -> None:
        if self._loop.node.state is State.READY and not desk.retired:
            desk.add(offer)
        else:  # it raced with a drain, a sleep or the loss of a rank
            self._on_release(offer.released("revoked"))

    def _on_release(self, released: Released) -> None:
        if offer := self.open.pop(released.request_id, None):
            self._released.append((offer, released))
            self._announce()

    def _announce(self) -> None:
        news, self._news = self._news, Promise()
        news.set(None)

    def _end(self) -> None:
        self._ending = True
        for offer in list(self.open.values()):
            self._on_release(offer.released("revoked"))
        self._ended = True
        self._announce()
