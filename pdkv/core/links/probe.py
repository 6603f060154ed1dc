"""What small reads cost on a link: from the setting, or measured once for each host."""

from collections.abc import Iterable
from dataclasses import dataclass

from pdkv.core.links.line import Place
from pdkv.core.links.link import Link
from pdkv.core.links.reads import Read
from pdkv.core.planning.cost import Curve, Probe
from pdkv.core.runtime.effects import Measure
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime

_KNOWN_HOSTS = 1024
_BUDGET = 0.25  # of a call timeout


@dataclass
class _Host:
    next_probe: float
    pause: float = 10.0  # after a probe that found nothing; it doubles each time
    found: Probe = Probe()  # noqa: RUF009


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
        _teach(link, host.found)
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
            job = Measure(link.rank.cluster, _BUDGET * runtime.policy.call_timeout)
            link.reads.submit(read := Read(runtime, job, 0, Place(False, 0), Signal(runtime)))
            await read.done
            host.found = read.value or host.found
            for other in self._links:
                if _name(other) == _name(link):
                    _teach(other, host.found)


def _teach(link: Link, found: Probe) -> None:
    model = link.reads.model
    model.curve = found.curve
    model.direct.expect(found.bytes_per_second)
    model.staged.expect(found.bytes_per_second)


def _name(link: Link) -> str:
    return link.rank.data_address.partition(":")[0]
