"""Ends requests from inside the connector, and tells their clients.

vLLM lets a connector only fail a load, and its `kv_load_failure_policy` then decides what becomes
of the request. So this wraps the scheduler's `update_from_output`, as vllm-ascend's own schedulers
do to reject a request or to send it back.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import versions

ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)

# On this `stop_reason`, vllm-ascend's load-balance proxy has the prompt prefilled again.
_SENT_BACK = "recomputed"
# On this one, its proxy for append-prefill sends a later turn through a prompt engine after all.
_DECLINED = -1


@dataclass(frozen=True)
class _Ending:
    request: Any
    output: Any  # the last that its client gets
    due: float  # on the monotonic clock


class Endings:
    """A request ends with the first step after it is due, and none of its tokens leaves."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._pending: dict[str, _Ending] = {}  # by vLLM's id
        self._ended: list[_Ending] = []  # whose clients have not been told
        self._update_from_output = scheduler.update_from_output
        scheduler.update_from_output = self._end_and_update

    def __contains__(self, request_id: str) -> bool:
        """Whether the request is about to end, and so must not be scheduled."""
        return request_id in self._pending

    def fail(self, request: Any) -> None:
        """Its client gets HTTP status 500."""
        self._add(request, new_token_ids=[], finish_reason=FinishReason.ERROR)

    def send_back(self, request: Any, token: int | None, *, pause: float = 0.0) -> None:
        """End it as vllm-ascend's recompute scheduler ends a preempted request, with this token."""
        self._add(
            request,
            pause=pause,
            new_token_ids=[] if token is None else [token],
            finish_reason=FinishReason.STOP,
            stop_reason=_SENT_BACK,
        )

    def decline(self, request: Any) -> None:
        """End it as vllm-ascend's schedulers end a later turn whose prefix is not cached."""
        self._add(request, new_token_ids=[], finish_reason=FinishReason.STOP, stop_reason=_DECLINED)

    def _add(self, request: Any, *, pause: float = 0.0, **fields: Any) -> None:
        output = EngineCoreOutput(
            request_id=request.request_id,
            events=request.take_events(),
            trace_headers=request.trace_headers,
            **fields,
        )
        ending = _Ending(request, output, due=time.monotonic() + pause)
        self._pending.setdefault(request.request_id, ending)

    def end_due(self) -> None:
        """Only for use while vLLM takes a step's output, when its queues may be changed."""
        now = time.monotonic()
        for ending in [each for each in self._pending.values() if each.due <= now]:
            request, output = ending.request, ending.output
            del self._pending[request.request_id]
            if request.is_finished():
                continue
            failed = output.finish_reason == FinishReason.ERROR
            status = RequestStatus.FINISHED_ERROR if failed else RequestStatus.FINISHED_ABORTED
            self._scheduler.finish_requests(request.request_id, status)
            self._ended.append(ending)

    def _end_and_update(self, *args: Any, **kwargs: Any) -> Any:
        self.end_due()
        by_client = self._update_from_output(*args, **kwargs)
        for ending in self._ended:
            batch = by_client.setdefault(ending.request.client_index, EngineCoreOutputs())
            _add_logprobs(batch, ending)
            batch.outputs.append(ending.output)
        self._ended.clear()
        return by_client


def _add_logprobs(batch: Any, ending: _Ending) -> None:
    """Give logprobs to the token of an ending that is about to join the batch.

    The token was not sampled, but the API server fails if the client wants them and there are none.
    """
    alternatives = ending.request.sampling_params and ending.request.sampling_params.num_logprobs
    tokens = [] if alternatives is None else ending.output.new_token_ids
    width = 1 + max(alternatives or 0, 1)
    if not versions.since(0, 36):
        if tokens:
            ending.output.new_logprobs = LogprobsLists(*_certain(tokens, width))
        return

    # From 0.36 on, a batch has one table of logprobs, with the first row of each of its outputs.
    # So an ending needs an entry there even if it has no token.
    packed = batch.packed_logprobs
    if packed is None:
        if not tokens:
            return
        packed = LogprobsLists(*_certain([], width), [0] * len(batch.outputs))
    *columns, first_rows = packed
    added = _certain(tokens, packed.logprobs.shape[1])
    joined = [np.concatenate(each) for each in zip(columns, added, strict=True)]
    batch.packed_logprobs = LogprobsLists(*joined, [*first_rows, len(packed.logprobs)])


def _certain(tokens: list[int], width: int) -> tuple[Any, Any, Any]:
    """The ids, logprobs and ranks of tokens that had no alternative, with a row for each."""
    ids = np.array(tokens, np.int32)[:, None].repeat(width, axis=1)
    return ids, np.zeros(ids.shape, np.float32), np.ones(len(tokens), np.int32)
