"""Ways in which the two sides of P/D systems have failed to match."""

import struct

import pytest

import pdkv
from pdkv import Status
from pdkv.wire.messages import VERSION
from tests.agents.relay import Relay
from tests.engines import eventually, holds
from tests.sides import INTO, PATIENCE, TOKENS, Decode, Desk, Prompt, RankSide, shard

LAYERS = [f"layers.{number}" for number in range(61)]


def stages(keep, *layers):
    shards = [pdkv.Shard(rank=rank, world_size=len(layers)) for rank in range(len(layers))]
    shapes = [{"layers": held, "shard": place} for held, place in zip(layers, shards, strict=True)]
    return keep(Desk.over([keep(RankSide(shape)) for shape in shapes]))


def assert_refused(decode, address, ticket, field):
    with pytest.raises(pdkv.LinkError, match=field) as caught:
        decode.link([address])
    assert caught.value.results == {address: Status.CACHE_INCOMPATIBLE}
    result = decode.load(ticket)
    assert result.status is Status.CACHE_INCOMPATIBLE and field in result.message
    assert result.recompute == range(TOKENS) and not decode.linked_clusters()


@pytest.mark.parametrize(("kv_heads", "theirs", "ours"), [(2, 4, 1), (2, 1, 4), (8, 8, 16)])
def test_each_rank_gets_its_own_heads_when_heads_are_replicated(keep, kv_heads, theirs, ours):
    desk = keep(
        Desk.over([keep(RankSide(shard(rank, theirs, kv_heads))) for rank in range(theirs)])
    )
    ticket = desk.put()
    for rank in range(ours):
        with Decode(shard(rank, ours, kv_heads)) as decode:
            result = decode.load(ticket, request_id="reader")
        assert result.ok and result.nbytes <= 8 * decode.cache.block_bytes
    assert desk.ends() == {"req": "pulled"}


@pytest.mark.parametrize(("theirs", "ours"), [(32, 16), (16, 32), (128, 16)])
def test_block_sizes_that_differ_are_converted(keep, theirs, ours):
    prompt, decode = keep(Prompt({"block_size": theirs})), keep(Decode({"block_size": ours}))
    result = decode.load(prompt.put(num_tokens=107))
    assert result.ok and result.loaded_tokens == 107


def test_block_sizes_that_cannot_be_converted_are_both_named_at_linking(keep):
    prompt = keep(Prompt({"block_size": 32}))
    decode = keep(Decode({"block_size": 16}, staging_bytes=0))
    field = "block_size differs: 32 on the prompt side, 16 on the decode side"
    assert_refused(decode, prompt.address, prompt.put(), field)


@pytest.mark.parametrize(
    ("theirs", "ours", "field"),
    [
        ({"model": "revision-1"}, {"model": "revision-2"}, "model"),
        ({"dtype": "int8"}, {"dtype": "uint8"}, "dtype"),
        ({"kv_heads": 4, "head_dim": 4}, {}, "kv_heads"),
        ({"head_dim": 16}, {}, "head_dim"),
        ({"layers": ["0", "draft"]}, {"layers": ["0"]}, "draft"),
        ({"layers": ["0"]}, {"layers": ["0", "draft"]}, "draft"),
    ],
)
def test_caches_that_mean_different_things_are_refused_by_name(keep, theirs, ours, field):
    prompt = keep(Prompt(theirs))
    assert_refused(keep(Decode(ours)), prompt.address, prompt.put(), field)
    assert prompt.ends().keys() == {"req"}


def test_another_protocol_version_is_named_before_its_message_is_decoded(keep):
    prompt = keep(Prompt())
    relay = keep(Relay(prompt.address))
    relay.rewrite = lambda _: b"pdkv" + struct.pack("!HH", VERSION + 2, VERSION + 1) + b"\xc1"
    assert_refused(keep(Decode()), relay.address, relay.divert(prompt.put()), "version")


def test_another_protocol_version_is_refused_though_its_messages_could_be_read(keep):
    prompt = keep(Prompt())
    relay = keep(Relay(prompt.address))
    relay.rewrite = lambda frame: b"pdkv" + struct.pack("!HH", VERSION + 1, VERSION) + frame[8:]
    versions = f"{VERSION + 1} there, {VERSION} here"
    assert_refused(keep(Decode()), relay.address, relay.divert(prompt.put()), versions)


def test_every_layer_of_uneven_stages_is_filled(keep):
    desk = stages(keep, LAYERS[:33], [*LAYERS[33:], "mtp"])
    assert keep(Decode({"layers": [*LAYERS, "mtp"]})).load(desk.put()).ok


def test_a_layer_that_no_stage_holds_is_named_at_linking(keep):
    desk = stages(keep, LAYERS[:33], LAYERS[33:])
    assert_refused(keep(Decode({"layers": [*LAYERS, "mtp"]})), desk.address, desk.put(), "mtp")


def test_twenty_pulls_share_staging_that_holds_two(keep):
    shape, two_requests = {"num_blocks": 160}, 2 * 8 * 512
    prompt = keep(Prompt(shape, staging_bytes=two_requests))
    decodes = [keep(Decode(shape, staging_bytes=two_requests, path="staged")) for _ in range(4)]
    pulls = []
    for number in range(20):
        decode, request = decodes[number % 4], f"r{number}"
        blocks = list(range(number, 160, 20))
        pull = decode.pull(prompt.put(request, blocks), into=blocks[::-1], timeout=PATIENCE)
        pulls.append((pull, decode, request, blocks[::-1]))
    for pull, decode, request, into in pulls:
        assert pull.result().ok and holds(decode.cache, request, into, range(TOKENS))
    assert len(prompt.ends(20)) == 20
    eventually(lambda: not any(each.stats()["staging_bytes_used"] for each in (prompt, *decodes)))


def test_a_request_larger_than_staging_completes_in_pieces(keep):
    prompt = keep(Prompt(staging_bytes=1024))
    decode = keep(Decode(staging_bytes=1024, path="staged", policy={"wave_blocks": None}))
    result = decode.load(prompt.put(), into=INTO)
    assert result.ok and result.nbytes > 3 * 1024
