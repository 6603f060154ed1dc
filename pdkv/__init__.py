"""Moves a request's paged KV cache from the engine that ran the prompt to the one that decodes."""

from pdkv._version import __version__ as __version__
from pdkv.agents.agent import Agent, DecodeAgent, PromptAgent, PromptRank, TicketHolder
from pdkv.agents.base import tracer
from pdkv.agents.prefix_match import PrefixMatch
from pdkv.agents.pull import Pull
from pdkv.cache.groups import CacheGroup, CacheTensor
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Shard
from pdkv.cache.pool import BlockPool
from pdkv.cache.weights import WeightsSample, sample_weights
from pdkv.core.attempts import Attempt
from pdkv.core.offers.offer import Released
from pdkv.core.pulls.order import PullResult
from pdkv.errors import (
    AgentDeadError,
    AgentSleepingError,
    AgentUnhealthyError,
    InvalidArgumentError,
    LinkError,
    PdkvError,
    PullError,
)
from pdkv.settings.policy import Action, Policy
from pdkv.settings.settings import Settings
from pdkv.status import Status
from pdkv.wire.names import OfferName
from pdkv.wire.stats import LATENCY_BOUNDS
from pdkv.wire.ticket import Ticket

__all__ = [
    "LATENCY_BOUNDS",
    "Action",
    "Agent",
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
    "PrefixMatch",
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
    "tracer",
]
