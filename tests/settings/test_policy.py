import pickle
from pathlib import Path

import pytest

from pdkv import Action, InvalidArgumentError, Policy, Status
from pdkv.settings.policy import EFFECTS, TABLE
from tests.settings.return_codes_page import render


def test_every_code_has_a_row_and_every_action_an_effect():
    assert set(TABLE) == set(Status)
    assert set(EFFECTS) == set(Action) == {row.action for row in TABLE.values()}


def test_the_codes_have_canns_values():
    assert [status - 1343270912 for status in list(Status)[1:29]] == list(range(1, 29))
    assert (Status.NOT_YET_LINK, Status.TIMEOUT, Status.FAILED) == (
        1343270919,
        1343270938,
        2**32 - 1,
    )
    assert Status(207001) is Status.UNKNOWN_ERROR


def test_the_manual_page_is_the_table():
    page = Path(__file__).parents[2] / "docs" / "return-codes.md"
    assert page.read_text() == render(), "run: python -m tests.settings.return_codes_page"


def test_a_row_is_overridden_by_value_or_by_name():
    policy = Policy(actions={Status.TIMEOUT: Action.RECOMPUTE, " link_busy": "Dead"})
    assert policy.action(Status.TIMEOUT) is Action.RECOMPUTE
    assert policy.action(Status.LINK_BUSY) is Action.DEAD
    assert policy.action(Status.FAILED) is Action.REPORT
    assert pickle.loads(pickle.dumps(policy)) == policy


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"actions": {"TIMOUT": "retry"}}, "did you mean 'TIMEOUT'"),
        ({"actions": {"TIMEOUT": "retyr"}}, "did you mean 'retry'"),
        ({"actions": {"TIMEOUT": "proceed"}}, "SUCCESS proceeds, and nothing else does"),
        ({"pull_timeout": 0}, "pull_timeout must be a duration above zero"),
        ({"call_timeout": float("inf")}, "call_timeout"),
        ({"wave_blocks": 0}, "wave_blocks must be a whole number, at least 1"),
    ],
)
def test_a_wrong_policy_is_refused(fields, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Policy(**fields)
