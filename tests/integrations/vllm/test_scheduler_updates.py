"""Weights that change in a running engine: KV moves only between engines that hold the same now."""

import shutil
from pathlib import Path

import pytest
import torch
from vllm.config import WeightTransferConfig
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore

from pdkv.sim import Fault, inject
from tests.integrations.vllm import weight_workers
from tests.integrations.vllm.modelless import TOKENS, image, model_config, request
from tests.integrations.vllm.pair import BLOCK
from tests.integrations.vllm.test_scheduler_weights import computed, loads
from tests.integrations.vllm.weight_workers import tensors

pytestmark = pytest.mark.timeout(600)

HAS_VERSIONS = hasattr(EngineCore, "get_weight_version")
needs_versions = pytest.mark.skipif(not HAS_VERSIONS, reason="0.23 has no weight versions")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    paths = {version: tmp_path_factory.mktemp(f"v{version}") for version in (1, 2, 3)}
    for version, path in paths.items():
        shutil.copy(Path(model_config().model, "config.json"), path)
        weight_workers.write(path, version)
    return {version: str(path) for version, path in paths.items()}


@pytest.fixture
def start(engine, checkpoints):
    def started(role, version=1, backend="nccl", **options):
        side = engine(role, model={"model": checkpoints[version]}, **options)
        side.config.weight_transfer_config = WeightTransferConfig(backend)
        side.weights = version
        return side

    return started


@pytest.fixture
def prompt(start):
    return start("producer")


@pytest.fixture
def decode(start):
    return start("consumer")


@pytest.fixture
def reload(checkpoints):
    def reloaded(side, version):
        side.core.collective_rpc("reload_weights", kwargs={"weights_path": checkpoints[version]})
        side.weights = version

    return reloaded


def transfer(side, *chunks, start="start_weight_update"):
    """As a trainer does. Each chunk is a function of the model."""
    side.core.collective_rpc(start)
    for chunk in chunks:
        side.core.collective_rpc(args=(chunk,), method="update_weights")
    side.core.collective_rpc("finish_weight_update")


def extension(side, work):
    side.core.collective_rpc(lambda worker: work(worker.model))


def load(version, *names):
    chosen = [(name, each) for name, each in tensors(version).items() if name in names or not names]
    return lambda model: model.load_weights(chosen)


def one_value(model):
    """No sample sees this."""
    model.first.weight.data[0, 100] += 1


def patch(model):
    masked = torch.full((64, 512), torch.nan)
    masked[0, 100] = 5
    model.load_weights([("first.weight", masked)])


def load_and_scale(model):
    load(2)(model)
    model.last.weight.data.mul_(2)


def broken(model):
    load(2, "first.weight")(model)
    raise ConnectionResetError


def fails_half_way(side):
    with pytest.raises(ConnectionResetError):
        transfer(side, broken)


# Each changes the weights so that pdkv cannot tell to what.
UNSEEN = {
    "kernel format": lambda side: transfer(side, one_value),
    "half of it directly": lambda side: transfer(
        side, load(2, "first.weight"), lambda model: model.last.weight.data.fill_(2).sum()
    ),
    "fails half-way": fails_half_way,
    "data": lambda side: extension(side, lambda model: model.last.weight.data.mul_(2)),
    "one value": lambda side: extension(side, lambda model: model.last.weight[0, 100].add_(1)),
    "patch": lambda side: extension(side, patch),
    "after a load": lambda side: extension(side, load_and_scale),
}


def test_equally_many_reloads_are_no_name(prompt, decode, reload):
    reload(prompt, 2)
    reload(decode, 1)
    assert not loads(prompt, decode, 1)
    reload(prompt, 1)
    assert loads(prompt, decode, 2)


@pytest.mark.parametrize("shape", [{}, {"tp": 3}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("way", ["reload", "trainer", "extension"])
def test_an_updated_engine_equals_a_fresh_one(start, decode, reload, way, shape):
    prompt = start("producer", **shape)
    if way == "reload":
        reload(prompt, 2)
    elif way == "trainer":
        transfer(prompt, load(2, "last.weight"), load(2, "first.weight"))
    else:
        extension(prompt, load(2))
    prompt.weights = 2
    assert not loads(prompt, decode, 1) and loads(prompt, start("consumer", 2), 2)


@pytest.mark.parametrize("change", UNSEEN)
def test_an_unseen_change_moves_nothing_until_a_later_name(start, tmp_path, caplog, change):
    (name := tmp_path / "name").write_text("v1")
    sides = [start(role, weights_file=name) for role in ("producer", "consumer")]
    for seed, side in enumerate(sides, 1):
        UNSEEN[change](side)
        assert not loads(*sides, seed)
    assert "no KV is moved until the weights have a name" in caplog.text
    assert sides[0].count("offers") == 0
    name.write_text("v2")
    assert loads(*sides, 3)


def test_a_sparse_transfer_is_unseen_even_if_it_loads_some_tensors(start):
    sides = [start(role, backend="sparse_disk") for role in ("producer", "consumer")]
    transfer(sides[0], load(1, "last.weight"), one_value)
    assert not loads(*sides, 1)


def test_a_whole_reload_names_unknown_weights_again(prompt, decode, reload):
    fails_half_way(prompt)
    extension(prompt, load(1, "first.weight"))
    assert not loads(prompt, decode, 1)
    reload(prompt, 1)
    assert loads(prompt, decode, 2)


@pytest.mark.parametrize(
    "work", [load(2), lambda model: model.first.weight.zero_()], ids=["loads", "writes"]
)
def test_a_change_on_one_rank_counts(start, decode, work):
    prompt = start("producer", tp=3)
    prompt.core.collective_rpc(lambda worker: worker.rank == 2 and work(worker.model))
    assert not loads(prompt, decode, 1) and not loads(prompt, start("consumer", 2), 2)


@needs_versions
def test_a_version_names_unknown_weights_and_only_those(prompt, decode):
    for side in (prompt, decode):
        transfer(side, one_value)
        side.core.set_weight_version("7")
    assert loads(prompt, decode, 1)
    transfer(prompt, one_value)
    assert not loads(prompt, decode, 2)
    prompt.core.set_weight_version("7")
    assert not loads(prompt, decode, 3)


@needs_versions
def test_a_version_neither_hides_a_difference_nor_keeps_a_fresh_engine_out(start, prompt, reload):
    stale, fresh = start("consumer"), start("consumer", 2)
    reload(prompt, 2)
    for side in (prompt, stale):
        side.core.set_weight_version("7")
    assert not loads(prompt, stale, 1) and loads(prompt, fresh, 2)
    fresh.core.set_weight_version("7")
    assert loads(prompt, fresh, 3)


def test_a_name_from_the_start_does_not_vouch_for_later_weights(start, reload):
    prompt, decode = start("producer", weights="v1"), start("consumer", weights="v1")
    reload(prompt, 2)
    assert not loads(prompt, decode, 1)
    reload(decode, 3)
    assert not loads(prompt, decode, 2)
    reload(decode, 2)
    assert loads(prompt, decode, 3)


def test_harmless_rpcs_spoil_no_offer_ticket_or_cached_block(prompt, decode):
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    fakes = [(name, each.to("meta")) for name, each in tensors(2).items()]
    for side in (prompt, decode):
        extension(side, lambda model: model.first.weight.sum())
        extension(side, lambda model: model.load_weights(fakes))  # as a transfer engine plans
        for refused in ("no_such_method", "reload_weights", "finish_weight_update"):
            with pytest.raises((AttributeError, TypeError)):
                side.core.collective_rpc(refused)
    decode.drain()
    prompt.ticket(TOKENS)
    assert (decode.computed, prompt.computed) == (1, 200 + 200 % BLOCK)


def test_an_update_of_one_side_s_draft_model_is_no_difference(prompt, decode):
    transfer(decode, load(2), start="start_draft_weight_update")
    assert loads(prompt, decode, 1)


def test_nothing_moves_between_an_update_s_start_and_its_end(prompt, decode):
    for side in (prompt, decode):
        side.core.collective_rpc("start_weight_update")
        side.core.collective_rpc("update_weights", args=(load(1, "first.weight"),))
    assert not loads(prompt, decode, 1)
    for side in (prompt, decode):
        side.core.collective_rpc("finish_weight_update")
    assert loads(prompt, decode, 2)


def test_a_load_between_rpcs_ends_the_offers_of_its_step(start, prompt, decode):
    extension(prompt, lambda _: None)  # which starts the extension's thread
    load(2)(prompt.core.model_executor.workers[0].model)
    prompt.weights = 2
    assert not loads(prompt, decode, 1)
    prompt.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert loads(prompt, start("consumer", 2), 2)


def test_a_pull_that_is_under_way_is_not_used_after_a_reload(prompt, decode, reload):
    with inject(Fault("pull", pause=True)) as faults:
        decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(lambda: any(faults.fired))
        reload(decode, 2)
    decode.drain()
    assert decode.computed == 200


def test_blocks_and_encoded_media_from_before_an_update_are_not_used(prompt, decode, reload):
    assert loads(prompt, decode, 1, image("cat"), image("cat"))
    for side in (prompt, decode):
        reload(side, 2)
    assert loads(prompt, decode, 1, image("cat"), image("cat"))
    assert (prompt.computed, prompt.encoded) == (2 * 100, 2)


def test_a_prefill_across_an_update_is_neither_offered_nor_hit(prompt, decode, reload):
    prompt.scheduler.max_num_scheduled_tokens = 2 * BLOCK
    across = prompt.add(request(TOKENS, {"do_remote_decode": True}, max_tokens=1))
    prompt.unchecked.add(across.request_id)
    prompt.step()
    for side in (prompt, decode):
        reload(side, 2)
    prompt.drain()
    assert prompt.parameters[across.request_id] is None
    prompt.ticket(TOKENS[: 2 * BLOCK + 1])  # so that the blocks before its later ones are cached
    before = prompt.computed
    assert computed(decode, prompt.ticket(TOKENS)) == 1
    assert prompt.computed - before == 200 - 2 * BLOCK
