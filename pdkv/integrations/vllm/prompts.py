"""What of a request's prompt this engine can move, and the blocks that hold it."""

import hashlib
import json
import math
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.groups import EngineGroup, groups_of

Tables = list[list[int | None]]  # one for each group that is moved

_NULL_BLOCK = 0  # stands in for a block that vLLM has let go


@dataclass(frozen=True)
class Label:
    """What a request's KV depends on, for the `context=` and `tokens=` of an offer or a pull.

    The placeholder tokens of any two images are alike. So the hash of each image or the like stands
    in for the first of them, and two prompts agree exactly as far as their KV does.
    """

    context: bytes  # the adapter's name and the cache salt
    media: dict[int, int]  # by position, what stands in for a token

    @classmethod
    def of(cls, request: Any) -> "Label":
        adapter = request.lora_request and request.lora_request.lora_name
        media: dict[int, int] = {}
        for each in request.mm_features:
            start, length = each.mm_position.offset, each.mm_position.length
            words = array("q", hashlib.sha256(f"{length}:{each.identifier!a}".encode()).digest())
            media.update(zip(range(start, start + length), words, strict=False))
        return cls(json.dumps([adapter, request.cache_salt or None]).encode(), media)

    def tokens(self, token_ids: Sequence[int]) -> Sequence[int]:
        if not self.media:
            return token_ids
        return [self.media.get(at, token) for at, token in enumerate(token_ids)]


@dataclass(frozen=True)
class Prompts:
    """The rules for moving a prompt, which follow from the engine's configuration."""

    groups: list[EngineGroup]  # those that are moved
    divisible: bool  # whether vLLM can keep the start of a load that broke off
    left_out: int  # how many of a prompt's last tokens the decode engine runs itself
    hashes_media: bool  # whether vLLM identifies an image or the like by its content

    @classmethod
    def of(cls, config: Any, caches: Any) -> "Prompts":
        groups = groups_of(config, caches)
        # With both of these caches off, vLLM numbers images and the like instead of hashing them.
        media = config.model_config.multimodal_config
        media_cache = media is None or media.mm_processor_cache_gb
        return cls(
            groups,
            divisible=len(caches.kv_cache_groups) == 1 and not _valid_only_at_the_end(groups),
            # It runs at least the last token, whose logits give the first token of the answer.
            left_out=max(1, versions.guessed_tokens(config)),
            hashes_media=bool(media_cache or config.cache_config.enable_prefix_caching),
        )

    @property
    def stops_early(self) -> bool:
        """Whether the prompt engine must compute no more tokens than it offers."""
        return _valid_only_at_the_end(self.groups)

    def label(self, request: Any) -> Label | None:
        """None if its KV must not be moved. Take it on arrival, before its media are renamed."""
        return None if self.obstacle(request) else Label.of(request)

    def obstacle(self, request: Any) -> str | None:
        """Why a prompt's KV cannot be moved, if it cannot."""
        if request.prompt_embeds is not None:
            return "its prompt is given as embeddings"
        if request.sampling_params is None or versions.takes_no_load(request):
            return "it needs the output of every prompt token, as for the prompt's logprobs"
        if request.mm_features and not self.hashes_media:
            return "vLLM does not hash its media, since both of its caches for them are off"
        return None

    def starts_a_block(self, token: int) -> bool:
        """Whether this token is the first of a block, in every group that has blocks of tokens."""
        return all(token % group.block_size == 0 for group in self.groups if not group.state)

    def tables(self, blocks: Sequence[list[int]], num_tokens: int, *, whole: bool = True) -> Tables:
        """The block tables of the first `num_tokens`, from vLLM's lists for all its groups.

        Windows and state move last, so their tables are empty until the prompt is `whole`.
        """
        tables: Tables = []
        for group in self.groups:
            if (group.window or group.state) and not whole:
                tables.append([])
            else:
                tables.append(_table(group, blocks[group.index], num_tokens))
        return tables


def _valid_only_at_the_end(groups: list[EngineGroup]) -> bool:
    """Whether some group is valid only right after the last token that was computed.

    One more token overwrites a state, moves a window, or completes a compressed row.
    """
    return any(group.window or group.state or group.compressed for group in groups)


def _table(group: EngineGroup, blocks: list[int], num_tokens: int) -> list[int | None]:
    blocks = blocks[: math.ceil(num_tokens / group.block_size)]
    if group.state:  # those before the last token's block are stale, and those after are scratch
        blocks = blocks[-1:]
    return [None if block == _NULL_BLOCK else block for block in blocks]


def shorten(request: Any, num_tokens: int) -> bool:
    """Cut the prompt of a request that has just arrived to `num_tokens`.

    False if that would cut into an image or the like. The request is then left as it is.
    """
    places = (each.mm_position for each in request.mm_features)
    if any(place.offset + place.length > num_tokens for place in places):
        return False
    dropped = request.num_prompt_tokens - num_tokens
    request.prompt_token_ids = request.prompt_token_ids[:num_tokens]
    del versions.all_tokens(request)[num_tokens:]
    request.num_prompt_tokens = num_tokens
    request.max_tokens = 1
    # At most one hash for each dropped token covers it. Any others that go are made again.
    del request.block_hashes[-dropped:]
    request.update_block_hashes()
    return True


def transfer_param(request: Any, name: str) -> object:
    """One of the request's `kv_transfer_params`, which a client may have filled with anything."""
    given = request.kv_transfer_params
    return given.get(name) if isinstance(given, dict) else None


def new_name_for(request: Any) -> str:
    """A request id for pdkv, which is another each time.

    pdkv needs ids that are short, printable and unique, but a client chooses most of vLLM's.
    """
    printable = ascii(request.request_id)[1:-1]
    return f"{printable[:200]}#{secrets.token_hex(4)}"


def parent_of(request_id: str) -> str | None:
    """The id of the client's request, if this is one of its several samples.

    With `n > 1`, vLLM makes a request for each sample, with an id such as "2_PARENT".
    """
    index, _, parent = request_id.partition("_")
    return parent if index.isdecimal() and parent else None


def is_first_sample(request: Any) -> bool:
    """True for a request with `n = 1` too."""
    return not parent_of(request.request_id) or request.request_id.startswith("0_")
