"""What of a request's prompt this engine can move, and the blocks that hold it."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.groups import Group, groups_of

Tables = list[list[int | None]]  # one for each group that is moved

_NULL_BLOCK = 0  # stands in for a block that vLLM has let go


@dataclass(frozen=True)
class Prompts:
    groups: list[Group]
    divisible: bool  # whether vLLM can keep the start of a load that broke off
    left_out: int  # how many of a prompt's last tokens the decode engine runs itself
    hashes_media: bool

    @classmethod
    def of(cls, config: Any, caches: Any) -> "Prompts":
        groups = groups_of(config, caches)
        # With both of these caches off, vLLM numbers images and the like instead of hashing them.
        media_cache = getattr(config.model_config.multimodal_config, "mm_processor_cache_gb", 1)
        return cls(
            groups,
            divisible=len(caches.kv_cache_groups) == 1 and not _need_the_end(groups),
            left_out=max(1, versions.guessed_tokens(config)),  # the last gives the logits
            hashes_media=bool(media_cache or config.cache_config.enable_prefix_caching),
        )

    @property
    def stops_early(self) -> bool:
        """Whether the prompt engine must compute no more tokens than it offers."""
        return _need_the_end(self.groups)

    def context(self, request: Any) -> bytes | None:
        """All but the tokens that decides a prompt's KV. None if that KV must not be moved."""
        return None if self.obstacle(request) else _context(request)

    def obstacle(self, request: Any) -> str | None:
        """Why a prompt's KV cannot be moved, if it cannot."""
        if request.prompt_embeds is not None:
            return "its prompt is given as embeddings"
        if request.sampling_params is None or request.sampling_params.skip_reading_prefix_cache:
            return "it needs the output of every prompt token, as for the prompt's logprobs"
        if request.mm_features and not self.hashes_media:
            return "vLLM does not hash its media, since both of its caches for them are off"
        return None

    def starts_a_block(self, token: int) -> bool:
        return not any(token % group.block_size for group in self.groups if not group.state)

    def tables(self, blocks: Sequence[list[int]], num_tokens: int, *, whole: bool = True) -> Tables:
        """From vLLM's lists for all its groups. Windows and state exist only in a whole prompt."""
        return [
            _table(group, blocks[group.index], num_tokens)
            if whole or not (group.window or group.state)
            else []
            for group in self.groups
        ]


def _need_the_end(groups: list[Group]) -> bool:
    """These are valid only after exactly the offered tokens, since a step changes or frees them."""
    return any(group.window or group.state or group.compressed for group in groups)


def _table(group: Group, blocks: list[int], num_tokens: int) -> list[int | None]:
    blocks = blocks[: -(-num_tokens // group.block_size)]
    if group.state:  # those before the last token's block are stale, and those after are scratch
        blocks = blocks[-1:]
    return [None if block == _NULL_BLOCK else block for block in blocks]


def _context(request: Any) -> bytes:
    adapter = request.lora_request and request.lora_request.lora_name
    media = [
        (each.identifier, each.mm_position.offset, each.mm_position.length)
        for each in request.mm_features
    ]
    return json.dumps([adapter, request.cache_salt or None, media]).encode()


def shorten(request: Any, num_tokens: int) -> bool:
    """Make a request that has just arrived end after `num_tokens`, unless that splits an image."""
    places = (each.mm_position for each in request.mm_features)
    if any(place.offset + place.length > num_tokens for place in places):
        return False
    dropped = request.num_prompt_tokens - num_tokens
    request.prompt_token_ids = request.prompt_token_ids[:num_tokens]
    del versions.all_tokens(request)[num_tokens:]
    request.num_prompt_tokens, request.max_tokens = num_tokens, 1
    del request.block_hashes[-dropped:]  # no more can rest on those tokens
    request.update_block_hashes()
    return True


def parameter(request: Any, name: str) -> object:
    given = request.kv_transfer_params
    return given.get(name) if isinstance(given, dict) else None


def name_of(request: Any) -> str:
    """For pdkv, which takes only short and unique names; a client chooses most of vLLM's id."""
    return f"{ascii(request.request_id)[1:-1][:200]}#{secrets.token_hex(4)}"


def family_of(request_id: str) -> str | None:
    """The request that this is a sample of. With `n > 1`, vLLM puts the index before its id."""
    index, _, parent = request_id.partition("_")
    return parent if index.isdecimal() and parent else None
