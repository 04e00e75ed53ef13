"""The device side of the engine: the jitted step, and what it keeps between steps."""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kvjax
from kvjax.engine import sampler
from kvjax.engine.model import Llama
from kvjax.engine.requests import Request, Sampling
from kvjax.engine.sampler import Choice, Offer, Sampler

_SCORED_ROWS = 256
"""Prompt tokens whose logits exist at one time. A whole step's could take gigabytes."""
_MAX_COMPILERS = 16


@functools.partial(
    jax.jit,
    static_argnames="structure",
    donate_argnames="cache",
    compiler_options={
        # On GPU, plain cuBLAS calls absorb the residual sums and read a loop's weights in place.
        "xla_gpu_enable_triton_gemm": False,
        # This pass counts a pool that is written in place twice, and then recomputes to make room.
        "xla_disable_hlo_passes": "rematerialization",
    },
)
def forward(
    structure: Any,
    weights: list[jax.Array],
    cache: kvjax.KVCache,
    inputs: kvjax.StepInputs,
    previous: jax.Array,
    targets: jax.Array | None = None,
) -> tuple[kvjax.KVCache, Choice, Offer]:
    """Run a step. Return the greedy choice, and what the sampler would choose from.

    With `targets` `[T]`, the choice also has the log-probability of each after its row's token.
    """
    model: Llama = jax.tree.unflatten(structure, weights)
    cache, batch = cache.begin(inputs)
    token_ids = kvjax.fill_token_ids(batch, previous)
    back = jnp.arange(inputs.bucket.num_drafts, -1, -1)
    rows = jnp.maximum(batch.last_token_indices[:, None] - back, 0)
    hidden, cache = model.hidden(token_ids, cache, batch)
    logits = model.logits(hidden[rows.ravel()]).reshape(*rows.shape, -1)
    offer = Offer.of(logits, batch.positions[rows])
    choice = sampler.greedy(offer, previous)
    if targets is not None:
        choice = choice._replace(prompt_logprobs=_score(model, hidden, targets))
    return cache, choice, offer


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
        whole = (model.norm.weight[...], cache.record)
        device = next((array.sharding for array in whole if array.committed), None)
        self._no_tokens = jnp.zeros(cache.plan.max_running_requests, jnp.int32, device=device)
        self._previous = self._no_tokens
        self._sampler: Sampler | None = None
        self._compilers = _new_compilers()
        self._programs: dict[tuple[kvjax.Bucket, bool], list[Future[Any]]] = {}
        """By bucket and whether it scores prompts: the compilations that a step has to wait for."""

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
        if compiling := self._programs.get((inputs.bucket, targets is not None)):
            wait(compiling)  # If one has failed, the call below does too.
            compiling.clear()
        self.cache, choice, offer = forward(
            self.structure, self.weights, self.cache, inputs, self._previous, targets
        )
        if requests is not None:
            if self._sampler is None or not self._sampler.serves(requests, len(offer.logits)):
                self._sampler = Sampler(requests, len(offer.logits))
            drawn = self._sampler(offer, self._previous)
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
        waiting: collections.deque[kvjax.Bucket] = collections.deque()
        options = [False, True][: 1 + scored]
        try:
            for bucket in buckets:
                for is_scored in options:
                    self._start_compiling(bucket, requests, is_scored)
                waiting.append(bucket)
                while waiting and (bucket is buckets[-1] or self._is_compiled(waiting[0], options)):
                    ready = waiting.popleft()
                    for is_scored in options:
                        targets = _no_targets(ready, is_scored)
                        self.run(kvjax.StepInputs.empty(ready), requests, targets)
                    yield ready
        except BaseException:
            self._compilers.shutdown(wait=False, cancel_futures=True)
            self._compilers, self._programs = _new_compilers(), {}
            raise

    def compile_ahead(
        self,
        bucket: kvjax.Bucket,
        requests: Sequence[Request] | None,
        is_scored: bool,
        expected: Iterable[kvjax.Bucket],
    ) -> None:
        """While a step of `bucket` has to wait for the compiler, start on the `expected` ones."""
        if (bucket, is_scored) in self._programs:
            return
        self._start_compiling(bucket, requests, is_scored)
        for other in expected:
            if self._is_compiled(bucket, [is_scored]):
                break
            if (other, False) not in self._programs:
                self._start_compiling(other, requests, False)

    def _start_compiling(
        self, bucket: kvjax.Bucket, requests: Sequence[Request] | None, is_scored: bool
    ) -> None:
        """Trace here, which holds the interpreter, and leave the rest to XLA on other threads."""
        inputs, targets = kvjax.StepInputs.empty(bucket), _no_targets(bucket, is_scored)
        step = forward.lower(
            self.structure, self.weights, self.cache, inputs, self._previous, targets
        )
        futures = [self._compilers.submit(step.compile)]
        self._programs[bucket, is_scored] = futures
        # On a mesh, only the compiled step knows how its logits are split.
        if requests is not None and self._previous.sharding.num_devices == 1:
            place = self._previous.sharding if self._previous.committed else None
            offer = jax.tree.map(
                lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=place),
                step.out_info[2],
            )
            draw = Sampler(requests[: bucket.num_seqs], bucket.num_seqs)
            programs = draw.lower(offer, self._previous)
            futures += [self._compilers.submit(each.compile) for each in programs]

    def _is_compiled(self, bucket: kvjax.Bucket, options: list[bool]) -> bool:
        return all(f.done() for is_scored in options for f in self._programs[bucket, is_scored])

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


def _new_compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILERS), "compile")


def _no_targets(bucket: kvjax.Bucket, is_scored: bool) -> np.ndarray | None:
    return np.zeros(bucket.num_tokens, np.int32) if is_scored else None
