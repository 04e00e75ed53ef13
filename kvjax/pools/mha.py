"""Pools with a key and a value for each head."""

import dataclasses
from typing import Any, Self, Unpack

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.pallas import RaggedBatch
from kvjax.pallas.attention import check_queries
from kvjax.pallas.pytrees import pytree
from kvjax.planning.formats import MHA
from kvjax.planning.limits import check_int
from kvjax.pools.base import PoolOptions, create_pool
from kvjax.pools.decoded import TopK
from kvjax.pools.layer import PoolLayer
from kvjax.pools.token_pool import TokenPool


@pytree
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
        return create_pool(
            cls, shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
        )

    def set_kv_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, cache_k: ArrayLike, cache_v: ArrayLike
    ) -> Self:
        """Store `cache_k [T, H, D]` and `cache_v [T, H, Dv]` in the distinct slots `loc [T]`."""
        return PoolLayer(self, layer_id).write(loc, {"k": cache_k, "v": cache_v})


@pytree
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
        return create_pool(
            cls, shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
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
        rows = {"k": cache_k, "v": cache_v, "label": cache_label}
        return PoolLayer(self, layer_id).write(loc, rows)

    def get_label_buffer(self, layer_id: ArrayLike) -> Array:
        """A copy of one layer's labels, `[size + page_size, H, C]`."""
        return PoolLayer(self, layer_id).read("label", np.arange(self.size + self.page_size))

    def select_tokens(
        self,
        q: ArrayLike,
        layer_id: ArrayLike,
        batch: RaggedBatch,
        *,
        top_k: int,
        ordered: bool = True,
        **options: Any,
    ) -> Array:
        """For the queries' heavy channels `[T, Hq, C]`, each head's best keys `[T, Hq, top_k]`."""
        queries = check_queries(q, *self.layout.field("label").shape)
        return PoolLayer(self, layer_id).select(
            queries, batch, None, TopK(top_k, ordered=ordered), options
        )
