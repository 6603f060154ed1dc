"""A decode engine of `modelless.py` that plans steps ahead, and that has drafts.

Each step runs as late as it can, just before its output is taken. As in a real worker, the model
goes by its own count of a request's tokens. It knows of no stop, and it writes the KV of drafts
that it will reject.
"""

import itertools
import math
import zlib
from collections import deque
from dataclasses import dataclass
from unittest import mock

import torch
from vllm.config import SpeculativeConfig
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import DraftTokenIds

from tests.integrations.vllm import modelless

STOP = 2
AFTER_STOP = 3  # what the model goes on with
_REJECTED = 4


@dataclass
class _Progress:
    preemptions: int
    computed: int


class Pipelined(modelless.Engine):
    """`ahead` steps are in flight beside the one that runs. Of `drafts`, `accepted` are in turn."""

    def __init__(self, role="consumer", *, ahead=0, drafts=0, accepted=(0,), **options):
        self._ahead = ahead
        self._drafts = drafts
        self._accepted = itertools.cycle(accepted)
        self._planned = deque()
        self._scripts = {}
        self._progress = {}
        super().__init__(role, **options)

    def _scheduler(self, caches):
        config = self.config
        if self._drafts:
            config.speculative_config = SpeculativeConfig(
                method="ngram", num_speculative_tokens=self._drafts, prompt_lookup_max=2
            )
        if not self._ahead:
            return super()._scheduler(caches)
        config.scheduler_config.async_scheduling = True
        with mock.patch.object(modelless, "Scheduler", AsyncScheduler):
            return super()._scheduler(caches)

    def ask(self, prompt, parameters, answer, *, max_tokens=400, **more):
        """Start a request to which the model gives this answer, and then `STOP`."""
        sampling = {"stop_token_ids": [STOP]}
        asked = modelless.request(
            prompt, parameters, max_tokens=max_tokens, sampling=sampling, **more
        )
        self._scripts[asked.request_id] = [*prompt, *answer, STOP, *[AFTER_STOP] * 32]
        return self.add(asked)

    def step(self):
        while len(self._planned) <= self._ahead:
            plan = self.scheduler.schedule()
            views = {name: self._view(name) for name in plan.num_scheduled_tokens}
            self._planned.append((plan, views))
        self._plan, self._views = self._planned.popleft()
        with mock.patch.object(self.scheduler, "schedule", return_value=self._plan):
            super().step()
        if self._drafts and not self._ahead:
            names = list(self._views)
            proposed = [[_REJECTED] * self._drafts for _ in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, proposed))

    def settle(self):
        """Run the steps that are in flight."""
        for _ in range(self._ahead):
            self.step()

    def count(self, name):
        self._keep_stats()  # 0.23 takes a step's counts before it ends the step's requests
        return super().count(name)

    def _view(self, name):
        """What a worker is told of a request."""
        running = self.scheduler.requests[name]
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        return running, running.num_preemptions, running.num_computed_tokens, tables

    def _run(self, name, count):
        running, preemptions, planned_stop, tables = self._views[name]
        progress = self._progress.get(name)
        if not progress or progress.preemptions != preemptions:
            progress = self._progress[name] = _Progress(preemptions, planned_stop - count)
        drafted = len(self._plan.scheduled_spec_decode_tokens.get(name, ()))
        accepted = min(drafted, next(self._accepted)) if drafted else 0
        script, start = self._scripts[name], progress.computed
        sure = start + count - drafted
        progress.computed = sure + accepted
        values = self._values(running, script[: sure + accepted] + [_REJECTED] * drafted)
        values = values[: start + count]
        for rules, table, heads in zip(self._rules, tables, self._heads, strict=True):
            if rules.state:
                self._write_states(rules.block_size, table, heads, values, sure, accepted)
                continue
            positions = torch.arange(start, start + count)
            blocks = torch.tensor(table)[positions // rules.block_size]
            for head, number in heads:
                head[blocks, positions % rules.block_size] = values[start:] + number
        if sure < running.num_tokens and not drafted:  # a chunk of a prompt
            return []
        return script[sure : sure + accepted + 1]

    def _values(self, running, tokens):
        adapter = running.lora_request and self.adapters[running.lora_request.lora_int_id]
        seed = zlib.crc32(repr((self._salts[running.request_id], self.weights, adapter)).encode())
        sums = itertools.accumulate(
            tokens, lambda so_far, token: zlib.crc32(b"%d" % token, so_far), initial=seed
        )
        return (torch.tensor(list(sums)[1:]) % 2**19 * 16).float()[:, None]

    def _write_states(self, size, table, heads, values, sure, accepted):
        """The state after the `sure` tokens, and in the next blocks those after each draft.

        If the accepted tokens reach a block's edge, that block then gets the state at the edge.
        """
        own = math.ceil(len(values) / size) - 1
        edge = (sure + accepted) // size * size
        for head, number in heads:
            for block, value in zip(table[own:], values[sure - 1 :], strict=False):
                head[block] = value + number
            if edge >= sure:
                head[table[edge // size - 1]] = values[edge - 1] + number
