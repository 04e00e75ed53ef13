"""How the processes of one model agree."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from kvjax.errors import InvalidArgumentError
from kvjax.planning.plans import Plan
from kvjax.tiers.device_pages import CachePages, DevicePages
from kvjax.tiers.placement.transfers import Agree


def choose_agreement(plan: Plan, cache: Any, device: DevicePages, given: Agree | None) -> Agree:
    """`given`; or all of JAX's processes if the cache spans several; or this one alone.

    A rank that decided alone would reuse a longer or shorter prefix than the others, and their
    steps would no longer fit together. So only one that holds the whole model may.
    """
    if given is not None:
        if not callable(given):
            raise InvalidArgumentError(f"agree must be a function, not {type(given).__name__}.")
        return given
    arrays = [leaf for leaf in jax.tree.leaves(cache) if isinstance(leaf, jax.Array)]
    if not all(array.is_fully_addressable for array in arrays):
        return minimum_over_processes
    shards = {part.shard for arena in range(len(plan.arenas)) for part in device.parts(arena)}
    has_all_shards = isinstance(device, CachePages) or len(shards) >= plan.tp
    if plan.pp > 1 or not has_all_shards:
        ranks = f"{plan.pp} pipeline stages" if has_all_shards else f"{plan.tp} tensor shards"
        raise InvalidArgumentError(
            f"This cache is one of {ranks}, which must all reuse the same prefixes. Pass agree: "
            "a function that returns the elementwise minimum of an int32 vector over those ranks."
        )
    return _alone


def minimum_over_processes(values: np.ndarray) -> np.ndarray:
    # Few lengths, so few compilations.
    size = max(64, 1 << (len(values) - 1).bit_length())
    gathered = multihost_utils.process_allgather(np.pad(values, (0, size - len(values))))
    return np.asarray(gathered).min(axis=0)[: len(values)]


def _alone(values: np.ndarray) -> np.ndarray:
    return values
