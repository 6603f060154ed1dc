"""Public names are kept for good. To add one: python -m tests.test_public_api"""

import dataclasses
import enum
import inspect
from pathlib import Path

import click

import pdkv
import pdkv.cli
import pdkv.sim

SNAPSHOT = Path(__file__).with_name("public_api.txt")


def call_of(function):
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare))


def describe(name, thing):
    if inspect.isfunction(thing):
        yield name + call_of(thing)
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in thing)
    else:
        plain = inspect.isfunction(thing.__init__) and not dataclasses.is_dataclass(thing)
        yield name + (call_of(thing.__init__) if plain and thing is not pdkv.Pull else "")
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("pdkv")]
        members = {each for kind in ours for each in [*vars(kind), *inspect.get_annotations(kind)]}
        for member in sorted(each for each in members if not each.startswith("_")):
            value = getattr(thing, member, None)
            yield f"{name}.{member}" + (call_of(value) if inspect.isroutine(value) else "")


def surface():
    for module in (pdkv, pdkv.sim):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    context = click.Context(pdkv.cli.main)
    for command in pdkv.cli.main.list_commands(context):
        for parameter in pdkv.cli.main.get_command(context, command).params:
            yield f"$ pdkv {command} {' '.join(parameter.opts + parameter.secondary_opts)}"


def test_the_public_names_are_those_of_the_snapshot():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
