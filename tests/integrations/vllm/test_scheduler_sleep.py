"""Sleep mode. While an engine sleeps, any touch of its cache or weights kills this process."""

import contextlib
import inspect
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.config import LoadConfig, LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm import versions
from pdkv.sim import Fault, inject
from tests.integrations.vllm import weight_workers
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.modelless import (
    LAYERS,
    TOKENS,
    cache_group,
    model_config,
    request,
    serve,
    state_group,
)
from tests.integrations.vllm.modelless_client import Client
from tests.integrations.vllm.modelless_sleep import Operator
from tests.integrations.vllm.pair import SETTINGS
from tests.integrations.vllm.siblings import beside
from tests.integrations.vllm.test_scheduler_reuse import (
    ANSWER,
    HISTORY,
    NEXT,
    QUESTION,
    outcomes,
    turn,
)
from tests.integrations.vllm.test_scheduler_updates import extension, load, needs_versions, transfer
from tests.integrations.vllm.test_scheduler_weights import computed, loads

pytestmark = pytest.mark.timeout(600)

MODES = ["abort", "wait", "keep"]
# Such an engine waits ten minutes for a silent peer, which is longer than any test waits.
PATIENT = {"on_failure": "fail", "policy": {"call_timeout": 30, "max_hold": 600}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("v1")
    shutil.copy(Path(model_config().model, "config.json"), path)
    weight_workers.write(path, 1)
    return str(path)


@pytest.fixture
def start(engine, keep, checkpoint):
    def started(role, *, in_process=False, **options):
        side = engine(role, model={"model": checkpoint, "enable_sleep_mode": True}, **options)
        side.config.weight_transfer_config = SimpleNamespace(backend="nccl")
        side.operator = keep(Operator(side, in_process=in_process))
        return side

    return started


@pytest.fixture
def prompt(start):
    return start("producer")


@pytest.fixture
def decode(start):
    return start("consumer")


def agent_of(side):
    return side._own._sides.agent


def is_asleep(side):
    try:
        agent_of(side).check_health()
    except pdkv.AgentSleepingError:
        return True
    return False


def shorten_grace(side):
    """It is the policy's `pull_timeout`, which must stay long for the pulls of a busy machine."""
    side._own._sides.sleep._grace = 0.1


@contextlib.contextmanager
def frozen(side):
    """The engine's desk answers nobody."""
    thawed = threading.Event()
    agent_of(side)._loop.post(thawed.wait)
    try:
        yield
    finally:
        thawed.set()


def name_of(side):
    return agent_of(side).stats()["weights"]


def test_engines_that_have_slept_serve_again_and_say_so_meanwhile(start):
    prompt, decode = start("producer", tp=3), start("consumer", pp=2)
    assert loads(prompt, decode, 1)
    for seed, sleepers in enumerate([[prompt], [decode], [prompt, decode]], start=2):
        for side in sleepers:
            side.operator.sleep()
            assert is_asleep(side) and agent_of(side).stats()["state"] == "sleeping"
        for side in sleepers:
            side.core.wake_up()
            assert not is_asleep(side)
        assert loads(prompt, decode, seed)


@pytest.mark.parametrize("in_process", [False, True], ids=["server", "in process"])
def test_engines_of_both_roles_sleep_with_offers_and_loads_open(start, in_process):
    one, other = start("both", in_process=in_process), start("both")
    unread = one.ticket(range(5000, 5100))
    waiting = one.add(request(TOKENS, other.ticket(TOKENS)))
    one.step()
    one.operator.sleep(mode="keep")
    assert computed(other, unread, range(5000, 5100)) == 100
    one.core.wake_up()
    serve(other, one)
    assert waiting.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert loads(one, other, 2) and loads(other, one, 3)


@pytest.mark.parametrize(
    "how", [{"mode": mode} for mode in MODES] + [{"level": 0}], ids=[*MODES, "level 0"]
)
def test_a_sleep_does_not_wait_for_offers_that_are_held_and_never_pulled(prompt, decode, how):
    if how not in ({"mode": "abort"}, {"mode": "keep"}):
        shorten_grace(prompt)
    held = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    prompt.operator.sleep(**how)
    assert prompt.scheduler.kv_cache_manager.usage == 0
    assert prompt.count("offers") == 1 and not prompt.scheduler.requests
    serve(prompt, decode)
    assert held.status == RequestStatus.FINISHED_LENGTH_CAPPED and decode.computed == 200


def test_a_sleep_that_waits_lets_its_last_requests_be_pulled(prompt, decode):
    running = prompt.add(request(TOKENS, {"do_remote_decode": True}, max_tokens=3))
    prompt.step()
    asleep = prompt.core.sleep(mode="wait")
    prompt.run_until(running.is_finished)
    prompt.step()
    assert computed(decode, prompt.parameters[running.request_id]) == 1
    prompt.operator.wait_for(asleep)
    assert is_asleep(prompt)


def test_a_reader_that_is_stuck_in_a_read_holds_up_no_sleep_and_keeps_nothing(start, decode):
    prompt = start("producer", policy=SETTINGS["policy"] | {"call_timeout": 1})
    assert loads(prompt, decode, 9)
    with inject(Fault("pull", pause=True)) as faults:
        decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(lambda: any(faults.fired))
        prompt.operator.sleep()
        prompt.core.wake_up()
    serve(prompt, decode)
    assert decode.computed == 1 + 200
    assert loads(prompt, decode, 2)


@pytest.mark.parametrize("linked", [False, True], ids=["new", "linked"])
def test_readers_of_a_sleeping_engine_fail_at_once_and_load_again_when_it_wakes(
    start, prompt, linked
):
    decode = start("consumer", **PATIENT)
    assert not linked or loads(prompt, decode, 9)
    prompts = [range(seed * 1000, seed * 1000 + 100) for seed in range(1, 6)]
    tickets = [prompt.ticket(tokens) for tokens in prompts]
    prompt.operator.sleep()
    for tokens, ticket in zip(prompts, tickets, strict=True):
        late = decode.add(request(tokens, ticket))
        decode.drain()
        assert late.status == RequestStatus.FINISHED_ERROR
    prompt.core.wake_up()
    assert loads(prompt, decode, 6)


def hybrid():
    return [cache_group(LAYERS[:1]), state_group(LAYERS[1:], prefix_caching=True)]


@pytest.mark.parametrize("groups", [lambda: None, hybrid], ids=["attention", "state"])
@pytest.mark.parametrize("stage", ["queued", "reading", "loaded", "running"])
def test_a_request_that_is_kept_through_a_sleep_is_computed_after_it(start, stage, groups):
    prompt = start("producer", groups=groups())
    decode = start("consumer", groups=groups(), on_failure="fail")
    with inject(Fault("pull", delay=0.2 if stage == "reading" else 0.001)) as faults:
        kept = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        reached = {
            "queued": lambda: True,
            "reading": lambda: any(faults.fired),
            "loaded": lambda: decode.loads_ended,
            "running": lambda: kept.num_output_tokens,
        }
        decode.run_until(reached[stage])
        decode.operator.sleep(mode="keep")
    assert decode.scheduler.kv_cache_manager.usage == 0
    prompt.drain()  # it has its ticket back
    before = decode.computed
    decode.core.wake_up()
    decode.drain()
    assert kept.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert decode.computed - before == 200
    assert loads(prompt, decode, 2)


@pytest.mark.parametrize("mode", MODES)
def test_a_sleep_does_not_wait_for_a_load_from_a_silent_engine(start, prompt, mode):
    decode = start("consumer", local_prefill=False, on_failure="fail", policy={})
    shorten_grace(decode)
    ticket = prompt.ticket(TOKENS)
    with frozen(prompt):
        loading = decode.add(request(TOKENS, ticket))
        decode.step()
        assert loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        decode.operator.sleep(mode=mode)
    decode.core.wake_up()
    decode.drain()
    prompt.drain()
    ended = RequestStatus.FINISHED_ABORTED if mode == "abort" else RequestStatus.FINISHED_ERROR
    assert loading.status == ended and decode.computed == 0


def test_a_ticket_that_is_delivered_after_a_sleep_is_not_loaded_into_old_blocks(
    prompt, decode, keep
):
    client = Client(keep(Proxy()), decode, TOKENS)
    decode.step()
    assert client.decoding[0].status == RequestStatus.WAITING_FOR_REMOTE_KVS
    decode.operator.sleep(mode="keep")
    decode.core.wake_up()
    client.relay(prompt)
    assert client.finish(prompt) == {RequestStatus.FINISHED_LENGTH_CAPPED}
    assert decode.computed == 200 and decode.count("loaded_tokens") == 0


def test_a_prefill_that_is_kept_through_a_sleep_gets_its_ticket(prompt, decode):
    kept = prompt.add(request(TOKENS, {"do_remote_decode": True}, max_tokens=2))
    prompt.step()
    prompt.operator.sleep(mode="keep")
    prompt.core.wake_up()
    prompt.run_until(kept.is_finished)
    ticket = prompt.parameters[kept.request_id]
    assert computed(decode, ticket) == (1 if versions.preempted_kv_is_sound() else 200)


def test_a_ticket_that_comes_to_a_sleeping_engine_is_given_back(prompt, decode):
    decode.operator.sleep()
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    prompt.drain()
    decode.core.wake_up()
    decode.drain()
    assert decode.computed == 200


def test_repeated_and_partial_calls_are_harmless(prompt, decode):
    shorten_grace(decode)
    decode.core.wake_up()
    kept = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    decode.step()
    for mode in ("keep", "wait", "keep"):
        decode.operator.sleep(mode=mode)
    decode.core.collective_rpc(lambda worker: worker.rank)  # pdkv must not sample the weights
    for tags in (["scheduling"], ["weights"], ["weights"], ["unknown"]):
        decode.core.wake_up(tags)
        decode.step()  # 0.23 has resumed by now
        assert is_asleep(decode) and not decode.computed
    decode.core.wake_up(["kv_cache"])
    decode.core.wake_up()
    serve(prompt, decode)
    assert kept.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert loads(prompt, decode, 2)


def test_a_wake_that_fails_in_pdkv_can_be_repeated(prompt, decode):
    decode.operator.sleep()
    with inject(Fault("init", pdkv.Status.FAILED)), pytest.raises(pdkv.PdkvError):
        decode.core.wake_up()
    assert is_asleep(decode)
    decode.core.wake_up()
    assert loads(prompt, decode, 1)


def test_a_trainer_may_send_the_rpcs_to_the_workers_itself(prompt, decode):
    revoked = prompt.ticket(TOKENS)
    prompt.core.collective_rpc("sleep", kwargs={"level": 1})
    assert is_asleep(prompt) and computed(decode, revoked) == 200
    prompt.drain()
    assert prompt.core.reset_prefix_cache()
    for tags in (["kv_cache"], ["weights"]):
        assert is_asleep(prompt)
        prompt.core.collective_rpc("wake_up", args=(tags,))
    assert loads(prompt, decode, 2)


def test_a_pause_that_clears_the_cache_takes_back_the_blocks_of_loads(prompt, decode):
    kept = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    decode.step()
    decode.operator.wait_for(decode.core.pause_scheduler("keep"))
    assert not is_asleep(decode)
    decode.core.resume_scheduler()
    serve(prompt, decode)
    assert kept.status == RequestStatus.FINISHED_LENGTH_CAPPED and decode.computed == 200


@pytest.mark.skipif(not hasattr(EngineCore, "release_kv_cache_memory"), reason="0.23 lacks it")
def test_the_cache_alone_can_be_released(prompt, decode):
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    decode.step()
    decode.operator.wait_for(decode.core.pause_scheduler("keep", clear_cache=False))
    decode.core.release_kv_cache_memory()
    assert is_asleep(decode)
    decode.core.wake_up(["kv_cache"])
    serve(prompt, decode)
    assert decode.computed == 200 and loads(prompt, decode, 2)


@pytest.mark.skipif(
    "reset_connector" not in inspect.signature(EngineCore.sleep).parameters, reason="from 0.35 on"
)
def test_a_sleep_that_spares_other_connectors_caches_still_ends_pdkv_s_transfers(prompt, decode):
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    decode.operator.sleep(mode="keep", reset_connector=False)
    prompt.drain()


def test_an_engine_sleeps_beside_another_connector(start):
    prompt, decode = start("producer", siblings=beside()), start("consumer", siblings=beside())
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    decode.step()
    for side in (prompt, decode):
        side.operator.sleep(mode="keep")
        side.core.wake_up()
    serve(prompt, decode)
    assert decode.computed == 200 and loads(prompt, decode, 2)


# The weights


def retrain(side, update):
    """As a trainer does: the weights wake first, and the cache once they are loaded."""
    side.operator.sleep(level=2)
    side.core.wake_up(["weights"])
    update(side)
    side.core.wake_up(["kv_cache"])


UPDATES = {
    "a transfer": lambda version: lambda side: transfer(side, load(version)),
    "an extension": lambda version: lambda side: extension(side, load(version)),
}


@pytest.mark.parametrize("way", UPDATES)
@pytest.mark.parametrize("settings", [{}, {"weights": "v1"}], ids=["sampled", "named"])
def test_weights_that_are_dropped_and_loaded_again_get_their_old_name(start, way, settings):
    prompt, decode = start("producer", tp=3, **settings), start("consumer", **settings)
    retrain(prompt, UPDATES[way](1))
    assert name_of(prompt) == name_of(decode) and loads(prompt, decode, 1)


@pytest.mark.parametrize("way", UPDATES)
def test_new_weights_match_only_the_same(prompt, decode, way):
    retrain(prompt, UPDATES[way](2))
    prompt.weights = 2
    assert not loads(prompt, decode, 1)
    UPDATES[way](2)(decode)
    decode.weights = 2
    assert loads(prompt, decode, 2)


def test_weights_with_no_name_are_an_error_only_once_all_is_awake(prompt, caplog):
    retrain(prompt, UPDATES["a transfer"](2))
    assert "until the weights have a name" not in caplog.text
    retrain(prompt, GARBAGE["some of the new"])
    assert caplog.text.count("until the weights have a name") == 1


def half_of_a_parameter(model):
    """As when one of the tensors that are fused into a parameter is missing."""
    load(1)(model)
    model.last.weight.data[32:] = 9


GARBAGE = {
    "nothing": lambda side: None,
    "some of the old": lambda side: extension(side, load(1, "first.weight")),
    "some of the new": lambda side: extension(side, load(2, "first.weight")),
    "half of a parameter": lambda side: transfer(side, half_of_a_parameter),
}


@pytest.mark.parametrize("loaded", GARBAGE)
def test_garbage_has_no_name_until_it_is_replaced(start, loaded):
    prompt, decode = start("producer", weights="v1"), start("consumer", weights="v1")
    for side in (prompt, decode):
        retrain(side, GARBAGE[loaded])
        side.operator.sleep(level=1)  # which keeps the garbage as it is
        side.core.wake_up()
        assert name_of(side).startswith("unknown")
    assert not loads(prompt, decode, 1)
    for side in (prompt, decode):
        extension(side, load(1))
    assert name_of(prompt) == "v1" and loads(prompt, decode, 2)


def test_a_second_sleep_drops_what_was_loaded_after_the_first(prompt):
    retrain(prompt, lambda side: extension(side, load(2, "first.weight")))
    retrain(prompt, lambda side: extension(side, load(2, "last.weight")))
    assert name_of(prompt).startswith("unknown")


def copy_in(model):
    for parameter in model.parameters():
        parameter.data.fill_(2)


@needs_versions
def test_a_version_names_what_a_trainer_has_copied_in_but_not_the_garbage_before(prompt, decode):
    for side in (prompt, decode):
        side.operator.sleep(level=2)
        side.core.set_weight_version("early")
        side.core.wake_up()
    assert not loads(prompt, decode, 1)
    for side in (prompt, decode):
        extension(side, copy_in)
        side.core.set_weight_version("v2")
    assert loads(prompt, decode, 2)
    retrain(prompt, lambda side: None)
    assert not loads(prompt, decode, 3)


def test_engines_that_start_with_dummy_weights_match_once_a_trainer_has_filled_them(
    start, monkeypatch
):
    made = LoadConfig.__init__
    monkeypatch.setattr(LoadConfig, "__init__", lambda self: made(self, load_format="dummy"))
    prompt, decode = start("producer"), start("consumer")
    assert prompt.config.load_config.load_format == "dummy"
    retrain(prompt, lambda side: None)
    assert not loads(prompt, decode, 1)
    for side in (prompt, decode):
        retrain(side, UPDATES["a transfer"](2))
    assert loads(prompt, decode, 2)


@pytest.mark.skipif(versions.since(0, 35), reason="its sleep keeps the adapters")
def test_an_adapter_that_was_dropped_with_the_weights_has_no_name_until_it_is_loaded_again(
    prompt, decode, checkpoint
):
    tuned = {"lora_request": LoRARequest("tuned", 1, checkpoint)}
    for side in (prompt, decode):
        side.adapters[1] = "values"
    assert loads(prompt, decode, 1, tuned, tuned)
    prompt.config.lora_config = LoRAConfig()
    prompt.core.model_executor.workers[0].model_runner.lora_manager.list_adapters = lambda: {1}
    retrain(prompt, UPDATES["a transfer"](1))
    assert loads(prompt, decode, 2) and not loads(prompt, decode, 3, tuned, tuned)
    prompt.core.remove_lora(1)
    assert loads(prompt, decode, 4, tuned, tuned)


# Chats

CHATS = {"bidirectional_kv_xfer": True, "num_blocks": 80, "on_failure": "fail"}


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("roles", [("producer", "consumer"), ("both", "both")], ids=["own", "both"])
def test_a_chat_goes_on_after_a_sleep_has_ended_what_was_kept(start, roles, level):
    prompt, decode = (start(role, prefix_caching=False, **CHATS) for role in roles)
    last_turn, _ = turn(prompt, decode, QUESTION)
    for side in (prompt, decode):
        if level == 1:
            side.operator.sleep()
            side.core.wake_up()
        else:
            retrain(side, UPDATES["a transfer"](1))
    second = HISTORY + NEXT
    last_turn, tokens_run = turn(prompt, decode, second, last_turn)
    assert tokens_run == len(second) and decode.count("kept_ended[revoked]") == 1
    assert turn(prompt, decode, second + ANSWER + NEXT, last_turn)[1] == len(NEXT) + 1
    assert outcomes(prompt) == {"missed": 1, "loaded": 1}


@pytest.mark.parametrize("sleeper", ["prompt", "decode"])
def test_a_prefill_that_reads_a_kept_turn_as_an_engine_sleeps_is_computed(start, sleeper):
    prompt = start("producer", prefix_caching=False, **CHATS)
    decode = start("consumer", policy=SETTINGS["policy"] | {"call_timeout": 1}, **CHATS)
    last_turn, _ = turn(prompt, decode, QUESTION)
    side = prompt if sleeper == "prompt" else decode
    fault = Fault("pull", delay=0.2) if side is prompt else Fault("pull", pause=True)
    before = prompt.computed
    with inject(fault) as faults:
        asked = prompt.add(request(HISTORY + NEXT, last_turn, max_tokens=1))
        prompt.run_until(lambda: any(faults.fired))
        side.operator.sleep(mode="keep")
        side.core.wake_up()
    prompt.run_until(asked.is_finished)
    assert prompt.computed - before == len(HISTORY + NEXT) and outcomes(prompt) == {"failed": 1}
    assert computed(decode, prompt.parameters[asked.request_id], HISTORY + NEXT) == 1
    prompt.drain()
