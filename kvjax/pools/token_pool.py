"""What the pools of keys and values have in common."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import RaggedBatch
from kvjax.pallas.checks import as_floats
from kvjax.pallas.padding import pad_axis
from kvjax.pools.base import Pool
from kvjax.pools.checks import check_alive, is_traced
from kvjax.pools.layer import PoolLayer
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
        scales = stack_scales(k_scale, v_scale, count, self.layout.heads.is_latent)
        scales = pad_axis(scales, 0, len(self.scales), 1)
        if not is_traced(self.scales) and not is_traced(scales):
            scales = jax.device_put(scales, self.scales.sharding)
        check_alive("pool", self)
        scales = refuse_change(self.layout, self.buffers, self.scales, scales)
        return dataclasses.replace(self, scales=scales)

    def read(self, layer_id: ArrayLike, loc: ArrayLike) -> tuple[Array, Array]:
        """The keys `[*loc.shape, H, D]` and values of these slots. Padding reads as zeros."""
        return PoolLayer(self, layer_id).read_kv(loc)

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
        return PoolLayer(self, layer_id).attend(q, batch, selected, options)


def stack_scales(
    k_scale: ArrayLike, v_scale: ArrayLike | None, num_layers: int, is_latent: bool
) -> Any:
    """Check the arguments of `with_scales`, and join them as float32 `[num_layers, 2]`."""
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
