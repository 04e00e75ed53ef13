"""Ragged paged attention: prefill over cached prefixes and decode, in one call."""

import functools
import math
import numbers
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import meshes
from kvjax.pallas.backends import Backend, Op
from kvjax.pallas.checks import as_floats, as_indices, as_mask, as_scale, as_table
from kvjax.pallas.pages import KVPages, check_pages
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch

_OP = Op(__name__, "paged_attention")


def paged_attention(
    q: ArrayLike,
    pages: KVPages,
    batch: RaggedBatch,
    *,
    page_offset: ArrayLike = 0,
    scale: ArrayLike | None = None,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    backend: Backend | None = None,
    interpret: bool = False,
) -> Any:
    """Attend `q [T, Hq, D]` to each sequence's pages, giving `[T, Hq, Dv]` in `q`'s type.

    Padding tokens, and queries that see no key, give zeros. Whatever is not attended to may hold
    NaN or infinity: padding queries, free pages, the rest of a sequence's first and last page.

    Args:
        q: `Hq` is a multiple of the pages' heads, and consecutive query heads share one.
        pages: the pool, with this step's tokens already written.
        batch: the sequences.
        page_offset: a scalar added to every page id, which selects a layer.
        scale: a positive number that multiplies the scores, by default `D ** -0.5`. It may be
            traced.
        causal: False lets every query see all of its sequence's keys, as in cross attention.
        window: how many keys a query sees, its own included.
        chunk: a query sees only the keys since the last multiple of this.
        soft_cap: scores become `soft_cap * tanh(scores / soft_cap)`.
        sinks: `[Hq]` logits that join the softmax and have no value.
        alibi_slopes: `[Hq]`. A score, once capped, loses `slope * (query position - key position)`.
        return_lse: return `(out, lse)` for `merge_attention`. `lse` is float32 `[T, Hq]`: the
            natural logarithm of the softmax's denominator, or minus infinity without keys.
        batch_invariant: give a query the same bits in any batch, by adding up its keys in blocks
            that depend only on their positions. It takes no tree mask.
        k_scale: multiplies stored keys, and a latent page's values. A scalar, or `[H]`.
        v_scale: likewise for values.
        backend: runs or raises. By default, the fastest that supports the arguments.
        interpret: run a Pallas back end in its interpreter, on any device.
    """
    check_pages(pages)
    queries = check_queries(q, pages.num_kv_heads, pages.head_dim)
    if pages.is_latent and v_scale is not None:
        raise InvalidArgumentError("Latent pages have one scale, k_scale: leave out v_scale.")
    options = check_options(
        queries,
        pages.num_kv_heads,
        scale=scale,
        causal=causal,
        window=window,
        chunk=chunk,
        soft_cap=soft_cap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        return_lse=return_lse,
        batch_invariant=batch_invariant,
        k_scale=k_scale,
        v_scale=k_scale if pages.is_latent else v_scale,
    )
    batch = check_batch(batch, len(queries), pages.page_size, options.causal)
    if options.batch_invariant and batch.tree_mask is not None:
        raise InvalidArgumentError("batch_invariant takes no tree_mask, which moves keys apart.")
    offset = as_indices("page_offset", page_offset, (), low=0, high=pages.num_pages - 1)
    if not len(queries) or not len(batch.rows):
        return attend_to_nothing(queries, pages.v_head_dim, options)
    meshes.check_whole("table", batch.table)
    axis = meshes.heads_axis(pages, queries)
    heads, whole = PartitionSpec(None, axis), meshes.WHOLE
    return meshes.on_each_device(
        functools.partial(_OP, backend=backend, interpret=interpret),
        (queries, pages, batch, offset, options),
        (heads, meshes.pool_specs(pages), whole, whole, meshes.by_head(options, axis)),
        out=heads,
    )


def attend_to_nothing(q: Array, v_head_dim: int, options: AttentionOptions) -> Attended:
    """The result for queries that see no key."""
    out = jnp.zeros_like(q, shape=(*q.shape[:2], v_head_dim))
    if not options.return_lse:
        return out
    return out, jnp.full_like(q, -jnp.inf, jnp.float32, shape=q.shape[:2])


def check_queries(q: ArrayLike, num_kv_heads: int, head_dim: int) -> Array:
    queries = as_floats("q", q, (None, None, head_dim))
    if queries.dtype.itemsize == 1:
        raise InvalidArgumentError(f"q must have 16 or 32 bits, not {queries.dtype}: cast it.")
    if not queries.shape[1] or queries.shape[1] % num_kv_heads:
        raise InvalidArgumentError(
            f"q has {queries.shape[1]} heads, which is no multiple of the {num_kv_heads} KV heads."
        )
    return queries


def check_options(
    q: Array,
    num_kv_heads: int | None = None,
    *,
    scale: ArrayLike | None = None,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
) -> AttentionOptions:
    """Validate `paged_attention`'s options and fill in the defaults."""
    if not causal and any(option is not None for option in (window, chunk, alibi_slopes)):
        raise InvalidArgumentError("window, chunk and alibi_slopes need causal attention.")
    k_scale = as_scale("k_scale", k_scale, num_kv_heads)
    if isinstance(scale, Array | np.ndarray):
        # Kernels are compiled for their `scale`, but read `k_scale`, which has the same effect.
        scale, factor = 1.0, as_scale("scale", scale)
        k_scale = factor if k_scale is None else k_scale * factor
    return AttentionOptions(
        scale=_positive("scale", scale, float) or q.shape[2] ** -0.5,
        causal=bool(causal),
        window=_positive("window", window, int),
        chunk=_positive("chunk", chunk, int),
        soft_cap=_positive("soft_cap", soft_cap, float),
        return_lse=bool(return_lse),
        batch_invariant=bool(batch_invariant),
        sinks=_by_query_head("sinks", sinks, q),
        alibi_slopes=_by_query_head("alibi_slopes", alibi_slopes, q),
        k_scale=cast(Array | None, k_scale),
        v_scale=as_scale("v_scale", v_scale, num_kv_heads),
    )


def _by_query_head(name: str, value: ArrayLike | None, q: Array) -> Array | None:
    return None if value is None else as_floats(name, value, q.shape[1:2]).astype("float32")


def _positive(name: str, value: Any, kind: type) -> Any:
    if value is None:
        return None
    accepted, limit = (numbers.Integral, 2**31) if kind is int else (numbers.Real, math.inf)
    if isinstance(value, bool) or not isinstance(value, accepted) or not 0 < kind(value) < limit:
        raise InvalidArgumentError(
            f"{name} must be a Python {kind.__name__} above 0 and below {limit}, not {value!r}."
        )
    return kind(value)


def check_batch(batch: RaggedBatch, num_tokens: int, page_size: int, causal: bool) -> RaggedBatch:
    if not isinstance(batch, RaggedBatch):
        raise InvalidArgumentError(f"batch must be a RaggedBatch, not {type(batch).__name__}.")
    table = as_table("table", batch.table)
    rows = as_indices("rows", batch.rows, (None,), low=0, high=len(table) - 1)
    capacity = table.shape[1] * page_size
    kv_lens = as_indices("kv_lens", batch.kv_lens, rows.shape, low=0, high=capacity)
    starts = as_indices(
        "query_start_loc", batch.query_start_loc, (len(rows) + 1,), low=0, high=num_tokens
    )
    max_query_len = _positive("max_query_len", batch.max_query_len or 0, int)
    if isinstance(starts, np.ndarray):
        _check_query_lens(starts, kv_lens if causal else None, max_query_len)
    shared_len, mask, positions = batch.shared_len, batch.tree_mask, batch.q_positions
    if (mask is None) != (positions is None) or (mask is not None and not causal):
        raise InvalidArgumentError("tree_mask and q_positions go together, and need causal=True.")
    if shared_len is not None:
        shape = rows.shape if np.ndim(shared_len) else ()
        shared_len = as_indices("shared_len", shared_len, shape, low=0, high=capacity)
    if (group := batch.shared_group) is not None:
        if shared_len is None:
            raise InvalidArgumentError("shared_group needs shared_len.")
        group = as_indices("shared_group", group, rows.shape)
    if mask is not None:
        mask = as_mask("tree_mask", mask, (num_tokens, None))
        positions = as_indices("q_positions", positions, (num_tokens,), low=0)
    if (ends := batch.span_ends) is not None:
        if not causal:
            raise InvalidArgumentError("span_ends needs causal=True.")
        ends = as_indices("span_ends", ends, (num_tokens,), low=0, high=capacity)
    return RaggedBatch(
        table, rows, kv_lens, starts, max_query_len, shared_len, mask, positions, ends, group
    )


def _check_query_lens(starts: np.ndarray, kv_lens: Any, max_query_len: int) -> None:
    lens = np.diff(starts)
    if starts[0] or np.any(lens < 0) or np.any(lens > max_query_len):
        raise InvalidArgumentError(
            f"query_start_loc must rise from 0 in steps of at most max_query_len={max_query_len}."
        )
    if max_query_len == 1 and np.any(np.diff(lens) > 0):
        raise InvalidArgumentError("With max_query_len=1, padding sequences must come last.")
    if isinstance(kv_lens, np.ndarray) and np.any(kv_lens < lens):
        raise InvalidArgumentError("kv_lens must count each sequence's query tokens too.")
