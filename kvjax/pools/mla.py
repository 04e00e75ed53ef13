"""Pools with one latent row for each token."""

import dataclasses
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.pallas import RaggedBatch
from kvjax.pallas.attention import check_queries
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.pallas.pytrees import pytree
from kvjax.planning.formats import MLA
from kvjax.planning.limits import check_int
from kvjax.pools import storage
from kvjax.pools.array_ops import JAX_OPS
from kvjax.pools.base import PoolOptions, as_targets, create_pool
from kvjax.pools.decoded import TopK
from kvjax.pools.layer import PoolLayer
from kvjax.pools.token_pool import TokenPool


class LatentPool(TokenPool):
    """A row is the latent `[R]`, then the rotary part `[Q]`. The key is the row, the value `R`."""

    def set_kv_buffer(self, layer_id: ArrayLike, loc: ArrayLike, cache_k: ArrayLike) -> Self:
        """Store whole rows `cache_k [T, 1, R + Q]` in the distinct slots `loc [T]`."""
        return PoolLayer(self, layer_id).write(loc, {"kv": cache_k})

    def set_mla_kv_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, cache_k_nope: ArrayLike, cache_k_rope: ArrayLike
    ) -> Self:
        """Store rows given in their two parts, `[T, 1, R]` and `[T, 1, Q]`."""
        heads = self.layout.heads
        latent = as_floats("cache_k_nope", cache_k_nope, (None, 1, heads.value_dim))
        shape = (len(latent), 1, heads.key_dim - heads.value_dim)
        row = jnp.concatenate([latent, as_floats("cache_k_rope", cache_k_rope, shape)], axis=-1)
        return self.set_kv_buffer(layer_id, loc, row)

    def get_mla_kv_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, dst_dtype: DTypeLike | None = None
    ) -> tuple[Array, Array]:
        """The two parts of these slots' rows."""
        row, rank = self.read(layer_id, loc)[0], self.layout.heads.value_dim
        row = row if dst_dtype is None else row.astype(dst_dtype)
        return row[..., :rank], row[..., rank:]


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MLATokenToKVPool(LatentPool):
    """Latent rows for multi-head latent attention."""

    @classmethod
    def create(
        cls,
        size: int,
        *,
        page_size: int,
        dtype: object,
        layer_num: int,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        **options: Unpack[PoolOptions],
    ) -> Self:
        """A zeroed pool of `size` slots after the reserved page, in any kv dtype."""
        shape = MLA(kv_lora_rank, qk_rope_head_dim)
        return create_pool(
            cls, shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
        )


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NSATokenToKVPool(LatentPool):
    """Latent rows, and an index key for each token by which sparse attention chooses tokens."""

    @classmethod
    def create(
        cls,
        size: int,
        *,
        page_size: int,
        dtype: object,
        layer_num: int,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        index_head_dim: int = 128,
        packed_rows: bool = True,
        fp8_index: bool = True,
        **options: Unpack[PoolOptions],
    ) -> Self:
        """A zeroed pool of `size` slots after the reserved page.

        Args:
            packed_rows: in fp8_e4m3, keep a scale per 128 latent values and the rope in bf16.
            fp8_index: keep index keys in fp8 with a scale per 128 values, not unquantised.
        """
        width = check_int("index_head_dim", index_head_dim, 1)
        shape = MLA(kv_lora_rank, qk_rope_head_dim, width, 0, packed_rows, fp8_index)
        return create_pool(
            cls, shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
        )

    def set_index_key(self, layer_id: ArrayLike, loc: ArrayLike, index_key: ArrayLike) -> Self:
        """Store `index_key [T, I]`, quantising it if the pool keeps index keys in fp8."""
        return PoolLayer(self, layer_id).write(loc, {"index": index_key})

    def set_index_k_scale_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, index_k: ArrayLike, index_k_scale: ArrayLike
    ) -> Self:
        """Store index keys that you quantised: e4m3 `[T, I]`, with scales `[T]` or `[T, 1]`."""
        width, scale_bytes = self._index_sections()
        slots = PoolLayer(self, layer_id).pool_slots(as_targets(self, "loc", loc))
        key = as_floats("index_k", index_k, (len(slots), width))
        if key.dtype != jnp.float8_e4m3fn:
            raise InvalidArgumentError(
                f"index_k must be float8_e4m3fn, not {key.dtype}. set_index_key quantises for you."
            )
        scale = jnp.asarray(index_k_scale)
        shape = (len(slots), scale_bytes // 4)
        scale = as_floats("index_k_scale", scale[:, None] if scale.ndim == 1 else scale, shape)
        sections = jnp.asarray(key), scale.astype(jnp.float32)
        rows = jnp.concatenate([JAX_OPS.view(each, "uint8") for each in sections], axis=-1)
        with jax.named_scope("kvjax.write_index"):
            which = self.layout.buffer_index("index")
            buffers = storage.put_rows(self.layout, self.buffers, which, slots, rows)
        return dataclasses.replace(self, buffers=buffers)

    def get_index_k_scale_buffer(
        self, layer_id: ArrayLike, seq_len: int, page_indices: ArrayLike
    ) -> tuple[Array, Array]:
        """The bytes of a sequence's index keys `[seq_len, I]` and of the scales `[seq_len, 4]`."""
        layer, width = PoolLayer(self, layer_id), self._index_sections()[0]
        last = self.layout.num_pages - 1
        pages = as_indices("page_indices", page_indices, (None,), low=0, high=last)
        if check_int("seq_len", seq_len, 0) > len(pages) * self.page_size:
            raise InvalidArgumentError(f"{len(pages)} pages cannot hold seq_len={seq_len} tokens.")
        column, offset = np.divmod(np.arange(seq_len, dtype=np.int32), self.page_size)
        with jax.named_scope("kvjax.read"):
            slots = layer.pool_slots(pages[column] * self.page_size + offset)
            which = self.layout.buffer_index("index")
            data = storage.take_rows(self.layout, self.buffers, which, slots)
        return data[:, :width], data[:, width:]

    def select_tokens(
        self,
        q: ArrayLike,
        layer_id: ArrayLike,
        batch: RaggedBatch,
        *,
        weights: ArrayLike,
        top_k: int,
        ordered: bool = True,
        **options: Any,
    ) -> Array:
        """For the indexer's queries `[T, Hi, I]` and `weights [T, Hi]`, the best keys `[T, top_k]`.

        A key's score is the weighted sum, over the indexer's heads, of `relu(query . index key)`.
        """
        queries = check_queries(q, 1, *self.layout.field("index").shape)
        head_weights = as_floats("weights", weights, queries.shape[:2])
        layer = PoolLayer(self, layer_id)
        return layer.select(queries, batch, head_weights, TopK(top_k, ordered=ordered), options)[
            :, 0
        ]

    def _index_sections(self) -> tuple[int, ...]:
        """The bytes of an index key's values, and of its scales."""
        sections = self.layout.buffer("index").sections
        if not sections:
            raise UnsupportedError("This pool's index keys have no scales. Use set_index_key.")
        return sections
