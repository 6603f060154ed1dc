"""Which waiting pulls an overloaded link refuses, on a clock that the test turns."""

from dataclasses import dataclass

import pytest

from pdkv.core.links.overload import Capacity, Need

PEAK, WAVE = 1000, 40  # so a wave takes 0.04 s


@dataclass
class Pull:
    left: float
    patient: bool = False
    under_way: bool = False
    refused: bool = False

    def seconds_left(self):
        return self.left

    def is_patient(self):
        return self.patient

    def refuse(self, cause):
        self.refused = True


def after(*runs):
    """A link that has landed each run's (count, bytes, seconds) of waves."""
    capacity, now = Capacity(0.039, PEAK, 0.0), 0.0
    for count, nbytes, seconds in runs:
        for _ in range(count):
            now += seconds
            capacity.landed(nbytes, now)
    return capacity


def served(capacity, count, nbytes, left, wave=WAVE, **terms):
    pulls = [Pull(left, **terms) for _ in range(count)]
    capacity.refuse_late(WAVE, [Need(pull, nbytes, wave) for pull in pulls])
    return sum(not pull.refused for pull in pulls)


@pytest.mark.parametrize(("stalls", "seconds"), [(3, 0.25), (10, 0.1), (19, 0.25), (9, 0.5)])
def test_a_link_that_has_only_stalled_so_far_refuses_nothing_that_it_could_carry(stalls, seconds):
    assert served(after((stalls, WAVE, seconds)), 20, 100, left=10 - stalls * seconds) == 20


def test_stalls_after_a_long_run_do_not_either():
    assert served(after((500, WAVE, 0.04), (12, WAVE, 0.25)), 20, 100, left=7) == 20


def test_what_is_late_even_at_the_peak_is_refused_after_a_few_waves():
    assert served(after((9, WAVE, 0.04)), 200, 100, left=10) == 99


def test_a_link_that_stays_slow_is_believed():
    assert served(after((140, WAVE, 0.08)), 200, 100, left=10) == 49


def test_short_prompts_say_little_about_a_long_one():
    short_prompts = after((400, 2, 0.04))  # their waves' fixed costs leave a twentieth of the peak
    assert served(short_prompts, 1, 1800, left=10) == 1
    assert served(short_prompts, 1, 1800, left=10, wave=2) == 0


def test_a_pull_whose_progress_renews_its_deadline_need_only_start_in_time():
    assert served(after((500, WAVE, 0.04)), 3, 6000, left=10, patient=True) == 2
