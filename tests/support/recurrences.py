"""The recurrent ops on a real cache and manager, beside float64 token-by-token references.

A token's inputs follow from its id, so a reused state must equal that of the same ids run afresh.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import kvjax
from kvjax import LayerSpec, RecurrentState, StateTensor
from kvjax.pallas.recurrent import conv, linear
from kvjax.testing import poison

VOCAB = 97
LAYER = 2
"""The second of two recurrent layers, so that its slots do not start the pool."""


@dataclasses.dataclass(frozen=True)
class Conv:
    channels: int = 8
    width: int = 4
    channels_first: bool = True
    bias: bool = True
    activation: str | None = "silu"
    dtype: str = "float32"
    state_dtype: str = "float32"

    @property
    def state(self):
        shape, axis = (self.channels, self.width - 1), int(not self.channels_first)
        own = StateTensor(shape[::-1] if axis else shape, self.state_dtype, axis)
        return RecurrentState((StateTensor((4, 2), "float32"), own), None)

    def draw(self, rng):
        weight, bias = rng.normal(size=(self.channels, self.width)), rng.normal(size=self.channels)
        return [rng.normal(size=(VOCAB, self.channels))], [weight, bias * self.bias]

    def apply(self, x, weight, bias, *site, **options):
        options |= {"bias": bias if self.bias else None, "activation": self.activation}
        return kvjax.causal_conv(x, weight, *site, index=1, **options)

    def run(self, arrays, *site, **options):
        """Like `apply`, on plain arrays."""
        x, weight, bias = arrays
        taps = conv.Taps(
            weight, bias if self.bias else None, bool(self.activation), self.channels_first
        )
        return conv.causal_conv(x, taps, *site, **options)

    def start(self):
        return np.zeros((self.channels, self.width - 1))

    def advance(self, state, x, weight, bias):
        window = np.column_stack([state, x])
        y = (window * weight).sum(1) + bias
        return window[:, 1:], y / (1 + np.exp(-y)) if self.activation else y

    def stored(self, state):
        return state.conv[1] if self.channels_first else state.conv[1].swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class Linear:
    key_heads: int = 2
    heads: int = 4
    key_dim: int = 8
    value_dim: int = 6
    strong_decay: bool = False
    """Some tokens wipe the state, among others that barely touch it."""
    shard_axis: int | None = 0
    dtype: str = "float32"
    state_dtype: str = "float32"

    @property
    def state(self):
        return RecurrentState(
            (), StateTensor(self.start().shape, self.state_dtype, self.shard_axis)
        )

    def start(self):
        return np.zeros((self.heads, self.value_dim, self.key_dim))

    def stored(self, state):
        return state.temporal

    def _draw_heads(self, rng):
        q, k = rng.normal(size=(2, VOCAB, self.key_heads, self.key_dim))
        return q, k, rng.normal(size=(VOCAB, self.heads, self.value_dim))

    def _draw_decay(self, rng, *shape):
        # The first head forgets so slowly that a mistake in any earlier chunk still shows.
        rates = np.geomspace(1e-3, 1, self.heads).reshape(-1, *(1 for _ in shape))
        g = -rng.random((VOCAB, self.heads, *shape)) * rates
        return np.where(rng.random(g.shape) < 0.2 * self.strong_decay, g * 1e6, g)

    def _by_head(self, x):
        return x.repeat(self.heads // self.key_heads, axis=0)


@dataclasses.dataclass(frozen=True)
class Delta(Linear):
    per_channel: bool = False
    normalize: bool = True
    scale: float | None = None
    alike_keys: bool = False
    """With `beta` up to 2, this is the worst case for the triangular system."""

    def draw(self, rng):
        q, k, v = self._draw_heads(rng)
        g = self._draw_decay(rng, *[self.key_dim] * self.per_channel)
        if self.strong_decay:
            g[::13] = -np.inf
        k = (k + 10 * self.alike_keys) * (1 if self.normalize else 0.2)
        return [q, k, v, g, rng.random((VOCAB, self.heads)) * (1 + self.alike_keys)], []

    def apply(self, *args, **options):
        return kvjax.gated_delta(*args, normalize=self.normalize, scale=self.scale, **options)

    def run(self, arrays, *site, **options):
        scale = self.scale or self.key_dim**-0.5
        tokens = linear.Tokens(*map(jnp.atleast_3d, arrays), True, self.normalize, scale)
        return linear.gated_delta(tokens, None, *site, **options)

    def advance(self, state, q, k, v, g, beta):
        if self.normalize:
            q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
        q, k = self._by_head(q) * (self.scale or self.key_dim**-0.5), self._by_head(k)
        state = state * np.exp(g).reshape(self.heads, 1, -1)
        u = beta[:, None] * (v - np.einsum("hvk,hk->hv", state, k))
        state = state + np.einsum("hv,hk->hvk", u, k)
        return state, np.einsum("hvk,hk->hv", state, q)


@dataclasses.dataclass(frozen=True)
class Ssd(Linear):
    skip: bool = True

    def draw(self, rng):
        c, b, x = self._draw_heads(rng)
        a = -np.geomspace(1e-3, 1e5 if self.strong_decay else 2, self.heads)
        dt = rng.random((VOCAB, self.heads)) ** 4
        return [x, dt, b, c], [a, rng.normal(size=self.heads) * self.skip]

    def apply(self, x, dt, b, c, a, d, *site, **options):
        return kvjax.ssd(x, dt, a, b, c, *site, d=d if self.skip else None, **options)

    def run(self, arrays, *site, **options):
        x, dt, b, c, a, d = arrays
        dt, a = (each.astype(jnp.float32)[..., None] for each in (dt, a[None]))
        tokens = linear.Tokens(c, b, x, dt * a, dt)
        return linear.ssd(tokens, d if self.skip else None, *site, **options)

    def advance(self, state, x, dt, b, c, a, d):
        added = np.einsum("h,hp,hn->hpn", dt, x, self._by_head(b))
        state = state * np.exp(dt * a)[:, None, None] + added
        return state, np.einsum("hpn,hn->hp", state, self._by_head(c)) + d[:, None] * x


class Bench:
    """Runs steps of one op, and checks each one's outputs and the whole pool."""

    def __init__(self, op, *, mesh=None, backend=None, interpret=False, **options):
        layers = (LayerSpec(kvjax.MHA(4, 8, 8)), *[LayerSpec(state=op.state)] * 2)
        sizes = {"page_size": 4, "max_total_tokens": 1024, "max_mamba_cache_size": 32}
        steps = {"max_running_requests": 6, "max_step_tokens": 720, "num_draft_tokens": 3}
        self.op, self.options = op, {"backend": backend}
        self.plan = kvjax.plan(kvjax.ModelSpec(layers, 1024), **sizes | steps | options)
        self.cache = kvjax.KVCache.create(self.plan, mesh=mesh, interpret=interpret)
        self.managers = [kvjax.CacheManager(self.plan) for _ in range(self.plan.dp)]
        self.manager = self.managers[-1]  # Any other replica idles.
        drawn = op.draw(np.random.default_rng(0))
        self.tables, self.weights = jax.tree.map(lambda x: x.astype(jnp.dtype(op.dtype)), drawn)
        self.tolerance = 3e-5 if op.dtype == op.state_dtype == "float32" else 2e-2
        self._known = {(): (op.start(), None)}
        self._forward = jax.jit(self.forward, donate_argnums=0)

    def arguments(self, batch):
        """The op's arrays, with NaN in the padding."""
        ids = jnp.where(batch.seq_indices < 0, VOCAB, batch.token_ids)
        padded = (np.concatenate([table, table[:1] * np.nan]) for table in self.tables)
        return *(self._look_up(table, ids) for table in padded), *self.weights

    def _look_up(self, table, ids):
        sharding = jax.typeof(ids).sharding
        explicit = {"out_sharding": sharding} if sharding.mesh.explicit_axes else {}
        return jnp.asarray(table, self.op.dtype).at[ids].get(**explicit)

    def forward(self, cache, inputs):
        cache, batch = cache.begin(inputs)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            return self.op.apply(*self.arguments(batch), cache, LAYER, batch, **self.options)

    def expected(self, ids):
        """The state and the output after these tokens."""
        ids = tuple(ids)
        known = next(n for n in range(len(ids), -1, -1) if ids[:n] in self._known)
        for n in range(known, len(ids)):
            arrays = (*(table[ids[n]] for table in self.tables), *self.weights)
            exact = (array.astype(np.float64) for array in arrays)
            self._known[ids[: n + 1]] = self.op.advance(self._known[ids[:n]][0], *exact)
        return self._known[ids]

    def run(self, seqs, counts, drafts=None, parents=None, accepted=None):
        self.cache = poison(self.cache, self.managers)
        steps = [manager.prepare([], []) for manager in self.managers[:-1]]
        step = self.manager.prepare(seqs, counts, drafts=drafts, draft_parents=parents)
        inputs = kvjax.stack_inputs([*steps, step]) if steps else step.inputs
        rows, kept = [], []
        for i, (seq, count) in enumerate(zip(seqs, counts, strict=True)):
            ids, own = seq.token_ids.tolist(), drafts[i] if drafts else []
            rows += [ids[: seq.num_computed + n + 1] for n in range(count)]
            paths = [rows[-1]]
            for n, draft in enumerate(own):
                paths.append([*paths[parents[i][n] + 1 if parents else n], draft])
            rows, kept = rows + paths[1:], kept + paths

        before = self._pool()
        out, self.cache = self._forward(self.cache, inputs)
        assert out.dtype == self.op.dtype
        out, first = np.asarray(out, np.float64), len(steps) * inputs.bucket.num_tokens
        self._assert_close(out[first : first + len(rows)], [self.expected(ids)[1] for ids in rows])
        assert not out[:first].any()
        assert not out[first + len(rows) :].any()
        self._check_pool(step, before, kept)
        self.manager.commit(step, accepted)
        return step

    def _pool(self):
        index = self.plan.routes[LAYER]["state"].pool
        return jax.tree.map(np.array, self.cache.pools[index])

    def _check_pool(self, step, before, kept):
        """The step's slots hold the states after `kept`, and every other bit is as it was."""
        fields, after = step.inputs.unpack(), self._pool()
        slots = np.column_stack([fields.state_slots[-1, 1], fields.draft_slots[-1]])
        slots, route = slots[slots > 0], self.plan.routes[LAYER]["state"]
        if self.cache.placement is None:
            states = self.op.stored(_read(after, route.index, slots))
            self._assert_close(states, [self.expected(ids)[0] for ids in kept])
        own = (self.plan.dp - 1) * after.layer_num + route.index
        for old, new in zip(before.buffers, after.buffers, strict=True):
            if new is after.buffers[-1]:
                old[own * after.layout.num_pages + slots] = new[
                    own * after.layout.num_pages + slots
                ]
            assert old.tobytes() == new.tobytes()

    def _assert_close(self, actual, expected):
        atol = self.tolerance * np.abs(expected).mean()
        actual = np.asarray(actual, np.float64)
        np.testing.assert_allclose(actual, expected, self.tolerance, 4 * atol, equal_nan=False)


@functools.partial(jax.jit, static_argnums=1)
def _read(pool, layer, slots):
    return pool.read(layer, slots)
