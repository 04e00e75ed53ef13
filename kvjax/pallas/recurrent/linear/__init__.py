"""Linear recurrences over a matrix `S [V, K]` for each head. For each token:

    S = S * exp(g)
    u = beta * (v - S @ k)    # The delta rule. In Mamba-2, u = beta * v.
    S = S + outer(u, k)
    o = S @ q + skip * v

Each op takes `(tokens, skip, states, batch)`, where `skip` is `[Hv]` or None. It gives
`o [T, Hv, V]` in the type of `v`, and the new states. Rows of padding are zeros.
"""

import dataclasses

import jax
from jax import Array

from kvjax.pallas.backends import Op

NORM_EPS = 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """The inputs of a recurrence, in any floating-point types."""

    q: Array
    """[T, H, K]. Each of these heads serves `Hv / H` consecutive value heads."""
    k: Array
    """[T, H, K]"""
    v: Array
    """[T, Hv, V]"""
    g: Array
    """[T, Hv, 1], or [T, Hv, K] to decay each channel by itself."""
    beta: Array
    """[T, Hv, 1]"""
    is_delta: bool = dataclasses.field(default=False, metadata={"static": True})
    normalize: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether `q` and `k` are first divided by `sqrt(sum(x * x) + NORM_EPS)`."""
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})
    """Multiplies `q`."""

    @property
    def is_per_channel(self) -> bool:
        return self.g.shape[-1] > 1


gated_delta = Op(__name__, "gated_delta")
ssd = Op(__name__, "ssd")
