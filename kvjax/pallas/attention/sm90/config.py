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
from kvjax.pallas.attention.mosaic.softmax import SLACK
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
    """Of such a head in shared memory, where zeros pad it to a multiple of 32 or 64."""
    by_row: bool
    """Whether threads copy keys one by one, since pages or heads do not suit the TMA's tiles."""
    query_stages: int
    """With two, a tile's queries arrive during the tile before."""
    slack: int
    """Of the softmax's peaks. It spares most blocks the decay of a wide output."""
    overlaps: bool
    """Whether one block's softmax runs beside the product of the block before."""

    @property
    def consumers(self) -> int:
        return self.row_groups * self.column_groups

    @property
    def loaders(self) -> int:
        """Decoding is most of the work, so if registers allow, two take blocks in turn."""
        return 2 if self.code is not None and self.consumers == 1 else 1

    @property
    def rows_ahead(self) -> int:
        """Rows of 64 coded values that a loader's registers hold of the keys, and of the values."""
        return 384 if self.column_groups > 1 else 128 * self.loaders

    @property
    def registers(self) -> tuple[int, int, int]:
        """For a thread of the first column group, of the second, and of a loader."""
        if self.column_groups > 1 and self.code is not None:
            return 216, 168, 120
        if self.loaders > 1:
            return 232, 232, 136
        if self.consumers == 3:
            return 160, 160, 32
        return (224, 224, 56) if self.quantized or self.by_row else (232, 232, 40)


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
    widths = _widths(pages)
    key_width, value_width = (width * pack for width in widths)
    code = code_of(pages)
    by_row = pages.page_size % TILE_ROWS != 0 or widths != dims or code is not None
    group, longest = num_heads // kv_heads, num_tokens if shares_prefix else longest
    # A narrow head's softmax takes longer than its products, and leaves registers for a third.
    is_narrow = max(key_width, value_width) <= 64 and not (quantized or by_row or invariant)
    most_groups = 3 if is_narrow else 2 if key_width <= MAX_COLUMNS else 1
    row_groups = min(math.ceil(longest * group / ROWS), most_groups)
    group_slices = math.ceil(group / (ROWS * row_groups))
    tile_heads = math.ceil(group / group_slices)

    token_width = key_width + (0 if pages.is_latent else value_width)
    # Wide heads leave neither the registers nor the shared memory for two blocks of 128.
    block = 128 if token_width <= 320 and max(key_width, value_width) <= 192 else 64
    block_bytes = block * token_width * pages.dtype.itemsize
    query_bytes = row_groups * ROWS * key_width * 2
    room = _SHARED_MEMORY_BYTES - query_bytes - quantized * 2 * block_bytes
    column_groups = -(-pages.v_head_dim // MAX_COLUMNS)
    if column_groups > 1:
        room -= ROWS * block * 2 + 1024  # The weights that one passes on, and numbers by row.
    in_flight = room if code else _BYTES_IN_FLIGHT // row_groups
    stages = min(room // block_bytes, max(in_flight // block_bytes, 2), _MAX_STAGES)
    # Overlap holds two blocks at once, which stalls a single widened stage or MLA's two stages,
    # and for which three warpgroups lack the registers.
    can_overlap = not quantized and not pages.is_latent and row_groups < 3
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
        stages=stages,
        slack=SLACK if value_width > 128 else 0,
        query_stages=2 if room - stages * block_bytes >= query_bytes else 1,
        workers=max(targets.card().multiprocessors // (kv_heads * group_slices), 1),
        sources=find_sources(pages, pack),
        code=code,
        quantized=quantized,
        shares_prefix=shares_prefix,
        invariant=invariant,
        rereads_keys=batch.max_query_len > ROWS * row_groups // tile_heads,
        dtype=product_type(q, pages),
        overlaps=can_overlap and (token_width <= 256 or (row_groups > 1 and not invariant)),
    )


def _choose_pack(q: Array, pages: KVPages, longest: int, shares_prefix: bool) -> int:
    """Decode leaves most of a tile's rows empty, so more KV heads fit in at no cost.

    Their keys are then read in longer runs, and a softmax serves more bytes. But there are more
    workers to each head, and so more parts to merge, which a small batch feels.
    """
    is_ragged = pages.head_dim % _TILE_COLUMNS or pages.v_head_dim % _TILE_COLUMNS
    if is_ragged or pages.layout in ("packed", "joined"):
        return 1
    is_small = len(q) * pages.num_kv_heads < 64
    width = MAX_COLUMNS // 2 if is_small or shares_prefix else MAX_COLUMNS
    most = width // max(pages.head_dim, pages.v_head_dim)
    rows = longest * q.shape[1] // pages.num_kv_heads
    fitting = range(1, min(most, ROWS // rows) + 1)
    return max((pack for pack in fitting if pages.num_kv_heads % pack == 0), default=1)


def _widths(pages: KVPages) -> tuple[int, int]:
    """Of a key and a value in shared memory. Tiles of half the width serve if both can use them."""
    dims = pages.head_dim, pages.v_head_dim
    key, value = (round_up(dim, _TILE_COLUMNS // 2) for dim in dims)
    if key == value and pages.dtype.itemsize == 2 and not pages.is_latent:
        return key, value
    return round_up(key, _TILE_COLUMNS), round_up(value, _TILE_COLUMNS)
