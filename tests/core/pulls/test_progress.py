import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdkv.cache.layout import Group
from pdkv.core.pulls.order import Progress


@pytest.mark.parametrize(
    ("skip", "first"), [(0, 0), (15, 0), (16, 1), (39, 2), (40, 3), (45, 3), (48, 3), (999, 3)]
)
def test_whole_blocks_are_skipped_or_else_everything(skip, first):
    progress = Progress.start([Group(16, 9)], 40, skip)
    assert (progress.first, progress.total, progress.complete) == (first, 3, first == 3)
    assert progress.skipped_tokens == progress.loaded_tokens == min(16 * first, 40)


def test_what_is_touched_does_not_count_until_it_is_confirmed():
    progress = Progress.start([Group(16, 9)], 40, 0).touch(3).touch(2)
    assert (progress.touched, progress.recompute) == (3, range(40))
    assert progress.confirm(2).recompute == range(32, 40)
    assert progress.confirm(3).loaded_tokens == 40 and progress.confirm(3).complete


def test_voiding_keeps_the_caller_s_blocks_and_leaves_the_rest_to_be_zeroed():
    progress = Progress.start([Group(16, 9)], 40, 16).confirm(3).void()
    assert (progress.confirmed, progress.touched, progress.recompute) == (1, 3, range(16, 40))


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 99), st.integers(1, 9), st.integers(0, 120), st.data())
def test_loaded_and_recomputed_tokens_always_make_the_prompt(num_tokens, size, skip, data):
    progress = Progress.start([Group(size, 99)], num_tokens, skip)
    for step in Progress.touch, Progress.confirm, Progress.touch:
        progress = step(progress, data.draw(st.integers(progress.confirmed, progress.total)))
        assert progress.first <= progress.confirmed <= progress.touched <= progress.total
        assert progress.loaded_tokens == min(progress.confirmed * size, num_tokens)
        assert [*range(progress.loaded_tokens), *progress.recompute] == list(range(num_tokens))
