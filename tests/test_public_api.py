"""Public names are kept for good. To add one: python -m tests.test_public_api"""

import enum
import inspect
from pathlib import Path

import click

import pdkv
import pdkv.cli
import pdkv.sim
from pdkv.sim.census import InstanceInfo, LinkInfo
from pdkv.sim.faults import Injection

SNAPSHOT = Path(__file__).with_name("public_api.txt")
RETURNED = {
    "pdkv.sim.inject()": Injection,
    "pdkv.sim.instances()[i]": InstanceInfo,
    "pdkv.sim.instances()[i].links[j]": LinkInfo,
}
MADE_BY_PDKV = {
    pdkv.Attempt,
    pdkv.Pull,
    pdkv.PullResult,
    pdkv.Released,
    pdkv.Settings,
    pdkv.sim.Cache,
}
MADE_BY_PDKV |= set(RETURNED.values())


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
        made_by_users = inspect.isfunction(thing.__init__) and thing not in MADE_BY_PDKV
        yield name + (call_of(thing.__init__) if made_by_users else "")
        if issubclass(thing, Exception):
            yield f"{name} derives from {', '.join(base.__name__ for base in thing.__bases__)}"
        ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("pdkv")]
        members = {each for kind in ours for each in [*vars(kind), *inspect.get_annotations(kind)]}
        for member in sorted(each for each in members if not each.startswith("_")):
            value = getattr(thing, member, None)
            yield f"{name}.{member}" + (call_of(value) if inspect.isroutine(value) else "")


def surface():
    for module in (pdkv, pdkv.sim):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, kind in RETURNED.items():
        yield from describe(name, kind)
    context = click.Context(pdkv.cli.main)
    for command in pdkv.cli.main.list_commands(context):
        for parameter in pdkv.cli.main.get_command(context, command).params:
            yield f"$ pdkv {command} {' '.join(parameter.opts + parameter.secondary_opts)}"


def test_the_public_names_are_those_of_the_snapshot():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
