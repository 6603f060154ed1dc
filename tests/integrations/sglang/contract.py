"""Reads from SGLang's source what it asks of a transfer backend."""

import ast
import re
from pathlib import Path

import sglang.srt

SOURCE = Path(next(iter(sglang.srt.__path__)))
_TRANSFER = SOURCE / "disaggregation"
# What SGLang's code calls each of a backend's objects
_NAMES = {
    "manager": r"kv_manager|kv_mgr|manager|km",
    "sender": r"disagg_kv_sender|sender",
    "receiver": r"kv_receiver|receiver",
    "poller": r"poller|pollers\[i\]",  # a sender or a receiver
}
_LOOKUPS = ("getattr", "hasattr")


def _callers():
    """The files that may use any backend: the queues, and those that take an object from them."""
    for path in sorted(SOURCE.rglob("*.py")):
        if path.parent == _TRANSFER:
            yield path
        elif _TRANSFER not in path.parents:
            text = path.read_text()
            if re.search(r"disagg_kv_sender|\.kv_receiver\b|queue\.kv_manager\b", text):
                yield path


def attributes_used():
    """Each (kind of object, attribute) that those files read, set, call or look up by name."""
    used = set()
    for path in _callers():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                owner, name = node.value, node.attr
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in _LOOKUPS:
                owner, name = node.args[0], getattr(node.args[1], "value", None)
            else:
                continue
            last = ast.unparse(owner).rpartition(".")[2]
            for kind, pattern in _NAMES.items():
                if isinstance(name, str) and re.fullmatch(pattern, last):
                    used.add((kind, name))
    return used


def _transfer_code():
    """All of it, with SGLang's own backends, but not what moves images' embeddings."""
    paths = [path for path in _TRANSFER.rglob("*.py") if "encoder" not in path.parts]
    return "\n".join(path.read_text() for path in paths)


def options_read():
    """The names that the transfer's code reads from any of SGLang's sets of options."""
    return set(re.findall(r"\b(?:get_\w+\(\)|server_args|parallel)\.(\w+)", _transfer_code()))


def variables_read():
    code = _transfer_code()
    declared = re.findall(r"\benvs\.([A-Z]\w+)", code)
    return {*declared, *re.findall(r'(?:getenv|environ\.get)\(\s*"(\w+)"', code)}
