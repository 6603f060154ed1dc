"""What the NZ order and quantising cost the copier that an NPU runs, here on this host's CPU.

One prompt's KV is gathered and scattered, and nothing crosses a link. The peer does the same with
torch's operators, one layer at a time. An NPU's times will differ, but its counts of operators and
of bytes will not.
"""

import time
from dataclasses import dataclass
from statistics import median

import click
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pdkv
from figures import json_option, number, print_table, write_json
from pdkv.cache.layout import Cut, Selection
from pdkv.pump.workspace import StreamWait, Workspace
from pdkv.tools.rig import machine

ROWS = 128  # in a block
RANGE_BYTES = 16 << 20  # with the default staging area


@dataclass(frozen=True)
class Form:
    """`tensors` has each tensor's heads, its width, and the dtype of its multiplier or None."""

    name: str
    layers: int
    tensors: tuple


FORMS = (
    Form("MLA, enable_kv_nz", 61, ((1, 512, None), (1, 64, None))),
    Form("MLA, int8 FA", 61, ((1, 512, torch.float32), (1, 64, None))),
    Form("GQA at TP 4, C8", 64, ((2, 128, torch.bfloat16),) * 2),
)


class Counting(TorchDispatchMode):
    """Counts the operators that would start a kernel, which views do not."""

    operators = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators += not operator.is_view
        return operator(*args, **kwargs or {})


class Copies:
    """Two caches, and three ways to move the same blocks from one to the other."""

    def __init__(self, form, layers, blocks):
        self.tables = torch.randperm(2 * blocks)[:blocks], torch.randperm(2 * blocks)[:blocks]
        self.sources, self.targets, self.multipliers = [], [], []
        for heads, width, arithmetic in form.tensors:
            for _ in range(layers):
                source = torch.randn(2 * blocks, ROWS, heads, width, dtype=torch.bfloat16)
                multiplier = arithmetic and (20 + torch.rand(heads, width)).to(arithmetic)
                self.sources.append(source)
                self.targets.append(torch.zeros_like(source, dtype=arithmetic and torch.int8))
                self.multipliers.append(multiplier)

    def with_pdkv(self, *, converts):
        """Gives a function that moves the blocks, and the bytes that it stages."""
        staging = torch.zeros(RANGE_BYTES, dtype=torch.int8)
        targets = self.targets if converts else list(map(torch.zeros_like, self.sources))
        there = self._cache(self.sources, "NHD")
        here = self._cache(targets, "NZ" if converts else "NHD")
        gathers, scatters = (
            Workspace(cache, StreamWait()).copier(cache, staging) for cache in (there, here)
        )
        count = len(self.tables[0]) * ROWS
        ranges, staged = [[]], [0]
        for at, target in enumerate(targets):
            nbytes = count * target[0, 0].nbytes
            if staged[-1] + nbytes > RANGE_BYTES:
                ranges.append([])
                staged.append(0)
            ranges[-1].append(Cut(at, 0, target.shape[2], target.dtype == torch.int8))
            staged[-1] += nbytes

        def move(caches=(there, here)):  # the copiers point into these
            for cuts in ranges:
                plain = tuple(cut._replace(quantised=False) for cut in cuts)
                theirs = Selection(tuple(cuts), self.tables[0].tolist(), 0, count)
                gathers.copy(theirs, 0, gather=True)
                scatters.copy(Selection(plain, self.tables[1].tolist(), 0, count), 0, gather=False)

        return move, sum(staged)

    def _cache(self, tensors, order):
        layers = [
            pdkv.CacheTensor(tensor, heads=range(tensor.shape[2]), int8_multiplier=multiplier)
            for tensor, multiplier in zip(tensors, self.multipliers, strict=True)
        ]
        return pdkv.KVCache(layers, block_size=ROWS, layout=order)

    def layer_by_layer(self):
        for source, target, multiplier in zip(
            self.sources, self.targets, self.multipliers, strict=True
        ):
            blocks = source.index_select(0, self.tables[0])
            if multiplier is not None:
                blocks = torch.clamp(torch.round(blocks * multiplier), -128, 127).to(torch.int8)
            lanes = blocks.view(len(blocks), ROWS, -1, 32 // blocks.element_size())
            target[self.tables[1]] = lanes.transpose(1, 2).reshape(blocks.shape)


def seconds_of(move):
    started = time.perf_counter()
    move()
    return time.perf_counter() - started


def operators_of(move):
    with Counting() as counting:
        move()
    return counting.operators


def measure(form, layers, blocks, rounds):
    copies = Copies(form, layers or form.layers, blocks)
    converting, staged = copies.with_pdkv(converts=True)
    plain, plain_staged = copies.with_pdkv(converts=False)
    converting()
    converted = [each.clone() for each in copies.targets]
    copies.layer_by_layer()
    if not all(map(torch.equal, converted, copies.targets)):
        raise click.ClickException(f"{form.name}: the two ways give different bytes")
    ways = converting, plain, copies.layer_by_layer
    turns = [list(map(seconds_of, ways)) for _ in range(rounds)]
    return {
        "form": form.name,
        "bytes_over_plain": staged / plain_staged,
        "time_over_plain": median(ours / unconverted for ours, unconverted, _ in turns),
        "time_over_peer": median(ours / peer for ours, _, peer in turns),
        "operators": operators_of(converting),
        "operators_plain": operators_of(plain),
        "operators_peer": operators_of(copies.layer_by_layer),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--blocks", type=click.IntRange(1, 128), default=32, help="Of 128 tokens each.")
@click.option("--layers", type=click.IntRange(1), help="Fewer layers, to try the script.")
@click.option("--rounds", type=click.IntRange(1), default=7)
@json_option()
def main(blocks, layers, rounds, json_to):
    heading = machine.heading()
    torch.set_num_threads(1)
    with torch.inference_mode():
        results = [measure(form, layers, blocks, rounds) for form in FORMS]
    keys = list(results[0])[1:]
    rows = [[each["form"], *(number(each[key]) for key in keys)] for each in results]
    print_table(["decode cache"], [key.replace("_", " ") for key in keys], rows)
    if json_to:
        write_json(json_to, heading, blocks=blocks, results=results)


if __name__ == "__main__":
    main()
