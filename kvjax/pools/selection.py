"""Choosing the keys that sparse attention reads."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_floats
from kvjax.planning.limits import check_int
from kvjax.planning.side_formats import IndexKeys
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache, find_site
from kvjax.pools.decoded import TopK
from kvjax.pools.layer_io import ENCODER_OUTPUT, TOKENS, Site
from kvjax.pools.sharding import PER_HEAD, PER_REPLICA
from kvjax.pools.visibility import as_heads, attends_within_images, ragged_batch, visibility


def select_tokens(
    q: ArrayLike,
    cache: KVCache,
    layer: ArrayLike,
    batch: Batch,
    *,
    weights: ArrayLike | None = None,
    top_k: int | None = None,
    ordered: bool = True,
    role: str = "attention",
    group: str | int | None = None,
) -> Array:
    """The visible keys that score best for each token, best first, for `attend(selected=...)`.

    With index keys, `q [T, Hi, I]` are the indexer's queries, a key scores the sum over heads of
    `weights [T, Hi]` times `relu(q . index key)`, and the result is `[T, top_k]`. `top_k` is the
    model's by default. If a key stands for `r` tokens, all of them are given, and `r - 1` more
    places hold the tokens that have no key yet. If heads choose blocks, there are no `weights`
    and the result is `[T, Hi, top_k]`.

    Double sparsity: `q [T, Hq, C]` are the queries' heavy channels, a key scores `q . label`, and
    the result is `[T, Hq, top_k]`.

    With `ordered=False` the same keys come in any order, which saves a GPU from sorting them.
    """
    site = find_site(cache, role, layer, batch, group)
    site.check_holds(TOKENS, ENCODER_OUTPUT)
    layout = site.pool.layout
    if isinstance(layout.format, IndexKeys):
        return _select_for_other_role(site, layout.format, q, weights, top_k, ordered)
    options: dict[str, Any] = visibility(site, True, None) | {"ordered": ordered}
    if "index" in layout.fields:
        options["top_k"] = layout.format.default_top_k if top_k is None else top_k
        queries = as_floats("q", q, (site.num_tokens, None, None))
        extra = {"weights": as_floats("weights", weights, queries.shape[:2])}
        split = PER_REPLICA
    elif "label" in layout.fields and weights is None:
        options["top_k"], queries, extra, split = top_k, as_heads(site, "q", q), {}, PER_HEAD
    else:
        raise InvalidArgumentError(
            "select_tokens needs a role with index keys, and weights; or one with labels "
            f"(heavy_channel_num), and no weights. Role {role!r} of layer {site.place.layer} is "
            f"{layout.format}; its roles are {list(site.plan.routes[site.place.layer])}."
        )

    sees_images = attends_within_images(site)

    def local(site: Site, q: Array, extra: dict[str, Array]) -> Array:
        ragged = ragged_batch(site, True, sees_images)
        return site.pool.select_tokens(q, site.place.index, ragged, **extra, **options)

    return site.run(local, (queries, extra), (split, split), split)


def _select_for_other_role(
    site: Site,
    keys: IndexKeys,
    q: ArrayLike,
    weights: ArrayLike | None,
    top_k: int | None,
    ordered: bool,
) -> Array:
    plan = site.plan
    row_tokens = plan.pools[plan.routes[site.place.layer][keys.selects].pool].tokens_per_row
    pooled = site.pool.layout.tokens_per_row // row_tokens
    size, is_by_head = pooled * keys.block_size, keys.block_size > 1
    count, rest = divmod(check_int("top_k", keys.top_k if top_k is None else top_k, 1), size)
    if rest:
        raise InvalidArgumentError(f"top_k must be a multiple of {size}, not {top_k}.")
    queries = as_floats("q", q, (site.num_tokens, None, keys.dim))
    if is_by_head and weights is not None:
        raise InvalidArgumentError("Each head chooses blocks for itself here: leave out weights.")
    head_weights = None if is_by_head else as_floats("weights", weights, queries.shape[:2])

    def local(site: Site, q: Array, weights: Array | None) -> Array:
        options, wanted = (
            visibility(site, True, None),
            TopK(count, keys.block_size, keys.local_blocks, ordered),
        )
        ragged = ragged_batch(site, options["causal"], False)
        best = site.layer.select(q, ragged, weights, wanted, options)
        if size == 1:
            return best[:, 0]
        batch, offsets = site.batch, jnp.arange(size, dtype=jnp.int32)
        num_rows = jnp.where(batch.seq_indices < 0, 0, (batch.positions + 1) // row_tokens)
        rows = (best[..., None] * size + offsets[None, None, None]).reshape(*best.shape[:2], -1)
        if pooled > 1 and keys.keeps_tail:
            tail = (num_rows - num_rows % size)[:, None, None] + offsets[None, None, :-1]
            rows = jnp.concatenate([rows, tail], axis=2)
        rows = jnp.where((rows >= 0) & (rows < num_rows[:, None, None]), rows, -1)
        return rows if is_by_head else rows[:, 0]

    return site.run(local, (queries, head_weights), (PER_REPLICA, PER_REPLICA), PER_REPLICA)
