"""The monitor's HTTP routes. Each request asks the engines afresh."""

import asyncio
from collections.abc import Callable, Iterable

from aiohttp import web
from prometheus_client.core import Metric

from pdkv.errors import InvalidArgumentError
from pdkv.tools.monitor import loads, metrics
from pdkv.tools.monitor.readings import Observer, Reading


def application(observer: Observer) -> web.Application:
    async def read(engines: Iterable[int] = observer.engines) -> list[Reading]:
        asked = [asyncio.wrap_future(observer.read(index)) for index in engines]
        # Other requests may share these readings, so a client that leaves must not cancel them.
        return await asyncio.shield(asyncio.gather(*asked))

    async def get_health(_: web.Request) -> web.Response:
        return _verdicts(await read(), lambda reading: reading.ready)

    async def get_ready(_: web.Request) -> web.Response:
        return _verdicts(await read(), lambda reading: reading.routable)

    async def get_live(_: web.Request) -> web.Response:
        return _verdicts(await read(), lambda reading: reading.live)

    async def get_loads(request: web.Request) -> web.Response:
        try:
            query = loads.parse_query(request.query.items(), observer.engines)
        except InvalidArgumentError as error:
            return web.json_response({"detail": str(error)}, status=400)
        envelope = loads.envelope(await read(query.engines), query.sections)
        if query.format == "prometheus":
            return _exposition(loads.gauges(envelope["loads"]))
        return web.json_response(envelope)

    async def get_metrics(_: web.Request) -> web.Response:
        return _exposition(metrics.metrics(await read()))

    app = web.Application()
    app.router.add_get("/health", get_health)
    app.router.add_get("/ready", get_ready)
    app.router.add_get("/live", get_live)
    app.router.add_get("/v1/loads", get_loads)
    app.router.add_get("/metrics", get_metrics)
    return app


def _verdicts(readings: list[Reading], passes: Callable[[Reading], bool]) -> web.Response:
    ok = all(map(passes, readings))
    engines = [{"dp_rank": reading.index} | reading.verdict() for reading in readings]
    return web.json_response({"ok": ok, "engines": engines}, status=200 if ok else 503)


def _exposition(families: Iterable[Metric]) -> web.Response:
    headers = {"Content-Type": metrics.CONTENT_TYPE}
    return web.Response(body=metrics.exposition(families), headers=headers)
