"""Compares what a wave has left in its blocks with its source, before the wave counts.

A read can succeed and bring the wrong bytes. So there are two comparisons, and since our side of
each is taken from the destination blocks, both cover the gather, the link and the scatter.

- A new link always proves itself, with a sample of its first direct wave and of its first staged
  one, for each kind of tensor. That finds a mistake which every read would make. Both sides copy
  the sample to their host as plain runs of bytes, so it relies on none of the device's operators.
- The `verify` setting compares digests of every wave, which the devices compute. That also finds a
  fault that strikes now and then.
"""

import math
from collections.abc import Iterator

from msgspec import Struct

from pdkv.cache.layout import Selection
from pdkv.core.digests import Digests
from pdkv.core.kernel import Signal
from pdkv.core.links.outbound import Outbound
from pdkv.core.links.peers import Route
from pdkv.core.pulls.lease import Lease
from pdkv.core.pulls.mover import Flight
from pdkv.core.runtime import Runtime
from pdkv.plan import rows
from pdkv.plan.waves import DirectRead, Planner, StagedRead
from pdkv.settings import limits
from pdkv.settings.policy import EFFECTS
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import DONE, Digest, Digested, Reply, outcome_of, refuse

_SAMPLE = 16  # `verify="sample"` takes one run of a wave's blocks, out of this many
_FEWEST_SPOTS = 16
_QUICKEST_COPY = 1e-6  # seconds


class _Pair(Struct):
    """The same tokens on a link's two sides. `proves` is the read that it is a sample of.

    That read is `too_simple` if a mix-up of block ids could not show in it: it has one block, or
    the same ids on both sides, as the first request between two fresh engines often does.
    """

    link: Outbound
    theirs: list[Selection]
    mine: list[Selection]
    proves: DirectRead | StagedRead | None = None
    too_simple: bool = False


class Comparison:
    """Of some waves that have landed. `mode` is the `verify` setting."""

    def __init__(
        self, runtime: Runtime, digests: Digests, mode: str, planner: Planner, route: Route
    ) -> None:
        self.agreed = 0  # the steps before this have passed
        self._runtime = runtime
        self._digests = digests
        self._mode = mode
        self._planner = planner
        self._route = route
        self._failure = OK
        self._suspect: Outbound | None = None

    async def run(self, landed: list[Flight], lease: Lease) -> bool:
        """Whether they all agree. Like any answer, it is given up soon after the pull stops."""
        verdict: Signal[Reply] = Signal(self._runtime)
        self._runtime.spawn(self._compare(landed, verdict)).then(verdict.set)
        self._failure = outcome_of(await lease.answer(verdict))
        return self._failure.ok

    def blame(self) -> Outcome:
        """Why a wave has not passed. Ask only once the other side has confirmed the wave.

        Otherwise the source may rightly have changed, which is no fault of the link.
        """
        runtime = self._runtime
        if self._suspect:
            runtime.stats.verify_mismatches += 1
            if EFFECTS[runtime.policy.action(Status.FAILED)].drops_link:
                self._suspect.close_link()
        return self._failure

    async def _compare(self, landed: list[Flight], verdict: Signal[Reply]) -> Reply:
        for flight in landed:
            for pair in (*self._samples(flight), *self._verified(flight)):
                # Asking only in our own turn keeps the rank's queue short.
                if not await self._digests.turns.take(verdict):
                    return verdict.value
                if (reply := await self._make(pair, flight, verdict)) is not DONE:
                    return reply
            self.agreed = flight.stop
        return DONE

    async def _make(self, pair: _Pair, flight: Flight, verdict: Signal[Reply]) -> Reply:
        """The caller has taken the device's turn, and this gives it back."""
        runtime, digests, link = self._runtime, self._digests, pair.link
        if pair.proves and not self._route.lacks_proof(pair.proves):  # another pull has proved it
            digests.turns.give()
            return DONE
        rank = link.rank
        on_host = pair.proves is not None
        what = "a new link's sample" if on_host else "verify"
        patience = runtime.policy.call_timeout / 2
        request = Digest(rank.cluster, pair.theirs, patience, on_host=on_host)
        asked = runtime.requests.send(rank.address, request)
        ours = await digests.run(pair.mine, on_host=on_host)
        theirs = await asked
        if verdict.done:
            return verdict.value
        for reply, where in ((ours, "on this device"), (theirs, f"at {rank.address}")):
            if not (outcome := outcome_of(reply, Digested)).ok:
                return refuse(outcome.status, f"{what} {where}: {outcome.message}")
        if ours != theirs:
            self._suspect = link
            cause = (
                f"{what}: blocks {flight.start} to {flight.stop - 1} of this pull differ from the "
                f"KV at {rank.address}, though every read and copy succeeded"
            )
            return refuse(Status.FAILED, cause)
        assert isinstance(ours, Digested)
        if pair.proves:
            self._route.add_proof(pair.proves, weak=ours.uniform or pair.too_simple)
        else:
            runtime.stats.verified_bytes += pair.mine[0].nbytes(self._planner.layout)
        return DONE

    def _samples(self, flight: Flight) -> Iterator[_Pair]:
        """One for each read of a kind that its link has yet to prove."""
        layout = self._planner.layout
        # Each lane of a spot is a copy of its own, and a slow device must make all in one call.
        each = max(self._planner.copy_cost.per_range, _QUICKEST_COPY)
        copies = min(limits.SAMPLE_SPOTS, int(self._runtime.policy.call_timeout / 4 / each))
        for read in flight.reads:
            link = self._route.links[read.source.rank.cluster]
            if self._route.lacks_proof(read):
                there, here = self._planner.rows(read.source, flight.start, flight.stop)
                lanes = max(tensor.lanes for tensor in (*layout.tensors, *link.rank.layout.tensors))
                chosen = rows.spots_in(here, layout, max(_FEWEST_SPOTS, copies // lanes))
                theirs = rows.select(there, link.rank.layout, chosen)
                mine = rows.select(here, layout, chosen)
                too_simple = len(here.blocks) == 1 or there.blocks == here.blocks
                yield _Pair(link, theirs, mine, proves=read, too_simple=too_simple)

    def _verified(self, flight: Flight) -> Iterator[_Pair]:
        """What `verify` asks for, in parts that keep neither device for long."""
        planner, start, stop = self._planner, flight.start, flight.stop
        if self._mode == "off":
            return
        if self._mode == "sample":
            run = math.ceil((stop - start) / _SAMPLE)
            runs = math.ceil((stop - start) / run)
            start += int(self._runtime.jitter() * runs) * run
            stop = min(stop, start + run)
        for source in planner.sources:
            if source.here.group not in planner.steps.leg(start).groups:
                continue
            link = self._route.links[source.rank.cluster]
            there, here = planner.rows(source, start, stop)
            most = max(1, limits.DIGEST_BYTES // source.row_bytes)
            for at in range(0, here.count, most):
                count = min(most, here.count - at)
                theirs = [there.part(link.rank.layout, at, count)]
                yield _Pair(link, theirs, [here.part(planner.layout, at, count)])
