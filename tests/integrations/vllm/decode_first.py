"""The part that vllm-ascend's decode-first (layerwise) proxy plays, for the tests."""

import json
import threading
import uuid
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from scripts.vllm_servers import HOST


class Proxy:
    """It sends a request on once the decode engine has posted for each of its prompts."""

    def __init__(self):
        self.posts, self.headers = [], []
        self._expected, self._lock = {}, threading.Lock()
        hear, headers = self._hear, self.headers

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers.append(self.headers)
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(hear(json.loads(body)))
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        self.url = f"http://{HOST}:{self._server.server_port}/v1/metaserver"
        self.parameters = {"do_remote_decode": False, "do_remote_prefill": True}
        self.parameters["metaserver"] = self.url

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def expect(self, prefill, prompts=1):
        """Gives an X-Request-Id. `prefill(that, parameters)` may block.

        It is called once, and again for a post that follows its OSError.
        """
        name = uuid.uuid4().hex
        posts = dict.fromkeys(f"cmpl-{name}-{index}" for index in range(prompts))
        self._expected |= dict.fromkeys(posts, (name, posts, prefill, [Future()]))
        return name

    def _hear(self, post):
        self.posts.append(post)
        if post["request_id"] not in self._expected:
            return 404
        name, posts, prefill, attempts = self._expected[post["request_id"]]
        with self._lock:
            was_complete = all(posts.values())
            posts[post["request_id"]] = post
            has_failed = attempts[-1].done() and attempts[-1].result() != 200
            if has_failed:
                attempts.append(Future())
            ended = attempts[-1]
            starts = has_failed or (all(posts.values()) and not was_complete)
        if starts:
            batch = {"batch_kv_transfer_params": dict(posts)} if len(posts) > 1 else {}
            try:
                prefill(name, next(iter(posts.values())) | batch)
                ended.set_result(200)
            except OSError:
                ended.set_result(502)
        return ended.result()
