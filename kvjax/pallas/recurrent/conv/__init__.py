"""A depthwise causal convolution whose state is each sequence's last inputs.

`causal_conv(x, taps, states, batch)` gives `[T, C]` in the type of `x`, and the new states. Rows
of padding are zeros.
"""

import dataclasses

import jax
from jax import Array

from kvjax.pallas.backends import Op


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Taps:
    weight: Array
    """[C, W]: the last column multiplies a token's own input."""
    bias: Array | None
    """[C]"""
    silu: bool = dataclasses.field(metadata={"static": True})
    channels_first: bool = dataclasses.field(metadata={"static": True})
    """Whether a state is `[C, W - 1]`, and not `[W - 1, C]`."""


causal_conv = Op(__name__, "causal_conv")
