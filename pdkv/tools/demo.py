"""`pdkv demo`: four pulls, of which three meet an injected fault.

This process is the decode engine, and a child is the prompt engine. The KV is a pattern that is
checked byte by byte, or with a model, real KV that is checked by the text it leads to.
"""

import logging
import math
import os
import random
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

import pdkv
import pdkv.sim
from pdkv.settings.parse import printable, quoted
from pdkv.sim import Fault
from pdkv.status import Status
from pdkv.tools.bench.tables import duration, size
from pdkv.tools.rig import model as models
from pdkv.tools.rig.child import Child
from pdkv.tools.rig.engine import Engine
from pdkv.tools.rig.prompt import LOOPBACK, Host, LocalPrompt
from pdkv.tools.rig.workloads import Side, Workload

_SIDE = Side(
    Workload(
        "demo",
        layers=32,
        kv_heads=8,
        head_dims=(128, 128),
        block_size=16,
        pool_blocks=48,
        pull_blocks=16,
    )
)
_WAVES = 4
_RELEASE_SECONDS = 10.0
_NEW_TOKENS = 32
_MODEL_BLOCK = 4  # tokens; small, so that a short prompt makes several waves
_PROMPT = (
    "Our team serves a language model. Some machines read each prompt, and others write the "
    "answer one token at a time. In one sentence, why is a cache useful?"
)


class _Scenario(NamedTuple):
    title: str
    status: Status | None = None  # with which reads fail
    times: int | None = 1  # None means for good
    halfway: bool = False  # half the waves succeed first, and half of the failing read lands

    def faults(self, waves: int) -> list[Fault]:
        if self.status is None:
            return []
        if self.halfway:
            return [Fault("pull", self.status, times=self.times, skip=waves // 2, landed=0.5)]
        return [Fault("pull", self.status, times=self.times)]


_SCENARIOS = (
    _Scenario("A clean pull"),
    _Scenario("A retry: the link is busy, twice", Status.LINK_BUSY, times=2),
    _Scenario("An incremental pull: a wave finds no room", Status.DEVICE_OUT_OF_MEMORY),
    _Scenario(
        "A partial recompute: halfway, reads fail for good",
        Status.TIMEOUT,
        times=None,
        halfway=True,
    ),
)


class _Printer(logging.Handler):
    """Prints what happens. The agent's decisions come through its log, as it makes them."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(highlight=False)

    def say(self, text: str, style: str = "", indent: int = 3) -> None:
        for line in textwrap.wrap(printable(text), max(20, self._console.width - indent)):
            self._console.print(Text(" " * indent + line, style), soft_wrap=True)

    def heading(self, text: str) -> None:
        self._console.print()
        self.say(text, "bold", indent=0)

    def emit(self, record: logging.LogRecord) -> None:
        if decision := re.search(r": ([A-Z_]+ -> [\w ]+): ", record.getMessage()):
            # The agent cannot know what its caller does next. This one recomputes.
            self.say(decision[1].replace("give up", "recompute"), "yellow")

    @contextmanager
    def listening(self) -> Iterator[None]:
        log = logging.getLogger("pdkv")
        level = log.level
        log.setLevel(logging.INFO)
        log.addHandler(self)
        try:
            yield
        finally:
            log.removeHandler(self)
            log.setLevel(level)


class _Engines(NamedTuple):
    """What differs between the demo with a model and the one without."""

    cache: pdkv.KVCache
    prompt: Child[Any]  # holds an Engine
    blocks: int  # in one request
    offer: Callable[[], tuple[dict[str, Any], list[int]]]  # returns a ticket and its blocks
    verify: Callable[[pdkv.PullResult, list[int], list[int]], None]  # given result, src and dst


def run(model: str | None, prompt: str | None) -> None:
    out = _Printer()
    out.say("pdkv on its CPU simulator: real processes and real bytes, but no NPU.", indent=0)
    with ExitStack() as stack:
        if model is None:
            engines = _patterns(stack, out)
        else:
            engines = _real_model(stack, out, model, _PROMPT if prompt is None else prompt)
        stack.enter_context(out.listening())
        # At least two blocks, since the incremental pull must be able to shrink a wave.
        wave = max(2, math.ceil(engines.blocks / _WAVES))
        policy = pdkv.Policy(wave_blocks=wave, max_attempts=3)
        path = "direct" if model is None else "staged"  # a model's cache is torch's, as on an NPU
        decode = pdkv.DecodeAgent(engines.cache, policy=policy, path=path, **LOOPBACK)
        stack.enter_context(decode)
        for number, scenario in enumerate(_SCENARIOS, start=1):
            faults = scenario.faults(waves=math.ceil(engines.blocks / wave))
            _pull(out, engines, decode, number, scenario.title, faults)
    out.heading("Every pull ended with a confirmed prefix, and every offer was released.")


def _pull(
    out: _Printer,
    engines: _Engines,
    decode: pdkv.DecodeAgent,
    number: int,
    title: str,
    faults: Sequence[Fault],
) -> None:
    ticket, src = engines.offer()
    if number == 1:
        (address,) = decode.link([pdkv.Ticket.from_dict(ticket).address])
        transport = pdkv.sim.instances()[-1].links[0].transport
        out.say(
            f"The decode process (pid {os.getpid()}) has linked over {transport} to the prompt "
            f"process (pid {engines.prompt.pid}) at {address}.",
            indent=0,
        )
    out.heading(f"{number}. {title}")
    for layer in engines.cache.tensors:
        for tensor in layer:
            tensor[...] = 0  # so that no scenario passes on the bytes of the one before
    dst = random.Random(number).sample(range(engines.cache.num_blocks), engines.blocks)
    out.say(f"pulling blocks {_abridged(src)} into {_abridged(dst)}")
    before = Counter(decode.stats()["waves"])
    with pdkv.sim.inject(*faults):
        result = decode.pull(ticket, into=dst).result()
    if result.status not in [fault.status for fault in faults if fault.times is None]:
        result.raise_for_status()
    moved = Counter(decode.stats()["waves"]) - before
    waves = " and ".join(f"{count} {path}" for path, count in moved.items()) or "0"
    loaded = result.loaded_tokens
    total = result.recompute.stop
    bar = ("#" * (_WAVES * 4 * loaded // total)).ljust(_WAVES * 4, ".")
    rest = f"recompute {result.recompute}" if result.recompute else "nothing to recompute"
    out.say(f"[{bar}] {loaded} of {total} tokens loaded; {rest}")
    out.say(f"{size(result.nbytes)} in {waves} wave(s), {duration(result.seconds)}")
    ended = engines.prompt.run(Engine.released, _RELEASE_SECONDS)
    if [each.blocks for each in ended] != [src]:
        raise pdkv.PdkvError(f"the prompt side should have blocks {src} back, but has {ended}")
    out.say(f"the prompt side has its {len(src)} block(s) back")
    engines.verify(result, src, dst)


def _abridged(blocks: list[int]) -> str:
    return str(blocks) if len(blocks) <= 5 else f"{str(blocks[:4])[:-1]}, ...]"


def _patterns(stack: ExitStack, out: _Printer) -> _Engines:
    prompt = LocalPrompt(stack, _SIDE, Host())
    kv = _SIDE.allocate()
    walk = _SIDE.walk(0)

    def offer() -> tuple[dict[str, Any], list[int]]:
        src = next(walk)
        return prompt.offer([src])[0], src

    def verify(result: pdkv.PullResult, src: list[int], dst: list[int]) -> None:
        checked = kv.check(src, dst, tokens=result.loaded_tokens)
        if kv.stray_bytes(result.blocks):
            raise pdkv.PdkvError("bytes were left in blocks that hold no loaded token")
        out.say(f"all {checked:,} loaded bytes are right, and other blocks are clean", "green")

    return _Engines(kv.cache, prompt.desk, _SIDE.workload.pull_blocks, offer, verify)


def _real_model(stack: ExitStack, out: _Printer, name: str, text: str) -> _Engines:
    if text.encode(errors="replace").decode() != text:
        raise pdkv.InvalidArgumentError(f"--prompt is not valid UTF-8: {quoted(text)}")
    out.say(f"Loading {name} in both processes.", indent=0)
    child = stack.enter_context(Child("prompt", partial(models.ModelPrompt, name)))
    tokenizer, model = models.load(name)
    tokens = models.encode(tokenizer, text)
    most = getattr(model.config, "max_position_embeddings", len(tokens) + _NEW_TOKENS) - _NEW_TOKENS
    if not 2 <= len(tokens) <= most:
        raise pdkv.InvalidArgumentError(
            f"the prompt has {len(tokens)} token(s), but with this model it needs 2 to {most}"
        )
    num_blocks = 2 * (len(tokens) // _MODEL_BLOCK + 1)
    paged = models.PagedModel(model, num_blocks=num_blocks, block_size=_MODEL_BLOCK)
    expected = models.generate_alone(model, tokens, _NEW_TOKENS)
    src = child.run(models.ModelPrompt.prefill, tokens, _MODEL_BLOCK)

    def offer() -> tuple[dict[str, Any], list[int]]:
        return child.run(models.ModelPrompt.offer_prompt), src

    def verify(result: pdkv.PullResult, _: list[int], dst: list[int]) -> None:
        paged.prefill(tokens, dst, result.recompute)
        made = paged.generate(tokens, dst, _NEW_TOKENS)
        if made != expected:
            raise pdkv.PdkvError(f"the tokens are {made}, but one process alone gives {expected}")
        end = made.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in made else None
        out.say(f'"{tokenizer.decode(made[:end])}"', "cyan")
        out.say(f"all {_NEW_TOKENS} greedy tokens equal those of one process alone", "green")

    return _Engines(paged.cache, child, len(src), offer, verify)
