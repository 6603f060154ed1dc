"""With no setting, a link whose every read is wrong loads nothing."""

import pytest
from msgspec.structs import replace

import pdkv
from pdkv import Action, Status
from pdkv.core.links.queue import LinkQueue
from pdkv.pump.copier import Copier
from pdkv.pump.datadist import RegisteredBlocks
from pdkv.sim import Fault, inject
from tests.cache.hybrids import Engine, Kind
from tests.engines import byte_views
from tests.pump import stand_in_npu
from tests.sides import BLOCKS, INTO, TOKENS, Decode, Prompt, decisions

each_path = pytest.mark.parametrize("path", ["direct", "staged"])
LARGE = {"layers": 61, "num_blocks": 64, "block_size": 16}


@pytest.fixture
def samples(monkeypatch):
    """Each sample that a device has fetched, on either side."""
    fetched, fetch = [], Copier.fetch

    def noting(copier, selections):
        fetched.append(selections)
        return fetch(copier, selections)

    monkeypatch.setattr(Copier, "fetch", noting)
    return fetched


def misread(monkeypatch, wrong):
    """Every direct read is made with what `wrong` gives for its calls, sources and targets."""

    def read(blocks, cluster, *arguments, right=RegisteredBlocks.read):
        right(blocks, cluster, *wrong(*arguments))

    monkeypatch.setattr(RegisteredBlocks, "read", read)


def _without_the_last_tensor(calls, src, dst):
    *others, last = calls
    last = last._replace(src_regions=last.src_regions[:-1], dst_regions=last.dst_regions[:-1])
    if len(last.units.starts) > 1:
        last = calls[-1]._replace(units=last.units._replace(starts=last.units.starts[:-1]))
    return [*others, last], src, dst


MISTAKES = {
    "the next block": lambda calls, src, dst: (calls, [x + 1 for x in src], dst),
    "always the first block": lambda calls, src, dst: (calls, src[:1] * len(src), dst),
    "only half of the blocks": lambda calls, src, dst: (calls, src[::2], dst[::2]),
    "one tensor too few": _without_the_last_tensor,
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_library_that_always_misreads_loads_nothing(keep, monkeypatch, mistake):
    misread(monkeypatch, MISTAKES[mistake])
    prompt = keep(Prompt(LARGE))
    decode = keep(Decode(LARGE, path="direct", policy={"wave_blocks": None}))
    blocks = list(range(0, 60, 2))
    result = decode.load(prompt.put(blocks=blocks, num_tokens=480), into=blocks)
    assert (result.status, result.loaded_tokens) == (Status.FAILED, 0)
    assert "a new link's sample" in result.message and prompt.address in result.message
    assert decode.stats()["verify_mismatches"] == len(result.attempts)


@each_path
def test_a_link_that_fails_its_proof_is_made_again(keep, prompt, path):
    decode = keep(Decode(path=path))
    with inject(Fault("pull", times=1, swap=True), Fault("link", delay=1e-6)) as faults:
        result = decode.load(prompt.put())
    assert result.ok and decisions(result) == [(Status.FAILED, Action.REPORT)]
    assert faults.fired == [1, 2]


def test_each_way_proves_itself(keep, prompt, monkeypatch):
    def into_the_wrong_tensors(queue, part, submit=LinkQueue.submit):
        if hasattr(part.read, "mine"):
            part.read.mine = replace(part.read.mine, cuts=part.read.mine.cuts[::-1])
        submit(queue, part)

    monkeypatch.setattr(LinkQueue, "submit", into_the_wrong_tensors)
    decode = keep(Decode(read_cost="70us", policy={"wave_blocks": None}))
    assert decode.load(prompt.put(blocks=BLOCKS[:1], num_tokens=4), into=INTO[:1]).ok
    assert decode.stats()["waves"] == {"direct": 1}
    assert decode.load(prompt.put("next"), "next").loaded_tokens == 0


def test_each_kind_of_tensor_proves_itself(keep, monkeypatch):
    kinds = [Kind("full"), Kind("state", heads=6, state=True)]
    source, target = Engine(kinds), Engine(kinds)
    src, dst = source.tables(8), target.tables(8, seed=1)
    source.prefill("r", src, 8)
    misread(
        monkeypatch, lambda calls, there, here: (calls, here if here == dst[1] else there, here)
    )
    decode = keep(pdkv.DecodeAgent(target.devices[0].cache, path="direct"))
    result = decode.pull(source.prompt_agent(keep).offer("r", src, 8), into=dst).result()
    assert (result.status, result.loaded_tokens) == (Status.FAILED, 0)


def test_operators_that_are_wrong_alike_on_both_sides_are_caught(keep, monkeypatch):
    """They would agree on a digest, which they gather themselves."""
    npu = stand_in_npu.install(monkeypatch)

    def side():
        memory = stand_in_npu.aligned(16 * 4 * 64).view(16, 4, 1, 64)
        return pdkv.KVCache([memory], block_size=4)

    def one_line_late(name, arguments):
        if "index_select" in name or "index_put" in name:
            arguments[0] = arguments[0][1:]

    prompt = keep(pdkv.PromptAgent(side()))
    decode = keep(pdkv.DecodeAgent(side(), path="staged", verify="all"))
    for stream in npu.streams:
        stream.on_launch = one_line_late
    result = decode.pull(prompt.offer("r", [3, 7], 8), into=[5, 9]).result()
    assert (result.status, result.loaded_tokens) == (Status.FAILED, 0)
    assert "a new link's sample" in result.message and "differ" in result.message


@each_path
def test_a_link_is_sampled_once(keep, prompt, samples, path):
    decode = keep(Decode(path=path))
    assert decode.load(prompt.put()).ok and decode.load(prompt.put("next"), "next").ok
    assert len(samples) == 2
    decode.unlink([prompt.address])
    assert decode.load(prompt.put("last"), "last").ok and len(samples) == 4


def test_a_prompt_whose_kv_is_all_alike_proves_nothing(keep, prompt, monkeypatch):
    misread(monkeypatch, MISTAKES["the next block"])
    decode = keep(Decode(path="direct"))
    for *_, view in byte_views(prompt.cache):
        view[...] = 0
    assert decode.pull(prompt.offer("warm-up", BLOCKS, TOKENS), into=INTO).result().ok
    assert decode.load(prompt.put()).loaded_tokens == 0


@pytest.mark.parametrize(
    ("mistake", "blocks", "into"),
    [
        (lambda calls, src, dst: (calls, dst, dst), INTO, INTO),
        (MISTAKES["always the first block"], BLOCKS[:1], INTO[:1]),
    ],
    ids=["the same ids", "one block"],
)
def test_nor_does_a_pull_in_which_no_mix_up_could_show(
    keep, prompt, monkeypatch, mistake, blocks, into
):
    misread(monkeypatch, mistake)
    decode = keep(Decode(path="direct"))
    assert decode.load(prompt.put("first", blocks, 4 * len(blocks)), "first", into).ok
    assert decode.load(prompt.put()).status is Status.FAILED


def test_a_cache_that_is_all_alike_is_not_sampled_for_ever(keep, prompt, samples):
    decode = keep(Decode(path="direct"))
    for number in range(8):
        assert decode.pull(prompt.offer(str(number), BLOCKS, TOKENS), into=INTO).result().ok
    assert len(samples) == 2 * 16
