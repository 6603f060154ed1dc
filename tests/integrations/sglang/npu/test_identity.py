"""What two servers compare besides their weights, from SGLang's own options and requests."""

import json
from array import array
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.arg_groups import validation_hook
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.multimodal.cache.digest import structured_digest
from sglang.srt.sampling.sampling_params import SamplingParams

from pdkv.integrations.sglang import identity
from tests.integrations.sglang.npu.by_hand import CHECKPOINT, SMALL
from tests.integrations.sglang.npu.models import GLM_5_1
from tests.integrations.sglang.npu.recipes import side

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}


def overriding(**fields):
    return f"--json-model-override-args '{json.dumps(fields)}'"


@pytest.fixture
def configured(start):
    def configured(command="", checkpoint=CHECKPOINT, **fields):
        checkpoint = checkpoint.changed(**{"rope_theta": 1e4} | fields)
        (rank,) = start("prefill", checkpoint, side("--max-running-requests 4", command)).ranks
        return rank.scheduler.pdkv_running.identity.configured

    return configured


def differences(ours, theirs):
    return [name for name in ours if ours[name] != theirs[name]]


@pytest.mark.parametrize(
    ("command", "fields", "parts"),
    [
        ("", {"_name_or_path": "other", "transformers_version": "9"}, []),
        (overriding(rope_theta=1e4), {}, []),
        (overriding(max_position_embeddings=2048), {}, []),
        ("", {"rope_theta": 5e5}, ["config.json"]),
        (overriding(rope_theta=5e5), {}, ["model_overrides"]),
        ("--dtype float16", {}, ["dtype"]),
        ("--modelopt-quant fp8", {}, ["quantization"]),
    ],
)
def test_only_options_that_change_the_kv_are_compared(configured, command, fields, parts):
    assert differences(configured(), configured(command, **fields)) == parts


def test_the_method_of_quantisation_is_compared(configured):
    """Every checkpoint here has ModelSlim's description, by which SGLang chooses that."""
    assert "modelslim" in configured()["quantization"]


def test_an_option_that_changes_the_model_is_compared(configured, monkeypatch):
    plain = configured()
    # SGLang allows none of these options for this model in a disaggregated server.
    monkeypatch.setattr(validation_hook, "validate_training_free_loop", lambda args: None)
    looped = configured("""--training-free-loop '{"start": 0, "end": 1}'""")
    assert differences(plain, looped) == ["model_options"]


def test_an_indexer_s_format_is_compared(configured):
    int8 = configured("--indexer-kv-cache-dtype int8", GLM_5_1)
    assert differences(configured("", GLM_5_1), int8) == ["indexer"]


def test_the_length_counts_under_scaled_rope(configured):
    shorter = configured(overriding(max_position_embeddings=2048), **YARN)
    assert differences(configured(**YARN), shorter) == ["rope_length"]


def test_kv_scales_are_compared_by_content(configured, tmp_path):
    def scales(name, value):
        (file := tmp_path / f"{name}.json").write_text(json.dumps({"scaling_factor": value}))
        return configured(f"--quantization-param-path {file}")["kv_scales"]

    assert scales("a", 0.5) == scales("b", 0.5) != scales("c", 0.25)


@pytest.fixture
def in_rank(start):
    """SGLang's requests and adapters read a server's options as they are made."""
    (rank,) = start("prefill", CHECKPOINT, SMALL).ranks
    with rank.visit():
        yield rank


def request(**fields):
    return Req("request", "", array("q", [2, 3, 4, 5]), SamplingParams(), **fields)


def parts(req, adapters=None, mark=None):
    return identity.Identity({}, adapters, structured_digest).of(req, mark)


def test_adapters_are_compared_by_what_they_do(in_rank):
    def adapter(value=1.0, alpha=8, modules=("qkv_proj",)):
        fields = {"peft_type": "LORA", "target_modules": ["qkv_proj"], "r": 4, "lora_alpha": alpha}
        model = in_rank.scheduler.model_config.hf_config
        loaded = LoRAAdapter("id", LoRAConfig.from_dict(fields), model, None, None)
        loaded.initialize_weights_from_tensors(
            {"model.layers.0.self_attn.qkv_proj.lora_A.weight": torch.full((4, 8), value)}
        )
        manager = SimpleNamespace(loras={"id": loaded}, target_modules=set(modules))
        return parts(request(lora_id="id"), manager)["adapter"]

    assert adapter() == adapter(modules=["qkv_proj", "o_proj"])
    others = [adapter(value=3.0), adapter(alpha=16), adapter(modules=["o_proj"])]
    assert len({adapter(), parts(request())["adapter"], *others}) == 5


def with_image(hashed_as, **fields):
    req = request(**fields)
    image = MultimodalDataItem(modality=Modality.IMAGE, hash=hashed_as)
    req.multimodal_inputs = MultimodalInputs(mm_items=[image])
    return req


def test_media_are_compared_as_the_client_sent_them(in_rank):
    def media(image, hashed_as):
        req = with_image(hashed_as, extra_key="mine")
        identity.mark_media(GenerateReqInput(text="", image_data=[image]), req, structured_digest)
        req.extra_key += "adapter"
        mark = identity.take_media_mark(req)
        assert req.extra_key == "mineadapter"
        return parts(req, mark=mark)["media"]

    assert media("cat", 1) == media("cat", 2) != media("dog", 1) != parts(request())["media"]


def test_media_without_a_mark_are_compared_by_their_hashes(in_rank):
    assert parts(with_image(1)) == parts(with_image(1)) != parts(with_image(2))


def test_vectors_in_the_place_of_tokens_are_compared(in_rank):
    inputs = [
        {},
        {"input_embeds": [[0.5]]},
        {"input_embeds": [[0.25]]},
        {"positional_embed_overrides": PositionalEmbeds(torch.ones(1, 8), [3])},
        {"bidir_prefix_len": 0},
    ]
    assert len({parts(request(**each))["other_inputs"] for each in inputs * 2}) == len(inputs)
