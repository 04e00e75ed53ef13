"""The request table."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import Backend, get_last_loc, write_cache_indices
from kvjax.pallas.checks import as_indices
from kvjax.pallas.pytrees import pytree
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.pools.base import Kernels
from kvjax.pools.checks import STATIC, check_alive
from kvjax.pools.sharding import WHOLE, allocate


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReqToTokenPool:
    """A row for each request, which lists its slots, or in a `KVCache` its pages.

    Changes return a new table: in place under `jit` with the table donated. For encoder-decoder
    rows that start with the encoder's slots, pass `encoder_lens`; the lengths leave those out.
    """

    req_to_token: Array
    """int32 `[size, max_context_len]`."""
    kernels: Kernels = dataclasses.field(default=Kernels(), metadata=STATIC)

    @classmethod
    def create(
        cls,
        size: int,
        max_context_len: int,
        *,
        device: jax.Device | None = None,
        backend: Backend | None = None,
        interpret: bool = False,
    ) -> Self:
        """A zeroed table. No row is reserved."""
        shape = check_int("size", size, 1), check_int("max_context_len", max_context_len, 1)
        if shape[0] * shape[1] > MAX_INDEX:
            raise InvalidArgumentError(
                f"A table of {size:,} by {max_context_len:,} is past the limit of {MAX_INDEX:,} "
                "entries. Use fewer rows, or list pages instead of slots."
            )
        kernels = Kernels(backend, interpret)
        return cls(allocate(shape, "int32", WHOLE, device), kernels)

    @property
    def size(self) -> int:
        return self.req_to_token.shape[0]

    @property
    def max_context_len(self) -> int:
        return self.req_to_token.shape[1]

    def __repr__(self) -> str:
        return f"ReqToTokenPool({jax.tree.map(np.shape, self.req_to_token)})"

    def write(self, indices: Any, values: ArrayLike) -> Self:
        """`req_to_token[indices] = values`, where `indices` is a row or `(rows, columns)`."""
        check_alive("table", self)
        parts = indices if isinstance(indices, tuple) else (indices,)
        if not 1 <= len(parts) <= 2:
            raise InvalidArgumentError(f"indices must be a row or (rows, columns), not {indices}.")
        index = tuple(map(_as_index, ("rows", "columns"), parts, self.req_to_token.shape))
        entries = as_indices("values", values, (None,) * np.ndim(values))
        try:
            with jax.named_scope("kvjax.write_table"):
                table = self.req_to_token.at[index].set(
                    entries, mode="drop", wrap_negative_indices=False
                )
        except (ValueError, IndexError) as error:
            raise InvalidArgumentError(f"values do not fit these indices: {error}") from None
        return dataclasses.replace(self, req_to_token=table)

    def write_cache_indices(
        self,
        out_cache_loc: ArrayLike,
        req_pool_indices: ArrayLike,
        prefix_lens: ArrayLike,
        extend_lens: ArrayLike,
        prefix_tensors: ArrayLike | Sequence[ArrayLike] | None = None,
        *,
        encoder_lens: ArrayLike | None = None,
    ) -> Self:
        """Append each request's share of `out_cache_loc` after its prefix, in prefill or decode.

        `prefix_tensors`, if given, fill all the columns before that.
        """
        check_alive("table", self)
        starts = _past_encoder(prefix_lens, encoder_lens)
        counts = as_indices("extend_lens", extend_lens, starts.shape)
        table = write_cache_indices(
            out_cache_loc,
            req_pool_indices,
            starts,
            starts + counts,
            counts,
            prefix_tensors,
            self.req_to_token,
            **self.kernels.options,
        )
        return dataclasses.replace(self, req_to_token=table)

    def get_last_loc(
        self,
        req_pool_indices: ArrayLike,
        prefix_lens: ArrayLike,
        *,
        encoder_lens: ArrayLike | None = None,
    ) -> Array:
        """Each request's last entry, or -1 if it has none."""
        check_alive("table", self)
        lens = _past_encoder(prefix_lens, encoder_lens)
        return get_last_loc(self.req_to_token, req_pool_indices, lens, **self.kernels.options)

    def clear(self) -> Self:
        check_alive("table", self)
        return dataclasses.replace(self, req_to_token=jnp.zeros_like(self.req_to_token))


def _as_index(name: str, index: Any, size: int) -> Any:
    if isinstance(index, slice):
        return index
    return as_indices(name, index, (None,) * np.ndim(index), high=size - 1)


def _past_encoder(prefix_lens: ArrayLike, encoder_lens: ArrayLike | None) -> Any:
    lens = as_indices("prefix_lens", prefix_lens, (None,), low=0)
    if encoder_lens is None:
        return lens
    return lens + as_indices("encoder_lens", encoder_lens, lens.shape, low=0)
