"""A retracted request is posted to its prefill server. A plain HTTP server stands in for that."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pdkv.integrations.sglang.retraction import Api, Origin, Recomputer
from pdkv.integrations.sglang.transfer import ABORTED
from tests.integrations.sglang.backend.ranks import PATIENCE, Receiving, Sending, Server, complete


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.put((self.path, self.headers["Authorization"], body))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(b"its own words")


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = queue.Queue(), 200
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def pair(keep, api):
    prefill = keep(Server("prefill", dp=2, api=Api(api.server_port)))
    return prefill, keep(Server("decode", tp=2))


def retract(prefill, decode):
    """Move a request, and then receive it again as SGLang does after a retraction."""
    origin = Origin()
    receiving = Receiving(decode, prefill, 7, origin=origin)
    sending = Sending(prefill, 7, engine=1).admit()
    sending.compute()
    complete(sending, receiving)
    return receive_again(prefill, decode, origin)


def receive_again(prefill, decode, origin):
    corrections = {"lora_path": "mine"}
    again = Receiving(decode, prefill, 7, (3, 5, 6, 8), origin=origin, recompute_with=corrections)
    for each in again.ranks:
        each.kv_mgr.submit_prefill_recompute(each, {"rid": "request-7", "routed_dp_rank": None})
    return again


def test_spaces_around_the_routers_address_do_not_matter(pair, api):
    prefill, decode = pair
    prefill.address = f" {prefill.address} "
    retract(prefill, decode)
    assert api.posts.get(timeout=PATIENCE)[0] == "/generate"


def test_a_post_that_cannot_be_written_fails_only_its_request_and_shows_no_key(pair):
    prefill, decode = pair
    decode.sides[0].recomputer = Recomputer(key="two\nlines")
    failure = retract(prefill, decode).failure()
    assert "cannot be posted" in failure and "lines" not in failure


def test_it_is_posted_once_to_the_engine_that_computed_it(pair, api):
    again = retract(*pair)
    body = {"rid": "request-7", "routed_dp_rank": 1, "lora_path": "mine"}
    assert api.posts.get(timeout=PATIENCE) == ("/generate", "Bearer the key", body)
    sending = Sending(pair[0], 7, engine=1, first_page=3).admit()
    sending.compute()
    complete(sending, again)
    assert api.posts.empty()


def test_a_post_that_is_refused_fails_the_request_with_the_answer(pair, api):
    api.status = 401
    assert "401 its own words" in retract(*pair).failure()


def test_a_prefill_server_that_takes_no_posts_fails_the_request(keep):
    again = retract(keep(Server("prefill", dp=2)), keep(Server("decode")))
    assert "ConnectionRefusedError" in again.failure()


def test_nothing_is_posted_to_a_server_that_no_transfer_has_named(pair, api):
    assert "has no prefill server" in receive_again(*pair, Origin()).failure()
    assert api.posts.empty()


def test_an_abort_ends_the_second_offer_too(pair):
    again = retract(*pair)
    sending = Sending(pair[0], 7, engine=1).admit()
    for each in again.ranks:
        each.abort()
    assert ABORTED in again.failure()
    assert "gave the request up" in sending.failure()
    assert sending.ranks[0].failed_by_requested_abort()
