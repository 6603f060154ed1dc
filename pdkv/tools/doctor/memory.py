"""Pulls from and into each kind of memory that engines keep a cache in, and pdkv's own memory."""

import pdkv
from pdkv.cache.layout import MAX_REGISTERED_BYTES
from pdkv.cache.memory import ALIGNMENT
from pdkv.tools.doctor.cache import BLOCK_SIZE, Form, sparse_form
from pdkv.tools.doctor.engine import DoctorEngine
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.pair import PATHS, SMALL, SMALL_PULL, EnginePair
from pdkv.tools.doctor.questions import judge_link_time

_MIB, _GIB = 1 << 20, 1 << 30

# Mapped memory is made of pieces, each a multiple of 2 MiB. This has blocks astride their joins.
_PIECED_BYTES = 96 * _MIB
_PIECED = sparse_form(_PIECED_BYTES, range(0, _PIECED_BYTES, 2 * ALIGNMENT))

# A count of bytes, or of int32 elements, overflows 31 or 32 bits at one of these.
_OVERFLOWS = [2 * _GIB << doubling for doubling in range(5)]
_LARGE = 20 * _GIB
_LEAST_LARGE = 5 * _GIB
_HEADROOM = 3 * _GIB  # for pdkv, the library and CANN's operators

_LEAK_BYTES = 32 * _MIB


def _hold_all(pair: EnginePair, form: Form) -> None:
    """Each pull moves every used block, and ends within the farthest, whose rest is zeroed."""
    pair.hold(form, len(form.used) * BLOCK_SIZE - 28)


def expandable_segments(pair: EnginePair) -> Answer:
    """vllm-ascend's default: torch_npu maps a tensor's memory piece by piece."""
    return _segments(pair, expandable=True)


def plain_segments(pair: EnginePair) -> Answer:
    """torch_npu's own default."""
    return _segments(pair, expandable=False)


def _segments(pair: EnginePair, *, expandable: bool) -> Answer:
    _hold_all(pair, _PIECED)
    for name, side in pair.sides.items():
        if side.run(DoctorEngine.is_expandable) != expandable:
            return pair.answer("skip", f"torch_npu gives the {name} side no such segments")
    pair.serve()
    for path in PATHS:
        pair.doing = f"in a {path} pull"
        pair.connect(path)
        pair.pull()
        pair.doing += ", after the engines had freed other memory"
        for side in pair.sides.values():
            side.run(DoctorEngine.churn)
        pair.pull()
    return pair.answer("ok", "every byte is right by both paths, also after other memory is freed")


def the_far_end_of_a_large_allocation(pair: EnginePair) -> Answer:
    """Whether an offset wraps, in the library or in an operator."""
    return _one_large_tensor(pair, _LARGE, least=_LEAST_LARGE)


def the_largest_registered_cache(pair: EnginePair) -> Answer:
    """Whether the library takes its documented limit beside the staging area, and links in time."""
    return _one_large_tensor(pair, MAX_REGISTERED_BYTES, least=MAX_REGISTERED_BYTES)


def _one_large_tensor(pair: EnginePair, nbytes: int, *, least: int) -> Answer:
    if pair.subject.decode.npu:  # a CPU needs memory only for the blocks that are used
        free = min(side.run(DoctorEngine.free_bytes) for side in pair.sides.values())
        nbytes = min(nbytes, free - _HEADROOM)
        if nbytes < least:
            needed = (least + _HEADROOM) / _GIB
            return pair.answer("skip", f"it needs {needed:.1f} GiB, and {free / _GIB:.1f} are free")
    pair.facts["allocation_bytes"] = nbytes
    size = f"{nbytes / _GIB:.1f} GiB"
    pair.doing = f"with {size}"
    _hold_all(pair, sparse_form(nbytes, _OVERFLOWS))
    pair.serve()
    links = []
    for path in PATHS:
        pair.doing = f"in a {path} pull, with {size}"
        links.append(pair.connect(path))
        pair.pull()
    pair.doing = f"in a verified pull, with {size}"
    links.append(pair.connect(verify="all"))
    pair.pull()
    pair.facts["link_seconds"] = max(links)
    verdict, remedy = judge_link_time(max(links), pair.subject.link_timeout)
    found = f"every byte is right across {size}, which links in {max(links) * 1000:,.0f} ms"
    return pair.answer(verdict, found + remedy)


def the_memory_of_sleep_mode(pair: EnginePair) -> Answer:
    """Whether the library registers vllm-ascend's virtual memory, and lets go of it for a sleep.

    Each side sleeps while the other is linked to it, and wakes with other bytes at the same
    addresses. A library that had kept the old memory would move the old bytes.
    """
    for side in pair.sides.values():
        if why := side.run(DoctorEngine.use_sleep_memory):
            return pair.answer("skip", why)
    _hold_all(pair, _PIECED)
    pair.serve()
    freed = pair.facts["freed_bytes"] = []
    for path in PATHS:
        pair.doing = f"in a {path} pull"
        pair.connect(path)
        pair.pull()
        for name, side in pair.sides.items():
            pair.doing = f"as the {name} side slept and woke, with {path} pulls"
            freed.append(side.run(DoctorEngine.sleep_and_wake))
            pair.pull()
    found = "every byte is right by both paths, before and after each side sleeps"
    if min(freed) < _PIECED_BYTES // 2:
        kept = f"only {min(freed) // _MIB} of a cache's {_PIECED_BYTES // _MIB} MiB"
        return pair.answer("warn", f"{found}, but a sleep freed {kept}")
    return pair.answer("ok", found)


def device_memory(pair: EnginePair) -> Answer:
    """What a linked agent takes, with the library and CANN's workspaces, and whether it returns.

    CANN keeps some of what it takes at first, so only a loss in each later life is a leak.
    """
    pair.hold(SMALL, SMALL_PULL)

    def free() -> dict[str, int]:
        return {name: side.run(DoctorEngine.free_bytes) for name, side in pair.sides.items()}

    taken: dict[str, int] = {}
    closed = pair.facts["free_bytes_while_closed"] = [free()]
    for _ in range(3):
        pair.serve()
        pair.connect("staged", verify="all")
        pair.pull()
        taken = taken or {name: closed[0][name] - left for name, left in free().items()}
        pair.close_agents()
        closed.append(free())
    pair.facts["taken_bytes"] = taken
    _, first, second, third = closed
    for name in pair.sides:
        lost = min(first[name] - second[name], second[name] - third[name])
        if lost > _LEAK_BYTES:
            raise pdkv.PdkvError(f"each {name} agent leaves {lost // _MIB} MiB behind as it closes")
    sizes = " and ".join(f"{size // _MIB} MiB of the {name} side" for name, size in taken.items())
    return pair.answer("ok", f"a linked agent takes {sizes}; leave that much room")
