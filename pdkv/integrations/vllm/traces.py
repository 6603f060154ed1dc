"""Finds the span under which a request's offer or pulls are traced.

vLLM gives the scheduler the trace headers that came with a request, and makes its own span,
`llm_request`, under those once the request has ended. pdkv's spans go beside that one.

Some proxies pass no headers on, and some clients send none. So the first engine to get such a
request starts a trace for it, and names that in the `kv_transfer_params` that go to the second.
vLLM reads a request's headers only at its end, so its own spans join that trace too.
"""

from typing import Any, Literal

import pdkv
from pdkv.integrations.vllm.prompts import transfer_param

_PARAMETER = "pdkv_trace"
_HEADERS = ("traceparent", "tracestate")
_LONGEST_HEADER = 512  # characters; OpenTelemetry logs all of one that it cannot read


def trace_of(request: Any) -> dict[str, str] | Literal[False]:
    """For `trace=`. vLLM drops a request's headers unless its tracing is on."""
    return dict(request.trace_headers) if request.trace_headers else False


def as_parameters(headers: dict[str, str] | Literal[False]) -> dict[str, Any]:
    """What to add to the `kv_transfer_params` for the request's other engine."""
    return {_PARAMETER: headers} if headers else {}


def _is_header(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _LONGEST_HEADER and value.isprintable()


class Traces:
    """In the scheduler of an engine whose tracing is on, where vLLM has set a tracer provider."""

    def __init__(self) -> None:
        from opentelemetry import context, trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._api = trace
        self._no_parent = context.Context()
        self._tracer = pdkv.tracer()
        self._w3c = TraceContextTextMapPropagator()
        self._started: dict[str, Any] = {}  # spans, by vLLM's id of the request

    def arrive(self, request: Any) -> None:
        """Give headers that name a span to a request that may move KV."""
        if not request.kv_transfer_params:
            return
        headers = self._valid(request.trace_headers)
        headers = headers or self._valid(transfer_param(request, _PARAMETER))
        if not headers:
            start = round(request.arrival_time * 1e9)
            span = self._tracer.start_span("pdkv.request", self._no_parent, start_time=start)
            self._started[request.request_id] = span
            self._w3c.inject(headers, self._api.set_span_in_context(span, self._no_parent))
        request.trace_headers = headers

    def _valid(self, given: object) -> dict[str, str]:
        """Any client may choose `given`. This is empty unless it names a span."""
        headers: dict[str, str] = {}
        if isinstance(given, dict):
            texts = {name: given[name] for name in _HEADERS if _is_header(given.get(name))}
            self._w3c.inject(headers, self._w3c.extract(texts, self._no_parent))
        return headers

    def finish(self, request: Any) -> None:
        if span := self._started.pop(request.request_id, None):
            span.end()
