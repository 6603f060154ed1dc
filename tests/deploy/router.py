"""A router with clients that never pause, over engines in processes of their own."""

import contextlib
import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.engines import eventually

_CLIENTS = 4
_QUEUE_SECONDS = 0.02  # at most, between a request's two engines


class Upstream:
    """The router's view of an engine. `running` counts the requests in it or on their way."""

    def __init__(self, remote, installed):
        self.address, self.stop = remote.address, remote.kill
        self.installed = installed  # where its release is, unless that is this checkout
        self.running = 0
        self._remote, self._pipe = remote, threading.Lock()

    def run(self, *request):
        with self._pipe:
            return self._remote.run(*request)


class Router:
    """Each request takes one prompt engine and one decode engine of the pools in service."""

    def __init__(self, prompts, decodes):
        self.pools = {"prompt": list(prompts), "decode": list(decodes)}
        self.lock = threading.Lock()
        self.served, self.failures = Counter(), []
        self._flowing, self._stopping = threading.Event(), threading.Event()
        self._numbers, self._slow, self._waiting = itertools.count(), (), []

    def __enter__(self):
        self._flowing.set()
        self._threads = ThreadPoolExecutor(_CLIENTS)
        self._clients = [self._threads.submit(self._client) for _ in range(_CLIENTS)]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._flowing.set()
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def _client(self):
        while not self._stopping.is_set():
            with self.lock:
                request = f"req-{next(self._numbers)}"
                prompt, decode = (random.choice(self.pools[role]) for role in ("prompt", "decode"))
                prompt.running += 1
                decode.running += 1
            ticket = self._call(prompt, request)
            self._queue(prompt)
            if (outcome := self._call(decode, request, ticket)) == "ok":
                with self.lock:
                    self.served[prompt, decode] += 1
            else:
                self.failures.append(outcome)

    def _call(self, engine, *request):
        try:
            return engine.run(*request)
        finally:
            with self.lock:
                engine.running -= 1

    def _queue(self, prompt):
        self._stopping.wait(random.uniform(0, _QUEUE_SECONDS))
        if prompt in self._slow:
            self._waiting.append(prompt)
            self._flowing.wait()

    @contextlib.contextmanager
    def queueing(self, prompt):
        """In this block, at least one of that engine's tickets waits for its decode engine."""
        self._flowing.clear()
        self._slow = (prompt,)
        eventually(lambda: prompt in self._waiting)
        try:
            yield
        finally:
            self._slow = ()
            self._flowing.set()

    def wait_for_every_pair(self):
        pairs = list(itertools.product(*self.pools.values()))
        eventually(lambda: self.failures or all(self.served[pair] for pair in pairs))
        assert self.failures == []
