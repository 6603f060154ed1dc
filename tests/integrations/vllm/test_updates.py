"""One pair of real engines with a tiny model that sees images, and whose weights are replaced."""

import base64
import contextlib
import io
import json
import shutil
import subprocess
import sys
import urllib.error
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm.v1.engine.core import EngineCore

from scripts import vllm_servers as servers
from tests.engines import eventually
from tests.integrations.vllm import tiny_models
from tests.integrations.vllm.pair import Pair, texts
from tests.integrations.vllm.test_parallel import DP2, PP2, TP2
from tests.integrations.vllm.trainer import BACKEND

pytestmark = pytest.mark.timeout(1800)

CHAT = "/v1/chat/completions"
TRANSFER = json.dumps({"backend": BACKEND}, separators=(",", ":"))
FLAGS = f"--kv-cache-memory-bytes {32 << 20} --weight-transfer-config {TRANSFER}"
TOKENS = list(range(100, 200))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two checkpoints, and one that has only the norms of the second."""
    root = tmp_path_factory.mktemp("checkpoints")
    paths = {
        name: tiny_models.write_blip2(root / name, seed) for seed, name in enumerate(["v1", "v2"])
    }
    paths["norms"] = str(shutil.copytree(paths["v1"], root / "norms"))
    old, new = (load_file(Path(paths[name], "model.safetensors")) for name in ("v1", "v2"))
    mixed = {name: (new if "norm" in name else old)[name] for name in old}
    save_file(mixed, Path(paths["norms"], "model.safetensors"))
    return paths


@pytest.fixture(scope="module")
def engines(files, tmp_path_factory):
    """The prompt engine starts from v1, and the decode engine from v2 and under another name."""
    logs = tmp_path_factory.mktemp("engines")
    pair = Pair(
        files["v1"], logs, routed=False, extension="tests.integrations.vllm.trainer.Trainer"
    )
    decode = f"{FLAGS} --model {files['v2']} --served-model-name decode {files['v1']}"
    with contextlib.closing(pair):
        pair.start(prompt=FLAGS, decode=decode)
        yield pair


@pytest.fixture(scope="module")
def answers(engines):
    """Each version's tokens, from the engine that started with it. Their KV stays in the caches."""
    body = engines.body(TOKENS)
    found = {"v1": texts(engines.prompt.post("/v1/completions", body)), "v2": engines.decoded(body)}
    assert found["v1"] != found["v2"]
    return found


def call(engine, method, *args, **kwargs):
    return engine.post("/collective_rpc", {"method": method, "args": args, "kwargs": kwargs})


def reload(engine, path):
    call(engine, "reload_weights", weights_path=path)


def push(engine, *directories):
    """One half of the tensors from each."""
    engine.post("/start_weight_update", {})
    for half, directory in enumerate(directories):
        engine.post("/update_weights", {"update_info": {"directory": directory, "half": half}})
    engine.post("/finish_weight_update", {})


def weights_of(pair, side, engine=0):
    """A scheduler hears from its ranks once a heartbeat, so it is ready a moment after they are."""
    command = [sys.executable, "-m", "pdkv", "status", "--json", "--timeout", "60s"]
    command.append(pair.control_address(side, engine))

    def status_if_ready():
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout)
        return json.loads(done.stdout) if done.returncode == 0 else None

    return eventually(status_if_ready, seconds=120)["engines"][0]["stats"]["weights"]


def through(pair, tokens=TOKENS):
    """The answer through both engines, and whether KV was pulled for it."""
    with pair.counting() as grown:
        ticketed = pair.ticketed(pair.body(tokens))
        answer = pair.decoded(ticketed)
        pair.prompt.post("/reset_prefix_cache?reset_external=true", {})  # ends a refused offer
        pair.decoded(pair.body([1]))  # 0.23 collects the counts in the step after
    return answer, bool(grown["loaded_tokens"])


def test_a_reloaded_engine_gives_a_fresh_one_kv_that_is_not_from_its_old_blocks(
    engines, answers, files
):
    assert texts(engines.prompt.post("/v1/completions", engines.body(TOKENS))) == answers["v1"]
    engines.forget(engines.decode)
    reload(engines.prompt, files["v2"])
    assert through(engines) == (answers["v2"], True)


@pytest.fixture
def pair(engines, answers, files):
    """Both have v1."""
    for engine in (engines.prompt, engines.decode):
        reload(engine, files["v1"])
        # On a reload, 0.32's worker drops its encoder's cache and does not tell the scheduler.
        engine.post("/reset_encoder_cache", {})
    engines.forget(engines.decode)
    return engines


def test_equally_many_reloads_to_other_weights_move_nothing(pair, answers, files):
    reload(pair.prompt, files["v2"])
    reload(pair.decode, files["v1"])
    assert through(pair) == (answers["v1"], False)


def test_weights_that_a_trainer_pushes_are_seen(pair, answers, files):
    push(pair.prompt, files["v2"], files["v2"])
    assert through(pair) == (answers["v1"], False)
    reload(pair.decode, files["v2"])
    assert through(pair) == (answers["v2"], True)


def test_a_push_that_fails_half_way_loses_the_name_until_one_succeeds(pair, answers, files):
    """Meanwhile the engine cannot run a request, since vLLM has half of its model put away."""
    with pytest.raises(urllib.error.HTTPError):
        push(pair.prompt, files["v2"], "no such directory")
    assert weights_of(pair, "prompt").startswith("unknown")
    push(pair.prompt, files["v1"], files["v1"])
    assert through(pair) == (answers["v1"], True)


def test_weights_that_an_extension_loads_are_seen(pair, answers, files):
    call(pair.prompt, "load_norms", files["v2"])
    assert through(pair) == (answers["v1"], False)
    reload(pair.decode, files["norms"])
    answer, pulled = through(pair)
    assert pulled and [answer] == [texts(each) for each in pair.alone([pair.body(TOKENS)])]
    assert answer != answers["v1"]


def test_a_direct_write_moves_nothing_until_the_weights_have_a_name(pair, answers):
    call(pair.prompt, "scale_norms", "3")
    assert through(pair) == (answers["v1"], False)
    call(pair.decode, "scale_norms", "3")
    scaled, pulled = through(pair)
    assert scaled != answers["v1"] and not pulled
    if hasattr(EngineCore, "get_weight_version"):
        for engine in (pair.prompt, pair.decode):
            engine.post("/update_weight_version", {"new_version": "scaled"})
        assert through(pair) == (scaled, True)


def test_a_harmless_rpc_leaves_a_ticket_good(pair, answers):
    with pair.counting() as grown:
        ticketed = pair.ticketed(pair.body(TOKENS))
        for engine in (pair.prompt, pair.decode):
            call(engine, "count_parameters")
        assert pair.decoded(ticketed) == answers["v1"]
    assert grown["loaded_tokens"] == len(TOKENS) - 1


def chat(pair, colour, **more):
    picture = io.BytesIO()
    Image.new("RGB", (40, 40), colour).save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}} | more,
        {"type": "text", "text": "What?"},
    ]
    body = pair.body(None, messages=[{"role": "user", "content": content}])
    del body["prompt"]
    return body


def said(answer):
    return answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("uuid", [{}, {"uuid": "a picture"}], ids=["hashed", "with a uuid"])
def test_the_same_image_is_answered(pair, uuid):
    """These engines have other paths, which vLLM's hash includes. Then only a uuid lets KV move."""
    real, blank = chat(pair, "orange", **uuid), chat(pair, "black")
    expected, about_nothing = map(said, pair.alone([real, blank], CHAT))
    with pair.counting() as grown:
        ticketed = servers.ask_prompt_engine(pair.prompt, real, CHAT)
        assert said(pair.decode.post(CHAT, ticketed)) == expected != about_nothing
        pair.prompt.post("/reset_prefix_cache?reset_external=true", {})  # ends a refused offer
    assert bool(grown["loaded_tokens"]) == bool(uuid)


@pytest.mark.parametrize("samples", [1, 2])
def test_a_stand_in_for_an_image_fails_and_gives_the_offer_back(pair, samples):
    with pair.counting() as grown:
        ticketed = servers.ask_prompt_engine(pair.prompt, chat(pair, "orange"), CHAT)
        stand_in = ticketed | chat(pair, "black") | {"n": samples, "temperature": 1}
        with pytest.raises(urllib.error.HTTPError, match="500"):
            pair.decode.post(CHAT, stand_in)
        pair.decoded(pair.body([1]))  # 0.23 collects the counts in the step after
    assert grown["offers_released:discarded"] == 1 and grown["refused_tickets"]
    with pair.decode.open("/metrics") as response:
        assert b'cause="other_media"' in response.read()
    assert "fails (other_media)" in pair.decode.log.read_text()


@pytest.mark.parametrize(("prompt", "decode"), [(TP2, DP2), (PP2, DP2)], ids=["TP2", "PP2"])
def test_every_rank_and_every_engine_of_a_pool_is_followed(engines, answers, files, prompt, decode):
    engines.start(prompt=f"{FLAGS} {prompt}", decode=f"{FLAGS} {decode}")
    if prompt == PP2:  # vLLM's eager CPU worker skips the warm-up that makes a stage's buffers
        call(engines.prompt, "execute_dummy_batch")
    reload(engines.decode, files["v1"])
    push(engines.prompt, files["v2"], files["v2"])
    assert through(engines) == (answers["v1"], False)
    reload(engines.decode, files["v2"])
    assert through(engines) == (answers["v2"], True)
    assert weights_of(engines, "decode", 0) == weights_of(engines, "decode", 1)
