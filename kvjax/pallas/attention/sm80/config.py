"""The rule that gives the portable kernel its shape, from the card's shared memory."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvjax.pallas import targets
from kvjax.pallas.ampere import DEPTH, WARP_ROWS, matrices, shared_bytes
from kvjax.pallas.ampere_fp4 import CHUNK, SCALE_WORD_BYTES, SCALED
from kvjax.pallas.attention.mosaic.codes import code_of
from kvjax.pallas.attention.mosaic.config import (
    Config,
    find_sources,
    product_type,
    uses_shared_prefix,
)
from kvjax.pallas.attention.mosaic.fp4 import Fp4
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
_WARPGROUPS = 2
"""That a multiprocessor has registers for."""
_RESERVED_BYTES = 1024
"""The card keeps this much for each thread block, beside `Card.shared_bytes`."""


@dataclasses.dataclass(frozen=True)
class PortableConfig(Config):
    """A thread block is four or eight warps. Each multiplies 16 or 32 of the tile's rows."""

    tile_rows: int
    v_head_dim: int
    pool_type: np.dtype
    warpgroups: int
    """That divide the tile's rows, and each block's copies, between them."""
    unpacks: bool
    """Whether shared memory holds fp4 as it is stored, and the warps decode what they multiply."""
    kv_heads: int
    """That a thread block reads side by side, and that pass for one. Each has 16 of the rows."""

    @property
    def query_rows(self) -> int:
        """In shared memory, which leaves out rows that no query of a KV head can have."""
        if self.kv_heads == 1:
            return self.tile_rows // self.warpgroups
        queries = self.tile_tokens * self.tile_heads
        return max(1 << (queries - 1).bit_length(), WARP_ROWS)

    @property
    def splits(self) -> int:
        """Warps that have the same rows, in a tile too short to give each warp its own.

        They divide the keys between them for the scores, and the columns for the output.
        """
        return max(WARPS * WARP_ROWS // self.tile_rows, 1)

    @property
    def matrix_rows(self) -> int:
        """Of a warpgroup's four warps together."""
        return self.tile_rows * self.splits // self.warpgroups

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
    scales: list[Any]
    """Likewise, where those are fp4."""
    widened: Any
    """For an fp8 pool: the keys or the values in use, as float16."""
    queries: Any
    scores: Any
    """Where warps that have the same rows exchange their scores."""


def scratch_shapes(config: PortableConfig) -> Scratch:
    block, rows, widths = config.block, config.tile_rows, config.widths
    scores = jax.ShapeDtypeStruct((1, rows, block + 8), jnp.float32)
    stage = functools.partial(matrices, config.stages, block)
    loaded, scales = [stage(width, config.pool_type) for width in widths], []
    if config.unpacks:
        loaded = [stage(width // 2, jnp.uint8) for width in widths]
        scales = [stage(width // SCALED, jnp.uint8, SCALE_WORD_BYTES) for width in widths]
    return Scratch(
        loaded=loaded,
        scales=scales,
        widened=matrices(1, block, max(widths), config.dtype) if config.quantized else None,
        queries=matrices(
            config.warpgroups, config.query_rows, widths[0] // config.kv_heads, config.dtype
        ),
        scores=scores if config.splits > 1 else None,
    )


def choose_config(
    q: Array, pages: KVPages, batch: RaggedBatch, options: AttentionOptions
) -> PortableConfig | None:
    """The first shape that fits the card, or None if the heads are too wide for any."""
    card, (num_tokens, num_heads, _) = targets.card(), q.shape
    shares_prefix = uses_shared_prefix(num_tokens, batch, options)
    longest = num_tokens if shares_prefix else min(batch.max_query_len, num_tokens)
    queries, room = longest * num_heads // pages.num_kv_heads, card.shared_bytes + _RESERVED_BYTES
    shapes = _shapes(pages, queries, options.batch_invariant)
    if isinstance(code_of(pages), Fp4) and not options.batch_invariant:
        shapes = itertools.chain(_unpacking_shapes(pages, queries), shapes)
    for tile_rows, residents, block, stages, kv_heads, unpacks, warpgroups in shapes:
        group = num_heads // pages.num_kv_heads * kv_heads
        group_slices = math.ceil(group / tile_rows)
        tile_heads = math.ceil(group / group_slices)
        head_slices = num_heads // group * group_slices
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
            sources=find_sources(pages, kv_heads),
            code=code_of(pages),
            quantized=pages.dtype.itemsize == 1,
            shares_prefix=shares_prefix,
            invariant=options.batch_invariant,
            rereads_keys=batch.max_query_len > tile_rows // tile_heads,
            dtype=product_type(q, pages),
            tile_rows=tile_rows,
            v_head_dim=pages.v_head_dim,
            pool_type=pages.dtype,
            warpgroups=warpgroups,
            unpacks=unpacks,
            kv_heads=kv_heads,
        )
        if residents * (shared_bytes(scratch_shapes(config)) + _RESERVED_BYTES) <= room:
            return config
    return None


class _Shape(NamedTuple):
    tile_rows: int
    residents: int
    """Thread blocks on each multiprocessor."""
    block: int
    stages: int
    kv_heads: int = 1
    unpacks: bool = False
    warpgroups: int = 1


def _unpacking_shapes(pages: KVPages, queries: int) -> Iterator[_Shape]:
    """For fp4 and few queries, the fastest first. Warps with heads of their own repeat no work."""
    if queries > 2 * WARP_ROWS:
        return
    side_by_side = [n for n in (4, 2) if queries <= WARP_ROWS and pages.num_kv_heads % n == 0]
    tiles = [(n * WARP_ROWS, n) for n in side_by_side]
    tiles += [(rows, 1) for rows in (16, 32) if rows >= queries]
    for rows, kv_heads in tiles:
        splits = WARPS * WARP_ROWS // rows
        if not _holds_output(rows, pages.v_head_dim) or pages.v_head_dim % (splits * CHUNK):
            continue
        for residents, block in itertools.product((_WARPGROUPS, 1), (64, 32)):
            if block >= 16 * splits:
                yield _Shape(rows, residents, block, 2, kv_heads, unpacks=True)


def _shapes(pages: KVPages, queries: int, invariant: bool) -> Iterator[_Shape]:
    """The fastest first.

    Taller tiles read each key less often, and two thread blocks hide each other's waits. Where
    one warpgroup's registers cannot hold the tallest tile's output, two share the keys.
    """
    is_plain = code_of(pages) is None and pages.dtype.itemsize > 1
    possible = {rows: 1 for rows in _TILE_ROWS if _holds_output(rows, pages.v_head_dim)}
    if is_plain and max(possible, default=0) == WARPS * WARP_ROWS:
        possible = {2 * WARPS * WARP_ROWS: 2, **possible}
    enough = min((rows for rows in possible if rows >= queries), default=_TILE_ROWS[0])
    token_bytes = sum(source.width for source in find_sources(pages)) * pages.dtype.itemsize
    # Keys and values load while the other is in use, but a latent block is both.
    fewest_stages = 2 if pages.is_latent else 1
    for rows, warpgroups in (each for each in possible.items() if each[0] <= enough):
        warp_rows, outputs = max(rows // warpgroups // WARPS, WARP_ROWS), rows * pages.v_head_dim
        is_prefill = rows >= WARPS * WARP_ROWS
        longest = _PREFILL_KEYS if is_prefill else _BLOCK_BYTES // token_bytes
        longest = min(longest, (_MAX_NUMBERS - outputs // warpgroups // WARPS) // warp_rows)
        if invariant:  # The block decides the order of the sums, so all tiles have the same.
            longest = _PREFILL_KEYS if token_bytes <= _BLOCK_BYTES // _PREFILL_KEYS else _BLOCKS[-1]
        blocks = [longest] if invariant else [n for n in _BLOCKS if n <= max(longest, _BLOCKS[-1])]
        for residents in range(_WARPGROUPS // warpgroups, 0, -1):
            keys = _PREFILL_KEYS if is_prefill else _BYTES_IN_FLIGHT / (residents * token_bytes)
            for block in blocks:
                most = min(math.ceil(keys / block) + fewest_stages - 1, _MAX_STAGES)
                for stages in range(most, fewest_stages - 1, -1):
                    yield _Shape(rows, residents, block, stages, warpgroups=warpgroups)


def _holds_output(tile_rows: int, v_head_dim: int) -> bool:
    splits = max(WARPS * WARP_ROWS // tile_rows, 1)
    return v_head_dim % (8 * splits) == 0 and tile_rows * v_head_dim <= WARPS * _MAX_OUTPUTS
