"""Where one scheduler process stands in its server.

A server has one or more data-parallel *engines*, and each request runs in one of them. An engine is
a pipeline of *stages*, each with some of the layers. In a stage, context parallelism shares out a
prompt's computation, but leaves all of its KV on every context rank. Each context rank in turn is
several devices under tensor parallelism, which share out the heads.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pdkv


@dataclass(frozen=True, kw_only=True)
class Place:
    engine: int = 0
    engines: int = 1
    stage: int = 0
    stages: int = 1
    context_rank: int = 0
    context_size: int = 1
    tensor_rank: int = 0
    tensor_size: int = 1
    drafts: bool = False  # the server has a draft model

    @classmethod
    def of(cls, parallel: Any, *, drafts: bool) -> "Place":
        """From SGLang's options. Its engines are whole replicas, or else share their experts."""
        return cls(
            engine=parallel.dp_rank if parallel.dp_size > 1 else parallel.attn_dp_rank,
            engines=parallel.num_dp_ranks,
            stage=parallel.pp_rank,
            stages=parallel.pp_size,
            context_rank=parallel.attn_cp_rank,
            context_size=parallel.attn_cp_size,
            tensor_rank=parallel.attn_tp_rank,
            tensor_size=parallel.attn_tp_size,
            drafts=drafts,
        )

    @cached_property
    def shard(self) -> pdkv.Shard:
        """Its place among all the ranks of its engine."""
        before = (self.stage * self.context_size + self.context_rank) * self.tensor_size
        return pdkv.Shard(
            rank=before + self.tensor_rank,
            world_size=self.stages * self.context_size * self.tensor_size,
        )

    @property
    def is_first(self) -> bool:
        return self.shard.rank == 0

    @property
    def is_alone(self) -> bool:
        return self.shard.world_size == 1

    @property
    def _team_size(self) -> int:
        """A *team* is ranks that are sure to have written a chunk once it has ended on the first.

        Tensor ranks are, since they add up their results after each layer. But a draft may write
        its KV after the last such sum.
        """
        return 1 if self.drafts else self.tensor_size

    @property
    def team(self) -> int:
        return self.shard.rank // self._team_size

    @property
    def teams(self) -> int:
        return self.shard.world_size // self._team_size

    @property
    def speaks_for_team(self) -> bool:
        return self.tensor_rank % self._team_size == 0

    @property
    def speaks_for_stage(self) -> bool:
        return self.context_rank == self.tensor_rank == 0
