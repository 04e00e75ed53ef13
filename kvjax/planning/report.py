"""Where a plan's bytes go, and how many requests it holds."""

from typing import NamedTuple

from kvjax.planning.layout import PoolLayout
from kvjax.planning.plans import Plan, arena_page_bytes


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
        pages[group.arena] += group.retention.pages_in_decode(
            length, plan.max_encoder_len, plan.page_size
        )
    fitting = ((a.num_pages - 1) // each for a, each in zip(plan.arenas, pages, strict=True))
    return min(plan.max_running_requests, *fitting)


def request_bytes(plan: Plan, length: int) -> int:
    """What one request of `length` tokens keeps: its KV, its last windows and one state."""
    sizes = length, plan.max_encoder_len, plan.page_size
    return sum(
        group.retention.pages_in_decode(*sizes) * arena_page_bytes(plan, group.arena)
        for group in plan.groups
    )


def _num_slots(pool: PoolLayout) -> int:
    return (pool.num_pages - 1) * pool.page_size


def _payload(pool: PoolLayout) -> int:
    return pool.num_layers * _num_slots(pool) * pool.row_bytes


def _block_scales(pool: PoolLayout) -> int:
    return pool.num_layers * _num_slots(pool) * pool.row_scale_bytes


def _describe(plan: Plan, index: int) -> str:
    pool = plan.pools[index]
    unit = "states" if pool.format.is_state else "tokens"
    unit = f"rows of {pool.tokens_per_row} tokens" if pool.tokens_per_row > 1 else unit
    layers = f"{pool.num_layers} layer" + "s" * (pool.num_layers > 1)
    parts = [f"{_num_slots(pool):,} {unit} x {layers}", *pool.format.describe()]
    if pool.kv_dtype != plan.kv_dtype:
        parts.append(pool.kv_dtype)
    arena = next(number for number, arena in enumerate(plan.arenas) if index in arena.pools)
    local = (g.retention for g in plan.groups if g.arena == arena and g.retention.is_local)
    parts += dict.fromkeys(f"{retention.kind} {retention.num_tokens:,}" for retention in local)
    if pool.num_groups > 1:
        parts.append(f"shared by {pool.num_groups} groups")
    return ", ".join(parts)
