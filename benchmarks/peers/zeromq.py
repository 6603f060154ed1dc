"""Plain pyzmq: a bare round trip, and the transfer that one would write in an afternoon."""

import threading
import time

import numpy as np
import zmq

from .base import PULL_TIMEOUT, End


def _socket(kind):
    made = zmq.Context.instance().socket(kind)
    made.hwm = made.linger = made.copy_threshold = 0
    return made


def _listen(kind, answer):
    """Call `answer(socket)` for ever, on a thread of its own. Gives the address."""
    door = _socket(kind)
    address = f"tcp://127.0.0.1:{door.bind_to_random_port('tcp://127.0.0.1')}"

    def serve():
        while True:
            answer(door)

    threading.Thread(target=serve, daemon=True).start()
    return address


def _dial(kind, address):
    made = _socket(kind)
    made.rcvtimeo = PULL_TIMEOUT * 1000
    made.connect(address)
    return made


def echo():
    return _listen(zmq.ROUTER, lambda door: door.send_multipart(door.recv_multipart()))


def round_trips(address, count):
    """The time of each of `count` round trips, for a message about as large as pdkv's."""
    times = []
    message = bytes(200)
    with _dial(zmq.DEALER, address) as line:
        for _ in range(1 + count):
            started = time.perf_counter()
            line.send(message)
            line.recv()
            times.append(time.perf_counter() - started)
    return times[1:]  # the first includes connecting


class Gathered(End):
    """The source gathers each tensor's blocks into one frame, and the reader scatters them."""

    def describe(self):
        return _listen(zmq.PAIR, self._send)

    def _send(self, door):
        src = np.frombuffer(door.recv(), np.int64)
        for tensor in self.tensors:
            door.send(tensor.take(src, axis=0), copy=False)

    def connect(self, address):
        self._line = _dial(zmq.PAIR, address)

    def pull(self, src, dst):
        self._line.send(np.array(src, np.int64))
        dst = np.array(dst)
        for tensor in self.tensors:
            frame = self._line.recv(copy=False)
            tensor[dst] = np.frombuffer(frame, np.uint8).reshape(-1, *tensor.shape[1:])
