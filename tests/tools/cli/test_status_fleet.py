"""`pdkv status` finds a fleet from any one address."""

import contextlib
import json
import random
import socket

import msgspec

import pdkv
from pdkv.settings.parse import parse_address
from pdkv.tools.monitor import fleet as finding
from pdkv.wire.messages import Inspect
from tests import hosts
from tests.engines import eventually
from tests.remote import Remote
from tests.sides import Decode, Desk, Prompt, RankSide, shard
from tests.tools.cli import commands
from tests.tools.monitor.test_incidents import status
from tests.tools.monitor.tools import Impostor, run, start

QUICK = {"heartbeat": 0.05}


def survey(*addresses, **settings):
    named = [parse_address("address", address) for address in addresses]
    fleet = finding.Fleet(pdkv.Settings.load(**settings), named, follows=True)
    with contextlib.closing(fleet):
        return fleet.survey()


def engines_from(*addresses, **settings):
    return sorted(str(reading.address) for reading in survey(*addresses, **settings).engines)


def addresses_of(*agents):
    return sorted(agent.address for agent in agents)


def naming(*addresses):
    """An engine that has these neighbours."""
    engine = Impostor()
    engine.replies[Inspect] = msgspec.structs.replace(engine.replies[Inspect], neighbours=addresses)
    return engine


def closed_port(keep):
    port = keep(socket.socket())
    port.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{port.getsockname()[1]}"


def test_any_engine_or_rank_leads_to_every_engine_and_no_rank_is_shown(keep):
    prompt_ranks = [keep(RankSide(shard(rank, 2))) for rank in range(2)]
    decode_ranks = [keep(Decode(shard(rank, 2))) for rank in range(2)]
    wide_prompt = keep(Desk.over(prompt_ranks, policy=QUICK))
    wide_decode = keep(pdkv.TicketHolder.for_ranks(addresses_of(*decode_ranks), policy=QUICK))
    prompt, decode = keep(Prompt()), keep(Decode())
    for rank in decode_ranks:  # so the four engines make a chain
        rank.link([wide_prompt.address, prompt.address])
    decode.link([prompt.address])
    engines = addresses_of(wide_prompt, wide_decode, prompt, decode)
    for address in (*engines, *addresses_of(*prompt_ranks, *decode_ranks)):
        eventually(lambda address=address: engines_from(address) == engines)

    code, rows, output = status(decode_ranks[1])
    assert code == 0 and sorted(name for name in rows if isinstance(name, str)) == engines
    assert f"{decode_ranks[1].address} is a rank of {wide_decode.address}\n" in output

    wide_decode.close()  # a rank that has lost its engine is all that there is to show
    assert decode_ranks[1].address in engines_from(decode_ranks[1].address)


def test_the_exit_code_and_the_json_s_engines_are_of_those_that_were_named(keep):
    frozen, decode = keep(Remote(Prompt)), keep(Decode())
    draining = keep(Prompt())
    decode.link([frozen.address, draining.address])
    draining.drain()
    assert run("status", "--strict", "--timeout", "30", decode.address)[0] == 0

    frozen.freeze()
    code, output = run("status", "--json", decode.address)
    told = json.loads(output)
    assert (code, [each["address"] for each in told["engines"]]) == (0, [decode.address])
    assert {each["address"]: each["reason"] for each in told["found"]} == {
        frozen.address: "no_answer",
        draining.address: "draining",
    }
    assert run("status", "--strict", decode.address)[0] == 1
    assert json.loads(run("status", "--json", "--only", decode.address)[1])["found"] == []


def test_a_frozen_reader_still_shows_when_its_link_has_been_dropped(keep):
    prompt = keep(Prompt())
    decode = keep(Remote(Decode, policy=QUICK | {"call_timeout": 0.5}))
    assert decode.load(prompt.put()).ok
    decode.freeze()
    eventually(lambda: prompt.stats()["reaped_peers"] and not prompt.stats()["links"])
    assert status(prompt)[1][decode.address]["health"] == "no_answer"


def test_engines_that_were_retired_are_no_trouble(keep):
    prompt, retired_prompt = keep(Prompt()), keep(Prompt())
    decode, retired_decode = keep(Decode()), keep(Decode())
    for reader in (decode, retired_decode):
        for each in (prompt, retired_prompt):
            assert reader.load(each.put()).ok and each.ends()
    retired_prompt.close()
    retired_decode.close()
    eventually(lambda: decode.stats()["peers"][retired_prompt.address]["failure"])

    assert run("status", "--strict", prompt.address)[0] == 0
    _, rows, output = status(prompt)
    assert {name: row.get("health") or row["link"] for name, row in rows.items()} == {
        prompt.address: "ready",
        decode.address: "ready",
        (decode.address, prompt.address): "up",
        (decode.address, retired_prompt.address): "gone",
    }
    (line,) = (line for line in output.splitlines() if line.startswith("Gone"))
    assert sorted(line.split()[-2:]) == addresses_of(retired_prompt, retired_decode)
    assert "failing" not in output


def test_an_engine_whose_cache_does_not_match_is_found_from_both_sides(keep):
    prompt, decode = keep(Prompt({"model": "llama"})), keep(Decode({"model": "qwen"}))
    assert not decode.load(prompt.put()).ok
    for each in (prompt, decode):
        eventually(lambda each=each: engines_from(each.address) == addresses_of(prompt, decode))


def test_an_engine_whose_tickets_are_refused_for_its_weights_is_found(keep):
    prompt, holder = keep(Prompt(weights="old")), keep(pdkv.TicketHolder(weights="new"))
    assert not holder.check(prompt.put())
    assert f"weights old: {prompt.address}\n" in status(holder)[2]


def test_data_parallel_siblings_find_each_other_with_no_traffic(keep):
    def pool():
        settings = pdkv.Settings.load(listen=f"127.0.0.1:{random.randrange(20000, 30000)}")
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for index in range(3):  # the ports are ours before any engine dials one
                port = socket.create_server(settings.listen.for_engine(index))
                stack.enter_context(port)
            stack.close()
            return [keep(pdkv.TicketHolder(**settings.for_engine(index))) for index in (2, 0, 1)]

    by_port = eventually(pool)
    front, *behind = (keep(Prompt()) for _ in range(3))
    for engine in behind:
        engine.list_at(front.address)
    for siblings in (by_port, [front, *behind]):
        for each in siblings:
            eventually(lambda e=each, s=siblings: engines_from(e.address) == addresses_of(*s))


def test_an_engine_with_two_names_is_shown_once_under_the_one_that_was_given(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    decode.link([prompt.address])
    tunnel = keep(Impostor())
    own = survey(prompt.address).named[0]
    answer = {"incarnation": own.incarnation, "stats": own.stats, "neighbours": own.neighbours}
    tunnel.replies[Inspect] = msgspec.structs.replace(tunnel.replies[Inspect], **answer)

    assert set(status(tunnel)[1]) == {
        tunnel.address,
        decode.address,
        (decode.address, tunnel.address),
    }
    by_name = decode.address.replace("127.0.0.1", "localhost")
    assert engines_from(prompt.address, tunnel.address, by_name, decode.address) == addresses_of(
        prompt, decode
    )


def test_only_what_may_be_dialled_is_followed(keep):
    allowed, other = keep(Prompt()), keep(Prompt())
    engine = keep(naming(allowed.address, other.address, "127.0.0.1:99999"))
    found = survey(engine.address, allow_dial=allowed.address)
    assert [str(each.address) for each in found.found] == [allowed.address]
    assert found.not_followed == {
        other.address: "allow_dial does not allow it",
        "127.0.0.1:99999": "there is no such port",
    }
    output = run("status", engine.address, env={"PDKV_ALLOW_DIAL": allowed.address})[1]
    assert f"Not asked, since allow_dial does not allow it: {other.address}\n" in output


def test_a_peer_that_neither_accepts_nor_refuses_is_gone_unless_a_pull_waits_for_it(keep):
    full = keep(socket.create_server(("127.0.0.1", 0), backlog=0))
    keep(socket.create_connection(full.getsockname()))  # takes the one place in its backlog
    address = f"127.0.0.1:{full.getsockname()[1]}"
    assert survey(keep(naming(address)).address).gone == [address]

    decode = keep(Decode())
    decode.pull(pdkv.OfferName(address, "room", 4), into=[0], tokens=range(4), timeout=600)
    eventually(lambda: decode.stats()["peers"])
    found = survey(decode.address)
    assert found.gone == []
    assert [(str(each.address), each.health.reason) for each in found.found] == [
        (address, "no_answer")
    ]


def test_the_wildcard_is_never_followed(keep):
    lead = closed_port(keep).replace("127.0.0.1", "0.0.0.0")
    found = survey(keep(naming(lead)).address, insecure=True)
    assert (found.gone, found.not_followed) == ([], {lead: "it names no host"})


def test_other_hosts_are_followed_only_with_a_secret_and_their_loopback_never(keep):
    prompt_host, decode_host = keep(hosts.two_hosts())
    open_to = {"insecure": True, "env": {"PDKV_SIM_TRANSPORT": "tcp"}}
    prompt = keep(Remote(Prompt, listen=f"{hosts.PROMPT}:0", prefix=prompt_host, **open_to))
    decode = keep(Remote(Decode, listen=f"{hosts.DECODE}:0", prefix=decode_host, **open_to))
    local = keep(Remote(Decode, prefix=prompt_host, **open_to))
    for reader in (decode, local):
        assert reader.load(prompt.put()).ok and prompt.ends()

    def told(host, *words):
        output = json.loads(commands.run(*host, *commands.PDKV, "status", "--json", *words))
        return [each["address"] for each in output["found"]], output["not_followed"]

    assert told(decode_host, "--insecure", decode.address) == (
        [prompt.address],
        {local.address: "it may be another host's loopback"},
    )
    assert told(prompt_host, local.address) == (
        [],
        {prompt.address: "beyond loopback, a secret or --insecure is needed"},
    )


def test_no_more_than_so_many_addresses_are_followed(keep, monkeypatch):
    monkeypatch.setattr(finding, "MOST_FOLLOWED", 3)
    addresses = [closed_port(keep) for _ in range(5)]
    found = survey(keep(naming(*addresses)).address)
    assert (found.gone, list(found.not_followed)) == (addresses[:3], addresses[3:])


def test_silent_engines_are_all_asked_at_once(keep):
    silent = [keep(socket.create_server(("127.0.0.1", 0))) for _ in range(20)]
    engine = keep(naming(*(f"127.0.0.1:{each.getsockname()[1]}" for each in silent)))
    process = keep(start("status", engine.address, "--timeout", "1h"))
    keep(contextlib.ExitStack()).callback(process.kill)
    for port in silent:
        port.settimeout(60)
        keep(port.accept()[0])  # which only looks whether anything is there
        assert keep(port.accept()[0]).recv(1) == b"\xff"  # ZeroMQ's greeting


def test_watch_follows_engines_that_come_and_go(keep):
    prompt = keep(Prompt())
    process = keep(start("status", prompt.address, "--watch", "--json", "--interval", "10ms"))
    keep(contextlib.ExitStack()).callback(process.kill)
    rounds = map(json.loads, process.stdout)
    found = ([each["address"] for each in told["found"]] for told in rounds)
    assert next(found) == []
    decode = keep(Decode())
    decode.link([prompt.address])
    assert [decode.address] in found

    prompt.close()  # what has been found no longer depends on the engine that was named
    told = next(told for told in rounds if told["engines"][0]["reason"] == "dead")
    assert [each["address"] for each in told["found"]] == [decode.address]
    decode.close()
    assert [] in found
