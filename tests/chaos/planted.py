"""Bugs put into pdkv on purpose, one for each check, to show that the checks can fail."""

import itertools
import os
import threading
import time

import pdkv


def plant(worker):
    offer = pdkv.PromptAgent.offer
    released = pdkv.PromptAgent.released
    pull = pdkv.DecodeAgent.pull
    pulls = itertools.count()
    releases = itertools.count()
    hoard = []

    def careless_offer(agent, request, blocks, num_tokens, *, readers, **terms):
        if worker.kv and int(request) % 10 == 0:
            worker.kv.tensors[-1].raw[blocks[0], 0, 0, -1] ^= 1
        readers += int(request) % 2
        return offer(agent, request, blocks, num_tokens, readers=readers, **terms)

    def forgetful_released(agent, timeout):
        """Loses one release, and repeats the next."""
        told = []
        for each in released(agent, timeout):
            times = {5: 0, 6: 2}.get(next(releases), 1)
            told += [each] * times
        return told

    def wasteful_pull(agent, ticket, **terms):
        number = next(pulls)
        if number == 0:
            worker.kv.wipe(1, [worker.pool.num_blocks - 1])
            policy = agent._settings.policy
            time.sleep(policy.pull_timeout + 2 * policy.call_timeout)
        if number % 4 == 0:
            hoard.append((os.eventfd(0), b"x" * (1 << 20)))
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        return pull(agent, ticket, **terms)

    def idle_unlink(agent, addresses):
        return dict.fromkeys(addresses, pdkv.Status.SUCCESS)

    pdkv.PromptAgent.offer = careless_offer
    pdkv.PromptAgent.released = forgetful_released
    pdkv.DecodeAgent.pull = wasteful_pull
    pdkv.DecodeAgent.unlink = idle_unlink
