"""A transformers model whose KV lives in a paged cache, to show that pulled KV gives right text."""

import contextlib
import inspect
import math
import os
from collections.abc import Sequence
from typing import Any

import pdkv
from pdkv.errors import require
from pdkv.settings.parse import quoted
from pdkv.tools.rig.engine import Engine
from pdkv.tools.rig.prompt import LOOPBACK

_REMEDY = "install pdkv's 'model' extra: in its checkout, pip install '.[model]'"


def load(name: str) -> tuple[Any, Any]:
    """A tokenizer and a float32 model, from a folder, the local cache or else the Hub."""
    torch = require("torch", _REMEDY)
    transformers = require("transformers", _REMEDY)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // 2))  # two engines share the host

    def read(**where: bool) -> tuple[Any, Any]:
        kind = transformers.AutoModelForCausalLM
        model = kind.from_pretrained(name, dtype=torch.float32, **where)
        return transformers.AutoTokenizer.from_pretrained(name, **where), model

    with contextlib.suppress(OSError, ValueError):
        transformers.logging.disable_progress_bar()
        return read(local_files_only=True)
    try:
        transformers.logging.enable_progress_bar()
        return read()
    except (OSError, ValueError) as error:
        raise pdkv.InvalidArgumentError(
            f"cannot load the model {quoted(name)}; give a folder, or the name of a causal "
            f"language model on the Hugging Face Hub ({str(error).strip().splitlines()[0]})"
        ) from None


def encode(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a prompt: a user's turn, if the model is made for chat."""
    if not tokenizer.chat_template:
        return list(tokenizer.encode(text))
    turn = [{"role": "user", "content": text}]
    chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(chat, add_special_tokens=False))


class PagedModel:
    """Runs a model with its KV in `self.cache`, in the blocks that the caller chooses.

    `generate` always runs a prompt's last token itself, because it needs that token's logits. So
    the KV that is prefilled, offered and pulled is that of `tokens[:-1]`.
    """

    def __init__(self, model: Any, *, num_blocks: int, block_size: int = 16) -> None:
        self._torch = require("torch", _REMEDY)
        self._new_past = require("transformers", _REMEDY).DynamicCache
        self._model = model
        renamed = "cache" in inspect.signature(model.forward).parameters  # in transformers 5
        self._past_keyword = "cache" if renamed else "past_key_values"
        past = self._new_past()
        try:
            self._forward([0], past)
            (shape,) = {each.shape for layer in past.layers for each in (layer.keys, layer.values)}
        except (AttributeError, IndexError, TypeError, ValueError):
            raise pdkv.InvalidArgumentError(
                f"{quoted(model.name_or_path)} does not keep one size of K and V in every layer; "
                "try HuggingFaceTB/SmolLM2-135M-Instruct"
            ) from None
        self.cache = pdkv.KVCache.allocate(
            layers=len(past.layers),
            num_blocks=num_blocks,
            block_size=block_size,
            kv_heads=shape[1],
            head_dim=shape[3],
            dtype="float32",
            device="cpu",
            model=model.name_or_path,
        )

    def _forward(self, tokens: Sequence[int], past: Any) -> Any:
        """Adds the tokens' KV to `past`, and gives the logits of the next token."""
        with self._torch.no_grad():
            ids = self._torch.tensor([tokens])
            return self._model(ids, use_cache=True, **{self._past_keyword: past}).logits[0, -1]

    def _slots(self, blocks: Sequence[int], positions: range) -> tuple[list[int], list[int]]:
        size = self.cache.block_size
        return [blocks[at // size] for at in positions], [at % size for at in positions]

    def _gather(self, blocks: Sequence[int], count: int) -> Any:
        """The KV of the first `count` tokens, as transformers keeps it: [1, head, token, dim]."""
        past = self._new_past()
        if count == 0:
            return past
        slots = self._slots(blocks, range(count))
        for number, layer in enumerate(self.cache.tensors):
            keys, values = (tensor[slots].transpose(0, 1)[None] for tensor in layer)
            past.update(keys, values, number)
        return past

    def prefill(self, tokens: Sequence[int], blocks: Sequence[int], positions: range) -> None:
        """Compute the KV of `positions` into `blocks`, which must hold all earlier positions."""
        if not positions:
            return
        past = self._gather(blocks, positions.start)
        slots = self._slots(blocks, positions)
        self._forward(tokens[positions.start : positions.stop], past)
        for layer, made in zip(self.cache.tensors, past.layers, strict=True):
            for tensor, fresh in zip(layer, (made.keys, made.values), strict=True):
                tensor[slots] = fresh[0, :, positions.start :].transpose(0, 1)

    def generate(self, tokens: Sequence[int], blocks: Sequence[int], count: int) -> list[int]:
        """Decode `count` tokens greedily. An end-of-text token does not stop it."""
        past = self._gather(blocks, len(tokens) - 1)
        made = [tokens[-1]]
        for _ in range(count):
            made.append(int(self._forward(made[-1:], past).argmax()))
        return made[1:]


def generate_alone(model: Any, tokens: Sequence[int], count: int) -> list[int]:
    """Greedy tokens from transformers' own `generate`, with no paged cache and no pull."""
    ids = require("torch", _REMEDY).tensor([tokens])
    model.generation_config = type(model.generation_config)()  # no penalties, and no early end
    made = model.generate(ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=count)
    return list(made[0, len(tokens) :].tolist())


class ModelPrompt(Engine):
    """A prompt engine with a real model. It holds one prompt at a time, in scattered blocks."""

    def __init__(self, name: str) -> None:
        super().__init__(None)
        _, self._model = load(name)

    def prefill(self, tokens: Sequence[int], block_size: int = 16) -> list[int]:
        """Compute the prompt in a new cache, with a new agent. Returns the blocks that hold it."""
        self.close_agents()
        self._tokens = tokens[:-1]
        needed = math.ceil(len(self._tokens) / block_size)
        self._blocks = list(range(2 * needed - 1, 0, -2))
        paged = PagedModel(self._model, num_blocks=2 * needed, block_size=block_size)
        paged.prefill(tokens, self._blocks, range(len(self._tokens)))
        self.adopt(pdkv.PromptAgent(paged.cache, **LOOPBACK))
        return self._blocks

    def offer_prompt(self) -> dict[str, Any]:
        (ticket,) = self.offer([self._blocks], [len(self._tokens)], tokens=self._tokens)
        return ticket
