"""Real servers move a prompt's KV only if both were sent the same image."""

import base64
import contextlib
import io
import shutil

import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from scripts import sglang_servers as servers
from tests.integrations.sglang import plugin
from tests.integrations.sglang.test_servers import Fleet, prompt
from tests.integrations.sglang.test_weights import NEW_TOKENS, answer, both, tell

pytestmark = pytest.mark.timeout(1800)

SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
END, START, IMAGE, STOP, VIDEO = range(len(SPECIAL))
PROMPT = [START, IMAGE, STOP, *(token for token in prompt(1, 30) if token > VIDEO)]


def make_model(directory, seed):
    """A tiny Qwen2-VL, whose tokenizer has a word for each number."""
    words = SPECIAL + [f"w{number}" for number in range(len(SPECIAL), servers.VOCABULARY)]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, SPECIAL[END])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split("w", "merged_with_next")
    core.decoder = tokenizers.decoders.Fuse()  # SGLang looks for an image's place in the text
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=SPECIAL[END],
        pad_token=SPECIAL[END],
        additional_special_tokens=SPECIAL,
    )
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor()
    )
    processor.save_pretrained(directory)
    text = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.2}
    text |= {"vocab_size": servers.VOCABULARY, "bos_token_id": END, "eos_token_id": END}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": 128, "num_heads": 2},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=STOP,
    )
    config.vision_config.initializer_range = 0.2
    config.vision_config.in_chans = 3  # the released checkpoints have it, and SGLang reads it
    torch.manual_seed(seed)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(directory)
    return directory


def showing(colour):
    Image.new("RGB", (112, 112), colour).save(file := io.BytesIO(), "PNG")
    image = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"input_ids": PROMPT, "image_data": [image]}


RED, BLUE = showing("red"), showing("blue")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [make_model(tmp_path_factory.mktemp("model"), seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def expected(models, tmp_path_factory):
    """One server's tokens: the first model's for both images, and the second's for the red one."""

    def ask(image):
        return alone.post("/generate", servers.request([], NEW_TOKENS) | image)["output_ids"]

    directory = tmp_path_factory.mktemp("alone")
    with servers.server(models[0], directory / "log", env=plugin.install(directory)) as alone:
        alone.wait_until_ready()
        answers = [ask(RED), ask(BLUE)]
        tell(alone, "/update_weights_from_disk", model_path=str(models[1]))
        answers.append(ask(RED))
    assert len(set(map(tuple, answers))) == 3
    return answers


@pytest.fixture(scope="module")
def fleet(models, expected, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    elsewhere = {"arguments": ["--model-path", shutil.copytree(models[0], directory / "copy")]}
    with contextlib.ExitStack() as stack:
        yield Fleet(directory, stack, models[0], expected, decode=elsewhere)


def test_images_are_compared_though_the_model_lies_under_two_paths(fleet, expected):
    assert [answer(fleet, each, each) for each in (RED, BLUE)] == expected[:2]
    assert "'media' differs" in answer(fleet, RED, BLUE)


def test_an_image_is_encoded_again_after_an_update_without_a_flush(fleet, models, expected):
    assert answer(fleet, RED, RED) == expected[0]
    for server in both(fleet):
        tell(server, "/update_weights_from_disk", model_path=str(models[1]), flush_cache=False)
    assert answer(fleet, RED, RED) == expected[2]
