"""A cache that the last release's connector moves is moved between it and this one."""

import contextlib
import zlib

import pytest
import torch

import pdkv
from pdkv.integrations.vllm import layout
from tests.integrations import vllm_caches as given
from tests.integrations.vllm_caches import BLOCKS, POLICY, SOURCE, TARGET, TOKENS
from tests.released import install
from tests.remote import Remote

pytestmark = pytest.mark.timeout(900)


def _with_draft(heads, tp):
    """Latents, and a draft of `heads` KV heads."""
    draft = given.model(heads) if heads else given.MLA
    name, held = ("draft.2", max(1, heads // tp)) if heads else ("layers.2", 1)
    return {"tp": tp, "speculative_config": given.drafting(draft, tp)}, (
        given.MLA,
        lambda: {"layers.0": given.separate(64, 8), name: given.separate(8, 8, heads=held)},
    )


CASES = {name: ({}, form) for name, form in given.FORMS.items()} | {
    "two ranks": ({"tp": 2}, (given.DENSE, lambda: {"0": given.paged(heads=2)})),
    "MTP": _with_draft(0, tp=2),
    "a dense draft": _with_draft(4, tp=1),
    "a dense draft on two ranks": _with_draft(4, tp=2),
    "a draft with one head on each rank": _with_draft(2, tp=2),
}


class Release(contextlib.ExitStack):
    """Either release's engines. It gives only plain values."""

    address = "unused"

    def _ranks(self, case):
        options, (model, make) = CASES[case]
        for rank in range(options.get("tp", 1)):
            engine, layers = given.config(model, rank=rank, **options), make()
            if hasattr(layout, "fingerprint"):
                yield layout.cache_of(engine, layers, BLOCKS, 128, None), layers
            else:
                yield layout.cache_of(engine, given.one_group(engine, layers), layers), layers

    def offer(self, case):
        """A ticket, and a checksum of the last rank's tensors."""
        torch.manual_seed(0)
        ranks = list(self._ranks(case))
        if ranks[0][1].keys() & {"layers.0"}:  # latents are the same on every rank
            for name in ranks[0][1].keys() - {"draft.2"}:
                for first, last in zip(ranks[0][1][name], ranks[-1][1][name], strict=True):
                    last.copy_(first)
        agents = [pdkv.PromptRank(cache, staging_bytes="8MiB") for cache, _ in ranks]
        addresses = [self.enter_context(agent).address for agent in agents]
        desk = self.enter_context(pdkv.PromptAgent.for_ranks(addresses, policy=POLICY))
        return desk.offer("a", SOURCE, TOKENS).to_dict(), _checksums(ranks[-1][1], SOURCE)

    def pull(self, case, ticket):
        torch.manual_seed(1)
        *_, (cache, layers) = self._ranks(case)
        with pdkv.DecodeAgent(cache, policy=POLICY, staging_bytes="8MiB") as decode:
            result = decode.pull(ticket, into=TARGET, request_id="a").result()
        return result.message if not result.ok else _checksums(layers, TARGET)


def _checksums(layers, blocks):
    tensors = [each for layer in layers.values() for each in layer if each.numel()]
    return [zlib.crc32(given.token_bytes(each, blocks).numpy().tobytes()) for each in tensors]


@pytest.fixture(scope="module")
def old():
    with Remote(Release, installed=install()) as remote:
        yield remote


@pytest.mark.parametrize("case", CASES)
def test_either_release_pulls_from_the_other(old, case):
    with Release() as new:
        for prompt, decode in ((old, new), (new, old)):
            ticket, expected = prompt.offer(case)
            assert decode.pull(case, ticket) == expected
            prompt.close()
