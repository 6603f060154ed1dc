"""Only KV that this engine would have computed is loaded: weights, adapters, resets and updates."""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.config import LoRAConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm.identity import Identity
from pdkv.sim import Fault, inject
from tests.integrations.vllm.modelless import TOKENS, image, model_config, request, serve
from tests.integrations.vllm.pair import BLOCK, eventually
from tests.integrations.vllm.weight_workers import tensors

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def files(tmp_path):
    """`files(name, weights)` makes a directory with a checkpoint or an adapter."""

    def make(name, weights, **config):
        directory = tmp_path / name
        directory.mkdir(exist_ok=True)
        stored = json.loads(Path(model_config().model, "config.json").read_text())
        (directory / "config.json").write_text(json.dumps(stored | config))
        (directory / "model.safetensors").write_text(weights)
        return str(directory)

    return make


def computed(decode, ticket, tokens=TOKENS, **more):
    """How many of the prompt's tokens the engine computes. The model checks all of their KV."""
    before, asking = decode.computed, decode.add(request(tokens, ticket, **more))
    decode.drain()
    assert asking.status == RequestStatus.FINISHED_LENGTH_CAPPED
    return decode.computed - before


def loads(prompt, decode, seed, there=None, here=None):
    tokens = range(seed * 1000, seed * 1000 + 100)
    return computed(decode, prompt.ticket(tokens, **there or {}), tokens, **here or {}) == 1


def test_other_files_under_one_served_name_are_refused(engine, files, caplog):
    prompt = engine("producer", model={"model": files("v1", "1")})
    decode = engine("consumer", model={"model": files("v2", "2")}, on_failure="fail")
    decode.weights = 2
    ticket = prompt.ticket(TOKENS)
    assert computed(decode, ticket) == 200 and "'weights' differs" in caplog.text
    assert computed(engine("consumer", model={"model": files("copy", "1")}), ticket) == 1


def test_the_prompt_side_refuses_when_a_proxy_has_dropped_the_hint(engine, caplog):
    prompt, decode = engine("producer", weights="v1"), engine("consumer", weights="v2")
    decode.weights = 2
    ticket = prompt.ticket(TOKENS)
    del ticket["pdkv"]["identity"]
    assert computed(decode, ticket) == 200
    eventually(lambda: "'weights' differs: 'v1' in the offer, 'v2' in the pull" in caplog.text)


def test_a_name_replaces_the_sample(engine, files):
    prompt = engine("producer", model={"model": files("one", "whole")}, weights="v1")
    decode = engine("consumer", model={"model": files("two", "in shards")}, weights="v1")
    assert loads(prompt, decode, 1)


def test_weights_that_cannot_be_read_move_only_under_a_name(engine, caplog):
    remote = {"model": {"model_weights": "s3://models/latest"}}
    assert not loads(engine("producer", **remote), engine("consumer", **remote), 1)
    assert "no KV is moved until the weights have a name" in caplog.text
    named = remote | {"weights": "v1"}
    assert loads(engine("producer", **named), engine("consumer", **named), 2)


def test_engines_that_differ_in_served_name_and_revision_link(engine, prompt):
    other = {"served_model_name": "decode", "revision": "a later commit with the same weights"}
    assert loads(prompt, engine("consumer", model=other), 1)


def test_a_model_s_name_on_the_hub_stands_for_its_files(engine, prompt):
    snapshot = Path(model_config().model)
    name = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
    assert loads(prompt, engine("consumer", model={"model": name}), 1)


def long_rope(max_model_len):
    text = copy.copy(model_config().hf_text_config)
    text.rope_parameters = {"rope_type": "longrope", "original_max_position_embeddings": 600}
    return {"hf_text_config": text, "max_model_len": max_model_len}


def dynamic_rope(length, layer_type=None):
    text = copy.copy(model_config().hf_text_config)
    text.rope_parameters = {"rope_type": "dynamic", "factor": 2.0}
    if layer_type:
        text.rope_parameters = {layer_type: text.rope_parameters}
    text.max_position_embeddings = length
    return {"hf_text_config": text}


@pytest.mark.parametrize(
    ("there", "here", "part"),
    [
        ({}, {"hf_overrides": {"rms_norm_eps": 0.1}}, "hf_overrides"),
        ({}, {"code_revision": "b"}, "model_code"),
        (long_rope(512), long_rope(1024), "rope_length"),
        (long_rope(512), long_rope(600), None),
        (dynamic_rope(512), dynamic_rope(1024), "rope_length"),
        (dynamic_rope(512, "full_attention"), dynamic_rope(1024, "full_attention"), "rope_length"),
        ({}, {"hf_overrides": {"hidden_act": "silu", "max_position_embeddings": 9000}}, None),
        ({}, {"max_model_len": 400, "seed": 5, "enforce_eager": True}, None),
    ],
)
def test_an_option_is_bound_only_if_it_changes_the_kv(engine, caplog, there, here, part):
    assert loads(engine("producer", model=there), engine("consumer", model=here), 1) == (not part)
    assert caplog.text.count(" differs") == caplog.text.count(f"'{part}' differs") == bool(part)


def test_an_edited_configuration_is_refused(engine, files, caplog):
    prompt = engine("producer", model={"model": files("a", "1")})
    harmless = engine("consumer", model={"model": files("b", "1", transformers_version="9")})
    edited = engine("consumer", model={"model": files("c", "1", rms_norm_eps=0.1)})
    assert loads(prompt, harmless, 1) and not loads(prompt, edited, 2)
    assert "'config.json' differs" in caplog.text


def test_the_processing_of_media_is_bound_for_requests_that_have_some(engine, prompt, caplog):
    media = MultiModalConfig(mm_processor_kwargs={"do_normalize": False})
    decode = engine("consumer", late={"multimodal_config": media})
    assert not loads(prompt, decode, 1, image("cat"), image("unnormalised", identifier="cat"))
    assert "'media_processing' differs" in caplog.text and loads(prompt, decode, 2)


def differences(engine, asked, there, here):
    """The parts that differ between two engines with these fields in their configuration."""

    def identity(fields):
        config = copy.copy(engine.config)
        vars(config).update(fields)
        return Identity(config, pdkv.Settings.load(), engine.scheduler).of(asked)

    there, here = identity(there), identity(here)
    return [part for part in there.keys() & here.keys() if there[part] != here[part]]


@pytest.mark.parametrize(("weights", "parts"), [("1", []), ("2", ["draft_weights"]), (None, [])])
def test_a_draft_s_files_are_compared_if_both_sides_have_one(prompt, files, weights, parts):
    def drafting(name, weights):
        draft = SimpleNamespace(model=files(name, weights), model_weights="", revision=None)
        return {"speculative_config": SimpleNamespace(draft_model_config=draft)}

    here = drafting("here", weights) if weights else {}
    assert differences(prompt, request(TOKENS), drafting("there", "1"), here) == parts


def test_the_modules_that_an_adapter_applies_to_are_bound_for_its_requests(prompt, files):
    there, here = (
        {"lora_config": SimpleNamespace(target_modules=[name])} for name in ("k_proj", "v_proj")
    )
    tuned = request(TOKENS, lora_request=LoRARequest("tuned", 1, files("a", "a")))
    assert differences(prompt, tuned, there, here) == ["adapter_options"]
    assert differences(prompt, request(TOKENS), there, here) == []


def load_adapter(engine, path, number=1, **more):
    adapter = LoRARequest("tuned", number, path, **more)
    engine.core.add_lora(adapter)
    engine.adapters[number] = Path(path, "model.safetensors").read_text()
    return {"lora_request": adapter}


@pytest.mark.parametrize("path", ["new", "old"])
@pytest.mark.parametrize("how", [{"number": 2}, {"load_inplace": True}], ids=["anew", "in place"])
def test_an_adapter_that_is_reloaded_under_its_name(prompt, decode, files, caplog, how, path):
    there, here = load_adapter(prompt, files("there", "a")), load_adapter(decode, files("old", "a"))
    assert loads(prompt, decode, 1, there, here)
    here = load_adapter(decode, files(path, "bb"), **how)
    assert not loads(prompt, decode, 2, there, here) and "'adapter' differs" in caplog.text
    assert loads(prompt, decode, 3, load_adapter(prompt, files("next", "bb"), **how), here)


def test_a_reload_in_place_reaches_the_tickets_that_wait_for_that_adapter(prompt, decode, files):
    there, here = load_adapter(prompt, files("a", "a")), load_adapter(decode, files("a", "a"))
    plain = range(5000, 5100)
    tuned = request(TOKENS, prompt.ticket(TOKENS, **there), **here)
    decode.add(tuned, request(plain, prompt.ticket(plain)))
    load_adapter(decode, files("b", "b"), load_inplace=True)
    serve(prompt, decode)
    assert decode.computed == 200 + 1


@pytest.mark.parametrize("how", [{"number": 2}, {"load_inplace": True}], ids=["anew", "in place"])
def test_blocks_that_were_cached_for_an_adapter_s_old_values_are_not_hit(
    prompt, decode, files, how
):
    there, here = load_adapter(prompt, files("a", "a")), load_adapter(decode, files("a", "a"))
    assert loads(prompt, decode, 1, there, here)
    path = files("a", "bb")
    there, here = load_adapter(prompt, path, **how), load_adapter(decode, path, **how)
    assert loads(prompt, decode, 1, there, here) and prompt.computed == 2 * 100


def test_a_prefill_whose_adapter_is_reloaded_by_its_own_steps_is_not_offered(prompt, files):
    tuned = load_adapter(prompt, files("a", "a"), load_inplace=True)
    running = prompt.add(request(TOKENS, {"do_remote_decode": True}, max_tokens=2, **tuned))
    prompt.step()
    files("a", "bb")
    prompt.run_until(running.is_finished)
    assert prompt.parameters[running.request_id] is None


def test_an_adapter_that_is_removed_may_come_back_with_other_values(prompt, decode, files):
    load_adapter(decode, files("old", "a"))
    decode.core.remove_lora(1)
    path = files("new", "bb")
    assert loads(prompt, decode, 1, load_adapter(prompt, path), load_adapter(decode, path))


def test_an_adapter_that_an_rpc_loads_moves_only_under_a_later_name(engine, files, tmp_path):
    (name := tmp_path / "name").write_text("v1")
    prompt, decode = engine("producer", weights_file=name), engine("consumer", weights_file=name)
    tuned = [load_adapter(side, files("a", "a")) for side in (prompt, decode)]
    for side in (prompt, decode):
        side.config.lora_config = LoRAConfig()
        pushed = tuned[0]["lora_request"]
        side.core.collective_rpc(
            lambda worker, adapter: worker.model_runner.lora_manager.add_adapter(adapter),
            args=(pushed,),
        )
    assert not loads(prompt, decode, 1, *tuned) and loads(prompt, decode, 2)
    name.write_text("v2")
    assert loads(prompt, decode, 3, *tuned)


def test_an_adapter_is_known_by_the_files_that_were_loaded(prompt, decode, files):
    there, here = load_adapter(prompt, files("a", "a")), load_adapter(decode, files("b", "a"))
    shutil.rmtree(here["lora_request"].lora_path)
    assert loads(prompt, decode, 1, there, here)
    files("b", "bb")  # and not loaded
    assert not loads(prompt, decode, 2, load_adapter(prompt, files("c", "bb"), 2), here)


@pytest.mark.parametrize("arrives", ["before", "after"])
def test_a_ticket_at_a_paused_and_reset_engine_is_given_back(engine, prompt, arrives):
    decode = engine("consumer", on_failure="fail")
    waiting = request(TOKENS, prompt.ticket(TOKENS))
    if arrives == "before":
        decode.add(waiting)
    decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    assert decode.scheduler.reset_prefix_cache(reset_connector=True)
    if arrives == "after":
        decode.add(waiting)
    prompt.drain()  # which is what the prompt engine's own pause waits for
    assert prompt.count("offers_released[discarded]") == 1
    prompt.weights = decode.weights = 2
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    serve(prompt, decode)
    assert decode.computed == 200 and loads(prompt, decode, 2)


def test_a_reset_of_a_running_engine_spoils_no_later_ticket(prompt, decode):
    assert decode.scheduler.reset_prefix_cache(reset_connector=True) and loads(prompt, decode, 1)


@pytest.mark.parametrize("hit", [0, 2 * BLOCK])
@pytest.mark.parametrize("ended", [False, True])
def test_a_load_from_before_a_reset_is_neither_used_nor_cached(engine, prompt, ended, hit):
    decode = engine("consumer", on_failure="fail")
    decode.weights = 2
    computed(decode, None, TOKENS[: hit + 1])
    with inject(Fault("pull", pause=True)) as faults:
        loading = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(lambda: any(faults.fired))
        if not ended:
            decode.scheduler.reset_prefix_cache(reset_connector=True)
    if ended:
        decode.run_until(lambda: decode.loads_ended)
        decode.scheduler.reset_prefix_cache(reset_connector=True)
    serve(prompt, decode)
    assert loading.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert decode.computed == 1 + 200
    assert computed(decode, None) == 200 % BLOCK


def test_a_reset_on_the_prompt_side_ends_its_offers_and_those_in_the_making(prompt, decode):
    ticket = prompt.ticket(TOKENS)
    running = prompt.add(request(range(5000, 5100), {"do_remote_decode": True}, max_tokens=2))
    prompt.step()
    prompt.scheduler.reset_prefix_cache(reset_connector=True)
    prompt.drain()
    assert prompt.parameters[running.request_id] is None
    assert computed(decode, ticket) == 200 and loads(prompt, decode, 2)


@pytest.mark.parametrize("way", ["file", "version", "update"])
def test_new_weights_count_on_each_side_as_it_gets_them(engine, tmp_path, way):
    def start(role):
        (tmp_path / role).write_text("v1")
        return engine(role, **{"weights_file": tmp_path / role} if way == "file" else {})

    def update(side, role):
        side.weights = 2
        if way == "file":
            (tmp_path / role).write_text("v2")
        elif way == "update":
            side.core.collective_rpc(lambda worker: worker.model.load_weights(tensors(2).items()))
        elif hasattr(side.core, "set_weight_version"):
            side.core.set_weight_version("v2")
        else:
            pytest.skip("this release of vLLM has no version for its weights")

    prompt, decode = start("producer"), start("consumer")
    assert loads(prompt, decode, 2)
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    update(decode, "consumer")
    decode.drain()
    assert decode.computed == 1 + 200 and not loads(prompt, decode, 3)
    update(prompt, "producer")
    prompt.drain()  # the offer that was refused is revoked
    assert prompt.count("offers_released[revoked]") == 1 and loads(prompt, decode, 4)


def test_nothing_is_loaded_while_the_name_s_file_is_gone(engine, tmp_path):
    name = tmp_path / "name"
    with pytest.raises(pdkv.InvalidArgumentError, match="weights_file"):
        engine("consumer", weights_file=name)
    name.write_text("v1")
    prompt, decode = engine("producer", weights_file=name), engine("consumer", weights_file=name)
    name.unlink()
    assert not loads(prompt, decode, 1)
    name.write_text("v1")
    assert loads(prompt, decode, 2)
