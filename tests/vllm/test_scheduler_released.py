"""The last release's connector and this one serve each other's requests."""

import contextlib

import pytest

import pdkv
from tests.released import install
from tests.remote import Remote
from tests.vllm.modelless import LAYERS, TOKENS, Engine, cache_group, request, serve

pytestmark = pytest.mark.timeout(900)


FULL, WINDOW = ("FullAttention", {}), ("SlidingWindow", {"sliding_window": 100})


class Engines:
    """Both roles in one process, since vLLM is slow to import. It gives only plain values."""

    address = "unused"

    def __enter__(self):
        self._running = contextlib.ExitStack()
        return self

    def __exit__(self, *_):
        self._running.close()

    def start(self, *kinds, hybrid_manager=True):
        """The layers are dealt out to a group of each kind."""
        self._running.close()
        groups = [
            cache_group(LAYERS[at :: len(kinds)], kind, **fields)
            for at, (kind, fields) in enumerate(kinds)
        ]
        self.prompt, self.decode = (
            self._running.enter_context(
                Engine(role, secret="s", groups=groups, hybrid_manager=hybrid_manager)
            )
            for role in ("producer", "consumer")
        )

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


@pytest.fixture(scope="module")
def old():
    installed = install()
    with Remote(Engines, installed=installed) as engines:
        assert engines.source() == str(installed / "pdkv" / "__init__.py")
        yield engines


@pytest.fixture
def new(keep):
    return keep(Engines())


@pytest.mark.parametrize(
    ("kind", "hybrid_manager"),
    [(FULL, True), (("FullAttention", WINDOW[1]), False), (WINDOW, False)],
    ids=["no window", "some windows", "only windows"],
)
def test_either_release_decodes_the_other_s_prompts(old, new, kind, hybrid_manager):
    old.start(kind, hybrid_manager=False)
    new.start(kind, hybrid_manager=hybrid_manager)
    cases = [{}, {"cache_salt": "a"}, {"request_id": "0_sample"}]
    for prompt, decode in ((old, new), (new, old)):
        for start, more in enumerate(cases):
            tokens = TOKENS[start : 99 if kind == WINDOW else None]
            assert decode.computed(tokens, prompt.ticket(tokens, **more), **more) == 1
        assert prompt.drain() == len(cases)


@pytest.mark.parametrize(
    ("there", "here"), [(FULL, [WINDOW, FULL]), (WINDOW, [WINDOW])], ids=["some", "only windows"]
)
def test_windows_under_the_hybrid_manager_are_refused_with_the_remedy(
    old, new, caplog, there, here
):
    old.start(there, hybrid_manager=False)
    new.start(*here)
    for prompt, decode in ((old, new), (new, old)):
        assert decode.computed(TOKENS[:99], prompt.ticket(TOKENS[:99])) == 99
    assert "--disable-hybrid-kv-cache-manager" in caplog.text
