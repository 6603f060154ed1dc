"""The measurements of `pdkv bench`. The structs are its JSON: add fields, but never remove one."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

from msgspec import Struct

from pdkv.sim import Fault
from pdkv.status import Status
from pdkv.tools.rig.decode import Reader, Sample, Way
from pdkv.tools.rig.pair import Pair

FAULT_WAVES = 4  # a pull is cut into this many, so that a fault can strike in its middle

# For each scenario: the code with which one call fails, and the share of its bytes that land first.
_SCENARIOS = {
    "clean": (None, 0.0),
    "retry": (Status.LINK_BUSY, 0.0),
    "incremental pull": (Status.DEVICE_OUT_OF_MEMORY, 0.0),
    "relink": (Status.TIMEOUT, 0.5),
    "partial recompute": (Status.KV_CACHE_NOT_EXIST, 0.5),
}


class Speed(Struct):
    """One workload over one transport. A rate is the median of the samples' rates."""

    workload: str
    transport: str
    modelled: bool  # the link was slowed to a profile
    pulls: int
    pull_bytes: int
    reads_per_pull: float
    waves: dict[str, int]
    retries: dict[str, int]
    bytes_per_second: float
    sample_bytes_per_second: list[float]
    median_seconds: float
    p99_seconds: float
    modelled_link_seconds: float | None  # for one pull, summed over its links
    memcpy_bytes_per_second: float | None
    memory_bytes: int | None  # peak private memory that the pulls took, on both sides
    checked_bytes: int


class FaultCost(Struct):
    workload: str
    transport: str
    modelled: bool
    scenario: str
    injected: str | None
    actions: list[str]
    median_seconds: float
    times_clean: float
    loaded_share: float


def rate(nbytes: int, seconds: Sequence[float]) -> float:
    """Bytes a second, over pulls of `nbytes` each that took those times."""
    return nbytes * len(seconds) / sum(seconds)


def speed(
    pair: Pair, way: Way, *, samples: int, seconds: float, memcpy: bool, tick: Callable[[], object]
) -> Speed:
    """Time pulls, and with `memcpy` a plain copy. They take turns, so both meet the same noise."""
    transport = pair.connect(way)
    growth = pair.warm_up()
    taken = []
    copies = []
    for _ in range(samples):
        taken.append(pair.sample(seconds))
        if memcpy:
            copies.append(pair.reader.run(Reader.memcpy, len(taken[-1].seconds)))
        tick()
    total = sum(taken, Sample())
    times = sorted(total.seconds)
    pulls = len(times)
    nbytes = pair.reader.run(Reader.pull_bytes)
    rates = [rate(nbytes, sample.seconds) for sample in taken]
    return Speed(
        workload=pair.workload.name,
        transport=transport,
        modelled=bool(way.profile),
        pulls=pulls,
        pull_bytes=nbytes,
        reads_per_pull=total.reads / pulls,
        waves=dict(total.waves),
        retries=dict(total.actions),
        bytes_per_second=statistics.median(rates),
        sample_bytes_per_second=rates,
        median_seconds=statistics.median(times),
        p99_seconds=times[pulls * 99 // 100],
        modelled_link_seconds=total.modelled_seconds / pulls if way.profile else None,
        memcpy_bytes_per_second=(
            statistics.median(rate(nbytes, each) for each in copies) if copies else None
        ),
        memory_bytes=growth.private if growth else None,
        checked_bytes=pair.checked_bytes,
    )


def fault_costs(
    pair: Pair, way: Way, *, samples: int, tick: Callable[[], object]
) -> list[FaultCost]:
    """Time pulls in which one call fails halfway, beside clean pulls. The scenarios take turns."""
    wave_blocks = math.ceil(pair.destination.pull_blocks / FAULT_WAVES)
    transport = pair.connect(dataclasses.replace(way, wave_blocks=wave_blocks))
    pair.warm_up()
    halfway = pair.pull(1).calls // 2
    totals = {name: Sample() for name in _SCENARIOS}
    for _ in range(samples):
        for name, (status, landed) in _SCENARIOS.items():
            faults = [Fault("pull", status, skip=halfway, times=1, landed=landed)] if status else []
            totals[name] += pair.pull(1, faults)
            if status is Status.TIMEOUT:
                pair.warm_up()  # or the next scenario would pay for this one's new link
        tick()
    medians = {name: statistics.median(total.seconds) for name, total in totals.items()}
    return [
        FaultCost(
            workload=pair.workload.name,
            transport=transport,
            modelled=bool(way.profile),
            scenario=name,
            injected=status.name if status else None,
            actions=list(totals[name].actions),
            median_seconds=medians[name],
            times_clean=medians[name] / medians["clean"],
            loaded_share=totals[name].loaded_tokens / (samples * pair.workload.tokens),
        )
        for name, (status, _) in _SCENARIOS.items()
    ]
