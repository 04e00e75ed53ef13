"""What attention needs to know besides the queries and the pages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kvjax.pallas.pytrees import pytree

Attended = Array | tuple[Array, Array]
"""Attention's output, and with `return_lse`, the log-sum-exp of each query's scores too."""


@pytree
@dataclasses.dataclass(frozen=True)
class RaggedBatch:
    """`B` sequences whose `T` query tokens lie end to end.

    Padding sequences have no queries and a `kv_len` of 0. Tokens from `query_start_loc[-1]` on
    are padding. Table columns that no query attends to may hold any page of the pool.
    """

    table: Array
    """[R, C]: page ids, by request row."""
    rows: Array
    """[B]: each sequence's row of `table`."""
    kv_lens: Array
    """[B]: tokens stored, this step's included. The queries are the last of them."""
    query_start_loc: Array
    """[B + 1]: where each sequence's queries start, then their total."""
    max_query_len: int = dataclasses.field(metadata={"static": True})
    """A bound on any sequence's queries. 1 means decode: token `i` belongs to sequence `i`."""
    shared_len: Array | None = None
    """A scalar or [B], as a hint: the sequences of a group have the same pages for this many
    tokens. Decode then reads those once."""
    tree_mask: Array | None = None
    """[T, M]: whether a query may see each of its sequence's last `M` keys, on top of causality."""
    q_positions: Array | None = None
    """[T]: with `tree_mask`, the position by depth, which windows and chunks go by."""
    span_ends: Array | None = None
    """[T]: a query also sees its sequence's keys below this index, as inside an image; else 0."""
    shared_group: Array | None = None
    """[B], with `shared_len`: equal numbers mark a group. By default all sequences are one."""

    @property
    def query_lens(self) -> Array:
        return self.query_start_loc[1:] - self.query_start_loc[:-1]


@pytree
@dataclasses.dataclass(frozen=True)
class Lists(RaggedBatch):
    """For the GPU kernels: sequences of one-token pages, in which a page of -1 is no key.

    The work is divided by `kv_lens`, but none is done beyond a list's last key.
    """


def list_ends(table: Array) -> Array:
    """For each of the `Lists`, the least `kv_len` that has all its keys."""
    return jnp.where(table >= 0, jnp.arange(table.shape[1], dtype=jnp.int32)[None] + 1, 0).max(1)


@pytree
@dataclasses.dataclass(frozen=True)
class AttentionOptions:
    """`paged_attention`'s options after validation, as the back ends receive them."""

    scale: float = dataclasses.field(metadata={"static": True})
    causal: bool = dataclasses.field(default=True, metadata={"static": True})
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    chunk: int | None = dataclasses.field(default=None, metadata={"static": True})
    soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    return_lse: bool = dataclasses.field(default=False, metadata={"static": True})
    batch_invariant: bool = dataclasses.field(default=False, metadata={"static": True})
    sinks: Array | None = None
    """float32 [Hq], as are `alibi_slopes`."""
    alibi_slopes: Array | None = None
    k_scale: Array | None = None
    """A float32 scalar or one for each KV head, as is `v_scale`. It includes a traced `scale`."""
    v_scale: Array | None = None

    @property
    def is_local(self) -> bool:
        """Whether a query sees only some of the keys before it."""
        return self.window is not None or self.chunk is not None

    def without_arrays(self) -> "AttentionOptions":
        """The static fields alone, which a kernel's body may close over."""
        return jax.tree.map(lambda _: None, self)

    def first_visible(self, position: Any) -> Any:
        """The first key that a query at `position` sees."""
        first = position * 0
        if self.window is not None:
            first = jnp.maximum(first, position - (self.window - 1))
        if self.chunk is not None:
            first = jnp.maximum(first, position - jax.lax.rem(position, self.chunk))
        return first


def find_segments(counts: Array, size: int) -> tuple[Array, Array, Array]:
    """Lay segments of `counts` items end to end and describe the first `size` places.

    Returns each place's segment, its offset in that segment, and whether any segment reaches it.
    """
    ends = jnp.cumsum(counts)
    places = jnp.arange(size, dtype=jnp.int32)
    # Comparing all pairs is one fused kernel, where a binary search is a loop of them.
    method = "compare_all" if size * len(counts) <= 1 << 22 else "scan_unrolled"
    segment = jnp.searchsorted(ends[:-1], places, side="right", method=method)
    return segment, places - (ends - counts)[segment], places < ends[-1]
