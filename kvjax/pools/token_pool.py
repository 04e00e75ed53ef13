"""What the pools of keys and values have in common."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import RaggedBatch, paged_attention, write_kv
from kvjax.pallas.attention import check_batch, check_options, check_queries
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.pallas.padding import pad_axis
from kvjax.pallas.ragged import AttentionOptions
from kvjax.planning.limits import check_int
from kvjax.pools import decoded, rows, storage
from kvjax.pools.base import Pool
from kvjax.pools.checks import check_alive, is_traced
from kvjax.pools.scales import refuse_change


class TokenPool(Pool):
    """Keys and values by slot.

    Reads give the numbers that were stored: in the pool's type, in float32 with the scales
    applied for fp8, and in bf16 for fp4.
    """

    def with_scales(self, k_scale: ArrayLike, v_scale: ArrayLike | None = None) -> Self:
        """Set an fp8 pool's scales, one number or one for each layer.

        A layer that holds rows keeps its own: a change raises, or under `jit` makes it read NaN.
        Writes divide by them and reads multiply. `v_scale` defaults to `k_scale`; MLA has only one.
        """
        if self.scales is None:
            raise InvalidArgumentError(
                f"This {self.layout.kv_dtype} pool has no per-layer scales; only plain fp8 does."
            )
        count = self.layout.num_groups * self.layer_num
        scales = stack_scales(k_scale, v_scale, count, self._is_latent)
        scales = pad_axis(scales, 0, len(self.scales), 1)
        if not is_traced(self.scales) and not is_traced(scales):
            scales = jax.device_put(scales, self.scales.sharding)
        check_alive("pool", self)
        scales = refuse_change(self.layout, self.buffers, self.scales, scales)
        return dataclasses.replace(self, scales=scales)

    def read(self, layer_id: ArrayLike, loc: ArrayLike) -> tuple[Array, Array]:
        """The keys `[*loc.shape, H, D]` and values of these slots. Padding reads as zeros."""
        index = self._index(layer_id)
        slots = self._in_layer(index, self._as_slots("loc", loc, (None,) * np.ndim(loc)))
        with jax.named_scope("kvjax.read"):
            parts = rows.read_slots(self.layout, self.buffers, slots)
            k, v = (
                self._finish_read(index, slots, part, scale)
                for part, scale in zip(parts, self._scales(index), strict=True)
            )
        return k, v

    def get_kv_buffer(self, layer_id: ArrayLike) -> tuple[Array, Array]:
        """A copy of one layer's keys `[size + page_size, H, D]` and values."""
        return self.read(layer_id, jnp.arange(self.size + self.page_size))

    def get_key_buffer(self, layer_id: ArrayLike) -> Array:
        return self.get_kv_buffer(layer_id)[0]

    def get_value_buffer(self, layer_id: ArrayLike) -> Array:
        return self.get_kv_buffer(layer_id)[1]

    def attend(
        self,
        q: ArrayLike,
        layer_id: ArrayLike,
        batch: RaggedBatch,
        *,
        selected: ArrayLike | None = None,
        **options: Any,
    ) -> Array:
        """`kvjax.attend` for a page table of your own, with `paged_attention`'s options."""
        self._check_usable()
        if self._is_latent and options.get("scale") is None:
            raise InvalidArgumentError(
                "MLA's scale does not follow from the width of its rows. Pass the model's as "
                "scale=; it is (qk_nope_head_dim + qk_rope_head_dim) ** -0.5 without YaRN."
            )
        index = self._index(layer_id)
        k_scale, v_scale = self._scales(index)
        if selected is None and not storage.is_coded(self.layout):
            out = paged_attention(
                q,
                storage.kv_pages(self.layout, self.buffers),
                batch,
                page_offset=self._page_offset(index),
                k_scale=k_scale,
                v_scale=None if self._is_latent else v_scale,
                **options,
                **self.kernels.options,
            )
            return self._or_nan(index, out)
        num_kv_heads, head_dim, v_head_dim = rows.head_shape(self.layout)
        queries = check_queries(q, num_kv_heads, head_dim)
        checked = check_options(queries, k_scale=k_scale, v_scale=v_scale, **options)
        args = [queries, self._layer_pages(index), self._as_batch(batch, queries, checked)]
        if selected is not None:
            args.append(_as_selection(selected, queries, num_kv_heads))
        if not len(queries) or not len(batch.rows):
            return jnp.zeros((*queries.shape[:2], v_head_dim), queries.dtype)
        op = decoded.coded_attention if selected is None else decoded.selected_attention
        return self._or_nan(index, op(*args, checked, **self.kernels.options))

    def _select(
        self,
        q: Array,
        layer_id: ArrayLike,
        batch: RaggedBatch,
        weights: Array | None,
        top_k: int,
        options: dict[str, Any],
    ) -> Array:
        self._check_usable()
        pages, checked = self._layer_pages(self._index(layer_id)), check_options(q, **options)
        batch, count = self._as_batch(batch, q, checked), decoded.TopK(check_int("top_k", top_k, 1))
        if not len(q) or not len(batch.rows):
            return jnp.full((len(q), q.shape[1] if weights is None else 1, top_k), -1, jnp.int32)
        options = self.kernels.options
        return decoded.select_tokens(q, pages, batch, weights, count, checked, **options)

    def _store(
        self, index: Any, loc: ArrayLike, k: Any, v: Any, extra: dict[str, Array] | None = None
    ) -> Self:
        """Write keys and values, and any ready-made rows of other buffers."""
        slots = self._in_layer(index, self._as_targets("loc", loc))
        num_heads, head_dim, v_head_dim = rows.head_shape(self.layout)
        k = as_floats("k", k, (len(slots), num_heads, head_dim))
        v = None if self._is_latent else as_floats("v", v, (len(slots), num_heads, v_head_dim))
        if not len(slots):
            return self
        options = self.kernels.options
        if storage.is_coded(self.layout):
            buffers = decoded.write_coded(self._layer_pages(index), slots, k, v, **options)
        else:
            k_scale, v_scale = self._scales(index)
            pages = storage.kv_pages(self.layout, self.buffers)
            v_scale = None if self._is_latent else v_scale
            written = write_kv(pages, slots, k, v, k_scale=k_scale, v_scale=v_scale, **options)
            buffers = (*written.buffers, *self.buffers[len(written.buffers) :])
        return dataclasses.replace(self, buffers=buffers)._put(slots, extra or {})

    def _put(self, slots: Array, data: dict[str, Array]) -> Self:
        buffers = self.buffers
        for name, values in data.items():
            with jax.named_scope(f"kvjax.write_{name}"):
                which = storage.buffer_index(self.layout, name)
                buffers = storage.put_rows(self.layout, buffers, which, slots, values)
        return dataclasses.replace(self, buffers=buffers)

    @property
    def _is_latent(self) -> bool:
        return not hasattr(self.layout.format, "num_kv_heads")

    def _scales(self, index: Any) -> tuple[Array | None, Array | None]:
        if self.scales is None:
            return None, None
        return self.scales[index, 0], self.scales[index, 1]

    def _finish_read(self, index: Any, slots: Array, values: Array, scale: Array | None) -> Array:
        if scale is not None:
            values = values.astype(jnp.float32) * scale
        is_real = jnp.expand_dims(slots >= 0, range(slots.ndim, values.ndim))
        return self._or_nan(index, jnp.where(is_real, values, 0))

    def _page_offset(self, index: Any) -> Any:
        inside = jnp.clip(index, 0, self.layer_num - 1) if is_traced(index) else index
        return inside * self.layout.num_pages

    def _layer_pages(self, index: Any) -> decoded.LayerPages:
        offset = jnp.asarray(self._page_offset(index), jnp.int32)
        return decoded.LayerPages(self.buffers, offset, self.layout)

    def _as_batch(self, batch: RaggedBatch, q: Array, options: AttentionOptions) -> RaggedBatch:
        # Only the page size is read from the pages.
        return check_batch(batch, len(q), self.page_size, options.causal)


def stack_scales(
    k_scale: ArrayLike, v_scale: ArrayLike | None, num_layers: int, is_latent: bool
) -> Any:
    """float32 `[num_layers, 2]`."""
    if is_latent and v_scale is not None:
        raise InvalidArgumentError("MLA stores one row for key and value: leave out v_scale.")
    columns = []
    for name, scale in (("k_scale", k_scale), ("v_scale", k_scale if v_scale is None else v_scale)):
        values = scale if is_traced(scale) else np.asarray(scale)
        if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
            values = values.astype(np.float32)
        values = as_floats(name, values, (num_layers,) if np.ndim(values) else ())
        values = values.astype(np.float32)
        if not is_traced(values) and not ((values > 0) & (values < np.inf)).all():
            raise InvalidArgumentError(f"{name} must be positive and finite, not {values}.")
        columns.append(values * np.ones(num_layers, np.float32))
    return (jnp if any(map(is_traced, columns)) else np).stack(columns, axis=1)


def _as_selection(selected: ArrayLike, q: Array, num_kv_heads: int) -> Array:
    shape = (len(q), None) if np.ndim(selected) < 3 else (len(q), None, None)
    keys = as_indices("selected", selected, shape)
    keys = keys if keys.ndim == 3 else keys[:, None]
    if keys.shape[1] not in (1, num_kv_heads, q.shape[1]) or not keys.shape[2]:
        raise InvalidArgumentError(
            "selected must be [tokens, K] or [tokens, heads, K], by KV head or by query head, "
            f"with K at least 1; not {list(np.shape(selected))}."
        )
    return keys
