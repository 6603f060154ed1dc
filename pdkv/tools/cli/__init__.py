"""The `pdkv` command.

Subcommand NAME is the function NAME in the module NAME of this package. A module is imported only
when its subcommand is needed, so that one subcommand's imports do not slow down the others.
"""

import importlib
from typing import Any

import click

import pdkv

_COMMANDS = ("demo", "bench", "doctor", "status", "monitor", "drain")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except pdkv.InvalidArgumentError as error:
            raise click.UsageError(str(error)) from error
        except pdkv.PdkvError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(pdkv.__version__, prog_name="pdkv")
def main() -> None:
    """Move paged KV caches from prompt engines to decode engines."""
