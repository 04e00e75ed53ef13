"""Index scores over pages: `q . key` for each head, or the sum over heads of `w * relu(q . key)`.

A thread block keeps a few tokens' queries in shared memory, and streams a share of their sequence's
keys through its registers, as the rows of its products. So the sum over heads stays within a few
threads, and the warps never wait for each other's keys.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import ampere, gpu_rows, targets
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import Matrix
from kvjax.pallas.gpu_ops import MATRIX, Ref
from kvjax.pallas.padding import round_up
from kvjax.pallas.selection import operands
from kvjax.pallas.selection.operands import ROWS
from kvjax.pallas.selection.products import Products, WarpgroupProducts, WarpProducts

_MAX_DIM = 256
_MAX_SCALED_DIM = 128
"""Wider keys in fp8 have several scales."""
_MOST_TOKENS = 32
_WORD = 16
"""Bytes. The pool is addressed in these, since a page of fp8 keys is no whole number of keys."""
_SPARE_BYTES = 4096
"""Of shared memory, for a thread block's padding and what the driver takes."""
_BLOCKS_PER_MULTIPROCESSOR = 8
_BLOCK = 128
"""Keys in one product, if they are no wider than that. Registers hold half as many wider ones."""


@dataclasses.dataclass(frozen=True)
class Keys:
    """Pages of bfloat16 keys, or of all their keys in e4m3 and then a float32 scale for each."""

    page_size: int
    dim: int
    is_fp8: bool

    @property
    def key_bytes(self) -> int:
        return self.dim * (1 if self.is_fp8 else 2)

    @property
    def page_bytes(self) -> int:
        return self.page_size * (self.key_bytes + 4 * self.is_fp8)


class Places(NamedTuple):
    """Where each token's keys lie."""

    table: Array
    page_offset: Array
    rows: Array
    """[T]: of the table."""
    ends: Array
    """[T]: how many keys to score."""


class _Inputs(NamedTuple):
    q: Ref
    weights: Ref | None
    pool: Ref
    table: Ref
    page_offset: Ref
    rows: Ref
    ends: Ref


@dataclasses.dataclass(frozen=True)
class _Config:
    keys: Keys
    num_heads: int
    products: Products
    block: int
    """Keys in one product."""
    tile_tokens: int = 1
    splits: int = 1
    """Thread blocks that take turns with the blocks of a tile's keys."""

    @property
    def groups(self) -> int:
        """Products for one token."""
        return -(-self.num_heads // self.products.heads)

    @property
    def token_rows(self) -> int:
        return self.groups * self.products.heads

    @property
    def token_bytes(self) -> int:
        """Of shared memory, at most: each row has its padding and its weight."""
        return self.token_rows * (2 * self.products.width + _WORD + 4)


def _configure(keys: Keys, num_heads: int) -> _Config:
    heads = min(max(1 << (num_heads - 1).bit_length(), 8), ROWS)
    width = round_up(keys.dim, 64 if keys.is_fp8 else 32)
    kind = WarpgroupProducts if targets.card().is_hopper else WarpProducts
    return _Config(keys, num_heads, kind(heads, width), _BLOCK if width <= 128 else ROWS)


def can_score(keys: Keys, num_heads: int, num_pages: int) -> bool:
    """Whether the kernel has a shape for these keys, and can address that many pages of them."""
    return (
        keys.dim <= (_MAX_SCALED_DIM if keys.is_fp8 else _MAX_DIM)
        and keys.key_bytes % _WORD == keys.page_bytes % _WORD == 0
        and num_pages * keys.page_bytes < _WORD << 31
        and _configure(keys, num_heads).token_bytes <= targets.card().shared_bytes - _SPARE_BYTES
    )


def index_scores(
    q: Array,
    weights: Array | None,
    pool: Array,
    keys: Keys,
    places: Places,
    max_query_len: int,
    *,
    interpret: bool,
) -> Array:
    """float32 `[T, heads, capacity or more]`, or with `weights`, `[T, 1, capacity or more]`.

    Only each token's first `places.ends` scores are set.
    """
    (num_tokens, num_heads, _), config = q.shape, _configure(keys, q.shape[1])
    num_blocks = -(-places.table.shape[1] * keys.page_size // config.block)
    # A multiprocessor holds two thread blocks, so that one multiplies while the other sums.
    fitting = max((targets.card().shared_bytes // 2 - _SPARE_BYTES) // config.token_bytes, 1)
    size = min(fitting, max_query_len, num_tokens, _MOST_TOKENS)
    num_tiles = -(-num_tokens // size)
    splits = _BLOCKS_PER_MULTIPROCESSOR * targets.card().multiprocessors // num_tiles
    config = dataclasses.replace(config, tile_tokens=size, splits=min(max(splits, 1), num_blocks))

    rows, heads = round_up(size * config.token_rows, ROWS), config.products.heads
    weight_buffer = jax.ShapeDtypeStruct((rows // ROWS, ROWS // heads, heads), jnp.float32)
    shape = num_tokens, num_heads if weights is None else 1, num_blocks * config.block
    inputs = _Inputs(
        q,
        None if weights is None else weights.astype(jnp.float32).ravel(),
        pool.reshape(-1, _WORD // pool.dtype.itemsize),
        *places._replace(page_offset=places.page_offset.reshape(1)),
    )
    (scores,) = ops.launch(
        functools.partial(_kernel, config),
        (inputs,),
        outputs=[jax.ShapeDtypeStruct(shape, jnp.float32)],
        scratch=[config.products.buffer(rows), ampere.all_shared(weight_buffer)],
        name="index_scores",
        grid={"tile": num_tiles, "split": config.splits},
        interpret=interpret,
    )
    return scores


def _kernel(config: _Config, inputs: _Inputs, out: Ref, queries: Ref, weights: Ref) -> None:
    first = lax.axis_index("tile") * config.tile_tokens
    last = jnp.minimum(first + config.tile_tokens, out.shape[0])
    first_key = lax.axis_index("split") * config.block

    def score_run(token: Array) -> Array:
        row = inputs.rows[token]
        end, end_key = lax.while_loop(
            lambda run: (run[0] < last) & (inputs.rows[jnp.minimum(run[0], last - 1)] == row),
            lambda run: (run[0] + 1, jnp.maximum(run[1], inputs.ends[run[0]])),
            (token + 1, inputs.ends[token]),
        )
        run = _Run(config, inputs, out, queries, weights, token, end, row, end_key)
        lax.cond(first_key < end_key, lambda: run.score(first_key), lambda: None)
        return end

    lax.while_loop(lambda token: token < last, score_run, first)


class _Run(NamedTuple):
    """Consecutive tokens that have the same row of the table."""

    config: _Config
    inputs: _Inputs
    out: Ref
    queries: Ref
    weights: Ref
    first: Array
    end: Array
    row: Array
    end_key: Array

    def score(self, first_key: Array) -> None:
        """While one block is multiplied, the next one's keys load, and the pages of the third."""
        config, stride = self.config, self.config.splits * self.config.block
        page_offset = self.inputs.page_offset[0]
        pages = self._find_pages(first_key), self._find_pages(first_key + stride)
        loading = self._load_keys(first_key, pages[0] + page_offset)
        self._load_queries()

        def score_block(number: Array, carry: Any) -> Any:
            ((words, scales), pages), start = carry, first_key + number * stride
            keys = operands.from_words(words, operands.word_layout(4), config.keys.is_fp8)
            loading = self._load_keys(start + stride, pages + page_offset)
            pages = self._find_pages(start + 2 * stride)
            store = self._store_heads if self.inputs.weights is None else self._store_sum
            lax.fori_loop(self.first, self.end, lambda t, _: store(t, start, keys, scales), None)
            return loading, pages

        num_blocks = lax.div(self.end_key - first_key + stride - 1, jnp.int32(stride))
        lax.fori_loop(jnp.int32(0), num_blocks, score_block, (loading, pages[1]))

    def _find_pages(self, first_key: Array) -> Array:
        keys = first_key + ops.row_numbers(self.config.block, MATRIX)
        rows = jnp.where(keys < self.end_key, keys * 0 + self.row, -1)
        columns = lax.div(keys, jnp.int32(self.config.keys.page_size))
        return ops.gather(self.inputs.table, rows, MATRIX, start=columns)

    def _load_keys(self, first_key: Array, pages: Array) -> tuple[Array, Array | None]:
        """Their words, and their scales."""
        about, pool = self.config.keys, self.inputs.pool
        keys = first_key + ops.row_numbers(self.config.block, MATRIX)
        pages = jnp.where(keys < self.end_key, pages * (about.page_bytes // _WORD), -1)
        offsets, width = lax.rem(keys, jnp.int32(about.page_size)), about.key_bytes // 4
        layout = operands.word_layout(4)
        words = ops.gather(pool, pages, layout, start=offsets * width, width=width, dtype=jnp.int32)
        if not about.is_fp8:
            return words, None
        offsets += about.page_size * width
        return words, ops.gather(pool, pages, MATRIX, start=offsets, dtype=jnp.float32)

    def _load_queries(self) -> None:
        config, inputs, per_token = self.config, self.inputs, jnp.int32(self.config.token_rows)
        layout = operands.word_layout(8 if config.keys.is_fp8 else 4)

        def load(slab: Array, _: None) -> None:
            rows = slab * ROWS + ops.row_numbers(ROWS, MATRIX)
            tokens, heads = self.first + lax.div(rows, per_token), lax.rem(rows, per_token)
            rows = jnp.where(heads < config.num_heads, tokens * config.num_heads + heads, -1)
            words = ops.gather(inputs.q, rows, layout, width=config.keys.dim // 2, dtype=jnp.int32)
            if inputs.weights is not None:
                weights = ops.gather(inputs.weights, rows, MATRIX)
                gpu_rows.put(Matrix(self.weights, slab, config.products.heads), weights, MATRIX)
            config.products.put(self.queries, slab, operands.from_words(words, layout, False))

        ampere.sync()
        num_slabs = lax.div((self.end - self.first) * per_token + ROWS - 1, jnp.int32(ROWS))
        lax.fori_loop(jnp.int32(0), num_slabs, load, None)
        ampere.sync()

    def _store_sum(self, token: Array, first_key: Array, keys: Array, scales: Array | None) -> None:
        products, rows = self.config.products, ops.row_numbers(len(keys), MATRIX)
        per_slab, sums = jnp.int32(ROWS // products.heads), []
        for group in self._groups(token):
            slab = Matrix(self.weights, lax.div(group, per_slab), products.heads)
            weights = gpu_rows.get(slab, rows * 0 + lax.rem(group, per_slab), MATRIX, slab.width)
            scores = products.multiply(keys, self.queries, group)
            sums.append((jnp.maximum(scores, 0.0) * weights).sum(axis=1))
        total = sum(sums[1:], sums[0])
        total = total if scales is None else total * scales
        ops.scatter(self.out, rows * 0 + token, total, MATRIX, start=first_key + rows)

    def _store_heads(
        self, token: Array, first_key: Array, keys: Array, scales: Array | None
    ) -> None:
        products, (_, num_heads, length) = self.config.products, self.out.shape
        columns = ops.spread(first_key + ops.row_numbers(len(keys), MATRIX), products.heads, MATRIX)
        for number, group in enumerate(self._groups(token)):
            scores = products.multiply(keys, self.queries, group)
            if scales is not None:
                scores *= ops.spread(scales, products.heads, MATRIX)
            heads = number * products.heads + ops.column_numbers(scores.shape, MATRIX)
            places = jnp.where(
                heads < num_heads, (token * num_heads + heads) * length + columns, -1
            )
            bits = lax.bitcast_convert_type(scores, jnp.int32)
            gpu_rows.store_each(self.out, places, bits, MATRIX)

    def _groups(self, token: Array) -> list[Array]:
        count = self.config.groups
        return [(token - self.first) * count + number for number in range(count)]
