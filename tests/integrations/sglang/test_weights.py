"""Real servers move KV only while they hold the same weights. One pair serves every case.

The right answers come from transformers.
"""

import base64
import contextlib
import json
import pickle
import shutil
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sglang.srt.utils import init_custom_process_group
from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

from scripts import sglang_servers as servers
from tests.integrations.sglang.test_servers import PROMPTS, Fleet, failed

pytestmark = pytest.mark.timeout(1800)

PROMPT, NEW_TOKENS = PROMPTS[2], 8
ROOMS = count(1000)
K_PROJ = "model.layers.0.self_attn.k_proj.weight"
ADAPTED = [f"model.layers.{layer}.self_attn.{each}_proj" for layer in (0, 1) for each in "qkv"]
LORA = {"peft_type": "LORA", "r": 8, "lora_alpha": 8}
LORA["target_modules"] = ["q_proj", "k_proj", "v_proj"]


class Checkpoint:
    def __init__(self, directory, seed):
        self.path = servers.make_model(directory, seed=seed)
        self.tensors = load_file(directory / "model.safetensors")
        self.answer = self.answer_with({})

    def answer_with(self, changed, begun=()):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.path)
        model.load_state_dict(self.tensors | changed)
        tokens = [*PROMPT, *begun]
        for _ in range(NEW_TOKENS - len(begun)):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        return tokens[len(PROMPT) :]


class Adapter:
    def __init__(self, directory, seed, base):
        generator = torch.Generator().manual_seed(seed)
        self.path, self.tensors, merged = directory, {}, {}
        for module in ADAPTED:
            a, b = (torch.randn(shape, generator=generator) / 4 for shape in [(8, 128), (128, 8)])
            self.tensors[f"base_model.model.{module}.lora_A.weight"] = a
            self.tensors[f"base_model.model.{module}.lora_B.weight"] = b
            merged[f"{module}.weight"] = base.tensors[f"{module}.weight"] + b @ a
        save_file(self.tensors, directory / "adapter_model.safetensors")
        (directory / "adapter_config.json").write_text(json.dumps(LORA))
        self.answer = base.answer_with(merged)
        assert self.answer != base.answer


@pytest.fixture(scope="module")
def v1(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("v1"), 1)


@pytest.fixture(scope="module")
def v2(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("v2"), 2)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, v1):
    return [Adapter(tmp_path_factory.mktemp("adapter"), seed, v1) for seed in (1, 2)]


@pytest.fixture(scope="module")
def started(tmp_path_factory, v1, adapters):
    """The two have different served names, and only the prefill server starts with an adapter."""
    lora = ["--enable-lora", "--lora-backend", "torch_native", "--max-lora-rank", 8]
    lora += ["--lora-target-modules", *LORA["target_modules"]]
    prefill = [*lora, "--served-model-name", "there", "--lora-paths", f"first={adapters[0].path}"]
    decode = [*lora, "--served-model-name", "here", "--disaggregation-decode-enable-radix-cache"]
    options = {"prefill": {"arguments": prefill}, "decode": {"arguments": decode}}
    with contextlib.ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("pair"), stack, v1.path, [], **options)


@pytest.fixture
def fleet(started, v1):
    """With the first checkpoint, whose KV for the prompt is in both prefix caches."""
    for server in both(started):
        reload(server, v1)
    assert answer(started) == v1.answer
    return started


def both(fleet):
    return fleet.prefill, fleet.decode


def tell(server, path, **body):
    server.open(path, body).close()


def reload(server, checkpoint, **more):
    tell(server, "/update_weights_from_disk", model_path=str(checkpoint.path), **more)


def answer(fleet, there=None, here=None):
    """The decode server's tokens, or its error. It is asked as the router would ask it."""
    room = {"bootstrap_host": servers.HOST, "bootstrap_port": fleet.prefill.ports[1]}
    body = servers.request(PROMPT, NEW_TOKENS, bootstrap_room=next(ROOMS), **room)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(servers.generate, fleet.prefill, body | (there or {}))
        got = servers.generate(fleet.decode, body | (here or {}))
    return got.get("error") or got["output_ids"]


def serialised(value):
    return [base64.b64encode(pickle.dumps(value)).decode()]


@contextlib.contextmanager
def session(server):
    tell(server, "/begin_weight_update")
    yield
    tell(server, "/end_weight_update")


def push(server, tensors, load_format=None, **more):
    """In two buckets."""
    pairs = list(tensors.items())
    with session(server):
        for bucket in filter(None, (pairs[::2], pairs[1::2])):
            if load_format == "flattened_bucket":
                flat = FlattenedTensorBucket(named_tensors=bucket)
                bucket = {"flattened_tensor": flat.flattened_tensor, "metadata": flat.metadata}
            body = {"serialized_named_tensors": serialised(bucket), "load_format": load_format}
            tell(server, "/update_weights_from_tensor", **body, **more)


def broadcast(server, tensors):
    port = servers.free_port()
    group = {"group_name": f"trainer-{port}", "world_size": 2, "backend": "gloo"}
    where = {"master_address": servers.HOST, "master_port": port, "rank_offset": 1}
    described = {"names": list(tensors), "dtypes": ["float32"] * len(tensors)}
    described["shapes"] = [list(each.shape) for each in tensors.values()]
    with ThreadPoolExecutor(1) as threads:
        joined = threads.submit(tell, server, "/init_weights_update_group", **group, **where)
        ours = init_custom_process_group(
            init_method=f"tcp://{servers.HOST}:{port}", rank=0, **group
        )
        joined.result()
        with session(server):
            path, name = "/update_weights_from_distributed", group["group_name"]
            loaded = threads.submit(tell, server, path, group_name=name, **described)
            for tensor in tensors.values():
                ours.broadcast([tensor]).wait()
            loaded.result()


def test_an_update_from_disk_on_one_side_stops_the_kv_until_the_other_follows(fleet, v2):
    reload(fleet.prefill, v2)
    assert "'weights' differs" in answer(fleet)
    assert failed(servers.generate(fleet.router, servers.request(PROMPT, NEW_TOKENS)))
    reload(fleet.decode, v2)
    routed = servers.generate(fleet.router, servers.request(PROMPT, NEW_TOKENS))
    assert routed["output_ids"] == v2.answer


def test_equally_many_updates_to_different_weights_do_not_match(fleet, v1, v2):
    reload(fleet.prefill, v2, weight_version="2")
    reload(fleet.decode, v1, weight_version="2")
    assert "'weights' differs" in answer(fleet)


@pytest.mark.parametrize("how", [None, "flattened_bucket", "distributed"])
def test_weights_that_a_trainer_pushes_equal_the_same_weights_from_disk(fleet, v2, how):
    if how == "distributed":
        broadcast(fleet.prefill, v2.tensors)
    else:
        push(fleet.prefill, v2.tensors, how)
    assert "'weights' differs" in answer(fleet)
    reload(fleet.decode, v2)
    assert answer(fleet) == v2.answer


def test_an_update_of_one_tensor_is_seen(fleet, v1, v2):
    changed = {K_PROJ: v2.tensors[K_PROJ]}
    push(fleet.decode, changed)
    assert "'weights' differs" in answer(fleet)
    push(fleet.prefill, changed)
    assert answer(fleet) == v1.answer_with(changed) != v1.answer


def test_prefixes_from_before_an_update_are_not_used_even_if_they_are_not_flushed(fleet, v2):
    def skipped():
        return fleet.decode.metrics()["pdkv_skipped_tokens_total"]

    for server in both(fleet):
        reload(server, v2, flush_cache=False)
    before = skipped()
    assert answer(fleet) == v2.answer and skipped() == before
    assert answer(fleet) == v2.answer and skipped() > before


def test_weights_that_are_written_directly_move_nothing_until_they_have_a_version(fleet, v1):
    changed = {"model.norm.weight": -v1.tensors["model.norm.weight"]}
    changed["model.layers.0.input_layernorm.weight"] = torch.full((128,), 0.5)
    push(fleet.prefill, changed, "direct", weight_version="5")
    push(fleet.decode, changed, "direct")
    assert "'weights' differs" in answer(fleet)
    assert "no KV is moved until the weights have a name" in fleet.decode.log.read_text()
    tell(fleet.decode, "/update_weight_version", new_version="5")
    assert answer(fleet) == v1.answer_with(changed) != v1.answer
    push(fleet.prefill, {"model.norm.weight": v1.tensors["model.norm.weight"]}, "direct")
    assert "'weights' differs" in answer(fleet)


def test_a_session_that_loads_nothing_may_have_written_anything(fleet):
    with session(fleet.prefill):
        assert "in an update" in answer(fleet)
    assert "unknown" in answer(fleet)


def test_weights_that_the_checker_has_scrambled_move_nothing(fleet):
    for server in both(fleet):
        tell(server, "/weights_checker", action="reset_tensors")
    assert "'weights' differs" in answer(fleet)


def test_an_update_that_fails_and_is_rolled_back_changes_nothing(fleet, v1, v2, tmp_path):
    shutil.copy(v2.path / "config.json", tmp_path)
    save_file(v2.tensors | {"model.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(urllib.error.HTTPError) as raised:
        tell(fleet.prefill, "/update_weights_from_disk", model_path=str(tmp_path))
    assert b"Rolled back" in raised.value.read()
    assert answer(fleet) == v1.answer


def test_releasing_memory_without_a_memory_saver_keeps_the_weights(fleet, v1):
    for path in ("/release_memory_occupation", "/resume_memory_occupation"):
        tell(fleet.prefill, path, tags=["weights"])
    assert answer(fleet) == v1.answer


def test_a_request_that_is_paused_across_an_update_fails(fleet, v2):
    with fleet.in_mid_prefill(8) as (there, here):
        tell(fleet.prefill, "/pause_generation", mode="in_place")
        reload(fleet.prefill, v2, flush_cache=False)
        tell(fleet.prefill, "/continue_generation")
        assert failed(here.result())
        # SGLang asks the sender nothing between two chunks, so it would compute them all.
        tell(fleet.prefill, "/abort_request", rid=fleet.slow)
        assert failed(there.result())
    fleet.wait_until_empty()


def retracted_answer(fleet, meanwhile=lambda: None, **more):
    """The tokens of a request that a pause retracts, once the decode server has begun on it."""
    room = next(ROOMS)
    meeting = {"bootstrap_host": servers.HOST, "bootstrap_port": fleet.prefill.ports[1]}
    body = servers.request(PROMPT, NEW_TOKENS, bootstrap_room=room, **meeting, **more)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(servers.generate, fleet.prefill, body)
        with fleet.decode.open("/generate", body | {"rid": f"slow-{room}", "stream": True}) as got:
            events = (json.loads(line[5:]) for line in got if line.startswith(b"data: {"))
            next(events)
            tell(fleet.decode, "/pause_generation", mode="retract")
            meanwhile()
            tell(fleet.decode, "/continue_generation")
            *_, last = events
    if "error" in last or failed(last):
        return str(last)
    assert last["meta_info"]["num_retractions"] == 1
    return last["output_ids"]


def test_a_request_that_a_pause_retracts_goes_on_with_the_same_tokens(fleet, v1):
    assert retracted_answer(fleet) == v1.answer
    fleet.wait_until_empty()


def test_a_retracted_request_goes_on_under_the_new_weights(fleet, v1, v2):
    def update():
        for server in both(fleet):
            reload(server, v2, flush_cache=False)

    right = [v2.answer_with({}, v1.answer[:begun]) for begun in range(1, NEW_TOKENS)]
    assert v1.answer not in right
    assert retracted_answer(fleet, update) in right
    assert answer(fleet) == v2.answer


def test_a_retracted_request_fails_if_only_one_side_has_the_new_weights(fleet, v2):
    got = retracted_answer(fleet, lambda: reload(fleet.decode, v2))
    assert "'weights' differs" in got
    fleet.wait_until_empty()


def test_a_retracted_request_keeps_its_adapter(fleet, adapters):
    for server in both(fleet):
        tell(server, "/load_lora_adapter", lora_name="kept", lora_path=str(adapters[0].path))
    assert retracted_answer(fleet, lora_path="kept") == adapters[0].answer


def test_adapters_are_compared_by_content(fleet, adapters):
    def ask(there, here):
        return answer(fleet, {"lora_path": there}, {"lora_path": here})

    first, second = adapters
    body = {"config_dict": LORA, "serialized_named_tensors": serialised(first.tensors)}
    tell(fleet.decode, "/load_lora_adapter_from_tensors", lora_name="pushed", **body)
    tell(fleet.decode, "/load_lora_adapter", lora_name="first", lora_path=str(second.path))
    tell(fleet.prefill, "/load_lora_adapter", lora_name="second", lora_path=str(second.path))
    assert ask("first", "pushed") == first.answer
    assert ask("second", "first") == second.answer
    for there, here in [("first", "first"), ("first", None), (None, "first")]:
        assert "'adapter' differs" in ask(there, here)


def restart_prefill(fleet, model, *arguments):
    fleet.prefill.kill()
    fleet.model = model
    fleet.prefill = fleet.start("prefill", ports=fleet.prefill.ports, arguments=arguments)
    fleet.prefill.wait_until_ready()


def test_a_server_that_starts_from_the_new_weights_equals_one_that_was_updated(fleet, v2):
    restart_prefill(fleet, v2.path)
    assert "'weights' differs" in answer(fleet)
    reload(fleet.decode, v2)
    assert answer(fleet) == v2.answer


def test_a_rope_override_on_one_side_is_refused(fleet, v1):
    """It comes last, since it leaves a pair that does not work."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    restart_prefill(fleet, v1.path, "--json-model-override-args", json.dumps(rope))
    assert "'model_overrides' differs" in answer(fleet)
