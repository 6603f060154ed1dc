"""vLLM engines and vllm-router as child processes, on this machine's CPU and on loopback.

scripts/serve, tests/integrations/vllm and benchmarks/vllm_*.py all start theirs here.
"""

import contextlib
import functools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 900  # seconds, for a start or a request on a busy machine
# In `Server.metrics()`: vLLM's own counts of prompt tokens, by where their KV came from.
COMPUTED = "vllm:prompt_tokens_by_source_total:local_compute"
CACHED = "vllm:prompt_tokens_by_source_total:local_cache_hit"
LOADED = "vllm:prompt_tokens_by_source_total:external_kv_transfer"

_OPTIONAL_FILES = ["generation_config.json", "merges.txt", "special_tokens_map.json"]
_OPTIONAL_FILES += ["tokenizer.json", "tokenizer_config.json", "vocab.json"]
_ENGINE_ENVIRONMENT = {
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_ENGINE_READY_TIMEOUT_S": str(PATIENCE),
    # A router loses a request that it sends just as the server closes an idle connection.
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
    # An engine of one device keeps its worker in the scheduler's process, as it does on an NPU.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Left to itself, each engine would take every core.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_free(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
        return True


_ports = iter(random.sample(range(20000, 30000, 2), 5000))


def free_port():
    """A free port whose successor is free too.

    Both are below the range that the kernel hands out, so they stay free while an engine starts.
    """
    return next(port for port in _ports if is_free(port) and is_free(port + 1))


class Server:
    """Runs `python -m COMMAND`. Use it in a `with` block, which ends it and all its children."""

    def __init__(self, command, port, log, environment=None):
        self.port = port
        self.url = f"http://{HOST}:{port}"
        self.log = Path(log)
        self._killed = False
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *map(str, command)],
                env=os.environ | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def failure(self, what):
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-60:])
        return RuntimeError(f"{tail}\n\nThe server at {self.url} {what}; its log is {self.log}")

    def wait_until_ready(self, path="/health"):
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self.open(path):
                return self
            time.sleep(0.25)
        raise self.failure("did not start")

    def open(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        return _http.open(urllib.request.Request(self.url + path, data, headers), timeout=PATIENCE)

    def post(self, path, body, headers=None):
        with self.open(path, body, headers) as response:
            return json.loads(response.read() or "null")

    def metrics(self):
        """Each series summed over its labels; and by `reason` or `source`, as "name:value"."""
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        totals = {}
        for family in families:
            for sample in family.samples:
                keys = [sample.name]
                for label in sample.labels.keys() & {"reason", "source"}:
                    keys.append(f"{sample.name}:{sample.labels[label]}")
                for key in keys:
                    totals[key] = totals.get(key, 0) + sample.value
        return totals

    @contextlib.contextmanager
    def counting(self):
        """Gives how the series in `metrics()` grew in the block."""
        grown = Counter()
        before = self.metrics()
        yield grown
        grown.update(self.metrics())
        grown.subtract(before)

    def kill(self):
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        finally:
            self.kill()


@contextlib.contextmanager
def frozen(servers):
    """Stops these servers and all their children for the length of a `with` block."""
    for each in servers:
        os.killpg(each.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for each in servers:
            os.killpg(each.process.pid, signal.SIGCONT)


def engine(role, port, log, *, model=SMOLLM2, arguments=(), environment=None, **transfer):
    """`role` is "producer", "consumer" or "both", and `transfer` goes into --kv-transfer-config."""
    transfer = {
        "kv_connector": "PdkvConnector",
        "kv_role": f"kv_{role}",
        "kv_load_failure_policy": "recompute",
    } | transfer
    command = [
        *("vllm.entrypoints.openai.api_server", "--host", HOST, "--port", port),
        *("--model", model_directory(model), "--served-model-name", model),
        *("--dtype", "float32", "--enforce-eager", "--max-model-len", 1024, "--max-num-seqs", 8),
        *("--block-size", 32, "--kv-cache-memory-bytes", 256 << 20),
        *("--max-num-batched-tokens", 1024),  # vLLM 0.23 warms up with this many
        *("--kv-transfer-config", json.dumps(transfer), *arguments),
    ]
    return Server(command, port, log, _ENGINE_ENVIRONMENT | (environment or {}))


@functools.cache
def model_directory(model):
    """A model on the hub is downloaded file by file, as transformers does it."""
    if Path(model).is_dir():
        return model
    hf_hub_download(model, "config.json")
    for name in _OPTIONAL_FILES:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(model, name)
    return str(Path(hf_hub_download(model, "model.safetensors")).parent)


def router(prompt, decode, port, log):
    command = [
        *("vllm_router.launch_router", "--host", HOST, "--port", port, "--vllm-pd-disaggregation"),
        *("--prefill", prompt.url, "--decode", decode.url, "--worker-startup-check-interval", 1),
        *("--prometheus-host", HOST, "--prometheus-port", free_port()),
        *("--health-check-timeout-secs", 60),
    ]
    return Server(command, port, log)


def ask_prompt_engine(server, body, path="/v1/completions", *, last_turn=None):
    """The first half of a proxy's work, as vllm-router, vllm-ascend's proxy and llm-d all do it.

    `last_turn` is the `kv_transfer_params` of an earlier answer, which a proxy for chats passes on.
    """
    nulls = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    parameters = (last_turn or nulls) | {"do_remote_decode": True, "do_remote_prefill": False}
    short = {"stream": False, "max_tokens": 1, "min_tokens": 1, "kv_transfer_params": parameters}
    return body | {"kv_transfer_params": server.post(path, body | short)["kv_transfer_params"]}
