import inspect
import types

import jax
import pytest

import kvjax
from kvjax.errors import PlanError, UnsupportedError
from kvjax.planning.options import PlanOptions
from kvjax.pools import device
from tests.support.specs import FULL, model

GIB = 2**30
SPEC = model(*[FULL] * 64)


def use_devices(monkeypatch, *stats, platform="gpu", kind="NVIDIA H100"):
    devices = [
        types.SimpleNamespace(
            platform=platform, device_kind=kind, process_index=0, memory_stats=lambda s=s: s
        )
        for s in stats
    ]
    monkeypatch.setattr(jax, "local_devices", lambda **_: devices)


def memory(limit, in_use):
    return {"bytes_limit": limit * GIB, "bytes_in_use": in_use * GIB}


def test_every_option_of_the_planner_can_be_given():
    assert {*inspect.signature(kvjax.plan).parameters} == {"spec", *PlanOptions.__annotations__}


def test_this_machine_gives_a_plan():
    result = kvjax.plan(SPEC)
    assert result.platform.startswith(jax.default_backend())
    assert 0 < result.total_bytes <= result.budget_bytes


def test_the_budget_is_the_least_free_memory_less_a_reserve(monkeypatch):
    use_devices(monkeypatch, memory(100, 20), memory(100, 30))
    assert kvjax.plan(SPEC).budget_bytes == (70 - 12) * GIB
    assert kvjax.plan(SPEC, mem_fraction_static=0.5).budget_bytes == (70 - 50) * GIB
    assert kvjax.plan(SPEC, "1GiB").budget_bytes == GIB


def test_a_device_without_figures_asks_for_a_budget(monkeypatch):
    use_devices(monkeypatch, None)
    with pytest.raises(PlanError, match="Give `memory`"):
        kvjax.plan(SPEC)


def test_hosts_take_the_minimum_unless_they_are_unbalanced():
    first = device.DeviceMemory(0, 100 * GIB, 50 * GIB)
    least = device.least_memory([first, device.DeviceMemory(1, 90 * GIB, 60 * GIB)])
    assert (least.total_bytes, least.free_bytes) == (90 * GIB, 50 * GIB)
    with pytest.raises(PlanError, match=r"process 1 has 89\.00 GiB.*100\.00 GiB.*process 0"):
        device.least_memory([first, device.DeviceMemory(1, 89 * GIB, 60 * GIB)])


@pytest.mark.parametrize(
    ("kind", "platform"),
    [
        ("TPU v4", "tpu-v4"),
        ("TPU v5 lite", "tpu-v5e"),
        ("TPU v5", "tpu-v5p"),
        ("TPU v6 lite", "tpu-v6e"),
        ("TPU7x", "tpu-v7x"),
    ],
)
def test_tpu_generations(monkeypatch, kind, platform):
    use_devices(monkeypatch, memory(16, 1), platform="tpu", kind=kind)
    assert kvjax.plan(SPEC).platform == platform


def test_an_unknown_tpu_is_named(monkeypatch):
    use_devices(monkeypatch, memory(16, 1), platform="tpu", kind="TPU v3")
    with pytest.raises(UnsupportedError, match="TPU v3"):
        kvjax.plan(SPEC)
