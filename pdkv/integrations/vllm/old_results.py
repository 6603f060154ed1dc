"""Keeps new requests from what vLLM computed with earlier weights.

vLLM's prefix cache and its encoder's cache outlive a change of the weights or of an adapter, unless
the operator clears them, which vLLM does only while no block is in use. A prompt engine would then
offer old KV under the new weights' name, and a decode engine would join new KV to old.
"""

import secrets
from collections.abc import Callable
from typing import Any

Requests = Callable[[Any], bool]  # says whether a request is among them


class OldResults:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._changes = 0
        self._encoded: set[str] = set()  # media that the encoder's cache had at any change

    def disown(self, old: Requests) -> None:
        """Nothing cached so far is hit again, nor is what the `old` requests go on to compute."""
        scheduler = self._scheduler
        # A block does not show which adapter it is for, so all lose their hashes. None is freed.
        blocks = range(scheduler.kv_cache_config.num_blocks)
        scheduler.kv_cache_manager.evict_blocks(set(blocks))
        self._changes += 1
        self._encoded.update(scheduler.encoder_cache_manager.cached)
        for request in scheduler.requests.values():
            if request.is_finished():
                continue
            if old(request):
                _hash_apart(request)
            if not request.num_computed_tokens:
                self.avoid_in(request)

    def avoid_in(self, request: Any) -> None:
        """Have the request's media encoded again, under another key, if an old result is cached."""
        for feature in request.mm_features:
            if feature.identifier in self._encoded:
                feature.identifier += f" after change {self._changes}"


def _hash_apart(request: Any) -> None:
    """Give the request's blocks hashes that no other request has."""
    request.cache_salt = secrets.token_hex(16)
    request.block_hashes.clear()
    request.update_block_hashes()
