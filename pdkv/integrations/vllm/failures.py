"""Ends a request with an error, whatever `kv_load_failure_policy` says.

vLLM lets a connector fail a load, but under "recompute" it then computes the prompt. So the
scheduler's `update_from_output` is wrapped, as vllm-ascend's own schedulers do to reject a request.
"""

from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus


class Failures:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._requests: dict[str, Any] = {}
        self._update_from_output = scheduler.update_from_output
        scheduler.update_from_output = self._fail_and_update

    def add(self, request: Any) -> None:
        """It ends with the next step that ends, and none of its tokens leaves the engine."""
        self._requests[request.request_id] = request

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def _fail_and_update(self, *args: Any, **kwargs: Any) -> Any:
        failed = [each for each in self._requests.values() if not each.is_finished()]
        self._requests.clear()
        if failed:
            ids = [each.request_id for each in failed]
            self._scheduler.finish_requests(ids, RequestStatus.FINISHED_ERROR)
        by_client = self._update_from_output(*args, **kwargs)
        for request in failed:
            output = EngineCoreOutput(
                request_id=request.request_id,
                new_token_ids=[],
                finish_reason=request.get_finished_reason(),
                events=request.take_events(),
                trace_headers=request.trace_headers,
            )
            by_client.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(output)
        return by_client
