"""The pages of one arena as bytes: their parts, their batches, and their stored values."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.plans import Plan, arena_page_bytes
from kvjax.tiers.device_pages import DevicePages, Part
from kvjax.tiers.host_pages import MAX_COPY_PAGES, Piece
from kvjax.tiers.values import MAX_PAYLOAD_BYTES

_BATCH_BYTES = 64 << 20
_DIRECT_FACTOR = 4
"""A direct copy stages nothing in device memory, so it can be this much larger."""
_BATCH_PAGES = MAX_COPY_PAGES // _DIRECT_FACTOR


class PageFormat:
    """What this process holds of each page of an arena."""

    def __init__(self, plan: Plan, arena: int, parts: Sequence[Part]) -> None:
        self.parts, stripes = tuple(parts), plan.arenas[arena].stripes
        self.no_pages = np.zeros((0, stripes.span) if stripes else 0, np.int32)
        """An empty list of device pages."""
        layouts = [plan.pools[part.pool] for part in parts]
        buffers = [plan.pools[part.pool].buffers[part.buffer] for part in parts]
        self.pieces = [
            Piece((layout.num_layers, *buffer.page_shape), np.dtype(buffer.dtype))
            for layout, buffer in zip(layouts, buffers, strict=True)
        ]
        self.page_bytes = sum(piece.num_bytes for piece in self.pieces)
        self.description = [
            [
                buffer.name,
                # On CPU, bf16 and fp8 are kept as integers of the same bytes.
                layout.kv_dtype,
                dtype.itemsize,
                list(shape),
                [0, 1] if buffer.shard_axis is None else [part.shard, plan.tp],
            ]
            for part, layout, buffer, (shape, dtype) in zip(
                parts, layouts, buffers, self.pieces, strict=True
            )
        ]
        # From the plan alone, so that every rank cuts a transfer into the same batches.
        device_bytes = arena_page_bytes(plan, arena)
        most = min(_BATCH_BYTES // max(1, device_bytes), _BATCH_PAGES, plan.arenas[arena].num_pages)
        largest = 1 << max(0, most.bit_length() - 1)
        self.batch_sizes = sorted({max(1, largest >> shift) for shift in (0, 3, 6)})
        self.direct_sizes = list(self.batch_sizes)
        if 2 * largest <= plan.arenas[arena].num_pages:
            self.direct_sizes.append(_DIRECT_FACTOR * largest)

    def batches(self, count: int, sizes: Sequence[int] = ()) -> Iterator[tuple[slice, int]]:
        """Cut `count` pages into spans, each with the fixed size that it is padded to."""
        start, sizes = 0, sizes or self.batch_sizes
        while start < count:
            fitting = [size for size in sizes if size <= 2 * (count - start)]
            size = fitting[-1] if fitting else sizes[0]
            yield slice(start, min(count, start + size)), size
            start += size

    def batch_size(self, count: int) -> int:
        """The size of one batch for `count` pages, which are no more than the largest holds."""
        return next(size for size in self.batch_sizes if size >= count)

    def new_blocks(self, size: int) -> list[np.ndarray]:
        return [piece.zeros(size) for piece in self.pieces]

    def unpack(self, payload: memoryview, page: Sequence[np.ndarray]) -> None:
        """Copy a value's payload into an array for each piece."""
        source, start = np.frombuffer(payload, np.uint8), 0
        for array, piece in zip(page, self.pieces, strict=True):
            size = piece.num_bytes
            array.reshape(-1).view(np.uint8)[:] = source[start : start + size]
            start += size


def page_formats(plan: Plan, device: DevicePages) -> list[PageFormat]:
    return [PageFormat(plan, arena, device.parts(arena)) for arena in range(len(plan.arenas))]


def check_storable(formats: Sequence[PageFormat]) -> None:
    if (size := max((each.page_bytes for each in formats), default=0)) > MAX_PAYLOAD_BYTES:
        raise InvalidArgumentError(
            f"A page of this cache has {size} bytes, and a stored value holds at most "
            f"{MAX_PAYLOAD_BYTES}. Plan a smaller page_size."
        )


def padded(pages: np.ndarray, size: int) -> np.ndarray:
    """A new int32 array of `size` pages. The reserved page 0 fills it up."""
    ids = np.zeros((size, *pages.shape[1:]), np.int32)
    ids[: len(pages)] = pages
    return ids
