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
from tests.sglang.test_servers import Fleet, prompt
from tests.sglang.test_weights import NEW_TOKENS, answer

pytestmark = pytest.mark.timeout(1800)

SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
END, START, IMAGE, STOP, VIDEO = range(len(SPECIAL))
PROMPT = [START, IMAGE, STOP, *(token for token in prompt(1, 30) if token > VIDEO)]


def make_model(directory):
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
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(directory)
    return directory


def showing(colour):
    Image.new("RGB", (112, 112), colour).save(file := io.BytesIO(), "PNG")
    image = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"input_ids": PROMPT, "image_data": [image]}


def test_images_are_compared_though_the_model_lies_under_two_paths(tmp_path):
    model = make_model(tmp_path / "model")
    red, blue = showing("red"), showing("blue")
    elsewhere = {"arguments": ["--model-path", shutil.copytree(model, tmp_path / "elsewhere")]}
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path, stack, model, [], decode=elsewhere)
        with fleet.start(None).wait_until_ready() as alone:
            bodies = [servers.request([], NEW_TOKENS) | each for each in (red, blue)]
            expected = [alone.post("/generate", body)["output_ids"] for body in bodies]
        assert expected[0] != expected[1]
        assert [answer(fleet, each, each) for each in (red, blue)] == expected
        assert "'media' differs" in answer(fleet, red, blue)
