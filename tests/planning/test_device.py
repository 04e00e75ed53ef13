import functools
import inspect
import types

import jax
import pytest

import kvjax
from kvjax.errors import PlanError, UnsupportedError
from kvjax.planning.options import PlanOptions
from kvjax.pools import cuda_driver, device
from tests.support.specs import FULL, model

GIB = 2**30
SPEC = model(*[FULL] * 64)


class Driver:
    """Stands in for libcuda, with these GiB unclaimed on each card."""

    def __init__(self, *unclaimed):
        self.unclaimed, self.stack = unclaimed, []

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal
        return ordinal >= len(self.unclaimed)

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = device.value + 1

    def cuCtxPushCurrent_v2(self, context):
        self.stack.append(context.value - 1)

    def cuCtxPopCurrent_v2(self, _):
        self.stack.pop()

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value = self.unclaimed[self.stack[-1]] * GIB


def use_devices(monkeypatch, *stats, platform="gpu", kind="NVIDIA H100", unclaimed=()):
    monkeypatch.setattr(cuda_driver, "_driver", functools.cache(lambda: Driver(*unclaimed)))
    devices = [
        types.SimpleNamespace(
            platform=platform,
            device_kind=kind,
            process_index=0,
            local_hardware_id=i,
            memory_stats=lambda s=s: s,
        )
        for i, s in enumerate(stats)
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


def test_a_budget_that_is_read_from_a_gpu_keeps_room_for_the_tiers(monkeypatch):
    use_devices(monkeypatch, memory(100, 24))
    default, without = kvjax.plan(SPEC), kvjax.plan(SPEC, staging_memory=0)
    assert (default.budget_bytes, default.staging_bytes) == (64 * GIB, 4 * GIB)
    assert default.total_bytes <= 60 * GIB < without.total_bytes
    assert default.total_bytes == kvjax.plan(SPEC, "60GiB").total_bytes
    for options in {"memory": "1GiB"}, {"reuse": False}, {"platform": "tpu-v6e"}:
        assert kvjax.plan(SPEC, **options).staging_bytes is None


def test_staging_that_leaves_no_room_is_named():
    with pytest.raises(PlanError, match=r"beside 2\.00 GiB of staging.*is 1\.00 GiB.*staging_mem"):
        kvjax.plan(SPEC, "1GiB", staging_memory="2GiB")


@pytest.mark.parametrize("bad", [-1, "much", False])
def test_a_bad_size_of_staging_is_refused(bad):
    with pytest.raises(kvjax.InvalidArgumentError, match="staging_memory"):
        kvjax.plan(SPEC, "1GiB", staging_memory=bad)


@pytest.mark.parametrize(
    ("pool", "unclaimed", "budget"),
    [(100, 1, 80 - 12), (25, 200, 80 - 12), (25, 25, 30 - 6)],
    ids=["preallocated", "growing on an empty card", "growing beside torch"],
)
def test_the_budget_counts_what_others_hold(monkeypatch, pool, unclaimed, budget):
    use_devices(monkeypatch, memory(100, 20) | {"pool_bytes": pool * GIB}, unclaimed=[unclaimed])
    assert kvjax.plan(SPEC).budget_bytes == budget * GIB


def test_a_card_that_another_program_fills_is_named(monkeypatch):
    use_devices(monkeypatch, memory(100, 0), memory(100, 0), unclaimed=[120, 10])
    with pytest.raises(PlanError, match=r"10\.00 GiB.*Another program"):
        kvjax.plan(SPEC)


def test_on_cpu_the_budget_follows_the_available_ram(monkeypatch):
    use_devices(monkeypatch, None, platform="cpu")
    monkeypatch.setattr(device, "available_ram", lambda: 4 * GIB)
    assert kvjax.plan(SPEC, mem_fraction_static=1).budget_bytes == GIB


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
        ("TPU8i", "tpu-v8i"),
    ],
)
def test_tpu_generations(monkeypatch, kind, platform):
    use_devices(monkeypatch, memory(16, 1), platform="tpu", kind=kind)
    assert kvjax.plan(SPEC).platform == platform


def test_an_unknown_tpu_is_named(monkeypatch):
    use_devices(monkeypatch, memory(16, 1), platform="tpu", kind="TPU v3")
    with pytest.raises(UnsupportedError, match="TPU v3"):
        kvjax.plan(SPEC)
