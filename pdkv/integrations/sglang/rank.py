"""What the backend needs to know of one of SGLang's scheduler processes, on either side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import pdkv
from pdkv.integrations.checkpoints import sample_checkpoint
from pdkv.integrations.sglang.first_token import FirstToken
from pdkv.integrations.sglang.metrics import Metrics
from pdkv.integrations.sglang.place import Place
from pdkv.integrations.sglang.pools import Pools, describe_pools
from pdkv.integrations.sglang.transfer import Prompt
from pdkv.integrations.sglang.weights import Gather, Weights


@dataclass(frozen=True, kw_only=True)
class SchedulerRank:
    """One scheduler process. SGLang runs one for each rank, and all take the same steps."""

    place: Place
    pools: Pools
    first_token: FirstToken
    settings: pdkv.Settings
    metrics: Metrics
    gather: Gather  # over the ranks of its stage
    # Over the ranks in its place in every stage. It is only for start-up: from then on, a stage
    # gets each request only when the one before it has dealt with it.
    gather_stages: Gather
    gather_server: Gather  # over its server's engines too, unless those are whole replicas
    vocabulary_size: int
    weights: Weights

    def gather_engine(self, value: Any) -> list[Any]:
        """Every rank's value, at start-up."""
        return [each for of_stage in self.gather_stages(self.gather(value)) for each in of_stage]

    def identity_of(self, prompt: Prompt) -> dict[str, str]:
        return {"weights": self.weights.name} | prompt.identity

    def comparable_tokens(self, tokens: Sequence[int]) -> Any:
        """A prompt's tokens, with one fixed value for every token of an image or the like.

        In their place SGLang puts a hash, beyond the vocabulary, which two servers need not agree
        on. The images themselves are compared as a part of the identity.
        """
        return np.minimum(np.asarray(tokens, np.int64), self.vocabulary_size)


def describe(
    queue: Any, args: Any, parallel: Any, storage: Any, settings: pdkv.Settings
) -> SchedulerRank:
    """This process, from the queue of SGLang's that makes the manager, and its `KVArgs`."""
    scheduler = queue.scheduler
    model = scheduler.model_config
    place = Place.of(parallel, drafts=bool(scheduler.server_args.speculative_algorithm))
    gather = partial(_gather_in_stage, scheduler)
    return SchedulerRank(
        place=place,
        pools=describe_pools(queue, args, storage, parallel, place.shard),
        first_token=FirstToken(queue.metadata_buffers, args.aux_data_ptrs),
        settings=settings,
        metrics=Metrics(enabled=scheduler.metrics_reporter.enable_metrics),
        gather=gather,
        gather_stages=partial(_gather, scheduler.pp_group.cpu_group),
        gather_server=partial(_gather, scheduler.world_group.cpu_group),
        vocabulary_size=model.vocab_size,
        weights=_weights(scheduler, settings, gather),
    )


def _weights(scheduler: Any, settings: pdkv.Settings, gather: Gather) -> Weights:
    options = scheduler.server_args
    config = scheduler.model_config
    # For a remote model, `model_path` is a local copy without the weights.
    path = getattr(config, "model_weights", config.model_path)
    drafts = []
    if scheduler.draft_worker:
        drafts = [runner.model for _, runner in scheduler.draft_worker.weight_update_runners()]
    return Weights(
        sample_checkpoint(path, options.revision, options.download_dir, options.load_format),
        settings,
        gather,
        model=scheduler.tp_worker.model_runner.model,
        drafts=drafts,
        version=options.weight_version,
    )


def _gather_in_stage(scheduler: Any, value: Any) -> list[Any]:
    of_teams = _gather(scheduler.attn_cp_cpu_group, _gather(scheduler.attn_tp_cpu_group, value))
    return [each for of_team in of_teams for each in of_team]


def _gather(process_group: Any, value: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size(process_group)
    torch.distributed.all_gather_object(values, value, group=process_group)
    return values
