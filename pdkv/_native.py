"""Imported only when the compiled extension of the same name, which Python prefers, is missing."""

from pathlib import Path

raise ImportError(
    f"pdkv's compiled extension is not in {Path(__file__).parent}. If that is a source checkout, "
    "Python has found it ahead of the installed package: start Python in another directory, or "
    "install the checkout itself with `pip install -e .`. Otherwise reinstall pdkv for this "
    "version of Python.",
    name=__name__,
)
