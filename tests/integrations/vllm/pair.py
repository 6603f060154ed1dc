"""A real prompt engine and a real decode engine behind vllm-router."""

import contextlib
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pdkv
from scripts import vllm_servers as servers
from tests import ROOT

BLOCK = 32
# No deadline may pass merely because the machine is busy. Small waves give a pull several calls.
SETTINGS = {
    "lease": "10min",
    "policy": {
        "pull_timeout": 120,
        "call_timeout": 30,
        "wave_blocks": 2,
        "breaker_failures": 1000,
        "actions": {"FAILED": "recompute"},
    },
}
FAULT_SWITCH = "tests.integrations.vllm.fault_switch.FaultSwitch"
_WORDS = "the a river stone engine quiet over under green seven letter window runs keeps old of"


def text(seed, words):
    """A prompt that shares no block with another seed's."""
    return " ".join([f"Story {seed}:", *random.Random(seed).choices(_WORDS.split(), k=words)])


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in two minutes"
        time.sleep(0.05)


def together(work, items, at_a_time=8):
    with ThreadPoolExecutor(at_a_time) as pool:
        return list(pool.map(work, items))


def texts(answer):
    return [choice["text"] for choice in sorted(answer["choices"], key=lambda c: c["index"])]


def ids(answer):
    return answer["choices"][0]["token_ids"]


def call(engine, method, *args):
    """Calls a method of the worker extension, in an engine of one device."""
    return engine.post("/collective_rpc", {"method": method, "args": args})["results"][0]


class Pair:
    """An engine that is replaced comes back on the same HTTP port and the same control port."""

    def __init__(self, model, logs, *, routed=True, environment=None, extension=FAULT_SWITCH):
        self._extension = extension
        self._environment = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)} | (
            environment or {}
        )
        self.model, self._logs, self._routed = model, logs, routed
        self.prompt = self.decode = self.router = None
        self._ports = {side: servers.free_port() for side in ("prompt", "decode")}
        self.control_ports = {side: servers.free_port() for side in ("prompt", "decode")}
        self._running, self._arguments = {}, {}
        self._starts = 0

    def start(self, **arguments):
        """`prompt=` and `decode=` are command lines. An engine that has its own already stays."""
        arguments = dict(arguments.items() - self._arguments.items())
        self._arguments |= arguments
        self._starts += 1
        for name in ("router", *arguments):
            self._stop(name)
        for side, command_line in arguments.items():
            self._running[side] = servers.engine(
                "producer" if side == "prompt" else "consumer",
                self._ports[side],
                self._logs / f"{side}-{self._starts}.log",
                model=self.model,
                arguments=[
                    *("--worker-extension-cls", self._extension),
                    *command_line.split(),
                ],
                environment=self._environment,
                kv_connector_extra_config=SETTINGS | {"listen": self.control_address(side)},
            )
        self.prompt = self._running["prompt"].wait_until_ready()
        self.decode = self._running["decode"].wait_until_ready()
        if not self._routed:
            return
        log = self._logs / f"router-{self._starts}.log"
        self._running["router"] = servers.router(self.prompt, self.decode, servers.free_port(), log)
        self.router = self._running["router"].wait_until_ready()

    def _stop(self, name):
        with self._running.pop(name, contextlib.nullcontext()):
            pass

    def close(self):
        with contextlib.ExitStack() as stack:
            for server in self._running.values():
                stack.push(server)

    def control_address(self, side, engine=0):
        return f"{servers.HOST}:{self.control_ports[side] + engine}"

    def body(self, prompt, **more):
        return {"model": self.model, "prompt": prompt, "max_tokens": 8, "temperature": 0} | more

    def alone(self, bodies, path="/v1/completions"):
        """A single engine's answers. Neither engine has anything in its prefix cache afterwards."""
        answers = together(lambda body: self.prompt.post(path, body), bodies)
        self.forget(self.prompt)
        self.forget(self.decode)
        return answers

    def forget(self, engine):
        self.wait_until_idle()
        engine.post("/reset_prefix_cache", {})

    def ticketed(self, body):
        return servers.ask_prompt_engine(self.prompt, body)

    def decoded(self, body):
        return texts(self.decode.post("/v1/completions", body))

    def routed(self, body):
        return texts(self.router.post("/v1/completions", body))

    def _alive(self):
        return [engine for engine in (self.prompt, self.decode) if engine.process.poll() is None]

    def wait_until_idle(self):
        gauges = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running")
        for engine in self._alive():
            eventually(lambda engine=engine: not any(map(engine.metrics().get, gauges)))

    @contextlib.contextmanager
    def counting(self):
        """Gives how the engines' counters grew in the block, once both caches are free again."""
        grown, before = Counter(), {engine: engine.metrics() for engine in self._alive()}
        yield grown
        self.wait_until_idle()
        for engine in self._alive():
            for name, value in engine.metrics().items():
                short = name.removeprefix("pdkv_").replace("_total", "")
                grown[short] += value - before[engine].get(name, 0)

    @contextlib.contextmanager
    def faults(self, rules, rank="any"):
        """Puts rules like PDKV_SIM_FAULTS's in force in the decode engine. One must strike."""
        self._call_workers("start_faults", rules, str(rank))
        try:
            yield
        finally:
            self._call_workers("stop_faults")
        assert self.faults_fired(), f"{rules} struck nothing"

    def decode_stats(self):
        """As `pdkv status` gives them, once a heartbeat has brought them from the workers."""
        time.sleep(2 * pdkv.Policy().heartbeat)
        command = [sys.executable, "-m", "pdkv", "status", "--json", "--timeout", "60s"]
        status = json.loads(subprocess.check_output([*command, self.control_address("decode")]))
        return status["engines"][0]["stats"]

    def faults_fired(self):
        return sum(map(int, self._call_workers("faults_fired")))

    def _call_workers(self, method, *args):
        return self.decode.post("/collective_rpc", {"method": method, "args": args})["results"]
