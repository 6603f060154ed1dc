"""An offer's lease in a process that keeps being paused, on a clock that the test turns."""

import pdkv
from pdkv.core.kernel import Signal
from pdkv.core.offers.book import Book
from pdkv.core.offers.offer import Offer, Readers, Terms
from pdkv.core.runtime import Runtime
from pdkv.wire.ticket import PromptDigest

LEASE = 5


def test_many_pauses_put_off_the_expiry_only_once():
    runtime, ended = Runtime(0.0, pdkv.Policy(), lambda: 0.5, lambda: "ab"), []
    book = Book(runtime, LEASE, lambda _: ended.append(runtime.now))
    ticket = pdkv.Ticket(2, "127.0.0.1:1", "a", "b", 4, LEASE)
    terms, prompt = Terms("req", [[0]], 4, 4), PromptDigest(None, None)
    book.add(Offer(terms, ticket, Readers(1), Signal(runtime), epoch=0, prompt=prompt))
    for now in range(7, 70, 7):
        runtime.now = now
        runtime.run()
    assert ended == [14]
