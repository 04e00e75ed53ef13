"""Argument checks that pools add to those of the kernels' front doors."""

from typing import Any

import jax
import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_indices

STATIC = {"static": True}
"""Metadata of a dataclass field that is part of a pytree's structure."""


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def as_layer(layer: Any, start: int, end: int) -> Any:
    """A layer id as a Python int in `[start, end)`, or as a traced scalar."""
    index = as_indices("The layer", layer, ())
    if is_traced(index):
        return index
    if not start <= int(index) < end:
        raise InvalidArgumentError(f"Layer {int(index)} is outside layers {start} to {end - 1}.")
    return int(index)


def check_distinct(name: str, targets: Any) -> None:
    """Refuse targets on the host that repeat, since which write wins would be undefined."""
    if isinstance(targets, np.ndarray):
        values, counts = np.unique(targets[targets >= 0], return_counts=True)
        if (counts > 1).any():
            raise InvalidArgumentError(
                f"{name} holds {values[counts > 1][0]} more than once; pad with -1 instead."
            )


def check_alive(what: str, tree: Any) -> None:
    """Refuse arrays whose memory is gone, with a better message than JAX's."""
    for leaf in jax.tree.leaves(tree):
        if not is_traced(leaf) and isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise InvalidArgumentError(
                f"This {what} was donated to a jitted call, or released. Use the one that the "
                "call returned, or create a new one."
            )


def check_type(name: str, value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"{name} must be a {kind.__name__}, as {source} gives, not {type(value).__name__}."
        )
