"""The name of a server's weights, through each of the ways in which SGLang's updaters change them.

What would bring the tensors from a trainer is replaced, and SGLang's code runs from there on.
"""

import itertools
import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import checkpoint_engine.device_utils
import pytest
import torch
from safetensors.torch import save_file
from sglang.srt.checkpoint_engine import checkpoint_engine_worker
from sglang.srt.managers import io_struct as requests
from sglang.srt.managers.scheduler_components import weight_updater
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

from pdkv.integrations.sglang.requests import arrive
from tests.integrations.sglang.npu import models
from tests.integrations.sglang.npu.by_hand import CHECKPOINT, SMALL
from tests.integrations.sglang.npu.recipes import drafts, side

OLD, NEW = models.tensors(1.0), models.tensors(2.0)
HALF_BAD = NEW | {"norm": torch.ones(3)}
LOADER = "sglang.srt.model_executor.model_runner_components.weight_updater"
LOADER += "._model_load_weights_direct"  # which will do for a user's own


class Trainer:
    """Changes the weights of a server of one rank."""

    def __init__(self, server, directory):
        self.server = server
        (rank,) = server.ranks
        self.scheduler = rank.scheduler
        self.updater = rank.scheduler.weight_updater
        self.weights = rank.manager.rank.weights
        self._directory = directory

    @property
    def name(self):
        return self.weights.name

    @property
    def is_nameless(self):
        return "unknown" in self.name

    def call(self, function, *args):
        return self.server.on_each_rank(lambda _: function(*args))[0]

    def set_version(self, version):
        self.call(self.scheduler.record_weight_version_change, version)

    def begin(self, selector="all"):
        request = requests.BeginWeightUpdateReqInput(selector=selector)
        assert self.call(self.updater.begin_weight_update, request).success

    def end(self):
        return self.call(self.updater.end_weight_update, requests.EndWeightUpdateReqInput())

    def in_session(self, method, request):
        self.begin(request.selector)
        assert self.call(method, request).success
        assert self.end().success

    def from_disk(self, tensors):
        self._directory.mkdir(exist_ok=True)
        save_file(tensors, self._directory / "model.safetensors")
        request = requests.UpdateWeightFromDiskReqInput(
            model_path=str(self._directory), load_format="auto"
        )
        return self.call(self.updater.update_weights_from_disk, request).message

    def from_tensor(self, tensors, load_format=None, selector="all"):
        payload = list(tensors.items())
        if load_format == "flattened_bucket":
            bucket = FlattenedTensorBucket(named_tensors=payload)
            payload = {
                "flattened_tensor": bucket.get_flattened_tensor(),
                "metadata": bucket.get_metadata(),
            }
        request = requests.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=[pickle.dumps(payload)],
            load_format=load_format,
            selector=selector,
        )
        self.in_session(self.updater.update_weights_from_tensor, request)

    def from_bucket(self, tensors):
        self.from_tensor(tensors, "flattened_bucket")

    def from_broadcast(self, tensors):
        request = requests.UpdateWeightsFromDistributedReqInput(names=[], dtypes=[], shapes=[])
        received = mock.Mock(return_value=list(tensors.items()))
        with mock.patch.object(WeightUpdater, "receive_weights_from_distributed", received):
            self.in_session(self.updater.update_weights_from_distributed, request)

    def from_ipc(self, tensors):
        def transport(*args, run, **kwargs):
            run(list(tensors.items()))

        device = f"NPU-{checkpoint_engine.device_utils.npu_generate_uuid()}"
        request = requests.UpdateWeightsFromIPCReqInput(zmq_handles={device: ""})
        with mock.patch.object(checkpoint_engine_worker, "update_weights_from_ipc", transport):
            assert self.call(self.updater.update_weights_from_ipc, request).success

    def from_platform(self, tensors):
        handlers = {"mine": lambda **_: list(tensors.items())}
        platform = SimpleNamespace(get_weight_update_handlers=lambda: handlers)
        request = requests.PluginWeightUpdateReqInput(handler="mine")
        with mock.patch.object(weight_updater, "current_platform", platform):
            self.in_session(self.updater.plugin_weight_update, request)

    def release(self, tag, *, saver=True):
        self.updater.memory_saver_adapter = mock.Mock(enabled=saver)
        request = requests.ReleaseMemoryOccupationReqInput(tags=[tag])
        assert self.call(self.updater.release_memory_occupation, request).success


@pytest.fixture
def trainer(start, tmp_path):
    numbers = itertools.count()

    def trainer(command="", checkpoint=CHECKPOINT):
        command = side(SMALL, f"--custom-weight-loader {LOADER}", command)
        return Trainer(start("prefill", checkpoint, command), tmp_path / f"new-{next(numbers)}")

    return trainer


@pytest.fixture
def new_name(trainer):
    """That of a server which started with the new weights."""
    return trainer(checkpoint=replace(CHECKPOINT, weight=2.0)).name


@pytest.mark.parametrize("how", ["disk", "tensor", "bucket", "broadcast", "ipc", "platform"])
def test_an_update_gives_the_name_of_a_server_that_started_with_those_weights(
    trainer, new_name, how
):
    server = trainer()
    assert server.name != new_name
    getattr(server, f"from_{how}")(NEW)
    assert server.name == new_name


def written_directly(server):
    server.from_tensor({"norm": NEW["norm"]}, "direct")


def by_a_custom_loader(server):
    server.from_tensor({"norm": NEW["norm"]}, LOADER)


def written_from_afar(server):
    server.begin()
    assert server.end().success


def half_of_a_fused_tensor(server):
    model = server.scheduler.tp_worker.model_runner.model
    model.discard_pending_weight_halves = mock.Mock(side_effect=[[], ["half"]])
    server.begin()
    request = requests.UpdateWeightsFromTensorReqInput(
        serialized_named_tensors=[pickle.dumps(list(NEW.items()))]
    )
    assert server.call(server.updater.update_weights_from_tensor, request).success
    assert "one half" in server.end().message
    del model.discard_pending_weight_halves


def by_a_platform_that_writes_them_itself(server):
    server.from_platform({})


def released(server):
    server.release("weights")


def reset_by_the_checker(server):
    request = requests.CheckWeightsReqInput(action="reset_tensors")
    assert server.call(server.updater.check_weights, request).success


def a_failure_that_is_not_rolled_back(server):
    (Path(server.server.args.model_path) / "model.safetensors").unlink()
    assert "Rollback failed" in server.from_disk(HALF_BAD)


@pytest.mark.parametrize(
    "change",
    [
        written_directly,
        by_a_custom_loader,
        written_from_afar,
        half_of_a_fused_tensor,
        by_a_platform_that_writes_them_itself,
        released,
        reset_by_the_checker,
        a_failure_that_is_not_rolled_back,
    ],
)
def test_weights_that_changed_unseen_match_nothing_until_they_have_a_name(
    trainer, new_name, change
):
    first, second = trainer(), trainer()
    for server in (first, second):
        server.set_version("before")
        change(server)
    assert first.name != second.name and first.weights.epoch > 0
    first.set_version("after")
    second.set_version("after")
    assert first.name == second.name
    first.from_disk(NEW)
    assert first.name == new_name


@pytest.mark.parametrize(
    ("saver", "command", "tag"),
    [
        (False, "", "weights"),
        (True, "--enable-weights-cpu-backup", "weights"),
        (True, "", "kv_cache"),
    ],
)
def test_a_release_that_keeps_the_weights_keeps_their_name(trainer, saver, command, tag):
    server = trainer(command)
    before = server.name
    server.release(tag, saver=saver)
    assert server.name == before


def test_a_failed_update_that_is_rolled_back_keeps_the_name(trainer):
    server = trainer()
    before = server.name
    assert "Rolled back" in server.from_disk(HALF_BAD)
    assert server.name == before


def test_nothing_moves_during_a_session_and_its_version_names_what_it_leaves(trainer):
    first, second = trainer(), trainer()
    for server in (first, second):
        server.begin()
        server.set_version("7")
    assert first.name != second.name
    for server in (first, second):
        server.end()
    assert first.name == second.name == "7"


def test_a_name_in_the_file_is_for_the_weights_that_were_there_when_it_was_written(
    trainer, tmp_path
):
    file = tmp_path / "name"
    file.write_text("v1")
    server = trainer(f"PDKV_WEIGHTS_FILE={file}")
    written_directly(server)
    assert server.is_nameless
    file.write_text("v2")
    written_directly(server)
    assert server.is_nameless
    file.write_text("v3")
    assert server.name == "v3"


def test_an_update_of_a_draft_counts_only_if_it_writes_what_the_target_uses(trainer, new_name):
    server = trainer(drafts("NEXTN", 2), models.DEEPSEEK_R1)
    server.from_tensor(NEW)
    server.from_tensor({"norm": torch.zeros(8)}, selector="draft")
    assert server.name == new_name
    server.from_tensor({"lm_head.weight": torch.zeros(8)}, selector="draft")
    assert server.is_nameless


def test_requests_share_prefixes_only_between_two_updates(trainer):
    server = trainer()

    def key():
        arrive(server.scheduler, req := SimpleNamespace(extra_key="mine"))
        return req.extra_key

    keys = [key()]
    for tensors in (NEW, OLD, NEW):
        server.from_disk(tensors)
        keys += [key(), key()]
    assert keys[0] == "mine" and len(set(keys)) == 4
