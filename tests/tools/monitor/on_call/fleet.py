"""A fleet under watch: hosts with engines and a monitor each, and a router that keeps them busy.

All times here are in the scaled minutes of the rules.
"""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pdkv
from tests.tools.cli.commands import PDKV, run, started
from tests.tools.monitor.on_call.engines import TOKENS, Engine

_CONTROL_PORT, _MONITOR_PORT = 7000, 9400
_REQUESTS = 12  # in a minute
_PATIENCE = 90  # minutes; three times the longest `for`
_WINDOW = 6  # minutes after which a rate() has seen all of an event, and then let go of it
_HOSTS = itertools.count(1)
# Starting processes takes most of the CPU time. If all fleets did so at once, a monitor's restart
# could take as long as an outage.
_STARTING = threading.Lock()


class Host:
    """It has a loopback address of its own, so its ports stay free while it restarts something."""

    def __init__(self, fleet, role, count, **settings):
        self.role = role
        self.ip = f"127.{64 + os.getpid() % 128}.{os.getpid() >> 7 & 255}.{next(_HOSTS)}"
        self.target = f"{self.ip}:{_MONITOR_PORT}"
        self.addresses = [f"{self.ip}:{_CONTROL_PORT + number}" for number in range(count)]
        self.engines = [None] * count
        self._fleet = fleet
        self._settings = settings
        self._env = {"PDKV_SECRET": settings["secret"], "OPENBLAS_NUM_THREADS": "1"}

    def start_engine(self, number=0, **changes):
        fleet, address = self._fleet, self.addresses[number]
        settings = self._settings | changes
        engine = Engine(fleet.keep, self.role, address, fleet.minute, **settings)
        self.engines[number] = engine
        fleet.engines.append(engine)
        return engine

    def start_engines(self):
        for number in range(len(self.engines)):
            self.start_engine(number)

    def start_monitor(self):
        agents = [f"--agent={address}" for address in self.addresses]
        serve = f"--host={self.ip}", f"--port={_MONITOR_PORT}"
        timeout = f"--timeout={self._fleet.minute / 2}"  # so that a scrape outlasts a silent engine
        monitor = started(*PDKV, "monitor", *agents, *serve, timeout, env=self._env)
        self.monitor = self._fleet.keep(monitor)

    def restart_monitor(self):
        with _STARTING:
            self.monitor.kill()
            self.monitor.wait()
            self.start_monitor()
            self.wait_for_monitor()

    def wait_for_monitor(self):
        assert "Serving" in self.monitor.stdout.readline()

    def drain(self, engine):
        run(*PDKV, "drain", engine.address, "--idle=0.1", "--timeout=30", env=self._env)


def plain_request(number, prompt, decode):
    try:
        ticket = prompt.front.prefill(f"request {number}")
    except pdkv.PdkvError:
        # A router that sends to both engines at once has the decode engine try all the same.
        ticket = pdkv.OfferName(prompt.address, f"request {number}", len(TOKENS))
    decode.decode(ticket)


class Fleet:
    """The router gives each pair of `pairs` a request in turn, however sick its engines are.

    `request(number, prompt, decode)` is what it does for each.
    """

    def __init__(self, name, on_call, keep):
        self.name = name
        self.minute = on_call.minute
        self.keep = keep
        self.hosts = []
        self.engines = []  # all that were ever started
        self.pairs = []
        self.request = plain_request
        self._on_call = on_call
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(4 * _REQUESTS)
        self._failures = []
        self._router = self._threads.submit(self._route)

    def close(self):
        self._stopping.set()
        self._router.result()
        self._on_call.scrape(self.name, {})
        for engine in self.engines:  # or a request could wait for a frozen one for ever
            engine.kill()
        self._threads.shutdown()
        assert not self._failures

    def _route(self):
        for number in itertools.count():
            if self._stopping.wait(self.minute / _REQUESTS):
                return
            if pairs := self.pairs:
                self._threads.submit(self._serve, number, *pairs[number % len(pairs)])

    def _serve(self, number, prompt, decode):
        try:
            self.request(number, prompt, decode)
        except pdkv.PdkvError:  # an engine is down, and the client gets an error
            pass
        except Exception as error:
            self._failures.append(error)

    # What an operator does

    def add_host(self, role, count=1, **changes):
        """Prometheus starts to scrape it. Nothing runs there yet."""
        policy = {"call_timeout": self.minute, "heartbeat": self.minute / 2}
        policy["pull_timeout"] = 2 * self.minute
        settings = {"secret": "ours", "weights": "v1", "lease": 2 * self.minute, "policy": policy}
        settings["log"] = self._on_call.folder / f"{self.name}.log"
        host = Host(self, role, count, **settings | changes)
        self.watch(host)
        return host

    def watch(self, host):
        self.hosts.append(host)
        self._publish()

    def remove_host(self, host):
        self.hosts.remove(host)
        self._publish()

    def _publish(self):
        self._on_call.scrape(self.name, {host.target: f"{host.role}-pods" for host in self.hosts})

    def start(self, *hosts):
        """Returns when Prometheus has seen all their engines in service."""
        with _STARTING:
            for host in hosts:
                host.start_monitor()
                host.start_engines()
            for host in hosts:
                host.wait_for_monitor()
        for host in hosts:
            self.wait_in_service(host)

    def wait_in_service(self, host):
        for engine in host.engines:
            engine.wait_until_started()
        serving = f'pdkv_in_service{{instance="{host.target}"}} == 1 and pdkv_up == 1'
        self.until(lambda: len(self._on_call.query(serving)) == len(host.engines))

    def route(self, prompts, decodes):
        self.pairs = list(itertools.product(prompts, decodes))

    def serve(self, prompts=1, decodes=1, *, prompt=None, decode=None):
        """A host for each pool, with these settings. Returns them once KV flows."""
        hosts = (
            self.add_host("prompt", prompts, **prompt or {}),
            self.add_host("decode", decodes, **decode or {}),
        )
        self.start(*hosts)
        self.route(hosts[0].engines, hosts[1].engines)
        self._wait_until_kv_flows()
        return hosts

    def _wait_until_kv_flows(self):
        self.wait_for('increase(pdkv_pulls_total{FLEET,status="SUCCESS"}[3m]) > 0')

    # Time

    def wait(self, minutes):
        time.sleep(minutes * self.minute)

    def until(self, condition):
        for _ in range(2 * _PATIENCE):
            if value := condition():
                return value
            self.wait(0.5)
        trouble = self.query("ALERTS{FLEET} or pdkv:trouble{FLEET}")
        raise AssertionError(f"waited in vain, with {self._told()} and {trouble}")

    def query(self, expression):
        return self._on_call.query(expression.replace("FLEET", f'fleet="{self.name}"'))

    def wait_for(self, expression):
        """Until the query has an answer. FLEET in it stands for this fleet's label."""
        return self.until(lambda: self.query(expression))

    # What the person on call gets

    def _told(self):
        return [notice[:3] for notice in self._on_call.notices(self.name)]

    def _settle(self):
        """Wait until no alert is on its way. One that stays pending fires, which ends this too."""
        self.wait(_WINDOW)
        self.until(lambda: not self.query('ALERTS{FLEET,alertstate="pending"}'))

    def _ever_fired(self):
        fired = self.query('last_over_time(ALERTS{FLEET,alertstate="firing"}[1d])')
        return [labels["alertname"] for labels in fired]

    def stays_quiet(self):
        self._settle()
        if self.pairs:
            self._wait_until_kv_flows()
        assert (self._ever_fired(), self._told()) == ([], [])

    def pages(self, *names, engines=1):
        """One page, with one of these names and an alert for so many engines. Gives its text."""
        return self._notifies("pager", names, engines)

    def warns(self, name):
        return self._notifies("chat", [name], 1)

    def _notifies(self, receiver, names, count):
        first, *_ = self.until(lambda: self._on_call.notices(self.name))
        assert first.name in names, self._told()
        self._settle()
        assert self._told() == [(receiver, "firing", first.name)]
        assert self._ever_fired() == [first.name] * count
        assert len(self.query("ALERTS{FLEET}")) == count
        return " ".join(text for alert in first.alerts for text in alert["annotations"].values())

    def recovers(self):
        """The one alert resolves, and what is left of its fault raises no other."""
        fired = self._ever_fired()
        (receiver, _, name), *_ = self.until(lambda: len(self._told()) > 1 and self._told())
        self.until(lambda: not self.query("ALERTS{FLEET}"))
        assert self._told() == [(receiver, "firing", name), (receiver, "resolved", name)]
        assert self._ever_fired() == fired
