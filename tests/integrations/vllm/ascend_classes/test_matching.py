"""Which engines take each other's KV, when their caches have the same shapes."""

from vllm.v1.request import RequestStatus

from tests.integrations.vllm.ascend_classes.engine import RECOMPUTE, move
from tests.integrations.vllm.ascend_classes.models import CONFIGS

TOKENS = range(300)


def test_the_name_and_the_revision_of_the_same_weights_may_differ(ascend):
    prompt = ascend("producer", "Qwen3-32B", served_model_name="one", revision="v2")
    move(prompt, ascend("consumer", "Qwen3-32B", served_model_name="other"), TOKENS)


def test_weights_of_the_same_name_with_another_rope_are_not_pulled(ascend, caplog):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    named = {"settings": {"weights": "the same"}}
    prompt = ascend("producer", CONFIGS["Qwen3-32B"] | rope, **named)
    decode = ascend("consumer", "Qwen3-32B", additional=RECOMPUTE, **named)
    request = decode.add(TOKENS, prompt.ticket(TOKENS))
    decode.drain(prompt)
    assert (request.status, decode.computed) == (RequestStatus.FINISHED_ERROR, 0)
    assert "'config.json' differs" in caplog.text
