"""What a rank does with requests for digests that it cannot serve."""

import pytest

import pdkv
from pdkv import Status
from pdkv.cache.layout import Cut, Selection
from pdkv.core.digests import Digests
from pdkv.core.effects import JobResult
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import OK
from pdkv.wire.messages import Digest, Digested
from tests.engines import make_cache

CUTS = (Cut(0, 0, 1),)


def serve(*selections):
    runtime = Runtime(0.0, pdkv.Policy(), lambda: 0.5, lambda: "a")
    digests = Digests(runtime, make_cache()._layout, serving=True)
    replies = [runtime.spawn(digests.serve(Digest(1, [each], 1.0))) for each in selections]
    runtime.run()
    return runtime, replies


@pytest.mark.parametrize(
    "selection",
    [
        Selection(CUTS, [32], 0, 1),
        Selection(CUTS, [0], 2, 3),
        Selection((Cut(99, 0, 1),), [0], 0, 1),
        Selection(CUTS, [0] * 1_000_000, 0, 4_000_000),
    ],
    ids=["block", "rows", "tensor", "size"],
)
def test_a_selection_out_of_bounds_starts_no_job(selection):
    runtime, (reply,) = serve(selection)
    assert reply.value.outcome.status is Status.PARAM_INVALID and not runtime.jobs.running


def test_one_runs_and_a_few_wait_for_as_long_as_their_reader_does(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_DIGESTS", 2)
    runtime, replies = serve(*[Selection(CUTS, [0], 0, 1)] * 4)
    assert [reply.done for reply in replies] == [False, False, False, True]
    (job,) = runtime.jobs.running
    runtime.jobs.on_result(job, JobResult(OK, Digested(b"digest")))
    runtime.now = 1.5
    runtime.run()
    assert replies[0].value == Digested(b"digest") and len(runtime.jobs.running) == 1
    assert [reply.value.outcome.status for reply in replies[2:]] == [Status.LINK_BUSY] * 2
