"""The pdkv transfer backend against SGLang's `mooncake_tcp`, in real servers on this CPU.

Run it with scripts/sglang-benchmark. Each backend gets a pair of servers and a router with the same
options, and they take turns with the same requests, one at a time. The figure is the time from
sending a request to the router until the first token arrives.

Each prompt is sent twice. The first time it is computed, in chunks of 256 tokens. The second time
the prefill server has it cached, so most of the time is the transfer's. The decode server has no
prefix cache. pdkv runs on the simulator's TCP transport, so both move the bytes over loopback.
"""

import json
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from scripts import sglang_servers as servers

BACKENDS = ("pdkv", "mooncake_tcp")
MODEL = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64}
TOKEN_BYTES = 8 * 2 * 8 * 64 * 4  # layers, K and V, heads, values, bytes


def start(stack, backend, model, logs):
    options = {"backend": backend, "arguments": ["--chunked-prefill-size", 256]}
    options["env"] = {"PDKV_SIM_TRANSPORT": "tcp"}
    prefill, decode = [
        stack.enter_context(servers.server(model, logs / f"{backend}-{mode}.log", mode, **options))
        for mode in ("prefill", "decode")
    ]
    log = logs / f"{backend}-router.log"
    router = servers.router(prefill.wait_until_ready(), decode.wait_until_ready(), log)
    return servers.wait_until_routing(stack.enter_context(router))


def first_token(router, tokens):
    """The milliseconds until the first token of the answer, and all the answer's tokens."""
    started = time.perf_counter()
    with router.open("/generate", servers.request(tokens, 4, stream=True)) as stream:
        events = [(time.perf_counter(), line[5:]) for line in stream if line.startswith(b"data: {")]
    last = json.loads(events[-1][1])
    if last.get("meta_info", {}).get("completion_tokens") != 4:
        raise router.failure(f"answered {last}")
    return 1000 * (events[0][0] - started), last["output_ids"]


def measure(routers, length, samples):
    """The times to the first token, by case and then by backend."""
    dice = random.Random(length)
    runs = {case: {backend: [] for backend in routers} for case in ("computed", "cached")}
    for number in range(-1, samples):
        tokens = dice.choices(range(servers.VOCABULARY), k=length)
        for times in runs.values():
            order = dice.sample(list(routers), len(routers))
            taken = {backend: first_token(routers[backend], tokens) for backend in order}
            if len({tuple(output) for _, output in taken.values()}) != 1:
                raise click.ClickException(f"the outputs differ: {taken}")
            if number < 0:  # the first prompt is a warm-up
                continue
            for backend, (milliseconds, _) in taken.items():
                times[backend].append(milliseconds)
    return runs


@click.command(context_settings={"show_default": True})
@click.option(
    "--tokens", "lengths", default=[128, 1024], multiple=True, type=click.IntRange(2, 4000)
)
@click.option("--samples", default=20, type=click.IntRange(1), help="For each prompt length.")
@click.option("--json", "path", default="build/sglang.json", type=click.Path(path_type=Path))
def main(lengths, samples, path):
    """Compare the time to the first token in SGLang with pdkv and with mooncake_tcp."""
    logs = Path(tempfile.mkdtemp(prefix="pdkv-benchmark-"))
    click.echo(f"The servers' logs are in {logs}.", err=True)
    model = servers.make_model(logs / "model", **MODEL)
    with ExitStack() as stack:
        routers = {backend: start(stack, backend, model, logs) for backend in BACKENDS}
        runs = {length: measure(routers, length, samples) for length in lengths}

    table = Table("tokens", "MiB", "prompt", "pdkv ms", "Mooncake ms", "pdkv / Mooncake")
    for length, cases in runs.items():
        for case, times in cases.items():
            ours, theirs = (statistics.median(times[backend]) for backend in BACKENDS)
            figures = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
            table.add_row(str(length), f"{length * TOKEN_BYTES / 2**20:.0f}", case, *figures)
    Console().print(table)
    packages = "pdkv", "sglang", "mooncake-transfer-engine-non-cuda"
    results = {
        "versions": {name: version(name) for name in packages},
        "cores": len(os.sched_getaffinity(0)),
        "load_average": os.getloadavg(),
        "first_token_ms": runs,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    click.echo(f"Wrote {path}.")


if __name__ == "__main__":
    main(prog_name="scripts/sglang-benchmark")
