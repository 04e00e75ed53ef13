"""Hands a TPU cache to JAX's own attention kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import UnsupportedError
from kvjax.pallas.padding import LANES
from kvjax.pools import storage
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache, find_site
from kvjax.pools.layer_io import Site
from kvjax.pools.visibility import attends_within_images


class RaggedInputs(NamedTuple):
    """The arguments that `ragged_paged_attention` takes after the queries, under its names."""

    kv_pages: Array
    """`[pages of all layers, P, 2H, 128]`: the pool itself, with K and V alternating."""
    kv_lens: Array
    page_indices: Array
    """`[B, columns]`, pointing into the layer's part of `kv_pages`."""
    cu_q_lens: Array
    num_seqs: Array


def ragged_paged_attention_inputs(
    cache: KVCache, layer: ArrayLike, batch: Batch, *, group: str | int | None = None
) -> RaggedInputs:
    """One layer as `jax.experimental.pallas.ops.tpu.ragged_paged_attention` takes it.

    Under `jit` the pool is not copied. It must have been planned for a TPU, with heads of size 128.
    A layer's window and fp8 scales are for you to pass to the kernel. With a mesh, call this inside
    `shard_map`, as the kernel needs too.
    """
    site = find_site(cache, "attention", layer, batch, group)
    if reason := _obstacle(site):
        raise UnsupportedError(
            f"JAX's ragged_paged_attention cannot read this layer: {reason}. Use kvjax.attend."
        )
    pool, table = site.pool, site.table
    assert table is not None
    with jax.named_scope("kvjax.ragged_paged_attention_inputs"):
        return RaggedInputs(
            jax.lax.collapse(pool.buffers[0], 2, 4),
            batch.seq_lens,
            table.req_to_token[batch.rows] + site.layer.page_offset,
            batch.query_start_loc,
            jnp.reshape(batch.num_seqs, 1),
        )


def _obstacle(site: Site) -> str | None:
    layout = site.pool.layout
    if layout.heads.is_latent or layout.kernel_dtype in (None, "float16"):
        return "it needs keys and values by head, in float32, bf16 or fp8"
    pages = storage.kv_pages(layout, site.pool.buffers)
    if pages.layout != "packed":
        return f"the cache was planned for {layout.platform!r}, not for a TPU"
    if (pages.head_dim, pages.v_head_dim) != (LANES, LANES):
        return f"it needs heads of size {LANES}, not {pages.head_dim} and {pages.v_head_dim}"
    rows = 2 * pages.num_kv_heads
    if rows % pages.pack or (rows not in (2, 4, 8) and rows % 16):
        return (
            f"{pages.num_kv_heads} KV heads of {layout.kv_dtype} on a device do not fill its tiles"
        )
    if site.plan.groups[site.place.group].retention.chunk is not None:
        return "it has no chunked attention"
    if attends_within_images(site):
        return "it cannot attend both ways inside an image"
    return None if site.batch.tree_mask is None else "it has no tree masks"
