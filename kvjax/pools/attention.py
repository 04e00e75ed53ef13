"""Attention over a cache."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import Backend, RaggedBatch
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.planning.limits import check_int
from kvjax.pools.base import Kernels
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache, find_site
from kvjax.pools.checks import is_traced
from kvjax.pools.layer_io import ENCODER_OUTPUT, TOKENS, Site
from kvjax.pools.routing import choose_role
from kvjax.pools.sharding import PER_HEAD, PER_REPLICA, WHOLE, Split, num_shards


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
    selected: ArrayLike | None = None,
    role: str | None = None,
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
        selected: `[T, K]` or `[T, Hq, K]` distinct indices into the sequence, padded with -1, as
            `select_tokens` gives. Only those keys are read, and only if they are visible anyway.
        role: attend to one of the layer's `extra_roles`.
        group: with a traced layer: see `KVCache`.
        backend: runs or raises. By default, the cache's.
    """
    site = _site(cache, choose_role(role, cross), layer, batch, group, backend)
    queries, cross = _as_heads(site, "q", q), site.holds == ENCODER_OUTPUT
    if scale is None and not cross:
        scale = _layer_setting(site, "softmax_scale")
    options = _visibility(site, causal, window) | {"soft_cap": soft_cap, "return_lse": return_lse}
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
    by_head = np.ndim(selected) == 3 if selected is not None else False
    if selected is not None:
        shape = (*queries.shape[: 1 + by_head], None)
        selected = as_indices("selected", selected, shape)

    def local(site: Site, q: Array, numbers: Any, selected: Any, scale_array: Any) -> Any:
        index, ragged = site.place.index, ragged_batch(site, causal and not cross, sees_images)
        q, own_scale = site.nan_if_out_of_step(q), scale if scale_array is None else scale_array
        arrays = {"selected": selected, "scale": own_scale, **numbers}
        return site.pool.attend(q, index, ragged, **arrays, **options)

    of_heads = Split(replicas=False, tensor_axis=0)
    splits = PER_HEAD, of_heads, PER_HEAD if by_head else PER_REPLICA, WHOLE
    with jax.named_scope("kvjax.attend"):
        return site.run(local, (queries, numbers, selected, scale_array), splits, PER_HEAD)


def select_tokens(
    q: ArrayLike,
    cache: KVCache,
    layer: ArrayLike,
    batch: Batch,
    *,
    weights: ArrayLike | None = None,
    top_k: int | None = None,
    role: str = "attention",
    group: str | int | None = None,
) -> Array:
    """The visible keys that score best for each token, best first, for `attend(selected=...)`.

    NSA: `q [T, Hi, I]` are the indexer's queries, a key scores the sum over heads of
    `weights [T, Hi]` times `relu(q . index key)`, and the result is `[T, top_k]`. `top_k` is the
    model's `index_topk` by default.

    Double sparsity: `q [T, Hq, C]` are the queries' heavy channels, a key scores `q . label`, and
    the result is `[T, Hq, top_k]`.
    """
    site = _site(cache, role, layer, batch, group, None)
    options: dict[str, Any] = _visibility(site, True, None)
    layout = site.pool.layout
    if "index" in layout.fields:
        options["top_k"] = layout.format.default_top_k if top_k is None else top_k
        queries = as_floats("q", q, (site.num_tokens, None, None))
        extra = {"weights": as_floats("weights", weights, queries.shape[:2])}
        split = PER_REPLICA
    elif "label" in layout.fields and weights is None:
        options["top_k"], queries, extra, split = top_k, _as_heads(site, "q", q), {}, PER_HEAD
    else:
        raise InvalidArgumentError(
            "select_tokens needs a layer with index keys, and weights; or a layer with labels "
            f"(heavy_channel_num), and no weights. Layer {site.place.layer} is "
            f"{layout.format}."
        )

    sees_images = attends_within_images(site)

    def local(site: Site, q: Array, extra: dict[str, Array]) -> Array:
        ragged = ragged_batch(site, True, sees_images)
        return site.pool.select_tokens(q, site.place.index, ragged, **extra, **options)

    return site.run(local, (queries, extra), (split, split), split)


def attends_within_images(site: Site) -> bool:
    """Whether the step has an image, and the layer attends both ways inside it."""
    return site.batch.span_ends is not None and _layer_setting(site, "bidirectional_images")


def _layer_setting(site: Site, name: str) -> Any:
    """A field of the layer's `LayerSpec`. A traced layer's must be that of its whole group."""
    plan, place, layers = site.plan, site.place, [site.place.layer]
    if is_traced(place.index):
        routes = enumerate(each.get(place.role) for each in plan.routes)
        layers = [i for i, at in routes if at and (at.group, at.pool) == (place.group, place.pool)]
    values = {getattr(plan.layers[layer], name) for layer in layers}
    if len(values) > 1:
        raise InvalidArgumentError(
            f"The layers {layers} differ in {name}, so attend needs the layer as a Python int."
        )
    return values.pop()


def _check_nothing_is_shared(site: Site) -> None:
    if site.plan.causal and site.plan.reuse and not site.batch.bucket.is_decode:
        raise InvalidArgumentError(
            "With causal=False a prefix depends on the tokens after it, and this plan reuses "
            "prefixes. Give the ModelSpec causal=False, which also keeps prompts in one step."
        )


def ragged_batch(site: Site, causal: bool, sees_images: bool) -> RaggedBatch:
    """One device's batch as the kernels take it."""
    batch, retention = site.batch, site.plan.groups[site.place.group].retention
    assert site.table is not None
    kv_lens = batch.encoder_lens if retention.is_encoder else batch.seq_lens
    assert kv_lens is not None
    shared = batch.shared if retention.is_full else None
    is_tree = batch.tree_mask is not None and causal
    return RaggedBatch(
        site.table.req_to_token,
        batch.rows,
        kv_lens,
        batch.query_start_loc,
        batch.bucket.max_query_len,
        shared_len=None if shared is None else shared[:, 0],
        shared_group=None if shared is None else shared[:, 1],
        tree_mask=batch.tree_mask if is_tree else None,
        q_positions=batch.positions if is_tree else None,
        span_ends=batch.span_ends if sees_images else None,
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
    if backend is None:
        return site
    kernels = Kernels(backend, site.pool.kernels.interpret)
    return dataclasses.replace(site, pool=dataclasses.replace(site.pool, kernels=kernels))


def _as_heads(site: Site, name: str, q: ArrayLike) -> Array:
    queries = as_floats(name, q, (site.num_tokens, None, None))
    tp = num_shards(site.placement)[1]
    if queries.shape[1] % tp:
        raise InvalidArgumentError(
            f"The {queries.shape[1]} heads of {name} do not divide among tp={tp} devices."
        )
    return queries


def _visibility(site: Site, causal: bool, window: int | None) -> dict[str, Any]:
    """Which keys a query sees, by the layer's retention and the caller's wishes."""
    retention = site.plan.groups[site.place.group].retention
    if window is not None:
        window = check_int("window", window, 1)
    if retention.window is not None:
        if window is not None and window > retention.window:
            raise InvalidArgumentError(
                f"Layer {site.place.layer} keeps only {retention.window} tokens, so it cannot "
                f"attend to window={window}."
            )
        window = window or retention.window
    return {
        "causal": causal and not retention.is_encoder,
        "window": window,
        "chunk": retention.chunk,
    }
