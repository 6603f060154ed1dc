"""Moves a request's paged KV cache from the engine that ran the prompt to the one that decodes."""

from pdkv.agents.decode import DecodeAgent
from pdkv.agents.holder import TicketHolder
from pdkv.agents.prompt import PromptAgent, PromptRank
from pdkv.agents.pull import Pull
from pdkv.cache.groups import CacheGroup, CacheTensor
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Shard
from pdkv.cache.pool import BlockPool
from pdkv.core.counters import LATENCY_BOUNDS
from pdkv.core.decode.result import PullResult
from pdkv.core.policy import Action, Policy
from pdkv.core.prompt.offer import Released
from pdkv.core.runtime.attempts import Attempt
from pdkv.errors import (
    AgentDeadError,
    AgentSleepingError,
    AgentUnhealthyError,
    InvalidArgumentError,
    LinkError,
    PdkvError,
    PullError,
)
from pdkv.names import OfferName
from pdkv.settings import Settings
from pdkv.status import Status
from pdkv.ticket import Ticket
from pdkv.weights import WeightsSample, sample_weights

__version__ = "0.2.0"

__all__ = [
    "LATENCY_BOUNDS",
    "Action",
    "AgentDeadError",
    "AgentSleepingError",
    "AgentUnhealthyError",
    "Attempt",
    "BlockPool",
    "CacheGroup",
    "CacheTensor",
    "DecodeAgent",
    "InvalidArgumentError",
    "KVCache",
    "LinkError",
    "OfferName",
    "PdkvError",
    "Policy",
    "PromptAgent",
    "PromptRank",
    "Pull",
    "PullError",
    "PullResult",
    "Released",
    "Settings",
    "Shard",
    "Status",
    "Ticket",
    "TicketHolder",
    "WeightsSample",
    "sample_weights",
]
