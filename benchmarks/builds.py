"""Today's code and an earlier commit, each run in processes of its own."""

import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import click

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

from tests.builds import install  # noqa: E402
from tests.remote import Remote  # noqa: E402

TODAY = "today"


@dataclass(frozen=True)
class Build:
    """`installed` is the directory of an earlier commit's build, or None for this checkout."""

    name: str
    installed: Path | None = None

    @property
    def label(self):
        if not self.installed:
            return "pdkv"
        (package,) = metadata.distributions(name="pdkv", path=[str(self.installed)])
        return f"pdkv {package.version} ({self.name})"

    def start(self, stack, worker, *args, **kwargs):
        """Start an engine of workers/ in a process on this build, and return its `Remote`."""
        return stack.enter_context(Remote(worker, *args, installed=self.installed, **kwargs))


def _builds(_, __, commit):
    if commit is None:
        return [Build(TODAY)]
    command = ["git", "rev-parse", "--short=7", "--verify", "--end-of-options"]
    found = subprocess.run(
        [*command, f"{commit}^{{commit}}"], cwd=HERE, capture_output=True, text=True
    )
    if found.returncode:
        raise click.BadParameter(f"{commit!r} is not a commit in this checkout's history")
    name = found.stdout.strip()
    return [Build(TODAY), Build(name, install(name))]


against = click.option(
    "--against",
    "builds",
    metavar="COMMIT",
    callback=_builds,
    help="Build this commit too, and measure it in turns with today's code.",
)
