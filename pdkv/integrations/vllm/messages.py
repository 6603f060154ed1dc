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
    """`tokens` are wanted. A table starts at the prompt's first block, so it may have shared hits.

    With no ticket, the load fails at once.
    """

    request_id: str
    reader: str
    tables: list[list[int | None]]
    tokens: range
    ticket: pdkv.Ticket | None = None
    identity: dict[str, str] | None = None
    timeout: float | None = None


@dataclass
class Step(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    released: list[str] = field(default_factory=list)  # vLLM frees blocks only on workers' word
    ends_a_prompt: bool = False  # whose KV will be offered when the step is over
    number: int = 0  # if it writes KV for an offer that grows; its end is then reported


@dataclass(frozen=True)
class Loaded:
    """How a load ended on one rank: the first `tokens` of the prompt are in place."""

    request_id: str
    status: str
    tokens: int
    nbytes: int = 0
    seconds: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)


@dataclass
class Report(KVConnectorWorkerMetadata):
    loads: list[Loaded] = field(default_factory=list)
    step: int = 0  # the number of a step whose KV is written
    loaded_weights: bool = False  # since the last RPC, and so unknown to the scheduler

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            loads=self.loads + other.loads,
            step=max(self.step, other.step),
            loaded_weights=self.loaded_weights or other.loaded_weights,
        )
