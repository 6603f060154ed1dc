"""Each of SGLang's recipes for Ascend moves a request to every one of its decode engines."""

import re

import pytest

from tests.integrations.sglang.npu.pair import prompt_of
from tests.integrations.sglang.npu.recipes import RECIPES

ONE_OF_EACH_FAMILY = (
    "DeepSeek-R1 W4A8 1P1D 16P IN3K5 OUT1K5 50ms",
    "DeepSeek-V3.2 W8A8 1P1D 32P IN128K OUT1K 26ms",
    "DeepSeek-V4-Flash W8A8 1P1D 16P IN8K OUT1K 50ms",
    "GLM-5.2 W4A8 3P1D 32P IN16K OUT1K 50ms",
    "Kimi-K2.6 W4A8 1P1D 16P IN64K OUT1K5 PREFIX90 100ms",
    "MiMo-V2-Flash 1P1D 12P IN16K OUT1K TPOT 20ms",
    "MiMo-V2.5-Pro 1P1D",
)


def small(command):
    """Each engine runs at most four requests, in chunks of two pages if the recipe has chunks."""
    found = re.search(r"--attn-dp-size (\d+)", command)
    engines = int(found[1]) if found else 1
    running = min(int(re.search(r"--max-running-requests (\d+)", command)[1]), 4 * engines)
    command = re.sub(r"(--chunked-prefill-size) \d+", rf"\1 {256 * engines}", command)
    return f"{command} --max-running-requests {running}"


def cases():
    for recipe in RECIPES:
        marks = [] if recipe.name in ONE_OF_EACH_FAMILY else [pytest.mark.slow]
        yield pytest.param(recipe, id=recipe.name.replace(" ", "_"), marks=marks)


def test_the_quick_run_names_only_recipes():
    assert set(ONE_OF_EACH_FAMILY) <= {recipe.name for recipe in RECIPES}


@pytest.mark.parametrize("recipe", list(cases()))
def test_a_recipe(serve, recipe):
    pair = serve(recipe.checkpoint, small(recipe.prefill), small(recipe.decode))
    pair.move(*(prompt_of(301 - 9 * engine) for engine in range(pair.decode.engines)))
