"""Runs a GPU attention kernel: its schedule before it, and the merge of its parts after it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.attention.mosaic.config import Config
from kvjax.pallas.attention.mosaic.merge import merge
from kvjax.pallas.attention.mosaic.schedule import num_slots, schedule
from kvjax.pallas.attention.mosaic.softmax import Inputs, Outputs
from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import Attended, AttentionOptions, Lists, RaggedBatch, list_ends

_MAX_TREE_WIDTH = 128


def unsupported_by_all(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> str | None:
    """Why no architecture's kernel can take these arguments, or None."""
    if reason := ops.unsupported_pages(pages):
        return reason
    if q.dtype.itemsize != 2 or (pages.dtype != q.dtype and pages.dtype.itemsize != 1):
        return (
            "it needs bfloat16 or float16 queries over pages of the same type or of fp8, "
            f"not {q.dtype} over {pages.dtype}"
        )
    multiple = 16 // pages.dtype.itemsize
    if pages.head_dim % multiple or pages.v_head_dim % multiple:
        return (
            f"it needs head sizes that are multiples of {multiple}, "
            f"not {pages.head_dim} and {pages.v_head_dim}"
        )
    if batch.tree_mask is not None:
        if options.is_local or options.alibi_slopes is not None:
            return "it cannot combine a tree mask with a window, chunks or ALiBi"
        if batch.tree_mask.shape[1] > _MAX_TREE_WIDTH:
            return f"it takes tree masks over at most {_MAX_TREE_WIDTH} keys"
    return ops.unsupported_types(q, pages, batch, page_offset, options)


def launch_attention(
    kernel: Callable[[Any, AttentionOptions, Inputs, Outputs, Any], None],
    config: Config,
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    name: str,
    out_type: Any,
    scratch: Any,
    warpgroups: int,
    interpret: bool,
) -> Attended:
    """Run `kernel(config, options, inputs, outputs, scratch)` in every thread block."""
    num_tokens, num_heads, _ = q.shape
    workers, tiles, queries = schedule(config, q, batch, options)
    inputs = Inputs(
        workers=workers,
        tiles=tiles,
        table=batch.table,
        page_offset=page_offset.reshape(1),
        q=queries,
        pools=[pool.reshape(pages.num_pages * pages.page_size, -1) for pool in pages.buffers],
        k_scale=_by_query_head(options.k_scale, num_heads),
        v_scale=_by_query_head(options.v_scale, num_heads),
        sinks=options.sinks,
        alibi_slopes=options.alibi_slopes,
        span_ends=batch.span_ends,
        tree=None if batch.tree_mask is None else _pack_bits(batch.tree_mask[:, ::-1]),
        listed=_pack_bits(batch.table >= 0) if isinstance(batch, Lists) else None,
        list_ends=list_ends(batch.table) if isinstance(batch, Lists) else None,
    )
    slots, float32 = num_slots(config, num_tokens), functools.partial(_array, jnp.float32)
    outputs = [
        _array(out_type, num_tokens, num_heads, pages.v_head_dim),
        float32(slots, num_heads, pages.v_head_dim),
        float32(slots * num_heads),
        *([float32(num_tokens * num_heads)] if options.return_lse else []),
    ]
    static = options.without_arrays()

    def body(inputs: Inputs, *refs: Any) -> None:
        kernel(config, static, inputs, Outputs(*refs[:-1]), refs[-1])

    written = ops.launch(
        body,
        (inputs,),
        outputs=outputs,
        scratch=[scratch],
        name=name,
        # Thread blocks that run together read different heads of the same pages.
        grid={"worker": config.workers, "heads": config.head_slices},
        warpgroups=warpgroups,
        approx_math=True,
        interpret=interpret,
    )
    out, *lse = merge(config, workers, tiles, Outputs(*written), interpret=interpret)
    return (out, lse[0].reshape(num_tokens, num_heads)) if lse else out


def _array(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _by_query_head(scale: Array | None, num_heads: int) -> Array | None:
    if scale is None:
        return None
    return scale.reshape(1) if scale.size == 1 else jnp.repeat(scale, num_heads // scale.size)


def _pack_bits(mask: Array) -> Array:
    """A row of words for each row of the mask. The bits that pad the last word are set."""
    bits = pad_axis(mask.astype(jnp.uint32), 1, round_up(max(mask.shape[1], 1), 32), 1)
    shifted = bits.reshape(len(mask), -1, 32) << jnp.arange(32, dtype=jnp.uint32)[None, None]
    return lax.bitcast_convert_type(shifted.sum(axis=2, dtype=jnp.uint32), jnp.int32)
