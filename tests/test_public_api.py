"""A public name goes only with a step in the changelog.

To add one: python -m tests.test_public_api
"""

import ast
import enum
import inspect
import re
import subprocess
from pathlib import Path

import click
import pytest

import pdkv
import pdkv.sim
import pdkv.tools.cli
from pdkv.sim.census import InstanceInfo, LinkInfo
from pdkv.sim.faults import Injection
from tests import ROOT
from tests.builds import RELEASED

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
REMOVED_NAMES = ("pdkv.sim.CacheKeyByIdAndIndex",)
REMOVED_PARAMETERS = ("old_model",)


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
    context = click.Context(pdkv.tools.cli.main)
    for command in pdkv.tools.cli.main.list_commands(context):
        for parameter in pdkv.tools.cli.main.get_command(context, command).params:
            yield f"$ pdkv {command} {' '.join(parameter.opts + parameter.secondary_opts)}"


def test_the_public_names_are_those_of_the_snapshot():
    assert list(surface()) == SNAPSHOT.read_text().splitlines()


def parameters(line):
    """Each parameter of a line's call, as its name, kind and default."""
    arguments = (
        ast.parse(f"def call({line.rpartition('().')[2].partition('(')[2]}: pass").body[0].args
    )
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    kinds = [*range(len(positional)), *["keyword"] * len(arguments.kwonlyargs)]
    found = zip(
        positional + arguments.kwonlyargs, kinds, defaults + arguments.kw_defaults, strict=True
    )
    rest = {"*": arguments.vararg, "**": arguments.kwarg}
    return {(each.arg, kind, default and ast.unparse(default)) for each, kind, default in found} | {
        (stars, stars, "") for stars, each in rest.items() if each
    }


def still_works(released, today):
    """Whether a line is the released one, or the same call with more optional parameters."""
    name = re.match(r"(.*\(\)\.)?[^(]*", released)[0]
    if released == today or not (released.endswith(")") and today.startswith(f"{name}(")):
        return released == today
    old, new = (parameters(re.sub(r"<[^<>]*>", "...", line)) for line in (released, today))
    return old <= new and all(default is not None for _, _, default in new - old)


def test_nothing_that_was_released_is_gone_but_the_listed_removals():
    command = ["git", "show", f"{RELEASED}:tests/public_api.txt"]
    released, today = subprocess.check_output(command, cwd=ROOT, text=True), list(surface())
    for name in REMOVED_PARAMETERS:
        released = released.replace(f", {name}=None", "")
    kept = {line for line in released.splitlines() if not line.startswith(REMOVED_NAMES)}
    missing = kept - set(today)
    assert [old for old in missing if not any(still_works(old, new) for new in today)] == []


@pytest.mark.parametrize("name", [*REMOVED_NAMES, *REMOVED_PARAMETERS])
def test_the_changelog_names_each_removal(name):
    assert name in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize(
    ("today", "works"),
    [
        ("f(a, b=1, *, c=2, d=None)", True),
        ("f(a, b=1, d=0, *, c=2)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, d=0, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(a, b=1)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_a_call_may_gain_only_optional_parameters(today, works):
    assert still_works("f(a, b=1, *, c=2)", today) == works


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
