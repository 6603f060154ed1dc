"""A device and its transfer library, as unkind as the real one may be."""

import errno
import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from pdkv import _native
from pdkv.core.effects import JobResult
from pdkv.core.links.queue import Measure
from pdkv.core.pulls.puller import PullerConfig
from pdkv.plan.cost import Probe
from pdkv.pump.copier import digest_of
from pdkv.pump.places import host_copier
from pdkv.settings.policy import UNSETTLED
from pdkv.settings.staging_area import AreaSize
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import RankInfo
from tests.simulation.caches import Quantised, cache_over
from tests.simulation.pumps import SteppedRank, SteppedReader
from tests.simulation.world import require

BLOCKS = 48
_HIXL_CS_CHANNELS = 2
GARBAGE, UNTOUCHED = -1, -2
PARTED = object()  # owns the blocks that a pull was given for tokens that are not the offer's
PAST = "past the first token that differs"
_FATAL = (Status.ENGINE_FINALIZED, Status.DEVICE_MEM_ERROR)
_CODES = [status for status in Status if status and status not in _FATAL] + [Status.TIMEOUT] * 8


@dataclass(eq=False)
class Link:
    """One end's record."""

    peer: "Device"
    twin: "Link | None" = None  # the other end's, on the default backend
    cut: bool = False  # its twin is gone. Nothing says what reads then bring, so they are wrong
    skew: str = ""  # the way, "direct" or "staged", on which it always reads from the wrong place
    writes_until: float = math.inf
    waiting: list = field(default_factory=list)  # calls, for its mutex
    busy: bool = False
    aborted: bool = False
    unanswered: bool = False  # its unlink gave FAILED on hixl, as when the peer dies meanwhile
    known_to_have_failed: bool = False  # the pump has heard of a failure that leaves reads running
    strays: list = field(default_factory=list)  # writes of calls that have returned


class Gate:
    """Each process is a host of its own."""

    def __init__(self, world):
        self.hosts, self._world = [], world

    def admit(self, hosts):
        if self._world.chance(0.02):
            raise MemoryError("attaching a socket filter")
        self.hosts = hosts


class Device:
    """`memory[layer, block, token, head]` is one number. `owners` says who may write to a block."""

    def __init__(self, process, layers, block_size, shard, staging_bytes, path="auto"):
        self.process, self.world = process, process.world
        self.layers, self.block_size, self.heads = layers, block_size, shard.heads
        self.both = process.node.role == "both"
        self.blocks = 2 * BLOCKS if self.both else BLOCKS
        self.memory = np.full(
            (len(layers), self.blocks, block_size, len(shard.heads)), UNTOUCHED, "i8"
        )
        self._quantised = None
        if self.world.quantises and Quantised.LAYER in layers:
            numbers = self.memory[layers.index(Quantised.LAYER)]
            as_floats = process.node.role != "decode"
            self._quantised = Quantised(numbers, shard.heads, as_floats=as_floats)
        hybrid = self.world.hybrid
        cache = cache_over(self.memory, layers, block_size, shard, hybrid, self._quantised)
        self._cache = cache  # which the copiers point into
        self.layout = cache._layout
        self.size = AreaSize.of(staging_bytes)
        # Each direction has its own, by whether it is the one that reads.
        self.staging = {reads: np.zeros(self.size.nbytes, np.uint8) for reads in (False, True)}
        self._copiers = {reads: host_copier(cache, area) for reads, area in self.staging.items()}
        self.path, self.engine = path, self.world.engine
        self.owners = {}
        self.hung = False  # a read of it never returns
        self.linking_before_hang = set()  # the clusters whose link calls that read might wait for
        self.link_seconds = 0.0  # that each link takes, if that is not left to chance
        self.broken = False  # a copy has failed for another cause than a lack of memory
        self.served, self.stalls_from, self.stalls_until = 0, 0, 0.0  # reads of it, by their number
        self.times_out_once = set()  # the clusters from which its next read times out
        self.during_unlink = None  # on hixl: runs in the next unlink, and says how long that takes
        self._pausing = False  # on hixl: the link of a failed read is being unlinked
        self._drops_copies = False
        self.verify, self.lies, self.skewed_reads = "off", 0, 0
        self._digesting = set()
        self.boot()

    def boot(self):
        """The library starts, under a new cluster id."""
        self.cluster = self.world.random.getrandbits(62)
        self.links = {}  # cluster -> its Link
        self.gate = Gate(self.world)
        self.process.pumps = {}
        self._calls = Counter()
        self.unlinks = 0
        self._linking, self._linking_until = set(), 0.0
        self.world.devices[self.cluster] = self
        self.process.device = self

    def pump(self, *, reads):
        return self.process.pumps.get(reads)

    def rank_info(self):
        address, (nbytes, cell_bytes) = self.process.address, self.size
        return RankInfo(
            address, address, self.cluster, self.layout, self.engine, nbytes, cell_bytes, self.both
        )

    def rank_pump(self):
        native = _native.SteppedRankPump(self._copiers[False], self.cluster, self.size)
        self.process.pumps[False] = SteppedRank(self, native)
        return native

    def puller_config(self):
        timeout = self.process.runtime.policy.call_timeout
        most_links = self.most_links = _HIXL_CS_CHANNELS if self.engine == "hixl_cs" else 0
        native = _native.SteppedReaderPump(
            self._copiers[True], self.cluster, self.size, timeout, most_links
        )
        self.process.pumps[True] = SteppedReader(self, native)
        return PullerConfig(
            self.cluster,
            self.layout,
            self.size,
            native,
            self.path,
            transfer_backend=self.engine,
            verify=self.verify,
        )

    def scribble(self):
        self.memory[:] = GARBAGE
        for area in self.staging.values():
            area[:] = 0xEE

    def start(self, job, finish):
        getattr(self, type(job).__name__)(job, finish)

    def _later(self, seconds, action, *arguments):
        def act():
            if self.process.alive:
                action(*arguments)

        self.world.after(seconds, act)

    def _fault(self, call, probability):
        world = self.world
        if not world.chance(probability):
            return OK
        status = world.random.choice(_FATAL if world.chance(0.004) else _CODES)
        world.seen[call, status.name] += 1
        return Outcome(status, "injected")

    def _writes(self, blocks):
        for block in blocks:
            require(block in self.owners, "no late write", f"block {block} is not a running pull's")
            require(self.owners[block] is not PARTED, PAST, block)

    def _lie(self):
        """How bytes go wrong under a call that succeeds, where `verify` promises to notice."""
        if self.verify != "all" or not self.world.chance(0.04):
            return None
        lie = self.world.random.choice(("flip", "swap"))
        self.lies += 1
        self.world.seen[lie] += 1
        return lie

    def _is_skewed(self, link, way):
        if skewed := link.skew == way:
            self.skewed_reads += 1
            self.world.seen["skewed", way] += 1
        return skewed

    def _is_cut(self, link):
        self.world.seen["read over a cut link"] += link.cut
        return link.cut

    def LinkClusters(self, job, finish):
        require(len(job.ranks) <= 16, "at most 16 clusters in a call")
        peers = [self.world.devices[rank.cluster] for rank in job.ranks]
        for peer in peers:
            require(peer.engine == self.engine, "no link between backends", peer.engine)
        for rank in job.ranks:
            require(not self._calls[rank.cluster], "no link under a running call")
            peer = self.world.devices[rank.cluster]
            if peer.process.alive and peer.cluster == rank.cluster and not self.world.hixl:
                require(self.cluster not in peer._linking, "one end dials at a time")
                require(not peer._calls[self.cluster], "no link under the peer's running call")
            self._calls[rank.cluster] += 1
            self._linking.add(rank.cluster)

        def link(cluster, peer):
            self._calls[cluster] -= 1
            self._linking.discard(cluster)
            self.linking_before_hang.discard(cluster)
            if cluster in self.links:
                return Outcome(Status.ALREADY_LINK, "a record exists")
            if not peer.process.alive or peer.cluster != cluster:
                return Outcome(Status.LINK_FAILED, "refused")
            if self.process.address not in peer.gate.hosts:
                require(not self.world.calm, "the gate admits a reader that links")
                return Outcome(Status.TIMEOUT, "its data port does not answer")
            outcome = self._fault("link", 0.1)
            if outcome.ok or self.world.chance(0.5):  # a failed link can leave both records
                self._connect(peer, made=outcome.ok)
            return outcome

        def end():
            pairs = zip(job.ranks, peers, strict=True)
            finish(JobResult(OK, [link(rank.cluster, peer) for rank, peer in pairs]))

        frozen = max(peer.process.paused_until for peer in peers) - self.world.now
        # Links are made one at a time, and each may be slow.
        each = 2 * self.process.runtime.policy.call_timeout if self.world.chance(0.05) else 0.002
        each = self.link_seconds or each
        self._linking_until = max(self._linking_until, self.world.now) + each * len(peers)
        self._later(
            max(frozen, self._linking_until - self.world.now) + 3 * self.world.chance(0.01), end
        )

    def _connect(self, peer, *, made):
        link = self.links[peer.cluster] = Link(peer, skew=self._skew())
        self.world.seen["linked"] += made
        if not self.world.hixl:
            link.twin = peer.links[self.cluster] = Link(self, link, skew=self._skew())

    def _skew(self):
        return self.world.random.choice(("direct", "staged")) if self.world.chance(0.05) else ""

    def UnlinkClusters(self, job, finish):
        self.unlinks += 1
        require(len(job.clusters) <= 16, "at most 16 clusters in a call")
        require(not any(map(self._calls.get, job.clusters)), "no unlink under a running call")

        def unlink(cluster):
            # The record goes whatever happens, but only a success aborts the link's reads.
            outcome, link = self._fault("unlink", 0.05), self.links.pop(cluster, None)
            outcome = forced if outcome.ok else outcome
            if link and link.twin and self.both:
                link.twin.cut = True
            if link and outcome.status in (Status.SUCCESS, Status.NOT_YET_LINK):
                link.writes_until = self.world.now + 0.05
            elif link:
                link.unanswered = self.engine == "hixl" and outcome.status is Status.FAILED
                for stray in link.strays:
                    self._later(0.5, stray)
            return outcome

        forced, seconds = OK, 0.003
        if self.during_unlink:
            (forced, seconds), self.during_unlink = self.during_unlink(), None
        pauses = False

        for link in (
            filter(None, map(self.links.get, job.clusters)) if self.engine == "hixl" else ()
        ):
            if link.known_to_have_failed:
                alone = not self._pausing or self.process.runtime.dead.done
                require(alone, "no hang", "unlinks that pause come together, and stall all reads")
                self._pausing = pauses = True
            peer = link.peer.process
            frozen = peer.alive and peer.paused_since + 2 < self.world.now < peer.paused_until
            lagging = self.process.paused_until > peer.paused_since
            if self.world.calm and peer.alive:
                admitted = self.process.address in link.peer.gate.hosts
                require(admitted, "no hang", "an unlink that is not admitted stalls them all")
            require(
                lagging or not frozen, "no hang", "an unlink from a frozen peer stalls them all"
            )

        def unlink_all():
            if pauses:
                self._pausing = False
            result = JobResult(OK, [unlink(cluster) for cluster in job.clusters])
            # The call may go on after the link has gone, while the peer reads on unawares.
            slow = self.both and self.world.chance(0.5)
            self._later(self.world.random.random() * 0.05 * slow, finish, result)

        self._later(seconds, unlink_all)

    def read(self, read, finish):
        """A call that the pump has asked for."""
        parts = self.process.node.puller.pumping.parts
        plans = [parts[number].read for number in read.waves]
        if read.units:
            self._read_range(read, finish)
        elif isinstance(plans[0], Measure):
            self._measure(plans[0], finish)
        else:
            self._read_blocks(read.cluster, plans, finish)

    def _measure(self, measure, finish):
        lost = self.world.random.choice((0.0, 1e-3))
        outcome = self._fault("probe", 0.05)
        measure.found = Probe(((8, lost), (1024, 0.0)), 1e6) if outcome.ok else None
        self._later(0.001, finish, outcome)

    def _layers_of(self, call, side):
        """Each page is one layer's. `side` is 0 for the source, and 1 for the destination."""
        bank, regions = call[2 * side : 2 * side + 2]
        layers = {(x.bank, x.region, x.start): x.tensors[0][0] for x in self.layout.planes}
        starts = [each[side] * call.units.nbytes for each in call.units.starts]
        return [layers[bank, region, start] for region in regions for start in starts]

    def _read_blocks(self, cluster, plans, finish):
        def land(link, pairs):
            peer = link.peer
            if pairs:
                src, dst = map(list, zip(*pairs, strict=True))
                require(0 <= min(src) <= max(src) < peer.blocks, "no wrong byte", "source bounds")
                self._writes(dst)
                if self._is_cut(link) or self._is_skewed(link, "direct"):
                    src = [(block + 1) % peer.blocks for block in src]
                for call in plans[0].source.region_pairs:
                    theirs, mine = peer._layers_of(call, 0), self._layers_of(call, 1)
                    self.memory[np.ix_(mine, dst)] = peer.memory[np.ix_(theirs, src)]
                if (lie := self._lie()) == "swap":
                    self.memory[mine[0], dst] = self.memory[mine[0], dst[::-1]]
                elif lie:
                    self.memory[mine[0], dst[0], 0, 0] ^= 1 << self.world.random.randrange(63)

        require(all(each.source is plans[0].source for each in plans), "no wrong byte", "a merge")
        self.world.on_read(cluster)
        self.world.seen["merged"] += len(plans) > 1
        pairs = sorted(pair for each in plans for pair in zip(each.src, each.dst, strict=True))
        half = len(pairs) // 2
        self._read(cluster, land, pairs[:half], pairs[half:], finish)

    def _read_range(self, read, finish):
        def land(link, part):
            peer = link.peer
            require(pump.is_lent_to(read), "no late write", "to staging that is not the read's")
            ends = (
                area[at * read.unit :]
                for area, at in ((self.staging[True], read.here), (peer.staging[False], read.there))
            )
            here, there = (each[part] for each in ends)
            require(len(here) == len(there) == part.stop - part.start, "no wrong byte", "bounds")
            wrong = self._is_cut(link) or self._is_skewed(link, "staged")
            here[:] = there ^ 0x55 if wrong else there
            if (lie := self._lie()) == "swap":
                here[:] = np.roll(here, len(here) // 2)
            elif lie:
                here[self.world.random.randrange(len(here))] ^= 0x80

        pump, rank = self.pump(reads=True), self.world.devices[read.cluster]
        if self.world.chance(0.02) and rank.pump(reads=False):
            self.world.after(0, rank.process.step, rank.pump(reads=False).take_back, self)
        nbytes = read.units * read.unit
        self._read(read.cluster, land, slice(0, nbytes // 2), slice(nbytes // 2, nbytes), finish)

    def _read(self, cluster, land, first, second, finish):
        """Reads are one-sided: they succeed whatever has become of the peer and its memory."""
        link = self.links.get(cluster)
        if link is None:
            self._later(0.0001, finish, Outcome(Status.NOT_YET_LINK, "no link"))
            return
        self._calls[cluster] += 1
        require(self._calls[cluster] <= 2, "at most two calls on a link", cluster)
        active = sum(self._calls[each] > 0 for each in self.links if each not in self._linking)
        require(not self.most_links or active <= self.most_links, "a bound on channels", active)
        self.world.seen["two calls"] += self._calls[cluster] == 2
        link.waiting.append((cluster, land, first, second, finish))
        self._later(0.0001, self._take_mutex, link)

    def _take_mutex(self, link):
        """Calls run in any order, and their threads may report in another."""
        if link.busy or not link.waiting:
            return
        world, link.busy = self.world, True
        cluster, land, first, second, finish = link.waiting.pop(
            world.random.randrange(len(link.waiting))
        )
        outcome = self._fault("read", 0.08)
        if cluster in self.times_out_once:
            self.times_out_once.remove(cluster)
            outcome = Outcome(Status.TIMEOUT, "injected")
        if link.cut and world.random.random() < 0.5:
            outcome = Outcome(Status.FAILED, "the other end is gone")
        seconds = 0.0002 + world.random.random() * 0.003
        if world.chance(0.04):
            seconds = world.random.random() * self.process.runtime.policy.call_timeout
        link.peer.served += 1
        if link.peer.served >= link.peer.stalls_from:
            seconds = max(seconds, link.peer.stalls_until - world.now)

        def land_late():
            peer = link.peer
            serves = peer.process.alive and peer.cluster == cluster and peer.process.node.rank
            if world.now < link.writes_until and (serves or not link.unanswered):
                land(link, second)

        def end():
            link.aborted |= outcome.status in UNSETTLED
            if link.aborted:  # a call after that may well say that it succeeded
                self._later(world.random.random() * world.random.choice((0.004, 0.3)), land_late)
                link.strays.append(land_late)
            elif outcome.ok:
                land(link, second)
            link.busy = False
            self._take_mutex(link)
            self._later(world.random.random() * world.random.choice((0, 0, 0.01)), report, outcome)

        def report(result):
            self._calls[cluster] -= 1
            finish(result)

        self._later(seconds / 2, land, link, first)
        if world.chance(0.0002):
            world.seen["hang"] += 1
            self.hung = True
            self.linking_before_hang = set(self._linking)
            self._later(30, land_late)
        else:
            self._later(seconds, end)

    def copy(self, pump, blocks, finish):
        """A gather or a scatter. It reads its source at any time before it returns.

        After one has failed, the rest do nothing and report success, as on torch_npu.
        """

        def run():
            if pump.reads:
                self._writes(blocks)
            if self._drops_copies:
                code = 0
            elif code := self._copy_fault():
                self.world.seen["copy", errno.errorcode[code]] += 1
                self._drops_copies = self.broken
            else:
                self._refresh_floats()
                pump.native.run_copy()
            self._later(self.world.random.random() * 0.0005, finish, code)

        slow = self.world.chance(0.02)
        self._later(self.world.random.random() * (0.1 if slow else 0.0005), run)

    def _refresh_floats(self):
        if self._quantised:
            self._quantised.refresh()

    def _copy_fault(self):
        if not self.broken and not self.world.chance(0.005):
            return 0
        self.broken = self.broken or self.world.chance(0.25 if self.world.crowded else 0.05)
        return errno.EIO if self.broken else errno.ENOMEM

    def DigestTokens(self, job, finish):
        def digest():
            self._digesting.remove(job.serving)
            if code := self._copy_fault():
                status = (
                    Status.COPY_CACHE_FAILED if code == errno.EIO else Status.DEVICE_OUT_OF_MEMORY
                )
                finish(JobResult(Outcome(status, "injected")))
            else:
                self._refresh_floats()
                finish(JobResult(OK, digest_of(self._copiers[not job.serving], job)))

        for selection in job.selections:
            require(selection.fits(self.layout), "no wrong byte", "a digest out of bounds")
        require(job.serving not in self._digesting, "one digest at a time")
        self._digesting.add(job.serving)
        self._later(self.world.random.random() * 0.001, digest)

    def Zero(self, job, finish):
        def zero():
            for selection in job.selections:
                self._writes(selection.blocks)
            if self.broken:
                finish(JobResult(Outcome(Status.COPY_CACHE_FAILED, "an earlier copy has failed")))
            else:
                self._copiers[True].zero(job.selections)
                finish(JobResult(OK))

        self._later(0.0005, zero)

    def TakeBlocks(self, job, finish):
        def take():
            blocks = job.pool._take(job.count, job.reclaim)
            self.memory[:, blocks] = UNTOUCHED
            self.owners.update(dict.fromkeys(blocks, job.pool))
            finish(JobResult(OK, blocks))

        self._later(0.0002, take)

    def FreeBlocks(self, job, finish):
        self.hand_back(job.blocks)
        job.pool.free(job.blocks)
        self._later(0.0001, finish, JobResult(OK))

    def Resolve(self, job, finish):
        found = JobResult(OK, self.world.processes[job.name].address)
        if self.world.chance(0.1):
            found = JobResult(Outcome(Status.LINK_FAILED, "the name server is down"))
        self._later(
            self.world.random.random() * (3 if self.world.chance(0.1) else 0.001), finish, found
        )

    def QueryEvents(self, job, finish):
        self._later(
            0.0001, lambda: finish(JobResult(OK, [OK if e.passed else None for e in job.events]))
        )

    def hand_back(self, blocks):
        for block in blocks:
            del self.owners[block]
