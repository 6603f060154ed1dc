"""The `verify` setting: a wave counts only if both sides' digests of its tokens agree.

Ours is taken from the destination blocks, so it covers the gather, the link and the scatter.
"""

from collections.abc import Iterator, Sequence

from pdkv.cache.layout import Layout, Selection
from pdkv.control.messages import DONE, Digest, Digested, Reply, outcome_of, refuse
from pdkv.core import limits
from pdkv.core.decode.lease import Lease
from pdkv.core.decode.mover import Flight
from pdkv.core.links.link import Link
from pdkv.core.planning.sources import Source
from pdkv.core.planning.waves import Planner
from pdkv.core.policy import EFFECTS
from pdkv.core.runtime.digests import Digests
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import OK, Outcome, Status

_SAMPLE = 16  # a sample is one run of a wave's blocks, out of this many


class Verifier:
    """What the pulls of one device share."""

    def __init__(self, runtime: Runtime, layout: Layout, mode: str) -> None:
        self.runtime, self.samples = runtime, mode == "sample"
        self.digests = Digests(runtime, layout)

    def check(self, planner: Planner, links: Sequence[Link]) -> "Check":
        by_cluster = {link.rank.cluster: link for link in links}
        sources = [(source, by_cluster[source.rank.cluster]) for source in planner.sources]
        return Check(self, planner, sources)


class Check:
    """For one attempt of a pull. The steps before `agreed` have passed."""

    def __init__(
        self, verifier: Verifier, planner: Planner, sources: list[tuple[Source, Link]]
    ) -> None:
        self.agreed = 0
        self._verifier, self._runtime = verifier, verifier.runtime
        self._planner, self._sources = planner, sources
        self._failure = OK
        self._suspect: Link | None = None

    async def compare(self, landed: list[Flight], lease: Lease) -> bool:
        """Whether they all agree. Like any answer, it is given up soon after the pull stops."""
        verdict: Signal[Reply] = Signal(self._runtime)
        if self._failure.ok:
            self._runtime.spawn(self._compare(landed, verdict)).then(verdict.set)
            self._failure = outcome_of(await lease.answer(verdict))
        return self._failure.ok

    def blame(self) -> Outcome:
        """Why a wave has not passed. Ask only once the offer and the ranges are known to have held.

        Otherwise the source may rightly have changed, which is no fault of the link.
        """
        runtime = self._runtime
        if self._suspect:
            runtime.counters.verify_mismatches += 1
            if EFFECTS[runtime.policy.action(Status.FAILED)].drops_link:
                self._suspect.close()
        return self._failure

    async def _compare(self, landed: list[Flight], verdict: Signal[Reply]) -> Reply:
        runtime, digests = self._runtime, self._verifier.digests
        for flight in landed:
            for link, there, here in self._parts(flight):
                rank, patience = link.rank, runtime.policy.call_timeout / 2
                # Asking only in our own turn keeps the rank's queue short.
                if not await digests.turns.take(verdict):
                    return verdict.value
                asked = runtime.requests.send(rank.address, Digest(rank.cluster, there, patience))
                ours, theirs = await digests.run(here), await asked
                if verdict.done:
                    return verdict.value
                for reply, where in ((ours, "on this device"), (theirs, f"at {rank.address}")):
                    if not (outcome := outcome_of(reply, Digested)).ok:
                        return refuse(outcome.status, f"verify {where}: {outcome.message}")
                if ours != theirs:
                    self._suspect = link
                    cause = (
                        f"verify: blocks {flight.start} to {flight.stop - 1} of this pull differ "
                        f"from the KV at {rank.address}, though every read and copy succeeded"
                    )
                    return refuse(Status.FAILED, cause)
                runtime.counters.verified_bytes += here.nbytes(self._planner.layout)
            self.agreed = flight.stop
        return DONE

    def _parts(self, flight: Flight) -> Iterator[tuple[Link, Selection, Selection]]:
        """The same tokens there and here, in parts that keep neither device for long."""
        planner, start, stop = self._planner, flight.start, flight.stop
        if self._verifier.samples:
            run = -(-(stop - start) // _SAMPLE)
            start += int(self._runtime.jitter() * -(-(stop - start) // run)) * run
            stop = min(stop, start + run)
        for source, link in self._sources:
            if source.here.group not in planner.steps.leg(start).groups:
                continue
            there, here = planner.rows(source, start, stop)
            most = max(1, limits.DIGEST_BYTES // source.columns[2][-1])
            for at in range(0, here.count, most):
                span = at, min(most, here.count - at)
                yield link, there.part(link.rank.layout, *span), here.part(planner.layout, *span)
