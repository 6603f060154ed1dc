"""What happens to a healthy fleet. None of it may raise an alert."""

import itertools

from pdkv.sim import Fault
from tests.tools.monitor.on_call.engines import TOKENS
from tests.tools.monitor.on_call.fleet import plain_request


def _retire(fleet, host, engine):
    fleet.pairs = [pair for pair in fleet.pairs if engine not in pair]
    fleet.wait(1)
    host.drain(engine)


def start_up_in_any_order_and_idleness(fleet):
    prompts, decodes = fleet.add_host("prompt"), fleet.add_host("decode")
    prompts.start_monitor()
    decodes.start_engines()
    fleet.wait_for("count_over_time(up{FLEET}[1h]) > 7")  # longer than any wait before a page
    prompts.start_engines()
    decodes.start_monitor()
    fleet.wait_in_service(prompts)
    fleet.wait_in_service(decodes)
    fleet.stays_quiet()
    fleet.route(prompts.engines, decodes.engines)
    fleet.wait_for("pdkv_loaded_tokens_total{FLEET} > 0")
    fleet.pairs = []


def scaling_up_and_down(fleet):
    prompts, decodes = fleet.serve()
    more = fleet.add_host("prompt")
    fleet.start(more)
    fleet.route([*prompts.engines, *more.engines], decodes.engines)
    fleet.wait_for("count(pdkv_peer_pulls{FLEET}) == 2")
    _retire(fleet, prompts, prompts.engines[0])
    fleet.wait_for('pdkv_unhealthy{FLEET,reason="draining"} == 1')
    prompts.engines[0].kill()
    fleet.wait_for('pdkv_unhealthy{FLEET,reason="dead"} == 1')
    fleet.stays_quiet()
    prompts.monitor.kill()
    fleet.stays_quiet()
    fleet.remove_host(prompts)


def a_drain_and_a_stop_between_two_scrapes(fleet):
    prompts, _ = fleet.serve(prompts=2)
    fleet.remove_host(prompts)  # so that no scrape can fall in between, however long this takes
    fleet.wait_for(f'absent(up{{instance="{prompts.target}"}})')
    _retire(fleet, prompts, prompts.engines[0])
    prompts.engines[0].kill()
    fleet.watch(prompts)
    fleet.wait_for('pdkv_unhealthy{FLEET,reason="dead"} == 1')
    assert not fleet.query('max_over_time(pdkv_unhealthy{FLEET,reason="draining"}[1d]) == 1')


def _restart_one_by_one(fleet, hosts, host):
    for number, engine in enumerate(host.engines):
        _retire(fleet, host, engine)
        fleet.wait_for(f'pdkv_in_service{{instance="{host.target}",dp_rank="{number}"}} == 0')
        engine.kill()
        fleet.wait(4)  # it loads its weights
        host.start_engine(number)
        fleet.wait_in_service(host)
        fleet.route(hosts[0].engines, hosts[1].engines)


def a_rolling_restart_of_the_prompt_pool(fleet):
    hosts = fleet.serve(prompts=2)
    _restart_one_by_one(fleet, hosts, hosts[0])


def a_rolling_restart_of_the_decode_pool(fleet):
    hosts = fleet.serve(decodes=2)
    _restart_one_by_one(fleet, hosts, hosts[1])


def sleep_and_wake(fleet):
    prompts, decodes = fleet.serve()
    engines = [*prompts.engines, *decodes.engines]
    fleet.pairs = []
    for engine in engines:
        engine.front.call("sleep")
    fleet.wait_for('sum(pdkv_unhealthy{FLEET,reason="sleeping"}) == 2')
    fleet.stays_quiet()
    for engine in engines:
        engine.front.call("wake")
    fleet.route(prompts.engines, decodes.engines)


def many_clients_that_leave(fleet):
    def request(number, prompt, decode):
        ticket = prompt.front.prefill(f"request {number}")
        match number % 10:
            case 0:  # between the two engines
                pass
            case 1 | 2:  # in the decode engine's queue
                decode.front.call("discard", ticket)
            case 3:  # and the prompt engine hears of it
                prompt.front.call("abort", f"request {number}")
            case 4 | 5 | 6 | 7:  # during the pull
                decode.decode(ticket, cancel=True)
            case _:
                decode.decode(ticket)

    fleet.serve()
    fleet.request = request
    fleet.wait_for('pdkv_pulls_total{FLEET,status="REQUEST_ALREADY_COMPLETED"} > 0')
    fleet.wait_for('pdkv_offers_released_total{FLEET,reason="expired"} > 0')


def several_samples_of_a_prompt(fleet):
    def request(number, prompt, decode):
        """Each sample has an offer, and the proxy passes on one ticket for them all."""
        terms = {"readers": None, "linger": fleet.minute}
        tickets = [prompt.front.prefill(f"{sample} of {number}", **terms) for sample in range(2)]
        for _ in tickets:
            decode.decode(tickets[0])

    fleet.serve()
    fleet.request = request
    fleet.wait_for('pdkv_offers_released_total{FLEET,reason="discarded"} > 0')


def a_burst(fleet):
    prompts, decodes = fleet.serve()
    (prompt,), (decode,) = prompts.engines, decodes.engines
    decode.front.inject(Fault("pull", delay=fleet.minute / 10))
    decode.front.load_many(prompt.front.prefill("shared", readers=None), 100)
    fleet.wait_for('ALERTS{FLEET,alertstate="pending"}')
    decode.front.mend()


def chats_whose_tickets_have_lapsed(fleet):
    def request(number, prompt, decode):
        lifetime = fleet.minute if number % 4 == 0 else 0.001
        kept = decode.front.prefill(f"answer {number}", readers=None, lifetime=lifetime)
        fleet.wait(0.1)
        prompt.front.load(kept, partial=True)
        plain_request(number, prompt, decode)

    host = fleet.add_host("both", 2)
    fleet.start(host)
    fleet.request = request
    fleet.route(host.engines[:1], host.engines[1:])
    fleet.wait_for('count(pdkv_prefix_matches_total{FLEET,outcome=~"lapsed|matched"} > 0) == 2')


def new_weights_in_new_pools(fleet):
    old = fleet.serve()
    old_pairs = fleet.pairs
    new = [fleet.add_host(role, weights="v2") for role in ("prompt", "decode")]
    fleet.start(*new)
    fleet.pairs = [*old_pairs, (new[0].engines[0], new[1].engines[0])]
    fleet.wait_for("count(pdkv_loaded_tokens_total{FLEET} > 0) == 2")
    for host in old:
        _retire(fleet, host, host.engines[0])
        host.engines[0].kill()
        host.monitor.kill()
        fleet.remove_host(host)


def a_monitor_that_restarts(fleet):
    _, decodes = fleet.serve()
    decodes.restart_monitor()
    fleet.wait_in_service(decodes)


def a_few_bad_tickets_from_clients_of_a_quiet_fleet(fleet):
    prompts, decodes = fleet.serve()
    fleet.pairs = []
    ticket = prompts.engines[0].front.prefill("copied", readers=None)
    bad = itertools.cycle([ticket | {"num_tokens": len(TOKENS) - 1}, "junk"])
    for _ in range(14):  # for longer than a page would wait
        decodes.engines[0].decode(next(bad))
        fleet.wait(1)
    assert fleet.query('pdkv_refused_tickets_total{FLEET,cause="signature"} == 7')
