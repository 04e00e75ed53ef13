"""Which stored rows each of a step's queries sees, as the kernels are told it."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import RaggedBatch
from kvjax.pallas.checks import as_floats
from kvjax.planning.limits import check_int
from kvjax.pools.checks import is_traced
from kvjax.pools.layer_io import Site
from kvjax.pools.sharding import num_shards


def attends_within_images(site: Site) -> bool:
    """Whether the step has an image, and the layer attends both ways inside it."""
    return site.batch.span_ends is not None and layer_setting(site, "bidirectional_images")


def layer_setting(site: Site, name: str) -> Any:
    """A field of the layer's `LayerSpec`. A traced layer's must be that of its whole group."""
    plan, place, layers = site.plan, site.place, [site.place.layer]
    if is_traced(place.index):
        routes = enumerate(each.get(place.role) for each in plan.routes)
        layers = [i for i, at in routes if at and (at.group, at.pool) == (place.group, place.pool)]
    values = {getattr(plan.layers[layer], name) for layer in layers}
    if len(values) > 1:
        raise InvalidArgumentError(
            f"The layers {layers} differ in {name}, so attend needs the layer as a Python int."
        )
    return values.pop()


def ragged_batch(site: Site, causal: bool, sees_images: bool) -> RaggedBatch:
    """One device's batch as the kernels take it."""
    batch, retention = site.batch, site.plan.groups[site.place.group].retention
    assert site.table is not None
    if (size := site.pool.layout.tokens_per_row) > 1:
        # A token sees the rows that end with it or before, so each passes for a sequence in decode.
        seq, starts = batch.seq_indices, jnp.arange(site.num_tokens + 1, dtype=jnp.int32)
        lens = jnp.where(seq < 0, 0, (batch.positions + 1) // size)
        starts = jnp.minimum(starts, batch.query_start_loc[-1])
        return RaggedBatch(site.table.req_to_token, batch.rows[seq], lens, starts, 1)
    kv_lens = batch.encoder_lens if retention.is_encoder else batch.seq_lens
    assert kv_lens is not None
    shared = batch.shared if retention.is_full else None
    is_tree = batch.tree_mask is not None and causal
    return RaggedBatch(
        site.table.req_to_token,
        batch.rows,
        kv_lens,
        batch.query_start_loc,
        batch.bucket.max_query_len,
        shared_len=None if shared is None else shared[:, 0],
        shared_group=None if shared is None else shared[:, 1],
        tree_mask=batch.tree_mask if is_tree else None,
        q_positions=batch.positions if is_tree else None,
        span_ends=batch.span_ends if sees_images else None,
    )


def as_heads(site: Site, name: str, q: ArrayLike) -> Array:
    queries = as_floats(name, q, (site.num_tokens, None, None))
    tp = num_shards(site.placement)[1]
    if queries.shape[1] % tp:
        raise InvalidArgumentError(
            f"The {queries.shape[1]} heads of {name} do not divide among tp={tp} devices."
        )
    return queries


def visibility(site: Site, causal: bool, window: int | None) -> dict[str, Any]:
    """Which keys a query sees, and in what order, by the plan and the caller's wishes."""
    retention = site.plan.groups[site.place.group].retention
    if window is not None:
        window = check_int("window", window, 1)
    if retention.window is not None:
        if window is not None and window > retention.window:
            raise InvalidArgumentError(
                f"Layer {site.place.layer} keeps only {retention.window} tokens, so it cannot "
                f"attend to window={window}."
            )
        window = window or retention.window
    return {
        "causal": causal and not retention.is_encoder and site.pool.layout.tokens_per_row == 1,
        "window": window,
        "chunk": retention.chunk,
        "batch_invariant": site.plan.batch_invariant,
    }
