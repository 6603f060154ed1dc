"""pdkv's own costs. Name some rows, or none for all of them.

`latency` times NIXL's bare read too where NIXL is installed:
run benchmarks/compare.py once, and then this with .venv-peers/bin/python.
"""

import click

from figures import json_option, print_figures, write_json
from pdkv.tools.rig import machine
from rows import engine, fleet, waiting

ROWS = {
    row.__name__: row
    for row in (
        waiting.latency,
        fleet.rate,
        waiting.behind,
        engine.caller,
        engine.busy,
        engine.idle,
        fleet.blocks,
        fleet.offers,
        fleet.peers,
    )
}


@click.command(
    help=__doc__,
    epilog="\b\n"
    + "\n".join(f"{name:8} {row.__doc__.splitlines()[0]}" for name, row in ROWS.items()),
)
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option(
    "--scale",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Shrink every size and count, to try the script.",
)
@json_option()
def main(rows, scale, json_to):
    def scaled(full, least=1):
        return max(least, round(full * scale))

    heading = machine.heading()
    figures = []
    for name in rows or ROWS:
        click.echo(f"{name} ...", err=True)
        figures += ROWS[name](scaled)
    print_figures(figures)
    if json_to:
        write_json(json_to, heading, figures, scale=scale)


if __name__ == "__main__":
    main()
