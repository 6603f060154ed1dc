"""Takes the spans that engines and routers export, over OTLP on loopback."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from scripts.vllm_servers import HOST
from tests.engines import eventually

EXPORT_SOON = {"OTEL_BSP_SCHEDULE_DELAY": "100"}  # milliseconds


@dataclass(frozen=True)
class Span:
    trace: str
    id: str
    parent: str
    name: str
    seconds: float
    facts: dict


def new_trace():
    """Its id, and the headers of a client that has started it."""
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{secrets.token_hex(8)}-01"}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __enter__(self):
        self.spans = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.address = f"{HOST}:{self._server.add_insecure_port(f'{HOST}:0')}"
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None)

    def Export(self, request, context):
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                self.spans += map(_read, scope.spans)
        return trace_service_pb2.ExportTraceServiceResponse()

    def named(self, name, count=1, *, trace=None, under=None):
        """Wait until there are so many."""

        def found():
            return [
                each
                for each in self.spans
                if each.name == name
                and trace in (None, each.trace)
                and (under is None or each.parent == under.id)
            ]

        eventually(lambda: len(found()) >= count, 120)
        return found()

    def parent(self, span):
        eventually(lambda: any(each.id == span.parent for each in self.spans), 120)
        return next(each for each in self.spans if each.id == span.parent)


def _read(span):
    facts = {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes
    }
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
    return Span(*ids, name=span.name, seconds=seconds, facts=facts)
