"""A request's prefix hit in an engine that pulls, and whose model has windows or recurrent state.

vLLM's own hit ends where *every* group can go on. A load leaves a state and a window only at its
last token, which is seldom the edge of a block. So the next turn of a chat would find nothing, and
would pull the whole history again, though the full-attention groups hold it.

A load brings its own state and window, and so needs only those groups' blocks. vLLM calls such a
hit *divergent*. Nothing can be computed from its end, which gives three rules:

- Only a request that is about to load gets one. Any other gets vLLM's own hit.
- It ends before the load does, and before the load's windows begin. So the load is never empty, and
  it fills every block of a window or state, none of which another request shares.
- If the load falls short, the request starts again with no blocks (`shortfalls.py`).

vLLM's lookup for connectors keeps neither of the first two rules, and leaves out models that have
windows but no state. So it is replaced here. Its callers are in vLLM's scheduler and in
vllm-ascend's copies of it.
"""

import math
from collections.abc import Callable
from typing import Any

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.groups import EngineGroup


class Hits:
    """`load_end(request)` is the number of tokens that its load would end at, or 0 for no load."""

    def __init__(
        self, scheduler: Any, groups: list[EngineGroup], load_end: Callable[[Any], int]
    ) -> None:
        self._scheduler = scheduler
        self._manager = scheduler.kv_cache_manager
        self._load_end = load_end
        self._prefixes = [group for group in groups if not (group.window or group.state)]
        windows = [group for group in groups if group.window]
        self._longest_window = _longest(windows)
        sizes = [group.block_size for group in (*self._prefixes, *windows)]
        self._alignment = math.lcm(scheduler.block_size, *sizes)
        self._can_diverge = (
            self._manager.enable_caching
            and 0 < len(self._prefixes) < len(groups)
            and len(groups) == len(scheduler.kv_cache_config.kv_cache_groups)
            # A connector that is asked before this one has promised to restore only states.
            and (not windows or _is_asked_first(scheduler.vllm_config.kv_transfer_config))
        )

        # vLLM keeps some windows out of its prefix cache, and computes them again after a hit.
        self.replayed_tokens = 0
        self._uncached_window = 0
        coordinator = self._manager.coordinator
        if versions.since(0, 32):
            self.replayed_tokens = scheduler.prefix_replay_tokens
            cached = scheduler.kv_cache_config.prefix_cacheable_group_ids
            self._uncached_window = _longest([each for each in windows if each.index not in cached])
            self._manager.get_computed_blocks_for_connector = self._look_up
        elif not versions.since(0, 24) and hasattr(coordinator, "find_longest_cache_hit_per_group"):
            # That is vllm-ascend 0.23's own.
            self._find_without_states = coordinator.find_longest_cache_hit_per_group
            coordinator.find_longest_cache_hit_per_group = self._look_up_by_hashes

    def of_every_group(self, request: Any) -> int:
        """The hit from which the engine would compute the request now."""
        tokens: int = self._manager.get_computed_blocks(request)[1]
        return tokens

    def leaves_a_gap(self, hit: int, load_end: int) -> bool:
        """Whether a load after this hit would skip the start of a window that no hit ever has."""
        return bool(self._uncached_window) and hit > max(0, load_end - self._uncached_window)

    def _look_up(self, request: Any, *limit: int | None) -> tuple[Any, int, int, bool]:
        """The hit's blocks, its tokens, vLLM's `shared_prefix_boundary`, and whether it diverges.

        From 0.35 on, vLLM may pass a `limit` to the tokens.
        """
        blocks, tokens, boundary = self._manager.get_computed_blocks(request, *limit)
        load_end = self._load_end(request) if self._can_diverge else 0
        if not load_end:
            return blocks, tokens, boundary, False
        before_windows = max(0, load_end - max(1, self._longest_window))
        most = min([before_windows, *(each for each in limit if each is not None)])
        prefix_blocks, prefix_tokens = self._hit_of_prefixes(request, most)
        if prefix_tokens > tokens or self.leaves_a_gap(tokens, load_end):
            return prefix_blocks, prefix_tokens, 0, True
        return blocks, tokens, boundary, False

    def _hit_of_prefixes(self, request: Any, most: int) -> tuple[Any, int]:
        """The whole blocks that every group of full attention has, and none of any other group."""
        find = self._manager.coordinator.find_longest_cache_hit_per_group
        found, lengths = find(request.block_hashes, most)
        tokens = min(lengths[group.index] for group in self._prefixes)
        tokens -= tokens % self._alignment
        kept: list[list[Any]] = [[] for _ in found]
        for group in self._prefixes:
            kept[group.index] = found[group.index][: tokens // group.block_size]
        return self._manager.create_kv_cache_blocks(tuple(kept)), tokens

    def _look_up_by_hashes(self, block_hashes: list[Any], most: int) -> Any:
        """The hit's blocks and its tokens, for vllm-ascend 0.23's recompute scheduler.

        That takes a divergent hit for every request, and computes on from it if nothing is loaded.
        """
        requests = self._scheduler.requests.values()
        request = next(each for each in requests if each.block_hashes is block_hashes)
        blocks, tokens = self._manager.coordinator.find_longest_cache_hit(block_hashes, most)
        load_end = self._load_end(request)
        if tokens >= load_end:
            return blocks, tokens
        return self._find_without_states(block_hashes, min(most, load_end - 1))


def forbid_divergent_hits(scheduler: Any) -> None:
    """In vLLM 0.24 to 0.31, give every request of either role the hit that all groups share.

    Up to 0.27, vLLM takes a divergent hit whenever there is a connector. Up to 0.26 it even
    computes on from one if nothing is loaded, with a state that is not the prompt's. So does
    vllm-ascend's balancing scheduler in any release, which only `kv_both` may use.
    """
    balances = getattr(scheduler, "_balance_enabled", False)
    if not versions.since(0, 24) or (versions.since(0, 32) and not balances):
        return
    manager = scheduler.kv_cache_manager
    coordinator = manager.coordinator

    def look_up(request: Any) -> tuple[Any, ...]:
        return *manager.get_computed_blocks(request), False

    def look_up_by_hashes(block_hashes: list[Any], most: int) -> tuple[Any, Any]:
        blocks, tokens, *_ = coordinator.find_longest_cache_hit(block_hashes, most)
        return blocks, tokens if gives_one_length else (tokens,) * len(blocks)

    if versions.since(0, 27) and not balances:
        manager.get_computed_blocks_for_connector = look_up
    elif hasattr(coordinator, "find_longest_cache_hit_per_group"):  # only with several groups
        # vLLM's gives a length for each group, and vllm-ascend 0.24's gives one for all.
        gives_one_length = isinstance(coordinator.find_longest_cache_hit_per_group([], 0)[1], int)
        coordinator.find_longest_cache_hit_per_group = look_up_by_hashes


def _longest(windows: list[EngineGroup]) -> int:
    return max((group.window or 0 for group in windows), default=0)


def _is_asked_first(transfer: Any) -> bool:
    """Whether this connector is the engine's only one, or the first of a MultiConnector's."""
    children = transfer.kv_connector_extra_config.get("connectors")
    return not children or children[0]["kv_connector"] == "PdkvConnector"
