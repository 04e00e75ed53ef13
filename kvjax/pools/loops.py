"""Going from one decode step to the next on the device."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.manager.loops import NOT_RUN
from kvjax.pallas.checks import as_indices, as_mask
from kvjax.pools.batch import Batch
from kvjax.pools.begin import Tables, decode_slots
from kvjax.pools.cache import KVCache
from kvjax.pools.checks import check_type
from kvjax.pools.sharding import PER_REPLICA, run_sharded
from kvjax.pools.table import ReqToTokenPool


def advance(
    cache: KVCache, batch: Batch, token_ids: ArrayLike, *, stop: ArrayLike | None = None
) -> Batch:
    """The batch of a loop's next step. Call it after every step, the last one too.

    A sequence that has stopped, or has used its reserved steps, is padding from then on: it keeps
    its place, writes nothing and gives zeros. So a loop may turn more often than was reserved.

    Args:
        batch: from `begin` on a step of `CacheManager.prepare_loop`, or from this function.
        token_ids: `[B]`, what each sequence has just sampled. They are added to `batch.sampled`.
        stop: `[B]`, true where that token is the sequence's last.
    """
    check_type("cache", cache, KVCache, "KVCache.create")
    check_type("batch", batch, Batch, "cache.begin")
    if batch.steps_left is None:
        raise InvalidArgumentError("advance needs a step from manager.prepare_loop.")
    shape, page_size = batch.rows.shape, cache.plan.page_size
    ids = jnp.asarray(as_indices("token_ids", token_ids, shape))
    stops = jnp.zeros(shape, bool) if stop is None else jnp.asarray(as_mask("stop", stop, shape))

    def local(tables: Tables, batch: Batch, ids: Array, stops: Array) -> Batch:
        assert batch.steps_left is not None
        assert batch.sampled is not None
        steps_left = jnp.where(stops, 0, jnp.maximum(batch.steps_left - 1, 0))
        goes_on, positions = steps_left > 0, jnp.where(steps_left > 0, batch.seq_lens, 0)

        # A negative id must not pass for a step that did not run. `commit` refuses it.
        noted = jnp.where(ids < 0, NOT_RUN - 1, ids)
        is_open = batch.sampled == NOT_RUN
        is_next = is_open & (is_open.cumsum(axis=1) == 1) & batch.running[:, None]

        def next_slots(table: ReqToTokenPool | None, slots: Array | None) -> Array | None:
            if table is None or slots is None:
                return None
            return decode_slots(table, batch.rows, positions, goes_on, page_size)

        def in_place(slots: Array) -> Array:
            return jnp.where(goes_on[:, None], slots[:, [1, 1]], 0)

        return dataclasses.replace(
            batch,
            token_ids=jnp.where(goes_on, ids, 0),
            positions=positions,
            seq_indices=jnp.where(goes_on, batch.seq_indices, -1),
            seq_lens=jnp.where(goes_on, positions + 1, 0),
            slots=tuple(map(next_slots, tables, batch.slots)),
            state_slots=jax.tree.map(in_place, batch.state_slots),
            encoder_writes=jax.tree.map(jnp.zeros_like, batch.encoder_writes),
            encoder_lens=jax.tree.map(lambda x: jnp.where(goes_on, x, 0), batch.encoder_lens),
            steps_left=steps_left,
            sampled=jnp.where(is_next, noted[:, None], batch.sampled),
        )

    with jax.named_scope("kvjax.advance"):
        arguments = cache.tables, batch, ids, stops
        return run_sharded(local, cache.placement, arguments, PER_REPLICA, PER_REPLICA)
