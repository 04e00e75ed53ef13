"""Where a plan's bytes go, and how many requests it holds."""

from collections.abc import Iterator
from typing import NamedTuple

from kvjax.planning.formats import payload_bytes
from kvjax.planning.layers import MHA, MLA, RecurrentState, Retention
from kvjax.planning.layout import PoolLayout
from kvjax.planning.plans import Plan
from kvjax.planning.sizing import window_pages


class Item(NamedTuple):
    name: str
    detail: str
    num_bytes: int


def itemize(plan: Plan) -> list[Item]:
    """One device's bytes, in items that add up to `plan.total_bytes`."""
    items = [
        Item(pool.name, _describe(plan, index), _payload(pool) - _block_scales(pool))
        for index, pool in enumerate(plan.pools)
    ]
    scales = sum(_block_scales(pool) + pool.scale_bytes for pool in plan.pools)
    padding = sum((pool.num_pages - 1) * pool.page_bytes - _payload(pool) for pool in plan.pools)
    reserved = sum(pool.page_bytes for pool in plan.pools) + plan.record_bytes
    rows, columns = plan.table_shape
    return [
        *items,
        Item("scales", "", scales),
        Item("padding", "", padding),
        Item("reserved", "page 0 of each pool, and a record of steps", reserved),
        Item("table", f"{plan.num_tables} of {rows:,} x {columns:,} int32", plan.table_bytes),
    ]


def requests_that_fit(plan: Plan, length: int) -> int:
    """How many requests of `length` tokens can decode at once, sharing no prefix."""
    if length > plan.context_len:
        return 0
    pages = [0] * len(plan.arenas)
    for group in plan.groups:
        pages[group.arena] += _pages_held(plan, group.retention, length)
    fitting = ((a.num_pages - 1) // each for a, each in zip(plan.arenas, pages, strict=True))
    return min(plan.max_running_requests, *fitting)


def _pages_held(plan: Plan, retention: Retention, length: int) -> int:
    """The most pages that one request holds while it decodes up to `length`."""
    if retention.kind == "state":
        return 1
    if retention.kind == "encoder":
        length = plan.max_encoder_len
    whole = -(-length // plan.page_size)
    return min(whole, window_pages(retention, plan.page_size)) if retention.is_local else whole


def _num_slots(pool: PoolLayout) -> int:
    return (pool.num_pages - 1) * pool.page_size


def _payload(pool: PoolLayout) -> int:
    return pool.num_layers * _num_slots(pool) * payload_bytes(pool.format, pool.kv_dtype)


def _block_scales(pool: PoolLayout) -> int:
    """An fp4 block is eight bytes of values and one of scale."""
    is_fp4 = pool.kv_dtype == "fp4" and not isinstance(pool.format, RecurrentState)
    return _payload(pool) // 9 if is_fp4 else 0


def _describe(plan: Plan, index: int) -> str:
    pool = plan.pools[index]
    unit = "states" if isinstance(pool.format, RecurrentState) else "tokens"
    layers = f"{pool.num_layers} layer" + "s" * (pool.num_layers > 1)
    parts = [f"{_num_slots(pool):,} {unit} x {layers}", *_format_parts(pool)]
    arena = next(number for number, arena in enumerate(plan.arenas) if index in arena.pools)
    local = (g.retention for g in plan.groups if g.arena == arena and g.retention.is_local)
    parts += dict.fromkeys(f"{retention.kind} {retention.num_tokens:,}" for retention in local)
    if pool.num_groups > 1:
        parts.append(f"shared by {pool.num_groups} groups")
    return ", ".join(parts)


def _format_parts(pool: PoolLayout) -> Iterator[str]:
    format = pool.format
    if isinstance(format, MHA):
        yield f"{format.num_kv_heads} x ({format.head_dim} + {format.v_head_dim})"
        if format.heavy_channel_num:
            yield "labels"
    elif isinstance(format, MLA):
        yield f"latent {format.kv_lora_rank} + {format.qk_rope_head_dim}"
        if format.index_head_dim:
            yield "index keys"
