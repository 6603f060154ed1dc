"""The router and its clients: lanes of requests from each engine that offers to each that pulls.

`prompt` and `decode` are the two sides of one request. An agent engine takes either side.
"""

import asyncio
import itertools
import time
from typing import NamedTuple

from tests.chaos.fleet import PULL_TIMEOUT, answers_of
from tests.chaos.worker import MAX_TOKENS

_LANES = (2, 1, 3)  # for a pair of engines of which none, one or both are agents
_TURNS = 2  # pulls at once on each decode engine
_STUCK = 1.0  # a pull then gives up its turn, so that a sick peer does not lighten the load


class Offer(NamedTuple):
    request: int
    ticket: dict
    readers: int


class Traffic:
    def __init__(self, fleet, dice):
        self._fleet = fleet
        self._dice = dice
        self._record = fleet.record
        self._requests = itertools.count(1)
        self._turns = {decode: asyncio.Semaphore(_TURNS) for decode in fleet.decodes}
        self._lanes = []

    def start(self):
        self._stopping = False
        self._lanes = []
        for prompt, decode in self._fleet.pairs:
            agents = [prompt.kind, decode.kind].count("agent")
            for _ in range(_LANES[agents]):
                self._lanes.append(asyncio.create_task(self._lane(prompt, decode)))

    async def stop(self, seconds):
        self._stopping = True
        ended, hung = await asyncio.wait(self._lanes, timeout=seconds)
        if hung:
            self._record.violation("late", f"{len(hung)} requests have not ended in {seconds:g} s")
        for lane in ended:
            lane.result()

    async def try_once(self, prompt, decode):
        """Why a fresh request was not loaded, or an empty string."""
        if not (offer := await self._offer(prompt)):
            return "the prompt engine makes no offer"
        answers = await self._pull(prompt, decode, offer)
        return "; ".join(answer["message"] for answer in answers if answer["message"]) or (
            "" if any(answer["tokens"] for answer in answers) else "nothing had to be read"
        )

    async def _lane(self, prompt, decode):
        """One request after another. An engine has more lanes than turns to pull.

        So most lanes have a ticket waiting, and a peer is pulled from after it has been struck.
        """
        while not self._stopping:
            offer = await self._offer(prompt)
            if not (offer and decode.head.up):
                await asyncio.sleep(0.05)
            await self._serve(prompt, decode, offer)
            if offer and decode.head.up and self._dice.random() < 0.1:
                await self._overlap(prompt, decode)
            if self._dice.random() < 0.01:  # under the pair's other lanes, and under any fault
                command = self._dice.choice(["link", "unlink"])
                await self._fleet.change_links(decode, command, [prompt])

    async def _offer(self, prompt, request=None, num_tokens=None, **growing):
        request, kills = request or next(self._requests), prompt.kills
        num_tokens = num_tokens or self._dice.randint(1, MAX_TOKENS)
        readers = 2 if self._dice.random() < 0.05 and not growing else 1
        count, free = -(-num_tokens // prompt.block_size), prompt.free
        if len(free) < count or not all(member.up for member in prompt.members):
            return None
        blocks = [free.pop() for _ in range(count)]
        await _prefill(prompt, request, blocks, growing.get("written", num_tokens))
        if prompt.kills != kills:
            free += blocks
            return None
        prompt.offered[request] = blocks, time.monotonic()
        terms = {"request": request, "blocks": blocks, "num_tokens": num_tokens, "readers": readers}
        (answer,) = await answers_of([prompt.head.ask("offer", **terms, **growing)])
        if answer and not answer["ticket"]:
            del prompt.offered[request]
            free += blocks
        # A rank that has restarted meanwhile does not have this KV, and its engine would know.
        if not answer or not answer["ticket"] or prompt.kills != kills:
            if growing:
                prompt.head.tell("revoke", request=request)
            return None
        return Offer(request, answer["ticket"], readers)

    async def _overlap(self, prompt, decode):
        """The router calls both engines at once, and the pull follows the prefill."""
        request, num_tokens = next(self._requests), self._dice.randint(1, MAX_TOKENS)
        name = {"address": prompt.head.address, "name": str(request), "num_tokens": num_tokens}
        async with self._turns[decode]:
            pull = asyncio.create_task(self._pull(prompt, decode, Offer(request, name, 1)))
            preemptions = 0
            while await self._chunks_until_preempted(prompt, request, num_tokens):
                preemptions += 1
            await asyncio.wait([pull], timeout=_STUCK)
        answers = await pull
        if answers and all(each["status"] == "SUCCESS" and each["tokens"] for each in answers):
            self._record.overlaps["followed a preemption" if preemptions else "followed"] += 1

    async def _chunks_until_preempted(self, prompt, request, num_tokens):
        dice, kills, written = self._dice, prompt.kills, 0
        if not await self._offer(prompt, request, num_tokens, written=0, name=str(request)):
            return False
        while written < num_tokens and request in prompt.offered and prompt.kills == kills:
            blocks, _ = prompt.offered[request]
            written = min(num_tokens, written + dice.randint(1, MAX_TOKENS // 2))
            await _prefill(prompt, request, blocks, written)
            if prompt.kills != kills:
                break
            prompt.head.tell("extend", request=request, blocks=blocks, written=written)
            await asyncio.sleep(dice.uniform(0, 0.01))
            if dice.random() < 0.15 and request in prompt.offered:
                prompt.head.tell("revoke", request=request, now=True)
                while request in prompt.offered and prompt.kills == kills:
                    await asyncio.sleep(0.002)
                return prompt.kills == kills
        if prompt.kills != kills:
            prompt.head.tell("revoke", request=request)
        return False

    async def _serve(self, prompt, decode, offer):
        dice = self._dice
        if offer is None or dice.random() < 0.005:  # the client has gone, and nobody is told
            return
        held = dice.random() < 0.1
        if held:
            decode.head.tell("hold", ticket=offer.ticket)
        if dice.random() < 0.01:
            decode.head.tell("discard", ticket=offer.ticket)
            return
        engines = [decode]
        if offer.readers > 1 or dice.random() < 0.05:
            rivals = [each for each in self._fleet.decodes if each not in (prompt, decode)]
            engines += dice.sample(rivals, offer.readers)
        async with self._turns[decode]:
            pulls = [asyncio.create_task(self._pull(prompt, each, offer)) for each in engines]
            if dice.random() < 0.01:
                prompt.head.tell("revoke", request=offer.request)
            await asyncio.wait(pulls, timeout=_STUCK)
        winners = sum(any(rank["tokens"] for rank in each) for each in await asyncio.gather(*pulls))
        if held and decode.head not in decode.devices:
            # The desk is not told how its ranks' pulls have ended, so the engine ends the hold.
            decode.head.tell("discard", ticket=offer.ticket)
        self._record.contests += len(engines) > 1
        if winners > offer.readers:
            too_many = f"{winners} engines loaded request {offer.request}, not {offer.readers}"
            self._record.violation("too many readers", too_many)

    async def _pull(self, prompt, decode, offer):
        """The answers of the ranks that lived to give one."""
        dice = self._dice
        terms = {
            "request": offer.request,
            "ticket": offer.ticket,
            "reader": f"{offer.request}@{decode.name}",
            "skip": dice.randint(0, offer.ticket["num_tokens"]) if dice.random() < 0.2 else 0,
            "pooled": dice.random() < 0.2,
            "cancel": dice.uniform(0, 0.02) if dice.random() < 0.02 else None,
            "timeout": PULL_TIMEOUT if "name" in offer.ticket else None,
        }
        answers = await answers_of(device.ask("pull", **terms) for device in decode.devices)
        for device, answer in zip(decode.devices, answers, strict=True):
            if answer:
                self._record.pull(prompt, device, offer.request, answer)
        return [answer for answer in answers if answer]


async def _prefill(prompt, request, blocks, written):
    terms = {"request": request, "blocks": blocks, "written": written}
    await answers_of(each.ask("prefill", **terms) for each in prompt.devices)
