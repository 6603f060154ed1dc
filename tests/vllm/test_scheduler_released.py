"""The last release's connector and this one serve each other's requests."""

import pytest

import pdkv
from tests.released import install
from tests.remote import Remote
from tests.vllm.modelless import TOKENS, Engine, request, serve

pytestmark = pytest.mark.timeout(900)


class Engines:
    """Both roles in one process, since vLLM is slow to import. It gives only plain values."""

    address = "unused"

    def __enter__(self):
        self.prompt, self.decode = Engine("producer", secret="s"), Engine("consumer", secret="s")
        return self

    def __exit__(self, *_):
        self.prompt.__exit__()
        self.decode.__exit__()

    def source(self):
        return pdkv.__file__

    def ticket(self, tokens, **more):
        return self.prompt.ticket(tokens, **more)

    def computed(self, tokens, ticket, **more):
        before = self.decode.computed
        serve(self.decode, self.decode, request(tokens, ticket, **more))
        return self.decode.computed - before

    def drain(self):
        self.prompt.drain()
        return self.prompt.count("offers_released[pulled]")


def test_either_release_decodes_the_other_s_prompts(keep):
    installed = install()
    old, new = keep(Remote(Engines, installed=installed)), keep(Engines())
    assert old.source() == str(installed / "pdkv" / "__init__.py")
    cases = [{}, {"cache_salt": "a"}, {"request_id": "0_sample"}]
    for prompt, decode in ((old, new), (new, old)):
        for start, more in enumerate(cases):
            tokens = TOKENS[start:]
            assert decode.computed(tokens, prompt.ticket(tokens, **more), **more) == 1
        assert prompt.drain() == len(cases)
