"""Real servers behind SGLang's router give the tokens of one server that does both halves."""

import contextlib
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import sglang_servers as servers
from tests.engines import eventually
from tests.integrations.sglang import plugin

pytestmark = pytest.mark.timeout(1800)


def prompt(seed, length):
    return random.Random(seed).choices(range(3, servers.VOCABULARY), k=length)


# A chunk is 64 tokens, and a page 16.
PROMPTS = [prompt(1, 5), prompt(2, 64), prompt(3, 200), prompt(4, 777)]
PROMPTS += [PROMPTS[2][:170] + prompt(5, 40)]
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 3}
ROOM = re.compile(r"is in room (\d+)")


class Fleet:
    """A pair and its router. `expected` is what a server that does both halves answers."""

    def __init__(self, directory, stack, model, expected=None, **options):
        self.directory, self.stack, self.model, self.options = directory, stack, model, options
        self.environment = plugin.install(directory) | {"PDKV_SECRET": "for the tests"}
        self.prefill, self.decode = self.start("prefill"), self.start("decode")
        self.expected = expected
        if expected is None:
            with self.start(None) as alone:
                self.expected = [ask(alone.wait_until_ready(), each) for each in PROMPTS]
        self.prefill.wait_until_ready()
        self.decode.wait_until_ready()
        self.router = servers.router(self.prefill, self.decode, directory / "router.log")
        servers.wait_until_routing(stack.enter_context(self.router))

    def start(self, mode, **more):
        log, options = self.directory / f"{mode}.log", self.options.get(mode, {}) | more
        started = servers.server(self.model, log, mode, env=self.environment, **options)
        return self.stack.enter_context(started)

    def check(self, *numbers):
        """All at once, through the router."""
        numbers = numbers or range(len(PROMPTS))
        with ThreadPoolExecutor(len(numbers)) as threads:
            answers = list(threads.map(lambda at: ask(self.router, PROMPTS[at]), numbers))
        for at, (tokens, logprobs) in zip(numbers, answers, strict=True):
            assert tokens == self.expected[at][0]
            assert logprobs == pytest.approx(self.expected[at][1], abs=2e-3)

    @contextlib.contextmanager
    def in_mid_prefill(self, seed):
        """Gives the answers to come from the prefill server and the decode server."""
        self.slow = f"slow-{seed}"  # SGLang keeps an abort that comes late for the next of its name
        room = {"bootstrap_host": servers.HOST, "bootstrap_port": self.prefill.ports[1]}
        body = servers.request(prompt(seed, 4000), 4, rid=self.slow, bootstrap_room=seed, **room)
        chunks = self.prefill.log.read_text().count("Prefill batch")
        with ThreadPoolExecutor(2) as threads:
            answers = [
                threads.submit(servers.generate, x, body) for x in (self.prefill, self.decode)
            ]
            log = self.prefill.log
            eventually(lambda: log.read_text().count("Prefill batch") >= chunks + 2, 120)
            yield answers

    def wait_until_empty(self, *only):
        """SGLang empties its prefix cache only when no request is left, and checks for leaks."""
        for server in only or (self.prefill, self.decode):
            with server.open("/flush_cache?timeout=100", {}):
                pass
        counts = self.prefill.metrics()
        assert counts["pdkv_offers_total"] == counts["pdkv_offers_released_total"]


def ask(server, tokens):
    answer = servers.generate(server, servers.request(tokens, 12, **LOGPROBS))
    assert "output_ids" in answer, answer
    tops = answer["meta_info"]["output_top_logprobs"]
    return answer["output_ids"], [entry[0] for top in tops for entry in top]


def failed(answer):
    return "error" in answer or answer["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return servers.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expected(llama, tmp_path_factory):
    with servers.server(llama, tmp_path_factory.mktemp("alone") / "server.log") as alone:
        return [ask(alone.wait_until_ready(), each) for each in PROMPTS]


class TestOnePair:
    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory, llama, expected):
        decode = {"arguments": ["--disaggregation-decode-enable-radix-cache"]}
        with contextlib.ExitStack() as stack:
            yield Fleet(tmp_path_factory.mktemp("pair"), stack, llama, expected, decode=decode)

    def test_chunked_prompts(self, fleet):
        fleet.check(0, 1, 2, 3)
        counts = fleet.decode.metrics()
        assert counts["pdkv_loaded_tokens_total"] == sum(map(len, PROMPTS[:4]))
        assert counts["pdkv_pull_phase_seconds_count"] >= 4
        rooms = [set(ROOM.findall(x.log.read_text())) for x in (fleet.prefill, fleet.decode)]
        assert len(rooms[0]) == 4 and rooms[0] == rooms[1]
        fleet.wait_until_empty()

    @pytest.mark.parametrize("cold", [None, "prefill", "decode"])
    def test_a_prefix_hit_on_either_side(self, fleet, cold):
        def hits():
            there = fleet.prefill.metrics().get("sglang:cached_tokens_total", 0)
            return there, fleet.decode.metrics()["pdkv_skipped_tokens_total"]

        fleet.wait_until_empty()
        fleet.check(2)
        if cold:
            getattr(fleet, cold).open("/flush_cache?timeout=100", {}).close()
        before = hits()
        fleet.check(4)
        found = [new - old for old, new in zip(before, hits(), strict=True)]
        assert found == [0 if cold == side else 160 for side in ("prefill", "decode")]

    @pytest.mark.parametrize("told", [["prefill"], ["decode"], ["prefill", "decode"]], ids="+".join)
    def test_an_abort_in_mid_prefill(self, fleet, told):
        with fleet.in_mid_prefill(100 + len(str(told))) as (there, here):
            for side in told:
                getattr(fleet, side).open("/abort_request", {"rid": fleet.slow}).close()
            assert failed(here.result())
            # SGLang asks the sender nothing between two chunks, so it would compute them all.
            fleet.prefill.open("/abort_request", {"rid": fleet.slow}).close()
            assert failed(there.result())
        fleet.wait_until_empty()
        fleet.check()

    def test_other_tokens_are_refused_and_counted(self, fleet):
        room = {"bootstrap_host": servers.HOST, "bootstrap_port": fleet.prefill.ports[1]}
        there, here = (
            servers.request(prompt(seed, 40), 4, bootstrap_room=5, rid="odd", **room)
            for seed in (1, 2)
        )
        with ThreadPoolExecutor(1) as threads:
            threads.submit(servers.generate, fleet.prefill, there)
            assert "other tokens" in servers.generate(fleet.decode, here)["error"]
            fleet.prefill.open("/abort_request", {"rid": "odd"}).close()
        with fleet.decode.open("/metrics") as response:
            assert b'pdkv_refused_tickets_total{cause="other_tokens"} 1' in response.read()

    def test_the_prefill_server_dies_in_mid_prefill_and_is_restarted(self, fleet):
        with fleet.in_mid_prefill(6) as (_, here):
            fleet.prefill.kill()
            assert failed(here.result())
        fleet.prefill = fleet.start("prefill", ports=fleet.prefill.ports).wait_until_ready()
        fleet.check()
        fleet.wait_until_empty()


@pytest.mark.parametrize(("there", "here"), [(2, 1), (1, 2)])
def test_unequal_tp(tmp_path, llama, expected, there, here):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path, stack, llama, expected, prefill={"tp": there}, decode={"tp": here})
        fleet.check()
        with fleet.in_mid_prefill(7) as answers:
            fleet.prefill.open("/abort_request", {"rid": fleet.slow}).close()
            assert all(failed(each.result()) for each in answers)
        fleet.check()
        fleet.wait_until_empty()
        other = servers.make_model(tmp_path / "other", seed=1)
        fleet.prefill.post("/update_weights_from_disk", {"model_path": str(other)})
        answer = servers.generate(fleet.router, servers.request(PROMPTS[2], 4))
        assert failed(answer), answer
        for server in (fleet.prefill, fleet.decode):
            server.post("/update_weights_from_disk", {"model_path": str(llama)})
        fleet.check()


def test_a_model_with_windows(tmp_path):
    fields = {"sliding_window": 40, "num_hidden_layers": 4, "query_pre_attn_scalar": 32}
    fields["hidden_act"] = "gelu_pytorch_tanh"  # Google's checkpoints have it, and SGLang reads it
    model = servers.make_model(tmp_path / "model", "gemma2", tie_word_embeddings=True, **fields)
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path, stack, model)
        fleet.check()
        fleet.check()
        counts = fleet.decode.metrics()
        whole = counts["pdkv_loaded_tokens_total"] * 4 * 2 * 4 * 32 * 4
        assert whole / 2 < counts["pdkv_pulled_bytes_total"] < whole * 0.8
        fleet.wait_until_empty()
