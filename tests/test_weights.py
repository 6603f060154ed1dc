import json
import os
import shutil

import pytest

from pdkv import sample_weights

# The small tensor lies between two of the reads that are made at even distances.
SIZES = {"embedding": (40 << 20) + 20_000, "norm": 64, "head": 24 << 20}


def write(path, sizes=SIZES, changed=None):
    """A safetensors file of zeros, which takes no room, but for the tensor that is changed."""
    header, at = {}, 0
    for name, size in sizes.items():
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [at, at + size]}
        at += size
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + at)
        if changed:
            file.seek(header[changed]["data_offsets"][0], os.SEEK_CUR)
            file.write(b"\1" * sizes[changed])
    return path.parent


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
    other = write(tmp_path / "v2" / "model.safetensors", changed=tensor)
    assert sample_weights(model) != sample_weights(other)


def test_an_adapter_s_scale_counts_and_its_training_state_does_not(tmp_path):
    (tmp_path / "adapter_model.bin").write_bytes(b"not safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8}')
    first = sample_weights(tmp_path)
    (tmp_path / "training_args.bin").write_text("more")
    assert sample_weights(tmp_path) == first
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 16}')
    assert sample_weights(tmp_path) != first


def test_a_terabyte_is_sampled_with_a_few_megabytes(tmp_path, monkeypatch):
    for shard in range(200):
        write(tmp_path / f"model-{shard}.safetensors", {str(n): 50 << 20 for n in range(100)})
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: reads.append(args[1]) or pread(*args))
    assert sample_weights(tmp_path).startswith("files ") and 0 < sum(reads) <= 8 << 20


def test_what_cannot_be_read_is_named_by_its_path(model):
    assert sample_weights("s3://bucket/a") != sample_weights("s3://bucket/b")
    shutil.rmtree(model)
    assert sample_weights(f"{model}/") == f"path {model}"
