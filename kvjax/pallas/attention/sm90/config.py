"""The rule that gives Hopper's attention kernel its shape."""

import dataclasses
import math

from jax import Array

from kvjax.pallas import targets
from kvjax.pallas.attention.mosaic.codes import code_of
from kvjax.pallas.attention.mosaic.config import (
    Config,
    find_sources,
    product_type,
    uses_shared_prefix,
)
from kvjax.pallas.attention.sm90.sync import TILE_ROWS
from kvjax.pallas.gpu_ops import WARPS
from kvjax.pallas.padding import round_up
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch

ROWS = 64
"""Queries that one warpgroup multiplies at a time."""
MAX_COLUMNS = 256
"""Output columns that fit in one warpgroup's registers."""
_SHARED_MEMORY_BYTES = 225 * 1024
_BYTES_IN_FLIGHT = 128 * 1024
"""For each multiprocessor. More than this measured slower."""
_MAX_STAGES = 8
_TILE_COLUMNS = 64


@dataclasses.dataclass(frozen=True)
class HopperConfig(Config):
    row_groups: int
    """Warpgroups that divide a tile's rows between them..."""
    column_groups: int
    """...or its output's columns. The first of these computes the weights for both."""
    key_width: int
    value_width: int
    """Of such a head in shared memory, where zeros pad it to a multiple of 64."""
    by_row: bool
    """Whether threads copy keys one by one, since pages or heads do not suit the TMA's tiles."""
    overlaps: bool
    """Whether one block's softmax runs beside the product of the block before."""

    @property
    def consumers(self) -> int:
        return self.row_groups * self.column_groups

    @property
    def loaders(self) -> int:
        """Decoding is most of the work, so if registers allow, two take blocks in turn."""
        return 2 if self.code is not None and self.consumers == 1 else 1


def choose_config(
    q: Array, pages: KVPages, batch: RaggedBatch, options: AttentionOptions
) -> HopperConfig:
    num_tokens, num_heads, _ = q.shape
    quantized = pages.dtype.itemsize == 1
    shares_prefix = uses_shared_prefix(num_tokens, batch, options)
    longest = min(batch.max_query_len, num_tokens)
    invariant = options.batch_invariant
    pack = 1 if invariant else _choose_pack(q, pages, longest, shares_prefix)
    dims, kv_heads = (pages.head_dim, pages.v_head_dim), pages.num_kv_heads // pack
    key_width, value_width = (round_up(dim, _TILE_COLUMNS) * pack for dim in dims)
    group, longest = num_heads // kv_heads, num_tokens if shares_prefix else longest
    row_groups = 2 if longest * group > ROWS and key_width <= MAX_COLUMNS else 1
    group_slices = math.ceil(group / (ROWS * row_groups))
    tile_heads = math.ceil(group / group_slices)

    token_width = key_width + (0 if pages.is_latent else value_width)
    # Wide heads leave neither the registers nor the shared memory for two blocks of 128.
    block = 128 if token_width <= 320 and max(key_width, value_width) <= 192 else 64
    block_bytes = block * token_width * pages.dtype.itemsize
    room = _SHARED_MEMORY_BYTES - row_groups * ROWS * key_width * 2 - quantized * 2 * block_bytes
    column_groups = -(-pages.v_head_dim // MAX_COLUMNS)
    if column_groups > 1:
        room -= ROWS * block * 2 + 1024  # The weights that one passes on, and numbers by row.
    code = code_of(pages)
    in_flight = room if code else _BYTES_IN_FLIGHT // row_groups
    by_row = pages.page_size % TILE_ROWS != 0 or _is_padded(pages) or code is not None
    is_tall = row_groups > 1 and not invariant
    return HopperConfig(
        num_heads=num_heads,
        pack=pack,
        group=group,
        tile_heads=tile_heads,
        tile_tokens=min(ROWS * row_groups // tile_heads, longest),
        row_groups=row_groups,
        column_groups=column_groups,
        key_width=key_width,
        value_width=value_width,
        block=block,
        # A copy lies within a page, and each warp has as many to make.
        piece=1 if by_row else math.gcd(pages.page_size, block // WARPS),
        by_row=by_row,
        page_size=pages.page_size,
        stages=min(room // block_bytes, max(in_flight // block_bytes, 2), _MAX_STAGES),
        workers=max(targets.card().multiprocessors // (kv_heads * group_slices), 1),
        sources=find_sources(pages, pack),
        code=code,
        quantized=quantized,
        shares_prefix=shares_prefix,
        invariant=invariant,
        rereads_keys=batch.max_query_len > ROWS * row_groups // tile_heads,
        dtype=product_type(q, pages),
        # It holds two blocks at once, which stalls a single widened stage or MLA's two stages.
        overlaps=not quantized and not pages.is_latent and (is_tall or token_width <= 256),
    )


def _choose_pack(q: Array, pages: KVPages, longest: int, shares_prefix: bool) -> int:
    """Decode leaves most of a tile's rows empty, so more KV heads fit in at no cost.

    Their keys are then read in longer runs, and a softmax serves more bytes. But there are more
    workers to each head, and so more parts to merge, which a small batch feels.
    """
    if _is_padded(pages) or pages.layout in ("packed", "joined"):
        return 1
    is_small = len(q) * pages.num_kv_heads < 64
    width = MAX_COLUMNS // 2 if is_small or shares_prefix else MAX_COLUMNS
    most = width // max(pages.head_dim, pages.v_head_dim)
    rows = longest * q.shape[1] // pages.num_kv_heads
    fitting = range(1, min(most, ROWS // rows) + 1)
    return max((pack for pack in fitting if pages.num_kv_heads % pack == 0), default=1)


def _is_padded(pages: KVPages) -> bool:
    return bool(pages.head_dim % _TILE_COLUMNS or pages.v_head_dim % _TILE_COLUMNS)
