"""Prometheus's own promtool, evaluating queries and the example rules over real scrapes."""

import json
import re
import shutil
import subprocess
import tempfile

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import ROOT

RULES = ROOT / "examples/alerts.yml"
TARGET = {"job": "pdkv", "instance": "monitor"}


def promtool(*words, text="", check=True):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, from the prometheus package of Debian or conda-forge")
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done.stdout + done.stderr


def scrape(monitor):
    """Each series as Prometheus names it, with its value and whether it only grows."""
    series = {}
    for family in text_string_to_metric_families(monitor.get("/metrics")[1]):
        for name, labels, value, *_ in family.samples:
            pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in (labels | TARGET).items())
            series[f"{name}{{{pairs}}}"] = value, family.type != "gauge"
    return series


def again_and_again(before, after, minutes=30):
    """A scrape a minute, as if what happened between these two happened ten times in each."""
    step = {
        name: 10 * (value - before.get(name, (0,))[0])
        for name, (value, grows) in after.items()
        if grows
    }
    return [
        {name: (value + step.get(name, 0) * n, grows) for name, (value, grows) in after.items()}
        for n in range(minutes)
    ]


def evaluate(scrapes, queries):
    """Each query's samples at the last of the scrapes, which are a minute apart.

    A sample is its labels, and its value under the key "=".
    """
    inputs = [
        {
            "series": name,
            "values": " ".join(f"{at[name][0]:f}" if name in at else "stale" for at in scrapes),
        }
        for name in {name: None for at in scrapes for name in at}
    ]
    # promtool prints a query's samples only when they are not those expected.
    never = [{"labels": "never", "value": 0}]
    checks = [
        {"expr": query, "eval_time": f"{len(scrapes) - 1}m", "exp_samples": never}
        for query in queries
    ]
    cases = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"rule_files": [str(RULES)], "tests": cases}, file)
        file.flush()
        output = promtool("test", "rules", file.name, check=False)
    answers = re.findall(r"^ *got: ?(.*)", output, re.M)
    assert len(answers) == len(queries), output
    return [
        [
            dict(re.findall(r'(\w+)="([^"]*)"', labels)) | {"=": value}
            for labels, value in re.findall(r"{(.*?)} ([^,]+)", answer)
        ]
        for answer in answers
    ]


def alerts(scrapes):
    """The name of every alert that fires at any time, with each engine that it is about."""
    firing = 'ALERTS{alertstate="firing"}'
    of_an_engine = f"{firing} unless on (kind) pdkv:trouble"
    of_the_fleet = f"pdkv:trouble * on (kind, cause) group_left (alertname) {firing}"
    (fired,) = evaluate(scrapes, [f"max_over_time(({of_an_engine} or {of_the_fleet})[1h:1m])"])
    return {(labels["alertname"], int(labels["dp_rank"])) for labels in fired}
