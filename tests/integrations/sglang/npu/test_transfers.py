"""A request's course through the senders and receivers, and all that may go wrong in it."""

import logging
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from prometheus_client import REGISTRY

import pdkv
from pdkv.integrations.series import SERIES
from pdkv.integrations.sglang import requests
from pdkv.integrations.sglang.decode import Receiver
from pdkv.integrations.sglang.transfer import ABORTED, Poll
from pdkv.sim import Fault, inject
from tests.engines import eventually
from tests.integrations.sglang.npu.by_hand import (
    INTO,
    PAGE,
    PROMPT,
    ROW,
    SOURCE,
    TOKENS,
    begin,
    finish,
    move,
    pages,
    wait_for,
)


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"pdkv_{name}", labels) or 0


@pytest.fixture
def prefill(engine):
    return engine("prefill")


@pytest.fixture
def decode(engine):
    return engine("decode")


@pytest.mark.parametrize(("there", "here"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_the_kv_and_the_first_token_reach_every_rank(engine, there, here):
    prefill, decode = engine("prefill", there), engine("decode", here)
    prefill.buffers[0].output_ids[1, 0] = 42
    prefill.buffers[0].output_top_logprobs_val[1] = -0.5
    move(prefill, decode, TOKENS, SOURCE, INTO)
    assert torch.equal(decode.kv(INTO), prefill.kv(SOURCE))
    for buffers in decode.buffers:
        assert buffers.output_ids[:4, 0].tolist() == [0, 0, 0, 42]
        assert buffers.output_top_logprobs_val[ROW].unique().tolist() == [-0.5]
    assert prefill.sides[0].senders == {}


def test_a_request_does_not_carry_the_log_probabilities_of_the_last_in_its_row(prefill, decode):
    prefill.buffers[0].output_top_logprobs_val[1] = -0.5
    move(prefill, decode, TOKENS, SOURCE, INTO)
    move(prefill, decode, TOKENS, SOURCE, INTO, room=8)
    assert not decode.buffers[0].output_top_logprobs_val.any()


def test_a_chunk_moves_before_the_next_is_computed(prefill, decode):
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    wait_for(lambda: torch.equal(decode.kv(INTO, 2 * PAGE), prefill.kv(SOURCE, 2 * PAGE)))
    assert (sender.poll(), receiver.poll()) == (Poll.WAITING_FOR_INPUT, Poll.TRANSFERRING)
    (transfer,) = decode.sides[0].agent._puller.transfers.values()
    wait_for(lambda: transfer._progress.loaded_tokens)  # a new link's sample reads the pages too
    prefill.keys.normal_()[:6] = 0  # pages 5 and 2 have gone
    sender.call("send", SOURCE[2:], [])
    finish(receiver, sender)
    assert decode.kv(INTO)[: 2 * PAGE].all()
    assert torch.equal(decode.kv(INTO)[2 * PAGE :], prefill.kv(SOURCE)[2 * PAGE :])


def test_pages_are_not_read_before_their_event(prefill, decode):
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    passed = []
    sender.each[0]._next_send_wait_event = SimpleNamespace(query=lambda: bool(passed))
    sender.call("send", SOURCE, [])
    move(prefill, decode, PAGE + 1, pages(3, 4), pages(2, 5), room=8)  # which comes later
    assert (sender.poll(), receiver.poll()) == (Poll.TRANSFERRING, Poll.TRANSFERRING)
    prefill.keys.normal_()
    passed.append(True)
    finish(sender, receiver)
    assert torch.equal(decode.kv(INTO), prefill.kv(SOURCE))


@pytest.mark.parametrize("hit", [2, 4])
def test_a_prefix_hit_on_the_decode_side_is_neither_read_nor_touched(prefill, decode, hit):
    tokens, buffer = 4 * PAGE, decode.keys
    expected, read = buffer.clone(), metric("pulled_bytes_total")
    sender, receiver = begin(prefill, decode, 7, tokens, INTO[hit:], hit=hit * PAGE)
    prefill.buffers[0].output_ids[1, 0] = 42
    sender.call("send", SOURCE, [])
    finish(receiver, sender)
    source = prefill.keys
    expected[INTO[hit:].tolist()] = source[SOURCE[hit:].tolist()]
    assert torch.equal(buffer, expected)
    assert metric("pulled_bytes_total") - read == (4 - hit) * prefill.sides[0].block_bytes
    assert decode.buffers[0].output_ids[ROW, 0] == 42


def test_a_prompt_waits_for_its_decode_server_but_not_for_ever(engine, decode):
    prefill = engine("prefill")
    sender = prefill.sender(7, PROMPT)
    move(prefill, decode, TOKENS, SOURCE, INTO, room=8)
    assert sender.poll() == Poll.BOOTSTRAPPING
    impatient = engine("prefill", command="SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT=1")
    assert "no decode server asked for it in 1 s" in impatient.sender(7, PROMPT).failure()
    assert impatient.sides[0].agent.stats()["offers_open"] == 0


def test_the_decode_server_may_ask_first(prefill, decode):
    receiver = decode.receiver(prefill.address, 7, PROMPT)
    receiver.call("send_metadata", INTO, ROW, [])
    move(prefill, decode, PAGE + 1, pages(3, 4), pages(2, 5), room=8)
    sender = prefill.sender(7, PROMPT)
    sender.reach(Poll.WAITING_FOR_INPUT)
    sender.call("init", 4, 1)
    sender.call("send", SOURCE, [])
    finish(receiver, sender)
    assert torch.equal(decode.kv(INTO), prefill.kv(SOURCE))


@pytest.mark.parametrize("tp", [1, 2])
def test_an_abort_on_the_prefill_side_frees_at_once_and_fails_the_reader(engine, decode, tp):
    prefill = engine("prefill", tp)
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    sender.call("abort")
    assert prefill.sides[0].agent.stats()["offers_open"] == 0
    assert sender.poll() == Poll.FAILED and sender.each[0].failed_by_requested_abort()
    assert "has given its request up" in receiver.failure()
    move(prefill, decode, TOKENS, SOURCE, INTO, room=8)


def test_a_reader_that_comes_after_the_abort_fails_too(prefill, decode):
    prefill.sender(7, PROMPT).call("abort")
    receiver = decode.receiver(prefill.address, 7, PROMPT)
    receiver.call("send_metadata", INTO, ROW, [])
    assert "has given its request up" in receiver.failure()


@pytest.mark.parametrize("tp", [1, 2])
def test_an_abort_on_the_decode_side_ends_the_offer(engine, prefill, tp):
    decode = engine("decode", tp)
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    wait_for(lambda: torch.equal(decode.kv(INTO, PAGE), prefill.kv(SOURCE, PAGE)))
    receiver.call("abort")
    assert ABORTED in receiver.failure()
    assert "gave the request up" in sender.failure()
    sender.call("send", SOURCE[2:], [])  # SGLang does not poll between chunks
    assert sender.poll() == Poll.FAILED


@pytest.mark.parametrize("tp", [1, 2])
def test_a_request_that_is_aborted_before_it_has_pages_is_never_computed(engine, prefill, tp):
    sender = prefill.sender(7, PROMPT)
    receiver = engine("decode", tp).receiver(prefill.address, 7, PROMPT)
    receiver.call("abort")
    assert ABORTED in receiver.failure()
    assert "gave the request up" in sender.failure()


def test_a_rank_stops_writing_before_the_failure_of_another_frees_its_pages(engine, prefill):
    decode = engine("decode", 2)
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    receiver.each[1].fail("its device has failed")
    assert receiver.failure() == "the transfer failed on another rank; its device has failed"
    assert [side.agent.stats()["pulls_running"] for side in decode.sides] == [0, 0]


def test_a_request_fails_when_its_prefill_server_dies_and_the_next_finds_the_new_one(engine):
    first = engine("prefill")
    decode = engine("decode", command="""PDKV_POLICY='{"call_timeout":0.5}'""")
    sender, receiver = begin(first, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    port = int(first.address.rpartition(":")[2])
    first.sides[0].close()
    assert first.address in receiver.failure()
    second = engine("prefill", port=port)
    move(second, decode, TOKENS, SOURCE, INTO, room=8)
    assert torch.equal(decode.kv(INTO), second.kv(SOURCE))


def test_a_request_that_fails_is_not_said_to_be_recomputed(prefill, decode, caplog):
    caplog.set_level(logging.INFO, "pdkv")
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("fail", "its device has failed")
    failure = receiver.failure()
    assert "the offer is revoked" in failure
    eventually(lambda: "the offer is revoked" in caplog.text)
    assert "recomput" not in (failure + caplog.text).lower()


@pytest.mark.parametrize(
    ("enabled", "low_first", "first_to_last"),
    [
        (True, False, [10**30, 5, -5, None]),
        (True, True, [-(10**30), -5, 5, None]),
        (False, True, [5]),
    ],
)
def test_pulls_go_in_the_order_of_sglang_s_priorities(decode, enabled, low_first, first_to_last):
    scheduler = SimpleNamespace(
        enable_priority_scheduling=enabled, schedule_low_priority_values_first=low_first
    )
    identity = mock.Mock(**{"of.return_value": {}})
    running = requests.Running(decode.sides[0].rank.weights, identity, sides={})
    agent, given = decode.sides[0].agent, []
    for room, priority in enumerate(first_to_last):
        req = SimpleNamespace(rid="r", origin_input_ids=PROMPT, extra_key=None, priority=priority)
        req.kv = SimpleNamespace(req_pool_idx=ROW)
        req.time_stats = SimpleNamespace(trace_ctx=SimpleNamespace(tracing_enable=False))
        receiver = Receiver(decode.sides[0], agent.address, room)
        scheduler.pdkv_running = running
        queued = SimpleNamespace(kv_receiver=receiver, req=req, is_rebootstrap=False)
        requests.open_receiver(queued, SimpleNamespace(scheduler=scheduler))
        with mock.patch.object(agent, "pull", wraps=agent.pull) as pull:
            receiver.send_metadata(INTO, ROW, [])
        assert receiver._state is Poll.TRANSFERRING
        given.append(pull.call_args.kwargs["priority"])
        receiver.clear()
    assert given == (sorted(set(given)) if enabled else [0])


def test_a_failed_read_is_tried_again(prefill, decode):
    with inject(Fault("pull", pdkv.Status.TIMEOUT, times=2, landed=0.5)) as faults:
        move(prefill, decode, TOKENS, SOURCE, INTO)
    assert faults.fired == [2]
    assert torch.equal(decode.kv(INTO), prefill.kv(SOURCE))


@pytest.mark.parametrize(
    ("options", "prompt", "series", "cause"),
    [
        ({}, PROMPT[::-1], "refused_tickets", "other_tokens"),
        ({"command": "PDKV_WEIGHTS=newer"}, PROMPT, "refused_tickets", "other_model"),
        ({"command": "--kv-cache-dtype fp8_e5m2"}, PROMPT, "refused_links", "other_model"),
    ],
)
def test_a_refusal_is_counted_by_its_cause(engine, prefill, options, prompt, series, cause):
    before = metric(f"{series}_total", cause=cause)
    sender = prefill.sender(7, PROMPT)
    receiver = engine("decode", **options).receiver(prefill.address, 7, prompt)
    receiver.call("send_metadata", INTO, ROW, [])
    assert prefill.address in receiver.failure()
    assert metric(f"{series}_total", cause=cause) == before + 1
    if prompt == PROMPT:
        assert "gave the request up" in sender.failure()


def test_a_pull_is_counted_with_its_phases_and_both_logs_name_its_room(engine, prefill, caplog):
    decode = engine("decode", 2)
    caplog.set_level(logging.INFO, "pdkv")
    series = [
        ("pulls_total", {"status": "SUCCESS"}),
        ("pull_phase_seconds_count", {"phase": "read"}),
        ("pull_duration_seconds_count", {}),
        ("offers_released_total", {"reason": "pulled"}),
        ("loaded_tokens_total", {}),
    ]
    before = [metric(name, **labels) for name, labels in series]
    move(prefill, decode, TOKENS, SOURCE, INTO)
    after = [metric(name, **labels) for name, labels in series]
    assert [new - old for old, new in zip(before, after, strict=True)] == [1, 1, 1, 1, TOKENS]
    assert caplog.messages.count("request 'request-1' is in room 7") == 2


@pytest.mark.usefixtures("prefill")
def test_no_series_is_exported_that_only_vllm_fills():
    exported = {family.name for family in REGISTRY.collect()}
    assert "pdkv_offers" in exported
    for name in ("kept_requests", "kept_ended", "reuse_tickets", "recomputed_tokens"):
        assert name in SERIES and f"pdkv_{name}" not in exported


def test_a_second_request_in_one_room_fails_and_spares_the_first(prefill, decode):
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    assert "another request has this bootstrap_room" in prefill.sender(7, PROMPT).failure()
    sender.call("send", SOURCE, [])
    finish(receiver, sender)


def test_metadata_of_another_size_fails_the_request_by_name(engine, prefill):
    decode = engine("decode", command="--disaggregation-max-top-logprobs-num 32")
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE, [])
    assert "logprobs_val has 512 bytes on the prefill server and 128" in receiver.failure()


def test_an_address_that_the_settings_do_not_allow_is_not_dialled(engine):
    decode = engine("decode", command="PDKV_ALLOW_DIAL=127.0.0.1:1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver = decode.receiver(f"127.0.0.1:{listener.getsockname()[1]}", 7, PROMPT)
        receiver.call("send_metadata", INTO, ROW, [])
        assert "allow_dial" in receiver.failure()
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("address", ["127.0.0.1:None", "127.0.0.1:99999", ""])
def test_a_bad_bootstrap_address_fails_only_its_request(decode, address):
    receiver = decode.receiver(address, 7, PROMPT)
    receiver.call("send_metadata", INTO, ROW, [])
    assert "malformed offer name" in receiver.failure()


def test_both_sides_work_again_after_their_memory_was_released(engine):
    prefill, decode = engine("prefill", 2), engine("decode", 2)
    move(prefill, decode, TOKENS, SOURCE, INTO)
    for each in (decode, prefill):
        each.server.on_each_rank(lambda rank: rank.manager.deregister_buffer_to_engine())
    assert "asleep" in prefill.sender(8, PROMPT).failure()
    for each in (decode, prefill):
        each.server.on_each_rank(lambda rank: rank.manager.register_buffer_to_engine())
    move(prefill, decode, TOKENS, INTO, SOURCE, room=9)
    assert torch.equal(decode.kv(SOURCE), prefill.kv(INTO))


def test_a_prefill_server_listens_on_its_bootstrap_port_alone(engine):
    with pytest.raises(pdkv.InvalidArgumentError, match="bootstrap-port, which is 8998"):
        engine("prefill", command="PDKV_LISTEN=127.0.0.1:26000", port=8998)
