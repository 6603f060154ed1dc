"""Finds out what small reads cost on a link, which decides between direct and staged waves.

The `read_cost` setting may say. Otherwise it is measured, once for each host. A slow link or a busy
process gives no measurement. The link is then used all the same, and is probed again later.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pdkv.core.kernel import Signal
from pdkv.core.links.outbound import Outbound
from pdkv.core.links.queue import Measure, Part, Place
from pdkv.core.runtime import Runtime
from pdkv.plan.cost import Curve, Probe
from pdkv.status import Outcome

_KNOWN_HOSTS = 1024
_BUDGET = 0.25  # of a call timeout


@dataclass
class _Host:
    next_probe: float
    pause: float = 10.0  # after a probe that found nothing; it doubles each time
    found: Probe = Probe()  # noqa: RUF009


class _Measuring:
    """Stands in a link's queue where a pull would, ahead of them all."""

    place = Place(priority=-math.inf, number=0, large=False)

    def __init__(self, runtime: Runtime) -> None:
        self.ended: Signal[None] = Signal(runtime)

    def on_entered(self, part: Part) -> None:
        pass

    def on_ended(self, part: Part, outcome: Outcome | None) -> None:
        self.ended.set(None)


class Probes:
    """`links` is a live view of all the device's links. `given` is the setting's curve, if any."""

    def __init__(self, runtime: Runtime, links: Iterable[Outbound], given: Curve) -> None:
        self._runtime = runtime
        self._links = links
        self._given = given
        self._hosts: dict[str, _Host] = {}

    async def price(self, link: Outbound) -> None:
        """Teach a new link what is known of its host, waiting briefly for a first probe."""
        runtime = self._runtime
        host = self._hosts.setdefault(_host_of(link), _Host(runtime.now, found=Probe(self._given)))
        if len(self._hosts) > _KNOWN_HOSTS:
            del self._hosts[next(iter(self._hosts))]
        link.queue.model.teach(host.found)
        tried: Signal[None] = Signal(runtime)
        runtime.spawn(self._probe(link, host, tried)).then(tried.set)
        await runtime.wait(tried, seconds=2 * _BUDGET * runtime.policy.call_timeout)

    async def _probe(self, link: Outbound, host: _Host, tried: Signal[None]) -> None:
        runtime = self._runtime
        while link.up and not host.found.curve:
            if host.next_probe > runtime.now:
                tried.set(None)
                await runtime.wait(link.stopped, seconds=host.next_probe - runtime.now)
                continue
            host.next_probe = runtime.now + host.pause
            host.pause *= 2
            measure = Measure(_BUDGET * runtime.policy.call_timeout)
            owner = _Measuring(runtime)
            link.queue.submit(Part(link.queue, measure, owner, overlaps=False))
            await owner.ended
            host.found = measure.found or host.found
            for other in self._links:
                if _host_of(other) == _host_of(link):
                    other.queue.model.teach(host.found)


def _host_of(link: Outbound) -> str:
    return link.rank.data_address.partition(":")[0]
