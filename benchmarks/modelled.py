"""A prompt engine and a decode engine in miniature, with a modelled link between them."""

import random

import click

import pdkv.sim
from workers.modelled import Decode, Prompt, start_desk, start_rank

PROFILES = ("a2-roce", "a2-roce-hixl_cs", "a3-hccs-two-hosts", "a3-hccs-hixl_cs")
CACHE_BYTES = 4 << 30  # at the real size
_WARM_UP_PULLS = 3
_IDLE_STEP_SECONDS = 0.06  # an idle engine notices a new activity after at most this long

profile_option = click.option(
    "-p",
    "--profile",
    "profiles",
    multiple=True,
    type=click.Choice(pdkv.sim.PROFILES),
    default=PROFILES,
    callback=lambda _, __, names: list(dict.fromkeys(names)),
)


class Engines:
    """Starts both engines on one build, in processes that end with `stack`.

    With `ranks`, the prompt side's desk and its rank are two processes. `decode_shape` gives the
    decode side a larger cache. With `part_full`, each timed prompt ends one token into its last
    block. `settings` are for the prompt agent.
    """

    def __init__(
        self,
        stack,
        build,
        shape,
        profile,
        *,
        ranks=False,
        path="auto",
        decode_shape=None,
        part_full=False,
        **settings,
    ):
        self._num_blocks = shape.num_blocks
        self._block_size = shape.block_size
        self._spare_tokens = shape.block_size - 1 if part_full else 0
        self._random = random.Random(0)
        self.decode = build.start(stack, Decode, decode_shape or shape, profile, path=path)
        if ranks:
            device = build.start(stack, start_rank, shape)
            self.prompt = build.start(stack, start_desk, [device.address], **settings)
            self._sides = [self.decode, self.prompt, device]
        else:
            device = build.start(stack, Prompt, shape, **settings)
            self.prompt = device
            self._sides = [self.decode, self.prompt]
        device.fill()

    def scattered(self, count, blocks):
        """`count` lists of `blocks` block ids each, with no id twice."""
        ids = self._random.sample(range(self._num_blocks), count * blocks)
        return [ids[first::count] for first in range(count)]

    def set_activity(self, name):
        for side in self._sides:
            side.set_activity(name)

    def warm_up(self, blocks):
        """One pull moves real bytes, which are checked. In a few more, pdkv learns the link."""
        (src,) = self.scattered(1, blocks)
        (dst,) = self.scattered(1, blocks)
        (ticket,) = self.prompt.offer([src], [blocks * self._block_size])
        self.decode.pull_and_check(self.prompt.address, ticket, src, dst)
        for _ in range(_WARM_UP_PULLS):
            self.pull(1, blocks)

    def pull(self, count, blocks, activity="idle"):
        """Time `count` pulls at once, beside engines of that activity. See `Decode.together`.

        The engines are idle again afterwards, so that they do not disturb another pair's turn.
        """
        lengths = [blocks * self._block_size - self._spare_tokens] * count
        tickets = self.prompt.offer(self.scattered(count, blocks), lengths=lengths)
        self.set_activity(activity)
        # The random part makes the pulls start at any point of an engine's step.
        pause = _IDLE_STEP_SECONDS + self._random.uniform(0, 0.03)
        timed = self.decode.together(tickets, self.scattered(count, blocks), pause)
        self.set_activity("idle")
        return timed
