"""For tests that plant a fault, and take one step of the acceptance run in their own process."""

import pdkv.sim
from pdkv import Status
from pdkv.tools.doctor.hardware import choose_steps, take
from tests.tools.doctor.stand_in_host import in_this_process

ON_A_CPU = "cpu", "cpu"


def check(name, *devices, **policy):
    (step,) = choose_steps(name)
    return take(step, in_this_process(*devices, **policy))


def assert_finds(answer, verdict, *words):
    assert answer.verdict == verdict and all(each in answer.found for each in words), answer


def wrap(monkeypatch, owner, name, wrapper):
    """`wrapper` gets the real function, and then its arguments."""
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: wrapper(real, *args, **keywords))


def refuse(status=Status.FAILED):
    raise pdkv.sim.LLMException("planted", status_code=status)
