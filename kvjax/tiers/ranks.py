"""How the processes of one model agree."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from kvjax.manager.transfers import Agree


def default_agreement(cache: Any) -> Agree:
    """All of JAX's processes if the cache spans several; otherwise this one decides alone."""
    arrays = [leaf for leaf in jax.tree.leaves(cache) if isinstance(leaf, jax.Array)]
    return _alone if all(array.is_fully_addressable for array in arrays) else minimum_over_processes


def minimum_over_processes(values: np.ndarray) -> np.ndarray:
    # Few lengths, so few compilations.
    size = max(64, 1 << (len(values) - 1).bit_length())
    gathered = multihost_utils.process_allgather(np.pad(values, (0, size - len(values))))
    return np.asarray(gathered).min(axis=0)[: len(values)]


def _alone(values: np.ndarray) -> np.ndarray:
    return values
