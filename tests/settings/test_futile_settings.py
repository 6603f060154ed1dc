"""A setting never fails by chance, or in silence."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pdkv
from pdkv import Settings
from pdkv.settings import futile
from pdkv.wire.ports import free_ports, in_order
from tests.engines import make_cache
from tests.sides import Decode, Desk, RankSide


def warned(start=Settings.load, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start(**settings)
    return [str(each.message) for each in caught]


@pytest.fixture(autouse=True)
def system(tmp_path, monkeypatch):
    (tmp_path / "ip_local_port_range").write_text("32768\t60999\n")
    (tmp_path / "ip_local_reserved_ports").write_text("8080,50000-50099\n")
    monkeypatch.setattr(futile, "_SYSTEM", tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("advertise", {"listen": "0.0.0.0:0", "advertise": "127.0.0.1", "secret": "s"}),
        ("advertise", {"advertise": "192.0.2.1", "secret": "s"}),
        ("insecure", {"insecure": True, "secret": "s"}),
        ("ports", {"ports": "40000-40099"}),
        ("staging_bytes", {"staging_bytes": 128, "path": "staged"}),
        ("path", {"staging_bytes": 0, "path": "staged"}),
        ("llm.listenIpInfo", {"backend_options": {"llm.listenIpInfo": "127.0.0.1:1"}}),
        ("lease", {"lease": "30ms"}),
        ("max_hold", {"lease": "1h"}),
        ("read_cost", {"read_cost": 23}),
        ("switch_interval", {"switch_interval": 200}),
        ("heartbeat", {"policy": {"heartbeat": 60}}),
        ("pull_timeout", {"policy": {"pull_timeout": 1}}),
        ("call_timeout", {"policy": {"call_timeout": 2000}}),
        ("wave_seconds", {"policy": {"wave_seconds": 40}}),
        ("backoff", {"policy": {"backoff": 5}}),
        ("backoff", {"policy": {"backoff": 50}}),
        ("link_timeout", {"policy": {"link_timeout": 0.01}}),
        ("TIMEOUT", {"policy": {"actions": {"TIMEOUT": "reuse"}}}),
        ("PREFIX_ALREADY_EXIST", {"policy": {"actions": {"PREFIX_ALREADY_EXIST": "retry"}}}),
        ("max_attempts", {"policy": {"actions": {"TIMEOUT": "retry"}, "max_attempts": 1}}),
    ],
)
def test_a_futile_setting_gets_one_warning_that_names_it(name, settings):
    (warning,) = warned(**settings)
    assert name in warning


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"listen": "127.0.0.1:26000", "ports": "26000-26099"},
        {"ports": "50000-50099", "staging_bytes": 0, "switch_interval": "off"},
        {"lease": "60s", "path": "staged", "read_cost": "23us", "secret": "s"},
        {"policy": {"pull_timeout": "5s", "actions": {"TIMEOUT": "recompute"}}},
    ],
)
def test_sensible_settings_that_both_roles_share_get_none(settings):
    for kind in pdkv.PromptAgent, pdkv.DecodeAgent:
        assert warned(lambda kind=kind: kind(make_cache(), **settings).close()) == []


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "127.0.0.1:26330"])
def test_one_port_is_too_few_for_a_prompt_device_and_enough_for_a_decode_agent(listen):
    settings = {"ports": "26330", "listen": listen}
    with pytest.raises(pdkv.InvalidArgumentError, match="each prompt device needs two ports"):
        pdkv.PromptAgent(make_cache(), **settings)
    assert warned(lambda: pdkv.DecodeAgent(make_cache(), **settings).close()) == []


def test_path_direct_for_a_cache_that_must_be_staged_is_named_only_by_an_agent_that_pulls():
    def start(kind):
        padded = np.zeros((8, 5, 2, 8), "float16")[:, :4]
        kind(pdkv.KVCache([padded], block_size=4), path="direct").close()

    (warning,) = warned(start, kind=pdkv.DecodeAgent)
    assert "path=direct" in warning and "padded" in warning
    assert warned(start, kind=pdkv.PromptAgent) == []


def test_staging_too_small_for_the_cache_is_named():
    wide = make_cache(head_dim=128)
    (warning,) = warned(lambda: pdkv.PromptAgent(wide, staging_bytes=512).close())
    assert "staging_bytes=512" in warning


@pytest.mark.parametrize("first", [25990, 26000, 26010, 26050, 26090])
@pytest.mark.parametrize("engines", [1, 8, 32])
def test_a_pool_s_own_ports_are_clear_of_its_engines(first, engines):
    own = in_order(range(26000, 26100), first)[: 2 * engines]
    assert len(own) == 2 * engines and not set(own) & set(range(first, first + engines))


def test_agents_that_start_at_once_never_choose_the_same_port():
    choosing = [free_ports("127.0.0.1", range(26300, 26310), 26300) for _ in range(4)]
    assert len({next(each) for each in choosing}) == 4


def test_a_pool_fits_a_range_with_no_port_to_spare_when_its_engines_start_last(keep):
    settings = Settings.load(listen="127.0.0.1:26310", ports="26310-26321", staging_bytes=0)
    with ThreadPoolExecutor(4) as threads:
        ranks = list(map(keep, threads.map(lambda _: RankSide(**settings.for_rank()), range(4))))
    engines = [keep(Desk.over([ranks[i]], **settings.for_engine(i))) for i in (3, 1, 2, 0)]
    assert sorted(each.address[-2:] for each in engines) == ["10", "11", "12", "13"]
    assert keep(Decode()).load(engines[0].put()).ok
