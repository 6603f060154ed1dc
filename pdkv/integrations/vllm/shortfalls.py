"""What becomes of a request whose KV was not all loaded.

The engine computes the rest if it may. Otherwise the request is sent back to the proxy, if another
prefill can mend what went wrong, and fails if not. Either way, one line of the log names the cause.

The workers tell vLLM only that a load has ended, and never that it has failed. vLLM would act on
the first rank's failure by its own policy, which knows no second prefill. So its policy is applied
here, through the scheduler's state, once the load has ended on every rank.
"""

import logging
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm.endings import Endings
from pdkv.integrations.vllm.metrics import ConnectorStats
from pdkv.integrations.vllm.prompts import Prompts
from pdkv.integrations.vllm.send_back import SendBack

log = logging.getLogger("pdkv")


@dataclass(frozen=True)
class Cause:
    """Why a request lacks KV."""

    text: str
    mendable: bool = False  # by another prefill
    engine_unfit: bool = False  # but not by one on the same prompt engine, for now
    cancelled: bool = False  # the request was given up, here or on its prompt engine


class Shortfalls:
    """`send_back` is None if the engine's proxy is not known to take requests back.

    `gets_later_turns` says whether its proxy sends it a chat's later turns with no prefill.
    """

    def __init__(
        self,
        scheduler: Any,
        prompts: Prompts,
        stats: ConnectorStats,
        endings: Endings,
        send_back: SendBack | None,
        *,
        gets_later_turns: bool,
    ) -> None:
        self._scheduler = scheduler
        self._prompts = prompts
        self._stats = stats
        self._endings = endings
        self._send_back = send_back
        self._gets_later_turns = gets_later_turns
        self._causes: dict[str, Cause] = {}  # by vLLM's id

    def arrive(self, request: Any) -> None:
        if self._send_back:
            self._send_back.arrive(request)

    def finish(self, request: Any) -> None:
        self._causes.pop(request.request_id, None)
        if self._send_back:
            self._send_back.finish(request)

    def note(self, request: Any, cause: Cause) -> None:
        """Keep the cause, in case the request cannot do without the KV."""
        self._causes[request.request_id] = cause

    def can_send_back(self, request: Any) -> bool:
        return bool(self._send_back and not self._send_back.obstacle(request))

    def ends_with_first_sample(self, request: Any) -> bool:
        """Send the request back if its first sample has gone back. True if so."""
        if not (self._send_back and self._send_back.follows_first_sample(request)):
            return False
        self._send_back.send(request)
        return True

    def keep_only(self, request: Any, loaded: int) -> None:
        """Once the load has ended, vLLM goes on after so many tokens, or as many as it can keep.

        If that is none, it frees the blocks, and the request starts again with its prefix hit.
        """
        request.num_computed_tokens = min(request.num_computed_tokens, self._whole_blocks(loaded))
        self._scheduler.failed_recving_kv_req_ids.add(request.request_id)

    def start_again(self, request: Any, loaded: int) -> None:
        """Free the blocks. What was loaded stays in the prefix cache, for the next load to skip."""
        if tokens := self._whole_blocks(loaded):
            self._scheduler.kv_cache_manager.cache_blocks(request, tokens)
        self.keep_only(request, 0)

    def _whole_blocks(self, loaded: int) -> int:
        if not self._prompts.divisible:
            return 0
        return loaded - loaded % self._prompts.groups[0].block_size

    def end(self, request: Any) -> None:
        """This engine will not compute what the request lacks. Send it back, or fail it."""
        if request.request_id in self._endings or self.ends_with_first_sample(request):
            return
        name = request.request_id[:200]
        if self._gets_later_turns and _is_later_turn(request) and not request.num_output_tokens:
            log.debug("request %r is left to a prompt engine", name)
            self._endings.decline(request)
            return
        cause = self._cause(request)
        text = cause.text
        if cause.mendable and self._send_back:
            obstacle = self._send_back.obstacle(request)
            if not obstacle:
                log.warning("request %r goes back to be prefilled again: %s", name, text)
                self._stats.add("repeated_prefills")
                self._send_back.send(request, engine_unfit=cause.engine_unfit)
                return
            text = f"{text}. It is not sent back: {obstacle}"
        log.error("request %r fails, since this engine will not prefill it: %s", name, text)
        self._endings.fail(request)

    def _cause(self, request: Any) -> Cause:
        if request.num_preemptions:
            return Cause("it was preempted, and has lost its KV")
        if cause := self._causes.get(request.request_id):
            return cause
        if obstacle := self._prompts.obstacle(request):
            return Cause(obstacle)
        if "-beam-" in request.request_id:
            return Cause("it is a step of a beam search, to which vLLM passes no ticket")
        return Cause("it has no ticket; it bypassed the prompt engine, or that made no offer")


def free_blocks_now(scheduler: Any, request: Any) -> None:
    """For a request that does not run, and whose blocks no transfer uses any more.

    vLLM would free them only in a later step. That step then finds none, and goes on.
    """
    scheduler.kv_cache_manager.free(request)
    request.num_computed_tokens = 0
    if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
        scheduler.failed_recving_kv_req_ids.add(request.request_id)


def _is_later_turn(request: Any) -> bool:
    """Whether vllm-ascend's proxy for append-prefill has sent it straight to the decode engine."""
    extra = request.sampling_params and request.sampling_params.extra_args
    return bool(extra) and extra.get("require_decoder_cache_hit") == 1
