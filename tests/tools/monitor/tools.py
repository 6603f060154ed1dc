"""The operator's commands in processes of their own, and a peer that says what it is told to."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading

import zmq
from prometheus_client.parser import text_string_to_metric_families

import pdkv
from pdkv.wire import messages
from tests import ROOT
from tests.sides import PATIENCE

NASTY = "[bold]x[/nope] :smile: \x1b[2J\x9b2J\nforged"
TAMED = r"[bold]x[/nope] :smile: \x1b[2J\x9b2J\nforged"


def start(*words, env=None, **streams):
    return subprocess.Popen(
        [sys.executable, "-m", "pdkv", *map(str, words)],
        cwd=ROOT,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | (env or {}),
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | streams,
    )


def run(*words, env=None):
    """The exit code and all the output."""
    with start(*words, env=env) as process:
        output = process.stdout.read()
    assert "Traceback" not in output, output
    return process.returncode, output


class Monitor:
    def __init__(self, *agents, options=(), env=None):
        named = [word for agent in agents for word in ("--agent", getattr(agent, "address", agent))]
        self.process = start("monitor", *named, "--port", 0, *options, env=env)
        self.banner = self.process.stdout.readline()
        served = re.match(r"Serving http://(\S+)", self.banner)
        assert served, self.banner + self.process.communicate()[0]
        self.address = served[1]

    def send(self, path):
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE)
        connection.request("GET", path)
        return connection

    def get(self, path):
        connection = self.send(path)
        response = connection.getresponse()
        body = response.read().decode()
        connection.close()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(body) if is_json else body

    def reasons(self, path="/health"):
        status, body = self.get(path)
        return status, [engine["reason"] for engine in body["engines"]]

    def loads(self, query=""):
        status, body = self.get(f"/v1/loads?{query}")
        assert status == 200
        return body["loads"]

    def samples(self, path="/metrics"):
        """By name and label values, the engine's number first."""
        status, text = self.get(path)
        assert status == 200
        return {
            (sample.name, sample.labels.pop("dp_rank"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        output, _ = self.process.communicate()
        assert (self.process.returncode, output) == (0, "")


class Impostor:
    """Answers on a control port with `replies[type of request]`, through `rewrite`."""

    def __init__(self, health=None, **stats):
        with pdkv.TicketHolder() as holder:
            answer = messages.Inspected("", health or messages.Health(), holder.stats() | stats)
        self.replies = {
            messages.Inspect: answer,
            messages.Follow: messages.refuse(pdkv.Status.FEATURE_NOT_ENABLED, "it has no news"),
            messages.Knock: messages.DONE,
            messages.Hello: messages.Welcome("", ()),
        }
        self.rewrite = lambda frame: frame
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self.address = f"127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        with self._socket as socket:
            socket.linger = 0
            try:
                while True:
                    route, frame = socket.recv_multipart()
                    asked = messages.decode_requests(frame)
                    replies = [(number, self.replies[type(each)]) for number, each in asked]
                    socket.send_multipart([route, self.rewrite(messages.encode(replies))])
            except zmq.ContextTerminated:
                pass

    def from_the_future(self):
        self.rewrite = lambda frame: b"pdkv\0\x63\0\x62" + frame[8:]
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.term()
        self._thread.join()
