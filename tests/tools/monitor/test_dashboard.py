import json
import re

import pytest

import pdkv
from pdkv.sim import Fault, inject
from tests import ROOT
from tests.agents.test_both_ways import Both
from tests.sides import INTO, Decode, Prompt
from tests.tools.monitor.prometheus import TARGET, again_and_again, evaluate, scrape
from tests.tools.monitor.tools import Monitor

DASHBOARD = json.loads((ROOT / "examples/dashboard.json").read_text())
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


def filled_in(query, variables=TARGET):
    values = variables | {"__rate_interval": "5m"}
    assert set(re.findall(r"\$(\w+)", query)) <= {*VARIABLES, "__rate_interval"}
    return re.sub(r"\$(\w+)", lambda variable: values[variable[1]], query)


def two_scrapes(keep, kinds):
    """Before and after a little of everything that the dashboard shows."""
    prompt = keep(kinds[0]({"model": "a"}, weights="v1"))
    decode = keep(kinds[1]({"model": "a"}))
    stranger = keep(Prompt({"model": "b"}))
    monitor = keep(Monitor(prompt, decode))
    before = scrape(monitor)
    with inject(Fault("pull", pdkv.Status.TIMEOUT, times=1)):
        assert decode.pull(prompt.put("req"), into=INTO).result().ok
    assert not decode.check("junk")
    assert not decode.pull(stranger.put(), into=INTO).result().ok
    return before, scrape(monitor)


@pytest.mark.parametrize("kinds", [(Prompt, Decode), (Both, Both)], ids=["one role", "both"])
def test_every_query_gives_numbers_and_its_legends_labels_on_a_real_scrape(keep, kinds):
    legends = {each["expr"]: re.findall(r"{{(\w+)}}", each["legendFormat"]) for each in TARGETS}
    for name in TARGET:
        series, label = re.fullmatch(
            r"label_values\((.*), (\w+)\)", VARIABLES[name]["query"]
        ).groups()
        legends[f"count by ({label}) ({series})"] = [label]
    queries = [f"({filled_in(query)}) >= 0" for query in legends]  # which drops NaN
    answers = evaluate(again_and_again(*two_scrapes(keep, kinds), 6), queries)
    assert len(answers) > 20
    for (query, labels), samples in zip(legends.items(), answers, strict=True):
        assert samples and all(set(labels) <= sample.keys() for sample in samples), query
        assert len({tuple(each[label] for label in labels) for each in samples}) == len(samples)
