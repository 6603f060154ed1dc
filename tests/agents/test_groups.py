"""Caches of several groups, against a reference that knows only tokens, heads and layers."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pdkv
import pdkv.sim
from pdkv import CacheGroup, CacheTensor, InvalidArgumentError, KVCache, Status
from tests.agents.test_resharding import FAULTS
from tests.cache.hybrids import Engine, Kind
from tests.engines import UNTOUCHED

FULL, WINDOW, STATE = Kind("full"), Kind("window", window=6), Kind("state", heads=6, state=True)
DRAFT = Kind("draft", heads=3, optional=True)
COMPRESSED = Kind("compressed", heads=1, tokens_per_row=4)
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


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("faulty", "copier"), [(False, "native"), (True, "native"), (True, "torch")]
)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data())
def test_random_groups_equal_the_reference(faulty, copier, data):
    others = [WINDOW, Kind("wide", heads=1, window=17), STATE, COMPRESSED, FULL]
    kinds = data.draw(st.lists(st.sampled_from(others), min_size=1, max_size=3, unique=True))
    kinds += data.draw(st.sampled_from([[], [DRAFT]]))
    source = data.draw(engines(kinds))
    same = data.draw(st.integers(0, 3)) == 0
    terms = source.sizes, source.tensor, source.context, source.interleave, source.entries
    target = Engine(source.kinds, *terms) if same else data.draw(engines(kinds))
    num_tokens = data.draw(st.integers(1, 40))
    skip = data.draw(st.just(0) | st.integers(0, num_tokens))
    seed = data.draw(st.integers(0, 999))
    faults = [
        pdkv.sim.Fault("pull", code, chance=0.05, seed=seed + n, landed=0.5)
        for n, code in enumerate(FAULTS * faulty)
    ]
    with contextlib.ExitStack() as stack, pdkv.sim.inject(*faults):
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("PDKV_SIM_COPIER", copier)
        results = transfer(
            stack.enter_context,
            *(source, target, num_tokens, skip, seed),
            staging_bytes=data.draw(st.sampled_from(["40KiB", "1MiB"])),
            verify=data.draw(st.sampled_from(["off", "off", "all"])),
            read_cost=0,
            policy={"wave_blocks": data.draw(st.sampled_from([3, None])), "pull_timeout": 60},
        )
    assert faulty or [each.message for each in results] == [""] * len(results)
    assert faulty or not any(each.attempts for each in results)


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
