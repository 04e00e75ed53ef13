"""Formats that attention does not read: index keys, and the tokens that wait to be pooled."""

import dataclasses
from typing import Self

from kvjax.errors import InvalidArgumentError
from kvjax.planning.fields import Field
from kvjax.planning.formats import Format, check_fields, index_number
from kvjax.planning.limits import MAX_CONTEXT_LEN, MAX_WIDTH
from kvjax.planning.number_formats.base import NumberFormat
from kvjax.planning.number_formats.floats import FLOAT32


@dataclasses.dataclass(frozen=True)
class IndexKeys(Format):
    """The keys by which `select_tokens` chooses among the rows of another role."""

    dim: int
    top_k: int
    """How many of those rows it chooses. If one key stands for several, all of them count."""
    selects: str = "attention"
    """That role."""
    keeps_tail: bool = True
    """Whether it adds the last rows, which no key stands for yet."""
    block_size: int = 1
    """Above 1, each index head chooses whole blocks of tokens, by their largest `q . key`."""
    local_blocks: int = 0
    """The last blocks, the query's own included, that are among those whatever they score."""
    fp8: bool = False
    """Whether the keys are fp8 with a scale per 128 values, or unquantised."""

    def __post_init__(self) -> None:
        check_fields(self, 1, MAX_WIDTH, "dim")
        check_fields(self, 1, MAX_CONTEXT_LEN, "top_k", "block_size")
        check_fields(self, 0, self.top_k // self.block_size, "local_blocks")
        if self.local_blocks and self.block_size == 1:
            raise InvalidArgumentError("local_blocks needs a block_size above 1.")

    def fields(self, number: NumberFormat) -> tuple[Field, ...]:
        return (Field("index", (self.dim,), index_number(number, self.fp8)),)

    def shard(self, tp: int) -> Self:
        return self

    def describe(self) -> list[str]:
        return [f"index keys of {self.dim}"]

    def with_options(
        self, *, heavy_channel_num: int, packed_rows: bool | None, fp8_index: bool | None
    ) -> Self:
        return self if fp8_index is None else dataclasses.replace(self, fp8=fp8_index)


@dataclasses.dataclass(frozen=True)
class PoolingInputs(Format):
    """What `compress` is given for a token. It is kept until that token's rows are made."""

    dim: int

    is_kv = False

    def __post_init__(self) -> None:
        check_fields(self, 1, MAX_WIDTH, "dim")

    def fields(self, number: NumberFormat) -> tuple[Field, ...]:
        return (Field("inputs", (self.dim,), FLOAT32),)

    def shard(self, tp: int) -> Self:
        return self

    def describe(self) -> list[str]:
        return [f"{self.dim} float32 to pool"]
