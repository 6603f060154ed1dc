import socket
import threading

import pytest

import pdkv
from pdkv.settings.parse import parse_address
from pdkv.settings.settings import Settings
from pdkv.sim import Fault, inject
from pdkv.tools.doctor.ascend import Ascend
from pdkv.tools.doctor.host import check_host
from pdkv.tools.doctor.peer import check_peer
from pdkv.wire.messages import Health, Hello, RankInfo, Welcome
from tests.engines import make_cache
from tests.remote import Remote
from tests.sides import PATIENCE, Decode, Desk, Prompt, RankSide, shard
from tests.tools.monitor.tools import NASTY, TAMED, Impostor, run

CONTROL = ["control port", "secret", "version", "health"]


def examine(peer, **settings):
    address = parse_address("the peer", getattr(peer, "address", peer))
    return list(check_peer(address, Settings.load(**settings), "cpu"))


def stops_at(findings, *checks):
    """All are fine but the last, which is returned."""
    assert [finding.check for finding in findings] == list(checks)
    assert [finding.verdict for finding in findings] == ["ok"] * (len(checks) - 1) + ["FAIL"]
    assert findings[-1].fix
    return findings[-1]


def faults(findings):
    found = {each.check: each for each in findings if each.verdict in ("warn", "FAIL")}
    assert all(finding.fix for finding in found.values())
    return {check: finding.verdict for check, finding in found.items()}


def bound(keep):
    door = keep(socket.socket())
    door.bind(("127.0.0.1", 0))
    return door, f"127.0.0.1:{door.getsockname()[1]}"


def claiming(keep, data_address):
    """A peer whose only rank has that data port."""
    peer = keep(Impostor())
    rank = RankInfo(peer.address, data_address, 1, make_cache()._layout, "default", 0, 0)
    peer.replies[Hello] = Welcome("incarnation", (rank,))
    return peer


def test_the_command_checks_the_host_and_every_rank_and_leaves_no_link(keep):
    secret = {"secret": "a secret that is long enough"}
    ranks = [keep(RankSide(shard(rank, 2, layout="packed"), **secret)) for rank in range(2)]
    desk = keep(Desk.over(ranks, **secret))
    env = {"PDKV_SECRET": secret["secret"], "PDKV_LEESE": "1"}
    code, output = run("doctor", desk.address, "--devices", "cpu", env=env)
    assert code == 0, output
    lines = output.partition(f"Peer {desk.address}\n")[2].splitlines()[:-1]
    steps = [f"rank {rank} {step}" for step in ("data port", "link") for rank in range(2)]
    assert [line.partition(":")[0] for line in lines] == [f"  ok    {s}" for s in CONTROL + steps]
    assert "and read" in lines[-1] and "(simulated)" in lines[-1]
    assert output.count("did you mean 'PDKV_LEASE'") == 1 and secret["secret"] not in output
    assert [(rank.stats()["links"], rank.linked_clusters()) for rank in ranks] == [(0, set())] * 2


def test_a_fault_fails_the_command_and_a_peers_text_stays_text(keep):
    peer = keep(Impostor(Health("draining", NASTY)))
    code, output = run("doctor", peer.address, "--devices", "cpu")
    assert code == 1 and f"FAIL  health: draining: {TAMED}\n        fix: call wake()" in output


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--listen", "127.0.0.1:0"], "--listen is for --hardware"),
        (["--hardware", "--listen", "127.0.0.1:0", "127.0.0.1:1"], "--listen only waits"),
        (["--hardware", "--listen", "nowhere"], "listen"),
        (["--hardware", "--devices", "cpu", "--report", "/dev/null"], "not an ordinary file"),
        (["--only", "memory"], "--only is for --hardware"),
        (["--hardware", "--only", "link,bandwith"], "did you mean 'bandwidth'"),
        (["--devices", "cuda:0"], "--devices must be cpu, or NPUs"),
        (["--hardware", "--devices", "npu:1,npu:1"], "two different NPUs"),
        (["--hardware", "--devices", "cpu", "--report", "no/such.json"], "cannot write"),
    ],
)
def test_bad_options_are_refused(words, complaint):
    code, output = run("doctor", *words)
    assert code == 2 and complaint in output


def test_a_frozen_peer_and_a_killed_one_stop_at_the_control_port(keep):
    peer = keep(Remote(Prompt))
    assert faults(examine(peer)) == {}
    peer.freeze()
    findings = examine(peer, policy={"call_timeout": 0.2})
    assert "says nothing" in stops_at(findings, "control port").found
    peer.kill()
    assert "nothing listens" in stops_at(examine(peer), "control port").found


def test_a_data_port_is_not_mistaken_for_a_wrong_secret(keep):
    address = f"127.0.0.1:{keep(Prompt()).library().port}"
    assert "some other service" in stops_at(examine(address), "control port").found


@pytest.mark.parametrize(("theirs", "ours"), [("a", "b"), ("a", None), (None, "b")])
def test_secrets_that_differ_stop_at_the_secret(keep, theirs, ours):
    stops_at(examine(keep(Prompt(secret=theirs)), secret=ours), *CONTROL[:2])


def test_another_version_stops_at_the_version(keep):
    finding = stops_at(examine(keep(Impostor().from_the_future())), *CONTROL[:3])
    assert "99 there" in finding.found


def test_a_draining_peer_is_still_linked_and_a_sleeping_one_is_not(keep):
    prompt = keep(Prompt())
    prompt.drain()
    findings = examine(prompt)
    assert faults(findings) == {"health": "FAIL"} and findings[-1].check == "rank 0 link"
    prompt.sleep()
    assert "sleeping" in stops_at(examine(prompt), *CONTROL).found


def test_a_decode_engine_has_no_data_port_to_check(keep):
    findings = examine(keep(Decode()))
    assert faults(findings) == {} and findings[-1][:2] == ("skip", "data ports")


def test_a_closed_data_port_stops_before_the_link(keep):
    _, closed = bound(keep)
    assert closed in stops_at(examine(claiming(keep, closed)), *CONTROL, "rank 0 data port").found


def test_the_data_port_gets_one_empty_connection_that_is_closed_at_once(keep):
    door, address = bound(keep)
    door.listen()
    door.settimeout(PATIENCE)
    findings = check_peer(parse_address("", claiming(keep, address).address), Settings(), "cpu")
    assert next(each for each in findings if each.check == "rank 0 data port").verdict == "ok"
    connection = keep(door.accept()[0])
    connection.settimeout(PATIENCE)
    assert connection.recv(1) == b""
    findings.close()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Fault("link", pdkv.Status.LINK_FAILED), "LINK_FAILED"),
        (Fault("probe", pdkv.Status.TIMEOUT), "but a read failed"),
        (Fault("link", hang=True), "the library is silent"),
    ],
)
def test_a_bad_link_is_found_and_leaves_nothing_at_the_peer(keep, fault, words):
    peer = keep(Remote(Prompt))
    with inject(fault):
        findings = examine(peer, policy={"call_timeout": 1.5})
        assert words in stops_at(findings, *CONTROL, "rank 0 data port", "rank 0 link").found
        assert peer.stats()["links"] == 0 and not peer.linked_clusters()
        peer.kill()  # so that a call that was hung ends at once
    for thread in threading.enumerate():
        if thread.name == "pdkv-doctor":
            thread.join()


def test_a_peer_with_no_staging_is_linked_but_not_read(keep):
    finding = examine(keep(Prompt(staging_bytes=0)))[-1]
    assert finding.verdict == "ok" and "nothing to read" in finding.found


def test_the_hosts_faults_each_have_a_fix(keep, monkeypatch):
    door, taken = bound(keep)
    door.listen()
    monkeypatch.setenv("PDKV_SIM_TRANSPORT", "rdma")
    monkeypatch.setattr("pdkv._native.Copier.copy", lambda *_, **__: None)
    settings = Settings.load(listen=taken, ports=taken.partition(":")[2], secret="short")
    assert faults(check_host(settings, [])).items() >= {
        ("native module", "FAIL"),
        ("secret", "warn"),
        ("listen", "warn"),
        ("ports", "FAIL"),
        ("CPU transport", "FAIL"),
    }


TORCH = """
__version__ = "2.10.0+cpu"
class npu:
    device_count = lambda: 2
    get_device_name = lambda device: "{chip}"
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The files of a sound Ascend host, as Huawei's documents describe them."""
    cann = "usr/local/Ascend/cann"
    for name, text in {
        "dev/davinci0": "",
        "dev/davinci3": "",
        "dev/davinci_manager": "",
        "etc/hccn.conf": "address_0=127.0.1.0\naddress_30=127.0.1.30\naddress_3=127.0.1.3\n",
        "usr/local/Ascend/driver/version.info": "Version=25.5.0\n",
        f"{cann}/set_env.sh": "",
        f"{cann}/aarch64-linux/ascend_toolkit_install.info": "package_name=x\nversion=8.5.RC1\n",
        "python/llm_datadist.py": "class LLMConfig: local_comm_res = ''\nLLMDataDist = None",
        "python/torch.py": TORCH.format(chip="Ascend910B2"),
        "python/torch_npu.py": "__version__ = '2.10.1'",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / cann))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", "")
    return tmp_path


def test_a_sound_ascend_host_passes(root):
    assert Ascend(root).present and not Ascend(root / "python").present
    findings = list(Ascend(root).check())
    assert faults(findings) == {}
    assert [finding.found.split()[0] for finding in findings] == [
        "25.5.0,", "8.5.RC1", "it", "2.10.1", "127.0.1.0", "127.0.1.3",
    ]  # fmt: skip


def test_each_part_of_an_ascend_host_can_be_at_fault(root):
    (root / "dev/davinci_manager").unlink()
    next(root.rglob("*_install.info")).write_text("version=8.2.RC1\n")
    (root / "python/llm_datadist.py").write_text("import os; os._exit(139)")
    (root / "python/torch.py").write_text("class npu: device_count = lambda: 0")
    (root / "etc/hccn.conf").write_text("address_0=127.0.1.0\n")
    broken = ["driver", "CANN", "llm_datadist", "torch-npu", "device 3 IP"]
    assert faults(Ascend(root).check()) == dict.fromkeys(broken, "FAIL")


def test_torch_and_the_parts_of_hixl_cs_can_be_too_old(root):
    def found(engine):
        return [each.found for each in Ascend(root).check(engine) if each.verdict == "FAIL"]

    (root / "usr/local/Ascend/driver/version.info").write_text("Version=25.2.0\n")
    assert found("hixl_cs") == [
        "it needs driver 25.5, and this is 25.2",
        "it needs CANN 9.1, and this is 8.5",
    ]
    (root / "python/torch.py").write_text(TORCH.replace("2.10.0+cpu", "2.9.1"))
    assert found("hixl") == ["pdkv's copies need torch 2.10 or later, and this is 2.9.1"]


def test_an_ascend_950_needs_no_device_ips_but_a_later_cann(root):
    (root / "etc/hccn.conf").unlink()
    assert faults(Ascend(root).check()) == {"device IPs": "FAIL"}
    (root / "python/torch.py").write_text(TORCH.format(chip="Ascend950PR_9579"))
    assert faults(Ascend(root).check()) == {"hixl_cs": "FAIL"}
    next(root.rglob("*_install.info")).write_text("version=9.1.0\n")
    assert faults(Ascend(root).check()) == {}


def test_a_container_that_lacks_the_environment_and_the_ips_is_told_so(root, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH")
    (root / "etc/hccn.conf").unlink()
    findings = list(Ascend(root).check())
    assert faults(findings) == {"CANN": "FAIL", "device IPs": "FAIL"}
    assert findings[1].fix == f"source {root}/usr/local/Ascend/cann/set_env.sh"

    tool = root / "usr/local/Ascend/driver/tools/hccn_tool"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\necho "ipaddr:127.0.1.$2"; [ $2 = 0 ] || echo "link status: DOWN"')
    tool.chmod(0o755)
    assert faults(Ascend(root).check()) == {"CANN": "FAIL", "device 3 IP": "warn"}


def test_a_peer_that_both_offers_and_pulls_is_linked_to_and_left_clean(keep):
    peer = keep(pdkv.Agent(make_cache()))
    findings = examine(peer)
    assert faults(findings) == {} and findings[-1].check == "rank 0 link"
    assert peer.stats()["links"] == 0
