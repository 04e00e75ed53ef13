"""Where a recurrent state lies when it spans ordinary pages of KV.

A state is striped over the KV pool's keys and values, or over its one latent buffer. Each tensor of
each layer is cut into equal consecutive parts, one for each of those buffers, which all have it at
the same offset. A layer's tensors lie one after another. Offsets count through the *rows* of a
page, one for each layer of KV, and then through the state's pages.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping

from kvjax.planning.layout import Buffer, PoolLayout
from kvjax.planning.limits import MAX_INDEX

_WORD_BYTES = 4
"""A row must be whole words, so that no number of a state lies in two of them."""
_LARGEST_PIECE = 4096


@dataclasses.dataclass(frozen=True)
class Stripes:
    """How the states of one arena lie in the pages of another, its *home*."""

    home: int
    """An index into `Plan.arenas`."""
    pool: int
    """The home's pool whose first `num_buffers` buffers hold the states."""
    num_buffers: int
    span: int
    """The pages of one state."""
    places: tuple[tuple[int, str, int, int], ...]
    """For each tensor: its pool, its name, its first layer's offset, and the bytes of a layer."""

    def place(self, pool: int, name: str) -> tuple[int, int]:
        """The offset of a tensor's first layer, and the bytes from each layer to the next."""
        return next(each[2:] for each in self.places if each[:2] == (pool, name))


def piece_bytes(row_bytes: int) -> int:
    """Parts are padded to whole pieces of this size, none of which crosses the end of a row."""
    return math.gcd(row_bytes, _LARGEST_PIECE)


def stripe(
    states: Mapping[int, PoolLayout], kv: PoolLayout, *, home: int, pool: int, tp: int
) -> Stripes | None:
    """Lay the pools `states`, by index, over the pool `kv`. None if that does not suit them."""
    if not (buffers := _equal_buffers(kv, tp)):
        return None
    places, offset, piece = [], 0, piece_bytes(buffers[0].page_bytes)
    for index, layout in states.items():
        sizes = [piece * -(-each.page_bytes // (len(buffers) * piece)) for each in layout.buffers]
        starts, stride = itertools.accumulate(sizes, initial=offset), sum(sizes)
        places += [
            (index, b.name, at, stride) for b, at in zip(layout.buffers, starts, strict=False)
        ]
        offset += layout.num_layers * stride
    span = -(-offset // (kv.num_layers * buffers[0].page_bytes))
    return Stripes(home, pool, len(buffers), span, tuple(places)) if offset <= MAX_INDEX else None


def _equal_buffers(kv: PoolLayout, tp: int) -> tuple[Buffer, ...]:
    """The pool's keys and values, if they are plain, alike, and each device's own."""
    if kv.is_tpu or kv.kernel_dtype is None or kv.tokens_per_row > 1:
        return ()
    buffers = kv.buffers[: len(kv.heads.field_names)]
    # Devices hold different heads of a state, so an array that they all hold alike cannot take it.
    is_replicated = tp > 1 and buffers[0].shard_axis is None
    is_alike = len({(buffer.page_shape, buffer.dtype) for buffer in buffers}) == 1
    is_words = buffers[0].page_bytes % _WORD_BYTES == 0
    return buffers if is_alike and is_words and not is_replicated else ()
