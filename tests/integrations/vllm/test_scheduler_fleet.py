"""Random chats over engines of both roles, under vLLM's real scheduler.

Two of the three caches are too small. The stand-in for the model checks every token and state that
it goes on from.
"""

import random

import pytest
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import standstill
from tests.integrations.vllm.modelless import request
from tests.integrations.vllm.test_scheduler_both import run_together
from tests.integrations.vllm.test_scheduler_hits import CACHES

pytestmark = pytest.mark.timeout(600)

PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
TURNS = 5


def chat(chance, engines):
    """Plays a client and its proxy. Yields whenever it waits for an engine."""

    def new_tokens():
        return [chance.randrange(1000, 9000) for _ in range(chance.randrange(3, 70))]

    def ask(tokens, parameters, max_tokens):
        engine = chance.choice(engines)
        asked = engine.add(request(tokens, parameters, max_tokens=max_tokens))
        leaves = chance.random() < 0.1
        while not asked.is_finished():
            yield
            if leaves and chance.random() < 0.3:
                engine.abort(asked)
        if leaves and asked.status == RequestStatus.FINISHED_ABORTED:
            return None, []
        assert asked.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return engine.parameters[asked.request_id], list(asked.output_token_ids)

    history, last_turn = [], None
    for _ in range(TURNS):
        if history and chance.random() < 0.3:
            history[chance.randrange(len(history))] += 1
        history += new_tokens()
        parameters, _ = yield from ask(history, (last_turn or {}) | PREFILL, 1)
        if parameters:
            last_turn, answer = yield from ask(history, parameters, chance.randrange(1, 20))
            history += answer


@pytest.mark.parametrize(("seed", "cache"), list(enumerate([None, *CACHES])))
def test_every_answer_is_right_and_every_block_comes_back(engine, monkeypatch, cache, seed):
    monkeypatch.setattr(standstill, "_PATIENCE", 0.1)
    chance = random.Random(seed)
    options = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
    small = 36 if cache else 18
    engines = [
        engine("both", groups=CACHES[cache]() if cache else None, num_blocks=blocks, **options)
        for blocks in (small, small, 400)
    ]
    chats = [chat(chance, engines) for _ in range(10)]

    def go_on():
        chats[:] = [each for each in chats if next(each, "ended") != "ended"]
        if chance.random() < 0.005:
            chance.choice(engines).scheduler.reset_connector_cache()
        return not (chats or any(each.scheduler.has_requests() for each in engines))

    run_together(engines, go_on)
    for each in engines:
        each.drain()
    assert sum(each.count("reuse_tickets[loaded]") for each in engines)
