"""The router and its clients: lanes of requests from every prompt engine to every decode engine."""

import asyncio
import itertools
import time
from typing import NamedTuple

from tests.chaos.fleet import GoneError
from tests.chaos.worker import MAX_TOKENS

_LANES = 2  # for each pair of engines
_TURNS = 3  # pulls at once on each decode engine
_STUCK = 0.25  # a pull then gives up its turn, so that a sick peer does not lighten the load


class Offer(NamedTuple):
    request: int
    ticket: dict
    readers: int


class Traffic:
    def __init__(self, fleet, dice):
        self._fleet, self._dice, self._record = fleet, dice, fleet.record
        self._requests = itertools.count(1)
        self._turns = {decode: asyncio.Semaphore(_TURNS) for decode in fleet.decodes}
        self._lanes = []

    def start(self):
        self._stopping = False
        pairs = itertools.product(self._fleet.prompts, self._fleet.decodes, range(_LANES))
        self._lanes = [asyncio.create_task(self._lane(p, d)) for p, d, _ in pairs]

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
        """One ticket is always waiting, so that a peer is pulled from after it has been struck."""
        offer = await self._offer(prompt)
        while not self._stopping:
            if not (offer and decode.head.up):
                await asyncio.sleep(0.05)
            serving = asyncio.create_task(self._serve(prompt, decode, offer))
            waiting = await self._offer(prompt)
            await serving
            offer = waiting

    async def _offer(self, prompt):
        request, kills = next(self._requests), prompt.kills
        num_tokens = self._dice.randint(1, MAX_TOKENS)
        readers = 2 if self._dice.random() < 0.05 else 1
        count, free = -(-num_tokens // prompt.block_size), prompt.free
        if len(free) < count or not all(member.up for member in prompt.members):
            return None
        blocks = [free.pop() for _ in range(count)]
        await _answers(
            each.ask("prefill", request=request, blocks=blocks) for each in prompt.devices
        )
        if prompt.kills != kills:
            free += blocks
            return None
        prompt.offered[request] = blocks, time.monotonic()
        terms = {"request": request, "blocks": blocks, "num_tokens": num_tokens, "readers": readers}
        (answer,) = await _answers([prompt.head.ask("offer", **terms)])
        if answer and not answer["ticket"]:
            del prompt.offered[request]
            free += blocks
        # A rank that has restarted meanwhile does not have this KV, and its engine would know.
        if not answer or not answer["ticket"] or prompt.kills != kills:
            return None
        return Offer(request, answer["ticket"], readers)

    async def _serve(self, prompt, decode, offer):
        dice = self._dice
        if offer is None or dice.random() < 0.005:  # the client has gone, and nobody is told
            return
        if dice.random() < 0.1:
            decode.head.tell("hold", ticket=offer.ticket)
        if dice.random() < 0.01:
            decode.head.tell("discard", ticket=offer.ticket)
            return
        engines = [decode]
        if offer.readers > 1 or dice.random() < 0.05:
            rivals = [each for each in self._fleet.decodes if each is not decode]
            engines += dice.sample(rivals, offer.readers)
        async with self._turns[decode]:
            pulls = [asyncio.create_task(self._pull(prompt, each, offer)) for each in engines]
            if dice.random() < 0.01:
                prompt.head.tell("revoke", request=offer.request)
            await asyncio.wait(pulls, timeout=_STUCK)
        winners = sum(any(rank["tokens"] for rank in each) for each in await asyncio.gather(*pulls))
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
        }
        answers = await _answers(device.ask("pull", **terms) for device in decode.devices)
        for device, answer in zip(decode.devices, answers, strict=True):
            if answer:
                self._record.pull(prompt, device, offer.request, answer)
        return [answer for answer in answers if answer]


async def _answers(futures):
    """None from a process that was killed."""
    answers = []
    for future in list(futures):
        try:
            answers.append(await future)
        except GoneError:
            answers.append(None)
    return answers
