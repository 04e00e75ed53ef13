"""The device side of the engine: the jitted step, and what it keeps between steps."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kvjax
from kvjax.engine import sampler
from kvjax.engine.model import Llama
from kvjax.engine.requests import Request, Sampling
from kvjax.engine.sampler import Choice

_SCORED_ROWS = 256
"""Prompt tokens whose logits exist at one time. A whole step's could take gigabytes."""
_MAX_COMPILERS = 16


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
    targets: jax.Array | None = None,
) -> tuple[kvjax.KVCache, Choice, tuple[jax.Array, jax.Array]]:
    """Run a step. Return the greedy choice, and the logits and positions for the sampler.

    With `targets` `[T]`, the choice also has the log-probability of each after its row's token.
    """
    model: Llama = jax.tree.unflatten(structure, weights)
    cache, batch = cache.begin(inputs)
    token_ids = kvjax.fill_token_ids(batch, previous)
    back = jnp.arange(inputs.bucket.num_drafts, -1, -1)
    rows = jnp.maximum(batch.last_token_indices[:, None] - back, 0)
    hidden, cache = model.hidden(token_ids, cache, batch)
    logits = model.logits(hidden[rows.ravel()]).reshape(*rows.shape, -1)
    choice = sampler.greedy(logits, previous)
    if targets is not None:
        choice = choice._replace(prompt_logprobs=_score(model, hidden, targets))
    return cache, choice, (logits, batch.positions[rows])


def _score(model: Llama, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    def score_row(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        return sampler.log_probabilities(model.logits(row[0][None])[0], row[1])

    return jax.lax.map(score_row, (hidden, targets), batch_size=_SCORED_ROWS)


class Runner:
    """Holds what lives on the device between steps."""

    def __init__(self, model: Llama, cache: kvjax.KVCache) -> None:
        self.adopt(cache)
        # Flattened once: walking an NNX module on every call costs more than the dispatch.
        self.weights, self.structure = jax.tree.flatten(model)
        # Placed as a step's result will be, or the first step would compile a second time.
        whole = model.norm.weight[...]
        device = whole.sharding if whole.committed else None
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

    def run(
        self,
        inputs: kvjax.StepInputs,
        requests: Sequence[Request] | None,
        targets: np.ndarray | None = None,
    ) -> Choice:
        """Dispatch a step without waiting for it. With no `requests`, choose greedily."""
        self.cache, choice, (logits, positions) = forward(
            self.structure, self.weights, self.cache, inputs, self._previous, targets
        )
        if requests is not None:
            drawn = sampler.sample(logits, positions, requests, self._previous)
            choice = drawn._replace(prompt_logprobs=choice.prompt_logprobs)
        self._previous = choice.last
        choice.packed.copy_to_host_async()
        if choice.prompt_logprobs is not None:
            choice.prompt_logprobs.copy_to_host_async()
        return choice

    def warm_up(self, sampled: bool, scored: bool) -> Iterator[kvjax.Bucket]:
        """Run an empty step of each bucket, through all the programs that these options need."""
        every_filter = Sampling(temperature=1, top_k=1, top_p=0)
        requests = [Request(np.zeros(1, np.int32), every_filter, 0)] if sampled else None
        buckets = self.cache.plan.buckets
        # A step's results may be placed unlike its arguments, and all later steps get those.
        self.run(kvjax.StepInputs.empty(buckets[0]), None)
        # Tracing holds the interpreter, but XLA compiles without it.
        compilers = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILERS))
        waiting: collections.deque[tuple[kvjax.Bucket, list[Any], list[Future[Any]]]]
        waiting = collections.deque()
        try:
            for bucket in buckets:
                inputs = kvjax.StepInputs.empty(bucket)
                targets = [None, *[np.zeros(bucket.num_tokens, np.int32)] * scored]
                arguments = self.structure, self.weights, self.cache, inputs, self._previous
                lowered = (forward.lower(*arguments, each) for each in targets)
                waiting.append((bucket, targets, [compilers.submit(x.compile) for x in lowered]))
                while waiting and (bucket is buckets[-1] or all(f.done() for f in waiting[0][2])):
                    ready, targets, futures = waiting.popleft()
                    for own, future in zip(targets, futures, strict=True):
                        future.result()
                        self.run(kvjax.StepInputs.empty(ready), requests, own)
                    yield ready
        finally:
            compilers.shutdown(wait=False, cancel_futures=True)

    def flatten_alike(self, model: Llama) -> list[jax.Array]:
        """The weights of a model that can take this one's place in the compiled steps."""
        weights, structure = jax.tree.flatten(model)
        new, old = ([(w.shape, w.dtype) for w in group] for group in (weights, self.weights))
        if (structure, new) != (self.structure, old):
            raise kvjax.InvalidArgumentError(
                "The new model must have the config, dtype, KV scales and `scan` of the old one."
            )
        return weights

    def backends(self, bucket: kvjax.Bucket) -> dict[str, tuple[str, ...]]:
        arguments = (self.weights, self.cache, kvjax.StepInputs.empty(bucket), self._previous)
        return kvjax.backends_used(forward, self.structure, *arguments)
