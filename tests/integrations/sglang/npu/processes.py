"""Runs a server's ranks as threads, where SGLang would start a process for each.

A recipe has up to 64 ranks, and so many processes of SGLang would not fit a small machine. But
SGLang keeps a rank's options and groups in module globals. So only one thread runs at a time, and
whenever it takes its turn it puts its own globals and variables in place. It gives the turn up only
to wait, as in one of the collectives below, which replace those of `torch.distributed`.
"""

import collections
import contextlib
import copy
import functools
import importlib
import inspect
import os
import queue
import re
import threading
from concurrent.futures import Future

import torch
import torch.distributed as dist

from tests.integrations.sglang.npu.device import OnCpu

PATIENCE = 480  # seconds

# The modules whose `global` names differ between ranks
PER_PROCESS = (
    "sglang.srt.runtime_context",
    "sglang.srt.distributed.bootstrap",
    "sglang.srt.distributed.parallel_state",
    "sglang.srt.hardware_backend.npu.utils",
    "sglang.srt.layers.cp.base",
    "pdkv.integrations.sglang.hooks",
)

turn = threading.Lock()
current = threading.local()


@functools.cache
def first_globals():
    """Each of those names, with the value that it has in a new process."""
    found = {}
    for module in map(importlib.import_module, PER_PROCESS):
        for line in re.findall(r"^ +global ([\w, ]+)$", inspect.getsource(module), re.MULTILINE):
            for name in line.split(", "):
                found[module, name] = getattr(module, name)
    return found


class World:
    """The ranks that `torch.distributed` would join, with a mailbox for each pair and group."""

    def __init__(self, size):
        self.everyone = Group("world", list(range(size)))
        self.mailboxes = collections.defaultdict(queue.SimpleQueue)
        self.ended = False

    def end(self):
        """Wake every rank that waits for another."""
        self.ended = True
        for mailbox in list(self.mailboxes.values()):
            mailbox.put(None)


class Ended(BaseException):
    """The server is stopped, or one of its other ranks has died."""


class Process:
    """A thread that runs what it is given, as rank `rank` of `world`."""

    def __init__(self, world, rank, variables):
        self.world = world
        self.rank = rank
        self.variables = variables
        self.has_joined = False
        self.groups_made = 0
        self.globals = dict(first_globals())
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, function, *args):
        future = Future()
        self._jobs.put((future, function, args))
        return future

    def close(self):
        self._jobs.put(None)
        self._thread.join(PATIENCE)

    def _serve(self):
        current.process = self
        with OnCpu():
            for future, function, args in iter(self._jobs.get, None):
                self.take_turn()
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)
                    self.world.end()
                finally:
                    self.end_turn()

    @contextlib.contextmanager
    def visit(self):
        """Lets another thread look at this rank, while no rank runs."""
        self.take_turn()
        try:
            yield
        finally:
            self.end_turn()

    def take_turn(self):
        turn.acquire()
        self._outside = {name: os.environ.get(name) for name in self.variables}
        set_variables(self.variables)
        for (module, name), value in self.globals.items():
            setattr(module, name, value)

    def end_turn(self):
        self.globals = {key: getattr(*key) for key in self.globals}
        set_variables(self._outside)
        turn.release()


def set_variables(variables):
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def waiting():
    """Lets the other ranks run meanwhile."""
    process = current.process
    process.end_turn()
    try:
        yield
    finally:
        process.take_turn()
    if process.world.ended:
        raise Ended


# What replaces `torch.distributed`


class Group:
    def __init__(self, name, ranks):
        self.name = name
        self.ranks = ranks

    def size(self):
        return len(self.ranks)

    def rank(self):
        return self.ranks.index(current.process.rank)


class Work:
    def __init__(self, finish=None):
        self._finish = finish

    def wait(self, *args, **kwargs):
        finish, self._finish = self._finish, None
        if finish:
            finish()
        return True

    def is_completed(self):
        return self._finish is None


def _group(group):
    return group or current.process.world.everyone


def _put(group, tag, to, value):
    process = current.process
    process.world.mailboxes[group.name, tag, process.rank, to].put(value)


def _take(group, tag, sender):
    process = current.process
    mailbox = process.world.mailboxes[group.name, tag, sender, process.rank]
    if process.world.ended:
        raise Ended
    if not mailbox.empty():
        return mailbox.get()
    with waiting():
        return mailbox.get(timeout=PATIENCE)


def _exchange(value, group):
    """Every rank's value. The first rank collects them, so that each waits only once."""
    group = _group(group)
    first, *others = group.ranks
    if current.process.rank != first:
        _put(group, "all", first, value)
        return _take(group, "all", first)
    values = [value, *(_take(group, "all", rank) for rank in others)]
    for rank in others:
        _put(group, "all", rank, values)
    return values


def _from(source, value, group):
    group = _group(group)
    if current.process.rank != source:
        return _take(group, "one", source)
    for rank in group.ranks:
        if rank != source:
            _put(group, "one", rank, value)
    return value


class Distributed:
    def init_process_group(*args, **kwargs):
        current.process.has_joined = True

    def is_initialized():
        return hasattr(current, "process") and current.process.has_joined

    def new_group(ranks=None, *args, **kwargs):
        current.process.groups_made += 1  # every rank makes all groups, in the same order
        return Group(current.process.groups_made, list(ranks or _group(None).ranks))

    def get_rank(group=None):
        return _group(group).rank()

    def get_world_size(group=None):
        return _group(group).size()

    def get_process_group_ranks(group):
        return _group(group).ranks

    def get_global_rank(group, group_rank):
        return _group(group).ranks[group_rank]

    def get_backend(group=None):
        return "gloo"

    def barrier(group=None, *args, **kwargs):
        _exchange(None, group)

    monitored_barrier = barrier

    def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        values = torch.stack(_exchange(tensor.clone(), group))
        reduce = {"SUM": torch.sum, "MIN": torch.amin, "MAX": torch.amax}[op.name]
        tensor.copy_(reduce(values, 0))
        return Work()

    def all_gather_into_tensor(output, tensor, group=None, async_op=False):
        output.copy_(torch.stack(_exchange(tensor.clone(), group)).view(output.shape))
        return Work()

    all_gather_single = all_gather_into_tensor

    def gather(tensor, gather_list=None, dst=0, group=None):
        for into, value in zip(gather_list or [], _exchange(tensor.clone(), group), strict=False):
            into.copy_(value)

    def all_gather_object(object_list, obj, group=None):
        object_list[:] = copy.deepcopy(_exchange(copy.deepcopy(obj), group))

    def broadcast(tensor, src, group=None, async_op=False):
        tensor.copy_(_from(src, tensor.clone(), group))
        return Work()

    def broadcast_object_list(object_list, src=0, group=None):
        object_list[:] = copy.deepcopy(_from(src, copy.deepcopy(object_list), group))

    def isend(tensor, dst, group=None, tag=0):
        _put(_group(group), int(tag), dst, tensor.clone())
        return Work()

    send = isend

    def irecv(tensor, src, group=None, tag=0):
        return Work(lambda: tensor.copy_(_take(_group(group), int(tag), src)))

    def P2POp(op, tensor, peer, group=None, tag=0):
        return functools.partial(op, tensor, peer, group, tag)

    def batch_isend_irecv(operations):
        return [operation() for operation in operations]

    def recv(tensor, src, group=None, tag=0):
        Distributed.irecv(tensor, src, group, tag).wait()
        return src


def install():
    for name, function in vars(Distributed).items():
        if inspect.isfunction(function):
            setattr(dist, name, function)
