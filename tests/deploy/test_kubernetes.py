"""The example manifests: Kubernetes' schema, and their pdkv commands run as a kubelet would."""

import json
import os
import re
import sys
import urllib.error
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import pdkv
from tests import ROOT
from tests.engines import eventually, make_cache
from tests.tools.cli.commands import started

MANIFESTS = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted((ROOT / "examples/kubernetes").glob("*.yaml"))
}
POD_IP = f"127.63.{os.getpid() >> 8 & 255}.{os.getpid() % 254 + 1}"  # since the ports are fixed


def option(words, name, default=None):
    found = re.search(rf"{name}[= ](\S+)", " ".join(words))
    return found[1] if found else default


class Pod:
    def __init__(self, role):
        template = MANIFESTS[role]["spec"]["template"]
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        (self.monitor,), (self.engine,) = self.spec["initContainers"], self.spec["containers"]
        self.engines = int(option(self.engine["args"], "--data-parallel-size", 1))
        self.hook = self.engine["lifecycle"]["preStop"]["exec"]["command"]

    def environment(self, container, secret):
        """`secret` stands for the volume."""
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for variable in container["env"]:
            env[variable["name"]] = variable.get("value", POD_IP).replace("$(POD_IP)", POD_IP)
        (mount,) = (each for each in container["volumeMounts"] if each["name"] == "secret")
        assert env["PDKV_SECRET_FILE"] == f"{mount['mountPath']}/secret"
        return env | {"PDKV_SECRET_FILE": str(secret)}


def passes(probe):
    url = "http://{}:{port}{path}".format(POD_IP, **probe["httpGet"])
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30).close()
    except urllib.error.HTTPError as error:
        assert error.code == 503
        return False
    return True


def admitted(labels):
    """The ports of an engine's pod that a pod of the same namespace may dial."""
    return {
        port
        for rule in MANIFESTS["network-policy"]["spec"]["ingress"]
        if any(
            selects(peer["podSelector"], labels) for peer in rule["from"] if "podSelector" in peer
        )
        for each in rule["ports"]
        for port in range(each["port"], each.get("endPort", each["port"]) + 1)
    }


def selects(selector, labels):
    expressions = selector.get("matchExpressions", ())
    among = all(labels.get(each["key"]) in each["values"] for each in expressions)
    return among and selector["matchLabels"].items() <= labels.items()


@pytest.mark.parametrize("version", ["1.29", "1.35"])
@pytest.mark.parametrize("name", ["prompt", "decode", "network-policy"])
def test_a_manifest_fits_the_schema_and_a_misspelt_one_would_not(name, version):
    kubernetes_validate.validate(MANIFESTS[name], version, strict=True)
    misspelt = json.loads(re.sub('"(preStop|endPort)"', '"other"', json.dumps(MANIFESTS[name])))
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


@pytest.mark.parametrize("role", ["prompt", "decode"])
def test_only_engines_reach_pdkv_s_ports_and_a_stop_has_time_to_drain(role, tmp_path):
    pod = Pod(role)
    env = pod.environment(pod.engine, tmp_path)
    first, last = map(int, env["PDKV_PORTS"].split("-"))
    control = int(env["PDKV_LISTEN"].rpartition(":")[2])
    ports = {*range(first, last + 1), *range(control, control + pod.engines)}
    assert selects(MANIFESTS["network-policy"]["spec"]["podSelector"], pod.labels)
    assert ports <= admitted(pod.labels)
    assert not ports & admitted({"app": "llm", "role": "router"}) and not admitted({})

    drain = pdkv.Settings.load(lease=option(pod.hook, "--deadline")).lease
    shutdown = int(option(pod.engine["args"], "--shutdown-timeout"))
    assert pod.spec["terminationGracePeriodSeconds"] > drain + shutdown


@pytest.mark.parametrize(
    ("role", "kind"), [("prompt", pdkv.PromptAgent), ("decode", pdkv.DecodeAgent)]
)
def test_a_pod_starts_drains_and_dies_as_its_probes_say(role, kind, keep, tmp_path, monkeypatch):
    pod = Pod(role)
    (secret := tmp_path / "secret").write_text("ours\n")
    ready, live = pod.monitor["readinessProbe"], pod.engine["livenessProbe"]
    command = [word.replace("$(POD_IP)", POD_IP) for word in pod.monitor["command"]]
    monitor = keep(started(*command, env=pod.environment(pod.monitor, secret)))
    assert "Serving" in monitor.stdout.readline(), monitor.stderr.read()
    assert not passes(ready) and passes(live)

    env = pod.environment(pod.engine, secret)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    settings = pdkv.Settings.load()
    engines = [keep(kind(make_cache(), **settings.for_engine(i))) for i in range(pod.engines)]
    eventually(lambda: passes(ready))

    *shell, script = pod.hook
    hook = keep(
        started(*shell, f"{script} --idle 0.1 --timeout 30", env=env)
    )  # the later option wins
    output, errors = hook.communicate()
    assert (hook.returncode, output.count(": idle")) == (0, pod.engines), errors
    assert not passes(ready) and passes(live)

    engines[-1].close()
    eventually(lambda: not passes(live))
