"""The connectors put some of the monitor's series on the engines' own /metrics as well.

Scraping those too must change no alert and no graph.
"""

import re

import pytest

from pdkv.integrations.series import SERIES
from tests.sides import Decode, Prompt
from tests.tools.monitor.prometheus import TARGET, again_and_again, evaluate
from tests.tools.monitor.test_dashboard import TARGETS, filled_in, two_scrapes

SHARED = {*SERIES, "refused_links"}  # SGLang's backend adds that one
GOOD = re.compile(r'SUCCESS|"pulled"|loaded_tokens|le="[01]')
RULES = '{__name__=~"pdkv:.*|ALERTS"}'
QUERIES = [RULES, *(filled_in(each["expr"], {"job": ".*", "instance": ".*"}) for each in TARGETS)]
MONITOR = ",".join(f'{label}="{value}"' for label, value in TARGET.items())

# The labels that an engine's series have in place of the monitor's.
SOURCES = {
    "vLLM": 'job="vllm",instance="api",engine="0",model_name="m"',
    "SGLang in the monitors' job": 'job="pdkv",instance="api"',
    "a pod's name as the instance": f'{MONITOR},engine="0"',
    "a target label dp_rank": 'job="vllm",instance="api",dp_rank="1"',
}


def with_an_engine_in_trouble(scrapes, source):
    """It has a copy of each shared series, in which only the bad things grow."""
    copies = []
    for series in scrapes[0]:
        name, labels = re.fullmatch(r"(\w+){(.*)}", series).groups()
        if re.sub(r"^pdkv_|_(total|bucket|count|sum)$", "", name) in SHARED:
            own = re.findall(r'\b(?:status|cause|reason|phase|le)="[^"]*"', labels)
            copies.append(f"{name}{{{','.join([source, *own])}}}")
    return [
        at | {copy: (0 if GOOD.search(copy) else 1000 * minute, True) for copy in copies}
        for minute, at in enumerate(scrapes)
    ]


def answers(scrapes):
    return [sorted(samples, key=str) for samples in evaluate(scrapes, QUERIES)]


@pytest.fixture
def scrapes(keep):
    return again_and_again(*two_scrapes(keep, (Prompt, Decode)), 8)


def test_an_engines_own_series_change_no_rule_and_no_graph(scrapes):
    both = scrapes
    for source in SOURCES.values():
        both = with_an_engine_in_trouble(both, source)
    assert answers(both) == answers(scrapes)


def test_the_same_series_from_a_monitor_would(scrapes):
    source = 'job="pdkv",instance="another monitor",dp_rank="1"'
    up = {f"pdkv_up{{{source}}}": (1, False)}
    both = [at | up for at in with_an_engine_in_trouble(scrapes, source)]
    (found,) = evaluate(both, ['pdkv:trouble{instance="another monitor"}'])
    assert {sample["kind"] for sample in found} == {
        "refused_links",
        "overload",
        "recomputing",
        "expiring_offers",
        "slow_pulls",
    }
