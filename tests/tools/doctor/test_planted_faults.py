"""Each check with agents passes on a sound host, and fails on one with the fault that it is for."""

import errno
import socket
import sys
import types

import pytest

import pdkv.sim
from pdkv import Status
from pdkv.agents.base import CallerStreams
from pdkv.core.links.admissions import Admissions
from pdkv.sim import Fault, inject
from pdkv.sim.transfers import CacheManager
from pdkv.tools.doctor import links
from pdkv.tools.doctor.hardware import acceptance_run, choose_steps
from pdkv.tools.doctor.library import Instance
from pdkv.tools.doctor.report import Report, this_host
from pdkv.tools.doctor.subject import Place
from tests.pump.test_gate import privileged
from tests.tools.doctor import stand_in_host
from tests.tools.doctor.planting import ON_A_CPU, assert_finds, check, refuse, wrap
from tests.tools.doctor.stand_in_host import in_this_process

GIB = 1 << 30


@pytest.fixture
def npu(monkeypatch):
    return stand_in_host.install(monkeypatch)


@pytest.mark.parametrize(
    "name",
    [
        "plain_segments",
        "expandable_segments",
        "pulls_wait_for_the_engines_stream",
        "the_pump_beside_a_loaded_task_queue",
        "the_far_end_of_a_large_allocation",
        "both_directions_at_once",
        "into_nz",
        "out_of_nz",
        "float16_to_int8",
        "bfloat16_to_int8_in_nz",
        "graphs_beside_an_agent",
        "device_memory",
        "the_memory_of_sleep_mode",
        "the_largest_registered_cache",
        "the_pin_on_hixl",
        "the_pin_on_hixl_cs",
    ],
)
def test_a_sound_host_passes_on_the_npu_s_own_lines(npu, name):
    answer = check(name)
    assert_finds(answer, "ok")
    assert answer.facts["pulls"] and "stream entered" in npu.calls


def test_the_bare_library_is_imported_once_the_device_is_open_as_in_an_engine(npu, monkeypatch):
    opened = []
    importer = types.SimpleNamespace(import_module=lambda _: opened.extend(npu.opened))
    monkeypatch.setattr("pdkv.tools.doctor.library.importlib", importer)
    Instance(Place.of("npu:1", pdkv.Settings()))
    assert opened == ["npu:1"]


# Streams


def test_a_copier_whose_stream_goes_through_the_task_queue(npu):
    npu.SyncLaunchStream = npu.Stream
    answer = check("the_pump_beside_a_loaded_task_queue")
    assert_finds(answer, "FAIL", "prompt side's task queue", "only once the queue was empty")


def test_a_copy_that_does_not_wait_for_its_stream_on_a_busy_device(npu, monkeypatch):
    def unless_busy(synchronize, stream):
        if not npu.current_stream().loaded:
            synchronize(stream)

    wrap(monkeypatch, stand_in_host.stand_in_npu.Stream, "synchronize", unless_busy)
    answer = check("the_pump_beside_a_loaded_task_queue")
    assert_finds(answer, "FAIL", "task queue loaded", "digests differed")


def test_a_task_queue_that_cannot_be_loaded_proves_nothing(npu):
    npu.queue_seconds = 0
    assert_finds(check("the_pump_beside_a_loaded_task_queue"), "warn", "TASK_QUEUE_ENABLE")


@pytest.mark.parametrize(("event", "side"), [("ready", "prompt"), ("after", "decode")])
def test_an_event_that_passes_before_the_engine_s_writes(npu, monkeypatch, event, side):
    def too_early(real, streams, name, given):
        return None if name == event else real(streams, name, given)

    wrap(monkeypatch, CallerStreams, "event", too_early)
    answer = check("pulls_wait_for_the_engines_stream")
    assert_finds(answer, "FAIL", f"behind the {side} side's queued writes", "bytes are wrong")


def test_a_library_that_leaves_no_stream_for_a_graph(npu, monkeypatch):
    def capturing(capture, graph):
        if pdkv.sim.instances():
            raise pdkv.PdkvError("207008")
        return capture(graph)

    wrap(monkeypatch, npu, "graph", capturing)
    assert_finds(check("graphs_beside_an_agent"), "FAIL", "in a capture beside a linked agent")


def test_a_graph_whose_replays_are_lost(npu, monkeypatch):
    monkeypatch.setattr(stand_in_host.Graph, "replay", lambda _: None)
    assert_finds(check("graphs_beside_an_agent"), "FAIL", "computes wrong results")


# Memory


def test_a_library_that_wraps_offsets_at_4_gib(monkeypatch):
    def wrapping(pull, manager, key, cache, src, dst, **keywords):
        units = 4 * GIB // cache.cache_desc.shape[1]
        pull(manager, key, cache, [each % units for each in src], dst, **keywords)

    wrap(monkeypatch, CacheManager, "pull_blocks", wrapping)
    assert_finds(check("the_far_end_of_a_large_allocation", ON_A_CPU), "FAIL", "direct pull")


def test_an_operator_that_wraps_at_2_to_the_32_elements(npu):
    def wrapping(name, arguments):
        if "index_select" in name:
            table = arguments[0]
            start = table.storage_offset() % 2**32
            arguments[0] = table.as_strided(table.shape, table.stride(), start)

    npu.on_launch = wrapping
    assert_finds(check("the_far_end_of_a_large_allocation"), "FAIL", "staged pull")


def test_a_library_that_does_not_take_the_staging_area_beside_50_gb(monkeypatch):
    monkeypatch.setattr("pdkv.sim.table.MAX_BYTES", 50 * 10**9)
    assert_finds(check("the_largest_registered_cache", ON_A_CPU), "FAIL", "could not register")


def test_a_large_cache_that_links_too_slowly_gives_the_remedy():
    with inject(Fault("link", delay=0.3, times=1)):
        answer = check("the_largest_registered_cache", ON_A_CPU, link_timeout=0.25)
    assert_finds(answer, "FAIL", "every byte is right", "raise link_timeout from 0.25 s")


def test_a_device_with_little_room_gets_a_smaller_allocation_or_a_reason(npu):
    npu.total_bytes = 9 * GIB
    assert_finds(check("the_far_end_of_a_large_allocation"), "ok", "across 6.0 GiB")
    assert_finds(check("the_largest_registered_cache"), "skip", "needs 49.6 GiB, and 9.0 are free")


def refuse_memory(monkeypatch, npu, kind):
    def registering(register, manager, desc, addresses, *more, **keywords):
        if npu.segment_at(addresses[0]).kind == kind:
            refuse()
        return register(manager, desc, addresses, *more, **keywords)

    wrap(monkeypatch, CacheManager, "register_blocks_cache", registering)


@pytest.mark.parametrize(
    ("kind", "name"), [("plain", "plain_segments"), ("sleep", "the_memory_of_sleep_mode")]
)
def test_a_library_that_refuses_a_kind_of_memory(npu, monkeypatch, kind, name):
    refuse_memory(monkeypatch, npu, kind)
    assert_finds(check(name), "FAIL", "could not register")


def test_later_steps_do_without_expandable_segments_that_fail(npu, monkeypatch, tmp_path):
    refuse_memory(monkeypatch, npu, "expandable")
    subject = in_this_process()
    host = this_host(subject.decode, [])
    report = Report(tmp_path / "report.json", host, host, two_hosts=False)
    findings = acceptance_run(subject, report, choose_steps("expandable_segments,into_nz"))
    assert [finding.verdict for finding in findings] == ["FAIL", "ok", "note"]
    assert report.entries["conversions"]["into_nz"]["conditions"] == {"expandable_segments": False}
    assert_finds(check("into_nz"), "FAIL", "could not register")  # as an engine would have run


def test_a_driver_without_expandable_segments_is_no_proof_of_them(npu):
    npu.memory_snapshot = list
    assert_finds(check("expandable_segments"), "skip", "no such segments")


def test_a_library_that_writes_to_the_memory_from_before_a_sleep(npu, monkeypatch):
    slept = set()

    def sleeping(sleep, allocator, **keywords):
        slept.add(npu.open_current())
        sleep(allocator, **keywords)

    def pulling(pull, *args, **keywords):
        if npu.open_current() not in slept:
            pull(*args, **keywords)

    wrap(monkeypatch, stand_in_host.CaMemAllocator, "sleep", sleeping)
    wrap(monkeypatch, CacheManager, "pull_blocks", pulling)
    assert_finds(check("the_memory_of_sleep_mode"), "FAIL", "the decode side slept and woke")


def test_a_sleep_that_frees_nothing(npu, monkeypatch):
    monkeypatch.setattr(stand_in_host.CaMemAllocator, "sleep", lambda *_, **__: None)
    assert_finds(check("the_memory_of_sleep_mode"), "warn", "freed only 0 of")


def test_sleep_mode_needs_vllm_ascend(npu, monkeypatch):
    monkeypatch.setitem(sys.modules, stand_in_host.CAMEM, None)
    assert_finds(check("the_memory_of_sleep_mode"), "skip", "vllm_ascend", "cannot be imported")


def test_a_library_that_leaks_at_each_start(npu, monkeypatch):
    def leaking(init, *args):
        npu.lost_bytes += 32 << 20
        init(*args)

    wrap(monkeypatch, pdkv.sim.LLMDataDist, "init", leaking)
    assert_finds(check("device_memory"), "FAIL", "leaves 64 MiB behind")


# Conversions


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("into_nz", "index_put_"),
        ("out_of_nz", "index_select"),
        ("float16_to_int8", "mul"),
        ("bfloat16_to_int8_in_nz", "mul"),
    ],
)
def test_a_conversion_that_goes_wrong_once_the_agents_have_started(
    npu, monkeypatch, name, operator
):
    def off_by_one(launched, arguments):
        if operator in launched:
            at = 1 if operator == "mul" else 0 if "select" in operator else 2
            arguments[at] = arguments[at].roll(1, -1) if arguments[at].dim() else arguments[at]

    def linking(link, *args):
        for stream in npu.streams:
            stream.on_launch = off_by_one
        return link(*args)

    wrap(monkeypatch, pdkv.sim.LLMDataDist, "link_clusters", linking)
    answer = check(name)
    assert answer.verdict == "FAIL" and answer.facts["pulls"][0]["wrong_bytes"], answer


# Links


def test_a_gate_that_admits_strangers(monkeypatch):
    open_gate = types.SimpleNamespace(admit=lambda hosts: None, let_go=lambda: None)
    monkeypatch.setattr("pdkv._native.Gate", lambda host, port: open_gate)
    monkeypatch.setattr(links, "_SILENCE", 30)
    assert_finds(check("the_gate_on_the_data_port", ON_A_CPU), "FAIL", "has not proved the secret")


@privileged
def test_a_gate_that_stays_open_after_a_link(monkeypatch):
    monkeypatch.setattr(Admissions, "_expire", lambda *_: None)
    monkeypatch.setattr(links, "_SHUTTING_SECONDS", 0)
    assert_finds(check("the_gate_on_the_data_port", ON_A_CPU), "FAIL", "still answers")


@pytest.mark.parametrize(
    ("code", "verdict", "words"),
    [(errno.ENOENT, "FAIL", "no gate can be set"), (errno.EPERM, "skip", "CAP_NET_ADMIN")],
)
def test_a_port_that_takes_no_gate(monkeypatch, code, verdict, words):
    def failing(host, port):
        raise OSError(code, "planted")

    monkeypatch.setattr("pdkv._native.Gate", failing)
    assert_finds(check("the_gate_on_the_data_port", ON_A_CPU), verdict, words)


def test_a_link_that_only_its_dialler_can_read(monkeypatch):
    def one_way(find, *args):
        link, ends = find(*args)
        if link.inbound:
            refuse(Status.FEATURE_NOT_ENABLED)
        return link, ends

    wrap(monkeypatch, CacheManager, "_find", one_way)
    assert_finds(check("both_directions_at_once", ON_A_CPU), "FAIL", "FEATURE_NOT_ENABLED")


@pytest.mark.parametrize("name", ["the_pin_on_hixl", "the_pin_on_hixl_cs"])
def test_a_library_that_gives_up_on_the_pin_s_call(monkeypatch, name):
    def impatient(link, instance, clusters, timeout):
        if clusters[0].remote_cluster_id:
            return link(instance, clusters, timeout)
        ((_, port),) = clusters[0].remote_ip_info_list
        socket.create_connection(("127.0.0.1", port)).close()
        return refuse(Status.TIMEOUT)

    wrap(monkeypatch, pdkv.sim.LLMDataDist, "link_clusters", impatient)
    assert_finds(check(name, ON_A_CPU), "FAIL", "waiting link call")


def test_an_engine_that_this_cann_or_this_chip_lacks_is_skipped(npu, monkeypatch):
    npu.chip = "Ascend950PR_9579"
    assert_finds(check("the_pin_on_hixl"), "skip", "only hixl_cs")
    npu.chip = "Ascend910B2"
    monkeypatch.setenv("PDKV_SIM_RELEASE", "8.5")
    assert_finds(check("the_pin_on_hixl"), "skip", "CANN 9.0")
