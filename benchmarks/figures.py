"""A measured figure beside its target, and how the scripts here print and keep them."""

import json
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path

from rich.console import Console

from pdkv.tools.bench.tables import table


@dataclass
class Figure:
    """A measurement, which meets its target if it is no higher; or with `at_least`, no lower."""

    name: str
    value: float
    target: float
    unit: str = ""
    _: KW_ONLY
    at_least: bool = False
    detail: str = ""

    @property
    def met(self):
        return self.value >= self.target if self.at_least else self.value <= self.target


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(words, numbers, rows):
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table(words, numbers, rows), "")


def print_markdown(titles, rows):
    """A table that can be pasted into the docs."""
    print("| " + " | ".join(titles) + " |")
    print("|" + "---|" * len(titles))
    for row in rows:
        print("| " + " | ".join(row) + " |")


def print_figures(figures):
    rows = [
        [
            each.name,
            f"{number(each.value)} {each.unit}",
            f"{'≥' if each.at_least else '≤'} {number(each.target)} {each.unit}",
            "met" if each.met else "MISSED",
            each.detail,
        ]
        for each in figures
    ]
    print_table(["figure", "measured", "target", "", "from"], [], rows)


def write_json(path, heading, figures, **more):
    """`heading` is from `machine.heading()`, taken before the run."""
    judged = [asdict(each) | {"met": each.met} for each in figures]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(heading | {"figures": judged} | more, indent=2) + "\n")
