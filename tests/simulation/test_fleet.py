import inspect
import os
import subprocess
import sys
import textwrap
from collections import Counter

import pytest

from pdkv.core.attempts import Attempts
from pdkv.core.links.admissions import Admissions
from pdkv.core.links.dialler import Dialler
from pdkv.core.links.inbound import InboundLinks
from pdkv.core.links.mismatches import Mismatches
from pdkv.core.links.outbound import Outbound
from pdkv.core.links.peers import Peers, Route
from pdkv.core.links.queue import LinkQueue
from pdkv.core.links.table import LinkTable
from pdkv.core.neighbours import Neighbours
from pdkv.core.node import Node
from pdkv.core.offers.book import Book
from pdkv.core.offers.desk import Desk
from pdkv.core.offers.directory import Directory
from pdkv.core.offers.offer import Offer
from pdkv.core.pulls.destination import Destination
from pdkv.core.pulls.doors import Door
from pdkv.core.pulls.invitations import Invitations
from pdkv.core.pulls.lease import Holds, Lease
from pdkv.core.pulls.mover import Mover
from pdkv.core.pulls.order import Named, Partial, conclude
from pdkv.core.pulls.prefix import agreed_tokens, match
from pdkv.core.pulls.transfer import Transfer
from pdkv.core.pulls.verify import Comparison
from pdkv.core.reports import Reports
from pdkv.core.roster import Roster
from pdkv.core.service import DrainSwitch, Followers
from pdkv.plan.checks import check_quantising
from pdkv.plan.steps import Steps
from pdkv.plan.waves import Planner
from tests import ROOT
from tests.simulation.device import PAST
from tests.simulation.fleet import (
    CROWDED,
    DYING,
    GROWING,
    HYBRID,
    VERIFYING,
    and_later,
    both_ways,
    chatting,
    first_violation,
    quantising,
    simulate,
)


def test_a_fleet_keeps_every_invariant_through_every_kind_of_fault():
    seen = sum((simulate(seed).seen for seed in range(16)), Counter())
    kinds = ["lost", "late", "repeated", "crash", "pause", "partition", "sleep", "close"]
    kinds += ["two calls", "drain", ("mismatch", "dtype"), ("mismatch", "transfer_backend")]
    kinds += ["front", "report", "freeze", ("stalled", "engine"), ("stalled", "process")]
    kinds += [("skewed", "direct"), ("skewed", "staged"), "stopped midway", "followed", "found"]
    kinds += [("released", why) for why in ("pulled", "discarded", "revoked", "expired")]
    assert [kind for kind in kinds if not seen[kind]] == []
    assert len({key[1] for key in seen if key[0] == "read"}) >= 30


def test_bursts_through_small_staging_areas_keep_them():
    seen = sum((simulate(seed).seen for seed in CROWDED[:6]), Counter())
    kinds = ["a wave's later range", "a range's later piece", "taken back for another", "pinned"]
    kinds += ["served twice", ("copy", "ENOMEM"), ("copy", "EIO")]
    assert [kind for kind in kinds if not seen[kind]] == []


def test_ranks_that_crash_as_they_are_read_keep_them():
    assert all(simulate(seed).pulls for seed in DYING[:2])


def test_engines_that_verify_keep_them_over_a_library_that_lies():
    seen = sum((simulate(seed).seen for seed in VERIFYING[:4]), Counter())
    assert seen["flip"] and seen["swap"]


@pytest.mark.parametrize("seeds", [GROWING[:5], HYBRID[:5]], ids=["one group", "hybrid"])
def test_offers_that_grow_keep_them_through_preemption(seeds):
    seen = sum((simulate(seed).seen for seed in seeds), Counter())
    kinds = "preempted", "interrupted", "ticket", "name", "invitation", ("ended", "SUCCESS")
    assert [kind for kind in kinds if not seen[kind]] == []


@pytest.mark.parametrize("backend", ["default", "hixl"])
def test_engines_that_offer_and_pull_keep_them(backend):
    seeds = [0, 1, 20, 40, 60, 80] if backend == "default" else [3, 7, 23, 43, 63, 87]
    worlds = [simulate(seed) for seed in both_ways(seeds)]
    assert {world.engine[:4] for world in worlds} == {backend[:4]}
    seen = sum((world.seen for world in worlds), Counter())
    kinds = ["mistake", "crash", "sleep", ("ended", "SUCCESS")]
    kinds += ["read over a cut link"] * (backend == "default")
    assert [kind for kind in kinds if not seen[kind]] == []


def test_engines_that_quantise_keep_them():
    seen = sum((simulate(seed).seen for seed in quantising([1, 22, 40, 82])), Counter())
    assert seen["ended", "SUCCESS"] and seen["mismatch", "int8_offset"]


@pytest.mark.parametrize(
    "seeds",
    [[0, 23, 42, 101], [60, 63, 161], [80, 83, 182]],
    ids=["one group", "growing", "hybrid"],
)
def test_chats_keep_them_wherever_their_prompts_part(seeds):
    seen = sum((simulate(seed, seconds=6).seen for seed in chatting(seeds)), Counter())
    kinds = ["match", "no match", "lifetime", "revoked while it is read"]
    kinds += [("forged", "rightly"), ("forged", "wrongly")]
    fates = ["all agree", "none agree", "other prompt", "other weights", "fails"]
    if seeds[0] not in HYBRID:
        fates += ["some agree", "had it already", "stopped midway"]
    if seeds[0] in GROWING:
        kinds += ["partial pull by name", "preempted"]
    kinds += [("partial pull", fate) for fate in fates]
    assert [kind for kind in kinds if not seen[kind]] == []


def test_a_seed_replays_exactly_in_another_process():
    def fingerprint(seed, hash_seed):
        code = f"from tests.simulation.fleet import *; print(simulate({seed}, 3).fingerprint)"
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return int(subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=ROOT))

    assert fingerprint(7, "1") == fingerprint(7, "2") == simulate(7, 3).fingerprint
    assert simulate(8, 3).fingerprint != simulate(7, 3).fingerprint


BUGS = {
    "a request that is cancelled fails its readers": (
        Book.cancel, "cancelled=True", "cancelled=False", "a cancel is no failure",
    ),
    "a newcomer with a spent ticket takes it for a cancel": (
        Lease._note_if_given_up, "cause == messages.GIVEN_UP and ", "",
        "a spent ticket is no cancel",
    ),
    "a name is listed only once": (
        Directory._keep_listed, "if offer.ended.done:", "if True:", "found at its front",
    ),
    "a report does not wait for its event": (
        Reports.send, "if event is not None:", "if False:", "follows its writes",
    ),
    "a report is sent only once": (
        Reports._deliver, "report), Done):", "report), object):", "a report arrives",
    ),
    "a wave counts before it is confirmed": (
        Transfer._confirm, "await lease.confirm(witnesses, release=release)", "OK", "no wrong byte",
    ),
    "a timed-out read ends before its link is torn down": (
        Outbound._on_failed_read, "self._until_aborted(failure)", "self._until_closed()",
        "no late write",
    ),
    "blocks are handed back as soon as an unlink has aborted their read": (
        Outbound._until_aborted, "seconds=_ABORT_SECONDS", "seconds=0", "no late write",
    ),
    "a second unlink is taken for proof that a read has stopped": (
        LinkTable._unlink, "link.aborted.set(", "outcome.ok and link.aborted.set(", "no late write",
    ),
    "the hixl backend is asked to unlink from a frozen peer": (
        LinkTable._unlink_on_hixl, "if dials and (await", "if False and (await", "no hang",
    ),
    "an unlink that has waited through a sleep goes to the new library": (
        LinkTable.shut, "self._finalized = True", "pass", "owes no unlink",
    ),
    "a cancelled pull does not wait for its running read": (
        LinkQueue.withdraw, "part.number)", "part.number); part.finish(None)",
        "no late write|no wrong byte",
    ),
    "a call that waits at the library's mutex is withdrawn, and writes after its pull": (
        LinkQueue.withdraw, "part.number)",
        "part.number); part is next(iter(self.in_pump)) or part.finish(None)", "no late write",
    ),
    "a wave counts although the one before it does not": (
        Mover.take_landed, "return landed",
        "return landed + [x for x in flights if not (x.open or x.failed)]", "no wrong byte",
    ),
    "blocks that do not count are not zeroed": (
        Destination.clean_up, "progress.spoiled(tiling.group)", "None", "not zeroed",
    ),
    "the rows after the last token are left as a direct read has copied them": (
        Planner.wave, "stop == leg.stop or not", "not", "after the last token",
    ),
    "those rows are zeroed before the read that overwrites them": (
        Mover.start, "if wave.blanks and parts:", "if False:", "after the last token",
    ),
    "a last entry that has gone ahead is read again with the rest": (
        Planner._last_entry_first, "theirs.blocks[:-1], mine.blocks[:-1]",
        "theirs.blocks, mine.blocks", "after the last token",
    ),
    "a pull ends before they are zeroed": (
        Transfer.run, "self._into.zeroing or not ok", "not ok", "no late write|after the last",
    ),
    "a new link is believed without a sample": (
        Transfer._confirm, "any(map(route.lacks_proof, reads)) or ", "", "no wrong byte",
    ),
    "a sample that differs counts as a link's proof": (
        Comparison._make, "if ours != theirs:", "if ours != theirs and not on_host:",
        "no wrong byte",
    ),
    "a direct wave's sample vouches for staged waves too": (
        Route.lacks_proof, "return ", "return not samples_left and ", "no wrong byte",
    ),
    "an offer that nobody comes for never expires": (
        Book._expire, "if offer.expiry > runtime.now:",
        "if offer.expiry > runtime.now:\n        pass\n    elif False:", "no leak",
    ),
    "a reader with other weights is admitted": (
        Desk._claim, "claim.identity):", "{}):", "other weights",
    ),
    "an offer that lingers does not wait for those who hold it": (
        Book._linger, ", *offer.readers.holders.values()", "", "holds last",
    ),
    "an offer lingers for a whole lease": (
        Book._linger, "offer.ticket.linger", "self._lease", "lingers after",
    ),
    "a hold is renewed no sooner after a silence": (
        Holds._renew, "pause = asked + min(", "pause = asked + 3 * max(", "holds last",
    ),
    "a silence uses up a pull's tries": (
        Attempts.decide, "0 if self.waiting else ", "", "a silent peer costs only time",
    ),
    "pulls that give up on a silent peer open its breaker": (
        Transfer._stop_with_last_failure,
        "unreachable(ticket.address, ticket.incarnation, outcome)",
        "failed(ticket, outcome, quarantine=False)", "opens no breaker",
    ),
    "a lease runs while its desk is paused": (
        Book._expire, "self._outlast_pause(offer)", "pass", "a silent peer costs only time",
    ),
    "a rank that is only silent loses its engine's offers": (
        Roster.has_lost_any_of, "self._gone", "self.missing", "a silent peer costs only time",
    ),
    "the first pull's end drops the second's hold": (
        Holds.let_go, "held.requests or held.pulls", "False", "holds last",
    ),
    "a discard ends an offer that another engine holds": (
        Desk._hold, "offer.readers.holders[",
        "(offer.readers.holders if offer.ticket.linger else {})[", "another engine's discard",
    ),
    "a scheduler's discard after its ranks' pull excuses another reader": (
        Desk._leave, "request.scheduler", "False", "a scheduler's discard",
    ),
    "a door's first connection is kept": (
        Door._ask_who, "requests.hang_up(address, _DIAL_AGAIN)", "pass", "its successor's",
    ),
    "only the newest desk behind a door is asked": (
        Door._note, "[-_MOST_DESKS:]", "[-1:]", "a replaced server's",
    ),
    "a silent reader is never reaped": (
        InboundLinks._keep_until_gone, "reader.silence", "1e5", "no leak",
    ),
    "a data port stays open to a host that has once linked": (
        Admissions.admit, "self._expire(host)", "None", "a data port admits a host",
    ),
    "a gate that could not be closed is left open": (
        Admissions._expire, "runtime.after(ADMISSION_SECONDS, ", "(0, ", "admits a host",
    ),
    "a reader whose link is slow is not admitted for long enough": (
        LinkTable.keep_admitted, "runtime.requests.send(", "(", "admits a reader that links",
    ),
    "the hixl backend is asked to unlink with no knock": (
        LinkTable._unlink_on_hixl, "Knock()", "Drop(0, 0, '')",
        "an unlink that is not admitted",
    ),
    "a drain is obeyed however late it comes": (
        DrainSwitch.serve, "request.position == self._position", "request.position", "a late drain",
    ),
    "an operator's drain refuses the requests that are on their way": (
        Node._switch_drain, "return reply", "self.state = State.DRAINING; return reply",
        "fails no request",
    ),
    "a drain ends before its monitors have heard of it": (
        Followers._until_informed, "self._until.keys() - self._informed", "False",
        "a monitor knows",
    ),
    "a monitor that has heard once is taken to have heard all": (
        Followers.tell, "self._informed.clear()", "pass", "a monitor knows",
    ),
    "monitors are not told that an engine is back in service": (
        Node.wake, "await self._followers.tell(self.health())", "pass", "a monitor knows",
    ),
    "a drain waits for a monitor that has gone": (
        Followers._until_informed, "call_timeout / 2", "call_timeout * 9", "a monitor delays",
    ),
    "a reader does not say which engine it is of": (
        Dialler._attach, "self._neighbours.engine", "None", "a fleet is found",
    ),
    "a reader is forgotten when it falls silent": (
        Neighbours.keep, "self.meet(address)", "pass", "a fleet is found",
    ),
    "a sibling is introduced only once": (
        Neighbours._keep_introducing, "pause = min(2 * pause, _LONGEST_PAUSE)", "return",
        "a fleet is found",
    ),
    "two sides on different backends are linked": (
        Peers._hello, "check_transfer_backends(self.links.table.transfer_backend, reply.ranks)",
        "pass", "between backends",
    ),
    "the two hixl backends are taken for one": (
        Peers._hello, "transfer_backend, reply.ranks)",
        "transfer_backend, [x for x in reply.ranks"
        " if x.transfer_backend[:4] != self.links.table.transfer_backend[:4]])",
        "between backends",
    ),
    "the prompt side is not told of a mismatch": (
        Mismatches.caches_differ, "self._runtime.requests", "# ", "a mismatch shows",
    ),
    "a mismatch outlasts the engine that caused it": (
        Mismatches.current, " if until > now", "", "a mismatch is forgotten",
    ),
    "a pull has no deadline": (
        Transfer._ring, "self._time_out()", "pass", "no hang",
    ),
}  # fmt: skip
DYING_BUGS = {
    "a rank that has died is not asked to confirm": (
        Route.witnesses, "rank.address != desk", "False", "no wrong byte",
    ),
}  # fmt: skip
CROWDED_BUGS = {
    "a last block is filled up with what the prompt side has there": (
        Planner._staged, "source.rank.layout, blank)",
        "source.rank.layout, blank); theirs = Selection(theirs.cuts, theirs.blocks, theirs.first,"
        " theirs.count)", "after the last token",
    ),
    "pinned memory comes free before the link's reads have stopped": (
        Outbound._leave, "if not link.unsettled:", "if True:", "no late write",
    ),
    "a failed gather does not end its agent": (
        Node.hear_pumps, "self.runtime.die(copier_fault(why))", "pass", "a failed copy",
    ),
}  # fmt: skip
VERIFY_BUGS = {
    "a wave counts though its digests differ": (
        Transfer._count, "flight.stop > comparison.agreed", "False", "no wrong byte",
    ),
    "only the first of a wave's sources is verified": (
        Comparison._verified, "in planner.sources:", "in planner.sources[:1]:", "no wrong byte",
    ),
    "a link is blamed before the desk has been asked": (
        Transfer._confirm, "release = False", "release = False; comparison.blame()",
        "an honest link",
    ),
}  # fmt: skip
GROWING_BUGS = {
    "a reader reads past the frontier, to the end of its block": (
        Steps.below, "written // self.legs[0].tokens", "-(-written // self.legs[0].tokens)",
        "no wrong byte",
    ),
    "the frontier moves before the chunk's event has passed": (
        Book._follow_writes, "if event is None and (earlier is None or earlier.done):", "if True:",
        "no wrong byte",
    ),
    "a chunk's event is taken for those before it": (
        Book._follow_writes, "await earlier", "pass", "no wrong byte",
    ),
    "a read from before a preemption is confirmed by the new offer": (
        Desk._confirm, " or request.epoch != offer.epoch", "", "no wrong byte",
    ),
    "the block ids of a new epoch are added to those of the old": (
        Lease._take_in, "reply.epoch != self._epoch or ", "", "no wrong byte|an honest link",
    ),
    "a read counts though its blocks were taken back": (
        Transfer._confirm, "if not lease.written:", "if False:", "no wrong byte",
    ),
    "an interrupted offer is left to those who are reading it": (
        Book.withdraw, "self.take_back(", "self.revoke(", "no wrong byte|a withdrawn offer stays",
    ),
    "an interrupted offer is confirmed until the desk hears of it": (
        Desk.serve, "if offer and offer.withdrawn:", "if False:", "no wrong byte",
    ),
    "whoever guesses a name gets the KV": (
        Named.describes, " and self.prompt.matches(found, must_know=True)", "", "no wrong byte",
    ),
    "an offer stays though its invitation is closed": (
        Book._deliver, 'self.release(offer, "discarded")', "pass", "closed invitation",
    ),
    "an invitation takes only its first ticket": (
        Invitations.serve, "limits.TICKETS_PER_INVITATION", "1", "repeated prefill",
    ),
}  # fmt: skip
HYBRID_BUGS = {
    "a prefix counts without its window and state": (
        Steps.loaded, "if self.divisible:", "if True:", "token order",
    ),
    "every layer is zeroed at the first group's blocks": (
        Destination.clean_up, "self.tables[tiling.group]", "self.tables[0]",
        "another group's block|not zeroed",
    ),
}  # fmt: skip
BOTH_WAYS_BUGS = {
    "two that ask at once both dial": (
        Dialler._settle_who_dials, "gave_way or ", "", "one end dials at a time",
    ),
    "an end that is dialling lets the other dial too": (
        InboundLinks._who_dials, "link.dial or ", "", "one end dials|the peer's running call",
    ),
    "a read counts though the peer has dropped the link under it": (
        Lease.confirm, "self.dropped = link", "pass", "no wrong byte|an honest link",
    ),
    "a rank that pulls too is asked no more than any other": (
        Route.witnesses, "unseen or rank.pulls", "unseen", "no wrong byte|an honest link",
    ),
    "a link is kept for the peer before a failed read has had its say": (
        LinkQueue.on_end, "self._fail(part, end)",
        "self._runtime.resolved(None).then(lambda _: self._fail(part, end))",
        "no late write|no hang",
    ),
    "a failed read spares a link that the peer uses": (
        Outbound.close_link, "self._table.close(self.link)", "self.stop()",
        "no late write|no call after a failure",
    ),
    "a link is dropped under the peer's pulls when ours have no more use for it": (
        LinkTable.leave, "not link.users:", "True:", "spares the other direction",
    ),
    "a shared link outlasts both its users": (
        InboundLinks._keep_until_gone, "self._table.leave(link, reader)",
        "link.users.remove(reader) if link.dial else self._table.leave(link, reader)", "no leak",
    ),
    "an unlink does not wait for the other direction's running read": (
        LinkTable._tear_down, "await user.idle", "pass", "no unlink under a running call",
    ),
    "a pull writes into its own engine's offer": (
        Node._check_blocks, "self.why_not_writable(blocks)", "''", "block on offer|no late write",
    ),
    "a rank does not ask its engine's desk what is on offer": (
        Node._ask_own_desk, "while self.engine_desk", "while False",
        "block on offer|no late write",
    ),
}  # fmt: skip
HIXL_BUGS = {
    "a reader's leaving unlinks our own link to it": (
        LinkTable._remove_our_half, "link.direction is Direction.INBOUND", "False",
        "no unlink under a running call|spares the other direction",
    ),
}  # fmt: skip
HIXL_UNLINK_BUGS = {
    "a peer that is killed during an unlink takes its reader with it": (
        LinkTable._unlink, "if await self._only", "if 0 and await self._only", "kills no reader",
    ),
    "an unlink that has failed is believed though its peer lives": (
        LinkTable._only_lacked_an_answer, "answer.status in _PEER_IS_GONE", "True", "no late write",
    ),
    "a peer that freezes during an unlink takes its reader with it": (
        LinkTable._outlast_a_freeze, "policy.max_hold", "0", "kills no reader",
    ),
    "the links of failed reads are all unlinked at once": (
        LinkTable._unlink_on_hixl, "self._rested.done or not link.unsettled", "True",
        "unlinks that pause",
    ),
}  # fmt: skip
QUANTISING_BUGS = {
    "a reader takes int8 that was made by other numbers": (
        check_quantising, "their_digests != my_digests", "False", "a mismatch shows",
    ),
}  # fmt: skip
CHAT_BUGS = {
    "a partial pull loads past the first token that differs": (
        Transfer._compare, "wanted.progress(groups, agreed)",
        "wanted.progress(groups, min(agreed + block, self.order.ticket.num_tokens)); "
        "self._lease.ticket = self.order.ticket", PAST,
    ),
    "the desk takes the first digest that differs for one that agrees": (
        Offer.count_agreeing, "theirs == digest", "(theirs == digest or count > 1)", PAST,
    ),
    "the desk does not check a cut ticket": (
        Desk._is_for, "offer.count_agreeing([claim.num_tokens], [claim.digest]) == 1",
        "claim.num_tokens < offer.ticket.num_tokens", PAST,
    ),
    "tokens that were given but not offered may be claimed": (
        Offer.count_agreeing, " <= self.terms.num_tokens", "", PAST,
    ),
    "a search that takes several rounds ends after the first": (
        agreed_tokens, "if low == high:", "if True:", "all that agrees",
    ),
    "another context is taken for tokens that part at once": (
        agreed_tokens, "return _OTHER_CONTEXT", "return 0", "a stranger is refused",
    ),
    "a reader with other weights may compare its tokens": (
        agreed_tokens, "check_identity(ticket, identity)", "pass", f"a stranger is refused|{PAST}",
    ),
    "a match waits as long as any request": (
        match, "late.then(reply.set)", "pass", "a match ends in time",
    ),
    "a reader of an offer's start is given its attachment": (
        Offer.claimed, "terms.attachment if whole", "terms.attachment if self.whole",
        "nothing is told of the rest",
    ),
    "a reader of an offer's start is told of all that is written": (
        Offer.claimed, "min(self.frontier, claim.num_tokens)", "self.frontier", "a turn is served",
    ),
    "tokens that the caller had count only if they agree": (
        Partial.progress, "self.num_tokens), had)", "self.num_tokens), 0)", "token order",
    ),
    "only the offer's tokens are left to compute": (
        conclude, " if partial else ", " if False else ", "token order",
    ),
    "a pull keeps the goal that it had before it compared": (
        Transfer._compare, "self._into.shorten(self._progress)", "pass", "a turn is served",
    ),
    "a table must have room for tokens that may not agree": (
        Transfer._unfinished.fget, "self._to_compare is not None and", "False and",
        "room for what agrees",
    ),
    "a window is cut where the tokens part": (
        Transfer._compare, "not self._progress.steps.divisible", "False", "all or nothing",
    ),
    "a lifetime never ends": (
        Book._review_shared, "offer.end_of_life", "now + self._lease", "no leak",
    ),
    "a lifetime lasts at least a lease": (
        Book.add, "min(seconds, terms.lifetime)", "seconds", "ends with its lifetime",
    ),
    "a lifetime starts again when its prefix is whole": (
        Book._review_shared, "offer.end_of_life",
        "offer.made + offer.terms.lifetime if offer.terms.lifetime else 1e99",
        "ends with its lifetime",
    ),
    "a lifetime's end takes the blocks from under a reader": (
        Book._review_shared, "max(readers.claims.values(), default=0.0)", "0.0",
        "spares those who are reading",
    ),
    "a prefix still matches after its lifetime": (
        Desk._compare, "offer.state is REVOKED", "False", "no match after a lifetime",
    ),
    "a kept prefix stays for its readers when its engine needs the blocks": (
        Book.abort, 'self.release(offer, "revoked")',
        'self.revoke(request_id) if offer.ticket.lifetime and offer.whole else '
        'self.release(offer, "revoked")', "gives way at once",
    ),
    "a read counts though its kept prefix was revoked under it": (
        Lease.confirm, "if not isinstance(answer, messages.Done):",
        "if not (isinstance(answer, messages.Done) or (ticket.lifetime and "
        "'is revoked' in answer.message)):", "no wrong byte|an honest link",
    ),
    "a keeper that is gone opens its breaker": (
        Transfer._give_up_on, "not self.miss(outcome.status)", "True", "a miss opens no breaker",
    ),
}  # fmt: skip
HYBRID_CHAT_BUGS = {
    "windows and state are loaded for a prompt that has parted": (
        Desk.__init__, "all(group.prefix", "any(group.prefix", PAST,
    ),
    "the desk takes a cut ticket for windows and state": (
        Desk._is_for, "self._divisible and ", "", PAST,
    ),
}  # fmt: skip
SEEDS_OF = [
    (CHAT_BUGS, chatting(range(20))),
    (HYBRID_CHAT_BUGS, chatting(HYBRID)),
    (QUANTISING_BUGS, quantising(range(1, 100, 3))),
    (HIXL_UNLINK_BUGS, range(3, 100, 8)),
    (BOTH_WAYS_BUGS, both_ways(seed for seed in range(60) if seed % 4 != 3)),
    (HIXL_BUGS, both_ways(range(3, 100, 4))),
    (BUGS, range(40)),
    (DYING_BUGS, and_later(DYING)),
    (CROWDED_BUGS, and_later(CROWDED)),
    (VERIFY_BUGS, VERIFYING),
    (GROWING_BUGS, GROWING),
    (HYBRID_BUGS, HYBRID),
]
PLANTED = {name: (*bug, seeds) for bugs, seeds in SEEDS_OF for name, bug in bugs.items()}


def source_of(method):
    return textwrap.dedent(inspect.getsource(method))


def test_each_planted_bug_has_one_place_in_the_code():
    places = {bug: source_of(method).count(right) for bug, (method, right, *_) in PLANTED.items()}
    assert places == dict.fromkeys(PLANTED, 1)


@pytest.mark.slow
@pytest.mark.parametrize("bug", PLANTED)
def test_the_simulation_finds_a_planted_bug(bug, monkeypatch):
    method, right, wrong, invariant, seeds = PLANTED[bug]
    planted = {}
    exec(source_of(method).replace(right, wrong), method.__globals__, planted)
    function = planted[method.__name__]
    function = function.fget if isinstance(function, property) else function
    monkeypatch.setattr(method, "__code__", function.__code__)  # so it reaches every importer
    found = first_violation(invariant, seeds)
    print(found)
    assert found
