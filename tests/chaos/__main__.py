import time

import click

from tests.chaos.fleet import BACKENDS
from tests.chaos.havoc import KINDS
from tests.chaos.run import Options, run


def option(name, kind, text, **more):
    default = getattr(Options, name.replace("-", "_"))
    return click.option(
        f"--{name}", type=kind, default=default, show_default=True, help=text, **more
    )


@click.command()
@option("pulls", click.IntRange(1), "Go on for so many, and until each fault has struck once.")
@option(
    "network", click.Choice(["namespaces", "loopback"]), "Namespaces need root or `unshare -r`."
)
@option("backend", click.Choice(list(BACKENDS)), "The library's backend.")
@option("faults", click.Choice(KINDS), "Only this kind; may be repeated.", multiple=True)
@option("seed", int, "For the faults and the requests. Timing is not repeatable.")
@option("call-timeout", click.FloatRange(0, min_open=True), "The transport timeout, in seconds.")
@option("slack", click.FloatRange(0), "Further seconds that a pull may be late, on a busy machine.")
@option("patience", click.FloatRange(0), "Seconds to wait for the fleet to come to rest.")
@option("plant", bool, "Plant bugs, to see the checks fail.", is_flag=True)
@option("log", click.Choice(["INFO", "WARNING", "ERROR", "CRITICAL"]), "The agents' log level.")
def main(faults, **given):
    """Pull among 12 engines that are being killed, frozen and cut off.

    Four only offer, four only pull, and four do both.
    """
    options = Options(faults=list(faults) or None, **given)
    started = time.monotonic()
    if options.network == "loopback" and any("partition" in kind for kind in faults):
        raise click.UsageError("a partition needs --network namespaces")
    record = run(options, lambda line: click.echo(line, err=True))
    seconds = time.monotonic() - started
    click.echo(f"{options.network}, {options.backend}, seed {options.seed}, {seconds:.0f} s\n")
    click.echo(record.report())
    raise SystemExit(bool(record.violations))


main()
