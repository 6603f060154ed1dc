import struct
import typing
from collections import Counter

import msgspec
import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import pdkv
from pdkv import _native
from pdkv.core.effects import Answer, DigestTokens, JobResult, Run, UnlinkClusters
from pdkv.core.node import Node
from pdkv.core.offers.offer import Terms
from pdkv.core.runtime import Runtime
from pdkv.pump.places import host_copier
from pdkv.settings import limits
from pdkv.status import OK
from pdkv.wire import messages
from pdkv.wire.messages import MalformedFrameError, VersionError
from pdkv.wire.ticket import PromptDigest
from tests.agents.test_bounds import lies_inside, selections_at_the_edges
from tests.engines import make_cache

AN_HOUR = 3600  # longer than any lease here; a rank's watchdog never stops
seeded = settings(max_examples=200, deadline=None, derandomize=True)
numbers = st.integers(0, 3)
names = st.sampled_from(["a", "b", "ü"])

# What the rank and the offer of `serve` answer to. Other values are refused at the first check.
CLUSTER, NAME, NUM_TOKENS = 1, "a", 3


def mostly(right, others):
    """Four times in five the right value, so that a request often has all of its fields right."""
    return st.sampled_from([True] * 4 + [False]).flatmap(
        lambda is_right: st.just(right) if is_right else others
    )


EDGES = list(selections_at_the_edges())
selections = st.one_of(
    st.sampled_from([each for each in EDGES if lies_inside(each)]),
    st.sampled_from([each for each in EDGES if not lies_inside(each)]),
)
FIELDS = {
    "cluster": mostly(CLUSTER, numbers),
    "incarnation": mostly(NAME, names),
    "offer": mostly(NAME, names),
    "num_tokens": mostly(NUM_TOKENS, numbers),
    "epoch": mostly(0, numbers),
    "known": st.lists(numbers, max_size=2),
    "ends": st.lists(numbers, max_size=3),
    "digests": st.lists(names, max_size=3),
    "holder": names,
    "name": names,
    "invitation": names,
    "ticket": st.just(pdkv.Ticket(2, "127.0.0.1:7", "a", "b", 3, 1.0)),
    "position": names,
    "heard": names,
    "has_desk": st.booleans(),
    "why": names,
    "link": names,
    "engine": st.just("127.0.0.1:7"),
    "blocks": st.lists(st.lists(st.integers(-1, 5) | st.sampled_from([32, 2**62]))),
    "address": st.just("127.0.0.1:7"),
    "digest": st.just(""),
    "data": st.binary(max_size=3),
    "identity": st.dictionaries(names, names),
    **dict.fromkeys(["release", "on", "on_host", "confirming", "scheduler"], st.booleans()),
    "selections": st.lists(selections, min_size=1, max_size=2),
    **dict.fromkeys(["silence", "patience"], st.floats(0.001, 5)),
}


def field_of(kind, name):
    if name == "reader" and kind in typing.get_args(messages.DeskRequest):
        return st.builds(messages.Reader, names, mostly(0, numbers), st.integers(1, 2), names)
    return FIELDS.get(name, numbers)


def requests_of(kind):
    return st.builds(kind, **{name: field_of(kind, name) for name in kind.__struct_fields__})


requests = st.one_of(requests_of(kind) for kind in typing.get_args(messages.Request))
batches = st.lists(st.tuples(numbers, requests), min_size=1, max_size=20)


@seeded
@given(batches)
def test_requests_arrive_as_they_were_sent(batch):
    assert messages.decode_requests(messages.encode(batch)) == batch


def test_a_damaged_frame_is_malformed_or_still_well_typed():
    reached = Counter()

    @seeded
    @given(batches, st.data())
    def decode_damaged(batch, data):
        frame = bytearray(messages.encode(batch))
        at = data.draw(st.integers(0, len(frame) - 1))
        if data.draw(st.booleans()):  # which mostly leaves the frame's structure whole
            frame[-1 - at] ^= 1
        else:
            frame[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
        try:
            decoded = messages.decode_requests(bytes(frame))
        except MalformedFrameError:
            reached["malformed"] += 1
            return
        for _, request in decoded:
            assert isinstance(request, messages.Request | messages.Refusal)
            reached["one message refused"] += isinstance(request, messages.Refusal)

    decode_damaged()
    assert reached["malformed"] and reached["one message refused"], reached


def serve(requests, readers):
    """Runs a prompt side that has one offer until every lease is over. Every job succeeds.

    Returns the answers, the jobs that it started and the offers that it released.
    """
    answers, jobs, released = [], [], []
    runtime = Runtime(0.0, pdkv.Policy(), lambda: 0.5, lambda: NAME)
    node = Node(runtime, "prompt", "here")
    cache = make_cache()
    staging = np.zeros(32768, np.int8)
    pump = _native.SteppedRankPump(host_copier(cache, staging), CLUSTER, (32768, 64))
    info = messages.RankInfo("here", "here", CLUSTER, cache._layout, "default", 32768, 64)
    node.keep_desk(1.0, released.append)
    node.start_rank(info, pump, None)
    terms = Terms("r", [[1]], NUM_TOKENS, NUM_TOKENS, readers=readers, name=NAME)
    node.desk.book.add(node.desk.draft({}, terms, PromptDigest(None, None)))
    for number, request in enumerate(requests):
        node.on_request(b"route", "127.0.0.1", number, request)
    while runtime.outputs or runtime.next_due() < AN_HOUR:
        if not runtime.outputs:
            runtime.now = runtime.next_due()
        runtime.run()
        while runtime.outputs:
            output = runtime.outputs.pop()
            if isinstance(output, Answer):
                answers.append(output)
            elif isinstance(output, Run):
                jobs.append(output.job)
                runtime.jobs.on_result(output.number, success_of(output.job))
    return answers, jobs, released


def success_of(job):
    if isinstance(job, UnlinkClusters):
        return JobResult(OK, [OK] * len(job.clusters))
    return JobResult(OK, messages.Digested(b"digest"))


@st.composite
def conversations(draw):
    """Any requests. The kinds that the test must reach are always among them."""
    batch = draw(st.lists(requests, max_size=20))
    for kind in (messages.Attach, messages.Claim, messages.Digest, messages.Discard):
        batch.insert(draw(st.integers(0, len(batch))), draw(requests_of(kind)))
    return batch


def test_any_requests_are_each_answered_read_only_the_cache_and_release_the_offer_once():
    reached = Counter()

    @seeded
    @given(conversations(), st.integers(1, 2))
    def serve_and_check(batch, readers):
        answers, jobs, released = serve(batch, readers)
        assert sorted(answer.number for answer in answers) == list(range(len(batch)))
        assert [done.request_id for done in released] == ["r"]
        for job in jobs:
            if isinstance(job, DigestTokens):
                assert all(map(lies_inside, job.selections)), job

        for answer in answers:
            reached[type(answer.reply).__name__] += 1
        reached["released before its lease ended"] += released[0].reason != "expired"
        for request in batch:
            if isinstance(request, messages.Digest) and request.cluster == CLUSTER:
                reached["asked to read outside"] += not all(map(lies_inside, request.selections))

    serve_and_check()
    wanted = ["Claimed", "Attached", "Digested", "Refusal"]
    wanted += ["released before its lease ended", "asked to read outside"]
    assert all(reached[each] for each in wanted), reached


def frame_of(version, body):
    return struct.pack("!4sHH", b"pdkv", version, version) + msgspec.msgpack.encode(body)


def test_a_message_that_cannot_be_read_is_refused_and_its_neighbours_are_served(keep):
    prompt = keep(pdkv.PromptAgent(make_cache()))
    peer = keep(keep(zmq.Context()).socket(zmq.DEALER))
    peer.linger, peer.rcvtimeo = 0, 20_000
    peer.connect(f"tcp://{prompt.address}")
    peer.send(frame_of(2, list(enumerate({"type": tag} for tag in ("New", "Hold", "Hello")))))
    unknown, malformed, welcome = (reply for _, reply in messages.decode_replies(peer.recv()))
    assert unknown.outcome.status is pdkv.Status.PARAM_INVALID and "'New'" in unknown.message
    assert malformed.outcome.status is pdkv.Status.PARAM_INVALID
    assert [rank.address for rank in welcome.ranks] == [prompt.address]


def test_a_reply_of_an_unknown_type_fails_only_its_own_request():
    replies = messages.decode_replies(frame_of(2, [[1, {"type": "New"}], [2, {"type": "Done"}]]))
    statuses = [(number, messages.outcome_of(reply).status) for number, reply in replies]
    assert statuses == [(1, pdkv.Status.PARAM_INVALID), (2, pdkv.Status.SUCCESS)]


def test_frames_are_cut_by_their_bytes():
    large = [(number, messages.Claimed([list(range(100_000))], 1)) for number in range(64)]
    frames = list(messages.frames(large))
    assert sum(map(len, frames)) > limits.REQUEST_BYTES > 8 * max(map(len, frames))
    assert [each for frame in frames for each in messages.decode_replies(frame)] == large
    assert len(list(messages.frames([(number, messages.DONE) for number in range(1000)]))) == 1


def test_the_version_is_checked_before_the_rest_is_decoded():
    with pytest.raises(VersionError, match="9 there, 2 here"):
        messages.decode_requests(frame_of(9, "nothing that we could read"))


def test_a_peer_of_another_version_is_refused_by_name(keep):
    peer = keep(keep(zmq.Context()).socket(zmq.ROUTER))
    peer.linger, peer.rcvtimeo = 0, 20_000
    port = peer.bind_to_random_port("tcp://127.0.0.1")
    decode = keep(pdkv.DecodeAgent(make_cache(), policy={"call_timeout": 20}))
    pull = decode.pull(pdkv.Ticket(2, f"127.0.0.1:{port}", "a", "b", 4, 30.0), into=[0])
    peer.send_multipart([peer.recv_multipart()[0], frame_of(9, [])])
    assert pull.result().status is pdkv.Status.CACHE_INCOMPATIBLE
    assert "protocol version differs: 9 there, 2 here" in pull.result().message


def test_a_client_of_another_version_is_told_ours_and_logged_at_a_bounded_rate(keep, caplog):
    prompt = keep(pdkv.PromptAgent(make_cache()))
    peer = keep(keep(zmq.Context()).socket(zmq.DEALER))
    peer.linger, peer.rcvtimeo = 0, 20_000
    peer.connect(f"tcp://{prompt.address}")
    for _ in range(200):
        peer.send(frame_of(9, []))
        assert peer.recv() == frame_of(2, [])
    prompt.close()
    assert 1 <= caplog.text.count("protocol version differs: 9 there, 2 here") <= 20


def test_an_agent_outlives_garbage_on_its_control_port(keep):
    prompt = keep(pdkv.PromptAgent(make_cache()))
    stranger = keep(keep(zmq.Context()).socket(zmq.DEALER))
    stranger.linger, stranger.rcvtimeo = 0, 20_000
    stranger.connect(f"tcp://{prompt.address}")
    for parts in ([b""], [b"pdkv"], [b"a", b"b"], [frame_of(2, {"x": 1})], [frame_of(9, [])]):
        stranger.send_multipart(parts)
    assert stranger.recv() == messages.encode([])
    stranger.send(messages.encode([(1, messages.Hello())]))
    assert isinstance(messages.decode_replies(stranger.recv())[0][1], messages.Welcome)
