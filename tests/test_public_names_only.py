"""The examples and the integrations are written as a user's code is: on public names alone."""

import ast

import pytest

import pdkv
import pdkv.sim
from tests import ROOT

FILES = sorted([*ROOT.glob("examples/**/*.py"), *ROOT.glob("pdkv/integrations/**/*.py")])
PUBLIC = {"pdkv", "pdkv.sim", "pdkv.__version__"} | {
    f"{module.__name__}.{name}" for module in (pdkv, pdkv.sim) for name in module.__all__
}


def private_uses(source, own="pdkv.integrations."):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "pdkv.(relative)" if node.level else node.module
            names = [f"{module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in ("pdkv", "pdkv.sim"):
                names = [f"{owner}.{node.attr}"]
            elif node.attr[0] == "_" and node.attr[-2:] != "__" and owner not in ("self", "cls"):
                yield ast.unparse(node)
        for name in names:
            if name.split(".")[0] == "pdkv" and name not in PUBLIC and not name.startswith(own):
                yield name


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_only_public_names_are_used(path):
    assert list(private_uses(path.read_text())) == []


@pytest.mark.parametrize(
    "source",
    [
        "import pdkv.wire.stats",
        "from pdkv import parse",
        "from pdkv.tools.rig.child import Child",
        "from pdkv.sim import faults",
        "from ... import parse",
        "pdkv.settings.settings.Settings",
        "self.cache._layout",
    ],
)
def test_a_private_name_is_found(source):
    assert list(private_uses(source))
