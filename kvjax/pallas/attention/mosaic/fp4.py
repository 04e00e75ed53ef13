"""fp4 rows, decoded on their way to shared memory."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas import gpu_rows
from kvjax.pallas.attention.mosaic.codes import COLUMNS, DECODED, Code, Pending
from kvjax.pallas.gpu_ops import Ref

_WORDS = ops.row_layout(4, 2)


@dataclasses.dataclass(frozen=True)
class Fp4(Code):
    """The pools are the keys and the values, or latent rows, and then their scales."""

    def read(
        self, pools: Sequence[Ref], which: int, slots: Array, head: Array, column: int
    ) -> Pending:
        piece = lax.div(head + column, jnp.int32(COLUMNS))
        words = ops.gather(pools[which], slots, _WORDS, start=piece * 8, width=8, dtype=jnp.int32)
        scales = pools[len(pools) // 2 + which]
        exponents = ops.gather(scales, slots, DECODED, start=piece, dtype=jnp.int32)
        return lambda: gpu_rows.decode_fp4(words, exponents, _WORDS, DECODED)
