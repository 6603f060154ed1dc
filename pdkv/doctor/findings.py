"""What a check found, and how it is shown."""

from typing import Literal, NamedTuple

import click

from pdkv.cli.visiting import plain

Verdict = Literal["ok", "note", "skip", "warn", "FAIL"]
_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


class Finding(NamedTuple):
    verdict: Verdict
    check: str
    found: str
    fix: str = ""


def show(finding: Finding) -> None:
    verdict = click.style(f"{finding.verdict:<4}", fg=_COLOURS.get(finding.verdict))
    click.echo(f"  {verdict}  {plain(finding.check)}: {plain(finding.found)}")
    if finding.fix:
        click.echo(f"        fix: {plain(finding.fix)}")
