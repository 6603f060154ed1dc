"""What the SGLang backend compares, and how it follows updates, with stand-ins for SGLang."""

import hashlib
import json
import tempfile
from types import SimpleNamespace as Fields

import pytest
import torch
from safetensors.torch import save_file

import pdkv
from pdkv.integrations.sglang import hooks, identity, updates
from pdkv.integrations.sglang.weights import Weights

NEW = [("embedding", torch.full((8,), 2.0)), ("k_proj", torch.full((8,), 3.0))]
OLD = [(name, torch.ones(8)) for name, _ in NEW]
DONE = True, "Success"


class Model(torch.nn.Module):
    """Its weights are all ones at first. It refuses a tensor that it has no parameter for."""

    def __init__(self):
        super().__init__()
        self.embedding, self.k_proj = (torch.nn.Parameter(torch.ones(8)) for _ in range(2))

    def load_weights(self, weights):
        for name, tensor in weights:
            self.get_parameter(name).data.copy_(tensor)

    def sample(self):
        with tempfile.TemporaryDirectory() as directory:
            save_file(self.state_dict(), f"{directory}/model.safetensors")
            return pdkv.WeightsSample.of_files(directory)


class Server:
    """Calls the hooks on updates as SGLang's two updaters do, on one rank."""

    def __init__(self, weights=None, model=None, drafts=(), backup=False, **settings):
        self.model = model or Model()
        self.weights = weights or Weights(
            self.model.sample(), pdkv.Settings.load(**settings), lambda x: [x], self.model, drafts
        )
        self.hooks = updates.hooks(lambda: Fields(enable_weights_cpu_backup=backup))

    def call(self, method, original, *args, **kwargs):
        [hook] = [hook for name, hook in self.hooks.items() if name.endswith(method)]
        return hook(self.weights, original, *args, **kwargs)

    def update(self, method, write, *args, model=None, **kwargs):
        """`write()` is what the runner's updater does, and gives its answer."""
        runner = Fields(get_model=lambda: model or self.model)
        inner = method.replace("update_weights_from_distributed", "load_weights_from_distributed")

        def original(*_):
            return self.call(
                f".WeightUpdater.{inner}", lambda *_, **__: write(), runner, *args, **kwargs
            )

        return self.call(f"Manager.{method}", original, None, None)

    def load(self, tensors, method="update_weights_from_disk", *args, model=None):
        def write():
            (model or self.model).load_weights(tensors)
            return DONE

        self.update(method, write, *args, model=model)

    def write_directly(self):
        self.update("update_weights_from_tensor", lambda: DONE, NEW, "direct")

    def set_version(self, version):
        self.call("record_weight_version_change", lambda *_: None, None, new_version=version)

    @property
    def name(self):
        return self.weights.name

    @property
    def nameless(self):
        return "unknown" in self.name


def fresh(tensors):
    model = Model()
    model.load_weights(tensors)
    return Server(model=model).name


@pytest.mark.parametrize(
    "how",
    [
        ["update_weights_from_disk"],
        ["update_weights_from_distributed"],
        ["update_weights_from_ipc"],
        ["update_weights_from_tensor", NEW],
        ["update_weights_from_tensor", NEW, "flattened_bucket"],
    ],
)
def test_an_update_gives_the_name_of_a_server_that_started_with_those_weights(how):
    server = Server()
    server.load(NEW, *how)
    assert server.name == fresh(NEW) != fresh(OLD)


def unseen_changes(server):
    released = Fields(memory_saver_adapter=Fields(enabled=True), offload_tags={"weights"})
    no_tensors = Fields(received_tensor_counts=[0])
    return {
        "direct": server.write_directly,
        "custom loader": lambda: server.load(NEW, "update_weights_from_tensor", NEW, "my.loader"),
        "remote writes": lambda: server.update(
            "end_weight_update", lambda: None, run_post_load=True
        ),
        "half of a fused tensor": lambda: server.update(
            "end_weight_update", lambda: "only one half", run_post_load=False
        ),
        "platform": lambda: server.call("plugin_weight_update", lambda *_: no_tensors, None, None),
        "release": lambda: server.call("release_memory_occupation", lambda *_: 1, released, None),
        "checker": lambda: server.call(
            "check_weights", lambda *_: 1, None, Fields(action="reset_tensors")
        ),
        "failure after the load": lambda: server.update(
            "update_weights_from_disk", lambda: (server.model.load_weights(NEW), "no rollback")
        ),
    }


@pytest.mark.parametrize("change", unseen_changes(Server()))
def test_weights_that_changed_unseen_match_nothing_until_they_have_a_name(change):
    first, second = Server(), Server()
    for server in (first, second):
        server.set_version("before")
        unseen_changes(server)[change]()
    assert first.name != second.name and first.weights.epoch == 1
    first.set_version("after")
    second.set_version("after")
    assert first.name == second.name
    first.load(NEW)
    assert first.name == fresh(NEW)


@pytest.mark.parametrize(
    ("saver", "backup", "tag"),
    [(False, False, "weights"), (True, True, "weights"), (True, False, "kv_cache")],
)
def test_a_release_that_keeps_the_weights_keeps_their_name(saver, backup, tag):
    server = Server(backup=backup)
    updater = Fields(memory_saver_adapter=Fields(enabled=saver), offload_tags={tag})
    server.call("release_memory_occupation", lambda *_: 1, updater, None)
    assert server.name == fresh(OLD)


def test_a_failed_update_that_is_rolled_back_keeps_the_name():
    server = Server()

    def write():
        with pytest.raises(RuntimeError, match="size"):
            server.model.load_weights(iter([NEW[0], ("k_proj", torch.ones(3))]))
        server.model.load_weights(iter(OLD))
        return False, "Rolled back to original weights."

    server.update("update_weights_from_disk", write)
    assert server.name == fresh(OLD)


def test_nothing_moves_during_a_session_and_its_version_names_what_it_leaves():
    first, second = Server(), Server()
    for server in (first, second):
        server.update("begin_weight_update", lambda: None)
        server.set_version("7")
    assert first.name != second.name
    for server in (first, second):
        server.update("end_weight_update", lambda: None, run_post_load=True)
    assert first.name == second.name == "7"


def test_a_name_in_the_file_is_for_the_weights_that_were_there_when_it_was_written(tmp_path):
    file = tmp_path / "name"
    file.write_text("v1")
    server = Server(weights_file=str(file))
    server.write_directly()
    assert server.nameless
    file.write_text("v2")
    server.write_directly()
    assert server.nameless
    file.write_text("v3")
    assert server.name == "v3"


def test_an_update_of_a_draft_counts_only_if_it_writes_what_the_target_uses():
    model, draft = Model(), Model()
    draft.embedding = model.embedding
    server = Server(model=model, drafts=[draft])
    server.load(NEW)
    server.load(NEW, model=draft)
    server.load([("k_proj", torch.zeros(8))], model=draft)
    assert server.name == fresh(NEW)
    server.load([("embedding", torch.zeros(8))], model=draft)
    assert server.nameless


def test_requests_share_prefixes_only_between_two_updates():
    server = Server()
    scheduler = Fields(pdkv_running=Fields(weights=server.weights))

    def key():
        hooks._arrive(scheduler, req := Fields(extra_key="mine"))
        return req.extra_key

    keys = [key()]
    for tensors in (NEW, OLD, NEW):
        server.load(tensors)
        keys += [key(), key()]
    assert keys[0] == "mine" and len(set(keys)) == 4


def test_a_release_without_a_hook_is_refused_by_its_name(monkeypatch, caplog):
    def find(name):
        if name.endswith("create_sender"):
            raise AttributeError("no such method")
        return  # so nothing can be registered either

    monkeypatch.setattr(hooks, "_find", find)
    monkeypatch.setattr(hooks, "version", lambda _: "9.9")
    hooks.install()
    assert "SGLang 9.9 has no sglang.srt.disaggregation.prefill.Prefill" in caplog.text


def test_a_hook_that_was_not_applied_is_refused_by_its_name(monkeypatch):
    applied = {f"sglang.srt.{name}" for name in hooks._hooks() if not name.endswith("_from_ipc")}
    monkeypatch.setattr(hooks, "_find", lambda _: applied)
    with pytest.raises(pdkv.InvalidArgumentError, match=r"Manager\.update_weights_from_ipc"):
        hooks._check_hooks()


def test_a_way_to_update_that_has_no_hook_is_refused_by_its_name():
    with pytest.raises(pdkv.InvalidArgumentError, match="update_weights_from_air"):
        updates.refuse_other_updates(type("Updater", (), {"update_weights_from_air": None}))


class Unset(Fields):
    def __getattr__(self, name):
        return None


def configured(directory, stored=None, text=None, config=None, options=None):
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps({"rope_theta": 1e4} | (stored or {})))
    fields = {"model_path": str(directory), "model_override_args": {}} | (config or {})
    model_config = Unset(hf_text_config=Unset(**text or {}), **fields)
    execution = Fields(moe=Unset(), kernel=Unset(), dllm=Unset())
    return identity.configured_parts(model_config, Unset(**options or {}), execution, Model())


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"stored": {"_name_or_path": "other", "transformers_version": "9"}}, None),
        ({"config": {"model_override_args": {"rope_theta": 1e4}}}, None),
        (
            {"text": {"max_position_embeddings": 9, "rope_parameters": {"rope_type": "default"}}},
            None,
        ),
        ({"text": {"max_position_embeddings": 9, "rope_scaling": {"type": "yarn"}}}, "rope_length"),
        ({"stored": {"rope_theta": 5e5}}, "config.json"),
        ({"config": {"model_override_args": {"rope_theta": 5e5}}}, "model_overrides"),
        ({"config": {"quantization": "fp8"}}, "quantization"),
        ({"config": {"dtype": torch.float16}}, "dtype"),
        ({"options": {"modelopt_quant": "fp8"}}, "quantization"),
        ({"options": {"indexer_kv_cache_dtype": "int8"}}, "indexer"),
        ({"options": {"training_free_loop": '{"start": 1, "end": 2}'}}, "model_options"),
    ],
)
def test_only_options_that_change_the_kv_are_compared(tmp_path, change, part):
    ours, theirs = configured(tmp_path / "a"), configured(tmp_path / "b", **change)
    assert [name for name in ours if ours[name] != theirs[name]] == ([part] if part else [])


def test_kv_scales_are_compared_by_content(tmp_path):
    def scales(name, value):
        (file := tmp_path / f"{name}.json").write_text(json.dumps({"scaling_factor": value}))
        options = {"quantization_param_path": str(file)}
        return configured(tmp_path / name, options=options)["kv_scales"]

    assert scales("a", 0.5) == scales("b", 0.5) != scales("c", 0.25)


def digest(value):
    return hashlib.sha256(repr(value).encode()).digest()


def parts(adapters=None, mark=None, **fields):
    return identity.Identity({}, adapters, digest).of(
        Unset(**{"bidir_prefix_len": -1} | fields), mark
    )


def test_adapters_are_compared_by_what_they_do():
    def adapter(value=1.0, scaling=2.0, modules=("qkv_proj",)):
        loaded = Fields(embedding_layers={}, added_tokens_embeddings={}, config=Unset())
        loaded.layers = [Fields(weights={"0.qkv_proj.lora_A": torch.full((4,), value)})]
        loaded.scaling = scaling
        identity.sample_adapter(loaded)
        manager = Fields(loras={"id": loaded}, target_modules=set(modules))
        return parts(manager, lora_id="id")["adapter"]

    assert adapter() == adapter(modules=["qkv_proj", "o_proj"])
    others = [adapter(value=3.0), adapter(scaling=4.0), adapter(modules=["o_proj"])]
    assert len({adapter(), parts()["adapter"], *others}) == 5


def test_media_are_compared_as_the_client_sent_them():
    def media(image, hashed_as):
        request = Unset(contains_mm_input=lambda: True, image_data=[image])
        identity.mark_media(request, req := Fields(extra_key="mine"), digest)
        req.extra_key += "adapter"
        mark = identity.take_media_mark(req)
        assert req.extra_key == "mineadapter"
        inputs = Fields(mm_items=[Fields(cache_key=hashed_as)])
        return parts(mark=mark, multimodal_inputs=inputs)["media"]

    assert media("cat", b"1") == media("cat", b"2") != media("dog", b"1") != parts()["media"]


def test_media_without_a_mark_are_compared_by_their_hashes():
    first, second = (Fields(mm_items=[Fields(cache_key=key)]) for key in (b"1", b"2"))
    assert parts(multimodal_inputs=first) != parts(multimodal_inputs=second)


def test_vectors_in_the_place_of_tokens_are_compared():
    inputs = [
        {},
        {"input_embeds": [[0.5]]},
        {"input_embeds": [[0.25]]},
        {"positional_embed_overrides": Fields(embeds=torch.ones(1), positions=[3])},
        {"bidir_prefix_len": 0},
    ]
    assert len({parts(**each)["other_inputs"] for each in inputs * 2}) == len(inputs)
