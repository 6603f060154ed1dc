"""Pulls into Ascend's decode caches, in the NZ order and in int8, against NumPy."""

import re

import ml_dtypes
import numpy as np
import pytest

import pdkv
from pdkv import Status
from tests.agents.test_resharding import head_ranges, prompt_engine
from tests.cache import reference
from tests.pump import stand_in_npu

BF16 = np.dtype(ml_dtypes.bfloat16)
BLOCKS, LAYERS, TOKENS = 24, 3, 150
UNTOUCHED = 0x55


class Model:
    """Some KV, and the numbers that quantise it. Each tensor has a width and a rule, or None."""

    def __init__(self, heads, tensors, seed=0):
        random = np.random.default_rng(seed)
        self.heads = heads
        self.tensors = {}
        for layer in range(LAYERS):
            for index, (width, rule) in enumerate(tensors):
                values = random.normal(0, 6, (TOKENS, heads, width)).astype(BF16)
                dtype = BF16 if rule is reference.c8 else np.float32
                multiplier = random.uniform(1, 12, (heads, width)).astype(dtype)
                offset = (random.normal(0, 2, (heads, width)) * (layer == 1)).astype(dtype)
                self.tensors[layer, index] = values, rule, multiplier, offset

    def engine(self, tp, block_size, *, order="NHD", int8=False, context=1):
        places = [(held, share) for held in head_ranges(self.heads, tp) for share in range(context)]
        return [
            Device(
                self,
                pdkv.Shard(
                    rank=rank,
                    world_size=len(places),
                    heads=held,
                    context_rank=share,
                    context_size=context,
                    interleave=4,
                ),
                block_size,
                order,
                int8,
            )
            for rank, (held, share) in enumerate(places)
        ]


class Device:
    def __init__(self, model, shard, block_size, order, int8):
        self.shard, self.order = shard, order
        self.rows = block_size // shard.context_size
        self.memory, self.kv = {}, {}
        held = slice(shard.heads.start, shard.heads.stop)
        layers = {}
        for (layer, index), (values, rule, multiplier, offset) in model.tensors.items():
            kv = rule(values, multiplier, offset) if rule and int8 else values
            self.kv[layer, index] = kv[:, held]
            memory = np.empty((BLOCKS, self.rows, *kv[:, held].shape[1:]), kv.dtype)
            memory.view(np.uint8)[:] = UNTOUCHED
            self.memory[layer, index] = memory
            numbers = {"int8_multiplier": multiplier[held], "int8_offset": offset[held]}
            tensor = pdkv.CacheTensor(memory, **numbers if rule else {})
            layers.setdefault(f"layers.{layer}", []).append(tensor)
        self.cache = pdkv.KVCache(layers, block_size=block_size, layout=order, shard=shard)
        self.table = np.random.default_rng(block_size + int8).permutation(BLOCKS).tolist()
        self.table = self.table[: -(-TOKENS // block_size)]

    def expected(self, key, skipped_blocks=0):
        """A tensor's bytes once it holds the request, with zeroes after the last token."""
        shard, plain = self.shard, np.empty_like(self.memory[key])
        plain.view(np.uint8)[:] = UNTOUCHED
        own = np.arange(TOKENS) // shard.interleave % shard.context_size == shard.context_rank
        rows = np.zeros((len(self.table) * self.rows, *plain.shape[2:]), plain.dtype)
        rows[: own.sum()] = self.kv[key][own]
        blocks = rows.reshape(-1, *plain.shape[1:])
        plain[self.table[skipped_blocks:]] = blocks[skipped_blocks:]
        return reference.to_nz(plain) if self.order == "NZ" else plain

    def prefill(self):
        for key, memory in self.memory.items():
            memory[:] = self.expected(key)

    def holds_the_request(self, skipped_blocks=0):
        return all(
            memory.tobytes() == self.expected(key, skipped_blocks).tobytes()
            for key, memory in self.memory.items()
        )


def c8(seed=0):
    return Model(4, [(64, reference.c8), (64, reference.c8)], seed)


def fa():
    return Model(1, [(512, reference.fa), (64, None)])


def mla():
    return Model(1, [(512, None), (64, None)])


def pull_into(keep, sources, targets, *, skip_tokens=0, **settings):
    settings = {"staging_bytes": "1MiB"} | settings
    for source in sources:
        source.prefill()
    prompt = prompt_engine(keep, [source.cache for source in sources], **settings)
    ticket = prompt.offer("req", sources[0].table, TOKENS)
    found = []
    for target in targets:
        decode = keep(pdkv.DecodeAgent(target.cache, verify="all", **settings))
        pull = decode.pull(ticket, into=target.table, request_id="req", skip_tokens=skip_tokens)
        found.append((pull.result(), decode.stats()))
    return found


@pytest.fixture(params=["native", "torch"])
def copier(request, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_COPIER", request.param)


NZ, NZ_INT8 = {"order": "NZ"}, {"order": "NZ", "int8": True}
CASES = {
    "MLA to NZ": (mla, (2, 16, {}), (2, 16, NZ)),
    "NZ back to MLA": (mla, (1, 16, NZ), (1, 32, {})),
    "NZ to NZ in other blocks": (mla, (1, 32, NZ), (1, 16, NZ)),
    "MLA to NZ that splits its tokens": (mla, (1, 16, {}), (1, 32, NZ | {"context": 2})),
    "C8": (c8, (1, 16, {}), (1, 16, NZ_INT8)),
    "C8 from more ranks": (c8, (8, 32, {}), (2, 16, NZ_INT8)),
    "C8 to more ranks": (c8, (1, 16, {}), (4, 32, NZ_INT8)),
    "C8 between two decode caches": (c8, (2, 16, NZ_INT8), (1, 16, NZ_INT8)),
    "C8 weights with a plain cache": (c8, (2, 16, {}), (1, 16, {})),
    "FA": (fa, (2, 16, {}), (1, 16, NZ_INT8)),
    "FA from ranks that split their tokens": (fa, (1, 32, {"context": 2}), (1, 16, NZ_INT8)),
}


@pytest.mark.usefixtures("copier")
@pytest.mark.parametrize("case", CASES)
def test_every_decode_rank_gets_what_the_engine_would_have_stored(keep, case):
    make, *sides = CASES[case]
    model = make()
    sources, targets = (model.engine(tp, size, **form) for tp, size, form in sides)
    for target, (result, stats) in zip(targets, pull_into(keep, sources, targets), strict=True):
        assert result.ok, result
        assert target.holds_the_request()
        assert stats["verified_bytes"] > 0


@pytest.mark.usefixtures("copier")
def test_two_caches_in_the_nz_order_are_read_directly_and_their_last_rows_zeroed(keep):
    model = mla()
    sources, targets = model.engine(1, 16, **NZ), model.engine(1, 16, **NZ)
    sources[0].prefill()
    for memory in sources[0].memory.values():
        last = reference.from_nz(memory[sources[0].table[-1:]])
        last[:, TOKENS % 16 :] = 9
        memory[sources[0].table[-1:]] = reference.to_nz(last)
    sources[0].prefill = lambda: None
    ((result, stats),) = pull_into(keep, sources, targets, skip_tokens=32, path="direct")
    assert result.ok and set(stats["waves"]) == {"direct"}
    assert targets[0].holds_the_request(skipped_blocks=2)


def test_the_link_carries_the_smaller_form(keep):
    model = c8()
    sent = {}
    for int8 in (False, True):
        targets = model.engine(1, 16, order="NZ", int8=int8)
        ((result, _),) = pull_into(keep, model.engine(1, 16), targets)
        sent[int8] = result.nbytes
    assert sent[False] == 2 * sent[True] > 0


@pytest.mark.parametrize("form", [{}, NZ_INT8], ids=["from floats", "from int8"])
@pytest.mark.parametrize("changed", [2, 3], ids=["multiplier", "offset"])
def test_a_rank_refuses_a_head_that_was_quantised_by_other_numbers(keep, form, changed):
    theirs, mine = c8(), c8()
    mine.tensors[2, 1][changed][3, 17] += 1
    targets = mine.engine(2, 16, **NZ_INT8)
    (first, _), (second, _) = pull_into(keep, theirs.engine(1, 16, **form), targets)
    assert first.ok and targets[0].holds_the_request()
    assert second.status is Status.CACHE_INCOMPATIBLE
    assert "differs in tensor 1 of layer 'layers.2'; both sides need the same" in second.message


@pytest.mark.parametrize(
    ("theirs", "mine", "settings", "words"),
    [
        ((mla, {}), (fa, NZ_INT8), {}, "both sides would need an int8_multiplier"),
        ((fa, NZ_INT8), (fa, {}), {}, "dtype differs.*'int8' on the prompt side"),
        ((fa, {}), (fa, {"int8": True}), {"path": "direct"}, "dtype differs.*needs staging"),
        ((mla, {}), (mla, NZ), {"staging_bytes": 0}, "layout.*needs staging_bytes"),
    ],
)
def test_what_cannot_be_converted_is_refused_and_nothing_written(
    keep, theirs, mine, settings, words
):
    sources, targets = (make().engine(1, 16, **form) for make, form in (theirs, mine))
    ((result, _),) = pull_into(keep, sources, targets, **settings)
    assert result.status is Status.CACHE_INCOMPATIBLE
    assert re.search(words, result.message)
    assert all((each.view(np.uint8) == UNTOUCHED).all() for each in targets[0].memory.values())


@pytest.mark.filterwarnings("ignore:.*not aligned to 2 MiB")
class TestOnTheStandInForAnNpu:
    @pytest.fixture
    def npu(self, monkeypatch):
        return stand_in_npu.install(monkeypatch)

    def test_conversions_wait_neither_for_the_device_nor_for_the_engine(self, keep, npu):
        model = c8()
        (source,), (target,) = model.engine(1, 16), model.engine(1, 16, **NZ_INT8)
        source.prefill()
        prompt = keep(pdkv.PromptAgent(source.cache, staging_bytes="1MiB"))
        decode = keep(pdkv.DecodeAgent(target.cache, staging_bytes="1MiB"))
        npu.calls.clear()
        with npu.engine_backlog():
            ticket = prompt.offer("req", source.table, TOKENS)
            assert decode.pull(ticket, into=target.table).result().ok
        assert target.holds_the_request()
        assert "stream finished" in npu.calls and "synchronize" not in npu.calls

    @pytest.mark.parametrize(
        ("form", "operator", "words"),
        [({}, "aten::round_", "quantising bfloat16"), (NZ, "aten::copy_", "in the NZ order")],
    )
    def test_a_device_that_converts_wrongly_does_not_start(self, npu, form, operator, words):
        def spoil(name, arguments):
            if name == operator and arguments[0].dim() > 2:
                arguments[0] = arguments[0].clone()

        npu.on_launch = spoil
        model = mla() if form else c8()
        with pytest.raises(pdkv.PdkvError, match=f"{words} gave wrong bytes"):
            pdkv.PromptAgent(model.engine(1, 16, **form)[0].cache, staging_bytes="1MiB")
