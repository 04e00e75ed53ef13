"""Recurrent layers over a cache: checks the whole arrays, then runs on each device's heads."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.pallas import Backend
from kvjax.pallas.backends import Op
from kvjax.pallas.checks import as_floats
from kvjax.pallas.recurrent import conv, linear
from kvjax.pallas.recurrent.states import StateBatch, States, keep_rows
from kvjax.planning.limits import check_int
from kvjax.pools.base import pool_splits
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache, find_site
from kvjax.pools.layer_io import STATE, Site
from kvjax.pools.sharding import Split, global_shape

_NORM_EPS = 1e-6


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
    tensor = _StateTensor(cache, site, _conv_name(site, index), 2, backend)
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

    def local(run: Callable[..., Array], x: Array, weight: Array, bias: Array | None) -> Array:
        y = run(x, conv.Taps(weight, channels_first=axes[0] == 0))
        y = y if bias is None else y + bias[None].astype(jnp.float32)
        return y if activation is None else jax.nn.silu(y)

    return tensor.apply(conv.causal_conv, local, (inputs,), (taps, offsets))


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
    tensor = _StateTensor(cache, site, "temporal", 3, backend)
    values, keys, queries = _as_heads(tensor, v=v, k=k, q=q)
    by_head, key_dim = values.shape[:2], keys.shape[2]
    gates = as_floats("g", g, (*by_head, key_dim) if np.ndim(g) > 2 else by_head)
    betas = as_floats("beta", beta, by_head)
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise InvalidArgumentError(f"scale must be a finite Python number, not {scale!r}.")

    def local(run: Callable[..., Array], *arrays: Array) -> Array:
        v, k, q, g, beta = (jnp.atleast_3d(x).astype(jnp.float32) for x in arrays)
        if normalize:
            q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + _NORM_EPS) for x in (q, k))
        q *= key_dim**-0.5 if scale is None else float(scale)
        return run(linear.Tokens(q, k, v, g, beta, _precision(values)))

    return tensor.apply(linear.gated_delta, local, (values, keys, queries, gates, betas), ())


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
    tensor = _StateTensor(cache, site, "temporal", 3, backend)
    inputs, keys, queries = _as_heads(tensor, x=x, b=b, c=c)
    steps, rates = as_floats("dt", dt, inputs.shape[:2]), as_floats("a", a, inputs.shape[1:2])
    skips = None if d is None else as_floats("d", d, inputs.shape[1:2])

    def local(run: Callable[..., Array], *arrays: Array | None) -> Array:
        x, b, c, dt, a, d = jax.tree.map(lambda x: x.astype(jnp.float32), arrays)
        v, g = dt[..., None] * x, (dt * a[None])[..., None]
        y = run(linear.Tokens(c, b, v, g, None, _precision(inputs)))
        return y if d is None else y + d[None, :, None] * x

    return tensor.apply(linear.ssd, local, (inputs, keys, queries, steps), (rates, skips))


class _StateTensor:
    """The tensor of a layer's state that an op works on."""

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

    def apply(
        self,
        op: Op,
        local: Callable[..., Array],
        by_token: tuple[Array, ...],
        weights: tuple[Array | None, ...],
    ) -> tuple[Array, KVCache]:
        """Call `local(run, *by_token, *weights)` on each device. `run` is `op` on these states.

        Heads or channels are axis 1 of `by_token` and axis 0 of `weights`. The result is like the
        first of `by_token`.
        """

        def on_device(site: Site, first: Array, *others: Any) -> tuple[Array, tuple[Array, ...]]:
            layout, buffers = site.pool.layout, list(site.pool.buffers)
            which = layout.buffer_index(self._name)
            states = States(buffers[which], self._field.shape, layout.buffers[which].element_dtype)
            options = site.pool.kernels.options
            options["backend"] = options["backend"] if self._backend is None else self._backend

            def run(*args: Any) -> Array:
                out, new = op(*args, states, _state_batch(site), **options)
                buffers[which] = new.buffer
                return out

            out = local(run, site.nan_if_out_of_step(first), *others)
            # A traced layer outside the group has no slots, and must not pass for a fresh one.
            out = jnp.where(site.layer.pool_slots(jnp.int32(0)) >= 0, out, jnp.nan)
            return keep_rows(site.batch.seq_indices >= 0, out).astype(first.dtype), tuple(buffers)

        is_split = self.shard_axis is not None
        token_split = Split(tensor_axis=1 if is_split else None)
        weight_split = Split(replicas=False, tensor_axis=0 if is_split else None)
        out, buffers = self.site.run(
            on_device,
            jax.tree.map(jnp.asarray, (*by_token, *weights)),
            (token_split,) * len(by_token) + (weight_split,) * len(weights),
            (token_split, pool_splits(self.site.pool).buffers),
        )
        return out, self._cache.with_buffers(self.site.place.pool, buffers)


def _state_batch(site: Site) -> StateBatch:
    """One device's batch as the ops take it, with slots that count through all layers."""
    batch, group = site.batch, site.place.group
    slots, draft_slots = batch.state_slots[group], batch.draft_slots[group]
    assert slots is not None
    assert draft_slots is not None
    # Slot 0 stands for a fresh state, and for padding.
    slots, draft_slots = (
        site.layer.pool_slots(jnp.where(x == 0, -1, x)) for x in (slots, draft_slots)
    )
    parents = batch.draft_parents
    if parents is None:
        parents = lax.broadcasted_iota(jnp.int32, draft_slots.shape, 1) - 1
    return StateBatch(
        batch.query_start_loc,
        slots[:, 0],
        slots[:, 1],
        batch.draft_lens,
        draft_slots,
        parents,
        batch.bucket.is_decode,
    )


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


def _as_heads(tensor: _StateTensor, **arguments: ArrayLike) -> tuple[Array, Array, Array]:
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


def _precision(values: Array) -> lax.Precision:
    """Accelerators round the operands of a float32 product, which only 16-bit models can afford."""
    return lax.Precision.HIGH if values.dtype.itemsize < 4 else lax.Precision.HIGHEST
