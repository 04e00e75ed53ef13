"""Recurrent layers over a cache: checks the whole arrays, then runs on each device's heads."""

import math
from numbers import Real
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.pallas import Backend
from kvjax.pallas.checks import as_floats
from kvjax.pallas.recurrent import conv, linear
from kvjax.planning.limits import check_int
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache, find_site
from kvjax.pools.layer_io import STATE, Site
from kvjax.pools.state_tensor import SiteTensor


def causal_conv(
    x: ArrayLike,
    weight: ArrayLike,
    cache: KVCache,
    layer: ArrayLike,
    batch: Batch,
    *,
    bias: ArrayLike | None = None,
    activation: Literal["silu"] | None = None,
    index: int | None = None,
    role: str = "state",
    group: str | int | None = None,
    backend: Backend | None = None,
) -> tuple[Array, KVCache]:
    """Convolve each channel of `x [T, C]` along its sequence, and keep the last inputs as state.

    Returns `[T, C]` in the type of `x`, and the cache. Padding rows may hold anything and give
    zeros. Drafts, in chains or trees, get their states too.

    Args:
        weight: `[C, W]`. The last column multiplies a token's own input. The layer's state is
            `[C, W - 1]` or `[W - 1, C]`.
        bias: `[C]`, added before the activation.
        index: which of the layer's convolutions this is, if it has several.
        group: with a traced layer: see `KVCache`.
        backend: runs or raises. By default, the cache's.
    """
    site = find_site(cache, role, layer, batch, group, writing=True)
    tensor = SiteTensor(cache, site, _conv_name(site, index), 2, backend)
    if activation not in (None, "silu"):
        raise InvalidArgumentError(f"activation must be 'silu' or None, not {activation!r}.")
    inputs = as_floats("x", x, (site.num_tokens, None))
    taps = as_floats("weight", weight, (inputs.shape[1], None))
    offsets = None if bias is None else as_floats("bias", bias, inputs.shape[1:])
    window = (len(taps), taps.shape[1] - 1)
    axes = [a for a, shape in enumerate((window, window[::-1])) if shape == tensor.shape]
    axes = [axis for axis in axes if tensor.shard_axis in (None, axis)]
    if not axes:
        raise InvalidArgumentError(
            f"A weight of shape {list(taps.shape)} needs a state of {window[0]} channels and "
            f"{window[1]} inputs, split by channel if at all; {tensor}."
        )
    weights = conv.Taps(taps, offsets, silu=activation is not None, channels_first=axes[0] == 0)
    return tensor.apply(conv.causal_conv, inputs, weights)


def gated_delta(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    cache: KVCache,
    layer: ArrayLike,
    batch: Batch,
    *,
    scale: float | None = None,
    normalize: bool = True,
    role: str = "state",
    group: str | int | None = None,
    backend: Backend | None = None,
) -> tuple[Array, KVCache]:
    """The gated delta rule on the layer's temporal state `S [Hv, V, K]`. For each token and head:

        S = S * exp(g);  S = S + outer(beta * (v - S @ k), k);  o = S @ q

    Returns `o [T, Hv, V]` in the type of `v`, and the cache. Padding rows may hold anything and
    give zeros. Drafts, in chains or trees, get their states too.

    Args:
        q: `[T, H, K]`, as is `k`. Each head serves `Hv / H` consecutive value heads.
        v: `[T, Hv, V]`.
        g: the logarithm of the decay, at most 0: `[T, Hv]`, or `[T, Hv, K]` for KDA.
        beta: `[T, Hv]`, after its sigmoid.
        scale: multiplies `q`. By default `K ** -0.5`.
        normalize: first divide `q` and `k` by `sqrt(sum(x * x) + 1e-6)`.
        group: with a traced layer: see `KVCache`.
        backend: runs or raises. By default, the cache's.
    """
    site = find_site(cache, role, layer, batch, group, writing=True)
    tensor = SiteTensor(cache, site, "temporal", 3, backend)
    values, keys, queries = _as_heads(tensor, v=v, k=k, q=q)
    by_head, key_dim = values.shape[:2], keys.shape[2]
    gates = as_floats("g", g, (*by_head, key_dim) if np.ndim(g) > 2 else by_head)
    betas = as_floats("beta", beta, by_head)
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise InvalidArgumentError(f"scale must be a finite Python number, not {scale!r}.")
    tokens = linear.Tokens(
        queries,
        keys,
        values,
        jnp.atleast_3d(gates),
        jnp.atleast_3d(betas),
        is_delta=True,
        normalize=bool(normalize),
        scale=key_dim**-0.5 if scale is None else float(scale),
    )
    return tensor.apply(linear.gated_delta, tokens, None)


def ssd(
    x: ArrayLike,
    dt: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    cache: KVCache,
    layer: ArrayLike,
    batch: Batch,
    *,
    d: ArrayLike | None = None,
    role: str = "state",
    group: str | int | None = None,
    backend: Backend | None = None,
) -> tuple[Array, KVCache]:
    """Mamba-2's recurrence on the layer's temporal state `S [H, P, N]`. For each token and head:

        S = S * exp(dt * a) + outer(dt * x, b);  y = S @ c + d * x

    Returns `y [T, H, P]` in the type of `x`, and the cache. Padding rows may hold anything and
    give zeros. Drafts, in chains or trees, get their states too.

    Args:
        x: `[T, H, P]`.
        dt: `[T, H]`, the step after its bias, its softplus and any limits.
        a: `[H]`, at most 0: `-exp(A_log)`.
        b: `[T, G, N]`, as is `c`. Each group serves `H / G` consecutive heads.
        d: `[H]`, the weight of the skip connection.
        group: with a traced layer: see `KVCache`.
        backend: runs or raises. By default, the cache's.
    """
    site = find_site(cache, role, layer, batch, group, writing=True)
    tensor = SiteTensor(cache, site, "temporal", 3, backend)
    inputs, keys, queries = _as_heads(tensor, x=x, b=b, c=c)
    steps, rates = as_floats("dt", dt, inputs.shape[:2]), as_floats("a", a, inputs.shape[1:2])
    skips = None if d is None else as_floats("d", d, inputs.shape[1:2])
    steps, rates = (jnp.asarray(each, jnp.float32)[..., None] for each in (steps, rates))
    tokens = linear.Tokens(queries, keys, inputs, g=steps * rates[None], beta=steps)
    return tensor.apply(linear.ssd, tokens, skips)


def _conv_name(site: Site, index: int | None) -> str:
    site.check_holds(STATE)
    count = len(site.pool.layout.format.conv)
    if not count:
        raise InvalidArgumentError(f"The state of layer {site.place.layer} has no convolution.")
    if index is None and count > 1:
        raise InvalidArgumentError(
            f"Layer {site.place.layer} has {count} convolutions. Say which this is with index=."
        )
    return f"conv{check_int('index', 0 if index is None else index, 0, count - 1)}"


def _as_heads(tensor: SiteTensor, **arguments: ArrayLike) -> tuple[Array, Array, Array]:
    """Values, keys and queries, in that order. Key heads are repeated if the mesh needs more."""
    if tensor.shard_axis not in (None, 0):
        raise UnsupportedError(f"This op splits a state by head, along axis 0, and {tensor}.")
    num_tokens, (num_heads, value_dim, key_dim) = tensor.site.num_tokens, tensor.shape
    (v_name, v), (k_name, k), (q_name, q) = arguments.items()
    values = as_floats(v_name, v, (num_tokens, None, None))
    keys = as_floats(k_name, k, (num_tokens, None, None))
    queries = as_floats(q_name, q, keys.shape)
    if (*values.shape[1:], keys.shape[2]) != (num_heads, value_dim, key_dim):
        raise InvalidArgumentError(
            f"{v_name} {list(values.shape)} and {k_name} {list(keys.shape)} need a state of "
            f"{[*values.shape[1:], keys.shape[2]]}; {tensor}."
        )
    if not keys.shape[1] or num_heads % keys.shape[1]:
        raise InvalidArgumentError(
            f"The {keys.shape[1]} heads of {k_name} do not divide the {num_heads} of {v_name}."
        )
    repeats = math.lcm(keys.shape[1], tensor.num_shards) // keys.shape[1]
    if repeats > 1:
        keys, queries = jnp.repeat(keys, repeats, axis=1), jnp.repeat(queries, repeats, axis=1)
    return values, keys, queries
