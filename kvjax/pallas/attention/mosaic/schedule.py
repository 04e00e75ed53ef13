"""Dividing a ragged batch evenly between the GPU's thread blocks.

Every tile of queries costs one *unit* to set up and one for each block of keys. The units of all
tiles lie end to end, and each worker takes an equal share, whatever the sequences' lengths. A tile
that crosses from one share into the next is computed in *parts*, which a second kernel merges. For
results that must not depend on the batch, it goes whole to the worker in whose share it starts.

Parts cost time too. So if it is sooner done, the tiles are dealt out by number instead, and gaps
between them keep each worker's within its share.

Where tiles read the same keys, the order lets the workers do so at about the same time, so that all
but the first find them in the L2 cache.

The tables do not depend on the layer, so XLA computes them once for all unrolled layers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.attention.mosaic.config import Config
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch, find_segments

_MIN_SHARE = 3
"""Units. Smaller parts would cost more to merge than they save."""
_MIN_SHARED_BLOCKS = 2
"""A shorter prefix costs more to merge than to read again."""


class Tile(NamedTuple):
    """A row of the tile table."""

    token: Array
    """The first of its tokens, among `Schedule.queries`."""
    num_tokens: Array
    row: Array
    """Of the page table."""
    position: Array
    """The last key that the first token may see, but for an image span."""
    first_key: Array
    """Where its first block starts."""
    end_key: Array
    kv_len: Array
    """Of its sequence. 0 for padding, and for the tiles of a shared prefix."""
    first_unit: Array
    end_unit: Array
    slot: Array
    """Where its first part goes among the partial results, or -1 if it gives the output itself."""
    prefix: Array
    """If other tiles have done a shared prefix for its token: that token's place in them, as
    `tile * tile_tokens + offset`. Otherwise -1."""


class Worker(NamedTuple):
    """A row of the worker table. Worker `w`'s share starts at unit `w * share`."""

    first_tile: Array
    end_tile: Array
    share: Array


class Part(NamedTuple):
    """What one worker does of one tile."""

    tile: Tile
    first_key: Array
    num_blocks: Array
    blocks_before: Array
    """In the worker's earlier parts."""
    slot: Array
    """Where its result goes among the partial results, or -1 for the output."""
    has_sinks: Array
    """True for exactly one of the parts that a token is in."""
    number: Array
    """Among the worker's parts."""
    is_last: Array
    next_tile: Callable[[], Tile]
    """Reads the tile of the worker's next part, if there is one."""


class Schedule(NamedTuple):
    workers: Array
    tiles: Array
    """int32 tables of `Worker`s and of `Tile`s."""
    queries: Array
    """The step's own, and for shared prefixes a second copy in which each group lies together."""


Row = TypeVar("Row", Tile, Worker)


def read_row(kind: type[Row], table: Any, index: Any) -> Row:
    return kind(*(table[index, column] for column in range(len(kind._fields))))


def locate_heads(config: Config) -> tuple[Array, Array]:
    """Within the kernel: this thread block's KV head, and where in its group the tiles start."""
    index, slices = lax.axis_index("heads"), jnp.int32(config.group_slices)
    return lax.div(index, slices), lax.rem(index, slices) * config.tile_heads


def has_keys(config: Config, options: AttentionOptions, tile: Tile, keys: Array) -> Array:
    """Within the kernel: whether the tile sees any of the pieces that start at these keys."""
    is_inside = keys < tile.end_key
    if config.invariant and options.is_local:
        is_inside &= keys + config.piece > options.first_visible(tile.position)
    return is_inside


def for_each_part(
    config: Config, workers: Any, tiles: Any, run: Callable[[Part], None], list_ends: Any = None
) -> Array:
    """Within the kernel, call `run` on each of this worker's parts. Returns their blocks."""
    index = lax.axis_index("worker")
    worker = read_row(Worker, workers, index)
    begin = index * worker.share

    in_order = _reorder(worker, tiles, begin) if config.rereads_keys else lambda number: number

    def run_part(number: Array, count: Array) -> Array:
        tile = read_row(Tile, tiles, in_order(number))
        is_first = tile.first_unit >= begin
        first_block = jnp.maximum(begin - tile.first_unit - 1, 0)
        end = (
            tile.end_unit if config.invariant else jnp.minimum(begin + worker.share, tile.end_unit)
        )
        end_block = end - tile.first_unit - 1
        if list_ends is not None:
            tile = tile._replace(end_key=jnp.minimum(tile.end_key, list_ends[tile.row]))
            needed = lax.div(tile.end_key + config.block - 1, jnp.int32(config.block))
            end_block = jnp.minimum(end_block, needed)
        num_blocks = jnp.maximum(end_block - first_block, 0)
        first_key = tile.first_key + first_block * config.block
        slot = jnp.where(is_first, tile.slot, index * config.tile_tokens)
        order = number - worker.first_tile, number + 1 == worker.end_tile
        has_sinks = is_first & (tile.kv_len > 0)

        def next_tile() -> Tile:
            return read_row(Tile, tiles, in_order(number + 1))

        run(Part(tile, first_key, num_blocks, count, slot, has_sinks, *order, next_tile))
        return count + num_blocks

    return lax.fori_loop(worker.first_tile, worker.end_tile, run_part, jnp.int32(0))


def _reorder(worker: Worker, tiles: Any, begin: Array) -> Callable[[Array], Array]:
    """Within the kernel: which of its tiles a worker takes in the place of each.

    Whole tiles come first, which keeps the workers of one head in step. Every other head takes
    them backwards, so that in a mixed batch some multiply for prefill while others read for decode.
    """
    first_tile = read_row(Tile, tiles, jnp.minimum(worker.first_tile, tiles.shape[0] - 1))
    skipped = (first_tile.first_unit < begin).astype(jnp.int32)
    first, last = worker.first_tile + skipped, worker.end_tile - 1
    is_backwards = (lax.axis_index("heads") & 1) == 1

    def in_order(number: Array) -> Array:
        number += skipped
        number = jnp.where(is_backwards & (number < last), first + last - 1 - number, number)
        return jnp.where(number <= last, number, worker.first_tile)

    return in_order


def num_slots(config: Config, num_tokens: int) -> int:
    """Tokens' worth of partial results.

    Only a worker's first tile can be a later part, which goes to slot `worker * tile_tokens`.
    First parts follow: one for each worker's last tile, or with a shared prefix, two a token.
    """
    later = config.workers * config.tile_tokens
    return later + (2 * num_tokens if config.shares_prefix else later)


def schedule(config: Config, q: Array, batch: RaggedBatch, options: AttentionOptions) -> Schedule:
    tiles, num_tiles = _query_tiles(config, len(q), batch, options)
    if config.shares_prefix:
        tiles, order = _split_off_prefixes(config, batch, tiles)
        q = q.at[order].get(mode="promise_in_bounds")
    blocks = _ceil_div(tiles.end_key - tiles.first_key, config.block)
    units = jnp.where(tiles.num_tokens > 0, 1 + blocks, 0)
    first_unit, share = _lay_out(config, units, num_tiles)
    end_unit = first_unit + units

    owner = lax.div(first_unit, share)
    is_split = (end_unit > (owner + 1) * share) & (not config.invariant)
    if config.shares_prefix:
        is_prefix = tiles.token >= len(q) // 2
        slot = jnp.where(is_split | is_prefix | (tiles.prefix >= 0), tiles.slot, -1)
    else:
        slot = jnp.where(is_split, (config.workers + owner) * config.tile_tokens, -1)
    tiles = tiles._replace(first_unit=first_unit, end_unit=end_unit, slot=slot)

    begin = jnp.arange(config.workers, dtype=jnp.int32)[:, None] * share
    end = jnp.minimum(begin + share, end_unit[-1])
    is_earlier = first_unit[None] < begin if config.invariant else end_unit[None] <= begin
    first_tile = is_earlier.sum(axis=1, dtype=jnp.int32)
    end_tile = (first_unit[None] < end).sum(axis=1, dtype=jnp.int32)
    return Schedule(_table(Worker(first_tile, end_tile, share)), _table(tiles), q)


def _lay_out(config: Config, units: Array, num_tiles: Array) -> tuple[Array, Array]:
    """Each tile's first unit, and a worker's share. Only the first `num_tiles` have units."""
    end_unit = _running_total(units)
    first_unit = end_unit - units
    share = jnp.maximum(_ceil_div(end_unit[-1], config.workers), _MIN_SHARE)
    if config.shares_prefix or len(units) == 1:
        return first_unit, share
    owner, round_ = _deal(num_tiles, len(units), config.workers)
    within = first_unit - first_unit.at[jnp.arange(len(units)) - round_].get(mode="clip")
    # Few tiles have several workers each, and are cut into equal parts.
    team = 1 if config.invariant else jnp.maximum(config.workers // jnp.maximum(num_tiles, 1), 1)
    dealt_share = jnp.maximum(_ceil_div((within + units).max(), team), _MIN_SHARE)
    dealt, is_sooner = owner * team * dealt_share + within, dealt_share <= share + config.cut_cost
    return jnp.where(is_sooner, dealt, first_unit), jnp.where(is_sooner, dealt_share, share)


def _query_tiles(
    config: Config, num_tokens: int, batch: RaggedBatch, options: AttentionOptions
) -> tuple[Tile, Array]:
    """The sequences' tiles and tiles without keys for the padding, and how many those are.

    Empty ones follow them.
    """
    starts, last_sequence = batch.query_start_loc, len(batch.rows) - 1
    if batch.max_query_len == 1:
        token = sequence = jnp.arange(num_tokens, dtype=jnp.int32)
        count = remaining = jnp.ones_like(token)
        num_tiles = jnp.int32(num_tokens)
    else:
        size = config.tile_tokens
        ends = jnp.append(starts[1:], jnp.int32(num_tokens))
        most = min(num_tokens // size + len(starts), num_tokens)
        sequence, number, used = find_segments(_ceil_div(ends - starts, size), most)
        num_tiles = used.sum(dtype=jnp.int32)
        if config.rereads_keys:
            worker, round_ = _deal(num_tiles, most, config.workers)
            place_in_round = jnp.where(round_ % 2 == 0, worker, config.workers - 1 - worker)
            order = jnp.where(used, round_ * config.workers + place_in_round, 0)
            sequence, number = sequence[order], number[order]
        token = starts[sequence] + number * size
        remaining = ends[sequence] - token
        count = jnp.where(used, jnp.minimum(remaining, size), 0)
    real = token < starts[-1]
    sequence = jnp.minimum(sequence, last_sequence)
    capacity = batch.table.shape[1] * config.page_size
    kv_len = jnp.where(real, jnp.clip(batch.kv_lens[sequence], 0, capacity), 0)
    position = kv_len - remaining if options.causal else kv_len
    alignment = config.block if config.invariant else config.piece
    first_key = _round_down(options.first_visible(jnp.maximum(position, 0)), alignment)
    end_key = position + count
    if batch.span_ends is not None:
        offsets = jnp.minimum(jnp.arange(config.tile_tokens)[None], count[:, None] - 1)
        span_ends = batch.span_ends.at[token[:, None] + offsets].get(mode="clip")
        end_key = jnp.maximum(end_key, span_ends.max(axis=1))
    end_key = jnp.clip(end_key, 0, kv_len)
    row = jnp.clip(batch.rows[sequence], 0, len(batch.table) - 1)
    unset = [jnp.full_like(token, -1)] * 4
    return Tile(token, count, row, position, first_key, end_key, kv_len, *unset), num_tiles


def _deal(num_tiles: Array, size: int, workers: int) -> tuple[Array, Array]:
    """Deal tiles like a deck of cards, and list the first worker's, then the second's, and so on.

    Returns each place's worker and round. Every other round is dealt in reverse, since a sequence's
    tiles grow longer. Places from `num_tiles` to `size` have a worker past the last.
    """
    place, (rounds, rest) = jnp.arange(size, dtype=jnp.int32), jnp.divmod(num_tiles, workers)
    # The last round reaches only the first workers, or if it goes in reverse, only the last.
    is_odd = rounds % 2 == 1
    num_front = jnp.where(is_odd, workers - rest, rest)
    front_hand, back_hand = (jnp.where(more, rounds + 1, rounds) for more in (~is_odd, is_odd))
    in_back = place - num_front * front_hand
    hand = jnp.where(in_back < 0, front_hand, jnp.maximum(back_hand, 1))
    worker, round_ = jnp.divmod(jnp.where(in_back < 0, place, in_back), hand)
    worker += jnp.where(in_back < 0, 0, num_front)
    return jnp.where(place < num_tiles, worker, workers), jnp.where(place < num_tiles, round_, 0)


def _split_off_prefixes(config: Config, batch: RaggedBatch, own: Tile) -> tuple[Tile, Array]:
    """Start each decode tile after its group's prefix, and add tiles for the prefixes.

    Also returns the token that each of `Schedule.queries` is. Comparing all pairs of tokens takes
    a few fused kernels, where sorting them would take more.
    """
    assert batch.shared_len is not None
    token, size, num_tokens = own.token, config.tile_tokens, len(own.token)
    group = 0 if batch.shared_group is None else batch.shared_group
    hint, group = (
        jnp.broadcast_to(each, batch.rows.shape).at[token].get(mode="clip")
        for each in (batch.shared_len, group)
    )

    def count(pairs: Array) -> Array:
        return pairs.sum(axis=1, dtype=jnp.int32)

    hint, is_earlier = jnp.minimum(hint, own.end_key), token[None] < token[:, None]
    shares = hint >= _MIN_SHARED_BLOCKS * config.block
    is_with = (group[None] == group[:, None]) & shares[None] & shares[:, None]
    members, rank = count(is_with), count(is_with & is_earlier)
    length = jnp.where(is_with, hint[None], hint[:, None]).min(axis=1)
    length = jnp.where(members > 1, _round_down(length, config.piece), 0)

    # Groups lie in the order of their first tokens, and every `size`-th member opens a tile.
    leader = jnp.where(is_with, token[None], token[:, None]).min(axis=1)
    is_before = leader[None] < leader[:, None]
    opens = (length > 0) & (rank % size == 0)
    place, tile = count(is_before) + rank, count(is_before & opens[None]) + rank // size
    first_slot = config.workers * size
    prefix = jnp.where(length > 0, (num_tokens + tile) * size + rank % size, -1)
    own = own._replace(first_key=length, slot=first_slot + token, prefix=prefix)

    # No group has more tiles than two thirds of its members, unless a tile is a single token.
    numbers = token[: num_tokens if size == 1 else 2 * num_tokens // 3]
    is_opener = opens[None] & (tile[None] == numbers[:, None])
    first, num_members, row, end = (
        jnp.where(is_opener, each[None], 0).sum(axis=1, dtype=jnp.int32)
        for each in (place, jnp.minimum(members - rank, size), own.row, length)
    )
    first, zero = num_tokens + first, jnp.zeros_like(first)
    rest = zero, zero, zero, first_slot + first, zero - 1
    shared = Tile(first, num_members, row, end, zero, end, *rest)
    order = jnp.where(place[None] == token[:, None], token[None], 0).sum(axis=1, dtype=jnp.int32)
    return Tile(*map(jnp.concatenate, zip(own, shared, strict=True))), jnp.append(token, order)


def _running_total(counts: Array) -> Array:
    if len(counts) > 2048:
        return jnp.cumsum(counts, dtype=jnp.int32)
    # One fused kernel, where `cumsum` is several.
    index = jnp.arange(len(counts))
    return jnp.where(index[None] <= index[:, None], counts[None], 0).sum(axis=1, dtype=jnp.int32)


def _table(columns: tuple[Array, ...]) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*columns), axis=1).astype(jnp.int32)


def _ceil_div(value: Array, divisor: Array | int) -> Array:
    return (value + divisor - 1) // divisor


def _round_down(value: Array, multiple: int) -> Array:
    return value // multiple * multiple
