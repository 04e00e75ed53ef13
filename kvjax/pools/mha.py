"""Pools with a key and a value for each head."""

import dataclasses
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.pallas import RaggedBatch
from kvjax.pallas.attention import check_queries
from kvjax.pallas.backends import no_derivative
from kvjax.pallas.checks import as_floats
from kvjax.planning.layers import MHA
from kvjax.planning.limits import check_int
from kvjax.pools import rows
from kvjax.pools.base import PoolOptions
from kvjax.pools.token_pool import TokenPool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MHATokenToKVPool(TokenPool):
    """Keys and values for multi-head and grouped-query attention."""

    @classmethod
    def create(
        cls,
        size: int,
        *,
        page_size: int,
        dtype: object,
        layer_num: int,
        head_num: int,
        head_dim: int,
        v_head_dim: int | None = None,
        **options: Unpack[PoolOptions],
    ) -> Self:
        """A zeroed pool of `size` slots after the reserved page, in any kv dtype."""
        shape = MHA(head_num, head_dim, head_dim if v_head_dim is None else v_head_dim)
        return cls._create(
            shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
        )

    def set_kv_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, cache_k: ArrayLike, cache_v: ArrayLike
    ) -> Self:
        """Store `cache_k [T, H, D]` and `cache_v [T, H, Dv]` in the distinct slots `loc [T]`."""
        return self._store(self._index(layer_id), loc, cache_k, cache_v)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DoubleSparseTokenToKVPool(TokenPool):
    """Keys and values, and each key's heavy channels as a label by which to choose tokens."""

    @classmethod
    def create(
        cls,
        size: int,
        *,
        page_size: int,
        dtype: object,
        layer_num: int,
        head_num: int,
        head_dim: int,
        heavy_channel_num: int,
        v_head_dim: int | None = None,
        **options: Unpack[PoolOptions],
    ) -> Self:
        """A zeroed pool of `size` slots after the reserved page."""
        channels = check_int("heavy_channel_num", heavy_channel_num, 1)
        shape = MHA(head_num, head_dim, head_dim if v_head_dim is None else v_head_dim, channels)
        return cls._create(
            shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
        )

    def set_kv_buffer(
        self,
        layer_id: ArrayLike,
        loc: ArrayLike,
        cache_k: ArrayLike,
        cache_v: ArrayLike,
        cache_label: ArrayLike,
    ) -> Self:
        """Store keys, values and `cache_label [T, H, C]`. In fp8, labels use the keys' scale."""
        index, slots = self._index(layer_id), self._as_targets("loc", loc)
        shape = (len(slots), self._format.num_kv_heads, self._format.heavy_channel_num)
        label = jnp.asarray(no_derivative(as_floats("label", cache_label, shape)))
        label = rows.encode_label(self.layout, label, self._scales(index)[0])
        return self._store(index, slots, cache_k, cache_v, {"label": label})

    def get_label_buffer(self, layer_id: ArrayLike) -> Array:
        """A copy of one layer's labels, `[size + page_size, H, C]`."""
        index = self._index(layer_id)
        slots = self._in_layer(index, self._as_slots("loc", np.arange(self.size + self.page_size)))
        with jax.named_scope("kvjax.read"):
            labels = rows.read_labels(self.layout, self.buffers, slots)
            return self._finish_read(index, slots, labels, self._scales(index)[0])

    def select_tokens(
        self, q: ArrayLike, layer_id: ArrayLike, batch: RaggedBatch, *, top_k: int, **options: Any
    ) -> Array:
        """For the queries' heavy channels `[T, Hq, C]`, each head's best keys `[T, Hq, top_k]`."""
        queries = check_queries(q, self._format.num_kv_heads, self._format.heavy_channel_num)
        return self._select(queries, layer_id, batch, None, top_k, options)

    @property
    def _format(self) -> MHA:
        assert isinstance(self.layout.format, MHA)
        return self.layout.format
