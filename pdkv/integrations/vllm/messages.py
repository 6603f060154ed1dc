"""What vLLM carries between the connector in the scheduler and those in the workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

import pdkv


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    address: str


@dataclass(frozen=True)
class Load:
    """`tokens` are wanted. `blocks` start at the prompt's first, so some may be shared hits."""

    request_id: str
    reader: str
    ticket: pdkv.Ticket
    blocks: list[int]
    tokens: range
    identity: dict[str, str]


@dataclass
class Step(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    released: list[str] = field(default_factory=list)  # vLLM frees blocks only on workers' word
    ends_a_prompt: bool = False  # whose KV will be offered when the step is over


@dataclass(frozen=True)
class Loaded:
    """How a load ended on one rank: the first `tokens` of the prompt are in place."""

    request_id: str
    status: str
    tokens: int
    nbytes: int = 0
    seconds: float = 0.0


@dataclass
class Report(KVConnectorWorkerMetadata):
    loads: list[Loaded]

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.loads + other.loads)
