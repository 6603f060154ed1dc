"""Real engines that reuse KV in both directions, and a client that plays the proxy of a chat."""

import contextlib
import itertools
import json
import random
import re
import subprocess
import sys
import uuid

from scripts import vllm_servers as servers
from tests import ROOT
from tests.integrations.vllm import tiny_models
from tests.integrations.vllm.pair import FAULT_SWITCH, SETTINGS, eventually, ids

ANSWER = 70  # tokens, which is more than the default of `kv_recompute_threshold`
QUESTION = 45


class Fleet:
    """Engines of one tiny model. One that restarts comes back on the same ports."""

    def __init__(self, name, directory):
        self.model = tiny_models.write(name, directory / name)
        self.engines = {}
        self._directory = directory
        self._flags = f"--skip-tokenizer-init --kv-cache-memory-bytes {32 << 20}"
        self._flags += f" {tiny_models.MODELS[name].flags} --enable-prefix-caching"
        self._ports = {}
        self._starts = itertools.count()

    def start(self, name, role, *, policy="recompute", flags="", **settings):
        """Starts an engine, or kills and replaces the one of this name. It does not wait."""
        if name in self.engines:
            self.engines[name].kill()
        port = self._ports.setdefault(name, servers.free_port())
        settings = SETTINGS | {"listen": self._control_address(name)} | settings
        self.engines[name] = servers.engine(
            role,
            port,
            self._directory / f"{name}-{next(self._starts)}.log",
            model=self.model,
            arguments=["--worker-extension-cls", FAULT_SWITCH, *f"{self._flags} {flags}".split()],
            environment={"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)},
            kv_load_failure_policy=policy,
            kv_connector_extra_config={"bidirectional_kv_xfer": True} | settings,
        )

    def wait_until_ready(self):
        for engine in self.engines.values():
            engine.wait_until_ready()
            alone(engine, self.body([5, 6, 7]))  # vLLM warns of this and that on a first request

    def close(self):
        with contextlib.ExitStack() as stack:
            for engine in self.engines.values():
                stack.push(engine)

    def __getitem__(self, name):
        return self.engines[name]

    def body(self, tokens, **more):
        body = {"model": self.model, "prompt": list(tokens), "max_tokens": ANSWER, "temperature": 0}
        return body | {"ignore_eos": True, "return_token_ids": True} | more

    def stats(self, name):
        """As `pdkv status` gives them."""
        command = [sys.executable, "-m", "pdkv", "status", "--json", "--timeout", "60s"]
        status = subprocess.check_output([*command, self._control_address(name)])
        return json.loads(status)["engines"][0]["stats"]

    def _control_address(self, name):
        return f"{servers.HOST}:{self._ports[name] + 1}"

    def wait_until_idle(self):
        gauges = ("vllm:kv_cache_usage_perc", "vllm:num_requests_running")
        for engine in self.engines.values():
            eventually(lambda engine=engine: not any(map(engine.metrics().get, gauges)))

    @contextlib.contextmanager
    def nothing_alarming(self):
        """What happens in the block is routine: no engine may log a warning or count a fault."""
        with contextlib.ExitStack() as stack:
            logs = [stack.enter_context(each.log.open()) for each in self.engines.values()]
            for log in logs:
                log.read()
            counts = [stack.enter_context(each.counting()) for each in self.engines.values()]
            yield
            self.wait_until_idle()
            alarms = [line for log in logs for line in log if re.search("WARNING|ERROR", line)]
        assert not alarms
        for grown in counts:
            assert not any(grown[f"pdkv_{name}_total"] for name in _FAULTS), grown


_FAULTS = ("recomputed_tokens", "unusable_tickets", "refused_tickets", "repeated_prefills")


def alone(engine, body):
    """What one engine answers when it computes everything. The salt rules out a prefix hit."""
    return ids(engine.post("/v1/completions", body | {"cache_salt": uuid.uuid4().hex}))


class Chat:
    """A chat that shares no block with any other. A test may edit `history` between turns."""

    _seeds = itertools.count()

    def __init__(self, fleet):
        self.history = []
        self.last_turn = None  # the `kv_transfer_params` of the last answer
        self._fleet = fleet
        self._dice = random.Random(next(self._seeds))
        self._ticketed = None

    def words(self, count):
        return self._dice.choices(range(3, tiny_models.VOCABULARY), k=count)

    def say(self, count=QUESTION):
        self.history += self.words(count)

    def prefill(self, engine, **more):
        """The first half of a turn. Returns how the prompt engine's series grew."""
        body = self._fleet.body(self.history, **more)
        with engine.counting() as grown:
            self._ticketed = servers.ask_prompt_engine(engine, body, last_turn=self.last_turn)
        return grown

    def decode(self, engine):
        """The second half. Returns the answer, which joins the history."""
        answer = engine.post("/v1/completions", self._ticketed)
        self.last_turn = answer["kv_transfer_params"]
        self.history += ids(answer)
        return ids(answer)

    def turn(self, prompt, decode, **more):
        """Both halves, which must give one engine's answer. Returns what `prefill` does."""
        expected = alone(prompt, self._fleet.body(self.history, **more))
        grown = self.prefill(prompt, **more)
        assert self.decode(decode) == expected
        return grown
