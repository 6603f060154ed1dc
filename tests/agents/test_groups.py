"""Caches of several groups, against a reference that knows only tokens, heads and layers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdkv
import pdkv.sim
from pdkv import CacheGroup, CacheTensor, InvalidArgumentError, KVCache, Status
from tests.agents.test_resharding import Examples
from tests.cache.hybrids import Engine, Kind
from tests.engines import UNTOUCHED

FULL, WINDOW, STATE = Kind("full"), Kind("window", window=6), Kind("state", heads=6, state=True)
DRAFT = Kind("draft", heads=3, optional=True)
COMPRESSED = Kind("compressed", heads=1, tokens_per_row=4, compressed=True)
PACKED = Kind("packed", heads=1, tokens_per_row=2)
HYBRID = [FULL, WINDOW, STATE]


def transfer(keep, source, target, num_tokens, skip=0, seed=0, **options):
    src, dst = source.tables(num_tokens, seed), target.tables(num_tokens, seed + 1)
    source.prefill("r", src, num_tokens)
    prompt = source.prompt_agent(keep, staging_bytes=options.get("staging_bytes"))
    decodes = [keep(pdkv.DecodeAgent(each.cache, **options)) for each in target.devices]
    ticket = prompt.offer("r", src, num_tokens)
    pulls = [each.pull(ticket, into=dst, request_id="r", skip_tokens=skip) for each in decodes]
    results, lacking = [pull.result() for pull in pulls], set(target.kinds) - set(source.kinds)
    for device, result in zip(target.devices, results, strict=True):
        target.assert_sound(device, "r", dst, result, skip, lacking)
        assert not result.ok or result.blocks == dst
    assert [done.blocks for done in prompt.released(20)] == [src]
    return results


@st.composite
def engines(draw, kinds):
    context = draw(st.sampled_from([1, 1, 2, 3]))
    least = max(kind.tokens_per_row for kind in kinds)
    interleave = least * draw(st.sampled_from([1, 2])) if context > 1 else 1
    unit = context * interleave if context > 1 else least
    sizes = {kind: unit * draw(st.sampled_from([1, 2, 2, 3, 4])) for kind in kinds}
    mine = [kind for kind in kinds if not kind.optional or draw(st.booleans())]
    tensor = draw(st.integers(1, 3 if context == 1 else 2))
    entries = draw(st.sampled_from([1, 1, 2]))
    return Engine(draw(st.permutations(mine)), sizes, tensor, context, interleave, entries)


def twin_of(engine):
    return Engine(
        engine.kinds, engine.sizes, engine.tensor, engine.context, engine.interleave, engine.entries
    )


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("faulty", "copier"), [(False, "native"), (True, "native"), (True, "torch")]
)
def test_random_groups_equal_the_reference(monkeypatch, faulty, copier):
    monkeypatch.setenv("PDKV_SIM_COPIER", copier)
    examples = Examples(faulty, chance=0.05)

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(data=st.data())
    def pull_and_check(data):
        others = [WINDOW, Kind("wide", heads=1, window=17), STATE, COMPRESSED, PACKED, FULL]
        kinds = data.draw(st.lists(st.sampled_from(others), min_size=1, max_size=3, unique=True))
        kinds += data.draw(st.sampled_from([[], [DRAFT]]))
        source = data.draw(engines(kinds))
        same = data.draw(st.integers(0, 3)) == 0
        target = twin_of(source) if same else data.draw(engines(kinds))
        num_tokens = data.draw(st.integers(1, 40))
        skip = data.draw(st.just(0) | st.integers(0, num_tokens))
        seed = data.draw(st.integers(0, 999))
        results = examples.run(
            transfer,
            seed,
            source=source,
            target=target,
            num_tokens=num_tokens,
            skip=skip,
            staging_bytes=data.draw(st.sampled_from(["40KiB", "1MiB"])),
            verify=data.draw(st.sampled_from(["off", "off", "all"])),
            read_cost=0,
            policy={"wave_blocks": data.draw(st.sampled_from([3, None])), "pull_timeout": 60},
        )
        if not faulty:
            assert [(each.message, each.attempts) for each in results] == [("", ())] * len(results)

    pull_and_check()
    examples.assert_enough()


def test_equal_hybrids_are_read_in_place_and_a_window_moves_only_its_own_blocks(keep):
    (result,) = transfer(keep, Engine(HYBRID), Engine(HYBRID), 38, path="direct", staging_bytes=0)
    assert (result.ok, result.nbytes) == (True, 2 * 8 * ((10 + 2) * 4 * 2 + 3 * 6))


def test_a_hybrid_is_all_or_nothing(keep):
    fault = pdkv.sim.Fault("pull", Status.KV_CACHE_NOT_EXIST, skip=5)
    with pdkv.sim.inject(fault):
        options = {"path": "direct", "policy": {"wave_blocks": 2}}
        (result,) = transfer(keep, Engine(HYBRID), Engine(HYBRID), 38, 8, **options)
    assert result.nbytes and result.recompute == range(8, 38)


def test_prefix_groups_keep_the_least_that_all_have(keep):
    kinds = [FULL, COMPRESSED]
    source, target = (Engine(kinds, {FULL: 4, COMPRESSED: 16}) for _ in range(2))
    src, dst = source.tables(40), target.tables(40)
    source.prefill("r", src, 40)
    decode = keep(pdkv.DecodeAgent(target.devices[0].cache))
    ticket = source.prompt_agent(keep).offer("r", src, 40)
    result = decode.pull(ticket, into=[dst[0][:7], dst[1]]).result()
    assert (result.status, result.loaded_tokens) == (Status.SEQ_LEN_OVER_LIMIT, 16)
    assert result.blocks == [dst[0][:4], dst[1][:1]] and "into[0]= has 7" in result.message
    target.assert_sound(target.devices[0], "r", dst, result)


@pytest.mark.parametrize(
    ("theirs", "mine", "words"),
    [
        (Kind("a", window=6), Kind("a"), "a window of 6.*every token"),
        (Kind("a", window=6), Kind("a", window=7), "a window of 6.*a window of 7"),
        (Kind("a", state=True), Kind("a"), "'state' on the prompt side"),
        (Kind("a", tokens_per_row=2), Kind("a"), "tokens_per_row differs"),
        (Kind("a", tokens_per_row=2, compressed=True), Kind("a", tokens_per_row=2), "compressed"),
        (Kind("a", heads=3), Kind("a"), "kv_heads differs in tensor 0 of layer 'a.0'"),
        (Kind("b"), Kind("a"), "layers differ"),
    ],
)
def test_groups_that_cannot_be_paired_are_refused_at_the_link(keep, theirs, mine, words):
    prompt = Engine([FULL, theirs]).prompt_agent(keep)
    decode = keep(pdkv.DecodeAgent(Engine([FULL, mine]).devices[0].cache))
    with pytest.raises(pdkv.LinkError, match=words):
        decode.link([prompt.address])


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ([1, 2, 3], "a list of 3 block tables"),
        ([[1, 2, 3], [4, 5, 6]], "a list of 3 block tables"),
        ([[1, 2, 3], [None, 5, 3], [7]], "block 3 in two groups"),
        ([[1, 2, 3], [None, None, 6], [7]], r"entry 1 of blocks\[1\]= is None"),
        ([[1, 2, 3], [None, 5, 6], []], "no block for the state"),
        ([[1, 2, 3], [None, 5, 6], [7, 8]], "a state is in one"),
        ([[1, None, 3], [None, 5, 6], [7]], r"blocks\[0\]"),
        ([[1, 2], [None, 5, 6], [7]], "12 tokens need 3 blocks"),
    ],
)
def test_wrong_tables_are_refused_by_name(keep, tables, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Engine(HYBRID).prompt_agent(keep).offer("r", tables, 12)


def test_a_block_that_a_pull_is_writing_is_busy_in_every_group_that_shares_its_memory(keep):
    prompt = Engine(HYBRID).prompt_agent(keep)
    decode = keep(pdkv.DecodeAgent(Engine(HYBRID).devices[0].cache))
    decode.pull(prompt.offer("a", [], 4, written=0), into=[[1], [2], [3]])
    with pytest.raises(InvalidArgumentError, match="block 3, which another pull"):
        decode.pull(prompt.offer("b", [], 4, written=0), into=[[3], [4], [5]])
    with pytest.raises(InvalidArgumentError, match="a BlockPool serves a cache of one group"):
        decode.pull({}, into=pdkv.BlockPool(4))
    refused = decode.pull({}, into=[[6, 7], [8, 9], [10]], skip_tokens=4).result()
    assert (refused.status, refused.blocks) == (Status.PARAM_INVALID, [[6], [8], []])


def test_groups_may_share_memory_only_page_by_page():
    memory = np.full(9 * 64, UNTOUCHED, np.uint8)
    first, shifted = (memory[at : at + 8 * 64].reshape(8, 4, 2, 8) for at in (0, 64))
    with pytest.raises(InvalidArgumentError, match="at other block ids"):
        KVCache.of_groups(
            [CacheGroup({"a": first}, block_size=4), CacheGroup({"b": shifted}, state=True)]
        )
    with pytest.raises(InvalidArgumentError, match="layer 'a' is in two groups"):
        KVCache.of_groups([CacheGroup({"a": first}, block_size=4)] * 2)
    with pytest.raises(InvalidArgumentError, match="holds 2 heads"):
        KVCache([CacheTensor(first, heads=range(3))], block_size=4)


def rows(count=4, fill=UNTOUCHED):
    """Eight blocks of so many rows."""
    return np.full((8, count, 2, 8), fill, np.uint8)


def groups_of(*layers, **shard):
    groups = [CacheGroup(each, block_size=8) for each in layers]
    return KVCache.of_groups(groups, shard=pdkv.Shard(**shard))


@pytest.mark.parametrize("layout", ["NHD", "packed"])
@pytest.mark.parametrize("alone", ["prompt", "decode"])
def test_a_compressed_layer_may_have_a_shorter_table_on_one_side(keep, layout, alone):
    """Beside a layer that has a row for each token, it gets a block that holds no whole row."""

    def side(role, fill):
        tensor = rows(2, fill)
        packed = {"a": CacheTensor(tensor, tokens_per_row=4, layout=layout)}
        full, other = {"b": rows(8, fill)}, {"c": rows(8, fill)}
        if role == alone:
            return tensor, groups_of(packed, full | other), [[1], [2, 3]]
        return tensor, groups_of(packed | full, other), [[1, 4], [2, 3]]

    (_, source, src), (tensor, target, dst) = side("prompt", 1), side("decode", UNTOUCHED)
    ticket = keep(pdkv.PromptAgent(source)).offer("r", src, 9)
    assert keep(pdkv.DecodeAgent(target)).pull(ticket, into=dst).result().blocks == dst
    assert (tensor[1] == 1).all() and (tensor[4] == (UNTOUCHED if alone == "decode" else 0)).all()


@pytest.mark.parametrize("path", ["direct", "staged"])
@pytest.mark.parametrize("num_tokens", [3, 697, 699, 704, 705])
def test_a_last_row_that_is_incomplete_is_moved_and_those_after_it_are_zero(keep, path, num_tokens):
    """In a packed row, each token has bytes of its own as soon as it is computed."""
    source, target = (np.full((8, 16, 1, 544), fill, np.uint8) for fill in (1, UNTOUCHED))
    caches = [KVCache([CacheTensor(x, tokens_per_row=8)], block_size=128) for x in (source, target)]
    blocks, reached = list(range(-(-num_tokens // 128))), -(-num_tokens // 8)
    ticket = keep(pdkv.PromptAgent(caches[0])).offer("r", blocks, num_tokens)
    assert keep(pdkv.DecodeAgent(caches[1], path=path)).pull(ticket, into=blocks).result().ok
    found = target[blocks].reshape(-1, 544)
    assert (found[:reached] == 1).all() and not found[reached:].any()


@pytest.mark.parametrize("path", ["direct", "staged"])
@pytest.mark.parametrize("num_tokens", [3, 99, 129, 514])
def test_an_incomplete_row_of_a_compressed_cache_is_zero(keep, path, num_tokens):
    """Its layer shares a table with one that has a row for each token."""

    def side(fill):
        packed, full = (np.full((8, count, 1, 8), fill, np.uint8) for count in (32, 128))
        layers = [CacheTensor(packed, tokens_per_row=4, compressed=True), full]
        return packed, full, KVCache(layers, block_size=128)

    (*_, source), (packed, full, target) = side(1), side(UNTOUCHED)
    blocks = list(range(-(-num_tokens // 128)))
    ticket = keep(pdkv.PromptAgent(source)).offer("r", blocks, num_tokens)
    assert keep(pdkv.DecodeAgent(target, path=path)).pull(ticket, into=blocks).result().ok
    for tensor, count in ((packed, num_tokens // 4), (full, num_tokens)):
        found = tensor[blocks].reshape(-1, 8)
        assert (found[:count] == 1).all() and not found[count:].any()


@pytest.mark.parametrize("late", range(3))
def test_a_groups_only_block_is_zeroed_after_its_read_whichever_read_is_late(keep, late):
    """The wave is large, so it has three reads: each group's last block, and the rest."""

    def side(fill):
        small, large = np.full((8, 16, 1, 2048), fill, np.uint8), rows(128, fill)
        groups = [CacheGroup({"a": small}, block_size=16), CacheGroup({"b": large}, block_size=128)]
        return small, large, KVCache.of_groups(groups)

    (*_, source), (small, large, target) = side(1), side(UNTOUCHED)
    tables = [list(range(7)), [3]]
    decode = keep(pdkv.DecodeAgent(target, path="direct", staging_bytes="2MiB"))
    ticket = keep(pdkv.PromptAgent(source)).offer("r", tables, 100)
    with pdkv.sim.inject(pdkv.sim.Fault("pull", skip=late, times=1, delay=0.1)) as faults:
        assert decode.pull(ticket, into=tables).result().ok and faults.fired == [1]
    assert (large[3, :100] == 1).all() and not large[3, 100:].any() and not small[6, 4:].any()


def test_an_extension_may_not_drop_a_block_that_readers_were_given(keep):
    cache = KVCache([CacheTensor(rows(2), tokens_per_row=4)], block_size=8)
    prompt = keep(pdkv.PromptAgent(cache))
    prompt.offer("r", [1, 2], 20, written=9)
    with pytest.raises(InvalidArgumentError, match="has no block at entry 1"):
        prompt.extend("r", [1], written=10)


def test_a_stage_needs_nothing_of_a_table_whose_layers_it_lacks(keep):
    def layers(fill):
        return {"a": rows(8, fill)}, {"b": CacheTensor(rows(2, fill), tokens_per_row=4)}

    (a, b), tables = layers(UNTOUCHED), [[1, 2], [3]]
    stages = groups_of(a, {}, world_size=2), groups_of({}, b, rank=1, world_size=2)
    ticket = keep(pdkv.PromptAgent(groups_of(*layers(1)))).offer("r", tables, 9)
    for stage in stages:
        result = keep(pdkv.DecodeAgent(stage)).pull(ticket, into=tables, request_id="r").result()
        assert (result.message, result.blocks) == ("", tables)
    assert (a["a"][1] == 1).all() and (b["b"].tensor[3] == 1).all()


def test_the_table_of_a_group_with_no_layers_is_parsed_like_any_other(keep):
    prompt = keep(pdkv.PromptAgent(groups_of({"a": rows(8)}, {})))
    decode = keep(pdkv.DecodeAgent(groups_of({"a": rows(8)}, {})))
    for wrong in (["x"], [[1]], [2**70]):
        with pytest.raises(InvalidArgumentError, match=r"blocks\[1\] must be a sequence of int"):
            prompt.offer("r", [[1], wrong], 8)
    tables = [np.array([1]), np.array([99])]
    assert decode.pull(prompt.offer("r", tables, 8), into=tables).result().blocks == [[1], [99]]


def test_a_plain_cache_of_compressed_tensors_takes_the_shorter_table_too(keep):
    def cache():
        return KVCache([CacheTensor(rows(2), tokens_per_row=4)], block_size=8)

    ticket = keep(pdkv.PromptAgent(cache())).offer("r", [1], 9)
    assert keep(pdkv.DecodeAgent(cache())).pull(ticket, into=[2]).result().loaded_tokens == 9


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: CacheGroup({}, block_size=4, window=2**64), "window must be .* at most"),
        (lambda: CacheGroup({}, block_size=2**64), "block_size must be .* at most"),
        (lambda: CacheTensor(rows(), heads=range(2**64, 2**64 + 2)), "heads must be"),
        (lambda: pdkv.Shard(world_size=2**64), "world_size must be .* at most"),
        (lambda: groups_of({1: rows(8)}, {"1": rows(8)}), "layer '1' is in two groups"),
        (lambda: groups_of({1: rows(8), "1": rows(8)}), "layer '1' is given twice"),
        (
            lambda: groups_of({"a": CacheTensor(rows(1), tokens_per_row=4)}, context_size=2),
            "rows of 4 tokens, which an interleave of 1 would cut",
        ),
    ],
)
def test_a_cache_that_peers_could_not_be_told_of_rightly_is_refused(make, words):
    with pytest.raises(InvalidArgumentError, match=words):
        make()
