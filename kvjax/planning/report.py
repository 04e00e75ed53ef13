"""Where a plan's bytes go, and how many requests it holds."""

import collections
from typing import NamedTuple

from kvjax.planning.layout import PoolLayout
from kvjax.planning.plans import Plan, arena_page_bytes, states_held


class Item(NamedTuple):
    name: str
    detail: str
    num_bytes: int


def itemize(plan: Plan) -> list[Item]:
    """One device's bytes, in items that add up to `plan.total_bytes`."""
    sizes = {i: _payload(pool) - _block_scales(pool) for i, pool in plan.allocated_pools.items()}
    items = [Item(p.name, _describe(plan, i), sizes.get(i, 0)) for i, p in enumerate(plan.pools)]
    pools = plan.allocated_pools.values()
    scales = sum(_block_scales(pool) + pool.scale_bytes for pool in pools)
    padding = sum((pool.num_pages - 1) * pool.page_bytes - _payload(pool) for pool in pools)
    reserved = sum(pool.page_bytes for pool in pools) + plan.record_bytes
    rows, columns = plan.table_shape
    tables = f"{plan.num_tables} of {rows:,} x {columns:,} int32"
    return [
        *items,
        Item("scales", "", scales),
        Item("padding", "", padding),
        Item("reserved", "page 0 of each pool, and a record of steps", reserved),
        Item("table", tables + ", and the states' pages" * plan.shares_arena, plan.table_bytes),
    ]


def requests_that_fit(plan: Plan, length: int) -> int:
    """How many requests of `length` tokens can decode at once, sharing no prefix."""
    if length > plan.context_len:
        return 0
    pages: collections.Counter[int] = collections.Counter()
    for group in plan.groups:
        if stripes := plan.arenas[group.arena].stripes:
            pages[stripes.home] += states_held(plan.reuse, plan.num_draft_tokens) * stripes.span
        else:
            sizes = length, plan.max_encoder_len, plan.page_size
            pages[group.arena] += group.retention.pages_in_decode(*sizes)
    fitting = ((plan.arenas[arena].num_pages - 1) // each for arena, each in pages.items())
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
    if stripes := plan.pool_stripes[index]:
        parts[0] = f"up to {parts[0]}"
        parts.append(f"each in {stripes.span:,} pages of {plan.arenas[stripes.home].name}")
    if pool.kv_dtype != plan.kv_dtype:
        parts.append(pool.kv_dtype)
    arena = next(number for number, arena in enumerate(plan.arenas) if index in arena.pools)
    local = (g.retention for g in plan.groups if g.arena == arena and g.retention.is_local)
    parts += dict.fromkeys(f"{retention.kind} {retention.num_tokens:,}" for retention in local)
    if pool.num_groups > 1:
        parts.append(f"shared by {pool.num_groups} groups")
    return ", ".join(parts)
