"""Serving behind a proxy that calls the decode engine first, as vllm-ascend's layerwise proxy does.

The proxy names a URL in the request. When the decode engine posts there, the proxy sends the prompt
to a prompt engine, with that post as its `kv_transfer_params`, and answers the post once the
prefill has ended. pdkv posts an invitation, so the prompt engine can deliver its ticket straight to
the decode engine as the prefill starts.

The proxy tries a prefill that fails again, on the same engine and with the same post, which brings
a second ticket. When it gives up, it answers with an error, or in 0.23 with success. Posting again
then makes it choose a prompt engine anew.
"""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from vllm import envs

import pdkv
from pdkv.integrations.vllm import traces
from pdkv.integrations.vllm.prompts import parent_of, transfer_param

log = logging.getLogger("pdkv")

# Keys of `kv_transfer_params`
URL = "metaserver"  # where the decode engine is to post
_POSTED = "pdkv_invitation"  # pdkv's part of a post
_BY_PROMPT = "batch_kv_transfer_params"  # the posts for a list of prompts, by their ids

_DEFAULT_PORTS = {"http": 80, "https": 443}
_MOST_POSTS = 4  # for one request


def proxy_id(request_id: str) -> str:
    """The id that the proxy knows, without a sample's index and vLLM's random ending."""
    parent = parent_of(request_id) or request_id
    if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION:
        return parent
    return parent.rpartition("-")[0]


def is_relayed(request: Any) -> bool:
    """On the prompt engine: whether the request brings a decode engine's post."""
    return any(transfer_param(request, name) is not None for name in (_POSTED, _BY_PROMPT))


def posted(request: Any) -> dict[str, Any] | None:
    """On the prompt engine: the `invitation`, `num_tokens` and `note` posted for this prompt."""
    post = request.kv_transfer_params
    batch = transfer_param(request, _BY_PROMPT)
    if isinstance(batch, dict):
        post = batch.get(proxy_id(request.request_id))
    found = post.get(_POSTED) if isinstance(post, dict) else None
    return found if isinstance(found, dict) else None


@dataclass(frozen=True)
class _Answer:
    """How a post ended."""

    at: float  # on the monotonic clock
    error: str | None = None
    prefill_failed: bool = False  # the proxy itself is well, and says so


@dataclass(eq=False)
class AwaitedTicket:
    """Stands in for the ticket that a prompt engine will deliver. A request's samples share one."""

    parent_id: str  # vLLM's id of the request, without a sample's index
    proxy_id: str
    url: str
    num_tokens: int  # these two are as in a `pdkv.Ticket`
    linger: bool
    note: dict[str, Any]  # about the request's media
    trace: dict[str, str]  # the request's trace headers
    invitation: object = None
    answer: Future[_Answer] | None = None  # to the last post; None until it has been posted
    posts: int = 0
    failed: set[str] = field(default_factory=set)  # the offers whose pulls have failed


class Proxy:
    """The decode engine's dealings with the proxy.

    A post takes as long as the prefill, so the posts run in an asyncio loop on a thread of its own.
    An engine that `insists` posts again for a prefill that has failed, and does not compute it.
    """

    def __init__(
        self, agent: pdkv.Agent | pdkv.TicketHolder, settings: pdkv.Settings, *, insists: bool
    ) -> None:
        self._agent = agent
        self._settings = settings
        self._insists = insists
        self._awaited: dict[str, AwaitedTicket] = {}  # by `parent_id`
        self._loop: asyncio.AbstractEventLoop | None = None

    def obstacle(self, request: Any) -> str | None:
        """Why this engine must not post to the request's URL, which any client may choose."""
        url = transfer_param(request, URL)
        not_plain = f"its {URL} is not a plain HTTP URL"
        if not (isinstance(url, str) and url.isprintable()):
            return not_plain
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            return not_plain
        host = parts.hostname
        if not host or parts.scheme not in _DEFAULT_PORTS or "@" in parts.netloc:
            return not_plain
        port = port or _DEFAULT_PORTS[parts.scheme]
        if not self._settings.allows(host, port):
            return f"its {URL}, {host[:100]!r} port {port}, is not in the setting allow_dial"
        return None

    def awaited_by(self, request: Any, num_tokens: int, note: dict[str, Any]) -> AwaitedTicket:
        """The ticket that the request waits for. Another of its samples may do so already."""
        parent = parent_of(request.request_id)
        awaited = AwaitedTicket(
            parent_id=parent or request.request_id,
            proxy_id=proxy_id(request.request_id),
            url=str(transfer_param(request, URL)),
            num_tokens=num_tokens,
            linger=bool(parent),
            note=note,
            trace=traces.trace_of(request) or {},
        )
        return self._awaited.setdefault(awaited.parent_id, awaited)

    def invite(self, awaited: AwaitedTicket) -> None:
        """Post an invitation, so that the proxy starts the prefill. Only the first time counts."""
        if awaited.answer:
            return
        try:
            awaited.invitation = self._agent.invite()
        except pdkv.PdkvError as error:
            awaited.answer = Future()
            awaited.answer.set_result(_Answer(time.monotonic(), str(error)))
            return
        self._post_invitation(awaited)

    def _post_invitation(self, awaited: AwaitedTicket) -> None:
        awaited.posts += 1
        ours = {
            "invitation": awaited.invitation,
            "num_tokens": awaited.num_tokens,
            "note": awaited.note,
        }
        self._post(awaited, ours)

    def ticket(self, awaited: AwaitedTicket) -> pdkv.Ticket | None:
        """The real ticket, once one has been delivered whose pull has not failed."""
        ticket = self._agent.delivered(awaited.invitation) if awaited.invitation else None
        return ticket if ticket and ticket.offer not in awaited.failed else None

    def follow_up(self, awaited: AwaitedTicket) -> str | None:
        """There is no ticket yet. Post again if that may help, or say why none will come."""
        answer = _answer_to(awaited)
        if not answer:
            return None
        if answer.error and not answer.prefill_failed:
            return answer.error
        # The prefill has ended. Its ticket does not pass through the proxy, and may be slower.
        if not answer.error and time.monotonic() < answer.at + self._settings.policy.pull_timeout:
            return None
        if self._insists and awaited.posts < _MOST_POSTS:
            self._post_invitation(awaited)
            return None
        if answer.error:
            return answer.error
        if awaited.failed:
            return "its pull has failed, and the proxy has started no other prefill"
        return "the proxy has answered, but no prompt engine has delivered a ticket"

    def is_abandoned(self, awaited: AwaitedTicket, pulled: pdkv.Ticket) -> bool:
        """Whether the proxy has given up the prefill whose ticket is being pulled."""
        newest = self.ticket(awaited)
        if newest and newest.offer != pulled.offer:
            return True
        answer = _answer_to(awaited)
        return bool(answer and answer.prefill_failed)

    def await_another(self, awaited: AwaitedTicket, pulled: pdkv.Ticket) -> bool:
        """The pull of this ticket has failed. False if no other is worth waiting for."""
        awaited.failed.add(pulled.offer)
        self._agent.discard(pulled)
        return bool(self._insists or self.ticket(awaited) or not _answer_to(awaited))

    def end(self, awaited: AwaitedTicket) -> None:
        """No request waits for this ticket any more."""
        self._awaited.pop(awaited.parent_id, None)
        if awaited.invitation:
            self._agent.discard(awaited.invitation)
        elif not awaited.answer and awaited.proxy_id.startswith("cmpl-"):
            # A completion's prompt may be one of a list, and the proxy starts no prefill until it
            # has a post for each. So this one posts that it wants no ticket.
            self._post(awaited, ours=False)

    def close(self) -> None:
        if self._loop:
            asyncio.run_coroutine_threadsafe(_stop(), self._loop)
            self._loop = None

    def _post(self, awaited: AwaitedTicket, ours: object) -> None:
        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=[self._loop], name="pdkv-proxy", daemon=True).start()
        body = {
            "request_id": awaited.proxy_id,
            "do_remote_prefill": False,
            "do_remote_decode": True,
            _POSTED: ours,
            **traces.as_parameters(awaited.trace),
        }
        posting = _post(awaited.url, body, awaited.trace, self._settings.policy.name_timeout)
        awaited.answer = asyncio.run_coroutine_threadsafe(posting, self._loop)


def _answer_to(awaited: AwaitedTicket) -> _Answer | None:
    return awaited.answer.result() if awaited.answer and awaited.answer.done() else None


async def _post(url: str, body: object, headers: dict[str, str], timeout: float) -> _Answer:
    aiohttp = import_module("aiohttp")  # vLLM requires it
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session,
            # A redirect could lead to an address that `allow_dial` does not allow.
            session.post(url, json=body, headers=headers, allow_redirects=False) as response,
        ):
            status = response.status
    except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError) as failure:
        return _Answer(time.monotonic(), f"the proxy has not answered: {failure!r}")
    if status == HTTPStatus.OK:
        return _Answer(time.monotonic())
    error = f"the proxy has answered with HTTP status {status}"
    return _Answer(time.monotonic(), error, prefill_failed=status == HTTPStatus.BAD_GATEWAY)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _stop() -> None:
    posts = asyncio.all_tasks() - {asyncio.current_task()}
    for post in posts:
        post.cancel()
    await asyncio.gather(*posts, return_exceptions=True)
    asyncio.get_running_loop().stop()
