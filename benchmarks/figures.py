"""A measured figure, and how the scripts here print and keep them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import click
from rich.console import Console

from pdkv.tools.bench.tables import table

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
# Format 1 has these keys in every figure, though no figure is held to a target.
_UNJUDGED = {"target": None, "at_least": None, "met": None}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    detail: str = ""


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
    rows = [[each.name, f"{number(each.value)} {each.unit}", each.detail] for each in figures]
    print_table(["figure", "measured", "from"], [], rows)


def json_option(default=None):
    return click.option("--json", "json_to", type=_FILE, default=default)


def chart_option(default=None):
    def check(_, __, path):
        if path and path.suffix not in (".svg", ".png"):
            raise click.BadParameter("it must name an .svg or a .png file")
        return path

    return click.option(
        "--chart", "chart_to", type=_FILE, default=default, callback=check, help="SVG or PNG."
    )


def write_json(path, heading, figures=(), **more):
    """`heading` is from `machine.heading()`, taken before the run."""
    stored = [asdict(each) | _UNJUDGED for each in figures]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(heading | {"figures": stored} | more, indent=2) + "\n")
