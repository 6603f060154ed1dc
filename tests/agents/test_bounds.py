"""A peer says which rows of the cache a rank should read, and the rank reads nothing outside it.

Two requests name rows: `Digest`, a control message, and `Stage`, a frame of the native pump. Each
has its own check. Both are sent here to a real agent, with selections on each side of every edge.
"""

import itertools
import struct

import pytest
import zmq

from pdkv import Status
from pdkv.cache.layout import Cut, Selection
from pdkv.wire import messages
from tests.engines import SHAPE
from tests.sides import PATIENCE

TENSORS = 2 * SHAPE["layers"]
HEADS = SHAPE["kv_heads"]
BLOCKS = SHAPE["num_blocks"]
ROWS = SHAPE["block_size"]

GOOD = {"cuts": (Cut(0, 0, 1),), "blocks": [0, 1], "first": 0, "count": 1, "piece": 0}
EDGES = {
    "cuts": [
        (),
        (Cut(TENSORS - 1, 0, HEADS),),
        (Cut(TENSORS, 0, 1),),
        (Cut(-1, 0, 1),),
        (Cut(0, HEADS - 1, 1),),
        (Cut(0, HEADS - 1, 2),),
        (Cut(0, -1, 2),),
        (Cut(0, 1, -1),),
        (Cut(0, 0, 0),),
        (Cut(0, 0, 1, quantised=True),),
        (Cut(0, 0, 1), Cut(TENSORS, 0, 1)),
    ],
    "blocks": [[], [0], [0, -1], [0, 2**62]]
    + [[0, block] for block in (BLOCKS - 1, BLOCKS, 2 * BLOCKS - 1, 2 * BLOCKS)],
    "first": [-1, ROWS - 1, ROWS, 2 * ROWS - 1, 2 * ROWS, 2**62],
    "count": [-1, 0, 2, ROWS, ROWS + 1, 2 * ROWS, 2 * ROWS + 1, 2**62],
    "piece": [ROWS // 2, ROWS - 1, ROWS, 2 * ROWS],
}


def selections_at_the_edges():
    """A good selection, with any two of its fields moved to an edge."""
    for one, other in itertools.combinations(EDGES, 2):
        for values in itertools.product([GOOD[one], *EDGES[one]], [GOOD[other], *EDGES[other]]):
            yield Selection(**GOOD | {one: values[0], other: values[1]})


def lies_inside(selection):
    """Whether it names some rows of `make_cache()` and nothing else. It uses no check of pdkv's."""
    rows = selection.piece or ROWS
    if ROWS % rows or not selection.cuts:
        return False
    for tensor, head, heads, quantised in selection.cuts:
        if quantised or tensor not in range(TENSORS) or not 0 <= head < head + heads <= HEADS:
            return False
    if any(block not in range(BLOCKS * ROWS // rows) for block in selection.blocks):
        return False
    return 0 <= selection.first < selection.first + selection.count <= len(selection.blocks) * rows


@pytest.fixture
def peer(keep, prompt):
    """A connection of our own to the prompt agent's control port."""
    socket = keep(keep(zmq.Context()).socket(zmq.DEALER))
    socket.linger = 0
    socket.rcvtimeo = PATIENCE * 1000
    socket.connect(f"tcp://{prompt.address}")
    return socket


def assert_serves_only_what_lies_inside(ask):
    """`ask(selection)` gives the status of the rank's answer."""
    statuses = set()
    for selection in selections_at_the_edges():
        status = ask(selection)
        expected = Status.SUCCESS if lies_inside(selection) else Status.PARAM_INVALID
        assert status is expected, selection
        statuses.add(status)
    assert statuses == {Status.SUCCESS, Status.PARAM_INVALID}


def ask_for_a_digest(peer, request):
    peer.send(messages.encode([(1, request)]))
    ((_, reply),) = messages.decode_replies(peer.recv())
    return messages.outcome_of(reply, messages.Digested).status


@pytest.mark.parametrize("on_host", [False, True])
def test_a_rank_digests_only_what_lies_inside_its_cache(prompt, peer, on_host):
    def ask(selection):
        selections = [Selection(**GOOD), selection]
        request = messages.Digest(prompt.cluster, selections, PATIENCE, on_host=on_host)
        return ask_for_a_digest(peer, request)

    assert_serves_only_what_lies_inside(ask)
    prompt.check_health()


@pytest.mark.parametrize("on_host", [False, True])
def test_a_digest_with_more_blank_rows_than_rows_harms_no_agent(prompt, peer, on_host):
    selection = Selection(**GOOD, blank=2)
    request = messages.Digest(prompt.cluster, [selection], PATIENCE, on_host=on_host)
    assert ask_for_a_digest(peer, request) is Status.PARAM_INVALID
    prompt.check_health()


# The pump's frames, as csrc/pump/messages.cpp writes them.
STAGE, DROP, READY, REFUSED = 0, 2, 4, 6
READER = 7
ANSWER = struct.Struct("<4sQQBQq")  # the magic, reader, rank, kind and wave; then a refusal's code


def stage_frame(rank, wave, selection):
    """Drops the wave before this one, and asks for this one in a single range."""
    frame = struct.pack("<4sQQ", b"pump", READER, rank)
    frame += struct.pack("<BQ", DROP, wave - 1)
    frame += struct.pack("<BQQ", STAGE, wave, len(selection.cuts))
    for cut in selection.cuts:
        frame += struct.pack("<4i", *cut)
    frame += struct.pack(f"<Q{len(selection.blocks)}q", len(selection.blocks), *selection.blocks)
    frame += struct.pack("<4q", selection.first, selection.count, selection.piece, selection.blank)
    grain, range_bytes, siblings = 1, 1 << 20, 1
    patience_us = lease_us = PATIENCE * 10**6
    return frame + struct.pack("<5Q", grain, range_bytes, siblings, patience_us, lease_us)


def test_a_rank_gathers_only_what_lies_inside_its_cache(prompt, peer):
    waves = itertools.count(1)

    def ask(selection):
        wave = next(waves)
        peer.send(stage_frame(prompt.cluster, wave, selection))
        *_, kind, answered, code = ANSWER.unpack_from(peer.recv())
        assert answered == wave and kind in (READY, REFUSED)
        return Status.SUCCESS if kind == READY else Status(code)

    assert_serves_only_what_lies_inside(ask)
    prompt.check_health()
