"""SGLang's servers and its router as child processes, on this machine's CPU and on loopback.

tests/integrations/sglang and benchmarks/sglang_mooncake.py start theirs here.
"""

import os
import secrets
import urllib.error

import torch
import transformers

from scripts.vllm_servers import HOST, PATIENCE, Server, free_port

_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": HOST,
    # The router loses a request that it sends just as the server closes an idle connection.
    "SGLANG_TIMEOUT_KEEP_ALIVE": "3600",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "PDKV_ALLOW_DIAL": HOST,
}
_ADMIN_KEY = secrets.token_hex(16)  # SGLang updates weights only if it was started with one
_MOST_RANKS = 8  # in one server
VOCABULARY = 512


class _Administered(Server):
    def open(self, path, body=None, headers=None):
        return super().open(path, body, {"Authorization": f"Bearer {_ADMIN_KEY}"} | (headers or {}))


def make_model(directory, kind="llama", *, seed=0, **fields):
    """Random weights, large enough that the next token depends on all the KV of the prompt."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 4096, "initializer_range": 0.2}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **sizes | fields)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


def server(model, log, mode=None, *, backend="pdkv", tp=1, ports=None, arguments=(), env=None):
    """`mode` is "prefill", "decode", or None for one that does both.

    Give an earlier server's `ports` to start this one in its place.
    """
    port, bootstrap_port = ports or (free_port(), free_port())
    command = [
        *("sglang.launch_server", "--host", HOST, "--port", port),
        *("--model-path", model, "--skip-tokenizer-init", "--tp-size", tp, "--enable-metrics"),
        *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
        *("--grammar-backend", "none", "--disable-overlap-schedule", "--sleep-on-idle"),
        *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--skip-server-warmup"),
        *("--page-size", 16, "--max-total-tokens", 8192, "--context-length", 4096),
        *("--chunked-prefill-size", 64, "--max-running-requests", 4),
        *("--mem-fraction-static", 0.8, "--watchdog-timeout", 2 * PATIENCE),
        *("--admin-api-key", _ADMIN_KEY),
    ]
    if "--dp-size" not in arguments:  # its replicas would all take the same port
        command += ["--nccl-port", free_port()]
    if mode:
        command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", backend]
        command += ["--disaggregation-bootstrap-port", bootstrap_port]
        # The default needs CUDA.
        command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    cores = sorted(os.sched_getaffinity(0))
    anywhere = ",".join(map(str, cores))
    binding = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([anywhere] * _MOST_RANKS)}
    environment = _ENVIRONMENT | binding | (env or {})
    started = _Administered([*command, *arguments], port, log, environment)
    started.ports = port, bootstrap_port
    return started


def router(prefill, decode, log, *, arguments=()):
    port = free_port()
    command = [
        *("sglang_router.launch_router", "--host", HOST, "--port", port, "--pd-disaggregation"),
        *("--prefill", prefill.url, prefill.ports[1], "--decode", decode.url),
        *("--prometheus-host", HOST, "--prometheus-port", free_port()),
        # A failure must reach the caller, and a busy machine must not look like a dead server.
        *("--disable-retries", "--disable-circuit-breaker", "--disable-health-check"),
        *("--worker-startup-check-interval", 1),
    ]
    return Server([*command, *arguments], port, log, _ENVIRONMENT)


def wait_until_routing(router):
    """Wait on /readiness, since the router's /health answers before it knows both servers."""
    return router.wait_until_ready("/readiness")


def request(tokens, count, **more):
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    return {"input_ids": tokens, "sampling_params": sampling, **more}


def generate(server, body):
    """The answer, or for an error its status and text."""
    try:
        return server.post("/generate", body)
    except urllib.error.HTTPError as error:
        return {"status": error.code, "error": error.read().decode()}
