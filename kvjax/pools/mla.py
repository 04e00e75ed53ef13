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
from kvjax.pallas.backends import no_derivative
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.planning.layers import MLA
from kvjax.planning.limits import check_int
from kvjax.pools import codecs, rows, storage
from kvjax.pools.base import PoolOptions
from kvjax.pools.token_pool import TokenPool


class LatentPool(TokenPool):
    """A row is the latent `[R]`, then the rotary part `[Q]`. The key is the row, the value `R`."""

    def set_kv_buffer(self, layer_id: ArrayLike, loc: ArrayLike, cache_k: ArrayLike) -> Self:
        """Store whole rows `cache_k [T, 1, R + Q]` in the distinct slots `loc [T]`."""
        return self._store(self._index(layer_id), loc, cache_k, None)

    def set_mla_kv_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, cache_k_nope: ArrayLike, cache_k_rope: ArrayLike
    ) -> Self:
        """Store rows given in their two parts, `[T, 1, R]` and `[T, 1, Q]`."""
        latent = as_floats("cache_k_nope", cache_k_nope, (None, 1, self._format.kv_lora_rank))
        shape = (len(latent), 1, self._format.qk_rope_head_dim)
        row = jnp.concatenate([latent, as_floats("cache_k_rope", cache_k_rope, shape)], axis=-1)
        return self.set_kv_buffer(layer_id, loc, row)

    def get_mla_kv_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, dst_dtype: DTypeLike | None = None
    ) -> tuple[Array, Array]:
        """The two parts of these slots' rows."""
        row = self.read(layer_id, loc)[0]
        row = row if dst_dtype is None else row.astype(dst_dtype)
        return row[..., : self._format.kv_lora_rank], row[..., self._format.kv_lora_rank :]

    @property
    def _format(self) -> MLA:
        assert isinstance(self.layout.format, MLA)
        return self.layout.format


@jax.tree_util.register_dataclass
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
        return cls._create(
            shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
        )


@jax.tree_util.register_dataclass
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
        return cls._create(
            shape, size, page_size=page_size, dtype=dtype, layer_num=layer_num, **options
        )

    def set_index_key(self, layer_id: ArrayLike, loc: ArrayLike, index_key: ArrayLike) -> Self:
        """Store `index_key [T, I]`, quantising it if the pool keeps index keys in fp8."""
        slots = self._in_layer(self._index(layer_id), self._as_targets("loc", loc))
        key = as_floats("index_key", index_key, (len(slots), self._format.index_head_dim))
        key = jnp.asarray(no_derivative(key))
        return self._put(slots, {"index": rows.encode_index_key(self.layout, key)})

    def set_index_k_scale_buffer(
        self, layer_id: ArrayLike, loc: ArrayLike, index_k: ArrayLike, index_k_scale: ArrayLike
    ) -> Self:
        """Store index keys that you quantised: e4m3 `[T, I]`, with scales `[T]` or `[T, 1]`."""
        width = self._fp8_index_width()
        slots = self._in_layer(self._index(layer_id), self._as_targets("loc", loc))
        key = as_floats("index_k", index_k, (len(slots), width))
        if key.dtype != jnp.float8_e4m3fn:
            raise InvalidArgumentError(
                f"index_k must be float8_e4m3fn, not {key.dtype}. set_index_key quantises for you."
            )
        scale = jnp.asarray(index_k_scale)
        shape = (len(slots), codecs.num_fp8_blocks(width))
        scale = as_floats("index_k_scale", scale[:, None] if scale.ndim == 1 else scale, shape)
        joined = rows.join_index_key(jnp.asarray(key), scale.astype(jnp.float32))
        return self._put(slots, {"index": joined})

    def get_index_k_scale_buffer(
        self, layer_id: ArrayLike, seq_len: int, page_indices: ArrayLike
    ) -> tuple[Array, Array]:
        """The bytes of a sequence's index keys `[seq_len, I]` and of the scales `[seq_len, 4]`."""
        self._check_usable()
        width, index = self._fp8_index_width(), self._index(layer_id)
        last = self.layout.num_pages - 1
        pages = as_indices("page_indices", page_indices, (None,), low=0, high=last)
        if check_int("seq_len", seq_len, 0) > len(pages) * self.page_size:
            raise InvalidArgumentError(f"{len(pages)} pages cannot hold seq_len={seq_len} tokens.")
        column, offset = np.divmod(np.arange(seq_len, dtype=np.int32), self.page_size)
        with jax.named_scope("kvjax.read"):
            slots = self._in_layer(index, pages[column] * self.page_size + offset)
            which = storage.buffer_index(self.layout, "index")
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
        **options: Any,
    ) -> Array:
        """For the indexer's queries `[T, Hi, I]` and `weights [T, Hi]`, the best keys `[T, top_k]`.

        A key's score is the weighted sum, over the indexer's heads, of `relu(query . index key)`.
        """
        queries = check_queries(q, 1, self._format.index_head_dim)
        head_weights = as_floats("weights", weights, queries.shape[:2])
        return self._select(queries, layer_id, batch, head_weights, top_k, options)[:, 0]

    def _fp8_index_width(self) -> int:
        if not self._format.fp8_index:
            raise UnsupportedError("This pool's index keys have no scales. Use set_index_key.")
        return self._format.index_head_dim
