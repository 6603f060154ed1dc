from concurrent.futures import ThreadPoolExecutor

import pytest

import pdkv
from pdkv.wire.messages import Health, Inspect, Inspected
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import ELSEWHERE, Decode, Desk, Prompt, RankSide, health, shard
from tests.tools.cli import commands
from tests.tools.monitor.tools import Impostor, run

AT_ONCE = "--idle", "0", "--deadline", "0"


def test_draining_engines_are_not_ready_and_still_serve_what_reaches_them(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    code, output = run("drain", *AT_ONCE, prompt.address, decode.address)
    assert (code, output) == (0, f"{prompt.address}: idle\n{decode.address}: idle\n")
    assert health(prompt) == health(decode) == "draining"
    assert decode.load(prompt.put()).ok and prompt.ends() == {"req": "pulled"}

    assert run("drain", "--undo", prompt.address) == (0, f"{prompt.address}: back in service\n")
    assert (health(prompt), health(decode)) == ("", "draining")


def test_it_waits_for_offers_held_tickets_and_pulls(keep):
    prompt, decode, holder = keep(Prompt()), keep(Decode()), keep(pdkv.TicketHolder())
    engines = prompt.address, decode.address, holder.address
    decode.stall(prompt.put())
    holder.hold(queued := prompt.put("queued", ELSEWHERE))
    code, output = run("drain", *AT_ONCE, *engines)
    assert code == 1
    assert [line.partition("0 s: ")[2] for line in output.splitlines()] == [
        "open offers: 2, readers: 1",
        "open pulls: 1",
        "held tickets: 1",
    ]
    assert decode.resume().ok

    assert run("drain", "--undo", *engines)[0] == 0
    with commands.started(*commands.PDKV, "drain", "--idle", "0.1", *engines) as draining:
        eventually(lambda: health(holder) == "draining")
        assert draining.poll() is None
        holder.discard(queued)
        assert draining.wait() == 0 and prompt.stats()["offers_open"] == 0


def test_an_engine_that_still_gets_requests_is_not_idle_between_them(keep):
    prompt = keep(Prompt())
    with ThreadPoolExecutor() as threads:
        draining = threads.submit(run, "drain", "--idle", "1", "--deadline", "1.2", prompt.address)
        while not draining.done():
            prompt.put()
            prompt.revoke("req")
            prompt.ends()
    code, output = draining.result()
    assert code == 1 and "not idle after 1.2 s" in output


def test_a_shared_prefix_stays_on_offer_and_is_not_waited_for(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    ticket = prompt.put(readers=None)
    assert run("drain", *AT_ONCE, prompt.address)[0] == 0
    assert decode.load(ticket).ok


def test_a_drain_outlasts_the_engine_s_own_sleep(keep):
    desk = keep(Desk.over([keep(RankSide(shard(n, 2))) for n in range(2)]))
    assert run("drain", *AT_ONCE, desk.address)[0] == 0
    desk.sleep()
    desk.wake()
    assert health(desk) == "draining"


def test_it_takes_the_secret_and_one_engine_s_fault_does_not_spare_the_rest(keep):
    ours, theirs = keep(Prompt(secret="ours")), keep(Prompt(secret="theirs"))
    assert run("drain", *AT_ONCE, "--timeout", "0.5", ours.address)[0] == 1
    assert not health(ours)
    code, output = run("drain", *AT_ONCE, theirs.address, ours.address, env={"PDKV_SECRET": "ours"})
    assert code == 1 and f"{ours.address}: idle" in output
    assert (health(ours), health(theirs)) == ("draining", "")


def test_a_frozen_engine_is_not_taken_for_idle(keep):
    frozen = keep(Remote(Prompt))
    address = frozen.address
    frozen.freeze()
    code, output = run("drain", *AT_ONCE, "--wait-only", "--timeout", "0.2", address)
    assert code == 1 and "no answer in 0.2 s" in output


def test_an_answer_with_no_stats_is_not_taken_for_idle(keep):
    engine = keep(Impostor())
    engine.replies[Inspect] = Inspected("", Health(), {})
    code, output = run("drain", *AT_ONCE, "--wait-only", engine.address)
    assert code == 1 and "its answer cannot be read" in output


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--undo", "--wait-only"], "--undo does not wait"),
        (["--idle", "3m"], "--idle (180 s) is longer than --deadline (120 s)"),
        (["--deadline", "soon"], "--deadline"),
        (["--engine-count", "0"], "--engine-count"),
        (["--engine-count", "70000"], "65535"),
        (["nowhere"], "ADDRESS"),
    ],
)
def test_bad_input_is_named_and_drains_nothing(keep, words, cause):
    prompt = keep(Prompt())
    code, output = run("drain", prompt.address, *words)
    assert code == 2 and cause in output and not health(prompt)
