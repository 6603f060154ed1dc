"""One seeded run: a storm, a calm in which everything must heal, and a check for leaks."""

import gc
import itertools
import re
import warnings
from unittest import mock

import pdkv
from pdkv.core.node import State
from pdkv.settings import limits
from tests.simulation.both_ways import BothEngine, check_both_ways
from tests.simulation.cancels import check_cancels
from tests.simulation.chats import chat, check_chats
from tests.simulation.drains import check_drains, check_followers
from tests.simulation.engines import SHAPES, DecodeEngine, PromptEngine
from tests.simulation.fronts import check_front, check_reports
from tests.simulation.gates import check_gates
from tests.simulation.mismatches import check_mismatches
from tests.simulation.neighbours import check_neighbours
from tests.simulation.pools import LINGER, check_holds, loads, offer_one
from tests.simulation.prefills import DOORS, check_door, check_invitations, grow
from tests.simulation.sick_peers import check_sick_peers
from tests.simulation.stalls import check_stalls
from tests.simulation.world import Violation, World, require

_ARRIVALS = 0.02  # mean seconds between requests
_TROUBLES = 0.7  # and between crashes, pauses, partitions and the like
# Of every hundred seeds: those in which requests come in bursts and all pass through small staging
# areas, those whose decode engines verify, those in which offers also grow, and those whose caches
# have a window and a state too.
CROWDED, VERIFYING, GROWING, HYBRID = range(20, 40), range(40, 60), range(60, 100), range(80, 100)
DYING = range(16, 20)  # and those in which ranks often crash just as they are read
_KINDS_OF_TROUBLE = "crash", "close", "pause", "pause", "freeze", "partition", "sleep", "link"
_BURST = 8  # requests, on average


def goes_both_ways(seed):
    """Every other hundred seeds has the same kinds again, with engines that offer and pull."""
    return seed // 100 % 2 == 1


def both_ways(seeds):
    return [100 + seed for seed in seeds]


def has_chats(seed):
    """Every other two hundred has all those again, and two requests in three are chats' turns."""
    return seed // 200 % 2 == 1


def chatting(seeds):
    return [200 + seed for seed in seeds]


def quantising(seeds):
    """One hundred seeds in 2,200 have the same kinds again, with int8 in the decode engines."""
    return [2000 + seed for seed in seeds]


class Fleet:
    def __init__(self, seed, trace=None):
        self.seed = seed
        self.world = world = World(seed, trace)
        world.devices, world.pulls, world.hixl = {}, 0, seed % 4 == 3
        world.engine = ("hixl", "hixl_cs")[seed // 4 % 2] if world.hixl else "default"
        world.hybrid, self._grows = seed % 100 in HYBRID, seed % 100 in GROWING
        world.quantises = seed % 2200 in quantising(range(100))
        world.calm = False  # until all that the storm began is over
        world.crowded = seed % 100 in CROWDED
        world.on_read = self._crash_now_and_then if seed % 100 in DYING else lambda _: None
        choose = world.random.choice
        policy = pdkv.Policy(
            call_timeout=choose((0.2, 0.5)),
            heartbeat=1,
            name_timeout=2,
            wave_blocks=choose((1, 3, None, None)),
        )
        shapes = ["one device"] * 3 + list(SHAPES)
        self.prompts = [
            PromptEngine(
                world, f"p{n}", choose(shapes), choose((4, 4, 4, 4, 6)), policy, choose((0.1, 1))
            )
            for n in range(3)
        ]
        verifies = seed % 100 in VERIFYING or (self._grows and seed % 5 == 4)
        modes = ("all", "all", "sample") if verifies else ("off",) * 3
        self.decodes = [
            DecodeEngine(world, f"d{n}", choose(shapes), choose((4, 4, 4, 4, 8)), policy, verify)
            for n, verify in enumerate(modes)
        ]
        self.both = []
        if goes_both_ways(seed):  # three such engines, beside one of each plain kind
            for n, verify in enumerate(modes):
                traits = choose(shapes), choose((4, 4, 4, 4, 6)), policy, choose((0.1, 1)), verify
                self.both.append(BothEngine(world, f"b{n}", *traits))
            self.prompts = [*self.both, self.prompts[0]]
            self.decodes = [*(engine.reader for engine in self.both), self.decodes[0]]
        self._requests = itertools.count(1)
        self._stormy = False

    def _members(self):
        engines = self.prompts + self.decodes[len(self.both) :]
        return [(engine, process) for engine in engines for process in engine.processes]

    def _arrive(self):
        if self._stormy:
            random = self.world.random
            self.world.after(self._until_next_arrival(), self._arrive)
            request, readers = next(self._requests), random.choice((1,) * 8 + (2, None))
            deliver = lambda ticket: self.route(request, ticket, readers)  # noqa: E731
            linger = LINGER if readers == 2 and request % 2 else 0.0
            prompt, num_tokens = random.choice(self.prompts), random.randint(1, 24)
            grows = self._grows and request % 3
            if has_chats(self.seed) and random.random() < 2 / 3:
                chat(self, prompt, request, num_tokens, grows=grows)
            elif grows:
                grow(self, prompt, request, num_tokens)
            else:
                prompt.offer(request, num_tokens, readers, deliver, linger)

    def _until_next_arrival(self):
        random = self.world.random
        if not self.world.crowded:
            return random.expovariate(1 / _ARRIVALS)
        if random.random() > 1 / _BURST:
            return 0.0
        # A reader stalls in the middle of the burst, while ranks keep ranges for it.
        if self.world.chance(0.3):
            process = random.choice(random.choice(self.decodes).processes)
            self.world.after(0.005 + random.random() * 0.01, process.pause, random.random() * 0.4)
        return random.expovariate(1 / (_BURST * _ARRIVALS))

    def route(self, request, ticket, readers):
        world, random = self.world, self.world.random
        for _ in range((readers or 3) + world.chance(0.1)):  # a retrying proxy adds a competitor
            decode, wait = random.choice(self.decodes), random.random() * 0.005
            holder = decode.processes[0]
            if world.chance(0.05):
                holder.step(holder.node.hold, ticket)
                wait = random.random()
            if world.chance(0.05):
                world.after(wait * 2, holder.step, holder.node.discard, ticket)
            if not world.chance(0.02):
                world.after(wait, decode.pull, request, ticket)
            else:
                world.after(wait, holder.step, holder.node.holds.let_go, ticket)

    def _crash_now_and_then(self, cluster):
        if self._stormy and self.world.chance(0.02):
            for engine, process in self._members():
                if process is self.world.devices[cluster].process:
                    self.world.after(0, engine.restart, process)

    def _trouble(self):
        if not self._stormy:
            return
        world, random = self.world, self.world.random
        world.after(random.expovariate(world.hostility / _TROUBLES), self._trouble)
        engine, process = random.choice(self._members())
        kind = random.choice(_KINDS_OF_TROUBLE)
        world.log(f"{kind} {process.address}")
        world.seen[kind] += 1
        if kind == "crash":
            engine.restart(process)
        elif kind == "close":
            process.spawn(process.node.close)
        elif kind == "pause":
            process.pause(random.expovariate(1.0))
        elif kind == "freeze":  # several whole engines at once
            seconds = random.expovariate(1.0)
            for each in random.sample(self.prompts, 2):
                for member in each.processes:
                    member.pause(seconds)
        elif kind == "sleep":
            engine.sleep(process)
        elif kind == "partition":
            cut = frozenset((process.address, random.choice(self._members())[1].address))
            world.cuts.add(cut)
            world.after(random.expovariate(1.0), world.cuts.discard, cut)
        else:
            process = random.choice(random.choice(self.decodes).processes)
            peers, names = process.node.puller.peers, [prompt.name for prompt in self.prompts]
            calls = lambda: peers.link(names, atomic=True), lambda: peers.unlink(names)
            process.spawn(random.choice(calls))

    def _supervise(self):
        """Restart agents that are dead, once they have had time to end their pulls."""
        self.world.after(0.25, self._supervise)
        for engine, process in self._members():
            if process.node.state is State.DEAD and not getattr(process, "running", None):
                self.world.after(0.3, engine.restart, process)

    def storm(self, seconds):
        world = self.world
        world.hostility = world.random.choice((0.2, 1.0, 1.0, 2.0))
        self._stormy = True
        world.run(0)  # so that no process is killed before its first turn
        for start in (self._arrive, self._trouble, self._supervise):
            start()
        world.run(seconds)
        self._stormy, world.hostility = False, 0.0

    def calm(self):
        """All heals unaided, and then frozen engines delay only their own pulls."""
        world = self.world
        world.run(max(0.0, max(p.paused_until for _, p in self._members()) - world.now) + 40)
        for engine in self.prompts + self.decodes:
            engine.check_idle()
        world.calm = True
        for device in world.devices.values():
            for link in device.links.values():
                link.skew = ""  # one that the storm never read through
        if self.both:
            check_both_ways(self, self.both, self._requests)
            if has_chats(self.seed):
                for engine, other in itertools.permutations(self.both[:2]):
                    check_chats(self, engine, other.reader, self._requests)
            return
        *frozen, healthy = self.prompts
        for prompt, decode in itertools.product(self.prompts, self.decodes):
            # This also finds any connection that is still to an earlier process at its address.
            request = next(self._requests)
            served = loads(self, decode, request, offer_one(self, prompt, request))
            require(served, "no hang", "after healing")
        check_stalls(self, frozen, healthy, self._requests)
        for door in DOORS:
            check_door(self, f"new {door}", *frozen, self._requests)
        check_front(self, *frozen, self._requests)
        check_reports(self, healthy)
        check_holds(self, healthy, self._requests)
        if has_chats(self.seed):
            check_chats(self, healthy, self.decodes[0], self._requests)
        check_invitations(self, healthy, self._requests)
        check_cancels(self, healthy, self._requests)
        check_drains(self, healthy, self._requests)
        check_mismatches(self, healthy, self._requests)
        check_gates(self, healthy)
        check_sick_peers(self, self._requests)
        check_neighbours(self, healthy.policy, self._requests)
        check_followers(self, healthy.policy)


def simulate(seed, seconds=12.0, trace=None):
    """Raises a Violation, or returns the world for its counts."""
    fleet = Fleet(seed, trace)
    # Prompts are short here. With few digests in a message, they too take several rounds.
    with mock.patch.object(limits, "PREFIXES", 3 if seed % 3 else limits.PREFIXES):
        fleet.storm(seconds)
        fleet.calm()
    return fleet.world


def and_later(seeds):
    """These, and those of the same kinds in the next hundreds, for a bug that seldom shows."""
    return [hundred + seed for hundred in range(0, 2000, 200) for seed in seeds]


def first_violation(invariant, seeds):
    """The first that matches the pattern `invariant`, or nothing.

    A bug may break another invariant first, as when a late write lands in the next pull's block.
    """
    for seed in seeds:
        with warnings.catch_warnings():
            # A violation stops the world in mid-step, where some coroutines have yet to start.
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")
            try:
                simulate(seed)
            except Violation as violation:
                found = f"seed {seed}: {violation}"
            else:
                continue
            gc.collect()
        if re.search(invariant, found):
            return found
    return ""
