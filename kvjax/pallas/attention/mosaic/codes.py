"""Number formats with scales inside their rows, which the kernels decode as they load them.

Threads read a block's keys straight from the pool, 64 columns at a time, and put them in shared
memory as bfloat16. From there on the pool might as well hold that.
"""

import abc
import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.gpu_ops import Ref
from kvjax.pallas.pages import KVPages

COLUMNS = 64
DECODED = ops.row_layout(4, 16, vector=8)
"""A thread has 16 adjacent values, which in fp4 share a scale."""
_FRACTION_BITS = 23

Pending = Callable[[], Array]
"""Loads that have started. Calling it waits for them, and gives bfloat16 in `DECODED`."""


class Code(abc.ABC):
    @abc.abstractmethod
    def read(
        self, pools: Sequence[Ref], which: int, slots: Array, head: Array, column: int
    ) -> Pending:
        """`COLUMNS` values of the keys or the values, from `column` of the head at column `head`.

        `pools` are bytes, with a row for each slot. Slots out of range give zeros.
        """

    def prefetch(self, pools: Sequence[Ref], slots: Array) -> None:  # noqa: B027
        """Have rows brought into L2, if they are too long for a thread to load at once."""

    def pieces(
        self, pools: Sequence[Ref], which: int, slots: Array, head: Array, width: int, ahead: int
    ) -> Iterator[tuple[int, Array]]:
        """(column, values) for a head's whole width. Loads run `ahead` pieces before their use."""
        columns = range(0, width, COLUMNS)
        reads = (self.read(pools, which, slots, head, column) for column in columns)
        started = collections.deque(itertools.islice(reads, ahead))

        def finish() -> Iterator[tuple[int, Array]]:
            for column in columns:
                yield column, started.popleft()()
                started.extend(itertools.islice(reads, 1))

        return finish()


@dataclasses.dataclass(frozen=True)
class Fp8Blocks(Code):
    """`rank` values in e4m3, a float32 scale for every 128, and then the rest in bfloat16."""

    rank: int

    def read(
        self, pools: Sequence[Ref], which: int, slots: Array, head: Array, column: int
    ) -> Pending:
        if column >= self.rank:
            return _read_plain(
                pools[0], slots, self.rank + self.rank // 32 + 2 * (column - self.rank)
            )
        start = self.rank // 4 + column // 128
        scales = ops.gather(pools[0], slots, DECODED, start=start, dtype=jnp.float32)
        return _read_fp8(pools[0], slots, column, lambda: scales)

    def prefetch(self, pools: Sequence[Ref], slots: Array) -> None:
        ops.prefetch(pools[0], slots, DECODED, start=0, width=pools[0].shape[1])


@dataclasses.dataclass(frozen=True)
class Fp8Powers(Code):
    """`rank` values in e4m3, and then the rest in bfloat16.

    After all of a page's rows come their scales: an exponent for every 64 values.
    """

    rank: int
    value_bytes: int
    page_rows: int

    def read(
        self, pools: Sequence[Ref], which: int, slots: Array, head: Array, column: int
    ) -> Pending:
        (pool,), number = pools, column // COLUMNS
        page, first, scales = self._locate(pool, slots)
        if column >= self.rank:
            return _read_plain(pool, page, first + 2 * column - self.rank)
        word = ops.gather(pool, page, DECODED, start=(scales + number) >> 2, dtype=jnp.int32)

        def power() -> Array:
            bits = ((word >> 8 * (number % 4)) & 255) << _FRACTION_BITS
            return lax.bitcast_convert_type(bits, jnp.float32)

        return _read_fp8(pool, page, first + column, power)

    def prefetch(self, pools: Sequence[Ref], slots: Array) -> None:
        page, first, scales = self._locate(pools[0], slots)
        for start, width in ((first, self.value_bytes), (scales, 1)):
            ops.prefetch(pools[0], page, DECODED, start=start, width=width)

    def _locate(self, pool: Ref, slots: Array) -> tuple[Array, Array, Array]:
        """The first slot of each one's page, and the bytes from there to its values and scales."""
        row = lax.rem(jnp.maximum(slots, 0), jnp.int32(self.page_rows))
        scales = self.page_rows * self.value_bytes + row * (pool.shape[1] - self.value_bytes)
        return slots - row, row * self.value_bytes, scales


def _read_plain(pool: Ref, rows: Array, byte: Array | int) -> Pending:
    values = ops.gather(
        pool, rows, DECODED, start=byte >> 1, width=COLUMNS, dtype=jnp.bfloat16, alignment=8
    )
    return lambda: values


def _read_fp8(pool: Ref, rows: Array, byte: Array | int, scales: Callable[[], Array]) -> Pending:
    values = ops.gather(pool, rows, DECODED, start=byte, width=COLUMNS, dtype=jnp.float8_e4m3fn)

    def decode() -> Array:
        wide = values.astype(jnp.float16).astype(jnp.float32)
        return (wide * ops.spread(scales(), COLUMNS, DECODED)).astype(jnp.bfloat16)

    return decode


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CodedPages(KVPages):
    """Buffers of bytes, described as the bfloat16 pages that they stand for."""

    code: Code = dataclasses.field(metadata={"static": True})

    @property
    def holds_bits(self) -> bool:
        return False


def code_of(pages: KVPages) -> Code | None:
    return pages.code if isinstance(pages, CodedPages) else None
