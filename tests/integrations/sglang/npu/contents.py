"""What a model would keep of a prompt, and where. Nothing here comes from pdkv or from `KVArgs`.

Each value follows from what it is in the whole model: its layer, its part, its head and its token.
Its place on a rank is found as SGLang's attention finds it, through the pools' accessors and the
request's slots. A prefill writes the values there, and a decode rank must have them there.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.hardware_backend.npu.memory_pool_npu import _mla_fia_nz_scatter_indices
from sglang.srt.utils import get_bool_env_var

CHOICES = 4093


@cache
def noise(width):
    generator = torch.Generator().manual_seed(width)
    return torch.randint(256, (2, CHOICES, width), dtype=torch.uint8, generator=generator)


@dataclass
class Kept:
    """One part of one layer, on one rank, for one request."""

    name: str
    tensor: torch.Tensor
    width: int  # of a row, in the tensor's values
    locate: Callable  # the rows of some tokens, as [token, head] or [token, head, piece]
    tokens: range  # that are needed, once the prompt is computed up to `end`
    reach: range  # the tokens whose rows belong to the request, needed or not
    heads: range = range(1)
    shifts: bool = False  # each chunk moves the earlier tokens to other rows

    @property
    def rows(self):
        return self.tensor.view(-1, self.width).view(torch.uint8)

    def places(self, tokens):
        return self.locate(torch.tensor(tokens, dtype=torch.long)).long()

    def read(self):
        return self.rows[self.places(self.tokens)].flatten()

    def write(self, prompt, start):
        tokens = [token for token in self.tokens if token >= start or self.shifts]
        if tokens:
            places = self.places(tokens)
            self.rows[places] = self.values(prompt, tokens).view(*places.shape, -1)

    def values(self, prompt, tokens):
        pieces = self.places(tokens[:1]).numel() // len(self.heads)
        of_token, of_head = noise(pieces * self.rows.shape[1])
        by_token = [(token * 1031 + prompt[token]) % CHOICES for token in tokens]
        by_head = [zlib.crc32(f"{self.name} {head}".encode()) % CHOICES for head in self.heads]
        return of_token[by_token].unsqueeze(1) ^ of_head[by_head]


class Keeper:
    """Lists what one model, the target or its draft, keeps of a request's first `end` tokens."""

    def __init__(self, runner, req, end):
        self.runner = runner
        self.config = runner.model_config
        self.pool = runner.token_to_kv_pool
        self.requests = runner.req_to_token_pool
        self.row = int(req.kv.req_pool_idx)
        self.end = end
        self.page = runner.token_to_kv_pool_allocator.page_size
        self.pages = self.requests.req_to_token[self.row, : end : self.page].long() // self.page
        self.all_pages = range(len(self.pages) * self.page)
        self.layers = range(runner.layer_info.start_layer, runner.layer_info.end_layer)

    def slots(self, tokens):
        return self.pages[tokens // self.page] * self.page + tokens % self.page

    def window_slots(self, tokens):
        first_slots = self.pages[tokens // self.page] * self.page
        return self.pool.translate_loc_from_full_to_swa(first_slots) + tokens % self.page

    def window(self):
        first = max(0, self.end - self.runner.sliding_window_size) // self.page * self.page
        return range(first, self.end), range(first, self.all_pages.stop)

    def heads(self, total):
        """As SGLang's QKVParallelLinear shares them out."""
        rank, ranks = self.runner.model.attention_place
        count = max(1, total // ranks)
        first = rank // max(1, ranks // total) * count
        return range(first, first + count)

    def kept(self):
        if hasattr(self.config.hf_config, "compress_ratios"):
            yield from self.compressed()
            return
        hybrid = mambaish_config(self.config)
        layers = self.layers
        if hybrid and not self.runner.is_draft_worker:
            layers = [layer for layer in layers if layer in hybrid.full_attention_layer_ids]
            for layer in set(self.layers) - set(layers):
                yield from self.recurrent(layer, hybrid)
        elif hybrid:
            layers = [0]
        for layer in layers:
            yield from self.latent(layer) if self.runner.use_mla_backend else self.attention(layer)

    def by_token(self, name, tensor, heads, slots, tokens, reach):
        count = len(heads)
        width = tensor.shape[-1]

        def locate(tokens):
            return slots(tokens).unsqueeze(1) * count + torch.arange(count)

        return Kept(name, tensor, width, locate, tokens, reach, heads)

    def by_row(self, name, tensor, ratio):
        """A row for each `ratio` tokens, which counts as its last token's."""

        def locate(tokens):
            return self.slots(tokens) // ratio

        tokens = range(ratio - 1, self.end, ratio)
        return Kept(name, tensor, tensor.shape[-1], locate, tokens, self.all_pages)

    def ring(self, name, tensor, size, ratio):
        """The tokens that are not yet in a row of `ratio`."""

        def locate(tokens):
            return self.row * size + tokens % size

        pending = range(self.end - self.end % ratio, self.end)
        return Kept(name, tensor, tensor.shape[-1], locate, pending, range(size))

    def attention(self, layer):
        pool = self.pool
        has_window = layer in (self.runner.layer_info.swa_attention_layer_ids or ())
        if has_window and self.runner.is_draft_worker:
            return  # SGLang does not move such a draft's KV
        if has_window:
            where = (self.heads(self.config.hf_config.swa_num_key_value_heads), self.window_slots)
            where += self.window()
        else:
            heads = self.heads(self.config.hf_text_config.num_key_value_heads)
            where = (heads, self.slots, range(self.end), self.all_pages)
        yield self.by_token(f"K {layer}", pool.get_key_buffer(layer), *where)
        yield self.by_token(f"V {layer}", pool.get_value_buffer(layer), *where)
        if getattr(pool, "is_modelslim_mxfp8", False):
            scales, _ = pool.get_kv_scale_buffer(layer)  # those of V come with the weights
            yield self.by_token(f"scales {layer}", scales.flatten(-2), *where)
        if layer in getattr(pool, "index_k_layer_id_mapping", ()):
            yield self.by_row(f"index {layer}", pool.get_index_k_buffer(layer), 1)
        if hasattr(pool, "qsa_ring_size"):
            ratio, size = pool.qsa_compress_ratio, pool.qsa_ring_size
            yield self.by_row(f"index {layer}", pool.get_qsa_compressed_k_buffer(layer), ratio)
            yield self.ring(f"keys {layer}", pool.get_qsa_key_state_buffer(layer), size, ratio)
            yield self.ring("positions", pool.qsa_rope_position_buffer, size, ratio)

    def latent(self, layer):
        pool, local = self.pool, layer
        if hasattr(pool, "full_kv_pool"):
            pool, local = pool.full_kv_pool, pool.full_attention_layer_id_mapping[layer]
        if local not in pool._kv_buffer_layer_ids():
            return  # another rank has this layer
        at = pool._kv_local_offset(local)
        is_nz = get_bool_env_var("SGLANG_USE_FIA_NZ") and not pool.dsa_kv_cache_store_c8
        for name, tensor in (("latent", pool.k_buffer[at]), ("rope", pool.v_buffer[at])):
            if not tensor.numel():
                continue
            kept = self.by_row(f"{name} {layer}", tensor, 1)
            if is_nz:
                kept.width = 32 // tensor.itemsize
                kept.locate = self.nz(tensor.shape[-1], pool.physical_page_size, kept.width)
            yield kept
        if local not in pool.indexer_layer_id_to_slot:
            return
        slot, ratio = pool.indexer_layer_id_to_slot[local], pool.index_kpool
        yield self.by_row(f"index {layer}", pool.index_k_buffer[slot], ratio)
        if pool.index_k_scale_buffer is not None:
            yield self.by_row(f"index scale {layer}", pool.index_k_scale_buffer[slot], ratio)
        if pool.kpool_use_compress:
            for name, tail in zip("KS", pool.get_compress_tail_buffers(local), strict=True):
                if tail.numel():
                    yield self.ring(f"tail {name} {layer}", tail, tail.shape[1], ratio)

    def nz(self, width, page, lane):
        def locate(tokens):
            rows = _mla_fia_nz_scatter_indices(self.slots(tokens), width, page, lane)
            return rows.view(len(tokens), 1, width // lane)

        return locate

    def recurrent(self, layer, hybrid):
        """A convolution's last inputs, in its last rows, and the state after the last token."""
        shape = hybrid.mamba2_cache_params.shape
        state = self.runner.token_to_kv_pool_allocator.state.pool
        at = state.mamba_layer_ids.index(layer)
        slot = int(self.requests.req_index_to_mamba_index_mapping[self.row])
        last = range(self.end - 1, self.end)
        temporal = state.mamba_cache.temporal[at].flatten(2)
        heads = self.heads(shape.num_heads)
        yield self.by_token(f"state {layer}", temporal, heads, lambda x: x * 0 + slot, last, last)

        for sibling in state._slot_siblings:  # such as the last tokens, for n-gram embeddings
            for name, tensor, _, of_layer in sibling.iter_transfer_state_entries():
                if of_layer == layer or of_layer >= self.config.num_hidden_layers:
                    whole = tensor.flatten(1)
                    yield Kept(name, whole, whole.shape[1], lambda x: x * 0 + slot, last, last)

        conv = state.mamba_cache.conv[0][at]
        _, rows, channels = conv.shape
        width = shape.head_dim  # of a head, which is the same in each part of these models
        first = 0
        for part, total in zip("qkv", shape.conv_shard_groups, strict=True):
            heads = self.heads(total // width)

            def locate(tokens, first=first, heads=heads):
                row = (slot + 1) * rows - (self.end - tokens)
                return row.unsqueeze(1) * (channels // width) + first + torch.arange(len(heads))

            tokens = range(max(0, self.end - shape.conv_kernel + 1), self.end)
            reach = range(self.end - shape.conv_kernel + 1, self.end)
            yield Kept(
                f"conv {part} {layer}", conv, width, locate, tokens, reach, heads, shifts=True
            )
            first += len(heads)

    def compressed(self):
        """DeepSeek-V4: a window in every layer, and rows of several tokens in most."""
        pool = self.pool
        for layer in self.layers:
            window = pool.swa_kv_pool.kv_buffer[pool._swa_local_layer_id(layer)]
            yield self.by_token(
                f"window {layer}", window, range(1), self.window_slots, *self.window()
            )
            ratio = pool.compression_ratios[layer]
            if not ratio or layer not in pool.sources_by_ratio[ratio]:
                continue
            rows = self.by_row(f"rows {layer}", pool.get_compress_buffer(layer), ratio)
            if ratio == 128:
                self.in_own_pages(rows)
            else:
                yield self.by_row(f"index {layer}", pool.get_index_k(layer), ratio)
                if pool.get_index_scale(layer).numel():
                    yield self.by_row(f"index scale {layer}", pool.get_index_scale(layer), ratio)
            yield rows
            if ratio == 4:
                yield self.overlapping(f"state {layer}", pool.get_attention_compress_states(layer))
                yield self.overlapping(
                    f"index state {layer}", pool.get_indexer_compress_states(layer)
                )
            elif ratio > 1:
                state = pool.get_attention_compress_states(layer)
                yield self.ring(
                    f"state {layer}", state.kv_score_buffer.kv_score, state.ring_size, ratio
                )
        if pool.swa_valid_from is not None:
            last = range(self.end - 1, self.end)
            yield Kept("valid from", pool.swa_valid_from, 1, lambda x: x * 0 + self.row, last, last)

    def in_own_pages(self, kept):
        size = self.requests.c128_page_size
        pages = self.requests.req_to_c128_sidecar[self.row].long()
        kept.locate = lambda tokens: pages[tokens // 128 // size] * size + tokens // 128 % size
        kept.reach = range(0, -(-(self.end // 128) // size) * size * 128, 128)

    def overlapping(self, name, state):
        """The next row of four tokens is also made of the four before them."""

        def locate(tokens):
            return state.translate_from_swa_loc_to_state_loc(self.window_slots(tokens))

        tensor = state.kv_score_buffer.kv_score
        tokens = range(max(0, self.end - self.end % 4 - 4), self.end)
        return Kept(name, tensor, tensor.shape[-1], locate, tokens, self.window()[1])


def runners(scheduler):
    """The target's runner, and that of the draft whose KV SGLang moves."""
    found = {"": scheduler.tp_worker.model_runner}
    if scheduler.draft_worker:
        for _, runner in scheduler.draft_worker.weight_update_runners()[:1]:
            found["draft "] = runner
    return found


def kept_of(scheduler, req, end):
    for prefix, runner in runners(scheduler).items():
        for kept in Keeper(runner, req, end).kept():
            kept.name = prefix + kept.name
            yield kept


def memory_of(scheduler):
    """The bytes of every large tensor in a rank's pools, by their address."""
    found, seen = {}, set()

    def visit(thing):
        if id(thing) in seen:
            return
        seen.add(id(thing))
        if isinstance(thing, torch.Tensor):
            storage = thing.untyped_storage()
            if thing.ndim > 1 and thing.numel():
                found[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage)
        elif isinstance(thing, list | tuple | dict):
            for each in thing.values() if isinstance(thing, dict) else thing:
                visit(each)
        elif type(thing).__module__.startswith("sglang."):
            visit(getattr(thing, "__dict__", None))

    for runner in runners(scheduler).values():
        visit(runner.token_to_kv_pool)
    return found
