"""The device side of the engine: the jitted step, and the choice of tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import kvjax
from kvjax.engine.model import Llama
from kvjax.engine.requests import Request


class Choice(NamedTuple):
    """The tokens chosen after each sequence's last `1 + drafts` positions."""

    token_ids: jax.Array
    """[seqs, 1 + drafts]"""
    logprobs: jax.Array
    last: jax.Array
    """[max_running_requests]: the last column, in one shape for whatever step comes next."""


@functools.partial(
    jax.jit,
    static_argnames="structure",
    donate_argnames="cache",
    # On GPU, plain cuBLAS calls absorb the residual sums and read a scan's weights in place.
    compiler_options={"xla_gpu_enable_triton_gemm": False},
)
def forward(
    structure: Any,
    weights: list[jax.Array],
    cache: kvjax.KVCache,
    inputs: kvjax.StepInputs,
    previous: jax.Array,
) -> tuple[kvjax.KVCache, Choice, tuple[jax.Array, jax.Array]]:
    """Run a step. Return the greedy choice, and the logits and positions for `sample`."""
    model: Llama = jax.tree.unflatten(structure, weights)
    cache, batch = cache.begin(inputs)
    token_ids = kvjax.fill_token_ids(batch, previous)
    back = jnp.arange(inputs.bucket.num_drafts, -1, -1)
    rows = jnp.maximum(batch.last_token_indices[:, None] - back, 0)
    logits, cache = model(token_ids, cache, batch, rows.ravel())
    logits = logits.reshape(*rows.shape, -1)
    return cache, _choice(logits, logits.argmax(-1), previous), (logits, batch.positions[rows])


@jax.jit
def sample(
    logits: jax.Array, positions: jax.Array, settings: jax.Array, previous: jax.Array
) -> Choice:
    """Draw tokens. `settings` is uint32 `[seqs, 4]`: the seed's halves, temperature and top-p.

    The noise depends on the seed and position alone, so batching and speculation change nothing.
    """

    def draw(logits: jax.Array, position: jax.Array, setting: jax.Array) -> jax.Array:
        temperature, top_p = jax.lax.bitcast_convert_type(setting[2:], jnp.float32)
        scores = logits.astype(jnp.float32) / jnp.maximum(temperature, 1e-6)
        ranked = jnp.sort(scores, descending=True)
        shares = jax.nn.softmax(ranked)
        kept = (jnp.cumsum(shares) - shares < top_p) | (top_p >= 1)
        scores = jnp.where(scores >= jnp.where(kept, ranked, ranked[0]).min(), scores, -jnp.inf)
        seed = jax.random.wrap_key_data(setting[:2], impl="threefry2x32")
        key = jax.random.fold_in(seed, position)
        return jnp.where(temperature > 0, jax.random.categorical(key, scores), logits.argmax())

    token_ids = jax.vmap(jax.vmap(draw, in_axes=(0, 0, None)))(logits, positions, settings)
    return _choice(logits, token_ids, previous)


def _choice(logits: jax.Array, token_ids: jax.Array, previous: jax.Array) -> Choice:
    token_ids, logits = token_ids.astype(jnp.int32), logits.astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, token_ids[..., None], axis=-1)[..., 0]
    last = previous.at[: len(token_ids)].set(token_ids[:, -1])
    return Choice(token_ids, chosen - jax.nn.logsumexp(logits, axis=-1), last)


class Runner:
    """Holds what lives on the device between steps."""

    def __init__(self, model: Llama, cache: kvjax.KVCache) -> None:
        self.adopt(cache)
        # Flattened once: walking an NNX module on every call costs more than the dispatch.
        self.weights, self.structure = jax.tree.flatten(model)
        # Placed as a step's result will be, or the first step would compile a second time.
        whole = model.norm.weight[...].sharding
        device = whole if whole.num_devices > 1 else None
        self._no_tokens = jnp.zeros(cache.plan.max_running_requests, jnp.int32, device=device)
        self._previous = self._no_tokens

    def adopt(self, cache: kvjax.KVCache) -> None:
        """Take a cache from the caller, and note what `replace_cache` needs to make its like."""
        scales = {id(pool.scales) for pool in getattr(cache, "pools", ())}

        def recipe(array: jax.Array) -> Callable[[], jax.Array]:
            if id(array) in scales:
                return array.copy().copy  # The array itself is donated with the cache.
            device = array.sharding if array.committed else None
            return functools.partial(jnp.zeros, array.shape, array.dtype, device=device)

        self._recipes = jax.tree.map(recipe, cache)
        self.cache = cache

    def replace_cache(self) -> None:
        """Start again with an empty cache. The last may have been donated and never returned."""
        # Unlike `release`, this does not wait for the last step, and so cannot fail with it.
        for array in jax.tree.leaves(self.cache):
            array.delete()
        self.cache = jax.tree.map(lambda recipe: recipe(), self._recipes)
        self._previous = self._no_tokens

    def run(self, inputs: kvjax.StepInputs, requests: Sequence[Request] | None) -> Choice:
        """Dispatch a step without waiting for it. With no `requests`, choose greedily."""
        self.cache, choice, scores = forward(
            self.structure, self.weights, self.cache, inputs, self._previous
        )
        if requests is not None:
            settings = np.zeros((inputs.bucket.num_seqs, 4), np.uint32)
            for row, request in zip(settings, requests, strict=False):
                row[:2] = divmod(request.seed, 2**32)
                row[2:].view(np.float32)[:] = request.sampling.temperature, request.sampling.top_p
            choice = sample(*scores, settings, self._previous)
        self._previous = choice.last
        choice.token_ids.copy_to_host_async()
        choice.logprobs.copy_to_host_async()
        return choice

    def flatten_alike(self, model: Llama) -> list[jax.Array]:
        """The weights of a model that can take this one's place in the compiled steps."""
        weights, structure = jax.tree.flatten(model)
        new, old = ([(w.shape, w.dtype) for w in group] for group in (weights, self.weights))
        if (structure, new) != (self.structure, old):
            raise kvjax.InvalidArgumentError(
                "The new model must have the config, dtype and `scan` of the old one."
            )
        return weights

    def backends(self, bucket: kvjax.Bucket) -> dict[str, tuple[str, ...]]:
        arguments = (self.weights, self.cache, kvjax.StepInputs.empty(bucket), self._previous)
        return kvjax.backends_used(forward, self.structure, *arguments)
