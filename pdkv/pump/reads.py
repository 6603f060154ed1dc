"""Makes the library calls that a reader's pump asks for. The pump needs Python for no more."""

import itertools
from collections.abc import Mapping

from pdkv import _native
from pdkv.core.links.queue import Measure, Part
from pdkv.plan.waves import DirectRead
from pdkv.pump.datadist import DataDist, outcome_of_error
from pdkv.settings.policy import UNSETTLED


def make_reads(
    library: DataDist, pump: _native.ReaderPump, parts: Mapping[int, Part], first: _native.Read
) -> None:
    """Make the call for `first`, and go on while the pump has another read ready.

    The GIL is kept from one call's return to the next one's start. Beside a busy engine, getting it
    back costs more than a range takes to cross the fastest links.
    """
    read: _native.Read | None = first
    while read is not None:
        try:
            _call(library, parts, read)
        except BaseException as error:  # the pump must hear of the end of every call
            status, message = outcome_of_error(error)
            text = message.encode(errors="replace")
            read = pump.finish_read(read.call, status, text, status in UNSETTLED)
        else:
            read = pump.finish_read(read.call, 0, b"", False)


def _call(library: DataDist, parts: Mapping[int, Part], read: _native.Read) -> None:
    """Read a piece of a staged wave, or time the link, or read some direct waves in one call."""
    staging = library.staging
    if read.units:
        assert staging
        staging.read_cells(read.cluster, read.there, read.here, read.units, read.unit)
        return
    first, *others = [parts[number].read for number in read.waves]
    if not isinstance(first, DirectRead):
        assert staging and isinstance(first, Measure)
        first.found = staging.measure(read.cluster, first.seconds)
        return
    src, dst = first.src, first.dst
    if others:
        merged = [each for each in (first, *others) if isinstance(each, DirectRead)]
        src, dst, _ = _native.sort_pairs(
            list(itertools.chain.from_iterable(each.src for each in merged)),
            list(itertools.chain.from_iterable(each.dst for each in merged)),
        )
    library.blocks.read(read.cluster, first.source.region_pairs, src, dst)
