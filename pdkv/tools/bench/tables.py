"""Formats the measurements of `pdkv bench` as tables."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.table import Table

from pdkv.tools.bench.measure import FAULT_WAVES, FaultCost, Speed

GIB = 1 << 30


def size(nbytes: float) -> str:
    for unit, step in (("GiB", GIB), ("MiB", 1 << 20)):
        if nbytes >= step:
            return f"{nbytes / step:.1f}".removesuffix(".0") + f" {unit}"
    return f"{nbytes / 1024:.0f} KiB"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def path_taken(waves: Mapping[str, int]) -> str:
    return "mixed" if len(waves) > 1 else next(iter(waves))


def table(words: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Left-aligned columns titled `words`, and then right-aligned ones titled `numbers`."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading in words:
        made.add_column(heading, overflow="fold")
    for heading in numbers:
        made.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


def speeds(results: Sequence[Speed]) -> tuple[Table, str]:
    """The table, and the note that goes under it."""
    modelled = any(result.modelled for result in results)
    label = "modelled\n" if modelled else ""
    numbers = ["pull", f"{label}GiB/s", f"{label}median"]
    numbers += ["modelled\nlink time", "mean\nread"] if modelled else ["p99", "of\nmemcpy"]
    rows = []
    for each in results:
        row = [each.workload, each.transport, path_taken(each.waves), size(each.pull_bytes)]
        row += [f"{each.bytes_per_second / GIB:.3g}", duration(each.median_seconds)]
        if each.modelled_link_seconds is not None:
            row += [duration(each.modelled_link_seconds)]
            row += [size(each.pull_bytes / each.reads_per_pull)]
        else:
            memcpy = each.memcpy_bytes_per_second
            row += [duration(each.p99_seconds)]
            row += [f"{each.bytes_per_second / memcpy:.0%}" if memcpy else "-"]
        rows.append([*row, "-" if each.memory_bytes is None else size(each.memory_bytes)])
    note = (
        f"Timed from pull() to its result; {size(sum(each.checked_bytes for each in results))} "
        "checked, none wrong. Memory is the peak that both sides took for pulling, apart from "
        "the caches and the fixed staging areas."
    )
    if any(each.memcpy_bytes_per_second for each in results):
        note += " memcpy is one thread's plain copy of the same segments, in the same run."
    if retries := sum(sum(each.retries.values()) for each in results):
        note += f" The times include recovery from {retries} failure(s)."
    return table(["workload", "link", "path"], [*numbers, "memory"], rows), note


def faults(costs: Sequence[FaultCost]) -> tuple[Table, str]:
    label = "modelled\n" if any(cost.modelled for cost in costs) else ""
    rows = [
        [
            cost.workload,
            cost.transport,
            cost.scenario,
            ", ".join(cost.actions) or "-",
            duration(cost.median_seconds),
            f"{cost.times_clean:.2f}",
            f"{cost.loaded_share:.0%}",
        ]
        for cost in costs
    ]
    codes = ", ".join(dict.fromkeys(cost.injected for cost in costs if cost.injected))
    note = (
        f"Each pull goes in {FAULT_WAVES} waves or more, and one call in its middle fails: "
        f"{codes}. The wait before a real TIMEOUT and the recompute itself are not included. "
        "Every loaded byte was checked."
    )
    words = ["workload", "link", "scenario", "pdkv did"]
    return table(words, [f"{label}median", "times\nclean", "tokens\nloaded"], rows), note
