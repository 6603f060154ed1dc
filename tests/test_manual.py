"""Today's manual is true of today's code, and so is the manual of the last release."""

import dataclasses
import functools
import importlib.util
import pkgutil
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import pdkv
from tests import ROOT
from tests.builds import RELEASED

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)


EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(python_blocks(page.read_text()))
}


def run_program(code, directory):
    """From a file, as a user would, since `multiprocessing` imports the program again."""
    program = directory / "example.py"
    program.write_text(code)
    subprocess.run([sys.executable, program], cwd=directory, check=True, timeout=100)


def test_the_manual_s_examples_are_found():
    assert "README.md-0" in EXAMPLES


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, tmp_path):
    run_program(EXAMPLES[example], tmp_path)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_every_public_name_and_setting_is_described():
    api, settings = ((ROOT / "docs" / name).read_text() for name in ("api.md", "configuration.md"))
    assert [name for name in pdkv.__all__ if not re.search(rf"\b{name}\b", api)] == []
    fields = dataclasses.fields(pdkv.Settings) + dataclasses.fields(pdkv.Policy)
    names = [field.name for field in fields if not field.name.startswith("_")]
    assert [name for name in names if f"`{name}`" not in settings] == []


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


@functools.cache
def released_manual():
    """The text of each page and example of the last release, by its path."""
    paths = git("ls-tree", "-r", "--name-only", RELEASED, "README.md", "docs", "examples").split()
    wanted = [path for path in paths if path.endswith((".md", ".py", ".yaml"))]
    return {path: git("show", f"{RELEASED}:{path}") for path in wanted}


def shown_in_the_released_manual(pattern):
    return {found for text in released_manual().values() for found in re.findall(pattern, text)}


def test_every_example_of_the_released_manual_runs_unchanged(tmp_path):
    """One that is still in today's manual is not run twice. tests/examples runs the programs."""
    released = {}
    for path, text in released_manual().items():
        programs = [text] if path.endswith(".py") else python_blocks(text)
        for number, code in enumerate(programs):
            released[f"{path}-{number}"] = code
    assert {"README.md-0", "docs/embedding.md-0", "examples/recovery.py-0"} <= released.keys()

    todays_programs = [path.read_text() for path in (ROOT / "examples").glob("*.py")]
    run_already = {*EXAMPLES.values(), *todays_programs}
    for name, code in released.items():
        if code not in run_already:
            print(f"running {name} of {RELEASED}")  # pytest shows it after a failure
            run_program(code, tmp_path)


def test_every_dotted_name_in_the_released_manual_resolves():
    names = shown_in_the_released_manual(r"\bpdkv(?:\.[A-Za-z_]\w*)+")
    names.discard("pdkv.secret")  # a file
    assert {"pdkv.PromptAgent.for_ranks", "pdkv.sim.instances"} <= names
    for name in sorted(names):
        pkgutil.resolve_name(name)


def entry_points(pyproject):
    """What the entry point named `pdkv` refers to, in each of the project's tables."""
    return dict(re.findall(r'^\[project\.(.+)\]\npdkv = "(.+)"', pyproject, re.M))


def todays_entry_point(table):
    return pkgutil.resolve_name(entry_points((ROOT / "pyproject.toml").read_text())[table])


def test_every_released_entry_point_resolves():
    tables = entry_points(git("show", f"{RELEASED}:pyproject.toml"))
    assert len(tables) == 3  # the command, and a plugin each for vLLM and SGLang
    for table in tables:
        assert callable(todays_entry_point(table))


def test_every_command_in_the_released_manual_exists():
    shown = shown_in_the_released_manual(r"`pdkv ([a-z]+)")
    assert {"doctor", "status"} <= shown
    assert shown <= set(todays_entry_point("scripts").list_commands(None))


def test_vllm_finds_the_released_manual_s_connector_at_the_released_module_path(monkeypatch):
    """The connector's module imports vLLM, so it is found here and not imported."""
    registered = {}

    def register_connector(name, module, class_name):
        registered[name] = module, class_name

    factory = types.SimpleNamespace(
        KVConnectorFactory=types.SimpleNamespace(register_connector=register_connector)
    )
    monkeypatch.setitem(sys.modules, "vllm.distributed.kv_transfer.kv_connector.factory", factory)
    todays_entry_point('entry-points."vllm.general_plugins"')()

    (shown,) = shown_in_the_released_manual(r'"kv_connector":"(\w+)"')
    module, class_name = registered[shown]
    assert module == "pdkv.integrations.vllm.connector"
    assert f"\nclass {class_name}(" in Path(importlib.util.find_spec(module).origin).read_text()
