"""What vLLM carries between the connector in the scheduler and those in the workers.

At start-up, each worker sends a `Handshake`. From then on, the scheduler sends a `Step` with each
step that it plans, and each worker may answer with a `StepOutcome`.
"""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

import pdkv


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    address: str  # of the worker's agent
    has_nz_order: bool  # in some layer of its cache
    is_quantised: bool  # some layer of it is int8, where a prompt engine has floats


@dataclass(frozen=True)
class Load:
    """Tells every worker to pull some of a prompt's tokens."""

    request_id: str  # vLLM's
    reader: str  # the request's id in pdkv
    # They start at the prompt's first block, so they include a prefix hit that others may share.
    tables: list[list[int | None]]
    tokens: range  # to load
    ticket: pdkv.Ticket
    identity: dict[str, str]
    timeout: float | None
    priority: int
    trace: object  # as `pull()` takes it


@dataclass
class Step(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    # The requests that vLLM takes to be loading, though nothing will come. It frees their blocks
    # only when the workers name them.
    empty_loads: list[str] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)  # the requests whose pulls are to stop
    # The requests whose offers have ended. vLLM frees their blocks only when the workers name them,
    # so the workers send these ids straight back.
    released: list[str] = field(default_factory=list)
    ends_a_prompt: bool = False  # it computes the last tokens of a prompt that will be offered
    number: int = 0  # 0 unless it writes KV for a growing offer; see `StepOutcome.written_step`


@dataclass(frozen=True)
class LoadOutcome:
    """How a load ended on one rank."""

    request_id: str
    status: pdkv.Status
    tokens: int  # so many of the prompt's first tokens are in place; 0 leaves only a prefix hit
    message: str = ""  # why it has failed
    mendable: bool = False
    cancelled: bool = False
    nbytes: int = 0
    seconds: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)


@dataclass
class StepOutcome(KVConnectorWorkerMetadata):
    """What a worker tells the scheduler after a step. vLLM merges those of all the workers."""

    loads: list[LoadOutcome] = field(default_factory=list)
    written_step: int = 0  # the `Step.number` of a step whose KV is now written
    loaded_weights: bool = False  # outside any RPC, so the scheduler does not know of it

    def aggregate(self, other: "StepOutcome") -> "StepOutcome":
        return StepOutcome(
            loads=self.loads + other.loads,
            written_step=max(self.written_step, other.written_step),
            loaded_weights=self.loaded_weights or other.loaded_weights,
        )
