"""A real Prometheus and Alertmanager on loopback, and the person on call, whom they notify.

They run the example rules and routes with every duration scaled, so that a minute passes in about a
second. Nothing else in those files is changed, but for the receivers' port.
"""

import contextlib
import json
import re
import shutil
import subprocess
import threading
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import psutil
import pytest

from pdkv.tools.rig.child import die_with_parent
from tests import ROOT
from tests.engines import eventually

_MINUTES = {"s": 1 / 60, "m": 1, "h": 60, "d": 24 * 60}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def scaled(text, minute):
    """With each duration in the text scaled, so that 1m takes `minute` seconds."""

    def scale(duration):
        return f"{round(int(duration[1]) * _MINUTES[duration[2]] * minute * 1000)}ms"

    return re.sub(r"\b(\d+)([smhd])\b", scale, text)


class Notice(NamedTuple):
    """One message from Alertmanager."""

    receiver: str
    status: str
    name: str
    alerts: list


def _program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.skip(f"needs {names[0]}; .ci/run shows how to get it from Debian")


class OnCall:
    """All fleets share these servers, and are told apart by the label `fleet`.

    `folder` gets the servers' files and logs, and a log for each fleet.
    """

    def __init__(self, folder, minute):
        self.minute = minute
        self.folder = folder
        self._notices = []
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        prometheus = _program("prometheus")
        alertmanager = _program("prometheus-alertmanager", "alertmanager")
        with contextlib.ExitStack() as self._stack:
            webhook = self._start_webhook()
            notifier = self._start_alertmanager(alertmanager, webhook)
            self._prometheus = self._start_prometheus(prometheus, notifier)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start_webhook(self):
        notices = self._notices

        class Webhook(BaseHTTPRequestHandler):
            def do_POST(self):
                notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = self._stack.enter_context(HTTPServer(("127.0.0.1", 0), Webhook))
        threading.Thread(target=server.serve_forever).start()
        self._stack.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    def _start_alertmanager(self, program, webhook):
        routes = scaled((ROOT / "examples/alertmanager.yml").read_text(), self.minute)
        routes, receivers = re.subn(r"(?<=url: http://)[^/]+", webhook, routes)
        assert receivers == 2
        (self.folder / "alertmanager.yml").write_text(routes)
        return self._serve(
            program,
            "--config.file=alertmanager.yml",
            "--storage.path=alertmanager-data",
            "--cluster.listen-address=",
        )

    def _start_prometheus(self, program, alertmanager):
        rules = scaled((ROOT / "examples/alerts.yml").read_text(), self.minute)
        (self.folder / "alerts.yml").write_text(rules)
        config = {
            "global": {
                "scrape_interval": "1m",
                "scrape_timeout": "1m",
                "evaluation_interval": "1m",
            },
            "rule_files": ["alerts.yml"],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [{"job_name": "any", "file_sd_configs": [{"files": ["*.json"]}]}],
        }
        (self.folder / "prometheus.yml").write_text(scaled(json.dumps(config), self.minute))
        return self._serve(
            program,
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=prometheus-data",
            scaled("--query.lookback-delta=5m", self.minute),
            "--scrape.discovery-reload-interval=100ms",
        )

    def _serve(self, program, *options):
        """Start it on a free port, and give its address once it is ready."""
        log = self.folder / f"{program.rpartition('/')[2]}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [program, "--web.listen-address=127.0.0.1:0", *options],
                cwd=self.folder,
                stdout=output,
                stderr=output,
                preexec_fn=die_with_parent,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

        def ready():
            assert process.poll() is None, log.read_text()
            for socket in psutil.Process(process.pid).net_connections():
                if socket.status == psutil.CONN_LISTEN:
                    address = f"127.0.0.1:{socket.laddr.port}"
                    with contextlib.suppress(OSError), _DIRECT.open(f"http://{address}/-/ready"):
                        return address
            return None

        return eventually(ready, seconds=120)

    def scrape(self, fleet, jobs):
        """`jobs` has the job's name for each of the fleet's monitors, by its address."""
        groups = [
            {"targets": [address], "labels": {"fleet": fleet, "job": job}}
            for address, job in jobs.items()
        ]
        draft = self.folder / f"{fleet}.draft"
        draft.write_text(json.dumps(groups))
        draft.rename(draft.with_suffix(".json"))

    def query(self, expression):
        """The labels of each sample."""
        question = urllib.parse.urlencode({"query": scaled(expression, self.minute)})
        with _DIRECT.open(f"http://{self._prometheus}/api/v1/query?{question}") as answer:
            return [sample["metric"] for sample in json.load(answer)["data"]["result"]]

    def broken_rules(self):
        """The samples that show that an evaluation has failed at any time."""
        with _DIRECT.open(f"http://{self._prometheus}/metrics") as answer:
            failures = r"^prometheus_rule_evaluation_failures_total.* [1-9].*"
            return re.findall(failures, answer.read().decode(), re.M)

    def notices(self, fleet):
        return [
            Notice(
                each["receiver"], each["status"], each["groupLabels"]["alertname"], each["alerts"]
            )
            for each in list(self._notices)
            if each["groupLabels"]["fleet"] == fleet
        ]
