from datetime import datetime

import pytest

import pdkv
from tests.engines import eventually
from tests.sides import ELSEWHERE, INTO, Decode, Prompt
from tests.tools.monitor.tools import Monitor

CAPACITY = 32 * 4
CORE = {"timestamp", "dp_rank", "max_total_num_tokens"}
SLICE = ["--data-parallel-size", 8, "--engine-start-index", 2]


@pytest.fixture
def pair(keep):
    prompt, decode = keep(Prompt()), keep(Decode(policy={"call_timeout": 30}))
    return prompt, decode, keep(Monitor(prompt, decode, options=SLICE))


def test_offers_holds_and_pulls_are_sglangs_queues(pair):
    prompt, decode, monitor = pair
    decode.hold(prompt.put("queued", ELSEWHERE))
    decode.stall(prompt.put())
    status, body = monitor.get("/v1/loads")
    assert status == 200 and body["version"] == pdkv.__version__
    assert datetime.fromisoformat(body["timestamp"]).tzinfo
    assert all(isinstance(entry.pop("timestamp"), float) for entry in body["loads"])
    sizes = {"max_total_num_tokens": CAPACITY, "memory": {"token_capacity": CAPACITY}}
    prefill = {"mode": "prefill", "prefill_inflight_queue_reqs": 2}
    decoding = {"mode": "decode", "decode_prealloc_queue_reqs": 1, "decode_transfer_queue_reqs": 1}
    assert body["loads"] == [
        {"dp_rank": 2, **sizes, "disaggregation": prefill},
        {"dp_rank": 3, **sizes, "disaggregation": decoding},
    ]
    gauges = monitor.samples("/v1/loads?format=prometheus&include=disagg")
    assert {name: value for name, value in gauges.items() if "timestamp" not in name[0]} == {
        ("sglang_max_total_num_tokens", "2"): CAPACITY,
        ("sglang_max_total_num_tokens", "3"): CAPACITY,
        ("sglang_disagg_prefill_inflight_queue_reqs", "2"): 2,
        ("sglang_disagg_decode_prealloc_queue_reqs", "3"): 1,
        ("sglang_disagg_decode_transfer_queue_reqs", "3"): 1,
    }
    assert decode.resume().ok


def test_speed_and_latency_are_of_the_pulls_that_succeeded_and_without_the_prefill(pair):
    prompt, decode, monitor = pair
    good = [decode.load(prompt.put())]
    assert not decode.pull(prompt.put("short"), into=INTO[:2]).result().ok
    prompt.ends(2)
    early = decode.pull(pdkv.OfferName(prompt.address, "room", 4), into=[0], tokens=range(4))
    eventually(lambda: prompt.stats()["names_awaited"])
    prompt.put("named", [1], 4, name="room", tokens=range(4))
    good.append(early.result())

    shown = monitor.loads("dp_rank=3")[0]["disaggregation"]
    seconds = sum(each.seconds - each.phases.get("prefill", 0) for each in good)
    assert shown["kv_transfer_latency_ms"] == pytest.approx(seconds / 2 * 1000)
    rate = sum(each.nbytes for each in good) / sum(each.phases["read"] for each in good)
    assert shown["kv_transfer_speed_gb_s"] == pytest.approx(rate / 2**30)
    metric = monitor.samples()["pdkv_peer_read_bytes_per_second", "3", prompt.address]
    assert metric == pytest.approx(rate)


def test_include_chooses_sections_and_invents_none(pair):
    monitor = pair[2]
    for query, sections in (
        ("include=core", set()),
        ("include=spec,lora,queues", set()),
        ("include=memory", {"memory"}),
        ("include=core,%20disagg,", {"disaggregation"}),
        ("include=memory&include=disagg", {"memory", "disaggregation"}),
        ("include=all&format=json", {"memory", "disaggregation"}),
        ("include=&dp_rank=&format=", {"memory", "disaggregation"}),
    ):
        assert [set(entry) for entry in monitor.loads(query)] == [CORE | sections] * 2


def test_a_bad_query_is_a_400_that_names_the_value_and_the_valid_ones(pair):
    sections = "core, memory, spec, lora, disagg, queues, all"
    for query, value, valid in (
        ("include=core,gpu", "'gpu'", sections),
        ("include=all,gpu", "'gpu'", sections),
        ("format=xml", "'xml'", "json, prometheus"),
        ("dp_rank=1", "'1'", "2 to 3"),
        ("dp_rank=4", "'4'", "2 to 3"),
        ("dp_rank=-1", "'-1'", "2 to 3"),
        ("dp_rank=two", "'two'", "2 to 3"),
        ("dp_rank=" + "9" * 5000, "'999", "2 to 3"),
    ):
        status, body = pair[2].get(f"/v1/loads?{query}")
        assert status == 400 and value in body["detail"] and valid in body["detail"]


def test_an_engine_that_is_gone_keeps_its_entry_and_shows_no_load(pair):
    prompt, _, monitor = pair
    assert "unhealthy" not in monitor.loads()[0]
    prompt.close()
    eventually(lambda: monitor.loads()[0]["unhealthy"] == "dead")
    assert set(monitor.loads()[0]) == {"timestamp", "dp_rank", "unhealthy"}
