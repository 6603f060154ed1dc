"""The hooks that follow a request, and tell its sender or receiver what SGLang does not."""

import sys
from dataclasses import dataclass, field, replace
from typing import Any

from pdkv.integrations.sglang import identity
from pdkv.integrations.sglang.decode import DecodeSide, Receiver
from pdkv.integrations.sglang.prefill import PrefillSide, Sender
from pdkv.integrations.sglang.retraction import Origin
from pdkv.integrations.sglang.transfer import Prompt
from pdkv.integrations.sglang.weights import Weights


@dataclass(frozen=True)
class Running:
    """What the hooks need of the backend. It is kept on the scheduler, as `pdkv_running`."""

    weights: Weights
    identity: identity.Identity
    sides: dict[str, PrefillSide | DecodeSide]  # for each role that the server may have


@dataclass
class _Arrival:
    """What is noted on a request when it reaches the scheduler."""

    media_mark: str | None
    origin: Origin = field(default_factory=Origin)
    epoch: int = 0  # of the weights
    namespace: str = ""  # that epoch's, which is added to the request's key in the prefix cache


def arrive(scheduler: Any, req: Any) -> None:
    """This runs just before SGLang first uses the request's key in the prefix cache."""
    if hasattr(scheduler, "pdkv_running"):
        _arrival_of(req, scheduler.pdkv_running.weights)


def _arrival_of(req: Any, weights: Weights) -> _Arrival:
    """The first time, this puts the request into the present epoch of the weights."""
    if not hasattr(req, "pdkv_arrival"):
        req.pdkv_arrival = _Arrival(identity.take_media_mark(req))
        _enter_epoch(req, weights)
    arrival: _Arrival = req.pdkv_arrival
    return arrival


def _enter_epoch(req: Any, weights: Weights) -> None:
    arrival: _Arrival = req.pdkv_arrival
    if weights.cache_namespace:
        req.extra_key = (_own_key(req) or "") + weights.cache_namespace
    arrival.epoch = weights.epoch
    arrival.namespace = weights.cache_namespace


def _own_key(req: Any) -> str | None:
    """The request's key in the prefix cache, without its epoch's namespace."""
    return (req.extra_key or "").replace(req.pdkv_arrival.namespace, "") or None


def open_sender(_: None, queue: Any, req: Any, *args: Any, **kwargs: Any) -> None:
    # SGLang gives its own warm-up and health checks a fake sender or receiver.
    if isinstance(req.disagg_kv_sender, Sender):
        req.disagg_kv_sender.open(_prompt_of(req, queue.scheduler))


def open_receiver(queued: Any, queue: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(queued.kv_receiver, Receiver):
        describe_request = _retracted_prompt_of if queued.is_rebootstrap else _prompt_of
        queued.kv_receiver.open(describe_request(queued.req, queue.scheduler))


def _prompt_of(req: Any, scheduler: Any) -> Prompt:
    running: Running = scheduler.pdkv_running
    arrival = _arrival_of(req, running.weights)
    return Prompt(
        request_id=req.rid,
        tokens=req.origin_input_ids,
        identity=running.identity.of(req, arrival.media_mark),
        epoch=arrival.epoch,
        priority=_priority(req, scheduler),
        trace=_trace_headers(req),
        origin=arrival.origin,
        row=lambda: int(req.kv.req_pool_idx),
    )


def _retracted_prompt_of(req: Any, scheduler: Any) -> Prompt:
    """All its KV is computed again, under the present weights: that of its output too."""
    running: Running = scheduler.pdkv_running
    _enter_epoch(req, running.weights)
    # SGLang's post would name no adapter, and would have this server's namespace in its key.
    corrections = {"lora_path": running.identity.adapter_name(req)}
    if req.pdkv_arrival.namespace:
        corrections["extra_key"] = _own_key(req)
    return replace(
        _prompt_of(req, scheduler),
        tokens=[*req.origin_input_ids, *req.output_ids[:-1]],  # the last is the next step's input
        recompute_with=corrections,
    )


def _trace_headers(req: Any) -> dict[str, str]:
    """They name the span that SGLang has made for the request on this server, if it has."""
    headers: dict[str, str] = {}
    traced = req.time_stats.trace_ctx
    if traced.tracing_enable:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers, traced.root_span_context)
    return headers


def _priority(req: Any, scheduler: Any) -> int:
    """The request's place in SGLang's own queues, with the lowest number first."""
    if not scheduler.enable_priority_scheduling:
        return 0
    if req.priority is None:
        return sys.maxsize
    sign = 1 if scheduler.schedule_low_priority_values_first else -1
    return max(sign * int(req.priority), -sys.maxsize)
