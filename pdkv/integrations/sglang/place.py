"""Where one scheduler process stands in its server.

A server has one or more data-parallel *engines*, and each request runs in one of them. An engine is
a pipeline of *stages*, each with some of the layers. In a stage, context parallelism shares out a
prompt's computation, but leaves all of its KV on every context rank. Each context rank in turn is
several devices under tensor parallelism, which share out the heads.
"""

from dataclasses import dataclass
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

    @classmethod
    def of(cls, parallel: Any) -> "Place":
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
        )

    @property
    def team(self) -> int:
        """The number in its engine of its *team*: the ranks of one stage and one context rank.

        A team adds up its results after each layer. So a chunk that has ended on its first rank is
        written on the others too, which is not so between teams.
        """
        return self.stage * self.context_size + self.context_rank

    @property
    def teams(self) -> int:
        return self.stages * self.context_size

    @property
    def speaks_for_team(self) -> bool:
        return self.tensor_rank == 0

    @property
    def is_first(self) -> bool:
        """Whether it is the first rank of its engine."""
        return self.team == 0 and self.tensor_rank == 0

    @property
    def is_alone(self) -> bool:
        """Whether it is the only rank of its engine."""
        return self.teams * self.tensor_size == 1

    @property
    def shard(self) -> pdkv.Shard:
        return pdkv.Shard(
            rank=self.team * self.tensor_size + self.tensor_rank,
            world_size=self.teams * self.tensor_size,
        )
