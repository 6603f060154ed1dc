"""Bugs put into pdkv on purpose, one for each check, to show that the checks can fail."""

import itertools
import os
import threading
import time

import pdkv


def plant(worker):
    offer, released, pull = pdkv.PromptAgent.offer, pdkv.PromptAgent.released, pdkv.DecodeAgent.pull
    pulls, releases, hoard = itertools.count(), itertools.count(), []

    def careless_offer(agent, request, blocks, num_tokens, *, readers, **terms):
        if worker.memory and int(request) % 10 == 0:
            worker.memory.views[-1][blocks[0], 0, 0, -1] ^= 1
        readers += int(request) % 2
        return offer(agent, request, blocks, num_tokens, readers=readers, **terms)

    def forgetful_released(agent, timeout):
        times = {5: 0, 6: 2}
        return [
            each for each in released(agent, timeout) for _ in range(times.get(next(releases), 1))
        ]

    def wasteful_pull(agent, ticket, **terms):
        number = next(pulls)
        if number == 0:
            worker.memory.fill([-1], 1)
            policy = agent._settings.policy
            time.sleep(policy.pull_timeout + 2 * policy.call_timeout)
        if number % 4 == 0:
            hoard.append((os.eventfd(0), b"x" * (1 << 20)))
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        return pull(agent, ticket, **terms)

    pdkv.PromptAgent.offer, pdkv.PromptAgent.released = careless_offer, forgetful_released
    pdkv.DecodeAgent.pull = wasteful_pull
