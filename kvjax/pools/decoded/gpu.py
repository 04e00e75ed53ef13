"""The decoding ops in Mosaic GPU.

Coded rows go through the ordinary attention kernels, which decode them as they load. So do
selected rows: each list of them passes for a sequence whose pages hold one token.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas import targets
from kvjax.pallas.attention import gpu as attention
from kvjax.pallas.attention.mosaic import codes
from kvjax.pallas.attention.mosaic.fp4 import Fp4
from kvjax.pallas.kv_write import fp4
from kvjax.pallas.kv_write import gpu as kv_write
from kvjax.pallas.padding import pad_axis
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import Attended, AttentionOptions, Lists, RaggedBatch, list_ends
from kvjax.planning.layout import PoolLayout
from kvjax.planning.number_formats.fp4 import FP4
from kvjax.planning.number_formats.fp8_blocks import FP8LatentRow
from kvjax.planning.number_formats.fp8_powers import FP8PowerRow
from kvjax.pools import storage
from kvjax.pools.array_ops import JAX_OPS
from kvjax.pools.decoded import LayerPages
from kvjax.pools.decoded.queries import find_queries, find_slots, visible_keys

_FP8_CARDS = (8, 9)
"""The first that convert fp8 in one instruction."""


def unsupported_write_coded(pages: LayerPages, *arguments: Any) -> str | None:
    buffers = pages.layout.buffers
    own = [buffers[which] for which in _kv_buffers(pages.layout)]
    if pages.layout.is_tpu or any(buffer.sections or buffer.dtype != "uint8" for buffer in own):
        return "the pool's rows are not plain bytes"
    is_in_words = all(buffer.page_bytes % (4 * pages.layout.page_size) == 0 for buffer in own)
    if not is_in_words and not _kernel_encodes(pages.layout):
        return "a token's values and scales must each fill whole 32-bit words"
    return ops.unsupported_types(pages, arguments)


def write_coded(
    pages: LayerPages, slots: Array, kv: tuple[Array, ...], scales: Array | None, *, interpret: bool
) -> storage.Buffers:
    """A kernel encodes fp4. Other formats' encoders run in XLA, and a kernel moves the bytes."""
    layout, buffers = pages.layout, list(pages.buffers)
    fields = [layout.fields[name] for name in layout.heads.field_names]
    own = [layout.buffer_index(name) for field in fields for name in field.parts]
    pools = [buffers[which].reshape(len(buffers[which]) * layout.page_size, -1) for which in own]
    if _kernel_encodes(layout):
        written = fp4.write_rows(pools, slots, kv, interpret=interpret)
    else:
        encoded = [
            field.encode(JAX_OPS, rows, scales) for field, rows in zip(fields, kv, strict=True)
        ]
        parts = [part for each in encoded for part in each.values()]
        written = kv_write.write_rows(pools, slots, parts, interpret=interpret)
    for which, pool in zip(own, written, strict=True):
        buffers[which] = pool.reshape(buffers[which].shape)
    return tuple(buffers)


def _kernel_encodes(layout: PoolLayout) -> bool:
    fields = [layout.fields[name] for name in layout.heads.field_names]
    return all(each.number == FP4() and math.prod(each.shape) % fp4.RUN == 0 for each in fields)


def unsupported_coded_attention(
    q: Array, pages: LayerPages, batch: RaggedBatch, options: AttentionOptions
) -> str | None:
    return _unreadable(pages.layout) or attention.unsupported(
        q, _kernel_pages(pages), batch, pages.page_offset, options
    )


def coded_attention(
    q: Array, pages: LayerPages, batch: RaggedBatch, options: AttentionOptions, *, interpret: bool
) -> Attended:
    arguments = q, _kernel_pages(pages), batch, pages.page_offset, options
    return attention.paged_attention(*arguments, interpret=interpret)


def unsupported_selected_attention(
    q: Array, pages: LayerPages, batch: RaggedBatch, selected: Array, options: AttentionOptions
) -> str | None:
    if options.alibi_slopes is not None:
        return "it takes no ALiBi"
    if options.sinks is not None and selected.shape[1] > 1:
        return "it takes no sinks with a list for each head"
    if reason := _unreadable(pages.layout):
        return reason
    reasons = []  # Found by tracing, since outside `jit` the lists would be computed twice.
    jax.eval_shape(
        lambda *given: reasons.append(attention.unsupported(*_as_sequences(*given))),
        *(q, pages, batch, selected, options),
    )
    return reasons[0]


def selected_attention(
    q: Array,
    pages: LayerPages,
    batch: RaggedBatch,
    selected: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Attended:
    arguments = _as_sequences(q, pages, batch, selected, options)
    result = attention.paged_attention(*arguments, interpret=interpret)
    return jax.tree.map(lambda x: x.reshape(*q.shape[:2], *x.shape[2:]), result)


def _kv_buffers(layout: PoolLayout) -> list[int]:
    """The buffers of the keys and values, with their scales after them."""
    parts = [name for field in layout.heads.field_names for name in layout.fields[field].parts]
    return sorted(map(layout.buffer_index, parts))


def _code(layout: PoolLayout) -> codes.Code | None:
    number, width = layout.fields[layout.heads.key_field].number, layout.heads.key_dim
    if isinstance(number, FP4):
        return Fp4()
    if isinstance(number, FP8LatentRow) and number.kv_lora_rank % 256 == 0:
        return codes.Fp8Blocks(number.kv_lora_rank)
    if isinstance(number, FP8PowerRow):
        rank = number.num_quantized
        return codes.Fp8Powers(rank, 2 * width - rank, layout.page_size)
    return None


def _unreadable(layout: PoolLayout) -> str | None:
    if layout.is_tpu:
        return "the pool has a TPU's layout"
    if layout.kernel_dtype:
        return None
    code, heads = _code(layout), layout.heads
    if code is None or heads.key_dim % codes.COLUMNS or heads.value_dim % codes.COLUMNS:
        return f"it cannot decode {layout.kv_dtype} rows of {heads.key_dim} and {heads.value_dim}"
    if code != Fp4() and targets.card().capability < _FP8_CARDS:
        return "it decodes packed fp8 rows only on cards from Ada on"
    return None


def _kernel_pages(pages: LayerPages) -> KVPages:
    layout, heads, code = pages.layout, pages.layout.heads, _code(pages.layout)
    if layout.kernel_dtype:
        return storage.kv_pages(layout, pages.buffers)
    assert code is not None
    buffers = tuple(pages.buffers[which] for which in _kv_buffers(layout))
    sizes = layout.page_size, heads.num_heads, heads.key_dim, heads.value_dim
    kind: Any = "latent" if heads.is_latent else "split"
    return codes.CodedPages(buffers, kind, np.dtype(jnp.bfloat16), *sizes, code)


def _as_sequences(
    q: Array, pages: LayerPages, batch: RaggedBatch, selected: Array, options: AttentionOptions
) -> tuple[Array, KVPages, RaggedBatch, Array, AttentionOptions]:
    """Each list as a sequence. With several lists, a page is one head of a token."""
    num_tokens, num_lists, count = selected.shape
    query, kv = find_queries(batch, num_tokens, options), _kernel_pages(pages)
    is_visible = jax.vmap(visible_keys)(query, selected)[0].reshape(-1, count)
    slots = jax.vmap(lambda *own: find_slots(pages, batch, *own))(query, selected)
    folded = kv.num_kv_heads if num_lists > 1 else 1
    slots = (
        slots * folded
        + (jnp.arange(num_lists, dtype=jnp.int32) * folded // num_lists)[None, :, None]
    )

    table = jnp.where(is_visible, slots.reshape(-1, count), -1)
    rows = jnp.arange(len(table), dtype=jnp.int32)
    if batch.max_query_len == 1:
        # Dividing the work takes a good part of a layer's decode. This way all layers share that.
        lens = jnp.repeat(jnp.where(query.end_key > 0, count, 0), num_lists)
    else:
        lens = list_ends(table)
    lists = Lists(table, rows, lens, pad_axis(rows, 0, len(rows) + 1, len(rows)), 1)

    num_slots = kv.num_pages * kv.page_size * folded
    buffers = tuple(buffer.reshape(num_slots, 1, -1) for buffer in kv.buffers)
    kv = dataclasses.replace(
        kv, buffers=buffers, page_size=1, num_kv_heads=kv.num_kv_heads // folded
    )
    options = dataclasses.replace(options, causal=False, window=None, chunk=None)
    return q.reshape(len(rows), -1, q.shape[2]), kv, lists, jnp.int32(0), options
