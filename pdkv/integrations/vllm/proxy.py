"""A proxy that calls the decode engine first, as vllm-ascend's layerwise proxy does.

It names a URL in the request. When the decode engine posts there, the proxy sends the prompt to a
prompt engine with that post as its parameters, and answers once the prefill has ended. pdkv posts
an invitation, for which the prompt engine delivers its ticket as the prefill starts.
"""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from vllm import envs

import pdkv
from pdkv.integrations.vllm.prompts import family_of, parameter

log = logging.getLogger("pdkv")

URL = "metaserver"  # the parameter that the proxy gives the decode engine
_POSTED = "pdkv_invitation"
_BY_PROMPT = "batch_kv_transfer_params"  # the posts for a list of prompts, by their ids
_PORTS = {"http": 80, "https": 443}


def proxy_id(request_id: str) -> str:
    """The id that the proxy knows, without a sample's index and vLLM's random ending."""
    parent = family_of(request_id) or request_id
    return parent if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION else parent.rpartition("-")[0]


def posted(request: Any) -> dict[str, Any] | None:
    """On the prompt engine: the `invitation`, `num_tokens` and `note` posted for this prompt."""
    post, batch = request.kv_transfer_params, parameter(request, _BY_PROMPT)
    if isinstance(batch, dict):
        post = batch.get(proxy_id(request.request_id))
    found = post.get(_POSTED) if isinstance(post, dict) else None
    return found if isinstance(found, dict) else None


def is_relayed(request: Any) -> bool:
    return any(parameter(request, name) is not None for name in (_POSTED, _BY_PROMPT))


@dataclass(eq=False)
class Call:
    """One prompt's prefill, which all its samples share. It stands in for the ticket to come."""

    parent_id: str
    url: str
    request_id: str  # the proxy's
    num_tokens: int
    linger: bool
    note: dict[str, Any]  # about its media
    invitation: object = None
    answer: Future[tuple[float, str | None]] | None = None  # when it came, and what went wrong


class Proxy:
    """The decode engine's calls. The posts wait on a thread of their own."""

    def __init__(self, agent: pdkv.TicketHolder, settings: pdkv.Settings) -> None:
        self._agent = agent
        self._settings = settings
        self._calls: dict[str, Call] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def obstacle(self, request: Any) -> str | None:
        """The URL is a client's input, like all of a request."""
        url = parameter(request, URL)
        try:
            parts = urlsplit(url if isinstance(url, str) and url.isprintable() else "")
            host, port = parts.hostname, parts.port or _PORTS[parts.scheme]
        except (ValueError, KeyError):
            host = None
        if not host or parts.scheme not in _PORTS or "@" in parts.netloc:
            return f"its {URL} is not a plain HTTP URL"
        if not self._settings.allows(host, port):
            return f"its {URL}, {host[:100]!r} port {port}, is not in the setting allow_dial"
        return None

    def call_for(self, request: Any, num_tokens: int, note: dict[str, Any]) -> Call:
        request_id, url = request.request_id, str(parameter(request, URL))
        family = family_of(request_id)
        call = Call(
            family or request_id,
            url,
            proxy_id(request_id),
            num_tokens,
            linger=bool(family),
            note=note,
        )
        return self._calls.setdefault(call.parent_id, call)

    def invite(self, call: Call) -> None:
        """Have the prefill started, once."""
        if call.answer:
            return
        try:
            call.invitation = self._agent.invite()
        except pdkv.PdkvError as error:
            call.answer = Future()
            call.answer.set_result((0.0, str(error)))
            return
        post = {"invitation": call.invitation, "num_tokens": call.num_tokens, "note": call.note}
        call.answer = self._post(call, {"do_remote_decode": True, _POSTED: post})

    def ticket(self, call: Call) -> pdkv.Ticket | None:
        return self._agent.delivered(call.invitation) if call.invitation else None

    def failure(self, call: Call) -> str | None:
        """Why no ticket will come, once that is known."""
        if not (call.answer and call.answer.done()):
            return None
        when, error = call.answer.result()
        # The prefill has ended, but the ticket takes another way than the answer.
        if not error and time.monotonic() > when + self._settings.policy.pull_timeout:
            return "the proxy has answered, but no prompt engine has delivered a ticket"
        return error

    def end(self, call: Call) -> None:
        self._calls.pop(call.parent_id, None)
        if call.invitation:
            self._agent.discard(call.invitation)
        elif not call.answer and call.request_id.startswith("cmpl-"):
            # It may be one of a list, and the proxy sends no prompt on until it has heard of all.
            call.answer = self._post(call, {"do_remote_decode": True, _POSTED: False})

    def close(self) -> None:
        if self._loop:
            asyncio.run_coroutine_threadsafe(_stop(), self._loop)
            self._loop = None

    def _post(self, call: Call, fields: dict[str, Any]) -> Future[tuple[float, str | None]]:
        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=[self._loop], name="pdkv-proxy", daemon=True).start()
        body = {"request_id": call.request_id, "do_remote_prefill": False} | fields
        posting = _post(call.url, body, self._settings.policy.name_timeout)
        return asyncio.run_coroutine_threadsafe(posting, self._loop)


async def _post(url: str, body: object, timeout: float) -> tuple[float, str | None]:
    """It follows no redirect, which could lead to an address that is not allowed."""
    aiohttp, error = import_module("aiohttp"), None  # vLLM requires it
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session,
            session.post(url, json=body, allow_redirects=False) as response,
        ):
            if response.status != 200:
                error = f"the proxy has answered with HTTP status {response.status}"
    except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError) as failure:
        error = f"the proxy has not answered: {failure!r}"
    return time.monotonic(), error


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


async def _stop() -> None:
    posts = asyncio.all_tasks() - {asyncio.current_task()}
    for post in posts:
        post.cancel()
    await asyncio.gather(*posts, return_exceptions=True)
    asyncio.get_running_loop().stop()
