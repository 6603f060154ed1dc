"""The backend's classes, with real agents and stand-ins for SGLang's pools, without SGLang."""

import enum
import logging
import socket
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from prometheus_client import REGISTRY

import pdkv
from pdkv.integrations.sglang import hooks
from pdkv.integrations.sglang.decode import Receiver
from pdkv.integrations.sglang.pools import Pools
from pdkv.integrations.sglang.transfer import ABORTED, Poll
from pdkv.sim import Fault, inject
from tests.engines import eventually
from tests.integrations.sglang.mocked.engines import (
    PAGE,
    ROW,
    Engine,
    begin,
    finish,
    joined,
    move,
    pages,
    token_rows,
    wait_for,
)

StateType = enum.Enum("StateType", {name: name for name in ("swa", "mamba", "swa_ring")})
SOURCE, INTO, TOKENS = pages(5, 2, 7, 1), pages(3, 4, 1, 6), 3 * PAGE + 5
PROMPT = list(range(TOKENS))


def attention(heads, ranks):
    held = max(1, heads // ranks)
    return SimpleNamespace(
        dtype=torch.float32,
        head_num=held,
        buffers=[torch.randn(8 * PAGE, held, 8) for _ in range(4)],
    )


def entries(tensors, rows=PAGE):
    addresses, sizes = [each.data_ptr() for each in tensors], [each.nbytes for each in tensors]
    return addresses, sizes, [each[0].nbytes * rows for each in tensors]


def arguments(tensors, *states, drafts=0):
    args = SimpleNamespace(page_size=PAGE, num_draft_entries=drafts)
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = entries(tensors)
    args.state_types = [kind for kind, _ in states]
    args.state_data_ptrs, args.state_data_lens, args.state_item_lens = (
        [lists[at] for _, lists in states] for at in range(3)
    )
    return args


def plain(rank, ranks, heads=4):
    pool = attention(heads, ranks)
    return Pools(arguments(pool.buffers), pool, heads, rank, ranks)


def hybrid(rank, ranks):
    """A window of 20 tokens, and a state whose convolution has parts of 4, 4 and 8 channels."""
    full, window = attention(4, ranks), attention(2, ranks)
    state = SimpleNamespace(
        conv=[torch.randn(1, 4, 16 // ranks, 3)], temporal=torch.randn(1, 4, 4 // ranks, 2, 2)
    )
    slots = entries([state.conv[0][0], state.temporal[0]], rows=1)
    args = arguments(
        full.buffers, (StateType.swa, entries(window.buffers)), (StateType.mamba, slots)
    )
    args.state_dim_per_tensor = [[], [16 // ranks, 4 // ranks]]
    args.state_slice_outer_counts = [[], [1, 1]]
    args.state_conv_shard_groups = [[], [[4, 4, 8], None]]
    pool = SimpleNamespace(
        full_kv_pool=full, swa_kv_pool=window, mamba_pool=SimpleNamespace(mamba_cache=state)
    )
    return Pools(args, pool, 4, rank, ranks, window=20, window_heads=2)


def kv(engine, table, tokens=TOKENS, pool=lambda pool: pool):
    return joined(
        engine, lambda x: torch.stack([token_rows(y, table, tokens) for y in pool(x).buffers], 2)
    )


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"pdkv_{name}", labels) or 0


@pytest.fixture
def engine(keep):
    return lambda mode, pools=plain, *args, **options: keep(Engine(mode, pools, *args, **options))


@pytest.fixture
def prefill(engine):
    return engine("prefill")


@pytest.fixture
def decode(engine):
    return engine("decode")


@pytest.mark.parametrize(("there", "here"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_the_kv_and_the_first_token_reach_every_rank(engine, there, here):
    prefill, decode = engine("prefill", plain, there), engine("decode", plain, here)
    prefill.buffers[0].output_ids[1, 0] = 42
    prefill.buffers[0].output_top_logprobs_val[1] = -0.5
    move(prefill, decode, TOKENS, SOURCE, INTO)
    assert torch.equal(kv(decode, INTO), kv(prefill, SOURCE))
    for buffers in decode.buffers:
        assert buffers.output_ids[:, 0].tolist() == [0, 0, 0, 42]
        assert buffers.output_top_logprobs_val[ROW].tolist() == [-0.5] * 8
    assert prefill.sides[0].senders == {}


def test_a_request_does_not_carry_the_log_probabilities_of_the_last_in_its_row(prefill, decode):
    prefill.buffers[0].output_top_logprobs_val[1] = -0.5
    move(prefill, decode, TOKENS, SOURCE, INTO)
    move(prefill, decode, TOKENS, SOURCE, INTO, room=8)
    assert not decode.buffers[0].output_top_logprobs_val.any()


def test_ranks_that_share_a_head_each_get_it(engine):
    def pools(rank, ranks):
        return plain(rank, ranks, heads=2)

    prefill, decode = engine("prefill", pools), engine("decode", pools, 4)
    move(prefill, decode, TOKENS, SOURCE, INTO)
    assert torch.equal(kv(decode, INTO), kv(prefill, SOURCE)[:, [0, 0, 1, 1]])


def test_a_chunk_moves_before_the_next_is_computed(prefill, decode):
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    wait_for(lambda: torch.equal(kv(decode, INTO, 2 * PAGE), kv(prefill, SOURCE, 2 * PAGE)))
    assert (sender.poll(), receiver.poll()) == (Poll.WAITING_FOR_INPUT, Poll.TRANSFERRING)
    (transfer,) = decode.sides[0].agent._puller.transfers.values()
    wait_for(lambda: transfer._progress.loaded_tokens)  # a new link's sample reads the pages too
    prefill.pools[0].target.buffers[0].normal_()[: 6 * PAGE] = 0  # pages 5 and 2 have gone
    sender.call("send", SOURCE[2:], [])
    finish(receiver, sender)
    assert kv(decode, INTO)[: 2 * PAGE].all()
    assert torch.equal(kv(decode, INTO)[2 * PAGE :], kv(prefill, SOURCE)[2 * PAGE :])


def test_pages_are_not_read_before_their_event(prefill, decode):
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    passed = []
    sender.each[0]._next_send_wait_event = SimpleNamespace(query=lambda: bool(passed))
    sender.call("send", SOURCE, [])
    move(prefill, decode, PAGE + 1, pages(3, 4), pages(2, 5), room=8)  # which comes later
    assert (sender.poll(), receiver.poll()) == (Poll.TRANSFERRING, Poll.TRANSFERRING)
    prefill.pools[0].target.buffers[0].normal_()
    passed.append(True)
    finish(sender, receiver)
    assert torch.equal(kv(decode, INTO), kv(prefill, SOURCE))


@pytest.mark.parametrize("hit", [2, 4])
def test_a_prefix_hit_on_the_decode_side_is_neither_read_nor_touched(prefill, decode, hit):
    tokens, buffer = 4 * PAGE, decode.pools[0].target.buffers[0]
    expected, read = buffer.clone().view(8, PAGE, -1), metric("pulled_bytes_total")
    sender, receiver = begin(prefill, decode, 7, tokens, INTO[hit:], hit=hit * PAGE)
    prefill.buffers[0].output_ids[1, 0] = 42
    sender.call("send", SOURCE, [])
    finish(receiver, sender)
    source = prefill.pools[0].target.buffers[0].view(8, PAGE, -1)
    expected[INTO[hit:].tolist()] = source[SOURCE[hit:].tolist()]
    assert torch.equal(buffer.view(8, PAGE, -1), expected)
    assert metric("pulled_bytes_total") - read == (4 - hit) * prefill.sides[0].block_bytes
    assert decode.buffers[0].output_ids[ROW, 0] == 42


@pytest.mark.parametrize(("there", "here"), [(1, 2), (2, 1)])
def test_a_window_and_a_recurrent_state_are_split_by_their_own_heads(engine, there, here):
    prefill, decode = engine("prefill", hybrid, there), engine("decode", hybrid, here)
    move(
        prefill, decode, TOKENS, SOURCE, INTO, [pages(6, 3), [pages(2)]], [pages(2, 7), [pages(1)]]
    )

    def everything(engine, table, window, slot):
        ranks = len(engine.pools)
        states = [each.target.mamba_pool.mamba_cache for each in engine.pools]
        parts = [x.conv[0][0, slot].split([4 // ranks, 4 // ranks, 8 // ranks]) for x in states]
        return [
            kv(engine, table, pool=lambda pool: pool.full_kv_pool),
            kv(engine, window, PAGE + 5, pool=lambda pool: pool.swa_kv_pool),
            torch.cat([x.temporal[0, slot] for x in states]),
            *(torch.cat(part) for part in zip(*parts, strict=True)),
        ]

    got, sent = everything(decode, INTO, (2, 7), 1), everything(prefill, SOURCE, (6, 3), 2)
    assert list(map(torch.equal, got, sent)) == [True] * 6


def test_a_convolution_of_unknown_parts_needs_equal_tp(engine):
    def pools(rank, ranks):
        made = hybrid(rank, ranks)
        made.args.state_conv_shard_groups[1][0] = None
        return made

    prefill, states = engine("prefill", pools, 2), [pages(2, 7), [pages(1)]]
    move(prefill, engine("decode", pools, 2), TOKENS, SOURCE, INTO, states, states)
    sender = prefill.sender(8, PROMPT)
    receiver = engine("decode", pools).receiver(prefill.address, 8, PROMPT)
    receiver.call("send_metadata", INTO, ROW, states)
    assert "at TP" in receiver.failure()
    sender.call("clear")


def test_a_draft_model_on_the_decode_side_alone_gets_zeros(engine, prefill):
    def pools(rank, ranks):
        made, draft = plain(rank, ranks), attention(1, ranks)
        args = arguments(made.target.buffers + draft.buffers, drafts=4)
        return replace(made, args=args, draft=draft, draft_heads=1)

    decode = engine("decode", pools, rows={"hidden": 64})
    move(prefill, decode, TOKENS, SOURCE, INTO)
    assert torch.equal(kv(decode, INTO), kv(prefill, SOURCE))
    assert not token_rows(decode.pools[0].draft.buffers[0], INTO, TOKENS).any()


def test_a_prompt_waits_for_its_decode_server_but_not_for_ever(engine, decode):
    prefill = engine("prefill")
    sender = prefill.sender(7, PROMPT)
    move(prefill, decode, TOKENS, SOURCE, INTO, room=8)
    assert sender.poll() == Poll.BOOTSTRAPPING
    impatient = engine("prefill", timeout=0.05)
    assert "no decode server asked for it in 0.05 s" in impatient.sender(7, PROMPT).failure()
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
    assert torch.equal(kv(decode, INTO), kv(prefill, SOURCE))


@pytest.mark.parametrize("tp", [1, 2])
def test_an_abort_on_the_prefill_side_frees_at_once_and_fails_the_reader(engine, decode, tp):
    prefill = engine("prefill", plain, tp)
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    sender.call("abort")
    assert prefill.sides[0].agent.stats()["offers_open"] == 0
    assert sender.poll() == Poll.FAILED and sender.each[0].failed_by_requested_abort()
    assert "KV_CACHE_NOT_EXIST" in receiver.failure()
    move(prefill, decode, TOKENS, SOURCE, INTO, room=8)


def test_a_reader_that_comes_after_the_abort_fails_too(prefill, decode):
    prefill.sender(7, PROMPT).call("abort")
    receiver = decode.receiver(prefill.address, 7, PROMPT)
    receiver.call("send_metadata", INTO, ROW, [])
    assert "KV_CACHE_NOT_EXIST" in receiver.failure()


@pytest.mark.parametrize("tp", [1, 2])
def test_an_abort_on_the_decode_side_ends_the_offer(engine, prefill, tp):
    decode = engine("decode", plain, tp)
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    wait_for(lambda: torch.equal(kv(decode, INTO, PAGE), kv(prefill, SOURCE, PAGE)))
    receiver.call("abort")
    assert ABORTED in receiver.failure()
    assert "gave the request up" in sender.failure()
    sender.call("send", SOURCE[2:], [])  # SGLang does not poll between chunks
    assert sender.poll() == Poll.FAILED


@pytest.mark.parametrize("tp", [1, 2])
def test_a_request_that_is_aborted_before_it_has_pages_is_never_computed(engine, prefill, tp):
    sender = prefill.sender(7, PROMPT)
    receiver = engine("decode", plain, tp).receiver(prefill.address, 7, PROMPT)
    receiver.call("abort")
    assert ABORTED in receiver.failure()
    assert "gave the request up" in sender.failure()


def test_a_rank_stops_writing_before_the_failure_of_another_frees_its_pages(engine, prefill):
    decode = engine("decode", plain, 2)
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    receiver.each[1].fail("its device has failed")
    assert receiver.failure() == "the transfer failed on another rank; its device has failed"
    assert [side.agent.stats()["pulls_running"] for side in decode.sides] == [0, 0]


def test_a_request_fails_when_its_prefill_server_dies_and_the_next_finds_the_new_one(engine):
    first, decode = engine("prefill"), engine("decode", policy={"call_timeout": 0.5})
    sender, receiver = begin(first, decode, 7, TOKENS, INTO)
    sender.call("send", SOURCE[:2])
    port = int(first.address.rpartition(":")[2])
    first.sides[0].close()
    assert first.address in receiver.failure()
    second = engine("prefill", port=port)
    move(second, decode, TOKENS, SOURCE, INTO, room=8)
    assert torch.equal(kv(decode, INTO), kv(second, SOURCE))


def test_a_request_that_fails_is_not_said_to_be_recomputed(prefill, decode, caplog):
    caplog.set_level(logging.INFO, "pdkv")
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    sender.call("abort")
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
    running = hooks._Running(decode.sides[0].rank.weights, mock.Mock(**{"of.return_value": {}}))
    agent, given = decode.sides[0].agent, []
    for room, priority in enumerate(first_to_last):
        req = SimpleNamespace(rid="r", origin_input_ids=PROMPT, extra_key=None, priority=priority)
        receiver = Receiver(decode.sides[0], agent.address, room)
        scheduler.pdkv_running = running
        queued = SimpleNamespace(kv_receiver=receiver, req=req, is_rebootstrap=False)
        hooks._open_receiver(queued, SimpleNamespace(scheduler=scheduler))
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
    assert torch.equal(kv(decode, INTO), kv(prefill, SOURCE))


@pytest.mark.parametrize(
    ("options", "prompt", "series", "cause"),
    [
        ({}, PROMPT[::-1], "refused_tickets", "other_tokens"),
        ({"weights": "newer"}, PROMPT, "refused_tickets", "other_model"),
        ({"pools": lambda *at: plain(*at, heads=8)}, PROMPT, "refused_links", "other_model"),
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
    caplog.set_level(logging.INFO, "pdkv")
    series = [
        ("pulls_total", {"status": "SUCCESS"}),
        ("pull_phase_seconds_count", {"phase": "read"}),
        ("pull_duration_seconds_count", {}),
        ("offers_released_total", {"reason": "pulled"}),
        ("loaded_tokens_total", {}),
    ]
    before = [metric(name, **labels) for name, labels in series]
    move(prefill, engine("decode", plain, 2), TOKENS, SOURCE, INTO)
    after = [metric(name, **labels) for name, labels in series]
    assert [new - old for old, new in zip(before, after, strict=True)] == [1, 1, 1, 1, TOKENS]
    assert caplog.messages.count("request 'request-1' is in room 7") == 2


def test_a_second_request_in_one_room_fails_and_spares_the_first(prefill, decode):
    sender, receiver = begin(prefill, decode, 7, TOKENS, INTO)
    assert "another request has this bootstrap_room" in prefill.sender(7, PROMPT).failure()
    sender.call("send", SOURCE, [])
    finish(receiver, sender)


def test_metadata_of_another_size_fails_the_request_by_name(engine, prefill):
    sender, receiver = begin(prefill, engine("decode", rows={"logprobs": 4}), 7, TOKENS, INTO)
    sender.call("send", SOURCE, [])
    assert "output_top_logprobs_val has 32 bytes on the prefill server and 16" in receiver.failure()


def test_an_address_that_the_settings_do_not_allow_is_not_dialled(engine):
    decode = engine("decode", allow_dial="127.0.0.1:1")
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
    prefill, decode = engine("prefill", plain, 2), engine("decode", plain, 2)
    move(prefill, decode, TOKENS, SOURCE, INTO)
    for each in (decode, prefill):
        each.on_each_rank(lambda at, x=each: x.sides[at].deregister_buffer_to_engine())
    assert "asleep" in prefill.sender(8, PROMPT).failure()
    for each in (decode, prefill):
        each.on_each_rank(lambda at, x=each: x.sides[at].register_buffer_to_engine())
    move(prefill, decode, TOKENS, INTO, SOURCE, room=9)
    assert torch.equal(kv(decode, SOURCE), kv(prefill, INTO))


def test_what_cannot_be_moved_is_refused_at_start_up():
    ring, packed, elsewhere = plain(0, 1), plain(0, 1), plain(0, 1)
    args = arguments(ring.target.buffers, (StateType.swa_ring, entries(packed.target.buffers)))
    packed.target.kv_cache_layout = "vectorized_5d"
    for pools, cause in [
        (replace(ring, args=args), "'swa_ring' state"),
        (packed, "layout 'vectorized_5d'"),
        (replace(elsewhere, args=ring.args), "kv memory is in none of its tensors"),
    ]:
        with pytest.raises(pdkv.InvalidArgumentError, match=cause):
            pools.cache()
    with pytest.raises(pdkv.InvalidArgumentError, match="bootstrap-port, which is 8998"):
        Engine("prefill", plain, port=8998, listen="127.0.0.1:26000")


def test_a_release_without_a_hook_is_refused_by_its_name(monkeypatch, caplog):
    def find(name):
        if name.endswith("create_sender"):
            raise AttributeError("no such method")
        return  # so nothing can be registered either

    monkeypatch.setattr(hooks, "_find", find)
    monkeypatch.setattr(hooks, "version", lambda _: "9.9")
    hooks.install()
    assert "SGLang 9.9 has no sglang.srt.disaggregation.prefill.Prefill" in caplog.text
