import time

import numpy as np
import pytest

from pdkv import Status, sim
from tests.sim.nodes import fails_with, free_port

KIB = 1024


@pytest.mark.parametrize(
    ("profile", "nbytes", "rate"),
    [
        ("a2-roce", 32 * KIB, 1.30),
        ("a2-roce", 1024 * KIB, 24.0),
        ("a2-roce", 2**30, 24.1),
        ("a2-roce", 4 * KIB, 0.70 / 4),
        ("a2-hccs", 256 * KIB, 22.0),
        ("a3-roce-hixl_cs", 16 * KIB, 17.8),
        ("a3-hccs", 32 * KIB, 30.1),
        ("a3-hccs-two-hosts", 32 * KIB, 10.1),
        ("a3-hccs-two-hosts", 2048 * KIB, 117.5),
    ],
)
def test_a_read_costs_what_was_published(profile, nbytes, rate):
    assert nbytes / sim.modelled_seconds(profile, nbytes) / 1e9 == pytest.approx(rate)


@pytest.mark.parametrize("profile", sim.PROFILES)
def test_times_between_the_published_sizes_are_interpolated(profile):
    low, middle, high = (sim.modelled_seconds(profile, n * KIB) for n in (512, 768, 1024))
    assert middle == pytest.approx((low + high) / 2)


def test_each_merged_read_is_charged_and_waited_for(monkeypatch, node):
    monkeypatch.setenv("PDKV_SIM_PROFILE", "a2-roce")
    shape = (4, 600, 1024)
    source, reader = node(source=True, shape=shape), node(shape=shape)
    reader.link(source)
    started = time.monotonic()
    reader.pull(source, [*range(100), *range(599, 99, -1)], range(600), label="probe")
    elapsed = time.monotonic() - started
    long, short = (sim.modelled_seconds("a2-roce", n * KIB) for n in (100, 1))
    assert reader.info.modelled_seconds == pytest.approx(4 * (long + 500 * short))
    assert elapsed >= reader.info.modelled_seconds
    assert (reader.info.profile, reader.info.reads) == ("a2-roce", 4 * 501)


@pytest.mark.parametrize(
    ("profile", "between_hosts"),
    [
        ("a2-hccs", "a2-roce"),
        ("a2-hccs-hixl_cs", "a2-roce-hixl_cs"),
        ("a3-hccs", "a3-hccs-two-hosts"),
        ("a3-hccs-hixl_cs", "a3-hccs-two-hosts"),
        ("a3-hccs-two-hosts", "a3-hccs-two-hosts"),
        ("a3-roce", "a3-roce"),
    ],
)
def test_a_link_to_another_host_is_charged_the_rates_between_hosts(
    monkeypatch, node, profile, between_hosts
):
    monkeypatch.setenv("PDKV_SIM_PROFILE", profile)
    port = free_port()
    far = node(source=True, at=(7, port), listen_ip_info=f"127.0.0.2:{port}")
    near, reader = node(source=True), node()
    assert reader.link(near) + reader.link(far, host="127.0.0.2") == [Status.SUCCESS] * 2

    reader.pull(near, [0], [0])
    to_near = reader.info.modelled_seconds
    reader.pull(far, [0], [0])
    to_far = reader.info.modelled_seconds - to_near
    assert to_near == pytest.approx(4 * sim.modelled_seconds(profile, KIB))
    assert to_far == pytest.approx(4 * sim.modelled_seconds(between_hosts, KIB))


def test_a_call_that_the_model_cannot_finish_times_out(monkeypatch, node):
    monkeypatch.setenv("PDKV_SIM_PROFILE", "a2-roce")
    shape = (4, 2000, 8)
    source, reader = node(source=True, shape=shape), node(shape=shape, sync_kv_timeout=50)
    reader.link(source)
    with fails_with(Status.TIMEOUT, "modelled link needs 0.187 s"):
        reader.pull(source, range(1999, -1, -1), range(2000))
    assert np.count_nonzero(reader.bytes) / reader.bytes.size == pytest.approx(50 / 187, abs=0.01)
