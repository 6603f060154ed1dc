"""Plants bugs in a copy of the pump's C++, and builds it for the simulation to find them."""

import fnmatch
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import ROOT
from tests.simulation.fleet import CROWDED, and_later, quantising

# These two make a stopped wave end at once, if a condition holds, and keep it from ending again.
_STOP = "  if (!wave.stream && wave.taken > 0) return;"
_END_AT_ONCE = """
    if (wave.end.wave && {}) {{
      fail(id, number, {{kStopped, "the wave was stopped"}});
      ends_.push_back(wave.end);
      link->second.waves.at(number).end.wave = 0;
    }}
"""
_END_ONCE = {
    "ends_.push_back(std::move(wave.end));": "if (wave.end.wave) ends_.push_back(wave.end);"
}
_NO_FAULT = {"if (outcome.code == kCopyFailed) fault_ = outcome;": ""}

# Each bug has the invariant that it breaks, and the replacements that plant it.
IN_READER = {
    "a wave counts without waiting to hear that nothing was taken back": (
        "no wrong byte", {"(!wave.stream || wave.kept);": "true;"},
    ),
    "a credit is returned when its read starts": (
        "no wrong byte",
        {
            "    return_credit(link, call);\n": "",
            "  read.unit = unit(link);": "return_credit(link, call); read.unit = unit(link);",
        },
    ),
    "a credit is returned after the first piece of its range": (
        "no wrong byte", {"> 0 || range.next < range.end) return;": "> 0) return;"},
    ),
    "a call counts though its partner has failed": (
        "no wrong byte|no late write", {"    suffer(other);\n": ""},
    ),
    "a stopped wave ends while its call is in the library": (
        "no late write", {_STOP: _END_AT_ONCE.format("!wave.stream") + _STOP} | _END_ONCE,
    ),
    "a stopped wave ends while its scatter is running": (
        "no late write",
        {_STOP: _END_AT_ONCE.format("scatter_ && calls_.at(*scatter_).waves[0] == number") + _STOP}
        | _END_ONCE,
    ),
    "the staging memory of an unsettled read is reused": (
        "no late write", {"if (call.piece && call.unsettled) {": "if (false) {"},
    ),
    "a call starts after a failure": (
        "no call after a failure",
        {"link.paused || link.unsettled || link.closed": "link.closed", " && link.sound": ""},
    ),
    "the bound on the channels of hixl_cs is ignored": (
        "a bound on channels", {"most_links_ > 0 &&": "false &&"},
    ),
    "a link whose read has stalled is waited for": (
        "delays only its own", {"kStalled = 0.1;": "kStalled = 100;"},
    ),
    "pieces keep their size beside a link that has stalled": (
        "delays only its own",
        {"beside_sick = budget.sick.size() > budget.sick.count(id);": "beside_sick = false;"},
    ),
    "scatters are believed after one has failed": ("no wrong byte", _NO_FAULT),
}  # fmt: skip
IN_RANK = {
    "a wave counts after a range was taken back for another reader": (
        "no wrong byte",
        {
            "      cancel(other_id, other, taken_back());\n"
            "      readers_.erase(uint64_t{other_id});\n": """
                for (auto& [number, wave] : other.waves) {
                  for (auto& [begin, range] : wave.announced) {
                    area_.give_back(range.offset);
                    range = {area_.bytes() + ++serials_, 0};
                    area_.lend(range.offset, 0);
                  }
                }
                other.held = 0;
            """
        },
    ),
    "a wave is said to be kept when it is cancelled": (
        "no wrong byte", {"Refused{wave, why}": "Kept{wave, reader.waves.at(wave).serial}"},
    ),
    "a cancelled wave's memory comes free while its gather runs": (
        "no late write",
        {
            "  if (!wave) return;\n": """
                if (!wave) return;
                if (gather_ && gather_->serial == wave.mapped().serial) {
                  area_.give_back(gather_->range.offset);
                }
            """
        },
    ),
    "the second serving of a repeated request is taken for the first": (
        "no wrong byte", {"Wave{++serials_,": "Wave{1,"},
    ),
    "a frozen reader keeps its ranges from a healthy one": (
        "delays only its own", {"idle = now - other.heard > kSilent ||": "idle ="},
    ),
    "gathers are believed after one has failed": ("no wrong byte", _NO_FAULT),
}  # fmt: skip
PLANTED = {name: ("reader_*.cpp", *bug) for name, bug in IN_READER.items()}
PLANTED |= {name: ("rank.cpp", *bug) for name, bug in IN_RANK.items()}
PLANTED["every head is quantised by the numbers of the first"] = (
    "stream.cpp",
    "no wrong byte",
    {"after(values_before)": "after(0)"},
)
# The crowded seeds read nothing directly, none of them quantises, and few are on hixl_cs.
OTHER_SEEDS = {
    "every head is quantised by the numbers of the first": quantising(range(20)),
    "a stopped wave ends while its call is in the library": range(20),
    "the bound on the channels of hixl_cs is ignored": CROWDED[3::8],
}


def sources_with(files, replacements):
    """The text of each of the pump's sources, by name. Each replacement must have one place."""
    sources = {path.name: path.read_text() for path in ROOT.glob("csrc/pump/*.cpp")}
    names = fnmatch.filter(sources, files)
    for right, wrong in replacements.items():
        assert sum(sources[name].count(right) for name in names) == 1, right
        for name in names:
            sources[name] = sources[name].replace(right, wrong)
    return sources


class Build:
    """A copy of the sources, of which only the changed file is compiled again."""

    def __init__(self, folder):
        self._folder = folder
        self._cmake = Path(pytest.importorskip("cmake").CMAKE_BIN_DIR, "cmake")
        shutil.copytree(ROOT / "csrc", folder / "csrc")
        shutil.copy(ROOT / "CMakeLists.txt", folder)
        self._run(
            "-S.",
            "-Bbuild",
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Debug",
            "-DCMAKE_CXX_FLAGS_DEBUG=-O0",
            f"-DCMAKE_MAKE_PROGRAM={Path(pytest.importorskip('ninja').BIN_DIR, 'ninja')}",
            f"-Dnanobind_DIR={pytest.importorskip('nanobind').cmake_dir()}",
            f"-DPython_EXECUTABLE={sys.executable}",
        )

    def extension_with(self, files, replacements):
        """Each text to replace must occur just once in the sources that match `files`."""
        for name, text in sources_with(files, replacements).items():
            path = self._folder / "csrc/pump" / name
            if path.read_text() != text:
                path.write_text(text)
        self._run("--build", "build", "--parallel", "2")
        return next(self._folder.glob("build/_native*.so"))

    def _run(self, *arguments):
        subprocess.run([self._cmake, *arguments], cwd=self._folder, check=True)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("planted"))


def violation_with(extension, invariant, seeds):
    command = [sys.executable, "-m", "tests.simulation.rebuilt", extension, invariant]
    return subprocess.check_output([*command, *map(str, seeds)], cwd=ROOT, text=True)


@pytest.mark.parametrize("bug", PLANTED)
def test_a_bug_has_its_place_in_the_pump(bug):
    files, _, replacements = PLANTED[bug]
    assert sources_with(files, replacements) != sources_with(files, {})


@pytest.mark.slow
def test_the_copy_keeps_every_invariant_until_a_bug_is_planted(build):
    assert violation_with(build.extension_with("*.cpp", {}), "", CROWDED[:1]) == ""


@pytest.mark.slow
@pytest.mark.parametrize("bug", PLANTED)
def test_the_simulation_finds_a_bug_planted_in_the_pump(bug, build):
    files, invariant, replacements = PLANTED[bug]
    seeds = OTHER_SEEDS.get(bug, and_later(CROWDED))
    found = violation_with(build.extension_with(files, replacements), invariant, seeds)
    print(found)
    assert found
