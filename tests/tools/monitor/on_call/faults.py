"""What goes wrong in a fleet. Each gives one page, or one warning if KV still flows.

The router goes on sending requests to a sick engine, so that its peers suffer as much as they can.
"""

import signal
import socket
from functools import partial

import pdkv
from pdkv.sim import Fault
from tests.tools.monitor.on_call.engines import TOKENS

_TWO_RANKS = {"ranks": 2}


def _cut(cluster=None):
    """The devices' network carries nothing, to that peer or to any. Monitors do not use it."""
    return (
        Fault("pull", pdkv.Status.TIMEOUT, peer=cluster),
        Fault("link", pdkv.Status.LINK_FAILED, peer=cluster),
    )


def _inject(host, *faults):
    for engine in host.engines:
        engine.front.inject(*faults)


def _lose(host):
    host.monitor.send_signal(signal.SIGSTOP)
    for engine in host.engines:
        engine.front.freeze()


def _wait_for_peers_to_suffer(fleet):
    fleet.wait_for("pdkv:failing_links{FLEET}")


def _request_by_name(number, prompt, decode, door=None):
    name = f"request {number}"
    prompt.front.prefill(name, name=name)
    decode.decode(pdkv.OfferName(door or prompt.address, name, len(TOKENS)))


def _add_odd_prompt_engine(fleet, **settings):
    prompts, decodes = fleet.serve(decodes=2)
    odd = fleet.add_host("prompt", **settings)
    fleet.start(odd)
    fleet.route([*prompts.engines, *odd.engines], decodes.engines)
    return decodes


# Engines and hosts


def a_killed_prompt_engine(fleet):
    prompts, decodes = fleet.serve(decodes=2)
    prompts.engines[0].kill()
    _wait_for_peers_to_suffer(fleet)
    assert f"Engine 0 at {prompts.target}" in fleet.pages("PdkvEngineDead")
    prompts.start_engine().wait_until_started()
    fleet.route(prompts.engines, decodes.engines)
    fleet.recovers()


def a_frozen_prompt_engine_that_is_then_killed(fleet):
    prompts, _ = fleet.serve(decodes=2)
    prompts.engines[0].front.freeze()
    _wait_for_peers_to_suffer(fleet)
    fleet.pages("PdkvEngineUnhealthy")
    prompts.engines[0].kill()
    fleet.wait_for('pdkv_unhealthy{FLEET,reason="dead"} == 1')
    fleet.pages("PdkvEngineUnhealthy")


def a_cut_off_prompt_engine(fleet):
    prompts, decodes = fleet.serve(prompts=2, decodes=2)
    sick, well = prompts.engines
    _inject(decodes, *_cut(sick.front.cluster()))
    text = fleet.pages("PdkvPullsFailing")
    assert f"from {sick.address}" in text and well.address not in text
    for engine in decodes.engines:
        engine.front.mend()
    fleet.recovers()


def a_lost_prompt_host(fleet):
    prompts, _ = fleet.serve(decodes=2)
    _lose(prompts)
    _wait_for_peers_to_suffer(fleet)
    assert prompts.target in fleet.pages("PdkvMonitorDown")


def a_killed_decode_engine_whose_monitor_then_restarts(fleet):
    _, decodes = fleet.serve(prompts=2)
    decodes.engines[0].kill()
    fleet.wait_for('pdkv:trouble{FLEET,kind="expiring_offers"}')
    assert f"Engine 0 at {decodes.target}" in fleet.pages("PdkvEngineDead")
    decodes.restart_monitor()
    fleet.wait_for('pdkv_unhealthy{FLEET,reason="unreachable"} == 1')
    fleet.pages("PdkvEngineDead")


def a_frozen_decode_engine(fleet):
    _, decodes = fleet.serve(prompts=2)
    decodes.engines[0].front.freeze()
    fleet.pages("PdkvEngineUnhealthy")
    decodes.engines[0].front.thaw()
    fleet.recovers()


def a_cut_off_decode_engine(fleet):
    _, decodes = fleet.serve(prompts=2, decodes=2)
    decodes.engines[1].front.inject(*_cut())
    text = fleet.pages("PdkvPullsFailing")
    assert f"engine 1 at {decodes.target}" in text and "engine 0" not in text


def a_lost_decode_host(fleet):
    _, decodes = fleet.serve(prompts=2)
    _lose(decodes)
    assert decodes.target in fleet.pages("PdkvMonitorDown")


def a_pool_that_dies_on_two_hosts(fleet):
    prompts, decodes = fleet.serve(decodes=2)
    more = fleet.add_host("decode")
    fleet.start(more)
    pool = [*decodes.engines, *more.engines]
    fleet.route(prompts.engines, pool)
    for engine in pool:
        engine.kill()
    fleet.pages("PdkvEngineDead", engines=3)


def an_engine_that_crashes_again_and_again(fleet):
    prompts, _ = fleet.serve()
    for _ in range(2):
        prompts.engines[0].kill()
        fleet.pages("PdkvEngineDead")
        prompts.start_engine()
        fleet.wait_in_service(prompts)
    fleet.route(prompts.engines, fleet.hosts[1].engines)
    fleet.recovers()


def a_dead_monitor(fleet):
    _, decodes = fleet.serve()
    decodes.monitor.kill()
    assert decodes.target in fleet.pages("PdkvMonitorDown")
    decodes.start_monitor()
    fleet.recovers()


def an_engine_that_never_starts(fleet):
    host = fleet.add_host("prompt")
    host.start_monitor()
    assert f"Engine 0 at {host.target}" in fleet.warns("PdkvEngineAbsent")


# One rank of an engine


def a_killed_prompt_rank(fleet):
    prompts, _ = fleet.serve(prompt=_TWO_RANKS)
    prompts.engines[0].ranks[1].kill()
    assert prompts.target in fleet.pages("PdkvEngineUnhealthy")


def a_frozen_prompt_rank(fleet):
    prompts, _ = fleet.serve(prompt=_TWO_RANKS)
    prompts.engines[0].ranks[1].freeze()
    _wait_for_peers_to_suffer(fleet)
    assert prompts.target in fleet.pages("PdkvEngineUnhealthy")
    prompts.engines[0].ranks[1].thaw()
    fleet.recovers()


def a_cut_off_prompt_rank(fleet):
    prompts, decodes = fleet.serve(prompt=_TWO_RANKS)
    _inject(decodes, *_cut(prompts.engines[0].ranks[1].cluster()))
    assert f"from {prompts.addresses[0]}" in fleet.pages("PdkvPullsFailing")


def a_killed_decode_rank(fleet):
    _, decodes = fleet.serve(decode=_TWO_RANKS)
    decodes.engines[0].ranks[1].kill()
    assert decodes.target in fleet.pages("PdkvEngineUnhealthy")


def a_frozen_decode_rank(fleet):
    _, decodes = fleet.serve(decode=_TWO_RANKS)
    decodes.engines[0].ranks[1].freeze()
    assert decodes.target in fleet.pages("PdkvEngineUnhealthy")


def a_cut_off_decode_rank(fleet):
    _, decodes = fleet.serve(decode=_TWO_RANKS)
    decodes.engines[0].ranks[1].inject(*_cut())
    assert decodes.target in fleet.pages("PdkvPullsFailing")


# The library and the links


def a_read_that_never_returns(fleet):
    _, decodes = fleet.serve()
    _inject(decodes, Fault("pull", hang=True))
    # The engine is stuck, and then dies of it.
    assert decodes.target in fleet.pages("PdkvEngineUnhealthy", "PdkvEngineDead")


def a_link_call_that_never_returns(fleet):
    prompts, decodes = fleet.serve()
    _inject(decodes, Fault("link", hang=True), Fault("pull", pdkv.Status.TIMEOUT, times=1))
    assert f"from {prompts.addresses[0]}" in fleet.pages("PdkvPullsFailing")


def one_link_of_four_that_fails_every_read(fleet):
    prompts, decodes = fleet.serve(prompts=4)
    sick = prompts.engines[2]
    _inject(decodes, Fault("pull", pdkv.Status.FAILED, peer=sick.front.cluster()))
    assert f"from {sick.address}" in fleet.pages("PdkvPullsFailing")


def a_link_that_fails_some_reads(fleet):
    _, decodes = fleet.serve()
    _inject(decodes, Fault("pull", pdkv.Status.FAILED, chance=0.15))
    assert decodes.target in fleet.warns("PdkvFaultReported")


def wrong_bytes(fleet):
    _, decodes = fleet.serve(decodes=2, decode={"verify": "all"})
    _inject(decodes, Fault("pull", flip=True))
    _wait_for_peers_to_suffer(fleet)
    assert decodes.target in fleet.pages("PdkvWrongBytes")


def a_slow_link(fleet):
    prompts, decodes = fleet.serve(prompts=3)
    slow = prompts.engines[0]
    _inject(decodes, Fault("pull", peer=slow.front.cluster(), delay=fleet.minute / 4))
    assert f"from {slow.address}" in fleet.warns("PdkvSlowLink")


def overload(fleet):
    _, decodes = fleet.serve()
    _inject(decodes, Fault("pull", delay=fleet.minute / 8))  # of the 12 requests in a minute
    assert decodes.target in fleet.warns("PdkvOverloaded")


# Engines that differ, and the proxy


def another_secret(fleet):
    decodes = _add_odd_prompt_engine(fleet, secret="mistyped")
    text = fleet.pages("PdkvEnginesDisagree")
    assert "signature" in text and decodes.target in text


def another_secret_and_pulls_by_name(fleet):
    _add_odd_prompt_engine(fleet, secret="mistyped")
    fleet.request = _request_by_name
    assert "signature" in fleet.pages("PdkvEnginesDisagree", "PdkvLinksRefused")


def a_restart_with_another_secret_than_its_monitors(fleet):
    prompts, decodes = fleet.serve()
    prompts.engines[0].kill()
    fleet.pages("PdkvEngineDead")
    prompts.start_engine(secret="mistyped").wait_until_started()
    fleet.route(prompts.engines, decodes.engines)
    fleet.wait_for('pdkv:trouble{FLEET,kind="refused_tickets",cause="signature"}')
    fleet.pages("PdkvEngineDead")


def other_weights(fleet):
    _add_odd_prompt_engine(fleet, weights="v2")
    assert "other_model" in fleet.pages("PdkvEnginesDisagree")


def other_weights_and_pulls_by_name(fleet):
    fleet.serve()
    fleet.request = _request_by_name
    odd = fleet.add_host("prompt", weights="v2")
    fleet.start(odd)
    fleet.route(odd.engines, fleet.hosts[1].engines)
    assert "other_model" in fleet.pages("PdkvEnginesDisagree")


def an_incompatible_cache(fleet):
    _add_odd_prompt_engine(fleet, shape={"head_dim": 16})
    assert "other_model" in fleet.pages("PdkvLinksRefused")


def another_protocol(fleet):
    prompts, decodes = fleet.serve(decodes=2)
    odd = fleet.add_host("prompt", protocol=99)
    odd.start_monitor()
    odd.start_engine().wait_until_started()
    fleet.route([*prompts.engines, *odd.engines], decodes.engines)
    assert "version" in fleet.pages("PdkvLinksRefused")


def a_router_that_names_the_wrong_host(fleet):
    _, decodes = fleet.serve()
    closed = fleet.keep(socket.socket())
    closed.bind(("127.0.0.1", 0))
    fleet.request = partial(_request_by_name, door=f"localhost:{closed.getsockname()[1]}")
    assert decodes.target in fleet.pages("PdkvPullsFailing")


def a_proxy_that_drops_tickets(fleet):
    def request(number, prompt, decode):
        prompt.front.prefill(f"request {number}")
        decode.decode(None)

    fleet.serve(decodes=2)
    fleet.request = request
    assert "missing" in fleet.warns("PdkvTicketsRefused")


def a_proxy_that_asks_no_decode_engine_to_pull(fleet):
    prompts, _ = fleet.serve(prompts=2)
    fleet.request = lambda number, prompt, _: prompt.front.prefill(f"request {number}")
    assert prompts.target in fleet.warns("PdkvOffersExpiring")
