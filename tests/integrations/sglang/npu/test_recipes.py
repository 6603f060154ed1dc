"""Each of SGLang's recipes for Ascend moves a request to every one of its decode engines."""

import re

import pytest

from tests.integrations.sglang.npu.pair import prompt_of
from tests.integrations.sglang.npu.recipes import RECIPES


def in_small_chunks(command):
    """A chunk of two pages for each engine, unless the recipe has no chunks."""
    engines = re.search(r"--attn-dp-size (\d+)", command)
    tokens = 256 * int(engines[1] if engines else 1)
    return re.sub(r"(--chunked-prefill-size) \d+", rf"\1 {tokens}", command)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name.replace(" ", "_"))
def test_a_recipe(serve, recipe):
    pair = serve(recipe.checkpoint, in_small_chunks(recipe.prefill), recipe.decode)
    pair.move(*(prompt_of(301 - 9 * engine) for engine in range(pair.decode.engines)))
