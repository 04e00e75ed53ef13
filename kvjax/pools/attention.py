"""Attention over a cache."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import Backend, merge_attention
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.pools.base import Kernels
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache, find_site
from kvjax.pools.layer_io import ENCODER_OUTPUT, TOKENS, Site
from kvjax.pools.routing import choose_role
from kvjax.pools.sharding import PER_HEAD, PER_REPLICA, WHOLE, Split, num_shards
from kvjax.pools.visibility import (
    as_heads,
    attends_within_images,
    layer_setting,
    ragged_batch,
    visibility,
)


def attend(
    q: ArrayLike,
    cache: KVCache,
    layer: ArrayLike,
    batch: Batch,
    *,
    scale: ArrayLike | None = None,
    causal: bool = True,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    return_lse: bool = False,
    cross: bool = False,
    selected: ArrayLike | Mapping[str, ArrayLike] | None = None,
    role: str | tuple[str, ...] | None = None,
    group: str | int | None = None,
    backend: Backend | None = None,
) -> Any:
    """Attend `q [T, Hq, D]` to what each token's sequence has stored, giving `[T, Hq, Dv]`.

    Write the step's own tokens first. The layer's window or chunk, fp8 scales, images that
    attend both ways and any tree of drafts are applied for you. Padding rows may hold anything and
    give zeros. For MLA, `q` is the absorbed query `[T, Hq, R + Q]` and the result is `[T, Hq, R]`.

    Args:
        scale: multiplies the scores. By default the layer's `softmax_scale`, or else `D ** -0.5`.
            MLA has no such fallback, since its rows are wider than the model's heads. It may
            be traced, and must be positive.
        causal: False lets each token see all of its sequence so far. A prefix then depends on
            what follows it, so the spec must have `causal=False`, or the plan `reuse=False`.
        window: keys that a token sees, its own included, if fewer than the layer keeps.
        soft_cap: scores become `soft_cap * tanh(scores / soft_cap)`.
        sinks: `[Hq]` logits that join the softmax and have no value.
        alibi_slopes: `[Hq]`. A score, once capped, loses `slope * (query position - key position)`.
        return_lse: return `(out, lse)` for `merge_attention`. `lse` is float32 `[T, Hq]`: the
            natural logarithm of the softmax's denominator, or minus infinity without keys.
        cross: attend to the encoder's output, as stored by `cache.write_cross`.
        selected: `[T, K]` or `[T, heads, K]` distinct indices of rows, padded with -1, as
            `select_tokens` gives. Only those are read, and only if they are visible anyway.
        role: attend to one of the layer's `extra_roles`, or to a tuple of roles in one softmax.
            `selected` is then a dict by role.
        group: with a traced layer: see `KVCache`.
        backend: runs or raises. By default, the cache's.
    """
    options = {"scale": scale, "causal": causal, "window": window, "soft_cap": soft_cap}
    if not isinstance(role, tuple | list):
        site = _site(cache, choose_role(role, cross), layer, batch, group, backend)
        return _attend(site, q, selected, sinks, alibi_slopes, return_lse, **options)
    chosen = {} if selected is None else selected
    if not isinstance(chosen, Mapping) or not set(chosen) <= set(role):
        raise InvalidArgumentError(f"With several roles, selected is a dict for some of {role}.")
    if not role or len(set(role)) < len(role):
        raise InvalidArgumentError(f"role must name distinct roles, not {role}.")
    parts: list[Any] = []
    for name in role:
        site = _site(cache, choose_role(name, cross), layer, batch, group, backend)
        own_sinks, group = None if parts else sinks, site.place.layer
        parts.append(_attend(site, q, chosen.get(name), own_sinks, alibi_slopes, True, **options))
    out, lse = merge_attention(parts)
    return (out, lse) if return_lse else out


def _attend(
    site: Site,
    q: ArrayLike,
    selected: Any,
    sinks: ArrayLike | None,
    alibi_slopes: ArrayLike | None,
    return_lse: bool,
    *,
    scale: Any,
    causal: Any,
    window: Any,
    soft_cap: Any,
) -> Any:
    queries, cross = as_heads(site, "q", q), site.holds == ENCODER_OUTPUT
    if scale is None and not cross:
        scale = layer_setting(site, "softmax_scale")
    is_plain = causal and window is None and alibi_slopes is None
    if site.pool.layout.tokens_per_row > 1 and not is_plain:
        raise InvalidArgumentError(
            f"The rows of {site.place.role!r} are pooled, so they take no window, no alibi_slopes "
            "and no causal=False."
        )
    options = visibility(site, causal, window) | {"soft_cap": soft_cap, "return_lse": return_lse}
    if not (causal or cross):
        _check_nothing_is_shared(site)
    sees_images = causal and not cross and attends_within_images(site)
    numbers = {
        name: as_floats(name, value, queries.shape[1:2])
        for name, value in (("sinks", sinks), ("alibi_slopes", alibi_slopes))
        if value is not None
    }
    # An array must pass through `site.run`, and a Python number must stay one.
    scale_array = scale if isinstance(scale, Array) else None
    selected = None if selected is None else _as_selection(site, selected, queries)

    def local(site: Site, q: Array, numbers: Any, selected: Any, scale_array: Any) -> Any:
        index, ragged = site.place.index, ragged_batch(site, causal and not cross, sees_images)
        q, own_scale = site.nan_if_out_of_step(q), scale if scale_array is None else scale_array
        arrays = {"selected": selected, "scale": own_scale, **numbers}
        return site.pool.attend(q, index, ragged, **arrays, **options)

    of_heads = Split(replicas=False, tensor_axis=0)
    splits = PER_HEAD, of_heads, PER_HEAD if np.ndim(selected) == 3 else PER_REPLICA, WHOLE
    with jax.named_scope("kvjax.attend"):
        return site.run(local, (queries, numbers, selected, scale_array), splits, PER_HEAD)


def _as_selection(site: Site, selected: ArrayLike, q: Array) -> Array:
    """Lists for fewer heads than there are devices are repeated, as KV heads are."""
    if np.ndim(selected) != 3:
        return as_indices("selected", selected, (len(q), None))
    lists, tp = (
        as_indices("selected", selected, (len(q), None, None)),
        num_shards(site.placement)[1],
    )
    if (
        not lists.shape[1]
        or q.shape[1] % lists.shape[1]
        or (lists.shape[1] % tp and tp % lists.shape[1])
    ):
        raise InvalidArgumentError(
            f"selected has {lists.shape[1]} lists for each token. Give one for each query head, or "
            "for each KV head."
        )
    return jnp.repeat(lists, tp // lists.shape[1], axis=1) if lists.shape[1] < tp else lists


def _check_nothing_is_shared(site: Site) -> None:
    if site.plan.causal and site.plan.reuse and not site.batch.bucket.is_decode:
        raise InvalidArgumentError(
            "With causal=False a prefix depends on the tokens after it, and this plan reuses "
            "prefixes. Give the ModelSpec causal=False, which also keeps prompts in one step."
        )


def _site(
    cache: KVCache,
    role: str,
    layer: ArrayLike,
    batch: Batch,
    group: str | int | None,
    backend: Backend | None,
) -> Site:
    site = find_site(cache, role, layer, batch, group)
    site.check_holds(TOKENS, ENCODER_OUTPUT)
    if site.pool.layout.format.heads is None:
        raise InvalidArgumentError(
            f"Role {role!r} of layer {site.place.layer} has no keys and values to attend to."
        )
    if backend is None:
        return site
    kernels = Kernels(backend, site.pool.kernels.interpret)
    return dataclasses.replace(site, pool=dataclasses.replace(site.pool, kernels=kernels))
