"""Fleets of processes in trouble, as an operator sees them: `pdkv status`, the logs, the alerts.

docs/troubleshooting.md tells the operator to look for the words that these tests look for.
"""

import re
import socket

import pytest

import pdkv
from pdkv.sim import Fault, inject
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import INTO, Decode, Prompt, RankSide, shard
from tests.tools.monitor.prometheus import again_and_again, alerts, scrape
from tests.tools.monitor.tools import Monitor, run

TIMED = {("PdkvSlowPulls", rank) for rank in range(3)}  # a busy machine may set these off


class Engine(Decode):
    """It checks a ticket on arrival and then pulls it, as the connectors do."""

    def serve(self, ticket):
        return bool(self.check(ticket, request_id="chat-1")) and self.load(ticket).ok

    def slow_down(self, cluster, seconds):
        self._stall.enter_context(inject(Fault("pull", peer=cluster, delay=seconds)))

    def burst(self, tickets, blocks, **terms):
        pulls = [
            self.pull(each, into=into, **terms) for each, into in zip(tickets, blocks, strict=True)
        ]
        return [pull.result().status.name for pull in pulls]


def status(*engines, secret=None):
    """The exit code, the rows of the tables as dicts, and all the text."""
    addresses = [engine.address for engine in engines]
    code, output = run("status", *addresses, env={"PDKV_SECRET": secret} if secret else None)
    rows = {}
    for part in output.split("\n\n"):
        headings, *lines = (re.split(r"\s{2,}", line.strip()) for line in part.splitlines())
        for line in lines if headings[0] == "engine" else ():
            row = dict(zip(headings, line, strict=True))
            rows[(row["engine"], row["peer"]) if "peer" in row else row["engine"]] = row
    return code, rows, output


def log_has(capfd, *patterns):
    lines = []

    def found():
        lines.append(capfd.readouterr().err)
        return all(re.search(pattern, "".join(lines)) for pattern in patterns)

    return eventually(found)


def test_a_wrong_secret(keep, capfd):
    well, odd = keep(Remote(Prompt, secret="right")), keep(Remote(Prompt, secret="typo", lease=2))
    decode = keep(Remote(Engine, secret="right"))
    monitor = keep(Monitor(decode, env={"PDKV_SECRET": "right"}))
    before, ticket = scrape(monitor), odd.put()
    assert decode.serve(well.put()) and not decode.serve(ticket)

    code, rows, output = status(well, odd, decode, secret="right")
    assert code == 1 and rows[decode.address]["refused"] == "1"
    assert f"{odd.address}: it refused the handshake; check that both sides have the same" in output
    assert re.search(rf"tickets refused \(signature\): 1; .* the ticket from {odd.address}", output)
    offer = rf"\(offer {ticket.offer[:12]}\)"
    assert log_has(capfd, f"'chat-1'.*signature.*{offer}", f"{offer}.*no reader came")
    assert alerts(again_and_again(before, scrape(monitor))) - TIMED == {("PdkvEnginesDisagree", 0)}


def test_other_weights(keep):
    new, old = keep(Remote(Prompt, weights="step-200")), keep(Remote(Prompt, weights="step-100"))
    decode = keep(Remote(Engine, weights="step-200"))
    monitor = keep(Monitor(new, old, decode))
    before = scrape(monitor)
    assert decode.serve(new.put()) and not decode.serve(old.put())

    _, _, output = status(new, old, decode)
    assert f"weights step-200: {new.address} {decode.address}\n" in output
    assert f"weights step-100: {old.address}\n" in output and "2 different weights" in output
    assert re.search(rf"tickets refused \(other_model\): 1; .*'weights'.*{old.address}", output)
    assert alerts(again_and_again(before, scrape(monitor))) - TIMED == {("PdkvEnginesDisagree", 2)}


def test_a_frozen_rank(keep):
    ranks = [keep(Remote(RankSide, shard(rank, 2))) for rank in range(2)]
    addresses, quick = [rank.address for rank in ranks], {"heartbeat": 0.05, "call_timeout": 1}
    engine = keep(Remote(pdkv.PromptAgent.for_ranks, addresses, policy=quick))
    monitor = keep(Monitor(engine))
    before = scrape(monitor)
    ranks[1].freeze()
    eventually(lambda: monitor.get("/ready")[0] == 503)

    code, rows, output = status(engine)
    assert (code, rows[engine.address]["health"]) == (1, "rank_missing")
    assert re.search(f"waiting for {ranks[1].address} .*no answer", output)
    assert alerts(again_and_again(before, scrape(monitor))) == {("PdkvEngineUnhealthy", 0)}


def test_a_slow_link(keep, capfd):
    fast, slow, decode = keep(Remote(Prompt)), keep(Remote(Prompt)), keep(Remote(Engine))
    decode.slow_down(slow.library().cluster_id, 0.6)
    monitor = keep(Monitor(decode))
    before, ticket = scrape(monitor), slow.put()
    assert decode.serve(ticket) and all(decode.serve(fast.put()) and fast.ends() for _ in range(9))

    _, rows, _ = status(decode)
    links = [rows[decode.address, prompt.address] for prompt in (fast, slow)]
    assert [link["link"] for link in links] == ["up", "slow"]
    assert links[1]["longest phase"] == "read"
    offer = rf"\(offer {ticket.offer[:12]}\)"
    assert log_has(
        capfd, f"{offer}: slow pull from {slow.address}.* read ", f"{offer}: slow pull by"
    )
    fired = alerts(again_and_again(before, scrape(monitor)))
    assert fired == {("PdkvSlowLink", 0)}


def test_an_overloaded_link(keep):
    shape, small = {"num_blocks": 256}, {"staging_bytes": 2048, "path": "direct"}
    prompt = keep(Remote(Prompt, shape))
    decode = keep(Remote(Engine, shape, policy={"wave_blocks": None}, **small))
    decode.link([prompt.address])
    decode.slow_down(prompt.library().cluster_id, 0.02)  # 0.2 s for each pull
    monitor = keep(Monitor(decode))
    before, blocks = scrape(monitor), [list(range(n * 10, n * 10 + 10)) for n in range(25)]
    tickets = [prompt.put(f"r{n}", each, 40) for n, each in enumerate(blocks)]
    assert {"SUCCESS", "LINK_BUSY"} <= set(decode.burst(tickets, blocks, timeout=3))

    _, rows, output = status(decode)
    link = rows[decode.address, prompt.address]
    assert (link["link"], link["longest phase"]) == ("overloaded", "queue")
    assert "LINK_BUSY/recompute" in output
    assert ("PdkvOverloaded", 0) in alerts(again_and_again(before, scrape(monitor)))


def test_another_model_shows_on_both_sides_and_takes_neither_out_of_service(keep):
    prompt, decode = keep(Prompt({"model": "llama"})), keep(Engine({"model": "qwen"}))
    monitor = keep(Monitor(prompt, decode))
    before = scrape(monitor)
    assert not decode.serve(prompt.put())
    eventually(lambda: monitor.reasons("/ready") == (200, ["peer_incompatible"] * 2))

    code, _, output = status(prompt, decode)
    assert (
        code == 1 and len(re.findall("cannot work with .*(llama.*qwen|qwen.*llama)", output)) == 2
    )
    fired = alerts(again_and_again(before, scrape(monitor)))
    assert {("PdkvLinksRefused", 0), ("PdkvLinksRefused", 1)} <= fired


def test_a_data_port_that_cannot_be_reached(keep):
    prompt, decode = keep(Prompt()), keep(Engine(policy={"max_attempts": 1}))
    monitor = keep(Monitor(decode))
    before = scrape(monitor)
    with inject(Fault("link", pdkv.Status.LINK_FAILED)):
        assert not any(decode.serve(prompt.put(f"try {number}")) for number in range(3))
        _, rows, output = status(decode)
        after = scrape(monitor)
    assert rows[decode.address, prompt.address]["link"] == "failing"
    assert f"peer {prompt.address} is failing: LINK_FAILED" in output
    assert ("PdkvPullsFailing", 0) in alerts(again_and_again(before, after))


@pytest.mark.parametrize("drained", [True, False])
def test_scaling_up_and_down_sets_off_no_alert_and_a_crash_does(keep, drained):
    with socket.create_server(("127.0.0.1", 0)) as port:
        address = f"127.0.0.1:{port.getsockname()[1]}"
    decode = keep(Engine())
    monitor = keep(Monitor(address, decode))
    scrapes = [scrape(monitor)] * 10  # minutes in which it loads its weights
    prompt = keep(Prompt(listen=address))
    assert decode.serve(prompt.put())
    assert prompt.ends() and (not drained or prompt.drain())
    scrapes.append(scrape(monitor))
    prompt.close()
    eventually(lambda: monitor.reasons() == (503, ["dead", "no_peer_reachable"]))
    scrapes += [scrape(monitor)] * 20
    assert alerts(scrapes) == (set() if drained else {("PdkvEngineDead", 0)})


def test_samples_and_aborted_requests_set_off_no_alert(keep):
    prompt, decode = keep(Prompt()), keep(Engine())
    monitor = keep(Monitor(prompt, decode))
    before = scrape(monitor)
    shared = prompt.put(readers=None, linger=60)  # with n > 1, the proxy passes on one ticket
    prompt.put("unused sample", INTO, readers=None, linger=60)
    assert decode.serve(shared) and decode.serve(shared)
    prompt.revoke("req")
    prompt.revoke("unused sample")
    decode.discard(prompt.put("aborted", INTO))
    prompt.ends(3)
    assert alerts(again_and_again(before, scrape(monitor))) - TIMED == set()
