"""Prompt and decode engines that use the core as a serving engine would, and check its promises."""

import itertools
from types import SimpleNamespace

import pdkv
from pdkv.core.node import State
from pdkv.core.offers.offer import Terms
from pdkv.core.pulls import prefix
from pdkv.core.pulls.order import Order, Partial, Progress
from pdkv.wire.messages import Reader
from pdkv.wire.ticket import PromptDigest, Ticket
from tests.simulation import caches
from tests.simulation.device import BLOCKS, GARBAGE, PARTED, PAST, UNTOUCHED, Device
from tests.simulation.turns import OTHER_WEIGHTS, WEIGHTS
from tests.simulation.world import Process, require

_NO_PROMPT = PromptDigest(None, None)
# Each is the (layers, heads) of an engine's ranks.
SHAPES = {
    "one device": [(range(2), range(2))],
    "tensor parallel": [(range(2), range(1)), (range(2), range(1, 2))],
    "pipeline parallel": [(range(1), range(2)), (range(1, 2), range(2))],
    "replicas": [(range(2), range(2))] * 2,
}


class Engine:
    def __init__(self, world, name, shape, block_size, policy):
        self.world, self.name, self.policy = world, name, policy
        self.shape, self.hybrid = SHAPES[shape], world.hybrid
        self.block_size = 4 if self.hybrid else block_size  # which is also the size of a state
        sizes = (1024, 1024, 1536) if world.crowded else (1024, 4096, 5700, 32768, 32768)
        self.staging_bytes = world.random.choice(sizes)

    def boot_device(self, rank, role, address, path="auto"):
        process = Process(self.world, address, role, self.policy)
        layers, heads = self.shape[rank]
        layers = [*layers, *(layer + 2 for layer in layers if self.hybrid)]
        shard = pdkv.Shard(rank=rank, world_size=len(self.shape), heads=heads)
        return Device(process, layers, self.block_size, shard, self.staging_bytes, path)

    def start_rank(self, process):
        device = process.device
        process.node.start_rank(device.rank_info(), device.rank_pump(), device.gate)
        self.world.after(0, process.step, lambda: None)  # its first turn

    def nap(self, process, start_again):
        """Sleep, lose the cache's contents, and wake."""

        def asleep(_):
            if process.node.state is State.SLEEPING and not process.runtime.jobs.running:
                process.device.scribble()
                process.device.boot()
                self.world.after(self.world.random.random(), process.spawn, wake)
            else:
                self.world.after(0, self.restart, process)

        async def wake():
            if process.node.state is State.SLEEPING:
                start_again()
                await process.node.wake()

        if process.node.state is State.READY and process.paused_until < self.world.now:
            process.spawn(process.node.sleep, asleep)


class PromptEngine(Engine):
    own_blocks = range(BLOCKS)

    def __init__(self, world, name, shape, block_size, policy, lease):
        super().__init__(world, name, shape, block_size, policy)
        self.lease = lease
        self.single = len(self.shape) == 1
        self.ranks = [None if self.single else self._boot_rank(n) for n in range(len(self.shape))]
        self._boot_desk()

    @property
    def processes(self):
        return self.ranks if self.single else [self.desk, *self.ranks]

    def _boot_rank(self, rank):
        device = self.boot_device(rank, "rank", f"{self.name}/{rank}")
        self.start_rank(device.process)
        return device.process

    def _boot_desk(self):
        self.free, self.offers = list(self.own_blocks), {}
        if self.single:
            self.desk = self.ranks[0] = self.boot_device(0, "prompt", self.name).process
            self.desk.node.keep_desk(self.lease, self._released)
            self.start_rank(self.desk)
            return
        desk = self.desk = Process(self.world, self.name, "prompt", self.policy)
        desk.node.keep_desk(self.lease, self._released)
        for rank in self.ranks:
            rank.device.memory[:, self.own_blocks] = GARBAGE

        def started(outcome):
            if not outcome.ok:
                self.world.after(0.1, self.restart, desk)

        desk.spawn(lambda: desk.node.watch_ranks([rank.address for rank in self.ranks]), started)

    def restart(self, process):
        if process.alive:
            process.kill()
            self.world.after(self.world.random.random() * 0.5, self._replace, process)

    def _replace(self, process):
        if process is self.desk:
            self._boot_desk()
        else:
            rank = self.ranks.index(process)
            self.ranks[rank] = self._boot_rank(rank)

    def sleep(self, process):
        if process.device:
            self.nap(process, lambda: self.start_rank(process))

    def offer(self, request, num_tokens, readers, deliver, linger=0.0, prompt=_NO_PROMPT, **terms):
        terms |= {"readers": readers, "linger": linger}
        self.desk.step(self._offer, request, num_tokens, deliver, prompt, terms)

    def take(self, request, num_tokens):
        """Blocks for a request, if the engine can take one."""
        node = self.desk.node
        if node.state is not State.READY or not node.desk or node.desk.retired:
            return None
        if self.world.random.random() < 0.5:
            self.world.random.shuffle(self.free)
        if tables := caches.take_tables(self.free, self.hybrid, num_tokens, self.block_size):
            self.offers[str(request)] = tables
        return tables

    def write(self, request, tables, num_tokens, start, stop):
        """One chunk of a prefill. Windows and state are right only after the last."""
        if self.offers.get(str(request)) is not tables:
            return
        for group in range(len(tables) if stop == num_tokens else 1):
            rows = caches.kept(group, num_tokens, self.block_size) if group else range(start, stop)
            for device in [rank.device for rank in self.ranks if rank.alive]:
                for place, right in caches.places(device, request, tables, group, rows):
                    device.memory[place] = right

    def enter(self, terms, prompt=_NO_PROMPT):
        terms.identity = WEIGHTS
        offer = self.desk.node.desk.draft({}, terms, prompt)
        self.desk.node.desk.book.add(offer)
        return offer

    def _offer(self, request, num_tokens, deliver, prompt, terms):
        world, process, node = self.world, self.desk, self.desk.node
        if not (tables := self.take(request, num_tokens)):
            return

        def prefill():
            event.passed = True
            if process.alive:
                self.write(request, tables, num_tokens, 0, num_tokens)

        event = SimpleNamespace(passed=False)
        ready = event if self.single and world.random.random() < 0.1 else None
        if ready:
            world.after(world.random.random() * 0.02, prefill)
        else:
            prefill()
        terms = Terms(
            str(request), tables, num_tokens, num_tokens, nested=self.hybrid, ready=ready, **terms
        )
        ticket = self.enter(terms, prompt).ticket
        stays = terms.readers is None and not terms.lifetime
        if stays or world.chance(0.04):
            world.after(world.random.expovariate(20), process.step, self._revoke, node, request)
        world.after(0, deliver, ticket)

    def _revoke(self, node, request):
        node.desk.book.revoke(str(request))

    def overwrite(self, request):
        for rank in self.ranks:
            rank.device.memory[:, caches.blocks_in(self.offers[request])] = GARBAGE

    def _released(self, released):
        """The blocks are reused at once."""
        blocks = caches.blocks_in(self.offers.pop(released.request_id, []))
        named = caches.blocks_in(released.blocks if self.hybrid else [released.blocks])
        require(blocks == named, "no leak", f"{released} came back twice")
        self.world.seen["released", released.reason] += 1
        for rank in self.ranks:
            rank.device.memory[:, blocks] = GARBAGE
        self.free += blocks

    def check_idle(self):
        require(not self.offers, "no leak", f"{self.name} still offers {list(self.offers)}")
        require(not self.desk.node.stats().names_awaited, "no leak", "a name")
        for process in self.ranks:
            require(not process.device.broken, "a failed copy ends its agent", process.address)
            require(not process.node.rank.pump.staging_used(), "no leak", "a range")
            require(not process.device.gate.hosts, "no leak", "a data port admits a host")
            check_links(process)


class DecodeEngine(Engine):
    def __init__(self, world, name, shape, block_size, policy, verify):
        super().__init__(world, name, shape, block_size, policy)
        self.verify = verify
        self.path = "staged" if world.crowded else world.random.choice(("auto",) * 7 + ("staged",))
        self.processes = [self._boot(rank) for rank in range(len(self.shape))]
        self._attempts = itertools.count()

    def _boot(self, rank):
        device = self.boot_device(rank, "decode", f"{self.name}/{rank}", self.path)
        self.prepare(device.process)
        device.process.node.start_puller(device.puller_config())
        return device.process

    def prepare(self, process):
        process.device.verify = self.verify
        process.pool = pdkv.BlockPool(BLOCKS // 4)
        process.free = list(range(BLOCKS // 4, BLOCKS))
        process.running = {}

    def restart(self, process):
        if process.alive:
            process.kill()
            self.world.after(self.world.random.random() * 0.5, self._replace, process)

    def _replace(self, process):
        rank = self.processes.index(process)
        self.processes[rank] = self._boot(rank)

    def sleep(self, process):
        self.nap(process, lambda: process.node.start_puller(process.device.puller_config()))

    def pull(self, request, ticket, on_result=None, by_name=None, timeout=3.0, turn=None):
        """`turn` is the reader's own prompt, if that is not simply the offer's (turns.py)."""
        name = f"{request}@{self.name}#{next(self._attempts)}"
        for rank, process in enumerate(self.processes):
            terms = ticket, on_result, by_name, timeout, turn
            process.step(self._pull, process, rank, name, request, *terms)

    def _pull(self, process, rank, name, request, ticket, on_result, by_name, timeout, turn):
        world, device, size = self.world, process.device, self.block_size
        if process.node.state is not State.READY:
            return
        attempt = f"{process.node.holds.name}-{next(self._attempts)}"
        partial = turn and turn.partial
        length = turn.length if partial else ticket.num_tokens
        skip = world.random.randrange(length + size) if world.chance(0.2) else 0
        progress = Progress.start(device.layout.cache_groups, ticket.num_tokens, skip)
        reader = Reader(name, rank, len(self.shape), attempt)
        order = Order(ticket, reader, [[]], progress, timeout, nested=self.hybrid, name=by_name)
        if partial:
            order.partial = Partial(turn.prompt, skip)
            order.progress = order.partial.progress(device.layout.cache_groups, ticket.num_tokens)
        order.patient = bool(by_name)
        order.priority = request % 3
        if turn:
            order.identity = turn.identity
        else:
            order.identity = OTHER_WEIGHTS if world.hostility and request % 29 == 0 else WEIGHTS
        total = -(-length // size)
        first = total if skip >= length else skip // size
        if self.hybrid:
            tables = caches.take_tables(process.free, True, ticket.num_tokens, size)
            order.tables = tables or [[], [], []]
        elif world.chance(0.2):
            order.pool = process.pool
        else:
            count = total + (world.random.choice((-1, 1)) if world.chance(0.1) else 0)
            order.tables, process.free = [process.free[:count]], process.free[count:]
        given = caches.blocks_in(order.tables)  # none from a pool
        device.memory[:, given] = UNTOUCHED
        mine = caches.blocks_in([table[first:total] for table in order.tables[:2]])
        mine += caches.blocks_in(order.tables[2:]) if first < total else []
        parted = turn.blocks_to_spare(order.tables, skip, size) if turn else []

        def hand_over():
            event.passed = True
            if attempt in process.running:
                device.owners.update({at: PARTED if at in parted else attempt for at in mine})

        event = SimpleNamespace(passed=False)
        process.running[attempt] = world.now, process.paused_for
        if world.chance(0.1):
            order.after = event
            world.after(world.random.random() * 0.02, hand_over)
        else:
            hand_over()
        if world.chance(0.1):
            order.timeout, order.patient = world.random.random() * 0.05 + 0.001, False
        puller = process.node.puller
        if world.chance(0.05):
            world.after(world.random.expovariate(100), process.step, puller.cancel, attempt)

        def ended(result):
            require(process.running.get(attempt), "no leak", f"{attempt} ended twice")
            del process.running[attempt]
            world.pulls += 1
            if result is None:
                require(process.runtime.dead.done, "no late write", "lost blocks on a live agent")
                world.seen["blocks lost"] += 1
                return
            world.log(f"{process.address} {name}: {result.status} {result.loaded_tokens}")
            world.seen["ended", result.status.name] += 1
            stopped = not result.ok and first * size < result.loaded_tokens
            world.seen["stopped midway"] += stopped
            if turn:
                turn.check_nothing_more(result, skip, size)
            if partial:
                turn.check_partial_pull(request, order, result, skip, size)
                world.seen["partial pull", turn.fate(result, skip, size)] += 1
            else:
                self._check_end(request, order, skip, result)
            self._check_bytes(device, request, order, skip, result)
            device.hand_back([block for block in mine if block in device.owners])
            if order.pool:
                device.hand_back(result.blocks)
                world.after(world.random.expovariate(20), order.pool.free, result.blocks)
            process.free += given
            if on_result:
                on_result(result)

        puller.pull(order, ended)
        world.after(0, self._watch, process, attempt, order.timeout + 10 * order.patient)

    def match(self, ticket, turn, seconds, on_answer):
        """As a scheduler does, which asks once for all its ranks."""
        world, process, size = self.world, self.processes[0], self.block_size
        paused_before, answers = process.paused_for, []

        async def ask():
            terms = ticket, turn.prompt, turn.identity, size, seconds
            return await prefix.match(process.runtime, *terms)

        def answered(found):
            answers.append(found)
            world.seen["match" if isinstance(found, Ticket) else "no match"] += 1
            if isinstance(found, Ticket):
                require(found.num_tokens <= turn.due(size), PAST, found)
                require(found.num_tokens == turn.due(size), "all that agrees", found)
            on_answer(found)

        def watch():
            if process.alive and process.paused_for == paused_before:
                require(answers, "a match ends in time", ticket)

        if process.node.state is State.READY and process.paused_until <= world.now:
            process.spawn(ask, answered)
            world.after(seconds / process.rate + 0.001, watch)

    def _watch(self, process, attempt, timeout):
        """Past its deadline a pull may wait for two library calls and a teardown, and no more.

        A read that never returns takes longer to give up on. That time starts only when the link
        calls before it have ended, since until then it may just be waiting for them.
        """
        if process.alive and attempt in process.running:
            started, paused_before = process.running[attempt]
            calls = 7 if process.device.hung else 2.25
            unlink_waits = self.world.hixl and process.node.health().reason == "peer_frozen"
            if unlink_waits or process.device.linking_before_hang:
                process.running[attempt] = started, paused_before = (
                    self.world.now,
                    process.paused_for,
                )
            allowed = (timeout + calls * self.policy.call_timeout) / min(process.rate, 1) + 0.5
            left = started + allowed + process.paused_for - paused_before - self.world.now
            require(left > -1e-9, "no hang", f"{attempt} is past its deadline")
            self.world.after(min(max(left, 1e-6), 0.1), self._watch, process, attempt, timeout)

    def _check_end(self, request, order, skip, result):
        """Where a pull of its ticket's tokens may end."""
        size, num_tokens, loaded = self.block_size, order.ticket.num_tokens, result.loaded_tokens
        start = num_tokens if skip >= num_tokens else skip // size * size
        require(start < num_tokens or not result.nbytes, "no late write", "nothing was to load")
        require(
            (loaded == num_tokens or loaded % size == 0)
            and loaded >= start
            and (loaded in (start, num_tokens) or not self.hybrid)
            and result.recompute == range(loaded, num_tokens)
            and (result.ok == (loaded == num_tokens) or (order.name and start == num_tokens)),
            "token order",
            result,
        )
        if order.name and result.ok:
            require(result.attachment == b"%d" % request, "no wrong byte", "the attachment")

    def _check_bytes(self, device, request, order, skip, result):
        size, loaded = self.block_size, result.loaded_tokens
        start = loaded if skip >= loaded else skip // size * size
        blamed = device.process.runtime.stats.verify_mismatches
        require(
            device.lies or device.skewed_reads or not blamed, "an honest link is not blamed", result
        )
        if order.identity != WEIGHTS and order.ticket.identity:
            require(loaded == start, "no wrong byte", f"request {request} has other weights' KV")
        first, kept = -(-start // size), -(-loaded // size)
        tables = [[0] * first + result.blocks] if order.pool else order.tables
        require(len(tables[0][first:kept]) == kept - first, "token order", result)
        for group in range(len(tables) if start < loaded else 0):
            rows = caches.kept(group, loaded, size)
            rows = rows if group == caches.STATE else range(max(start, rows.start), loaded)
            for place, right in caches.places(device, request, tables, group, rows):
                arrived = device.memory[place]
                require((arrived == right).all(), "no wrong byte", f"request {request}: {result}")
        # `verify` compares only tokens, so a link that lies may spoil the rows after them.
        for group in range(
            len(tables[: caches.STATE]) if start < loaded and not device.lies else 0
        ):
            after = range(loaded, kept * size)
            for place, _ in caches.places(device, request, tables, group, after):
                require(not device.memory[place].any(), "no wrong byte", "after the last token")
        own = [[]] if order.pool else order.tables
        spare = [table[kept:] for table in own[:2]] + own[2:] * (not result.ok)
        left = device.memory[:, caches.blocks_in(spare)]
        require(((left == 0) | (left == UNTOUCHED)).all(), "no wrong byte", "not zeroed")
        for foreign in caches.strays(device, own):
            require((foreign == UNTOUCHED).all(), "no late write", "at another group's block")

    def check_idle(self):
        for process in self.processes:
            device, puller = process.device, process.node.puller
            require(not device.broken, "a failed copy ends its agent", process.address)
            require(not process.running, "no hang", process.running)
            require(
                not device.owners and not puller.pumping.native.staging_used(),
                "no leak",
                "a block or a range",
            )
            require(process.pool.available == process.pool.num_blocks, "no leak", "the pool")
            require(not len(process.node.holds), "no leak", "a hold")
            require(not len(process.node.invitations), "no leak", "an invitation")
            check_links(process)


def check_links(process):
    """Every link that is left has both its ends."""
    device = process.device
    for cluster, link in device.links.items():
        peer = link.peer
        require(peer.process.alive and peer.cluster == cluster, "no leak", "a dead link")
        whole = device.world.hixl or peer.links.get(device.cluster) is link.twin
        require(whole, "no leak", f"half a link at {process.address}")
