"""Has a prefill server compute a request again, after the decode server has retracted it.

SGLang retracts every running request in a pause for new weights, and with some models also when
memory runs short. It keeps the tokens and drops their KV. No router takes part in what follows, so
the decode server itself posts the tokens to the prefill server, and pulls their KV in the old room.
"""

import contextlib
import http.client
import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec

_LONGEST_ERROR = 500  # bytes of an answer that are quoted


class Api(msgspec.Struct, frozen=True):
    """How a server takes requests."""

    port: int
    tls: bool = False


@dataclass
class Origin:
    """What a request's first transfer tells of its prefill server, kept for a later one."""

    api: Api | None = None
    engine: int | None = None  # if the server has several; this one may still have the prefix


class Recomputer:
    """Makes the posts, each of which lasts until its KV has moved. `key` is this server's API key.

    A router gives both servers the same key, so the prefill server will take ours.
    """

    def __init__(self, *, key: str | None = None, threads: int | None = None) -> None:
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._threads = ThreadPoolExecutor(max(1, threads or 16), "pdkv-recompute")

    def post(self, host: str, api: Api, body: dict[str, Any], timeout: float) -> Future[str | None]:
        """Gives what went wrong, if anything did."""
        return self._threads.submit(self._post, host, api, body, timeout)

    def _post(self, host: str, api: Api, body: dict[str, Any], timeout: float) -> str | None:
        # This client follows no redirect and uses no proxy, so the post goes nowhere else.
        connect = http.client.HTTPSConnection if api.tls else http.client.HTTPConnection
        where = f"the prefill server at {host}:{api.port}"
        try:
            with contextlib.closing(connect(host, api.port, timeout=timeout)) as connection:
                connection.request("POST", "/generate", json.dumps(body), self._headers)
                answer = connection.getresponse()
                text = answer.read()[:_LONGEST_ERROR].decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            return f"cannot ask {where} to compute the retracted request again: {error!r}"
        except (TypeError, ValueError) as error:  # its text may quote the key
            return f"the retracted request cannot be posted to {where}: {type(error).__name__}"
        if answer.status != HTTPStatus.OK:
            return f"{where} did not compute the retracted request again: {answer.status} {text}"
        return None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
