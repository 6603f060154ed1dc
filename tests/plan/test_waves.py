import random

import pytest

import pdkv
import pdkv.sim
from pdkv.plan import waves as plan
from pdkv.plan.cost import (
    CALL,
    HOST_COPY,
    CopyCost,
    LinkModel,
    Pace,
    Probe,
    WaveKind,
    curve_of,
)
from pdkv.plan.sources import find_sources
from pdkv.plan.steps import Steps
from pdkv.settings.staging_area import AreaSize
from pdkv.wire.messages import RankInfo
from tests.engines import make_cache

AREA = AreaSize.of(128 << 20)
DEVICE_COPY = CopyCost(per_range=50e-6, per_tensor=10e-6, beside_the_link=True)
# The shape of a cache, and the blocks in a pull.
WORKLOADS = {
    "llama8b": ({"layers": 32, "block_size": 16, "kv_heads": 8, "head_dim": 128}, 128),
    "tp8-small": ({"layers": 80, "block_size": 16, "kv_heads": 1, "head_dim": 128}, 256),
    "mla": ({"layers": 61, "block_size": 128, "kv_heads": 1, "head_dim": (512, 64)}, 32),
    "tiny": ({"layers": 30, "block_size": 16, "kv_heads": 3, "head_dim": 64}, 1),
}


def waves(workload, path, probe, copy_cost=DEVICE_COPY, *, scattered=True, direct_wave=0):
    shape, count = WORKLOADS[workload]
    layout = pdkv.KVCache.allocate(num_blocks=1, **shape)._layout
    rank = RankInfo("", "", 1, layout, "default", AREA.nbytes, AREA.cell_bytes)
    sources = find_sources(layout, [rank], block_limit=AREA.block_limit, path=path, salt=0)
    src = random.Random(0).sample(range(4 * count), count) if scattered else list(range(count))
    model = link_model(probe)
    model.staged.measured = True
    model.direct.nbytes = direct_wave or model.direct.nbytes
    dst, steps = list(range(count)), Steps(layout.cache_groups, count * layout.block_size, 0)
    planner = plan.Planner(layout, AREA, copy_cost, sources, {1: model}, [src], [dst], steps)
    start, made = 0, []
    while start < count:
        made.append(planner.wave(start, count, room=AREA.part_bytes))
        start = made[-1].stop
    return made


def pace(staging_bytes=AREA.nbytes):
    return Pace(staging_bytes, wave_seconds=0.04, call_timeout=2)


def link_model(probe):
    model = LinkModel(AREA.nbytes, wave_seconds=0.04, call_timeout=2)
    model.teach(probe)
    return model


def range_sizes(read):
    full, rest = divmod(read.nbytes, read.range_bytes)
    return [read.range_bytes] * full + [rest] * (rest > 0)


def run_lengths(read):
    runs, last = [], None
    for src, dst in zip(read.src, read.dst, strict=True):
        if last == (src - 1, dst - 1):
            runs[-1] += 1
        else:
            runs.append(1)
        last = src, dst
    return runs


def modelled(profile, made, copy_cost):
    """The published table's time for every read, and the price of the copies."""
    seconds = 0.0
    for (read,) in (wave.reads for wave in made):
        source = read.source
        if isinstance(read, plan.StagedRead):
            sizes = range_sizes(read)
            on_link = sum(pdkv.sim.modelled_seconds(profile, size) for size in sizes)
            blocks, tensors = len(read.mine.blocks), len(source.cut_pairs)
            seconds += copy_cost.staging(on_link, read.nbytes, blocks, tensors, len(sizes))
        else:
            seconds += CALL + sum(
                count * pdkv.sim.modelled_seconds(profile, run * size)
                for run in run_lengths(read)
                for size, count in source.pages
            )
    return seconds


@pytest.mark.parametrize("copy_cost", [HOST_COPY, DEVICE_COPY], ids=["cpu", "npu"])
@pytest.mark.parametrize("profile", pdkv.sim.PROFILES)
def test_the_choice_is_within_a_tenth_of_the_better_way(profile, copy_cost):
    rate = (2 << 20) / pdkv.sim.modelled_seconds(profile, 2 << 20)
    curve = tuple(  # what the probe would find
        (size, max(0.0, pdkv.sim.modelled_seconds(profile, size) - size / rate))
        for size in (4096 * pages for pages in (1, 4, 8, 16, 32, 64, 128, 512))
    )
    for workload in WORKLOADS:
        for scattered in (True, False):
            seconds = {}
            for path in ("auto", "direct", "staged"):
                made = waves(workload, path, Probe(curve, rate), copy_cost, scattered=scattered)
                seconds[path] = modelled(profile, made, copy_cost)
            assert seconds["auto"] <= 1.1 * min(seconds.values()), (workload, scattered, seconds)


def test_dear_reads_are_staged_in_large_pieces_unless_the_blocks_are_neighbours():
    dear = Probe(curve_of(23e-6))
    reads = [read for wave in waves("llama8b", "auto", dear) for read in wave.reads]
    sizes = [size for read in reads for size in range_sizes(read)]
    assert sizes == [32 << 20] * 8
    for wave in waves("llama8b", "auto", dear, scattered=False):
        assert [(type(read), read.reads) for read in wave.reads] == [(plan.DirectRead, 64)]


def test_a_link_that_has_only_read_directly_prices_staging_at_the_size_of_those_waves():
    fast = Probe(((32 << 10, 0.25e-6), (2 << 20, 0.0)), 165e9)
    for direct_wave, way in ((64 << 20, plan.DirectRead), (256 << 20, plan.StagedRead)):
        first, *_ = waves("llama8b", "auto", fast, direct_wave=direct_wave)
        assert isinstance(first.reads[0], way)


def choices(model, count, *, staged_overrun):
    """Whether each wave is staged, where that is priced at half of reading it directly."""
    made, kind = [], WaveKind.of(256 << 20, busy=False)
    for _ in range(count):
        made.append(staged := model.choose_staging(kind, direct=2.0, staged=1.0))
        model.learn(kind, staged_overrun if staged else 1.0, staged=staged)
    return made


def test_a_link_stops_staging_when_staged_waves_overrun_and_starts_again_when_they_do_not():
    model = link_model(Probe(curve_of(23e-6), 24e9))
    assert all(choices(model, 20, staged_overrun=1.5))
    assert sum(choices(model, 100, staged_overrun=4)) < 20
    for other in WaveKind.of(1 << 20, busy=False), WaveKind.of(256 << 20, busy=True):
        assert model.choose_staging(other, direct=2.0, staged=1.0)
    assert all(choices(model, 50, staged_overrun=1.1)[-20:])


@pytest.mark.parametrize("queued", [0, 30, 300])
@pytest.mark.parametrize(
    ("staged_overrun", "direct_overrun", "staging_wins"), [(2.2, 1.6, True), (4, 1, False)]
)
def test_few_waves_try_the_slower_way_however_long_they_queue(
    queued, staged_overrun, direct_overrun, staging_wins
):
    model = link_model(Probe(curve_of(23e-6), 24e9))
    made, kind = [], WaveKind.of(256 << 20, busy=True)
    for planned in range(5000):
        made.append(model.choose_staging(kind, direct=2.0, staged=1.0))
        if planned >= queued:
            staged = made[planned - queued]
            model.learn(kind, staged_overrun if staged else direct_overrun, staged=staged)
    assert 0 < made[1000:].count(not staging_wins) < 0.07 * len(made[1000:])


def test_one_stall_does_not_turn_the_choice():
    model = link_model(Probe(curve_of(23e-6), 24e9))
    choices(model, 1, staged_overrun=1000)
    assert all(choices(model, 5, staged_overrun=1))


def test_a_given_read_cost_is_not_learnt_away():
    assert all(choices(link_model(Probe(curve_of(23e-6))), 50, staged_overrun=4))


def test_pairs_are_sorted_so_that_the_library_merges_neighbours(keep):
    prompt, decode = keep(pdkv.PromptAgent(make_cache())), keep(pdkv.DecodeAgent(make_cache()))
    decode.link([prompt.address])
    before = pdkv.sim.instances()[-1].reads
    result = decode.pull(prompt.offer("r", [9, 3, 8, 2], 16), into=[5, 1, 4, 0]).result()
    assert result.reads == pdkv.sim.instances()[-1].reads - before == 2 * 4


@pytest.mark.parametrize(("profile", "way"), [("a2-roce", "staged"), ("", "direct")])
def test_the_cost_of_a_read_is_measured_through_the_library(keep, monkeypatch, profile, way):
    monkeypatch.setenv("PDKV_SIM_PROFILE", profile)
    shape = {"layers": 16, "num_blocks": 128, "block_size": 16, "kv_heads": 1, "head_dim": 128}
    prompt = keep(pdkv.PromptAgent(pdkv.KVCache.allocate(**shape)))
    decode = keep(pdkv.DecodeAgent(pdkv.KVCache.allocate(**shape)))
    assert decode.pull(prompt.offer("r", range(0, 128, 2), 1024), into=range(64)).result().ok
    assert decode.stats()["waves"] == {way: 1}


def test_a_wave_follows_the_links_speed_without_overreacting():
    waves = pace()
    for _ in range(8):
        waves.observe(waves.nbytes, waves.nbytes / 1e9)
    assert waves.nbytes == pytest.approx(10e6, rel=0.01)  # three in flight, with time to spare
    waves.observe(1000, 0.001)
    assert waves.nbytes == pytest.approx(10e6, rel=0.01)
    waves.observe(1000, 0.1)
    assert waves.nbytes == pytest.approx(5e6, rel=0.01)


@pytest.mark.parametrize("nbytes", [2, 5000, 3 << 20, 64 << 20])
def test_after_a_timeout_a_call_is_at_most_half_as_large(nbytes):
    waves = pace()
    waves.timed_out(nbytes)
    assert 0 < waves.nbytes <= min(nbytes // 2, 1 << 20)


def test_the_first_wave_on_a_slow_link_is_sized_by_the_probe():
    waves = pace()
    waves.expect(12e6)
    assert waves.nbytes == 1 << 20


def test_a_whole_pull_may_take_the_time_of_three_waves_once_the_link_is_timed():
    waves = pace(6000)
    assert waves.blocks(120, 100, whole=True) == 30
    waves.measured = True
    assert [waves.blocks(left, 100, whole=True) for left in (120, 121)] == [120, 30]
    assert not waves.fits(120 * 100)


def test_a_few_last_blocks_get_no_wave_of_their_own():
    waves = pace(6000)
    assert [waves.blocks(left, 100) for left in (1, 30, 40, 41)] == [1, 30, 40, 30]
    assert [waves.blocks(left, 9000) for left in (1, 2)] == [1, 1]
