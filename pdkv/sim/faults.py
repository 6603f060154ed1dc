"""Fault injection: which calls into the simulator go wrong, and how.

A `Fault` is a rule. An `Injection` is some rules in force, with their counts and the calls that
they have paused. Before each call, an instance asks its `Exposure` whether any rule applies. If one
does, it gets a `Strike`, and takes that fault's effects at the points where the library could fail.
"""

import ctypes
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from pdkv.errors import InvalidArgumentError
from pdkv.sim.codes import LLMException
from pdkv.status import Status

CALLS = ("init", "register", "link", "unlink", "pull", "probe", "table")
_READS = ("pull", "probe")
LONGEST_DELAY = 86400


@dataclass(frozen=True)
class Fault:
    """One rule. docs/simulator.md explains each field.

    Some have effects beyond their call, as in the library:

    - A failed link leaves a record at both ends, or with `landed` only at the caller's. On hixl it
      leaves none, but with `landed` that address gives ALREADY_LINK until `finalize`.
    - A failed unlink removes the record, and does not stop a read that is still writing.
    - A held `table` keeps the instance's other links and first pulls waiting, and on hixl a held
      unlink keeps all its pulls waiting.
    - `late` bytes land at `resume()`, or else around an unlink that succeeds.
    """

    call: str
    status: Status | None = None
    _: KW_ONLY
    # Which calls are struck. For link and unlink, each entry of the list counts as a call.
    local: int | None = None
    peer: int | None = None
    port: int | None = None
    skip: int = 0
    times: int | None = None
    chance: float = 1.0
    seed: int = 0
    # What happens, in this order, before `status` is raised or the call goes on.
    landed: float = 0.0
    delay: float = 0.0
    pause: bool = False
    hang: bool = False
    late: bool = False
    reused: bool = False
    # What is wrong with the bytes of a read that then reports success.
    flip: bool = False
    swap: bool = False

    def __post_init__(self) -> None:
        problem = next(self._problems(), None)
        if problem:
            raise InvalidArgumentError(problem)

    def _selects(self, call: str, local: int, peer: int | None, port: int | None) -> bool:
        return (
            self.call == call
            and self.local in (None, local)
            and self.peer in (None, peer)
            and self.port in (None, port)
        )

    def _problems(self) -> Iterator[str]:
        if self.call not in CALLS:
            yield f"{self.call!r} is not a call: use one of {', '.join(CALLS)}"
        if self.status is not None and (not isinstance(self.status, Status) or not self.status):
            yield f"a fault's status must be a pdkv.Status other than SUCCESS, not {self.status!r}"
        for name in ("local", "peer", "port", "times", "skip", "seed"):
            value = getattr(self, name)
            unset = value is None and name not in ("skip", "seed")
            if not unset and (not isinstance(value, int) or value < 0):
                yield f"{name}={value!r} must be a whole number, 0 or more"
        for name, most in (("chance", 1), ("landed", 1), ("delay", LONGEST_DELAY)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value <= most:
                yield f"{name}={value!r} must be a number from 0 to {most}"
        if self.call not in _READS and (self.late or self.reused):
            yield f"late and reused apply to pull and probe, not to {self.call}"
        lies = self.flip or self.swap
        if lies and (self.call != "pull" or self.status):
            yield "flip and swap apply to a pull that succeeds, so it takes no status"
        if self.call not in (*_READS, "link") and self.landed:
            yield f"landed applies to pull, probe and link, not to {self.call}"
        if self.call in ("init", "register") and (self.peer, self.port) != (None, None):
            yield f"{self.call} has no peer: select it with local="
        if self.late and self.status is not Status.TIMEOUT:
            yield "late needs the status TIMEOUT: only a call that timed out can still write"
        if not (self.status or self.delay or self.pause or self.hang or self.reused or lies):
            effects = "a status, delay, pause, hang, reused, flip or swap"
            yield f"the fault does nothing: give it {effects}"


class Injection:
    """Some faults in force. `fired` counts the calls that each has struck."""

    fired: list[int]

    def __init__(self, faults: Sequence[Fault]) -> None:
        for fault in faults:
            if not isinstance(fault, Fault):
                raise InvalidArgumentError(f"inject() takes Fault objects, not {fault!r}")
        self._faults = tuple(faults)
        self.fired = [0] * len(faults)
        self._seen = [0] * len(faults)  # calls that each fault has matched, struck or not
        self._dice = [random.Random(fault.seed) for fault in faults]
        self._changed = threading.Condition()
        self._paused = 0  # calls that the next resume() lets go
        self._hung = 0  # calls that wait for the end of the injection
        self._resumes = 0
        self._ended = False
        self._on_resume: list[Callable[[], None]] = []

    def wait_paused(self, timeout: float = 10.0, *, calls: int = 1) -> None:
        """Waits until that many calls are paused or hung, or raises TimeoutError."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._paused + self._hung >= calls, timeout):
                waiting = self._paused + self._hung
                raise TimeoutError(f"{waiting} of {calls} calls had paused after {timeout} s")

    def resume(self) -> None:
        """Lets the calls that are paused now go on, and lands any late bytes."""
        with self._changed:
            self._resumes += 1
            self._paused = 0
            actions = self._on_resume
            self._on_resume = []
            self._changed.notify_all()
        for action in actions:
            action()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
        self.resume()

    def _match(self, call: str, local: int, peer: int | None, port: int | None) -> Fault | None:
        """Every matching fault counts the call, and the first that is due strikes it."""
        struck = None
        with self._changed:
            for i, fault in enumerate(self._faults):
                if not fault._selects(call, local, peer, port):
                    continue
                self._seen[i] += 1
                due = self._seen[i] > fault.skip and self.fired[i] != fault.times
                if due and self._dice[i].random() < fault.chance and struck is None:
                    self.fired[i] += 1
                    struck = fault
        return struck

    def _hold(self, *, resumable: bool) -> None:
        with self._changed:
            resumes = self._resumes
            if resumable:
                self._paused += 1
            else:
                self._hung += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended or (resumable and self._resumes > resumes))


class Strike(NamedTuple):
    """A fault that is striking one call."""

    fault: Fault
    injection: Injection

    def wait(self) -> None:
        """Spends the fault's delay, and then its pause or hang."""
        if self.fault.delay:
            time.sleep(self.fault.delay)
        self.hold()

    def hold(self) -> None:
        """Spends only the fault's pause or hang."""
        if self.fault.pause or self.fault.hang:
            self.injection._hold(resumable=not self.fault.hang)

    def on_resume(self, action: Callable[[], None]) -> None:
        with self.injection._changed:
            self.injection._on_resume.append(action)

    def spoil(self, addresses: Sequence[int], nbytes: int) -> None:
        """Swaps or flips bytes in the first one or two blocks that a pull wrote, each `nbytes`."""
        if self.fault.swap:
            one = addresses[0]
            if len(addresses) > 1:
                size = nbytes
                other = addresses[1]
            else:
                size = nbytes // 2
                other = one + size
            kept = ctypes.string_at(one, size)
            ctypes.memmove(one, other, size)
            ctypes.memmove(other, kept, size)
        if self.fault.flip:
            ctypes.c_uint8.from_address(addresses[0]).value ^= 1

    def fail(self) -> None:
        """Raises the fault's status, if it has one."""
        status = self.fault.status
        if status is not None:
            raise LLMException(f"injected {status} on {self.fault.call}", status_code=status)


_injections: list[Injection] = []


@contextmanager
def inject(*faults: Fault) -> Iterator[Injection]:
    """Puts faults in force for every instance in this process. Leaving releases held calls."""
    injection = Injection(faults)
    _injections.append(injection)
    try:
        yield injection
    finally:
        _injections.remove(injection)
        injection._end()


class Exposure:
    """The faults that can strike one instance: those of `inject`, then its PDKV_SIM_FAULTS."""

    def __init__(self, cluster_id: int, own: Sequence[Fault]) -> None:
        self._cluster_id = cluster_id
        self._own = [Injection(own)] if own else []

    def strike(self, call: str, peer: int | None = None, port: int | None = None) -> Strike | None:
        for injection in _injections + self._own:
            fault = injection._match(call, self._cluster_id, peer, port)
            if fault:
                return Strike(fault, injection)
        return None

    def suffer(self, call: str, peer: int | None = None, port: int | None = None) -> None:
        """Waits and fails as a matching fault says, for a call that moves no bytes."""
        strike = self.strike(call, peer, port)
        if strike:
            strike.wait()
            strike.fail()
