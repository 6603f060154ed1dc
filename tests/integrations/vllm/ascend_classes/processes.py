"""Stand-ins for the processes of an engine, and for the groups in which they talk.

vLLM runs each worker in a process of its own, and keeps that worker's place and configuration in
module globals. Here all are in one process, and take turns: `with process:` puts that one's globals
in place. vLLM's own code still works out which ranks form which group.
"""

import contextlib
import functools
import importlib
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import vllm
import vllm_ascend
from vllm.distributed import parallel_state

_OF_VLLM = (
    "distributed/parallel_state.py",
    "distributed/kv_transfer/kv_transfer_state.py",
    "v1/worker/workspace.py",
)


@functools.cache
def _globals_set_at_run_time():
    """By module, the globals that start as None and that a function assigns."""
    files = [Path(vllm.__file__).parent / name for name in _OF_VLLM]
    files += Path(vllm_ascend.__file__).parent.rglob("*.py")
    found = {}
    for file in files:
        source = file.read_text()
        if " global " not in source:
            continue
        assigned = re.findall(r"\w+", " ".join(re.findall(r" global ([\w, ]+)\n", source)))
        unset = re.findall(r"^(\w+)(?::.*)? = None\b", source, re.MULTILINE)
        module = re.sub(r".*/(vllm(_ascend)?/.*)\.py", r"\1", str(file)).replace("/", ".")
        found[module] = set(assigned) & set(unset)
    return found


def _loaded_globals():
    for module, names in _globals_set_at_run_time().items():
        if module in sys.modules:
            yield from ((sys.modules[module], name) for name in names)


def _forget_cached_answers():
    for value in vars(importlib.import_module("vllm_ascend.utils")).values():
        if isinstance(value, functools._lru_cache_wrapper):
            value.cache_clear()


class Process:
    def __init__(self):
        self._globals = {}
        self._outer = []

    def __enter__(self):
        self._outer.append(self._swap(self._globals))

    def __exit__(self, *_):
        self._globals = self._swap(self._outer.pop())

    @staticmethod
    def _swap(values):
        before = {}
        for module, name in _loaded_globals():
            before[module, name] = getattr(module, name)
            setattr(module, name, values.get((module, name)))
        _forget_cached_answers()
        return before


class _Members:
    """In place of torch's ProcessGroup."""

    def __init__(self, ranks, own):
        self._ranks = ranks
        self._own = own

    def size(self):
        return len(self._ranks)

    def rank(self):
        return self._ranks.index(self._own)

    def _get_backend(self, device):
        return mock.Mock()


class _Group(parallel_state.GroupCoordinator):
    """It knows its members, and never talks to them."""

    def __init__(self, group_ranks, local_rank, *args, group_name=None, **kwargs):
        self.unique_name = group_name
        self.rank = torch.distributed.get_rank()
        self.local_rank = local_rank
        self.group_ranks = group_ranks
        self.ranks = next(ranks for ranks in group_ranks if self.rank in ranks)
        self.world_size = len(self.ranks)
        self.rank_in_group = self.ranks.index(self.rank)
        self.cpu_group = self.device_group = _Members(self.ranks, self.rank)
        self.device = torch.device("cpu")
        self.device_communicator = mock.Mock()

    def broadcast_object(self, obj=None, src=0):
        return obj

    def make_sibling_device_group(self, group_desc=None):
        return self.device_group

    def barrier(self):
        pass


@contextlib.contextmanager
def as_member(rank, size):
    """torch.distributed answers as it would in this one of `size` processes."""
    world = _Members(list(range(size)), rank)
    answers = {
        "is_initialized": lambda: True,
        "get_rank": lambda group=None: (group or world).rank(),
        "get_world_size": lambda group=None: (group or world).size(),
        "get_backend": lambda group=None: "gloo",
    }
    with (
        mock.patch.multiple(torch.distributed, **answers),
        mock.patch.multiple(parallel_state, GroupCoordinator=_Group, _node_count=lambda group: 1),
    ):
        yield
