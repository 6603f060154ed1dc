"""A bad network in front of a lease desk: it loses, delays, repeats and reorders messages."""

import queue
import threading

import msgspec
import zmq

from pdkv.wire import messages
from tests.sides import PATIENCE


class Relay:
    """`copies(message)` says how often to pass on a request, or `reply_copies` the reply to it.

    A request with no copy is kept for `next_kept`, and can be delivered later. `rewrite` may change
    the frames that go back. All three may be replaced at any time.
    """

    def __init__(self, address):
        self.copies = self.reply_copies = lambda request: 1
        self.rewrite = lambda frame: frame
        self._context = zmq.Context()
        self._front, self._back = self._context.socket(zmq.ROUTER), self._context.socket(zmq.DEALER)
        self.address = f"127.0.0.1:{self._front.bind_to_random_port('tcp://127.0.0.1')}"
        self._back.connect(f"tcp://{address}")
        self._requests = []  # (route, its own number, message), by the number that we give it
        self._kept, self._due = queue.SimpleQueue(), queue.SimpleQueue()
        self._answered = set()
        self._changed = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def divert(self, ticket):
        return msgspec.structs.replace(ticket, address=self.address)

    def withhold(self, *kinds):
        self.copies = lambda request: 0 if isinstance(request, kinds) else 1

    def next_kept(self, kind=object):
        """Waits until a request of this kind is kept, and gives the number to `deliver` it by."""
        while True:
            number = self._kept.get(timeout=PATIENCE)
            _, _, request = self._requests[number]
            if isinstance(request, kind):
                return number

    def deliver(self, kept):
        """Pass on a kept request, and wait for the desk's answer."""
        with self._changed:
            self._answered.discard(kept)
            self._due.put(kept)
            assert self._changed.wait_for(lambda: kept in self._answered, PATIENCE)

    def _run(self):
        while not self._closing:
            ready, _, _ = zmq.select([self._front, self._back], [], [], 0.002)
            if self._front in ready:
                self._on_requests(*self._front.recv_multipart())
            if self._back in ready:
                self._on_replies(self._back.recv())
            while not self._due.empty():
                self._forward(self._due.get())

    def _on_requests(self, route, frame):
        for theirs, request in messages.decode_requests(frame):
            number, copies = len(self._requests), self.copies(request)
            self._requests.append((route, theirs, request))
            for _ in range(copies):
                self._forward(number)
            if not copies:
                self._kept.put(number)

    def _forward(self, number):
        self._back.send(messages.encode([(number, self._requests[number][2])]))

    def _on_replies(self, frame):
        for number, reply in messages.decode_replies(frame):
            route, theirs, request = self._requests[number]
            for _ in range(self.reply_copies(request)):
                self._front.send_multipart(
                    [route, self.rewrite(messages.encode([(theirs, reply)]))]
                )
            with self._changed:
                self._answered.add(number)
                self._changed.notify_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing = True
        self._thread.join()
        self._context.destroy(linger=0)
