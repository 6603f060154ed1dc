"""What the backend needs to know of one of SGLang's scheduler processes, on either side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import pdkv
from pdkv.integrations.checkpoints import sample_checkpoint
from pdkv.integrations.sglang.first_token import FirstToken
from pdkv.integrations.sglang.metrics import Metrics
from pdkv.integrations.sglang.pools import Pools, unsupported
from pdkv.integrations.sglang.transfer import Prompt
from pdkv.integrations.sglang.weights import Weights


@dataclass(frozen=True)
class Rank:
    pools: Pools
    first_token: FirstToken
    settings: pdkv.Settings
    metrics: Metrics
    gather: Callable[[Any], list[Any]]  # one value from each rank of the engine, once all call it
    vocabulary: int
    weights: Weights
    engine: int = 0  # its place among the data-parallel engines of a server

    @property
    def leads(self) -> bool:
        return self.pools.rank == 0

    def identity_of(self, prompt: Prompt) -> dict[str, str]:
        return {"weights": self.weights.name} | prompt.identity

    def tokens(self, prompt: Sequence[int]) -> Any:
        """SGLang puts a hash in an image's place, which two servers need not agree on.

        The images themselves are compared as a part of the identity.
        """
        return np.minimum(np.asarray(prompt, np.int64), self.vocabulary)


def describe(queue: Any, args: Any, parallel: Any, disagg: Any, storage: Any) -> Rank:
    """From SGLang's bootstrap queue or preallocation queue, and its settings."""
    scheduler, prefill = queue.scheduler, disagg.disaggregation_mode == "prefill"
    options, model = scheduler.server_args, scheduler.model_config
    for present, what, remedy in (
        (parallel.pp_size > 1, "pipeline parallelism", "leave out --pp-size"),
        (parallel.attn_cp_size > 1, "context parallelism", "leave out --attn-cp-size"),
        (parallel.attn_dcp_size > 1, "context parallelism", "leave out --dcp-size"),
        (
            prefill and parallel.num_dp_ranks > 1,
            "data parallelism in a prefill server",
            _SEVERAL_SERVERS,
        ),
        (scheduler.enable_hisparse, "HiSparse", "leave out --enable-hisparse"),
        (disagg.enable_pd_role_switch, "switching roles", "leave out --enable-pd-role-switch"),
    ):
        if present:
            raise unsupported(what, remedy)
    settings, draft = pdkv.Settings.load(), queue.draft_token_to_kv_pool
    window = next(iter(storage.retained_window_lengths().values()), None)
    pools = Pools(
        args,
        queue.token_to_kv_pool,
        model.get_total_num_kv_heads(),
        parallel.attn_tp_rank,
        parallel.attn_tp_size,
        window,
        model.get_swa_num_kv_heads(1) if window else 0,
        draft,
        _draft_model(model, options).get_total_num_kv_heads() if draft is not None else 0,
    )
    gather = partial(_gather, scheduler.attn_tp_cpu_group)
    return Rank(
        pools,
        FirstToken(queue.metadata_buffers, args.aux_data_ptrs),
        settings,
        Metrics(scheduler.metrics_reporter.enable_metrics),
        gather,
        model.vocab_size,
        _weights(scheduler, settings, gather),
        parallel.dp_rank or 0,
    )


_SEVERAL_SERVERS = "put several prefill servers behind the router"


def _weights(
    scheduler: Any, settings: pdkv.Settings, gather: Callable[[Any], list[Any]]
) -> Weights:
    options, config, draft = scheduler.server_args, scheduler.model_config, scheduler.draft_worker
    path = getattr(config, "model_weights", config.model_path)  # the first, if they are remote
    return Weights(
        sample_checkpoint(path, options.revision, options.download_dir, options.load_format),
        settings,
        gather,
        model=scheduler.tp_worker.model_runner.model,
        drafts=[runner.model for _, runner in draft.weight_update_runners()] if draft else [],
        version=options.weight_version,
    )


def _draft_model(model: Any, options: Any) -> Any:
    return type(model).from_server_args(
        options,
        model_path=options.speculative_draft_model_path,
        model_revision=options.speculative_draft_model_revision,
        is_draft_model=True,
    )


def _gather(group: Any, value: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group=group)
    return values
