"""`kvjax.plan`: the planner, with the platform and free memory read from the devices."""

import logging
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from kvjax import planning
from kvjax.errors import PlanError, UnsupportedError
from kvjax.planning import ModelSpec, Plan
from kvjax.planning.options import PlanOptions
from kvjax.planning.ram import available_ram
from kvjax.planning.sizes import format_bytes
from kvjax.pools.cuda_driver import Context

_log = logging.getLogger("kvjax.plan")

DEFAULT_MEM_FRACTION = 0.88
STAGING_SHARE = 16
"""Of a budget that is read from a GPU, one part in this many is kept for the tiers' copies."""
MIN_BALANCE = 0.9
"""The least that one device may offer, as a share of the most that any offers."""
CPU_SHARE = 4
MAX_CPU_BYTES = 2 * 2**30
"""On CPU the default budget is one part in `CPU_SHARE` of the available RAM, up to this much."""

_TPU_KINDS = {
    "v4": "tpu-v4",
    "v5 lite": "tpu-v5e",
    "v5e": "tpu-v5e",
    "v5": "tpu-v5p",
    "v6": "tpu-v6e",
    "7": "tpu-v7x",
    "8i": "tpu-v8i",
}


class DeviceMemory(NamedTuple):
    process: int
    total_bytes: int
    free_bytes: int


def plan(
    spec: ModelSpec,
    memory: int | str | None = None,
    *,
    page_size: int | None = None,
    kv_dtype: Any = "bf16",
    max_running_requests: int | None = None,
    max_total_tokens: int | None = None,
    context_len: int | None = None,
    platform: str | None = None,
    mem_fraction_static: float | None = None,
    total_memory: int | str | None = None,
    staging_memory: int | str | None = None,
    max_step_tokens: int | None = None,
    max_decode_steps: int = 1,
    request_len: int | None = None,
    reuse: bool = True,
    tp: int = 1,
    dp: int = 1,
    pp: int = 1,
    pp_rank: int = 0,
    swa_full_tokens_ratio: float | None = None,
    max_window_tokens: int | None = None,
    mamba_full_memory_ratio: float | None = None,
    max_mamba_cache_size: int | None = None,
    states_per_request: int | None = None,
    fixed_state_pool: bool = False,
    checkpoints_in_step: bool = False,
    batch_invariant: bool = False,
    max_encoder_len: int | None = None,
    max_encoder_tokens: int | None = None,
    num_draft_tokens: int = 0,
    draft: ModelSpec | Literal["mtp"] | None = None,
    pair_keys: bool | None = None,
    disaggregated_decode: bool = False,
    heavy_channel_num: int = 0,
    nsa_packed_rows: bool | None = None,
    nsa_fp8_index: bool | None = None,
) -> Plan:
    """Plan a cache for `spec`. `KVCache.create` then allocates exactly `total_bytes` per device.

    Args:
        memory: The budget per device, such as "60GiB". With neither this nor `max_total_tokens`,
            it is what is free on the fullest device, after what torch and other programs hold and
            a reserve for activations, so load the weights first. Under `jax.distributed`, every
            process must then make this call.
        page_size: Tokens per page. By default 16, or more where a compressed row needs it.
        kv_dtype: float32, float16, bf16, fp8_e4m3, fp8_e5m2, fp4, or "auto" for what the
            checkpoint declares, and otherwise the weights' type.
        max_running_requests: Rows of the request table. Recurrent state can lower it.
        max_total_tokens: A cap on the tokens that full-attention layers hold.
        context_len: The longest sequence; by default the model's.
        platform: "cpu", "gpu", or a TPU generation such as "tpu-v6e"; by default JAX's. Any
            platform's plan can be allocated on CPU.
        mem_fraction_static: The share of `total_memory` that weights and cache may fill.
        total_memory: The free memory before the weights were loaded.
        staging_memory: The part of the budget that is kept for `Tiers`, whose copies then run
            beside the steps on an NVIDIA card. By default 1/16 of a budget that is read from the
            card, and otherwise only what the cache leaves. Give 0 if there will be no tiers.
        max_step_tokens: The most tokens in one step; by default all that the pools hold.
        request_len: The usual length of a request, from which window and state groups are sized.
        reuse: Whether to leave room for the windows and states of cached prefixes.
        tp: Devices that split the heads of one replica.
        dp: Data-parallel replicas.
        pp: Pipeline stages; `pp_rank` selects the one to plan for.
        swa_full_tokens_ratio: Window tokens per full-attention token, or give
            `max_window_tokens` for each window group.
        mamba_full_memory_ratio: Bytes of state per byte of KV, or give `max_mamba_cache_size`
            states over all replicas.
        states_per_request: States set aside for each running request: 3, or 1 without reuse.
        fixed_state_pool: Give recurrent states arrays of their own, as each of the three options
            above does. By default they take pages from KV's arena where that suits them.
        checkpoints_in_step: Cache states from the middle of a prefill step. Every recurrent layer
            must then run on `causal_conv`, `gated_delta` and `ssd`.
        batch_invariant: Attention gives a token the same bits whatever else is in its step, and
            however its prompt was chunked or reused.
        max_encoder_len: The longest encoder output; `max_encoder_tokens` is room for all of them.
        num_draft_tokens: The most drafts per sequence in a step.
        draft: A draft model whose KV shares the target's pages, or "mtp" for the model's own.
        pair_keys: Whether KV depends on the next token, as EAGLE's does; by default, with a draft.
        disaggregated_decode: Add rows and states for requests whose KV is still arriving.
        heavy_channel_num: Label channels per head, for double sparsity.
        nsa_packed_rows: False stores NSA's fp8 rows plain, without block scales.
        nsa_fp8_index: False stores NSA's index keys unquantised.

    Raises:
        PlanError: Nothing fits. The message gives the shortfall and what to change.
    """
    options = {name: value for name, value in locals().items() if name != "spec"}
    if platform is None:
        options["platform"] = device_platform()
    if memory is None and (max_total_tokens is None or mem_fraction_static is not None):
        found = least_memory(_gather(_local_memory()))
        options["memory"] = found.free_bytes
        options["total_memory"] = found.total_bytes if total_memory is None else total_memory
        if mem_fraction_static is None:
            options["mem_fraction_static"] = DEFAULT_MEM_FRACTION
        if staging_memory is None:
            options["staging_memory"] = _default_staging(PlanOptions.parse(options, spec))
    result = planning.plan(spec, **options)
    _log.info("%r", result)
    return result


def _default_staging(options: PlanOptions) -> int | None:
    if options.platform != "gpu" or not options.reuse:  # Without reuse there can be no tiers.
        return None
    return max(0, options.budget_bytes or 0) // STAGING_SHARE


def device_platform() -> str:
    """The platform of JAX's default device."""
    device = _local_devices()[0]
    if device.platform != "tpu":
        return str(device.platform)
    for mark, platform in _TPU_KINDS.items():
        if mark in device.device_kind.lower():
            return platform
    raise UnsupportedError(
        f"kvjax does not know the TPU {device.device_kind!r}. Name the nearest with `platform`."
    )


def least_memory(devices: Sequence[DeviceMemory]) -> DeviceMemory:
    """The memory that every device has. Devices that differ much point to a fault, so it raises."""
    least = min(devices, key=lambda device: device.total_bytes)
    most = max(devices, key=lambda device: device.total_bytes)
    if least.total_bytes < MIN_BALANCE * most.total_bytes:
        raise PlanError(
            f"Device memory is unbalanced: a device of process {least.process} has "
            f"{format_bytes(least.total_bytes)}, under {MIN_BALANCE:.0%} of the "
            f"{format_bytes(most.total_bytes)} on one of process {most.process}. Another program "
            "may be using it. Stop that, or give `memory` explicitly."
        )
    return least._replace(free_bytes=min(device.free_bytes for device in devices))


def _local_devices() -> list[Any]:
    import jax  # Only here, so that planning for a named platform and budget starts no back end.

    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return list(jax.local_devices(backend=getattr(default, "platform", default)))


def _local_memory() -> list[DeviceMemory]:
    devices = _local_devices()
    found = []
    for device in devices:
        if device.platform == "cpu":
            share = min(available_ram() // CPU_SHARE, MAX_CPU_BYTES) // len(devices)
            found.append(DeviceMemory(device.process_index, share, share))
            continue
        stats = device.memory_stats() or {}
        if not stats.get("bytes_limit"):
            raise PlanError(f"{device} does not report its memory. Give `memory` explicitly.")
        total, in_use = stats["bytes_limit"], stats["bytes_in_use"]
        if (unclaimed := _unclaimed_bytes(device)) is not None:
            # JAX's limit is only a wish: it can add to its pool just what no one else holds.
            total = min(total, max(stats.get("pool_bytes", 0), in_use) + unclaimed)
        found.append(DeviceMemory(device.process_index, total, total - in_use))
    return found


def _unclaimed_bytes(device: Any) -> int | None:
    """What neither JAX, torch nor another program holds of an NVIDIA card. None for others."""
    try:
        return Context(device.local_hardware_id).free_bytes() if device.platform == "gpu" else None
    except (OSError, MemoryError):
        return None


def _gather(local: list[DeviceMemory]) -> list[DeviceMemory]:
    """Every process's extremes, the same on all of them, so that all plan or raise alike."""
    import jax
    from jax.experimental import multihost_utils

    if jax.process_count() == 1:
        return local
    totals = [device.total_bytes for device in local]
    figures = [min(totals), max(totals), min(device.free_bytes for device in local)]
    # As pairs of uint32, since JAX would narrow int64.
    words = multihost_utils.process_allgather(np.array(figures, np.int64).view(np.uint32))
    rows = np.ascontiguousarray(words).view(np.int64).tolist()
    return [
        DeviceMemory(process, total, free)
        for process, (low, high, free) in enumerate(rows)
        for total in (low, high)
    ]
