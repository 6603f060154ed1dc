"""The commands of docs/rollouts.md as it gives them, for real engines behind a real router."""

import operator
import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import ROOT
from tests.engines import eventually
from tests.tools.monitor.tools import run

PAGE = (ROOT / "docs" / "rollouts.md").read_text()
_CLIENTS = 4
_PATIENCE = 300  # seconds
_ENOUGH = 20  # requests, of which an engine in service would get some

needs_curl_and_jq = pytest.mark.skipif(
    not (shutil.which("curl") and shutil.which("jq")), reason="the manual's commands use them"
)


def commands_for(router):
    """The block under that router's name: its `first` lines, and what follows each comment."""
    block = re.search(rf"\*\*{router}\*\*.*?```sh\n(.*?)```", PAGE, re.S)[1]
    first, *rest = re.split(r"^# (\w+)\n", block, flags=re.M)
    return {"first": first} | dict(zip(rest[::2], rest[1::2], strict=True))


def shell(command, router, engine, role):
    variables = {
        "ROUTER": router.url.removeprefix("http://"),
        "ENGINE": engine.url.removeprefix("http://"),
        "ROLE": role,
        "no_proxy": "*",
    }
    subprocess.run(
        ["bash", "-ec", command], env=os.environ | variables, check=True, timeout=_PATIENCE
    )


def drain(address):
    command = re.search(r"`pdkv (drain HOST:PORT.*?)`", PAGE)[1]
    code, output = run(*command.replace("HOST:PORT", address).split(), "--timeout", "60")
    assert code == 0, output


def posts_to(engine):
    """How many requests it has had, by its access log."""
    return len(re.findall(r'"POST /(generate|v1/)', engine.log.read_text(errors="replace")))


class Load:
    """Clients that never pause. Each calls `ask(number)`, which raises if its request fails."""

    def __init__(self, ask):
        self._ask = ask
        self._answered = [0] * _CLIENTS
        self._stopping = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(_CLIENTS)
        self._clients = [self._threads.submit(self._client, each) for each in range(_CLIENTS)]
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def _client(self, client):
        while not self._stopping.is_set():
            self._ask(self._answered[client] * _CLIENTS + client)
            self._answered[client] += 1

    def wait_until(self, condition):
        def holds():
            for client in self._clients:
                if client.done():
                    client.result()
            return condition()

        eventually(holds, _PATIENCE)

    def wait_for_more(self):
        """When this returns, the requests that were open have ended, and so have some more."""
        wanted = [count + _ENOUGH // _CLIENTS for count in self._answered]
        self.wait_until(lambda: all(map(operator.ge, self._answered, wanted)))

    def check_that_it_avoids(self, engine):
        self.wait_for_more()
        before = posts_to(engine)
        self.wait_for_more()
        assert posts_to(engine) == before > 0
