"""`pdkv monitor`: health, loads and metrics over HTTP, for a slice of a data-parallel pool."""

import contextlib
import os
import socket
from typing import Any

import click

from pdkv.errors import InvalidArgumentError, require
from pdkv.settings.parse import MAX_PORT, Address, parse_host
from pdkv.tools.cli.options import peer_options, settings_from
from pdkv.tools.monitor.pool import slice_of
from pdkv.tools.monitor.readings import Observer


@click.command()
@click.option(
    "--agent",
    "agents",
    metavar="HOST:PORT",
    multiple=True,
    required=True,
    help="Where engine 0 of the pool listens; engine i is at PORT + i. Or repeat it, once for "
    "each engine of the slice.",
)
@click.option(
    "--data-parallel-size",
    type=int,
    metavar="N",
    help="The engines in the whole pool.  [default: one for each --agent]",
)
@click.option("--engine-start-index", type=int, metavar="S", help="The slice's first engine.")
@click.option(
    "--engine-count", type=int, metavar="C", help="The engines in the slice.  [default: the rest]"
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to serve on.")
@click.option(
    "--port", type=click.IntRange(0, MAX_PORT), required=True, help="The HTTP port; 0 for any."
)
@peer_options
def monitor(
    agents: tuple[str, ...],
    data_parallel_size: int | None,
    engine_start_index: int | None,
    engine_count: int | None,
    host: str,
    port: int,
    **given: Any,
) -> None:
    """Serve engines' health, loads and metrics over HTTP.

    The routes are /ready, /health, /live, /v1/loads and /metrics. They ask for no password.
    """
    size = len(agents) if data_parallel_size is None else data_parallel_size
    engines = slice_of(agents, size, engine_start_index, engine_count)
    settings = settings_from(**given)
    serve_on = Address(parse_host("--host", host), port)
    for number, address in engines.items():
        if address.port == port and serve_on.host in (address.host, "0.0.0.0"):
            raise InvalidArgumentError(
                f"--port {port} is where engine {number} listens; use another"
            )
    for module in ("aiohttp", "prometheus_client"):
        require(module, "the monitor needs it: in pdkv's checkout, pip install '.[monitor]'")
    # These are imported only now, so that the other commands work without that extra.
    from aiohttp import web

    from pdkv.tools.monitor.routes import application

    with contextlib.closing(Observer(settings, engines)) as observer, _listen(serve_on) as listener:
        observer.follow()
        bound_host, bound_port = listener.getsockname()
        banner = (
            f"Serving http://{Address(bound_host, bound_port)} for engines {min(engines)} to "
            f"{max(engines)} of {size}"
        )
        web.run_app(application(observer), sock=listener, print=lambda _: click.echo(banner))


def _listen(address: Address) -> socket.socket:
    try:
        return socket.create_server(address)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot serve on {address}: {os.strerror(error.errno or 0)}; choose another --port, "
            "on a --host that is this machine's"
        ) from None
