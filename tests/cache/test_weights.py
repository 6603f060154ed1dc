import json
import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

from pdkv import Settings, WeightsSample, sample_weights
from pdkv.integrations.checkpoints import WeightsNaming, sample_checkpoint, watch_loads

SIZES = {"embedding": (40 << 20) + 20_000, "norm": 64, "head": 24 << 20}


def write(path, sizes=SIZES, changed=()):
    """A safetensors file of zeros, which takes no room, but for the tensors that are changed."""
    header, at = {}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [at, at + size]}
        at += size
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        data = file.tell()
        file.truncate(data + at)
        for name in changed:
            file.seek(data + header[name]["data_offsets"][0])
            file.write(b"\1" * sizes[name])
    return path.parent


def known_name(path):
    """Unknown weights differ from all others, so with them any change would seem to be seen."""
    sample = WeightsSample.of_files(path)
    assert sample.known
    return sample.name


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "v1" / "model.safetensors")


def test_the_same_weights_have_one_name_whatever_lies_beside_them(model, tmp_path):
    other = write(tmp_path / "elsewhere" / "model.safetensors")
    for name in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "._a.safetensors"):
        (other / name).write_text("more")
    assert sample_weights(model) == sample_weights(str(other))
    assert sample_weights(model) == sample_weights(model / "model.safetensors")


@pytest.mark.parametrize("tensor", ["norm", "head"])
def test_a_change_to_any_one_tensor_is_seen(model, tmp_path, tensor):
    other = write(tmp_path / "v2" / "model.safetensors", changed=[tensor])
    assert known_name(model) != known_name(other)


def test_an_adapter_s_scale_counts_and_its_training_state_does_not(tmp_path):
    (tmp_path / "adapter_model.bin").write_bytes(b"not safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8}')
    first = sample_weights(tmp_path)
    (tmp_path / "training_args.bin").write_text("more")
    assert sample_weights(tmp_path) == first
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 16}')
    assert known_name(tmp_path) != first


def deepseek(expert_bytes, other_bytes):
    """The sizes of as many tensors as DeepSeek-V3 has, under its names."""
    others = ["input_layernorm", "post_attention_layernorm", "mlp.gate", "self_attn.o_proj"]
    others += [f"self_attn.{each}" for each in ("kv_a_proj", "kv_b_proj", "q_a_proj", "q_b_proj")]
    others += [f"mlp.shared_experts.{each}_proj" for each in ("gate", "up", "down")]
    experts = [f"mlp.experts.{n}.{m}_proj" for n in range(256) for m in ("gate", "up", "down")]
    sizes = {}
    for layer in range(61):
        modules = dict.fromkeys(others, other_bytes)
        if layer >= 3:
            modules |= dict.fromkeys(experts, expert_bytes)
        for module, size in modules.items():
            for kind in ("weight", "weight_scale_inv"):
                sizes[f"model.layers.{layer}.{module}.{kind}"] = size
    assert len(sizes) > 90_000
    return sizes


def test_small_changes_among_90_000_tensors_are_seen(tmp_path):
    sizes = deepseek(expert_bytes=64, other_bytes=64)
    changes = [
        [],
        [name for name in sizes if name.endswith("kv_a_proj.weight")],
        ["model.layers.37.self_attn.kv_a_proj.weight"],
        [name for name in sizes if ".41.mlp.experts." in name and name.endswith("up_proj.weight")],
        [
            f"model.layers.{layer}.mlp.experts.{layer * 4}.{matrix}_proj.weight"
            for layer in (5, 17, 29, 43, 58)
            for matrix in ("gate", "up", "down")
        ],
    ]
    names = {known_name(write(tmp_path / "model.safetensors", sizes, each)) for each in changes}
    assert len(names) == len(changes)


def test_a_terabyte_is_sampled_with_a_few_megabytes(tmp_path, monkeypatch):
    write(tmp_path / "model.safetensors", deepseek(expert_bytes=12 << 20, other_bytes=50 << 20))
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: reads.append(args[1]) or pread(*args))
    assert WeightsSample.of_files(tmp_path).known and 0 < sum(reads) <= 24 << 20


@pytest.mark.parametrize("damage", ["removed", "emptied", "cut short"])
def test_what_cannot_be_read_matches_nothing_even_under_the_same_path(model, damage, caplog):
    if damage == "removed":
        shutil.rmtree(model)
    elif damage == "emptied":
        (model / "model.safetensors").unlink()
    else:
        os.truncate(model / "model.safetensors", 1 << 20)
    assert sample_weights(model) != sample_weights(model)
    assert not WeightsSample.of_files(model).known and "cannot be read" in caplog.text


def test_files_in_another_format_are_named_by_their_bytes(tmp_path):
    def name(directory, last):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "model-1.bin").write_bytes(bytes(3 << 20))
        (tmp_path / directory / "model-2.bin").write_bytes(bytes(3 << 20) + last * 4096)
        return known_name(tmp_path / directory)

    assert name("a", b"1") == name("b", b"1") != name("c", b"2")


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)

    def values(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "embedding": values(1001, 67).bfloat16(),
        "k_proj": values(300, 129).to(torch.float8_e4m3fn),
        "v_proj": values(7, 300, 11),
        "scale": values(),
        "nothing": values(0, 4),
        "mlp.experts.stacked": values(16, 90, 70).half(),
        **{f"mlp.experts.{n}.up": values(50, 33).double() for n in range(16)},
    }


def saved(directory, weights, files=1):
    directory.mkdir()
    for number in range(files):
        part = dict(list(weights.items())[number::files])
        save_file(part, directory / f"model-{number}.safetensors")
    return WeightsSample.of_files(directory)


def load(sample, weights):
    list(sample.watch(weights.items()))
    return sample


@pytest.fixture
def v1(tmp_path):
    return saved(tmp_path / "one", tensors(1))


def test_how_a_checkpoint_is_split_does_not_matter(v1, tmp_path):
    assert saved(tmp_path / "split", tensors(1), files=3).name == v1.name


def test_only_the_files_in_a_checkpoint_s_index_count(v1, tmp_path):
    save_file(tensors(2), tmp_path / "one" / "model-left-over.safetensors")
    index = {"weight_map": dict.fromkeys(tensors(1), "model-0.safetensors")}
    (tmp_path / "one" / "model.safetensors.index.json").write_text(json.dumps(index))
    assert sample_weights(tmp_path / "one") == v1.name


def test_an_engine_that_was_updated_in_buckets_equals_one_that_started_so(v1, tmp_path):
    v2, names = saved(tmp_path / "two", tensors(2)), [v1.name]
    for bucket in (slice(3, None), slice(0, 3)):
        names.append(load(v1, dict(list(tensors(2).items())[bucket])).name)
    assert len(set(names)) == 3 and names[-1] == v2.name


def test_strides_do_not_matter(v1):
    first = v1.name
    turned = {
        name: tensor.transpose(0, -1).contiguous().transpose(0, -1)
        for name, tensor in tensors(1).items()
    }
    assert not turned["k_proj"].is_contiguous()
    assert load(v1, turned).name == first


def test_a_tensor_is_not_copied():
    petabyte = torch.ones(1, dtype=torch.bfloat16).expand(1 << 25, 1 << 24)
    assert load(WeightsSample(), {"embedding": petabyte}).known


@pytest.mark.parametrize("rows", [slice(0, 100), slice(450, 550), slice(901, 1001)])
def test_a_change_to_a_tenth_of_a_tensor_is_seen(v1, rows):
    first, embedding = v1.name, tensors(1)["embedding"]
    embedding[rows] += 1
    assert load(v1, {"embedding": embedding}).name != first and v1.known


def test_tensors_pass_one_by_one_and_are_sampled_before_their_buffer_is_reused(v1):
    first, source = v1.name, iter(weights := list(tensors(1).items()))
    passing = v1.watch(source)
    assert next(passing) is weights[0] and next(source) is weights[1]
    weights[0][1].zero_()
    assert pickle.loads(pickle.dumps(v1)).name == v1.name == first


def test_many_tensors_leave_their_device_in_one_copy(v1, monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(tensor) or tensor)
    assert load(v1, tensors(2)).known and len(copies) == 1


def test_it_matters_whether_a_fused_tensor_or_its_parts_came_last(v1):
    fused = load(v1, {"kv_proj": torch.ones(9)})
    restored = load(pickle.loads(pickle.dumps(fused)), tensors(1))
    assert fused.known and restored.known and fused.name != restored.name


def test_forgotten_weights_are_known_once_all_have_been_loaded(v1):
    first, twin, weights = v1.name, pickle.loads(pickle.dumps(v1)), tensors(1)
    v1.forget()
    twin.forget()
    last = {"scale": weights.pop("scale")}
    assert load(v1, weights).name != load(twin, weights).name and not v1.known
    assert load(v1, last).name == first


@pytest.mark.parametrize("tensor", [torch.empty(4, device="meta"), "a handle"])
def test_what_has_no_values_passes_and_makes_the_weights_unknown(v1, tensor):
    assert len(list(v1.watch([("scale", tensor)]))) == 1 and not v1.known


def test_made_up_weights_match_each_other():
    first, second = (sample_checkpoint(name, None, None, "dummy") for name in "ab")
    assert first.name == second.name


class Model:
    def load_weights(self, weights):
        return [[tensor.shape for _, tensor in weights] for _ in range(2)]


def test_a_watched_model_can_read_a_list_twice_and_a_failed_load_is_not_trusted(v1, tmp_path):
    model = Model()
    watch_loads(model, lambda: v1)
    first, second = model.load_weights(list(tensors(2).items()))
    assert first == second != [] and v1.name == saved(tmp_path / "two", tensors(2)).name
    with pytest.raises(ValueError, match="unpack"):
        model.load_weights(iter([("scale", torch.ones(())), ("no tensor",)]))
    assert not v1.known


def test_a_version_names_only_unknown_weights_and_only_until_they_change(v1, caplog):
    naming = WeightsNaming(Settings.load(), v1)
    naming.set_version("7", v1)
    assert naming.name(v1) == v1.name
    v1.forget()
    assert naming.name(v1).startswith("unknown") and "no KV is moved" in caplog.text
    naming.set_version("8", v1)
    assert naming.name(v1) == "8"
    assert naming.name(load(v1, {"scale": torch.ones(())})).startswith("unknown")


def test_a_version_that_comes_with_an_update_follows_the_operator_s_name(v1):
    """So a fresh engine that is started under the new name joins those that were updated."""
    naming = WeightsNaming(Settings.load(weights="v1"), v1)
    naming.set_version("v2", load(v1, tensors(2)))
    assert naming.name(v1) == WeightsNaming(Settings.load(weights="v2"), v1).name(v1) == "v2"


def test_the_operator_s_name_does_not_outlast_an_update(v1, tmp_path):
    file = tmp_path / "name"
    file.write_text("first\n")
    naming = WeightsNaming(Settings.load(weights_file=str(file)), v1)
    assert naming.name(v1) == "first"
    assert naming.name(load(v1, tensors(2))) == f"first, updated to {v1.name}"
    file.write_text("second\n")
    v1.forget()
    assert naming.name(v1) == "second"
    file.unlink()
    assert naming.name(v1).startswith("unknown")
