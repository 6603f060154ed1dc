"""For the commands that ask agents: their options, and showing the answers as plain text."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import click

from pdkv.settings.parse import parse_seconds, printable
from pdkv.settings.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])

_LONGEST_TEXT = 1000


def peer_options(command: F) -> F:
    """Add the options that `settings_from` takes.

    There is no option for the secret itself, since `ps` would show it.
    """
    for option in (
        click.option(
            "--timeout", metavar="TIME", help="How long to wait for each answer.  [default: 2s]"
        ),
        click.option("--insecure", is_flag=True, help="Dial beyond loopback with no secret."),
        click.option(
            "--secret-file",
            metavar="PATH",
            help="A file with the agents' secret; or set PDKV_SECRET or PDKV_SECRET_FILE.",
        ),
    ):
        command = option(command)
    return command


def settings_from(
    secret_file: str | None, insecure: bool, timeout: str | None, **more: Any
) -> Settings:
    # A flag that is not given must leave PDKV_INSECURE in force, so it is None and not False.
    settings = Settings.load(secret_file=secret_file, insecure=insecure or None, **more)
    if timeout is None:
        return settings
    policy = dataclasses.replace(settings.policy, call_timeout=parse_seconds("--timeout", timeout))
    return dataclasses.replace(settings, policy=policy)


def plain(text: str) -> str:
    """A peer's words as they may be printed: with no control characters, and of bounded length."""
    if len(text) > _LONGEST_TEXT:
        return printable(text[:_LONGEST_TEXT]) + "..."
    return printable(text)
