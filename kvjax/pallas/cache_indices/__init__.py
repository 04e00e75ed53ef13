"""Write runs of entries into rows of the request table."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import meshes
from kvjax.pallas.backends import Backend, Op
from kvjax.pallas.checks import as_indices, as_table
from kvjax.pallas.padding import pad_axis

_OP = Op(__name__, "write_cache_indices")


def write_cache_indices(
    out_cache_loc: ArrayLike,
    req_pool_indices: ArrayLike,
    prefix_lens: ArrayLike,
    seq_lens: ArrayLike,
    extend_lens: ArrayLike,
    prefix_tensors: ArrayLike | Sequence[ArrayLike] | None,
    req_to_token: ArrayLike,
    *,
    backend: Backend | None = None,
    interpret: bool = False,
) -> Array:
    """Give each row its prefix in `[0, prefix)` and its share of new entries in `[prefix, seq)`.

    Returns the new table. Under `jit`, with the table donated, the update is in place.

    Args:
        out_cache_loc: the new entries, sequence after sequence. Any surplus is ignored.
        req_pool_indices: `[B]` rows, distinct but for padding.
        prefix_lens: `[B]`.
        seq_lens: `[B]`, equal to `prefix_lens + extend_lens`.
        extend_lens: `[B]`. A sequence with 0 is padding, and nothing is written for it.
        prefix_tensors: `B` arrays, or one padded `[B, L]` array. None leaves prefixes alone.
        req_to_token: int32 `[R, C]`.
        backend: runs or raises. By default, the fastest that supports the arguments.
        interpret: run a Pallas back end in its interpreter, on any device.
    """
    table = as_table("req_to_token", req_to_token)
    values = as_indices("out_cache_loc", out_cache_loc, (None,))
    rows = as_indices("req_pool_indices", req_pool_indices, (None,), low=0, high=len(table) - 1)
    starts, ends, counts = (
        as_indices(name, lens, rows.shape, low=0, high=table.shape[1])
        for name, lens in (
            ("prefix_lens", prefix_lens),
            ("seq_lens", seq_lens),
            ("extend_lens", extend_lens),
        )
    )
    if all(isinstance(array, np.ndarray) for array in (rows, starts, ends, counts)):
        _check_runs(len(values), rows, starts, ends, counts)
    runs = [(values, rows, starts, counts)]
    if prefix_tensors is not None and len(rows):
        prefix_counts = starts * (counts > 0).astype(np.int32)
        prefixes = _pad_prefixes(prefix_tensors, prefix_counts)
        runs.append((prefixes, rows, starts * 0, prefix_counts))
    meshes.check_whole("req_to_token", table)
    write = functools.partial(_OP, backend=backend, interpret=interpret)
    for run in runs:
        if run[0].size and len(rows):
            table = meshes.on_each_device(write, (table, *run), meshes.WHOLE, meshes.WHOLE)
    return jnp.asarray(table)


def _check_runs(
    num_values: int, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray, counts: np.ndarray
) -> None:
    real = counts > 0
    if np.any((starts + counts != ends) & real):
        raise InvalidArgumentError("seq_lens must equal prefix_lens + extend_lens.")
    if counts.sum() > num_values:
        raise InvalidArgumentError(
            f"extend_lens add up to {counts.sum()}, but out_cache_loc has {num_values} entries."
        )
    if len(np.unique(rows[real])) != real.sum():
        raise InvalidArgumentError(
            "req_pool_indices names a row twice; give each sequence its own."
        )


def _pad_prefixes(prefix_tensors: Any, counts: Any) -> Array:
    """The prefixes as one `[B, L]` array."""
    if isinstance(prefix_tensors, list | tuple):
        parts = [as_indices("A prefix tensor", part, (None,)) for part in prefix_tensors]
    else:
        parts = as_indices("prefix_tensors", prefix_tensors, (None, None))
    if len(parts) != len(counts):
        raise InvalidArgumentError(f"Got {len(parts)} prefix tensors for {len(counts)} sequences.")
    is_list = isinstance(parts, list)
    sizes = np.array([len(part) for part in parts]) if is_list else np.array(np.shape(parts)[1])
    if isinstance(counts, np.ndarray) and np.any(counts > sizes):
        raise InvalidArgumentError("A prefix tensor is shorter than its entry in prefix_lens.")
    return jnp.asarray([pad_axis(part, 0, sizes.max()) for part in parts] if is_list else parts)
