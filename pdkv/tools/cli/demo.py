"""`pdkv demo`: pulls between two processes, with faults injected to show the recovery."""

import click

from pdkv.tools.demo import run


@click.command()
@click.option("--model", metavar="NAME", help="Such as HuggingFaceTB/SmolLM2-135M-Instruct.")
@click.option("--prompt", metavar="TEXT", help="What to ask the model.")
def demo(model: str | None, prompt: str | None) -> None:
    """Pull KV between two processes, through injected faults, and check it.

    It needs no NPU and no network. With --model, a real model prefills in one process and
    decodes in the other.
    """
    if prompt is not None and model is None:
        raise click.UsageError("--prompt needs --model NAME")
    run(model, prompt)
