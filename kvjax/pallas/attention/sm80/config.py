"""The rule that gives the portable kernel its shape, from the card's shared memory."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvjax.pallas import targets
from kvjax.pallas.ampere import DEPTH, WARP_ROWS, matrices, shared_bytes
from kvjax.pallas.attention.mosaic.codes import code_of
from kvjax.pallas.attention.mosaic.config import (
    Config,
    find_sources,
    product_type,
    uses_shared_prefix,
)
from kvjax.pallas.gpu_ops import WARPS
from kvjax.pallas.padding import round_up
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch

_TILE_ROWS = (128, 64, 32, 16)
_BLOCKS = (128, 64, 32)
_MAX_OUTPUTS = 256 * WARP_ROWS
"""Numbers that one warp's registers hold of the output..."""
_MAX_NUMBERS = 320 * WARP_ROWS
"""...and of the output and the scores together."""
_PREFILL_KEYS = 64
"""What shared memory holds in prefill, whose products take longer than its copies."""
_BLOCK_BYTES = 32 * 1024
_BYTES_IN_FLIGHT = 128 * 1024
"""For each multiprocessor, in decode."""
_MAX_STAGES = 4
_RESERVED_BYTES = 1024
"""The card keeps this much for each thread block, beside `Card.shared_bytes`."""


@dataclasses.dataclass(frozen=True)
class PortableConfig(Config):
    """A thread block is four warps. Each multiplies 16 or 32 of the tile's rows."""

    tile_rows: int
    v_head_dim: int
    pool_type: np.dtype

    @property
    def splits(self) -> int:
        """Warps that have the same rows, in a tile too short to give each warp its own.

        They divide the keys between them for the scores, and the columns for the output.
        """
        return max(WARPS * WARP_ROWS // self.tile_rows, 1)

    @property
    def matrix_rows(self) -> int:
        """Of the four warps together."""
        return self.tile_rows * self.splits

    @property
    def columns(self) -> int:
        """Of the output, in one warp."""
        return self.v_head_dim // self.splits

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the keys and the values in shared memory, where zeros pad them."""
        multiples = (64, 64) if self.quantized else (DEPTH, 8)
        return tuple(map(round_up, (source.width for source in self.sources), multiples))


class Scratch(NamedTuple):
    """Shared memory. Each buffer is `[stages, rows, columns]`."""

    loaded: list[Any]
    """Keys and then values, or for latent pages, one buffer for both."""
    widened: Any
    """For an fp8 pool: the keys or the values in use, as float16."""
    queries: Any
    scores: Any
    """Where warps that have the same rows exchange their scores."""


def scratch_shapes(config: PortableConfig) -> Scratch:
    block, rows, widths = config.block, config.tile_rows, config.widths
    scores = jax.ShapeDtypeStruct((1, rows, block + 8), jnp.float32)
    return Scratch(
        loaded=[matrices(config.stages, block, width, config.pool_type) for width in widths],
        widened=matrices(1, block, max(widths), config.dtype) if config.quantized else None,
        queries=matrices(1, rows, widths[0], config.dtype),
        scores=scores if config.splits > 1 else None,
    )


def choose_config(
    q: Array, pages: KVPages, batch: RaggedBatch, options: AttentionOptions
) -> PortableConfig | None:
    """The first shape that fits the card, or None if the heads are too wide for any."""
    card, (num_tokens, num_heads, _) = targets.card(), q.shape
    shares_prefix = uses_shared_prefix(num_tokens, batch, options)
    longest = num_tokens if shares_prefix else min(batch.max_query_len, num_tokens)
    group, room = num_heads // pages.num_kv_heads, card.shared_bytes + _RESERVED_BYTES
    for tile_rows, residents, block, stages in _shapes(
        pages, longest * group, options.batch_invariant
    ):
        group_slices = math.ceil(group / tile_rows)
        tile_heads = math.ceil(group / group_slices)
        head_slices = pages.num_kv_heads * group_slices
        config = PortableConfig(
            num_heads=num_heads,
            pack=1,
            group=group,
            tile_heads=tile_heads,
            tile_tokens=min(tile_rows // tile_heads, longest),
            block=block,
            piece=1,
            stages=stages,
            workers=max(residents * card.multiprocessors // head_slices, 1),
            page_size=pages.page_size,
            sources=find_sources(pages),
            code=code_of(pages),
            quantized=pages.dtype.itemsize == 1,
            shares_prefix=shares_prefix,
            invariant=options.batch_invariant,
            rereads_keys=batch.max_query_len > tile_rows // tile_heads,
            dtype=product_type(q, pages),
            tile_rows=tile_rows,
            v_head_dim=pages.v_head_dim,
            pool_type=pages.dtype,
        )
        if residents * (shared_bytes(scratch_shapes(config)) + _RESERVED_BYTES) <= room:
            return config
    return None


def _shapes(pages: KVPages, queries: int, invariant: bool) -> Iterator[tuple[int, int, int, int]]:
    """(tile rows, thread blocks on each multiprocessor, block, stages), the fastest first.

    Taller tiles read each key less often, and two thread blocks hide each other's waits.
    """
    possible = [rows for rows in _TILE_ROWS if _holds_output(rows, pages.v_head_dim)]
    enough = min((rows for rows in possible if rows >= queries), default=_TILE_ROWS[0])
    token_bytes = sum(source.width for source in find_sources(pages)) * pages.dtype.itemsize
    # Keys and values load while the other is in use, but a latent block is both.
    fewest_stages = 2 if pages.is_latent else 1
    for rows in (rows for rows in possible if rows <= enough):
        warp_rows = max(rows // WARPS, WARP_ROWS)
        is_prefill = rows >= WARPS * WARP_ROWS
        longest = _PREFILL_KEYS if is_prefill else _BLOCK_BYTES // token_bytes
        longest = min(longest, (_MAX_NUMBERS - rows * pages.v_head_dim // WARPS) // warp_rows)
        if invariant:  # The block decides the order of the sums, so all tiles have the same.
            longest = _PREFILL_KEYS if token_bytes <= _BLOCK_BYTES // _PREFILL_KEYS else _BLOCKS[-1]
        blocks = [longest] if invariant else [n for n in _BLOCKS if n <= max(longest, _BLOCKS[-1])]
        for residents in (2, 1):
            keys = _PREFILL_KEYS if is_prefill else _BYTES_IN_FLIGHT / (residents * token_bytes)
            for block in blocks:
                most = min(math.ceil(keys / block) + fewest_stages - 1, _MAX_STAGES)
                for stages in range(most, fewest_stages - 1, -1):
                    yield rows, residents, block, stages


def _holds_output(tile_rows: int, v_head_dim: int) -> bool:
    splits = max(WARPS * WARP_ROWS // tile_rows, 1)
    return v_head_dim % (8 * splits) == 0 and tile_rows * v_head_dim <= WARPS * _MAX_OUTPUTS
