"""A client of a proxy that calls the decode engine first, for engines without a model."""

import queue
import secrets
import time

from tests.integrations.vllm.modelless import request


class Client:
    """One request through the proxy. The test decides when each engine takes a step."""

    def __init__(self, proxy, decode, *prompts, samples=1, prefill=None, **options):
        """`options` go to `request()`."""
        self._options = options
        self._prompts, self._samples, self._relayed = prompts, samples, queue.Queue()
        self._name = proxy.expect(
            prefill or (lambda _, post: self._relayed.put(post)), len(prompts)
        )
        self.decoding = self._requests(proxy.parameters, options)
        self._decode = decode
        decode.add(*self.decoding)

    def _requests(self, parameters, options, **more):
        """With the ids that vLLM's API server gives them."""
        indices = [f"{index}_" for index in range(self._samples)] if self._samples > 1 else [""]
        parents = [
            f"cmpl-{self._name}-{at}-{secrets.token_hex(4)}" for at in range(len(self._prompts))
        ]
        return [
            request(tokens, parameters, request_id=index + parent, **options, **more)
            for tokens, parent in zip(self._prompts, parents, strict=True)
            for index in indices
        ]

    def relay(self, prompt, options=None, **changes):
        """`options` replace those that the decode engine got."""
        self._decode.run_until(self._relayed.qsize)
        return self.send(prompt, self._relayed.get() | changes, options)

    def send(self, prompt, post, options=None):
        options = self._options if options is None else options
        return prompt.add(*self._requests(post, options, max_tokens=1))

    def finish(self, prompt):
        """How its requests end. Both caches are empty afterwards."""
        deadline = time.monotonic() + 90
        while not all(each.is_finished() for each in self.decoding):
            assert time.monotonic() < deadline
            prompt.step()
            self._decode.step()
            time.sleep(0.001)
        self._decode.drain()
        prompt.drain()
        return {each.status for each in self.decoding}
