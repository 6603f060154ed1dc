"""Sends a request whose KV is gone back to the proxy, which has its prompt prefilled again.

vllm-ascend's load-balance proxy does that for an answer that ends in a certain way. Five things
about the proxy shape this file:

- It sets no bound on the rounds, and gives each a new request id. So they are counted here, by a
  digest of the prompt.
- It looks only at an answer's first choice. Any other that was sent back would reach the client as
  a finished, empty answer.
- It does not check the engines' health, and a dead one looks idle. So after an engine has gone, a
  request waits a little, for whoever takes dead engines out of the proxy.
- It counts one token for the ending, and adds that to `max_tokens` for the next round. So the
  ending has one token, which shows no text. Up to 0.32, vLLM's API server would not even stream an
  ending that has none.
- It takes a missing `max_tokens` for 16, and so would cut an answer short that has no limit.
"""

import hashlib
import re
import time
from array import array
from collections import OrderedDict
from typing import Any, TypeVar

from pdkv.integrations.vllm import versions
from pdkv.integrations.vllm.endings import Endings
from pdkv.integrations.vllm.prompts import (
    Label,
    Prompts,
    is_first_sample,
    parent_of,
    transfer_param,
)
from pdkv.integrations.vllm.proxy import URL, proxy_id

ROUNDS = 3  # for one prompt, in one engine
_PAUSE = 10.0  # seconds, before a request goes back whose prompt engine is unfit
_REMEMBERED = 65_536  # prompts, and requests with several samples
_REMEMBERED_SECONDS = 1800.0  # after a prompt's last round; far longer than a round takes
_VLLM_ROUTER = "___decode_addr_"  # is in every request id that it makes
_LATER_PROMPT = re.compile(r"cmpl-.*-[1-9][0-9]*")  # the id of any but the first prompt of a list

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class SendBack:
    def __init__(self, scheduler: Any, prompts: Prompts, endings: Endings) -> None:
        self._prompts = prompts
        self._endings = endings
        # vLLM keeps this only if its API server spreads requests over data-parallel engines.
        self._samples_are_spread = scheduler.finished_req_ids_dict is not None
        model = scheduler.vllm_config.model_config
        self._max_model_len: int = model.max_model_len
        self._default_max_tokens = model.get_diff_sampling_param().get("max_tokens")
        self._arrivals: dict[str, float] = {}  # of the requests in this engine, by vLLM's id
        self._rounds: OrderedDict[bytes, list[float]] = OrderedDict()  # when each was started
        self._parents: OrderedDict[str, None] = OrderedDict()  # whose first sample has gone back

    def arrive(self, request: Any) -> None:
        self._arrivals[request.request_id] = time.monotonic()

    def finish(self, request: Any) -> None:
        self._arrivals.pop(request.request_id, None)
        if self._rounds and request.num_output_tokens:
            self._rounds.pop(self._digest(request), None)

    def follows_first_sample(self, request: Any) -> bool:
        """Whether it must go back too, since the proxy starts again with all the samples."""
        return parent_of(request.request_id) in self._parents

    def obstacle(self, request: Any) -> str | None:
        """Why the request cannot be sent back, if it cannot."""
        name = proxy_id(request.request_id)
        if transfer_param(request, URL) is not None or _VLLM_ROUTER in name:
            return "its proxy takes no request back"
        if _LATER_PROMPT.fullmatch(name):
            return "the proxy takes no list of prompts back"
        is_spread = parent_of(request.request_id) and self._samples_are_spread
        if is_spread or not is_first_sample(request):
            return "the proxy would mix up its samples, since others may have begun"
        if _silent_token(request) is None:
            return "with include_stop_str_in_output, the proxy would add text to its prompt"
        if self._has_no_limit(request):
            return "it has no max_tokens, so the proxy would cut its answer off at 16 tokens"
        if self._rounds and len(self._earlier_rounds(request)) >= ROUNDS:
            return f"its prompt has been prefilled again {ROUNDS} times"
        return None

    def _has_no_limit(self, request: Any) -> bool:
        """Whether its limit is one that the API server fills in where a request gives none."""
        room = self._max_model_len - request.num_prompt_tokens
        return request.max_tokens in (room, self._default_max_tokens)

    def send(self, request: Any, *, engine_unfit: bool = False) -> None:
        """For a request that has no obstacle, or that follows its first sample."""
        if self.follows_first_sample(request):
            self._endings.send_back(request, token=None)
            return
        pause = _PAUSE if engine_unfit else 0.0
        self._endings.send_back(request, _silent_token(request), pause=pause)
        if parent := parent_of(request.request_id):
            _remember(self._parents, parent, None)
        digest = self._digest(request)
        earlier = self._earlier_rounds(request)
        if earlier == self._recent_rounds(digest):  # else a request like it has begun this round
            _remember(self._rounds, digest, [*earlier, time.monotonic()])

    def _earlier_rounds(self, request: Any) -> list[float]:
        """The rounds that this request may have come from, which were started before it arrived.

        So any number of requests with one prompt, which fail together, use up only one round.
        """
        arrival = self._arrivals[request.request_id]
        return [each for each in self._recent_rounds(self._digest(request)) if each <= arrival]

    def _recent_rounds(self, digest: bytes) -> list[float]:
        now = time.monotonic()
        while self._rounds and next(iter(self._rounds.values()))[-1] < now - _REMEMBERED_SECONDS:
            self._rounds.popitem(last=False)
        return self._rounds.get(digest, [])

    def _digest(self, request: Any) -> bytes:
        label = Label.of(request)
        tokens = array("q", label.tokens(versions.prompt_tokens(request)))
        return hashlib.sha256(label.context + tokens.tobytes()).digest()


def _silent_token(request: Any) -> int | None:
    """A last token that adds no text to the answer. vLLM usually leaves any such token out."""
    sampling = request.sampling_params
    eos: int | None = sampling.eos_token_id
    if not sampling.include_stop_str_in_output:
        return eos or 0
    return eos if sampling.skip_special_tokens else None


def _remember(latest: OrderedDict[_Key, _Value], key: _Key, value: _Value) -> None:
    latest[key] = value
    latest.move_to_end(key)
    if len(latest) > _REMEMBERED:
        latest.popitem(last=False)
