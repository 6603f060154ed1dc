"""Partial pulls between any two layouts and roles, against references that know only tokens."""

import contextlib
import math
import random
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

import pdkv
from pdkv.sim import Fault, inject
from tests.agents import test_conversions as conversions
from tests.agents.test_groups import COMPRESSED, DRAFT, FULL, PACKED, STATE, WINDOW
from tests.agents.test_resharding import BLOCKS, FAULTS, caches
from tests.cache import hybrids
from tests.engines import UNTOUCHED, assert_sound, prefill
from tests.sides import PATIENCE

ROLES = "one role each", "both roles"
WAYS = "partial=True", "match_prefix"


@dataclass(frozen=True)
class Turn:
    """A prompt of `length` tokens, whose token at `parting` is not that of the `offered` ones."""

    offered: int
    length: int
    parting: int
    skip: int = 0

    @classmethod
    def random(cls, chance, longest):
        offered = chance.randint(longest // 3, longest - 6)
        shorter = chance.random() < 0.25
        length = chance.randint(1, offered) if shorter else chance.randint(offered, longest)
        anywhere = [chance.randrange(min(offered, length)) for _ in range(2)]
        parting = chance.choice((length, anywhere[0], max(anywhere), max(anywhere)))
        skip = chance.choice((0, 0, 0, parting // 2, parting // 2, chance.randint(0, length)))
        return cls(offered, length, parting, skip)

    @property
    def tokens(self):
        return [-1 if at == self.parting else at for at in range(self.length)]

    def due(self, block_size, *, divisible=True):
        agreeing = min(self.offered, self.length, self.parting)
        if agreeing == self.offered:
            return agreeing
        return agreeing // block_size * block_size if divisible else 0


class Fleet:
    """An engine that offers and one that pulls, each of one device or over ranks."""

    def __init__(self, keep, sources, targets, roles, **settings):
        both = roles == "both roles"
        offering, rank = (pdkv.Agent, pdkv.Agent) if both else (pdkv.PromptAgent, pdkv.PromptRank)
        pulling, holding = (pdkv.Agent,) * 2 if both else (pdkv.DecodeAgent, pdkv.TicketHolder)
        staging = {"staging_bytes": settings.setdefault("staging_bytes", "1MiB")}
        if len(sources) == 1:
            self.desk = keep(offering(sources[0], **staging))
        else:
            ranks = [keep(rank(cache, **staging)) for cache in sources]
            self.desk = keep(offering.for_ranks([each.address for each in ranks]))
        self.readers = [keep(pulling(cache, **settings)) for cache in targets]
        self.scheduler = self.readers[0]
        if len(targets) > 1:
            self.scheduler = keep(holding.for_ranks([each.address for each in self.readers]))

    def serve(self, turn, way, src, dst, block_size):
        """Each reader's result, as if it had pulled the whole prompt. The offer ends once."""
        ticket = self.desk.offer("r", src, turn.offered, tokens=range(turn.offered))
        terms = {"into": dst, "request_id": "r", "tokens": turn.tokens, "skip_tokens": turn.skip}
        if way == "partial=True":
            pulls = [each.pull(ticket, partial=True, **terms) for each in self.readers]
            results = [pull.result() for pull in pulls]
            assert {result.recompute.stop for result in results} == {turn.length}
        else:
            match = self.scheduler.match_prefix(ticket, tokens=turn.tokens, block_size=block_size)
            if cut := match.result():
                pulls = [each.pull(cut, **terms) for each in self.readers]
            else:
                pulls = []
                assert "the tokens part" in match.why
                self.scheduler.discard(ticket)
            results = [pull.result() for pull in pulls]
        assert [each.blocks for each in self.desk.released(PATIENCE)] == [src]
        assert not self.desk.released()
        return results


class Examples:
    """Runs random examples, checks how far each has come, and counts what they have reached."""

    def __init__(self, faulty):
        self.reached = Counter()
        self._codes = FAULTS if faulty else []

    def run(self, chance, sources, targets, turn, src, dst, block_size, due):
        roles, way = chance.choice(ROLES), chance.choice((*WAYS, "partial=True"))
        settings = {
            "staging_bytes": chance.choice(("40KiB", "1MiB")),
            "verify": chance.choice(("off", "off", "all")),
            "read_cost": 0,  # so all that can be is direct
            "policy": {"wave_blocks": chance.choice((2, None)), "pull_timeout": 60},
        }
        faults = [
            Fault("pull", code, chance=0.1, seed=chance.randrange(999), landed=0.5)
            for code in self._codes
        ]
        with contextlib.ExitStack() as stack, inject(*faults):
            fleet = Fleet(stack.enter_context, sources, targets, roles, **settings)
            results = fleet.serve(turn, way, src, dst, block_size)
            paths = {path for each in fleet.readers for path in each.stats()["waves"]}
        assert results or not due
        for result in results:
            assert result.ok or self._codes, result
            assert result.loaded_tokens <= max(due, turn.skip)
            assert result.loaded_tokens >= due or not result.ok
            self.reached["failed"] += not result.ok
            self.reached["recovered"] += bool(result.ok and result.attempts)
        if turn.skip >= due:
            assert not paths
            self.reached["skips all that agrees" if due else "nothing agrees"] += 1
        elif due == turn.offered:
            self.reached["all agree"] += 1
        else:
            self.reached.update([*paths, roles, way, "cut"])
            self.reached["skips"] += turn.skip >= block_size
            self.reached["shorter prompt"] += turn.length < turn.offered
            self.reached["over ranks"] += len(sources) > 1 and len(targets) > 1
        return results

    def assert_reached(self, *kinds):
        """Beside these, every kind of turn; and cut ones by every way, path and role."""
        kinds += (*ROLES, *WAYS, "direct", "staged", "skips", "shorter prompt", "over ranks")
        kinds += ("all agree", "nothing agrees", "skips all that agrees")
        kinds += ("failed", "recovered") if self._codes else ()
        assert [kind for kind in kinds if not self.reached[kind]] == []


def plain_engine(chance, heads, block_size, layout):
    stages = chance.choice(([range(3)], [range(3)], [range(1), range(1, 3)]))
    return caches(stages, heads, chance.randint(1, 2), block_size=block_size, layout=layout)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("faulty", [False, True])
def test_random_turns_between_any_block_sizes_heads_and_stages(faulty):
    examples = Examples(faulty)
    for seed in range(36):
        chance = random.Random(seed)
        heads = chance.choice((1, 2, 6))
        theirs, mine = ((chance.choice((1, 3, 4, 8)), chance.choice(("NHD", "HND"))) for _ in "ab")
        theirs = chance.choice((theirs, theirs, mine))
        sources, targets = plain_engine(chance, heads, *theirs), plain_engine(chance, heads, *mine)
        size, turn = mine[0], Turn.random(chance, BLOCKS)
        src = chance.sample(range(BLOCKS), -(-turn.offered // theirs[0]))
        dst = chance.sample(range(BLOCKS), -(-turn.length // size))
        for cache in sources:
            prefill(cache, "r", src, turn.offered)
        due = turn.due(size)

        results = examples.run(chance, sources, targets, turn, src, dst, size, due)

        for cache, result in zip(targets, results, strict=False):
            if turn.skip < due:
                assert_sound(cache, "r", dst[: -(-due // size)], result, turn.skip)
            else:
                assert_sound(cache, "r", [], replace(result, loaded_tokens=0, recompute=range(0)))
        if turn.skip < due < turn.offered:
            examples.reached["smaller blocks"] += size < theirs[0] and due % theirs[0] > 0
            examples.reached["larger blocks"] += size > theirs[0]
            examples.reached["blocks of one token"] += size == 1
            examples.reached["stages"] += len(sources[0].tensors) != len(targets[0].tensors)
    examples.assert_reached("smaller blocks", "larger blocks", "blocks of one token", "stages")


def grouped_engine(chance, kinds):
    context = chance.choice((1, 1, 2))
    least = max(kind.tokens_per_row for kind in kinds)
    interleave = least if context > 1 else 1
    sizes = {kind: least * context * chance.choice((1, 1, 2, 3)) for kind in kinds}
    mine = [kind for kind in kinds if not kind.optional or chance.random() < 0.5]
    return hybrids.Engine(mine, sizes, chance.randint(1, 2), context, interleave)


def whole_tables(engine, num_tokens):
    """A block for every token in every group, since any of them may turn out to be the last."""
    free = list(range(hybrids.BLOCKS))[::-1]
    counts = [1 if kind.state else -(-num_tokens // engine.sizes[kind]) for kind in engine.kinds]
    return [[free.pop() for _ in range(count)] for count in counts]


def assert_groups_sound(target, device, dst, result, skip, due, lacking=()):
    """The reference takes a pull of just the `due` tokens, and allows no write to another block."""
    if skip >= due:
        assert (device.memory == UNTOUCHED).all()
        return
    tables = []
    for kind, table in zip(target.kinds, dst, strict=True):
        size, first = target.sizes[kind], target.kept(kind, due).start
        kept = [None] * (first // size) + table[first // size : -(-due // size)]
        tables.append(table if kind.state else kept)
    of_due = replace(result, recompute=range(result.loaded_tokens, due))
    target.assert_sound(device, "r", tables, of_due, skip, lacking)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("faulty", [False, True])
def test_random_turns_between_any_groups(faulty):
    examples = Examples(faulty)
    for seed in range(48):
        chance = random.Random(seed)
        kinds = chance.sample([FULL, COMPRESSED, PACKED], chance.randint(1, 2))
        kinds += chance.choice(([], [], [], [DRAFT], [WINDOW], [STATE], [WINDOW, STATE]))
        source = grouped_engine(chance, kinds)
        twin = source.kinds, source.sizes, source.tensor, source.context, source.interleave
        target = hybrids.Engine(*twin) if chance.random() < 0.3 else grouped_engine(chance, kinds)
        turn = Turn.random(chance, 40)
        src, dst = source.tables(turn.offered, seed), whole_tables(target, turn.length)
        source.prefill("r", src, turn.offered)
        prefixes = [kind for kind in target.kinds if kind not in (WINDOW, STATE)]
        size = math.lcm(*(target.sizes[kind] for kind in prefixes))
        due = turn.due(size, divisible=prefixes == target.kinds)

        theirs, mine = ([device.cache for device in each.devices] for each in (source, target))
        results = examples.run(chance, theirs, mine, turn, src, dst, size, due)

        lacking = set(target.kinds) - set(source.kinds)
        for device, result in zip(target.devices, results, strict=False):
            assert_groups_sound(target, device, dst, result, turn.skip, due, lacking)
        if turn.skip < due < turn.offered:
            examples.reached.update(kind.name for kind in target.kinds)
            examples.reached["context"] += source.context != target.context
            examples.reached["unequal groups"] += len({target.sizes[x] for x in prefixes}) > 1
        elif prefixes != target.kinds and turn.skip < turn.due(size):
            examples.reached["a hybrid agrees" if due else "a hybrid has parted"] += 1
    examples.assert_reached(
        "compressed",
        "packed",
        "context",
        "unequal groups",
        "a hybrid agrees",
        "a hybrid has parted",
    )


@pytest.mark.parametrize(("parting", "due"), [(21, 0), (30, 30)])
def test_a_window_is_all_or_nothing_though_the_offer_keeps_every_token(keep, parting, due):
    source = hybrids.Engine([FULL, replace(WINDOW, window=None)])
    target = hybrids.Engine([FULL, WINDOW])
    src, dst = source.tables(30), whole_tables(target, 40)
    source.prefill("r", src, 30)
    (device,) = target.devices
    fleet = Fleet(keep, [source.devices[0].cache], [device.cache], "both roles")
    (result,) = fleet.serve(Turn(30, 40, parting), "partial=True", src, dst, 4)
    assert (result.ok, result.recompute) == (True, range(due, 40))
    assert_groups_sound(target, device, dst, result, 0, due)


@pytest.mark.parametrize("case", conversions.CASES)
def test_a_turn_that_parts_is_converted_to_the_nz_order_and_to_int8(keep, case):
    make, *sides = conversions.CASES[case]
    model = make()
    sources, targets = (model.engine(tp, size, **form) for tp, size, form in sides)
    for source in sources:
        source.prefill()
    size = targets[0].cache.block_size
    turn = Turn(conversions.TOKENS, conversions.TOKENS + 9, parting=90)
    due, table = turn.due(size), targets[0].table
    theirs, mine = ([device.cache for device in each] for each in (sources, targets))
    fleet = Fleet(keep, theirs, mine, "one role each", verify="all")

    results = fleet.serve(turn, "partial=True", sources[0].table, table, size)

    for target, result in zip(targets, results, strict=True):
        assert (result.ok, result.loaded_tokens) == (True, due)
        loaded = table[: due // size]
        for key, memory in target.memory.items():
            assert memory[loaded].tobytes() == target.expected(key)[loaded].tobytes()
            others = np.delete(memory, loaded, axis=0)
            assert (others.view(np.uint8) == conversions.UNTOUCHED).all()
