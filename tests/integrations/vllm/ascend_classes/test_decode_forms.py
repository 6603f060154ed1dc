"""Decode caches in the NZ order, with C8 and with int8 FA, against NumPy."""

import zlib

import ml_dtypes
import numpy as np
import pytest
import torch
from vllm.v1.request import RequestStatus
from vllm_ascend.utils import trans_nd_to_nz

import pdkv
from tests.cache import reference
from tests.integrations.vllm.ascend_classes import npu
from tests.integrations.vllm.ascend_classes.checkpoints import C8, FA, declaring
from tests.integrations.vllm.ascend_classes.engine import mtp

TOKENS = 303
BF16 = np.dtype(ml_dtypes.bfloat16)
INT8 = {} if npu.HAS_V1_RUNNER else {"kv_cache_dtype": "int8"}
KV_HEADS, HEAD = 8, 128  # of the model with C8

# Each has a model, the options of both engines, and those of the decode engine alone.
FORMS = {
    "NZ": ("DeepSeek-V3", {"draft": mtp(1)}, {"additional": {"enable_kv_nz": True}}),
    "FA": ("DeepSeek-V3", declaring("DeepSeek-V3", *FA), INT8),
    "C8": ("Qwen3-32B", declaring("Qwen3-32B", *C8), {}),
}


def as_numpy(tensor):
    tensor = tensor.detach()
    return (
        tensor.view(torch.int16).numpy().view(BF16)
        if tensor.dtype == torch.bfloat16
        else tensor.numpy()
    )


def random(name, *shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator)


def load_scales(rank, checkpoint="first"):
    """Load each layer's scales as a checkpoint's are, through vllm-ascend's own loaders."""
    for name, module in rank.modules.items():
        if hasattr(module, "fa_k"):
            scale = random(f"{checkpoint} {name}", 1, 1).abs() / 20 + 0.01
            module.fa_k.scale.weight_loader(module.fa_k.scale, scale)
            module.fa_k.offset.weight_loader(module.fa_k.offset, torch.tensor([[len(name) % 3]]))
            module.quant_method.process_weights_after_loading(module)
        elif hasattr(module, "k_cache_scale"):
            for key in ("k_cache_scale", "v_cache_scale", "k_cache_offset", "v_cache_offset"):
                numbers = random(f"{checkpoint} {name} {key}", KV_HEADS * HEAD)
                parameter = getattr(module, key)
                parameter.weight_loader(
                    parameter, numbers.abs() / 20 + 0.01 if "scale" in key else numbers
                )


def start(ascend, form, role, **options):
    model, both, decode = FORMS[form]
    options = {"loaded": load_scales} | both | (decode if role == "consumer" else {}) | options
    return ascend(role, model, oracle=False, **options)


def kv_of(rank, name, number):
    """What a rank's heads have of the prompt in one of a layer's tensors: [token, head, value]."""
    _, _, heads, width = rank.members(name)[number].shape
    total = KV_HEADS if width == HEAD else 1
    first = rank.number * total // rank.config.parallel_config.tensor_parallel_size
    return random(f"{name} {number}", TOKENS, total, width)[:, first : first + heads].bfloat16()


def prefill(prompt):
    """Gives a ticket for the prompt, whose KV is then in every rank."""
    request = prompt.add(range(TOKENS), {"do_remote_decode": True})
    prompt.run_until(request.is_finished)
    (table,) = prompt.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    for rank in prompt.ranks:
        for name in rank.tensors:
            for number, tensor in enumerate(rank.members(name)):
                blocks, rows = np.divmod(np.arange(TOKENS), tensor.shape[1])
                tensor[np.array(table)[blocks], rows] = kv_of(rank, name, number)
    return prompt.outputs[request.request_id].kv_transfer_params


def load(prompt, decode):
    """Gives the request once it has ended, and the blocks that it had."""
    request = decode.add(range(TOKENS), prefill(prompt), max_tokens=3)
    decode.run_until(lambda: request.num_output_tokens or request.is_finished(), prompt)
    blocks = decode.scheduler.kv_cache_manager
    table = [] if request.is_finished() else blocks.get_block_ids(request.request_id)[0]
    decode.drain(prompt)
    return request, table


def stored_form(rank, name, number):
    """The rows that the decode engine needs, by the numbers that vllm-ascend has derived."""
    module = rank.modules[name]
    kv = kv_of(rank, name, number)
    if hasattr(module, "k_cache_scale"):
        with rank.running():
            module.impl._prepare_c8_scales(module, "cpu")
        multiplier, offset = (
            getattr(module, f"_c8_{'kv'[number]}_{x}") for x in ("inv_scale", "offset")
        )
        rows = reference.c8(as_numpy(kv), as_numpy(multiplier), as_numpy(offset))
        own = module.impl._quantize_kv_to_int8(kv, kv, module, TOKENS)[number]
        assert np.array_equal(rows, own.numpy()), "the reference is not vllm-ascend's rule"
        return rows
    if hasattr(module, "fa_k") and number == 0:
        numbers = module.fak_descale_reciprocal, module.fak_offset
        return reference.fa(as_numpy(kv), *map(as_numpy, numbers))
    return as_numpy(kv)


@pytest.mark.parametrize(
    ("form", "prompt_tp", "decode_tp"),
    [
        ("NZ", 2, 1),
        ("FA", 1, 2),
        ("C8", 1, 2),
        pytest.param("C8", 16, 4, marks=pytest.mark.slow),
    ],
)
def test_every_rank_gets_the_form_that_its_kernels_read(ascend, form, prompt_tp, decode_tp):
    prompt = start(ascend, form, "producer", tp=prompt_tp)
    decode = start(ascend, form, "consumer", tp=decode_tp)
    request, table = load(prompt, decode)
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED and decode.computed == 1
    prompt.drain()
    loaded = decode.count("loaded_tokens")
    dtypes = set()
    for rank in decode.ranks:
        for name in rank.tensors:
            for number, tensor in enumerate(rank.members(name)):
                found = as_numpy(tensor)[table[: -(-loaded // tensor.shape[1])]]
                rows = np.zeros_like(found).reshape(-1, *found.shape[2:])
                rows[:loaded] = stored_form(rank, name, number)[:loaded]
                assert found.tobytes() == reference.to_nz(rows.reshape(found.shape)).tobytes()
                dtypes.add(tensor.dtype)
    assert loaded >= TOKENS - 1 and (torch.int8 in dtypes) == (form != "NZ")


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_the_reference_has_vllm_ascends_own_order(dtype):
    blocks = (random("blocks", 3, 32, 2, 64) * 20).to(dtype)
    own = trans_nd_to_nz(blocks.flatten(2)).reshape(blocks.shape)
    assert as_numpy(own).tobytes() == reference.to_nz(as_numpy(blocks)).tobytes()


@pytest.mark.parametrize("form", ["FA", "C8"])
def test_kv_from_a_checkpoint_with_other_scales_is_not_loaded(ascend, form):
    prompt = start(ascend, form, "producer", loaded=lambda rank: load_scales(rank, "second"))
    decode = start(ascend, form, "consumer")
    request, _ = load(prompt, decode)
    assert request.status == RequestStatus.FINISHED_ERROR and decode.computed == 0


def test_an_engine_whose_scales_an_update_has_changed_loads_nothing(ascend, monkeypatch):
    monkeypatch.setattr("pdkv.integrations.vllm.parameters._states", lambda *_: {})  # never loaded
    prompt, decode = start(ascend, "C8", "producer"), start(ascend, "C8", "consumer")
    (rank,) = decode.ranks
    outcomes = []
    for checkpoint in ("first", "second"):
        with decode.process:
            decode.core.collective_rpc(lambda _, name=checkpoint: load_scales(rank, name))
        outcomes.append(load(prompt, decode)[0].status)
    assert outcomes == [RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR]


@pytest.mark.parametrize("form", FORMS)
def test_such_an_engine_never_prefills_since_that_would_write_the_plain_order(ascend, form):
    decode = start(ascend, form, "consumer", max_num_batched_tokens=2048)
    request = decode.add(range(TOKENS))
    decode.drain()
    assert request.status == RequestStatus.FINISHED_ERROR and decode.computed == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"on_failure": "recompute"}, '"kv_load_failure_policy": "recompute"'),
        ({"settings": {"local_prefill": True}}, '"local_prefill": true'),
    ],
)
def test_settings_that_would_make_it_prefill_are_refused(ascend, options, named):
    with pytest.raises(pdkv.InvalidArgumentError, match=f"{named} on a decode engine with .* C8"):
        start(ascend, "C8", "consumer", **options)


def test_c8_is_refused_on_an_engine_of_both_roles(ascend):
    """Its cache has floats, for which that attention leaves a decode step's output unwritten."""
    with pytest.raises(pdkv.InvalidArgumentError, match="kv_both with C8"):
        start(ascend, "C8", "both")


@pytest.mark.skipif(npu.HAS_V1_RUNNER, reason="0.23 takes each layer's dtype from the checkpoint")
@pytest.mark.parametrize(
    ("form", "role", "options", "remedy"),
    [
        ("C8", "producer", INT8, "leave out --kv-cache-dtype"),
        ("FA", "producer", INT8, "leave out --kv-cache-dtype"),
        ("FA", "consumer", {"draft": mtp(1)}, "layers.2.* --kv-cache-dtype-skip-layers"),
        ("NZ", "consumer", {"tp": 2, "decode_context_parallel_size": 2}, "with DCP"),
    ],
)
def test_a_form_that_the_kernels_would_misread_is_refused(ascend, form, role, options, remedy):
    with pytest.raises(pdkv.InvalidArgumentError, match=remedy):
        start(ascend, form, role, **options)
