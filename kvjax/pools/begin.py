"""Applies a step's changes on one device, and works out where its tokens go."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from kvjax.manager.inputs import StepFields, StepInputs
from kvjax.manager.loops import NOT_RUN
from kvjax.pallas.ragged import find_segments
from kvjax.planning.buckets import Bucket
from kvjax.planning.plans import Plan
from kvjax.planning.retention import Retention
from kvjax.pools import records
from kvjax.pools.base import Pool
from kvjax.pools.batch import Batch, draft_ancestry
from kvjax.pools.table import ReqToTokenPool

Tables = tuple[ReqToTokenPool | None, ...]


def begin_step(
    plan: Plan, pools: tuple[Pool, ...], tables: Tables, record: Array, inputs: StepInputs
) -> tuple[tuple[Pool, ...], Tables, Array, Batch]:
    fields = dataclasses.replace(inputs, packed=inputs.packed.reshape(-1)).unpack()
    record, is_repeat = records.begin(record, fields)
    # A step overwrites the sources of its own moves, so one that runs again must not move again.
    copies, moves = (jnp.where(is_repeat, 0, pairs) for pairs in (fields.copies, fields.moves))
    new_pools, new_tables = list(pools), list(tables)
    states = [index for index, group in enumerate(plan.groups) if group.retention.is_state]
    for group, changed in zip(states, fields.slot_pages, strict=True):
        if (table := tables[group]) is not None:
            slots = jnp.where(changed[:, 0] > 0, changed[:, 0], -1)
            new_tables[group] = table.write(slots, changed[:, 1 : 1 + table.max_context_len])
    with_tables = [(g, table) for g, table in enumerate(tables) if table and g not in states]
    for number, (group, table) in enumerate(with_tables):
        new_tables[group] = table.write_cache_indices(
            fields.entries[number],
            fields.rows,
            fields.entry_starts[number],
            fields.entry_counts[number],
        )
    # A page that one group copies from may be another's target only after it was freed, so
    # groups that share an arena go together, and all their reads come first.
    for arena_index, arena in enumerate(plan.arenas):
        groups = [plan.groups[group] for group, _ in with_tables]
        numbers = [number for number, group in enumerate(groups) if group.arena == arena_index]
        for index in arena.pools if numbers else ():
            pool = new_pools[index].move_pages(*_targets_and_sources(copies, numbers))
            new_pools[index] = pool.move_kv_cache(*_targets_and_sources(moves, numbers))
    batch = describe_step(plan, tuple(new_tables), record, fields, inputs.bucket)
    return tuple(new_pools), tuple(new_tables), record, batch


def _targets_and_sources(pairs: Array, numbers: list[int]) -> tuple[Array, Array]:
    sources, targets = jnp.concatenate([pairs[number] for number in numbers], axis=1)
    return jnp.where(targets > 0, targets, -1), sources


def describe_step(
    plan: Plan, tables: Tables, record: Array, fields: StepFields, bucket: Bucket
) -> Batch:
    """For a step whose changes are in `tables` and `record` already."""
    if bucket.is_decode:
        real = fields.query_lens > 0
        seq, indices = jnp.arange(bucket.num_seqs, dtype=jnp.int32), fields.seq_lens - 1
    else:
        seq, offset, real = find_segments(fields.query_lens, bucket.num_tokens)
        indices = (fields.seq_lens - fields.query_lens)[seq] + offset
    seq, indices = jnp.where(real, seq, -1), jnp.where(real, indices, 0)
    positions, tree_mask = indices, None
    if bucket.has_trees:
        positions, tree_mask = draft_ancestry(fields, seq, indices)

    def token_slots(table: ReqToTokenPool) -> Array:
        if bucket.is_decode:
            return decode_slots(table, fields.rows, indices, real, plan.page_size)
        return _slots(table, fields.rows[seq], indices, real, plan.page_size)

    is_loop = bucket.num_steps > 1
    no_ids = jnp.full_like(fields.rows, NOT_RUN, shape=(bucket.num_seqs, bucket.num_steps))
    retentions = [group.retention for group in plan.groups]
    return Batch(
        token_ids=fields.token_ids,
        positions=positions,
        seq_indices=seq,
        seq_lens=fields.seq_lens,
        query_start_loc=jnp.pad(jnp.cumsum(fields.query_lens), (1, 0)),
        rows=fields.rows,
        slots=tuple(
            token_slots(table) if table is not None and retention.is_paged else None
            for table, retention in zip(tables, retentions, strict=True)
        ),
        state_slots=_by_group(retentions, fields.state_slots.swapaxes(1, 2)),
        checkpoint_lens=fields.checkpoint_lens,
        checkpoint_slots=_by_group(retentions, fields.checkpoint_slots),
        draft_slots=_by_group(retentions, fields.draft_slots),
        draft_lens=fields.draft_lens if bucket.num_drafts else jnp.zeros_like(fields.rows),
        draft_parents=fields.draft_parents if bucket.has_trees else None,
        tree_mask=tree_mask,
        encoder_lens=fields.encoder_lens if bucket.has_encoder else None,
        encoder_writes=fields.encoder_writes > 0 if bucket.has_encoder else None,
        span_ends=fields.span_ends if bucket.kind == "image" else None,
        shared=fields.shared.T if bucket.shares_prefixes else None,
        steps_left=fields.num_steps if is_loop else None,
        sampled=no_ids if is_loop else None,
        counts=fields.counts,
        stamp=fields.stamp,
        in_step=records.has_begun(record, fields.stamp),
        bucket=bucket,
    )


def _by_group(retentions: list[Retention], by_state_group: Array) -> tuple[Array | None, ...]:
    rows = iter(by_state_group)
    return tuple(next(rows) if retention.is_state else None for retention in retentions)


def encoder_slots(table: ReqToTokenPool, batch: Batch, page_size: int, num_tokens: int) -> Array:
    """The slots of the encoder outputs that this step stores, laid end to end."""
    assert batch.encoder_lens is not None
    assert batch.encoder_writes is not None
    counts = jnp.where(batch.encoder_writes, batch.encoder_lens, 0)
    seq, index, real = find_segments(counts, num_tokens)
    return _slots(table, batch.rows[seq], index, real, page_size)


def decode_slots(
    table: ReqToTokenPool, rows: Array, positions: Array, real: Array, page_size: int
) -> Array:
    """The slot of one position in each of `rows`, or -1 where that is not `real`."""
    column, offset = jnp.divmod(positions, page_size)
    return jnp.where(real, table.get_last_loc(rows, column + 1) * page_size + offset, -1)


def _slots(
    table: ReqToTokenPool, rows: Array, positions: Array, real: Array, page_size: int
) -> Array:
    """Likewise where `rows` repeat."""
    column, offset = jnp.divmod(positions, page_size)
    page = table.req_to_token.at[rows, column].get(mode="clip")
    return jnp.where(real, page * page_size + offset, -1)
