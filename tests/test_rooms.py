"""The source stays as docs/architecture.md says that it is."""

import re
import sys
import threading
from pathlib import Path

import grimp

import pdkv
from tests import ROOT
from tests.engines import make_cache, prefill

PACKAGE = Path(pdkv.__file__).parent
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def files_of_a_one_block_pull():
    """From `offer()` to `released()`, on a link that has proved itself. The library is left out."""
    called, cache = set(), make_cache()
    prefill(cache, "req", [1, 2], 8)

    def note(frame, event, _):
        if event == "call":
            called.add(Path(frame.f_code.co_filename))

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        with pdkv.PromptAgent(cache) as prompt, pdkv.DecodeAgent(make_cache()) as decode:
            for blocks, into in (([1, 2], [5, 3]), ([1], [3])):
                called.clear()
                ticket = prompt.offer("req", blocks, 4 * len(blocks))
                assert decode.pull(ticket, into=into).result().ok and prompt.released(30)
            found = [path.relative_to(PACKAGE) for path in list(called) if PACKAGE in path.parents]
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    return {str(path) for path in found if path.parts[0] != "sim"}


def test_a_one_block_pull_runs_through_few_files():
    files = files_of_a_one_block_pull()
    assert {"core/pulls/transfer.py", "core/offers/desk.py", "pump/reads.py"} <= files
    assert len(files) <= 35, sorted(files)


def test_every_file_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+/\w+\.(?:py|cpp|h))`", PAGE)
    assert len(named) > 30
    assert [x for x in named if not ((PACKAGE / x).exists() or (ROOT / x).exists())] == []


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("pdkv", cache_dir=None)
    circular = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert len(graph.modules) > 100 and circular == []
