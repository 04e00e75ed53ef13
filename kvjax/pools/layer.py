"""One layer of a pool on one device: its writes, its reads and attention over it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import RaggedBatch, paged_attention, write_kv
from kvjax.pallas.attention import attend_to_nothing, check_batch, check_options, check_queries
from kvjax.pallas.backends import no_derivative
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.pools import decoded, rows, storage
from kvjax.pools.base import Pool, as_slots, as_targets, check_usable
from kvjax.pools.checks import as_layer, is_traced

P = TypeVar("P", bound=Pool)


class PoolLayer(Generic[P]):
    """A layer, by an id that may be traced. Slots that it takes count within the layer.

    Tracing cannot raise for an id that is out of range, so such a layer writes nothing and
    reads NaN.
    """

    def __init__(self, pool: P, layer_id: ArrayLike) -> None:
        first = pool.start_layer
        self.index = as_layer(layer_id, first, first + pool.layer_num) - first
        check_usable(pool)
        self.pool, self.layout = pool, pool.layout

    @property
    def page_offset(self) -> Any:
        """Where the layer's pages start in the pool's buffers."""
        index, last = self.index, self.layout.num_layers - 1
        return (jnp.clip(index, 0, last) if is_traced(index) else index) * self.layout.num_pages

    def pool_slots(self, slots: Any) -> Array:
        """The layer's slots, counted through all layers of the pool."""
        per_layer = self.layout.num_pages * self.layout.page_size
        return storage.in_layer(self.index, per_layer, self.layout.num_layers, slots)

    def write(self, loc: ArrayLike, values: Mapping[str, Any]) -> P:
        """Store rows `[T, *field.shape]`, by field, in the distinct slots `loc [T]`.

        Keys and values go together. Any other field can be written by itself.
        """
        slots = self.pool_slots(as_targets(self.pool, "loc", loc))
        checked = {
            name: as_floats(argument_name(name), x, (len(slots), *self.layout.field(name).shape))
            for name, x in values.items()
        }
        if not len(slots):
            return self.pool
        buffers, heads = self.pool.buffers, self.layout.format.heads
        if heads is not None and heads.key_field in checked:
            buffers = self._write_kv(slots, *(checked.pop(name) for name in heads.field_names))
        for name, x in checked.items():
            with jax.named_scope(f"kvjax.write_{name}"):
                x = jnp.asarray(no_derivative(x))
                buffers = rows.write_field(self.layout, buffers, name, slots, x, self._scales())
        return dataclasses.replace(self.pool, buffers=buffers)

    def read(self, name: str, loc: ArrayLike) -> Array:
        """The rows `[*loc.shape, *field.shape]` of a field other than the keys and values."""
        slots = self._source_slots(loc)
        with jax.named_scope("kvjax.read"):
            values = rows.read_field(self.layout, self.pool.buffers, name, slots)
            return self._finish_read(name, slots, values)

    def read_kv(self, loc: ArrayLike) -> tuple[Array, Array]:
        """The keys `[*loc.shape, H, D]` and the values."""
        slots, heads = self._source_slots(loc), self.layout.heads
        with jax.named_scope("kvjax.read"):
            k, v = rows.read_kv(self.layout, self.pool.buffers, slots)
            keys = self._finish_read(heads.key_field, slots, k)
            return keys, self._finish_read(heads.value_field, slots, v)

    def attend(
        self, q: ArrayLike, batch: RaggedBatch, selected: ArrayLike | None, options: dict[str, Any]
    ) -> Any:
        """Attention with `paged_attention`'s options, over all keys or the `selected` ones."""
        heads, kernels = self.layout.heads, self.pool.kernels.options
        if heads.is_latent and options.get("scale") is None:
            raise InvalidArgumentError(
                "MLA's scale does not follow from the width of its rows. Pass the model's as "
                "scale=; it is (qk_nope_head_dim + qk_rope_head_dim) ** -0.5 without YaRN."
            )
        # XLA fuses this into whatever made `q`. On the result it would be a kernel of its own.
        queries = self._or_nan(check_queries(q, heads.num_heads, heads.key_dim))
        if selected is None and self.layout.kernel_dtype:
            pages = storage.kv_pages(self.layout, self.pool.buffers)
            options = dict(**options, **self._kernel_scales(), **kernels)
            return paged_attention(queries, pages, batch, page_offset=self.page_offset, **options)
        k_scale, v_scale = self._scale(heads.key_field), self._scale(heads.value_field)
        checked = check_options(queries, k_scale=k_scale, v_scale=v_scale, **options)
        batch = check_batch(batch, len(queries), self.layout.page_size, checked.causal)
        args = [queries, self._pages(), batch]
        if selected is not None:
            args.append(_as_selection(selected, queries, heads.num_heads))
        if not len(queries) or not len(batch.rows):
            return attend_to_nothing(queries, heads.value_dim, checked)
        op = decoded.coded_attention if selected is None else decoded.selected_attention
        return op(*args, checked, **kernels)

    def select(
        self,
        q: Array,
        batch: RaggedBatch,
        weights: Array | None,
        top_k: decoded.TopK,
        options: dict[str, Any],
    ) -> Array:
        """The best keys or blocks: `[T, 1, K]` with `weights`, and without, `[T, heads, K]`."""
        checked = check_options(q, **options)
        batch = check_batch(batch, len(q), self.layout.page_size, checked.causal)
        if not len(q) or not len(batch.rows):
            num_lists = q.shape[1] if weights is None else 1
            return jnp.full((len(q), num_lists, top_k.count), -1, jnp.int32)
        kernels = self.pool.kernels.options
        return decoded.select_tokens(q, self._pages(), batch, weights, top_k, checked, **kernels)

    def _write_kv(self, slots: Array, *kv: Array) -> storage.Buffers:
        buffers, kernels = self.pool.buffers, self.pool.kernels.options
        if not self.layout.kernel_dtype:
            return decoded.write_coded(self._pages(), slots, kv, self._scales(), **kernels)
        pages = storage.kv_pages(self.layout, buffers)
        k, v = kv if len(kv) == 2 else (kv[0], None)
        written = write_kv(pages, slots, k, v, **self._kernel_scales(), **kernels).buffers
        return (*written, *buffers[len(written) :])

    def _source_slots(self, loc: ArrayLike) -> Array:
        return self.pool_slots(as_slots(self.pool, "loc", loc, (None,) * np.ndim(loc)))

    def _finish_read(self, name: str, slots: Array, values: Array) -> Array:
        """Apply the layer's scale, and give zeros for padding."""
        if (scale := self._scale(name)) is not None:
            values = values.astype(jnp.float32) * scale
        is_real = jnp.expand_dims(slots >= 0, range(slots.ndim, values.ndim))
        return self._or_nan(jnp.where(is_real, values, 0))

    def _or_nan(self, result: Array) -> Array:
        if not is_traced(self.index):
            return result
        return jnp.where((self.index >= 0) & (self.index < self.layout.num_layers), result, jnp.nan)

    def _pages(self) -> decoded.LayerPages:
        offset = jnp.asarray(self.page_offset, jnp.int32)
        return decoded.LayerPages(self.pool.buffers, offset, self.layout)

    def _scales(self) -> Array | None:
        return None if self.pool.scales is None else self.pool.scales[self.index]

    def _scale(self, name: str) -> Array | None:
        field, scales = self.layout.fields[name], self.pool.scales
        if scales is None or not field.number.has_layer_scale:
            return None
        return scales[self.index, field.scale_column]

    def _kernel_scales(self) -> dict[str, Any]:
        """`k_scale` and `v_scale`. The kernels take only the first for latent rows."""
        scales = map(self._scale, self.layout.heads.field_names)
        return dict(zip(("k_scale", "v_scale"), scales, strict=False))


def argument_name(field: str) -> str:
    """What `KVCache.write` calls the rows of a field."""
    return {"kv": "k", "index": "index_key"}.get(field, field)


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
