"""Which engine of the library is selected, and the options that pdkv adds for it."""

import json

import pytest

import pdkv
import pdkv.sim
from pdkv import InvalidArgumentError, Settings, Status
from pdkv.pump import library
from pdkv.pump.datadist import DataDist
from pdkv.tools.doctor.library import Instance
from pdkv.tools.doctor.subject import Place
from tests.engines import SHAPE, make_cache
from tests.pump import stand_in_npu

CHANNELS = "comm_resource_config.max_active_channels"
PROTOCOLS = {"comm_resource_config.protocol_desc": "roce:device"}
VERSION = '{"version": "1.3"}'
ENDPOINTS = '{"version": "1.3", "net_instance_id": "pod-1"}'
HIXL = {"transfer_backend": "hixl"}
HIXL_CS = HIXL | {"local_comm_res": VERSION}


@pytest.fixture
def start(monkeypatch):
    """Starts the library for a decode device, and gives it and the options that it was sent."""
    started, sent, init = [], {}, pdkv.sim.LLMDataDist.init

    def noting_init(self, options):
        sent.update(options)
        init(self, options)

    def start(options, cache=None, **more):
        settings = Settings.load(backend_options=options, **more)
        started.append(DataDist(cache or make_cache(), settings, 1, outgoing=None, incoming=b""))
        return started[-1], sent

    monkeypatch.setattr(pdkv.sim.LLMDataDist, "init", noting_init)
    yield start
    for each in started:
        each.close()


@pytest.fixture
def npu(monkeypatch):
    npu = stand_in_npu.install(monkeypatch)
    npu.chip = "Ascend950PR_9579"
    return npu


@pytest.fixture
def endpoint_file(tmp_path):
    (tmp_path / "endpoints.json").write_text(ENDPOINTS)
    return {"global_resource_config": {"local_comm_res_path": str(tmp_path / "endpoints.json")}}


def on_npu():
    return pdkv.KVCache.allocate(**SHAPE, device="npu:1")


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "default"),
        ({"global_resource_config": PROTOCOLS}, "default"),
        (HIXL, "hixl"),
        (HIXL_CS, "hixl_cs"),
        ({"llm.TransferBackend": "hixl", "llm.LocalCommRes": {"version": "1.3"}}, "hixl_cs"),
        (HIXL | {"global_resource_config": PROTOCOLS}, "hixl_cs"),
        (HIXL | {"global_resource_config": PROTOCOLS, "local_comm_res": {"version": "1"}}, "hixl"),
    ],
)
def test_the_backend_is_the_one_that_the_library_selects(start, options, backend):
    assert start(options)[0].transfer_backend == backend


def test_an_endpoint_file_selects_hixl_cs(start, endpoint_file):
    assert start(HIXL | endpoint_file)[0].transfer_backend == "hixl_cs"


@pytest.mark.parametrize("options", [{}, HIXL])
def test_the_other_engines_have_no_channels_to_bound(start, options):
    datadist, sent = start(options)
    assert datadist.most_active_links == 0
    assert "llm.GlobalResourceConfig" not in sent


def test_hixl_cs_gets_a_bound_beside_the_users_other_keys_and_one_channel_is_for_linking(start):
    given = {"comm_resource_config.listen_port": 26666}
    datadist, sent = start(HIXL_CS | {"global_resource_config": given})
    assert json.loads(sent["llm.GlobalResourceConfig"]) == given | {CHANNELS: 72}
    assert datadist.most_active_links == 71


@pytest.mark.parametrize("name", ["global_resource_config", "llm.GlobalResourceConfig"])
@pytest.mark.parametrize(("channels", "links"), [(200, 199), ("8", 7), (1, 1)])
def test_the_users_own_bound_is_kept(start, name, channels, links):
    datadist, sent = start(HIXL_CS | {name: json.dumps({CHANNELS: channels})})
    assert json.loads(sent["llm.GlobalResourceConfig"]) == {CHANNELS: channels}
    assert datadist.most_active_links == links


def test_a_release_that_cannot_pass_a_bound_on_has_the_librarys_own(start, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_RELEASE", "9.1")
    datadist, sent = start(HIXL_CS)
    assert datadist.most_active_links == 127
    assert "llm.GlobalResourceConfig" not in sent


@pytest.mark.parametrize("name", ["global_resource_config", "llm.GlobalResourceConfig"])
def test_a_bound_that_the_release_would_ignore_is_refused(start, monkeypatch, name):
    monkeypatch.setenv("PDKV_SIM_RELEASE", "9.1")
    with pytest.raises(InvalidArgumentError, match=r"needs CANN 9\.2"):
        start(HIXL_CS | {name: {CHANNELS: 200}})


@pytest.mark.parametrize("config", ["[32]", "32 channels", {CHANNELS: 0}, {CHANNELS: "many"}])
def test_a_malformed_bound_stops_the_start(start, config):
    with pytest.raises(pdkv.PdkvError, match=r"JSON object|at least 1") as caught:
        start(HIXL_CS | {"global_resource_config": config})
    assert caught.value.status is Status.PARAM_INVALID


def test_hixl_cs_may_be_dialled_at_another_address_than_it_listens_on(start):
    _, sent = start(HIXL_CS, advertise="127.0.0.2")
    assert sent["llm.listenIpInfo"].startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("options", "resources"),
    [
        ({}, VERSION),
        (HIXL, VERSION),
        ({"llm.LocalCommRes": ""}, VERSION),
        ({"local_comm_res": ENDPOINTS}, ENDPOINTS),
        ({"llm.LocalCommRes": ENDPOINTS}, ENDPOINTS),
    ],
)
def test_a_950_gets_hixl_cs_and_keeps_the_users_endpoints(start, npu, options, resources):
    datadist, sent = start(options, on_npu())
    assert (sent["llm.TransferBackend"], sent["llm.LocalCommRes"]) == ("hixl", resources)
    assert datadist.transfer_backend == "hixl_cs"
    assert sent["llm.listenIpInfo"].startswith("127.0.0.1:")


def test_a_950_leaves_room_for_the_users_endpoint_file(start, npu, endpoint_file):
    datadist, sent = start(endpoint_file, on_npu())
    assert (datadist.transfer_backend, sent["llm.LocalCommRes"]) == ("hixl_cs", "")


@pytest.mark.parametrize("chip", ["Ascend910B2", "Ascend910_9391"])
def test_other_chips_keep_the_default_backend(start, npu, chip):
    npu.chip = chip
    assert start({}, on_npu())[0].transfer_backend == "default"


def test_two_950s_move_blocks_with_no_options(keep, npu):
    source, target = on_npu(), on_npu()
    source.tensors[0][0].normal_()
    prompt = keep(pdkv.PromptAgent(source, staging_bytes=0))
    decode = keep(pdkv.DecodeAgent(target, staging_bytes=0))
    assert decode.pull(prompt.offer("r", [7, 3], 8), into=[0, 1]).result().ok
    assert target.tensors[0][0][:2].equal(source.tensors[0][0][[7, 3]])


def test_the_doctor_checks_a_950_on_the_backend_that_an_agent_would_use(npu):
    settings = Settings()
    assert Instance(Place.of("npu:1", settings)).hixl()
    assert not library.uses_hixl(settings.backend_options)
