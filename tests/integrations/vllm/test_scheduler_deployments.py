"""A request moves through each deployment of vllm-ascend's tutorials, by shape alone."""

import queue

import pytest
from vllm.v1 import kv_cache_interface as specs

from tests.integrations.vllm.ascend_engine import AscendEngine
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.deployments import OTHERS, TUTORIALS
from tests.integrations.vllm.modelless import request, serve
from tests.integrations.vllm.test_scheduler_ascend import store

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not hasattr(specs.KVCacheSpec, "tokens_per_state"),
        reason="this vLLM cannot describe the caches of vllm-ascend 0.35",
    ),
]
DEPLOYMENTS = TUTORIALS | OTHERS


def start(keep, deployment, **options):
    """The prompt fills a block on each context-parallel rank, and ends inside a block and a row."""
    sides = {"prefill": deployment.prompt, "decode": deployment.decode}
    models = {side: deployment.model(side) for side in sides.values()}
    span = max(256, *(model.attention[0].block_size * side.dcp for side, model in models.items()))
    windows = any(layer.window for layer in models[deployment.prompt].attention)
    options.setdefault("length", span + 46)
    options.setdefault("num_blocks", 100 if windows else 16)
    options["on_failure"] = "fail"
    options |= {key: {"dp_size": side.dp, "tp_size": side.tp} for key, side in sides.items()}
    options |= deployment.extra | {"staging_bytes": "32MiB"}
    if deployment.beside_a_pool:
        options["siblings"] = lambda own: [own, store()]
    prompt = keep(AscendEngine("producer", deployment.model, deployment.prompt, **options))
    options["additional"] = {"recompute_scheduler_enable": deployment.recompute_scheduler}
    options["undrafted"] = not deployment.prompt.drafted
    return prompt, keep(AscendEngine("consumer", deployment.model, deployment.decode, **options))


def prompt_first(prompt, decode, tokens):
    ticket = prompt.ticket(tokens, hash_block=prompt.hash_block)
    serve(prompt, decode, request(tokens, ticket, max_tokens=1, hash_block=decode.hash_block))


def decode_first(prompt, decode, tokens):
    """As behind vllm-ascend's layerwise proxy, which relays a post from the decode engine."""
    posts = queue.Queue()
    with Proxy() as proxy:
        name = proxy.expect(lambda _, post: posts.put(post), 1)
        terms = {"request_id": f"cmpl-{name}-0-0123abcd", "max_tokens": 1}
        asked = decode.add(request(tokens, proxy.parameters, hash_block=decode.hash_block, **terms))
        decode.run_until(posts.qsize)
    prompt.add(request(tokens, posts.get(), hash_block=prompt.hash_block, **terms))
    decode.run_until(lambda: prompt.step() or asked.is_finished())
    serve(prompt, decode)


def move_a_request(keep, deployment, **options):
    prompt, decode = start(keep, deployment, **options)
    tokens = range(prompt.length)
    (decode_first if deployment.decode_first else prompt_first)(prompt, decode, tokens)
    assert (decode.count("loaded_tokens"), decode.computed) == (len(tokens) - 1, 1)
    assert decode.checked


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_every_byte_arrives_and_no_other_block_changes(keep, monkeypatch, name):
    monkeypatch.setenv("PDKV_SIM_COPIER", "torch")  # as on an NPU
    move_a_request(keep, DEPLOYMENTS[name])


@pytest.mark.parametrize("length", [2, 100, 515, 700])
def test_a_compressed_block_with_no_complete_row_keeps_no_other_groups_bytes(keep, length):
    deployment = DEPLOYMENTS["10 DeepSeek-V4-Flash, A2"]
    move_a_request(keep, deployment, length=length, num_blocks=200)


@pytest.mark.parametrize("length", [697, 698, 700, 704])
def test_a_packed_row_that_is_incomplete_arrives(keep, length):
    move_a_request(keep, DEPLOYMENTS["packed index keys"], length=length)
