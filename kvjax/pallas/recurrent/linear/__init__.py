"""Linear recurrences over a matrix `S [V, K]` for each head. For each token:

    S = S * exp(g)
    u = beta * (v - S @ k)    # The delta rule. Without `beta`, as in Mamba-2, u = v.
    S = S + outer(u, k)
    o = S @ q

Each op takes `(tokens, states, batch)`, and gives float32 `o [T, Hv, V]` and the new states.
"""

import dataclasses
from typing import Self

import jax
from jax import Array, lax

from kvjax.pallas.backends import Op
from kvjax.pallas.recurrent.states import keep_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """The float32 inputs of a recurrence. A token of zeros leaves a state as it is."""

    q: Array
    """[T, H, K]. Each of these heads serves `Hv / H` consecutive value heads."""
    k: Array
    """[T, H, K]"""
    v: Array
    """[T, Hv, V]"""
    g: Array
    """[T, Hv, 1], or [T, Hv, K] to decay each channel by itself."""
    beta: Array | None
    """[T, Hv, 1]"""
    precision: lax.Precision = dataclasses.field(metadata={"static": True})
    """Of matrix products."""

    def take(self, indices: Array, is_real: Array) -> Self:
        """The tokens at `indices`, of any shape, with zeros in place of those that are not real."""
        return jax.tree.map(lambda x: keep_rows(is_real, x.at[indices].get(mode="clip")), self)


gated_delta = Op(__name__, "gated_delta")
ssd = Op(__name__, "ssd")
