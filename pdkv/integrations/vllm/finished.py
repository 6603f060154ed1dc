"""Which of a finished request's tokens have KV that is written and final, and in which blocks.

vLLM's own count, `num_computed_tokens`, does not say. It includes steps that are only planned,
drafts that may be rejected, and in some releases tokens that were cut off after a stop. So this
goes by the tokens that the request has, and by the steps that have come back.

- **Attention** has a row for each token. Every token but the last has been through the model, and
  no later step writes to its row. That holds for windows and compressed rows too.
- **A state** is overwritten by every step. With async scheduling, one more step is under way when
  a request stops. It takes in the last sampled token, which the next turn has too. So the state is
  then of use once that step has come back.
- **A state with drafts** is written before any draft is accepted, so the step must allow that none
  is. The state's own block therefore has the state after the step's first token, whatever was
  accepted. Later states go to spare blocks.
- **A draft's layers** run after the sampling. Only the output of a later step shows that they have.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.groups import EngineGroup, kinds_of
from pdkv.integrations.vllm.prompts import Prompts, Tables
from pdkv.integrations.vllm.ranks import drafted_tokens


@dataclass(frozen=True)
class Final:
    """The KV that a request leaves behind."""

    tokens: list[int]
    tables: Tables
    after: Any  # the plan of a step that must come back first, or None


def obstacle(scheduler: Any, prompts: Prompts) -> str | None:
    """Why no request of this engine leaves KV that can start a longer prompt, if none does."""
    config = scheduler.vllm_config
    managers = _managers(scheduler, prompts)
    if not is_causal(scheduler, prompts):
        return "the model's KV of a token depends on where the prompt ends"
    if any(each.block_pool is not scheduler.kv_cache_manager.block_pool for each in managers):
        return "its cache has several pools of blocks"
    # A compressor keeps its state in a window.
    has_state = any(group.state or group.compressed for group in prompts.groups)
    has_idle_steps = config.parallel_config.data_parallel_size > 1
    if has_state and has_idle_steps and not versions.idle_steps_spare_states():
        return "before vLLM 0.35, an idle data-parallel rank may overwrite a finished state"
    states = [each for each, group in zip(managers, prompts.groups, strict=True) if group.state]
    if states and drafted_tokens(config):
        if versions.guessed_tokens(config):
            return "its state is only right at tokens whose draft KV rests on guesses"
        if not all(versions.drafts_have_own_states(config, each) for each in states):
            return "its state may hold drafted tokens"
    return None


def is_causal(scheduler: Any, prompts: Prompts) -> bool:
    """False for prefix LMs, diffusion models, and R-SWA, whose window is only for the answer."""
    model = scheduler.vllm_config.model_config
    return not (
        "PrefixLMScheduler" in kinds_of(type(scheduler))
        or getattr(model.hf_text_config, "prefix_lm", False)
        or getattr(model, "is_diffusion", False)
        or any("RSWA" in kinds_of(type(each)) for each in _managers(scheduler, prompts))
    )


def _managers(scheduler: Any, prompts: Prompts) -> list[Any]:
    """vLLM's, for each group that is moved."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return [managers[group.index] for group in prompts.groups]


class Finished:
    """Follows the engine's steps.

    `on_return(plan, ran)` hears of each step before vLLM takes its output. If it has not `ran`,
    vLLM has dropped it, as after a fault.
    """

    def __init__(
        self, scheduler: Any, prompts: Prompts, on_return: Callable[[Any, bool], None]
    ) -> None:
        self._scheduler = scheduler
        self._prompts = prompts
        self._on_return = on_return
        self._drafts = drafted_tokens(scheduler.vllm_config)
        self._guessed = versions.guessed_tokens(scheduler.vllm_config)
        self._states = [group for group in prompts.groups if group.state]
        self._in_flight: deque[Any] = deque()  # plans, the oldest first

        # While vLLM takes a step's output
        self._returned: Any = None  # its plan
        self._sampled: dict[str, tuple[int, list[int]]] = {}  # see `_note_samples`
        self._unpruned: dict[str, Sequence[list[int]]] = {}  # see `_note_and_prune`

        self._update_from_output = scheduler.update_from_output
        scheduler.update_from_output = self._note_and_update
        if any(group.window for group in prompts.groups):
            self._prune = scheduler.kv_cache_manager.remove_skipped_blocks
            scheduler.kv_cache_manager.remove_skipped_blocks = self._note_and_prune

    def on_planned(self, plan: Any) -> None:
        self._in_flight.append(plan)

    def _note_and_update(self, plan: Any, output: Any) -> Any:
        while self._in_flight:
            oldest = self._in_flight.popleft()
            self._on_return(oldest, oldest is plan)
            if oldest is plan:
                self._returned = plan
                break
        if self._drafts:
            self._note_samples(output)
        try:
            return self._update_from_output(plan, output)
        finally:
            self._returned = None
            self._sampled.clear()
            self._unpruned.clear()

    def _note_samples(self, output: Any) -> None:
        """Note how many tokens each request has, and its new ones, which vLLM cuts at a stop."""
        requests = self._scheduler.requests
        for request_id, sampled in zip(
            output.req_ids, output.sampled_token_ids or (), strict=False
        ):
            if request := requests.get(request_id):
                self._sampled[request_id] = request.num_tokens, list(sampled)

    def _note_and_prune(self, request_id: str, *args: Any, **kwargs: Any) -> None:
        """vLLM moves a finished request's windows once more, by its own count of the tokens.

        The blocks that it frees here are intact, since it allocates none before it tells us.
        """
        if self._returned is not None:
            self._unpruned[request_id] = self._scheduler.kv_cache_manager.get_block_ids(request_id)
        self._prune(request_id, *args, **kwargs)

    def final(self, request: Any, blocks: Sequence[list[int]]) -> Final | None:
        """For a request that a sampled token has just stopped. None if it leaves nothing sure."""
        request_id = request.request_id
        if self._returned is None or request_id not in self._returned.num_scheduled_tokens:
            return None
        if request.num_computed_tokens < request.num_tokens - 1:
            return None  # it was preempted while that step ran
        if request.num_preemptions and not versions.preempted_kv_is_sound():
            return None
        later = [plan for plan in self._in_flight if request_id in plan.num_scheduled_tokens]
        if self._drafts and not later and self._ends_a_prefill(request_id):
            return None  # the draft may have written none of it yet
        if self._states:
            tokens = self._tokens_in_state(request, len(later))
        else:
            tokens = self._tokens_in_rows(request, len(later))
        if not tokens:
            return None
        tables = self._prompts.tables(self._unpruned.get(request_id, blocks), len(tokens))
        for group, table in zip(self._prompts.groups, tables, strict=True):
            if not _keep_needed(group, table, len(tokens)):
                return None
        return Final(tokens, tables, after=later[-1] if later else None)

    def _ends_a_prefill(self, request_id: str) -> bool:
        drafts = self._returned.scheduled_spec_decode_tokens.get(request_id, ())
        return bool(self._returned.num_scheduled_tokens[request_id] > 1 + len(drafts))

    def _last_step(self, request: Any) -> tuple[int, list[int]]:
        """How many tokens the request had before the step that stopped it, and all that it gave."""
        if self._drafts:
            return self._sampled[request.request_id]
        return request.num_tokens - 1, [request.all_token_ids[-1]]

    def _tokens_in_rows(self, request: Any, later_steps: int) -> list[int]:
        count = request.num_tokens - 1
        if self._drafts and not later_steps:
            before, _ = self._last_step(request)
            count = before - 1  # the draft may still be writing from there on
        return list(request.all_token_ids[: max(0, count - self._guessed)])

    def _tokens_in_state(self, request: Any, later_steps: int) -> list[int]:
        if later_steps > 1:
            return []  # the state takes in tokens that are not sampled yet
        before, sampled = self._last_step(request)
        tokens = list(request.all_token_ids[:before])
        if later_steps:
            tokens += sampled
        if self._drafts and any(self._is_near_an_edge(each, len(tokens)) for each in self._states):
            return []
        return tokens

    def _is_near_an_edge(self, group: EngineGroup, num_tokens: int) -> bool:
        """Whether the drafts of the last two steps could reach the end of the state's block.

        With a prefix cache, the state is then in the next block, or is replaced by the edge's.
        """
        edge = math.ceil(num_tokens / group.block_size) * group.block_size
        return edge <= num_tokens + 2 * self._drafts


def _keep_needed(group: EngineGroup, table: list[int | None], num_tokens: int) -> bool:
    """Blank the blocks that lie before a window. False if vLLM has let go of one that is needed."""
    first = max(0, num_tokens - group.window) // group.block_size if group.window else 0
    table[:first] = [None] * len(table[:first])
    return None not in table[first:]
