"""The tensor of a layer's state that a recurrent op works on, as the op's back ends take it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import Backend
from kvjax.pallas.backends import Op
from kvjax.pallas.recurrent.states import StateBatch, keep_rows
from kvjax.pools.base import pool_splits
from kvjax.pools.cache import KVCache
from kvjax.pools.checks import is_traced
from kvjax.pools.layer_io import STATE, Site
from kvjax.pools.sharding import Split, global_shape


class SiteTensor:
    def __init__(
        self, cache: KVCache, site: Site, name: str, rank: int, backend: Backend | None
    ) -> None:
        site.check_holds(STATE)
        self._cache, self.site, self._name, self._backend = cache, site, name, backend
        fields = site.pool.layout.fields
        if name not in fields or len(fields[name].shape) != rank:
            shapes = {name: list(field.shape) for name, field in fields.items()}
            raise InvalidArgumentError(
                f"This op needs a state with a {name!r} of {rank} axes, and layer "
                f"{site.place.layer} keeps {shapes}. Use read_state and write_state."
            )
        self._field, self.shard_axis = fields[name], fields[name].shard_axis
        split = Split(replicas=False, tensor_axis=self.shard_axis)
        self.shape = global_shape(self._field.shape, split, site.placement)
        """With the parts of all tensor-parallel devices end to end."""
        self.num_shards = math.prod(self.shape) // math.prod(self._field.shape)

    def __str__(self) -> str:
        split = "" if self.shard_axis is None else f" with shard_axis={self.shard_axis}"
        return f"layer {self.site.place.layer} keeps a {self._name} of {list(self.shape)}{split}"

    def apply(self, op: Op, by_token: Any, weights: Any) -> tuple[Array, KVCache]:
        """Call `op(by_token, weights, states, batch)` on each device's heads or channels.

        Those are axis 1 of the arrays in `by_token` and of the result, and axis 0 in `weights`.
        """

        def on_device(site: Site, by_token: Any, weights: Any) -> tuple[Array, tuple[Array, ...]]:
            options = site.pool.kernels.options
            options["backend"] = options["backend"] if self._backend is None else self._backend
            states, batch = site.states(self._name), _state_batch(site)
            out, new = op(by_token, weights, states, batch, **options)
            if is_traced(site.place.index):  # One outside the group must not pass for a fresh one.
                out = keep_rows(
                    site.batch.seq_indices >= 0, jnp.where(site.is_inside, out, jnp.nan)
                )
            return out, site.with_states(self._name, new).storing_pool.buffers

        is_split = self.shard_axis is not None
        token_split = Split(tensor_axis=1 if is_split else None)
        weight_split = Split(replicas=False, tensor_axis=0 if is_split else None)
        out, buffers = self.site.run(
            on_device,
            jax.tree.map(jnp.asarray, (by_token, weights)),
            (token_split, weight_split),
            (token_split, pool_splits(self.site.storing_pool).buffers),
        )
        return out, self._cache.with_buffers(self.site.storing_index, buffers)


def _state_batch(site: Site) -> StateBatch:
    """One device's batch as the ops take it. It is the same for all layers of a group."""
    batch = site.batch
    slots, draft_slots = site.state_slots(batch.state_slots), site.state_slots(batch.draft_slots)
    parents = batch.draft_parents
    if parents is None:
        parents = lax.broadcasted_iota(jnp.int32, draft_slots.shape, 1) - 1
    return StateBatch(
        query_start_loc=batch.query_start_loc,
        sources=slots[:, 0],
        targets=slots[:, 1],
        draft_lens=batch.draft_lens,
        draft_targets=draft_slots,
        draft_parents=parents,
        checkpoint_lens=batch.checkpoint_lens,
        checkpoint_targets=site.state_slots(batch.checkpoint_slots),
        taint=site.nan_if_out_of_step(jnp.zeros(1, jnp.float32)),
        is_decode=batch.bucket.is_decode,
    )
