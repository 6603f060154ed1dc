import contextlib
import json
import os
import pty
import signal
import time

import pytest

import pdkv
from pdkv.wire.messages import Health
from tests.engines import Event, eventually
from tests.remote import Remote
from tests.sides import ELSEWHERE, INTO, Decode, Prompt, shard
from tests.tools.monitor.test_incidents import status
from tests.tools.monitor.tools import NASTY, TAMED, Impostor, run, start


def rows(output):
    return [line.split()[1:] for line in output.partition("\n\n")[0].splitlines()[1:]]


def test_status_shows_what_has_flowed(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    decode.load(prompt.put())
    decode.pull(prompt.put("short"), into=INTO[:2]).result()
    prompt.ends(2)
    prompt.put("open", ELSEWHERE)
    code, output = run("status", prompt.address, decode.address)
    assert code == 0
    assert rows(output) == [
        ["prompt", "ready", "1", "1", "2", "0", "0"],
        ["decode", "ready", "1", "0", "2", "1", "0"],
    ]
    assert f"{decode.address}: 38 tokens loaded, 22 recomputed" in output
    assert "SEQ_LEN_OVER_LIMIT/recompute 1" in output
    release = f"pdkv {pdkv.__version__}\n  weights not named: {prompt.address} {decode.address}\n"
    assert release in output

    code, output = run("status", "--json", decode.address)
    (engine,) = json.loads(output)["engines"]
    assert (code, engine["ready"], engine["stats"]) == (0, True, decode.stats())


def test_each_sick_engine_gets_its_reason_and_the_command_fails(keep):
    secret = {"secret": "shared"}
    frozen, killed = keep(Remote(Prompt, **secret)), keep(Remote(Prompt, **secret))
    draining, sleeping, well = (keep(Prompt(**secret)) for _ in range(3))
    engines = [frozen, killed, draining, sleeping, keep(Prompt(secret="another")), well]
    addresses = [engine.address for engine in engines]
    frozen.freeze()
    killed.kill()
    draining.drain()
    sleeping.sleep()
    code, output = run("status", *addresses, env={"PDKV_SECRET": "shared"})
    reasons = ["no_answer", "unreachable", "draining", "sleeping", "unreachable", "ready"]
    assert (code, [row[1] for row in rows(output)]) == (1, reasons)
    assert f"{addresses[1]}: nothing accepts connections" in output
    assert f"{addresses[4]}: it refused the handshake" in output


def test_a_peers_text_stays_text(keep):
    link = dict.fromkeys(("open", "pulls", "failed", "busy", "bytes"), 1)
    link |= {"linked": False, "failure": NASTY, "phases": {NASTY: 1.0}}
    link["last_failed"] = {"status": NASTY, "seconds": 1, "stopping": 0}
    stats = {"role": NASTY, "version": NASTY, "peers": {"127.0.0.1:1": link}}
    stats |= {name: {NASTY: 1} for name in ("decisions", "refused_tickets", "refused_links")}
    stats["last_refusals"] = {NASTY: {"seconds_ago": 1, "message": NASTY}}
    peer = keep(Impostor(Health(NASTY, NASTY, {"why": NASTY}), weights=NASTY, **stats))
    _, output = run("status", "--only", peer.address)
    assert output.count(TAMED) == 12
    for shown in (output, run("status", "--only", "--json", peer.address)[1]):
        assert shown.replace("\n", "").isprintable() and "\nforged" not in shown


def test_failed_pulls_are_in_no_time_or_rate_and_their_own_time_is_explained(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    good = [decode.load(prompt.put(request), request) for request in ("first", "second")]
    decode.stall(prompt.put(), timeout=2)
    eventually(lambda: decode.stats()["decisions"])
    time.sleep(0.2)  # the read that was under way at the deadline goes on
    failed = decode.resume()
    _, rows, output = status(decode)

    link = rows[decode.address, prompt.address]
    assert (link["pulls"], link["failed"]) == ("3", "1")
    shown = {name: float(link[name].replace(",", "")) for name in ("ms/pull", "read MB/s")}
    rate = sum(each.nbytes for each in good) / sum(each.phases["read"] for each in good)
    mean = sum(each.seconds for each in good) / 2
    assert shown == pytest.approx({"ms/pull": mean * 1000, "read MB/s": rate / 1e6}, abs=0.051)
    assert output.count("B/s") == 1
    gave_up = failed.attempts[-1].seconds
    assert (
        f"the last failed pull from {prompt.address}: TIMEOUT after {gave_up:.1f} s, and "
        f"{failed.seconds - gave_up:.1f} s more until nothing could write to its blocks"
    ) in output


@pytest.mark.parametrize("by", ["its caller", "a sleep"])
def test_a_cancelled_pull_has_not_failed_and_is_in_no_time(keep, by):
    prompt, decode = keep(Prompt()), keep(Decode())
    assert decode.load(prompt.put("good"), "good").ok
    pull = decode.pull(prompt.put(), into=INTO, after=Event())
    eventually(lambda: prompt.stats()["claims_open"])
    if by == "a sleep":
        decode.sleep()
    else:
        pull.cancel()
    assert pull.result().cancelled
    _, rows, output = status(decode)
    engine, link = rows[decode.address], rows[decode.address, prompt.address]
    assert (engine["ended"], engine["failed"]) == ("2", "0")
    assert (link["pulls"], link["failed"]) == ("1", "0") and link["link"] in ("up", "down")
    assert "pulls that were cancelled: 1" in output
    assert "failed pull" not in output and "decisions" not in output


def test_a_pull_that_is_cancelled_while_it_only_waits_is_not_logged_as_slow(keep, caplog):
    prompt, decode = keep(Prompt()), keep(Decode(slow_pull=1))
    decode.link([prompt.address])
    pull = decode.pull(prompt.put(), into=INTO, after=Event())
    time.sleep(1.1)
    pull.cancel()
    assert pull.result().seconds > 1
    decode.close()
    assert "slow pull from" not in caplog.text


def test_a_pull_that_fails_on_any_rank_has_failed_for_its_engine(keep):
    prompt = keep(Prompt())
    ranks = [keep(Decode(shard(rank, 2))) for rank in range(2)]
    ticket = prompt.put()
    assert ranks[0].load(ticket, request_id="req").ok
    short = ranks[1].pull(ticket, into=INTO[:2], request_id="req").result()
    engine = keep(pdkv.TicketHolder.for_ranks([rank.address for rank in ranks]))
    _, rows, output = status(engine)
    assert (rows[engine.address]["ended"], rows[engine.address]["failed"]) == ("1", "1")
    assert f"{short.loaded_tokens} tokens loaded, {len(short.recompute)} recomputed" in output
    assert "decisions, over its 2 devices: SEQ_LEN_OVER_LIMIT/recompute 1" in output


def test_an_engine_can_be_read_while_and_after_it_seeks_an_offer_at_a_host_name(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    name = pdkv.OfferName(prompt.address.replace("127.0.0.1", "localhost"), "room", 4)
    pull = decode.pull(name, into=[0], tokens=range(4))
    eventually(lambda: prompt.stats()["names_awaited"])
    assert status(decode)[0] == 0
    prompt.close()
    assert not pull.result().ok
    assert status(decode)[1][decode.address]["failed"] == "1"


def test_a_large_fleet_shows_its_sick_links_first_and_counts_the_rest(keep):
    well = {"linked": True, "failure": "", "open": 0, "pulls": 1, "failed": 0, "busy": 0}
    well |= {"bytes": 1, "phases": {"read": 0.001}}
    peers = {f"127.0.0.1:{port}": well for port in range(100, 200)}
    peers["127.0.0.1:199"] = well | {"phases": {"read": 1.0}}
    _, output = run("status", "--only", keep(Impostor(peers=peers)).address)
    assert output.split("\n\n")[1].splitlines()[1].split()[1:3] == ["127.0.0.1:199", "slow"]
    assert "and 36 more, of which 0 are in trouble" in output


def test_watch_follows_an_engine_until_it_is_interrupted(keep):
    prompt = keep(Prompt())
    process = keep(start("status", prompt.address, "--watch", "--json", "--interval", "10ms"))
    keep(contextlib.ExitStack()).callback(process.kill)
    reasons = (json.loads(line)["engines"][0]["reason"] for line in process.stdout)
    assert next(reasons) is None
    prompt.drain()
    assert "draining" in reasons
    prompt.close()
    assert "dead" in reasons
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.stdout.read() and process.wait() == 0


def test_watch_redraws_a_terminal(keep):
    prompt, (ours, theirs) = keep(Prompt()), pty.openpty()
    screen = keep(open(ours, errors="replace"))  # noqa: SIM115
    words = "status", prompt.address, "--watch", "--interval", "10ms"
    process = keep(start(*words, env={"TERM": "xterm", "COLUMNS": "80"}, stdout=theirs))
    keep(contextlib.ExitStack()).callback(process.kill)
    os.close(theirs)
    assert any("ready" in line for line in screen)
    prompt.sleep()
    assert any("sleeping" in line for line in screen)
    assert any("\x1b[2K" in line for line in screen)  # it erases the last round


def test_bad_arguments_are_refused(keep):
    address = keep(Prompt()).address
    for words, complaint in (
        (["127.0.0.1"], "ADDRESS must be 'host:port'"),
        ([address, "--interval", "0"], "--interval must be a duration above zero"),
        ([address, "--timeout", "soon"], "--timeout must be a duration"),
        ([address, "--secret-file", "no-such-file"], "cannot read 'no-such-file'"),
    ):
        code, output = run("status", *words)
        assert code == 2 and complaint in output
