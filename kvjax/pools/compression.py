"""Roles that keep one row for every few tokens. The model pools; the cache brings the inputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_floats
from kvjax.pools import layer_io
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache, find_site
from kvjax.pools.layer_io import Site
from kvjax.pools.sharding import PER_REPLICA


def compress(
    x: ArrayLike,
    pool: Callable[[Array, Array], Any],
    cache: KVCache,
    layer: ArrayLike,
    batch: Batch,
    *,
    role: str,
    group: str | int | None = None,
) -> KVCache:
    """Keep `x [T, input_dim]`, and store each row of `role` whose last token is in this step.

    Args:
        pool: is called once, as `pool(inputs, positions)`, for all `N` rows that the step could
            finish. `inputs` is float32 `[N, overlap_tokens + tokens_per_row, input_dim]`, with
            zeros before a sequence's start, and `positions [N]` is that of each row's own first
            token. It returns the rows as `cache.write` takes them, or for `MHA` a pair `(k, v)`.
        role: one of the layer's `extra_roles`, with a `tokens_per_row` above 1.
        group: with a traced layer: see `KVCache`.
    """
    site = find_site(cache, role, layer, batch, group, writing=True)
    about = next(each for each in site.plan.layers[site.place.layer].roles if each.name == role)
    if about.inputs is None:
        raise InvalidArgumentError(
            f"Role {role!r} of layer {site.place.layer} has a row for every token: use write."
        )
    if not callable(pool):
        raise InvalidArgumentError(f"pool must be a function of (inputs, positions), not {pool!r}.")
    x = as_floats("x", x, (site.num_tokens, about.input_dim))
    cache = cache.write(layer, batch, x, role=about.inputs.name, group=site.place.layer)
    size, span = about.tokens_per_row, about.tokens_per_row + about.overlap_tokens

    def gather(kept: Site) -> tuple[Array, Array, Array]:
        last, is_real = _last_tokens(kept.batch, size)
        end, slots = kept.batch.positions[last] + 1, kept.batch.slots[site.place.group]
        assert slots is not None
        positions = end[:, None] + jnp.arange(-span, 0, dtype=jnp.int32)[None]
        inputs = _read(kept, last, jnp.where(is_real[:, None], positions, -1))
        return (
            inputs,
            jnp.where(is_real, end - size, 0),
            jnp.where(is_real, slots[last] // size, -1),
        )

    with jax.named_scope("kvjax.compress"):
        kept = find_site(cache, about.inputs.name, layer, batch, site.place.layer)
        inputs, positions, slots = kept.run(gather, (), (), PER_REPLICA)
    rows = pool(inputs, positions)
    named = dict(zip("kv", rows if isinstance(rows, tuple) else (rows,), strict=False))
    return cache.with_buffers(site.place.pool, layer_io.store(site, slots, named).buffers)


def _last_tokens(batch: Batch, tokens_per_row: int) -> tuple[Array, Array]:
    """The step's tokens that finish a row, padded to the most there can be, and which are real."""
    num_tokens = len(batch.positions)
    most = min(num_tokens, num_tokens // tokens_per_row + len(batch.rows))
    finishes = (batch.seq_indices >= 0) & ((batch.positions + 1) % tokens_per_row == 0)
    (tokens,) = jnp.nonzero(finishes, size=most)
    return tokens, jnp.arange(most, dtype=jnp.int32) < finishes.sum(dtype=jnp.int32)


def _read(kept: Site, tokens: Array, positions: Array) -> Array:
    """What is kept at `positions [N, span]` of each token's sequence. Negative ones give zeros."""
    assert kept.table is not None
    column, offset = jnp.divmod(jnp.maximum(positions, 0), kept.plan.page_size)
    rows = kept.batch.rows[kept.batch.seq_indices[tokens]]
    page = kept.table.req_to_token.at[rows[:, None], column].get(mode="clip")
    slots = jnp.where(positions < 0, -1, page * kept.plan.page_size + offset)
    return kept.layer.read("inputs", slots)
