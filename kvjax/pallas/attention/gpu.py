"""Ragged paged attention in Mosaic GPU, for Hopper cards.

One persistent kernel serves decode, prefill and MLA. `gpu_config` shapes it, `gpu_schedule` gives
every multiprocessor the same amount of work, `gpu_kernel` and `gpu_consumer` are its body, and
`gpu_merge` joins the results that were computed in parts.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.attention.gpu_config import MAX_COLUMNS, choose_config
from kvjax.pallas.attention.gpu_consumer import Inputs
from kvjax.pallas.attention.gpu_kernel import kernel, scratch_types
from kvjax.pallas.attention.gpu_merge import merge
from kvjax.pallas.attention.gpu_schedule import num_slots, schedule
from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch

_MAX_LATENT_DIM = 576
_MAX_TREE_WIDTH = 128


def unsupported(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> str | None:
    if batch.span_ends is not None:
        return "the kernel cannot attend both ways inside an image"
    if reason := ops.unsupported_pages(pages):
        return reason
    if q.dtype.itemsize != 2 or (pages.dtype != q.dtype and pages.dtype.itemsize != 1):
        return (
            "it needs bfloat16 or float16 queries over pages of the same type or of fp8, "
            f"not {q.dtype} over {pages.dtype}"
        )
    dims = pages.head_dim, pages.v_head_dim
    fits = max(dims) <= MAX_COLUMNS or (
        pages.is_latent and dims[0] <= _MAX_LATENT_DIM and dims[1] % 128 == 0
    )
    multiple = 16 // pages.dtype.itemsize
    if dims[0] % multiple or dims[1] % multiple or not fits:
        return (
            f"it needs head sizes that are multiples of {multiple}, up to {MAX_COLUMNS} or for "
            f"latent pages {_MAX_LATENT_DIM}, not {dims[0]} and {dims[1]}"
        )
    if batch.tree_mask is not None:
        if options.window is not None or options.chunk is not None:
            return "it cannot combine a tree mask with a window or chunks"
        if batch.tree_mask.shape[1] > _MAX_TREE_WIDTH:
            return f"it takes tree masks over at most {_MAX_TREE_WIDTH} keys"
    return ops.unsupported_types(q, pages, batch, page_offset, options)


def paged_attention(
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Array:
    config = choose_config(q, pages, batch, options)
    num_tokens, num_heads, _ = q.shape
    workers, tiles = schedule(config, num_tokens, batch, options)
    inputs = Inputs(
        workers=workers,
        tiles=tiles,
        table=batch.table,
        page_offset=page_offset.reshape(1),
        q=q,
        pools=[pool.reshape(pages.num_pages * pages.page_size, -1) for pool in pages.buffers],
        k_scale=None if options.k_scale is None else options.k_scale.reshape(1),
        v_scale=None if options.v_scale is None else options.v_scale.reshape(1),
        sinks=options.sinks,
        tree=None if batch.tree_mask is None else _pack_bits(batch.tree_mask),
    )
    static = dataclasses.replace(options, sinks=None, k_scale=None, v_scale=None)
    slots = num_slots(config, num_tokens)
    out, partial, log_total = ops.launch(
        functools.partial(kernel, config, static),
        (inputs,),
        outputs=[
            jax.ShapeDtypeStruct((num_tokens, num_heads, pages.v_head_dim), q.dtype),
            jax.ShapeDtypeStruct((slots, num_heads, pages.v_head_dim), jnp.float32),
            jax.ShapeDtypeStruct((slots * num_heads,), jnp.float32),
        ],
        scratch=[scratch_types(config, pages.dtype)],
        name="paged_attention",
        # Thread blocks that run together read different heads of the same pages.
        grid={"worker": config.workers, "heads": config.head_slices},
        warpgroups=config.consumers + 1,
        approx_math=True,
        interpret=interpret,
    )
    return merge(config, workers, tiles, out, partial, log_total, interpret=interpret)


def _pack_bits(mask: Array) -> Array:
    """`[T, words]`, counting bits from the mask's last column. Keys before the mask are visible."""
    bits = pad_axis(mask[:, ::-1].astype(jnp.uint32), 1, round_up(max(mask.shape[1], 1), 32), 1)
    shifted = bits.reshape(len(mask), -1, 32) << jnp.arange(32, dtype=jnp.uint32)
    return lax.bitcast_convert_type(shifted.sum(axis=2, dtype=jnp.uint32), jnp.int32)
