import dataclasses
import re
import subprocess
import sys

import pytest

import pdkv
from tests import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example):
    subprocess.run([sys.executable, "-c", EXAMPLES[example]], check=True, timeout=100)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_and_setting_is_described():
    api, settings = ((ROOT / "docs" / name).read_text() for name in ("api.md", "configuration.md"))
    assert [name for name in pdkv.__all__ if not re.search(rf"\b{name}\b", api)] == []
    fields = dataclasses.fields(pdkv.Settings) + dataclasses.fields(pdkv.Policy)
    names = [field.name for field in fields if not field.name.startswith("_")]
    assert [name for name in names if f"`{name}`" not in settings] == []
