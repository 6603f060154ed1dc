from concurrent.futures import ThreadPoolExecutor

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import PATIENCE, Decode, Prompt


@pytest.fixture
def prompts(keep):
    return lambda count: [keep(Prompt()) for _ in range(count)]


def addresses(agents):
    return [agent.address for agent in agents]


def assert_linked(decode, linked, others=()):
    """Both the agent and the library agree, at both ends."""
    assert sorted(decode.links) == sorted(addresses(linked))
    assert decode.linked_clusters() == {each.cluster for each in linked}
    assert all(each.linked_clusters() == {decode.cluster} for each in linked)
    assert not any(each.linked_clusters() or each.stats()["links"] for each in others)


def test_forty_clusters_link_in_calls_of_at_most_sixteen(decode, prompts):
    fleet = prompts(40)
    assert decode.link(addresses(fleet)) == dict.fromkeys(addresses(fleet), Status.SUCCESS)
    assert decode.library().link_calls == (16, 16, 8)
    assert_linked(decode, fleet)
    assert all(decode.load(each.put(each.address), each.address).ok for each in fleet)

    assert decode.unlink(addresses(fleet)) == dict.fromkeys(addresses(fleet), Status.SUCCESS)
    assert_linked(decode, [], fleet)


def test_a_failure_in_the_second_batch_leaves_no_new_link_on_either_side(decode, prompts):
    fleet = prompts(40)
    culprit = fleet[20]
    fault = Fault("link", Status.LINK_FAILED, peer=culprit.cluster)
    with inject(fault), pytest.raises(pdkv.LinkError, match=culprit.address) as caught:
        decode.link(addresses(fleet))
    rolled_back = dict.fromkeys(addresses(fleet), Status.NOT_YET_LINK)
    assert caught.value.results == rolled_back | {culprit.address: Status.LINK_FAILED}
    assert caught.value.status is Status.LINK_FAILED
    assert_linked(decode, [], fleet)

    decode.link(addresses(fleet))
    assert_linked(decode, fleet)


def test_a_rollback_spares_links_that_existed(decode, prompts):
    old, new, culprit = fleet = prompts(3)
    decode.link([old.address])
    fault = Fault("link", Status.LINK_FAILED, peer=culprit.cluster)
    with inject(fault), pytest.raises(pdkv.LinkError) as caught:
        decode.link(addresses(fleet))
    assert list(caught.value.results.values()) == [
        Status.SUCCESS,
        Status.NOT_YET_LINK,
        Status.LINK_FAILED,
    ]
    assert_linked(decode, [old], [new, culprit])


def test_a_rollback_spares_a_link_that_a_pull_has_begun_to_use(decode, prompts):
    used, *idle, culprit = fleet = prompts(17)
    fault = Fault("link", Status.LINK_FAILED, peer=culprit.cluster, pause=True)
    with ThreadPoolExecutor() as threads, inject(fault) as faults:
        linking = threads.submit(decode.link, addresses(fleet))
        faults.wait_paused(PATIENCE)
        decode.stall(used.put())
        faults.resume()
        error = linking.exception()
    result = decode.resume()
    assert error.results[used.address] is Status.SUCCESS
    assert result.ok and not result.attempts
    assert_linked(decode, [used], [*idle, culprit])


def test_without_atomic_the_good_links_stay(decode, prompts, vacant):
    *good, culprit = fleet = prompts(18)
    with inject(Fault("link", Status.LINK_FAILED, peer=culprit.cluster)):
        results = decode.link([vacant, *addresses(fleet)], atomic=False)
    failed = dict.fromkeys([vacant, culprit.address], Status.LINK_FAILED)
    assert results == dict.fromkeys(addresses(good), Status.SUCCESS) | failed
    assert_linked(decode, good, [culprit])


def test_an_unreachable_address_is_named_and_nothing_is_linked(decode, prompt, vacant):
    with pytest.raises(pdkv.LinkError, match=vacant) as caught:
        decode.link([prompt.address, vacant])
    assert caught.value.results == {prompt.address: Status.NOT_YET_LINK, vacant: Status.LINK_FAILED}
    assert_linked(decode, [], [prompt])


def test_only_a_prompt_agent_can_be_linked(keep, decode):
    others = [decode.address, keep(Decode()).address, keep(pdkv.TicketHolder()).address]
    assert decode.link(others, atomic=False) == dict.fromkeys(others, Status.LINK_FAILED)


def test_linking_a_healthy_peer_twice_is_a_plain_success(decode, prompt):
    alias = prompt.address.replace("127.0.0.1", "localhost")
    for given in [prompt.address, prompt.address], [prompt.address, alias], []:
        assert decode.link(given) == dict.fromkeys(given, Status.SUCCESS)
    assert decode.library().link_calls == (1,)
    assert_linked(decode, [prompt])


def test_threads_that_link_the_same_peers_share_the_links(decode, prompts):
    fleet = prompts(5)
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(decode.link, [addresses(fleet)] * 8))
    assert results == [dict.fromkeys(addresses(fleet), Status.SUCCESS)] * 8
    assert sum(decode.library().link_calls) == 5


def test_pulls_link_on_demand_once_and_again_after_an_unlink(decode, prompt):
    pulls = [decode.pull(prompt.put(f"r{n}", [n], 4), into=[n]) for n in range(10)]
    assert all(pull.result().ok and not pull.result().attempts for pull in pulls)
    assert decode.library().link_calls == (1,)

    assert decode.unlink([prompt.address]) == {prompt.address: Status.SUCCESS}
    assert_linked(decode, [], [prompt])
    assert decode.load(prompt.put()).ok
    assert_linked(decode, [prompt])


def test_unlinking_what_is_not_linked_succeeds(decode, prompt, vacant):
    given = [prompt.address, vacant]
    assert decode.unlink(given) == dict.fromkeys(given, Status.SUCCESS)


def test_an_unlink_waits_for_the_running_call_and_stalls_no_other_link(decode, prompts):
    busy, other = prompts(2)
    decode.stall(busy.put())
    with ThreadPoolExecutor() as threads:
        unlinking = threads.submit(decode.unlink, [busy.address])
        eventually(lambda: not decode.links)
        assert decode.load_beside(other.put("other"), "other").ok
        assert not unlinking.done()
        assert decode.resume().ok
        assert unlinking.result() == {busy.address: Status.SUCCESS}


def test_a_link_call_that_hangs_fails_and_its_late_success_is_undone(keep, prompts):
    decode = keep(Decode(policy={"call_timeout": 0.5, "max_attempts": 2}))
    (prompt,) = prompts(1)
    with inject(Fault("link", hang=True)), pytest.raises(pdkv.LinkError, match=prompt.address):
        decode.link([prompt.address])
    eventually(lambda: not prompt.stats()["links"])
    assert_linked(decode, [], [prompt])
    assert decode.load(prompt.put()).ok


def test_close_does_not_wait_for_a_link_call_that_hangs(keep, prompt):
    decode = keep(Decode(policy={"call_timeout": 0.5}))
    with ThreadPoolExecutor() as threads, inject(Fault("link", hang=True)) as faults:
        linking = threads.submit(decode.link, [prompt.address])
        faults.wait_paused(PATIENCE)
        decode.close()
        assert isinstance(linking.exception(PATIENCE), pdkv.LinkError | pdkv.AgentDeadError)
    eventually(lambda: decode.cluster not in [each.cluster_id for each in pdkv.sim.instances()])


def test_a_frozen_peer_is_kept_out_of_the_library_s_link_call(keep, prompt):
    frozen, decode = keep(Remote(Prompt)), keep(Decode(policy={"call_timeout": 1}))
    given = [frozen.address, prompt.address]
    frozen.freeze()
    assert list(decode.link(given, atomic=False).values()) == [Status.LINK_FAILED, Status.SUCCESS]
    assert decode.library().link_calls == (1,)


def test_an_unlink_that_the_peer_does_not_hear_of_still_frees_this_side(keep, prompt):
    frozen, decode = keep(Remote(Prompt)), keep(Decode(policy={"call_timeout": 1}))
    given = [frozen.address, prompt.address]
    decode.link(given)
    frozen.freeze()
    results = decode.unlink(given)
    assert list(results.values()) == [Status.NOTIFY_PROMPT_UNLINK_FAILED, Status.SUCCESS]
    assert_linked(decode, [], [prompt])
    frozen.thaw()
    eventually(lambda: not frozen.linked_clusters())


@pytest.mark.parametrize("status", [Status.TIMEOUT, Status.FAILED, Status.LINK_BUSY], ids=str)
def test_a_fault_while_a_new_link_is_measured_is_survived(keep, prompt, status):
    decode = keep(Decode(read_cost=None))
    with inject(Fault("probe", status, times=1)) as faults:
        assert decode.load(prompt.put()).ok
    assert faults.fired == [1]
    assert_linked(decode, [prompt])
