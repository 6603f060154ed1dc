"""What a decode server counts and logs of a request that does not get its KV."""

import logging
from collections import Counter

import pytest

from pdkv.integrations.sglang import decode
from pdkv.integrations.sglang.metrics import Metrics
from pdkv.integrations.sglang.transfer import Poll
from tests.engines import eventually
from tests.integrations.sglang.backend.ranks import PAGE, Receiving, Sending, Server

CANCELLED = "REQUEST_ALREADY_COMPLETED"


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """What both servers add to their /metrics."""
    added = Counter()

    def add(_, name, value=1, label=""):
        added[name, label] += value

    monkeypatch.setattr(Metrics, "add", add)
    monkeypatch.setenv("PDKV_SLOW_PULL", "600")
    return added


def labels(counts, series):
    return {label: count for (name, label), count in counts.items() if name == series}


@pytest.fixture
def in_mid_prefill(keep):
    prefill = keep(Server("prefill"))
    receiving = Receiving(keep(Server("decode", tp=2)), prefill, 7)
    sending = Sending(prefill, 7).admit()
    sending.compute([0])
    eventually(lambda: receiving.holds(PAGE))
    return sending, receiving


def first_rank_stats(receiving):
    return receiving.server.sides[0].agent.stats()


@pytest.mark.parametrize("first_told", ["prefill", "decode"])
def test_a_client_that_leaves_is_no_failure(in_mid_prefill, counts, caplog, first_told):
    sending, receiving = in_mid_prefill
    for each in (sending if first_told == "prefill" else receiving).ranks:
        each.abort()
    receiving.failure()
    sending.failure()
    assert labels(counts, "pulls") == first_rank_stats(receiving)["pulls"] == {CANCELLED: 1}
    assert labels(counts, "offers_released") == {"discarded": 1}
    assert labels(counts, "refused_tickets") == {}
    assert first_rank_stats(receiving)["recomputed_tokens"] == 0
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


def test_a_rank_that_hears_of_a_cancel_leaves_it_to_the_first_rank(in_mid_prefill, monkeypatch):
    monkeypatch.setattr(decode, "_FIRST_RANKS_LEAD", 600)
    sending, receiving = in_mid_prefill
    first, second = receiving.ranks
    sending.ranks[0].abort()
    eventually(lambda: second.poll() is not None and second.is_abort_release_safe())
    assert second.poll() == Poll.TRANSFERRING
    eventually(lambda: first.poll() == Poll.FAILED)


def test_the_failure_of_another_rank_is_counted_once(in_mid_prefill, counts):
    _, receiving = in_mid_prefill
    receiving.ranks[1].fail("its device has failed")
    receiving.failure()
    assert labels(counts, "pulls") == {"FAILED": 1}


def test_so_it_is_when_the_first_rank_has_its_kv_already(in_mid_prefill, counts):
    sending, receiving = in_mid_prefill
    sending.compute([1, 2, 3])
    eventually(lambda: receiving.ranks[0].poll() == Poll.SUCCESS)
    receiving.ranks[1].fail("its device has failed")
    receiving.failure()
    assert labels(counts, "pulls") == {"FAILED": 1} and not counts["loaded_tokens", ""]
