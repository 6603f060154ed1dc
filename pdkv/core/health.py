"""Why an agent that is alive and awake may still not be ready: a fault of its own, or a peer's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pdkv.core.effects import LinkClusters, Resolve
from pdkv.core.links.mismatches import Mismatches
from pdkv.core.links.peers import Peers
from pdkv.core.roster import Roster
from pdkv.core.runtime import Runtime
from pdkv.wire.messages import Health

_STUCK_CALLS = 2  # a first pull on a link may wait twice
_SHOWN = 16
_ABOUT_PEERS = ("peer_frozen", "link_stuck", "peer_incompatible", "no_peer_reachable")


class Running(NamedTuple):
    """A call or a copy that has not returned."""

    name: str
    seconds: float
    allowed: float = 0.0  # beyond the time of an ordinary call
    first_read: bool = False  # of its link


def is_about_a_peer(health: Health) -> bool:
    """Whether the trouble is a peer's. The engine then still gets requests, for other peers."""
    if health.reason != "stuck_worker":
        return health.reason in _ABOUT_PEERS
    # A peer that freezes during the library's handshake holds that call for as long as it likes,
    # and a link's first read waits for every sick peer's that came before it.
    return health.details.get("call") == "LinkClusters" or "first_read" in health.details


def gravest(
    runtime: Runtime,
    pump_work: list[Running],
    roster: Roster | None,
    desk_retired: bool,
    peers: Peers | None,
    mismatches: Mismatches,
) -> Health:
    """The one reason to give. What is wrong with a peer never hides what is wrong here."""
    found = [
        *_of_ranks(roster, desk_retired),
        *_of_calls(runtime, pump_work),
        *_of_peers(peers, mismatches),
    ]
    return min(found, key=is_about_a_peer, default=Health())


def _of_ranks(roster: Roster | None, desk_retired: bool) -> Iterator[Health]:
    if roster and (roster.missing or desk_retired):
        names = ", ".join(roster.missing) or "a rank that has restarted"
        dead = [at for at, answer in roster.answers.items() if answer.health.reason == "dead"]
        details = {"ranks": dict(roster.missing), "dead": dead}
        yield Health("rank_missing", f"the engine is waiting for {names}", details)
    for address, answer in roster.answers.items() if roster else ():
        if (health := answer.health).reason:
            message = f"rank at {address}: {health.message}"
            yield Health(health.reason, message, health.details | {"rank": address})


def _of_calls(runtime: Runtime, pump_work: list[Running]) -> Iterator[Health]:
    calls = list(pump_work)
    for job, started, _ in runtime.jobs.running.values():
        if isinstance(job, Resolve):  # a slow name server holds up only the pulls of that name
            continue
        allowed = job.timeout if isinstance(job, LinkClusters) else 0.0
        calls.append(Running(type(job).__name__, runtime.now - started, allowed))
    for call in calls:
        if call.seconds > call.allowed + _STUCK_CALLS * runtime.policy.call_timeout:
            details: dict[str, Any] = {"call": call.name, "seconds": round(call.seconds, 3)}
            if call.first_read:
                details["first_read"] = True
            yield Health("stuck_worker", f"{call.name} has run for {call.seconds:.1f} s", details)


def _of_peers(peers: Peers | None, mismatches: Mismatches) -> Iterator[Health]:
    if found := list(mismatches.current().items())[::-1]:
        message = f"cannot work with {found[0][0]}: {found[0][1]}"
        yield Health("peer_incompatible", message, {"peers": dict(found[:_SHOWN])})
    if peers is None:
        return
    links = peers.links.table.links.values()
    if frozen := [link.peer_address for link in links if link.postponed.done and link.unsettled]:
        message = (
            f"a read from {frozen[0]} failed, and the hixl backend cannot drop the link while "
            "that process is silent, so the pull keeps its blocks; resume or kill that process"
        )
        yield Health("peer_frozen", message, {"ranks": frozen[:_SHOWN]})
    # One ALREADY_LINK is a stale record, which the unlink that followed it has removed.
    if stuck := [address for address, times in peers.links.already_linked.items() if times > 1]:
        message = (
            f"a link to {stuck[0]} failed half-way, and the hixl backend will not link to its "
            "data port again; restart that engine on another data port, or this one"
        )
        yield Health("link_stuck", message, {"ranks": stuck[:_SHOWN]})
    if peers.needed and (failing := peers.breakers.failing()) and not peers.linked():
        message = f"no prompt engine is linked, and {len(failing)} cannot be reached"
        yield Health("no_peer_reachable", message, {"peers": dict(list(failing.items())[:_SHOWN])})
