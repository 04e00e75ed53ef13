"""The static description of a GPU attention kernel that all architectures have in common."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kvjax.pallas.attention.mosaic.codes import Code
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch


class Source(NamedTuple):
    """Where the keys, or the values, lie in pools that have one row for each token."""

    pool: int
    offset: int
    """The first head's first column."""
    stride: int
    """Columns from one head to the next."""
    width: int


@dataclasses.dataclass(frozen=True)
class Config:
    """A thread block attends a *tile* of one KV head's queries to a *block* of keys at a time.

    A tile has a row for each query, a query being one head of one token.
    """

    num_heads: int
    pack: int
    """KV heads that pass for one wide head. A query is zero in the columns of the others."""
    group: int
    """Query heads for each such head."""
    tile_heads: int
    """How many of a group's heads a tile has: all, unless they outnumber its rows."""
    tile_tokens: int
    block: int
    piece: int
    """Keys in one copy. A tile's first block starts at a multiple of this."""
    stages: int
    """Blocks that shared memory holds."""
    workers: int
    """Thread blocks that divide the batch between them, for each slice of the heads."""
    page_size: int
    sources: tuple[Source, ...]
    """Of the keys and then the values. Latent pages have one for both."""
    code: Code | None
    """How to decode the pools, if they hold more than plain numbers."""
    quantized: bool
    shares_prefix: bool
    invariant: bool
    """Whether tiles are never cut into parts, and blocks start at multiples of their size."""
    rereads_keys: bool
    """Whether a sequence can have several tiles, which then all read its keys."""
    dtype: np.dtype
    """What the tensor cores multiply."""

    @property
    def latent(self) -> bool:
        return len(self.sources) == 1

    @property
    def group_slices(self) -> int:
        return -(-self.group // self.tile_heads)

    @property
    def cut_cost(self) -> int:
        """In blocks: a second start, a merge, and two float32 results written and read back."""
        results = 4 * 4 * self.tile_tokens * self.tile_heads * self.sources[-1].width
        return 2 + results // (2 * self.block * sum(source.width for source in self.sources))

    @property
    def head_slices(self) -> int:
        return self.num_heads // self.group * self.group_slices


def find_sources(pages: KVPages, pack: int = 1) -> tuple[Source, ...]:
    key_width, value_width = pack * pages.head_dim, pack * pages.v_head_dim
    if pages.is_latent:
        return (Source(0, 0, 0, key_width),)
    if pages.layout == "joined":
        stride = key_width + value_width
        return Source(0, 0, stride, key_width), Source(0, key_width, stride, value_width)
    if pages.layout == "packed":
        stride = 2 * pages.head_width
        return Source(0, 0, stride, key_width), Source(0, pages.head_width, stride, value_width)
    return Source(0, 0, key_width, key_width), Source(1, 0, value_width, value_width)


def product_type(q: Array, pages: KVPages) -> np.dtype:
    """fp8 widens to float16 in fewer instructions than to bfloat16."""
    return np.dtype(jnp.float16 if pages.dtype.itemsize == 1 else q.dtype)


def uses_shared_prefix(num_tokens: int, batch: RaggedBatch, options: AttentionOptions) -> bool:
    """Whether to use the batch's hint: in decode, when all queries see the prefix alike."""
    masks = (options.window, options.chunk, batch.tree_mask, batch.span_ends)
    decodes = batch.max_query_len == 1 and num_tokens > 1
    alike = options.alibi_slopes is None and all(mask is None for mask in masks)
    return batch.shared_len is not None and decodes and alike and not options.batch_invariant
