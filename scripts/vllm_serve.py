"""The program behind scripts/serve."""

import contextlib
import json
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import click

from scripts import vllm_servers as servers

PORT = click.IntRange(1, 65535)


@click.command(context_settings={"show_default": True})
@click.option("--model", default=servers.SMOLLM2, help="A small chat model: a name or a directory.")
@click.option("--port", default=8000, type=PORT, help="The router's port.")
@click.option("--prompt-port", default=8100, type=PORT, help="The prompt engine's port.")
@click.option("--decode-port", default=8200, type=PORT, help="The decode engine's port.")
def serve(model, port, prompt_port, decode_port):
    """Serve a model from two vLLM engines that pdkv joins, on this machine's CPU."""
    ports = {"--port": port, "--prompt-port": prompt_port, "--decode-port": decode_port}
    for option, number in ports.items():
        if not servers.is_free(number) or list(ports.values()).count(number) > 1:
            raise click.ClickException(f"port {number} is taken; choose another with {option}")
    try:
        servers.model_directory(model)
    except Exception as error:  # the hub's client has no one base class
        raise click.ClickException(f"cannot get the model {model!r}: {error}") from None
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, stop)

    logs = Path(tempfile.mkdtemp(prefix="pdkv-serve-"))
    click.echo(f"Starting two engines, which takes a minute or two. The logs are in {logs}.")
    with contextlib.ExitStack() as stack:
        keep = stack.enter_context
        prompt = keep(servers.engine("producer", prompt_port, logs / "prompt.log", model=model))
        decode = keep(servers.engine("consumer", decode_port, logs / "decode.log", model=model))
        try:
            prompt.wait_until_ready()
            decode.wait_until_ready()
            router = keep(servers.router(prompt, decode, port, logs / "router.log"))
            router.wait_until_ready()
        except RuntimeError as error:
            raise click.ClickException(str(error)) from None
        question = {"role": "user", "content": "What is the capital of France?"}
        body = shlex.quote(json.dumps({"model": model, "messages": [question], "max_tokens": 32}))
        click.echo(
            "\nReady. Ask a question, and then see how many tokens pdkv moved:\n\n"
            f"  curl -s {router.url}/v1/chat/completions -H 'Content-Type: application/json' "
            f"-d {body}\n"
            f"  curl -s {decode.url}/metrics | grep '^pdkv_.*tokens_total'\n\n"
            "Ctrl-C stops everything."
        )
        while True:
            for server in (prompt, decode, router):
                if server.process.poll() is not None:
                    raise click.ClickException(str(server.failure("has stopped")))
            time.sleep(0.5)


def stop(*_):
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)  # a second one must not cut the clean-up short
    sys.exit()


if __name__ == "__main__":
    serve(prog_name="scripts/serve")
