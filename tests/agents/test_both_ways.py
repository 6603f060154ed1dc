"""Agents that offer and pull at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from tests.engines import (
    UNTOUCHED,
    Event,
    eventually,
    filled_with,
    holds,
    make_cache,
    prefill,
)
from tests.sides import (
    BACKENDS,
    BLOCKS,
    ELSEWHERE,
    INTO,
    PATIENCE,
    TOKENS,
    Decode,
    OnDevice,
    Prompt,
    shard,
)

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_path = pytest.mark.parametrize("path", ["direct", "staged"])


class Both(OnDevice, pdkv.Agent):
    def __init__(self, shape=None, backend="default", **settings):
        settings = {"policy": {"wave_blocks": 2}, "read_cost": 0} | settings
        super().__init__(shape, backend_options=BACKENDS[backend], **settings)

    def put(self, request):
        self.prefill(request, BLOCKS, TOKENS)
        return self.offer(request, BLOCKS, TOKENS)

    def load(self, other, request):
        result = self.pull(other.put(request), into=INTO).result()
        assert result.ok and holds(self.cache, request, INTO, range(TOKENS)), result
        assert [each.request_id for each in other.released(PATIENCE)] == [request]
        return result


@pytest.fixture
def pair(keep):
    return lambda **settings: (keep(Both(**settings)), keep(Both(**settings)))


def dials(*agents):
    return sum(len(agent.library().link_calls) for agent in agents)


@each_path
@each_backend
def test_two_agents_pull_from_each_other_at_once(pair, backend, path):
    a, b = pair(backend=backend, path=path, verify="all")

    def load_many(reader, other):
        return [reader.load(other, f"{other.cluster}-{n}") for n in range(20)]

    with ThreadPoolExecutor(2) as threads:
        results = [*threads.map(load_many, (a, b), (b, a))]
    assert [result.attempts for each in results for result in each] == [()] * 40
    for agent in (a, b):
        stats = agent.stats()
        assert (stats["role"], stats["offers"], stats["pulls"]) == ("both", 20, {"SUCCESS": 20})
        assert set(stats["waves"]) == {path}
        assert stats["links"] == (1 if backend == "default" else 2)


def test_only_one_of_two_that_link_at_the_same_moment_dials(pair):
    a, b = pair()
    start = threading.Barrier(2)

    def link(agent, other):
        start.wait()
        return agent.link([other.address])

    for done in range(1, 21):
        with ThreadPoolExecutor(2) as threads:
            statuses = [*threads.map(link, (a, b), (b, a))]
        assert statuses == [{b.address: Status.SUCCESS}, {a.address: Status.SUCCESS}]
        assert dials(a, b) == done
        a.unlink([b.address])
        b.unlink([a.address])
        eventually(lambda: not a.library().links and not b.library().links)


@each_backend
@pytest.mark.parametrize("who", ["the one that dialled", "the other"])
def test_unlink_spares_the_peer_s_pulls_and_the_last_user_takes_the_link(pair, backend, who):
    a, b = pair(backend=backend)
    a.load(b, "first")
    b.load(a, "second")
    leaving, staying = (a, b) if who == "the one that dialled" else (b, a)
    before = dials(a, b)

    assert leaving.unlink([staying.address]) == {staying.address: Status.SUCCESS}
    assert (leaving.links, staying.links) == ([], [leaving.address])
    assert not staying.load(leaving, "third").attempts
    assert dials(a, b) == before
    assert not leaving.load(staying, "fourth").attempts
    assert dials(a, b) == before + (backend != "default")

    leaving.unlink([staying.address])
    staying.unlink([leaving.address])
    eventually(lambda: not a.library().links and not b.library().links)


@each_path
def test_a_failed_read_takes_the_link_from_under_the_peer_and_both_recover(pair, path):
    a, b = pair(path=path)
    a.load(b, "warm a")
    b.load(a, "warm b")
    paused = Fault("pull", None, local=b.cluster, skip=1, times=1, landed=0.5, pause=True)
    failed = Fault("pull", Status.TIMEOUT, local=a.cluster, times=1, landed=0.5, late=True)
    with inject(paused, failed) as faults:
        theirs = b.pull(a.put("to b"), into=INTO)
        faults.wait_paused(PATIENCE)
        ours = a.pull(b.put("to a"), into=INTO)
        eventually(lambda: not b.links)  # it has heard, and waits for its read
        faults.resume()
        assert ours.result().ok and theirs.result().ok
    assert holds(a.cache, "to a", INTO, range(TOKENS))
    assert holds(b.cache, "to b", INTO, range(TOKENS))
    assert ours.result().attempts[0].status is Status.TIMEOUT
    # The wave that was being read did not count, and was read again.
    assert theirs.result().nbytes > len(INTO) * b.cache.block_bytes
    assert [each.status for each in theirs.result().attempts] == [Status.NOT_YET_LINK]


@pytest.mark.parametrize("backend", ["hixl", "hixl_cs"])
def test_on_hixl_a_failed_read_leaves_the_other_direction_alone(pair, backend):
    a, b = pair(backend=backend)
    b.load(a, "warm")
    with inject(Fault("pull", Status.TIMEOUT, local=a.cluster, times=1, landed=0.5, late=True)):
        assert a.load(b, "to a").attempts
    assert not b.load(a, "to b").attempts and dials(b) == 1


@each_backend
def test_it_works_with_the_views_at_either_end(keep, backend):
    options = {"backend_options": BACKENDS[backend]}
    prompt, middle, decode = (
        keep(Prompt(**options)),
        keep(Both(backend=backend)),
        keep(Decode(**options)),
    )
    assert middle.pull(prompt.put(), into=INTO).result().ok
    assert decode.load(middle.offer("req", INTO, TOKENS)).ok  # it passes on what it has pulled
    assert [each.reason for each in middle.released(PATIENCE)] == ["pulled"]


def test_a_stalled_pull_holds_up_no_reader(keep):
    middle = keep(Both(path="staged", staging_bytes="8KiB", verify="all"))
    prompt, decode = keep(Prompt()), keep(Decode(path="staged", verify="all"))
    with inject(Fault("pull", None, local=middle.cluster, landed=0.5, pause=True)) as faults:
        stalled = middle.pull(prompt.put("in"), into=INTO)
        faults.wait_paused(PATIENCE)
        assert decode.load(middle.put("out"), "out").ok and not stalled.done()
    assert stalled.result().ok and holds(middle.cache, "in", INTO, range(TOKENS))
    assert middle.stats()["staging_bytes"] == 2 * 8192


def test_a_view_has_only_its_own_parts(keep):
    prompt, decode = keep(Prompt(staging_bytes="8KiB")), keep(Decode(staging_bytes="8KiB"))
    assert prompt.stats()["staging_bytes"] == decode.stats()["staging_bytes"] == 8192
    assert prompt.library().port and not decode.library().port
    assert not hasattr(prompt, "pull") and not hasattr(decode, "offer")


def test_a_pull_into_a_block_on_offer_raises_and_changes_nothing(pair):
    a, b = pair()
    mine, theirs = a.put("mine"), b.put("theirs")
    with pytest.raises(pdkv.InvalidArgumentError, match=r"block 9, .* on offer for request 'mine'"):
        a.pull(theirs, into=[*INTO[:-1], 9])
    assert filled_with(a.cache, INTO, UNTOUCHED)
    assert b.pull(mine, into=INTO).result().ok and holds(b.cache, "mine", INTO, range(TOKENS))
    assert a.released(PATIENCE)
    assert a.pull(theirs, into=BLOCKS).result().ok


def test_blocks_that_a_pull_does_not_write_may_be_on_offer(pair):
    a, b = pair()
    a.put("same")
    into = [*BLOCKS[:2], *INTO[2:], BLOCKS[2]]  # a prefix that it has, and a surplus entry
    assert a.pull(b.put("same"), into=into, skip_tokens=8).result().ok
    assert holds(a.cache, "same", into, range(TOKENS))


def test_groups_that_share_memory_share_their_blocks(keep):
    def agent():
        tensors = make_cache().tensors
        groups = [pdkv.CacheGroup({name: tensors[0]}, block_size=4) for name in ("x", "y")]
        return keep(pdkv.Agent(pdkv.KVCache.of_groups(groups)))

    a, b = agent(), agent()
    a.offer("mine", [[1], [2]], 4)
    with pytest.raises(pdkv.InvalidArgumentError, match="block 2, which is on offer"):
        a.pull(b.offer("theirs", [[1], [2]], 4), into=[[2], [3]])


def test_a_pool_that_hands_out_a_block_on_offer_loads_nothing_into_it(pair):
    a, b = pair()
    a.put("mine")
    pool = pdkv.BlockPool(32)
    result = a.pull(b.put("theirs"), into=pool).result()
    assert (result.status, result.loaded_tokens) == (Status.PARAM_INVALID, 0)
    assert "on offer for request 'mine'" in result.message and pool.available == 32
    assert holds(a.cache, "mine", BLOCKS, range(TOKENS))


def test_a_block_that_a_pull_is_writing_cannot_be_offered(pair):
    a, b = pair()
    event = Event()
    pull = a.pull(b.put("in"), into=INTO, after=event)
    with pytest.raises(pdkv.InvalidArgumentError, match="block 2, which a pull is still writing"):
        a.offer("out", INTO, TOKENS)
    event.set()
    assert pull.result().ok and a.offer("out", INTO, TOKENS)


def test_nor_can_one_that_a_pull_has_taken_from_a_pool(pair):
    a, b = pair()
    with inject(Fault("pull", None, local=a.cluster, pause=True)) as faults:
        pull = a.pull(b.put("in"), into=pdkv.BlockPool(8))
        faults.wait_paused(PATIENCE)
        with pytest.raises(pdkv.InvalidArgumentError, match="block 3, which a pull is still"):
            a.offer("out", [20, 3], 8)
    assert a.offer("out", pull.result().blocks, TOKENS)


def test_the_blocks_that_an_offer_gains_and_shares_are_on_offer_until_the_last_has_ended(pair):
    a, b = pair()
    tickets = [b.offer(f"theirs {n}", [0], 4) for n in range(2)]
    a.offer("grows", [1], 8, written=4)
    a.offer("shares", [1], 4)
    assert a.pull(tickets[0], into=[2]).result().ok
    a.extend("grows", [1, 2], written=8)
    for request, block in (("grows", 2), ("shares", 1)):
        with pytest.raises(pdkv.InvalidArgumentError, match=f"block {block}, .*'{request}'"):
            a.pull(tickets[1], into=[block])
        a.abort(request)
    a.offer("elsewhere", [9], 4)
    assert a.pull(tickets[1], into=[1]).result().ok


def test_a_peer_that_is_stuck_dialling_us_fails_our_link_in_time(pair):
    a, b = pair(policy={"link_timeout": 0.3, "max_attempts": 1, "call_timeout": 5})
    stuck = Fault("link", None, local=a.cluster, pause=True)
    with ThreadPoolExecutor(1) as threads, inject(stuck) as faults:
        threads.submit(a.link, [b.address], atomic=False)
        faults.wait_paused(PATIENCE)
        assert b.link([a.address], atomic=False) == {a.address: Status.PROCESSING_LINK}


def test_its_own_offer_is_not_pulled(keep):
    agent = keep(Both())
    result = agent.pull(agent.put("req"), into=INTO).result()
    assert result.status is Status.PARAM_INVALID and "this engine itself" in result.message
    assert [each.reason for each in agent.released(PATIENCE)] == ["discarded"]
    agent.check_health()


@each_backend
def test_it_sleeps_and_wakes_in_both_directions(pair, backend):
    a, b = pair(backend=backend)
    for turn in range(2):
        a.load(b, f"in {turn}")
        b.load(a, f"out {turn}")
        a.put("unread")
        a.sleep()
        assert [each.reason for each in a.released()] == ["revoked"]
        a.wake()


class Engine:
    """Agents on `size` devices, and one over them."""

    def __init__(self, keep, size, backend="default"):
        self.ranks = [keep(Both(shard(rank, size), backend)) for rank in range(size)]
        self.scheduler = keep(pdkv.Agent.for_ranks([rank.address for rank in self.ranks]))

    def put(self, request):
        for rank in self.ranks:
            prefill(rank.cache, request, BLOCKS, TOKENS)
        return self.scheduler.offer(request, BLOCKS, TOKENS)

    def pull(self, ticket, request, into=INTO):
        return [rank.pull(ticket, into=into, request_id=request) for rank in self.ranks]

    def has(self, request, blocks=INTO):
        return all(holds(rank.cache, request, blocks, range(TOKENS)) for rank in self.ranks)


@each_backend
@pytest.mark.parametrize("sizes", [(2, 2), (2, 1), (1, 1)])
def test_engines_of_several_devices_pull_from_each_other(keep, backend, sizes):
    a, b = (Engine(keep, size, backend) for size in sizes)
    tickets = a.put("to b"), b.put("to a")
    a.scheduler.hold(a.scheduler.check(tickets[1]))
    pulls = [*b.pull(tickets[0], "to b"), *a.pull(tickets[1], "to a")]
    assert [pull.result().ok for pull in pulls] == [True] * sum(sizes)
    assert a.has("to a") and b.has("to b")
    for engine in (a, b):
        assert [each.reason for each in engine.scheduler.released(PATIENCE)] == ["pulled"]
    eventually(lambda: a.scheduler.stats()["loaded_tokens"] == TOKENS)
    assert a.scheduler.stats()["offers"] == 1
    a.scheduler.check_health()


@pytest.mark.parametrize("size", [1, 2])
def test_over_ranks_a_pull_into_a_block_on_offer_raises_at_its_result(keep, size):
    a, b = Engine(keep, size), Engine(keep, 2)
    a.put("mine")
    ticket = b.put("theirs")
    for pull in a.pull(ticket, "theirs", into=[*INTO[:-1], 9]):
        with pytest.raises(pdkv.InvalidArgumentError, match="block 9, which is on offer"):
            pull.result()
    assert a.has("mine", BLOCKS)
    assert all(filled_with(rank.cache, INTO, UNTOUCHED) for rank in a.ranks)
    assert all(pull.result().ok for pull in a.pull(ticket, "theirs", into=ELSEWHERE))


def test_a_pull_that_waits_for_its_own_scheduler_in_vain_says_so(keep):
    a, b = Engine(keep, 1), Engine(keep, 1)
    ticket, frozen, thawed = b.put("req"), threading.Event(), threading.Event()
    a.scheduler._loop.post(lambda: (frozen.set(), thawed.wait(PATIENCE)))
    frozen.wait(PATIENCE)
    result = a.ranks[0].pull(ticket, into=INTO, timeout=0.2).result()
    thawed.set()
    assert result.status is Status.WAIT_PROC_TIMEOUT and "own scheduler" in result.message


def test_a_rank_whose_scheduler_has_gone_still_pulls(keep):
    a, b = Engine(keep, 2), Engine(keep, 2)
    a.scheduler.close()
    assert all(pull.result().ok for pull in a.pull(b.put("req"), "req")) and a.has("req")


def test_each_part_of_an_engine_says_which_other_has_what_it_lacks(keep):
    engine = Engine(keep, 2)
    for call in (lambda x: x.offer("req", BLOCKS, TOKENS), lambda x: x.released()):
        with pytest.raises(pdkv.InvalidArgumentError, match=r"Agent\.for_ranks"):
            call(engine.ranks[0])
    for call in (lambda x: x.pull(None, into=INTO), lambda x: x.link([]), lambda x: x.links):
        with pytest.raises(pdkv.InvalidArgumentError, match="the Agent of each device"):
            call(engine.scheduler)
