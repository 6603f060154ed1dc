"""What small reads cost on a link: from the setting, or measured once for each host."""

from collections.abc import Iterable
from dataclasses import dataclass

from pdkv.core.kernel import Signal
from pdkv.core.links.link import Link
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

    place = Place(large=False, number=0)

    def __init__(self, runtime: Runtime) -> None:
        self.ended: Signal[None] = Signal(runtime)

    def on_entered(self, part: Part) -> None:
        pass

    def on_ended(self, part: Part, outcome: Outcome | None) -> None:
        self.ended.set(None)


class Probes:
    """A link is up whatever its probe finds. A slow link or a busy process finds nothing."""

    def __init__(self, runtime: Runtime, links: Iterable[Link], given: Curve) -> None:
        self._runtime, self._links, self._given = runtime, links, given
        self._hosts: dict[str, _Host] = {}

    async def price(self, link: Link) -> None:
        runtime = self._runtime
        host = self._hosts.setdefault(_name(link), _Host(runtime.now, found=Probe(self._given)))
        if len(self._hosts) > _KNOWN_HOSTS:
            del self._hosts[next(iter(self._hosts))]
        link.queue.model.teach(host.found)
        tried: Signal[None] = Signal(runtime)
        runtime.spawn(self._probe(link, host, tried)).then(tried.set)
        await runtime.wait(tried, seconds=2 * _BUDGET * runtime.policy.call_timeout)

    async def _probe(self, link: Link, host: _Host, tried: Signal[None]) -> None:
        runtime = self._runtime
        while link.up and not host.found.curve:
            if host.next_probe > runtime.now:
                tried.set(None)
                await runtime.wait(link.closing, seconds=host.next_probe - runtime.now)
                continue
            host.next_probe, host.pause = runtime.now + host.pause, 2 * host.pause
            measure, owner = Measure(_BUDGET * runtime.policy.call_timeout), _Measuring(runtime)
            link.queue.submit(Part(link.queue, measure, owner, overlaps=False))
            await owner.ended
            host.found = measure.found or host.found
            for other in self._links:
                if _name(other) == _name(link):
                    other.queue.model.teach(host.found)


def _name(link: Link) -> str:
    return link.rank.data_address.partition(":")[0]
