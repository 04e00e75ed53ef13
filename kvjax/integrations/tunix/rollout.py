"""The methods that Tunix calls on a rollout engine."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import kvjax
from kvjax.engine import Request, Sampling
from kvjax.integrations.tunix.replicas import Replicas, split_devices
from kvjax.integrations.tunix.weights import named_arrays, read_config

_UNSUPPORTED = {"beam_size": None, "num_logprobs": 1, "return_logits": False}
"""Fields of a `RolloutConfig` that must keep these defaults."""


def rollout_engine(*, context_len: int | None = None, **plan_options: Any) -> Any:
    """What to give `tunix.ClusterConfig` as its `rollout_engine`.

    Args:
        context_len: The longest prompt with its answer. By default, what the training
            `RolloutConfig` allows.
        plan_options: For `kvjax.plan`, such as `memory`, `kv_dtype` or `max_running_requests`.
    """
    try:
        from tunix.rl.rollout.base_rollout import BaseRollout
    except ImportError as error:
        raise kvjax.UnsupportedError(
            f"Tunix cannot be imported: {error}. Install kvjax's `tunix` extra, on Python 3.12."
        ) from error
    known = set(inspect.signature(kvjax.plan).parameters) - {"spec", "tp", "dp", "pp"}
    if unknown := sorted(plan_options.keys() - known):
        raise kvjax.InvalidArgumentError(
            f"rollout_engine takes no {', '.join(unknown)}. Its options are those of kvjax.plan; "
            "parallelism comes from the mesh and the RolloutConfig."
        )
    if context_len is not None and not (isinstance(context_len, Integral) and context_len > 1):
        raise kvjax.InvalidArgumentError(
            f"context_len must be an integer above 1, not {context_len!r}."
        )
    subclass = type("KVJaxRollout", (Rollout, BaseRollout), {})
    return functools.partial(subclass, context_len=context_len, plan_options=plan_options)


class Rollout:
    """All of a `BaseRollout` but the base class, which exists only once Tunix is imported."""

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh,
        rollout_config: Any,
        context_len: int | None,
        plan_options: dict[str, Any],
    ) -> None:
        config, self._tokenizer, self._lock = rollout_config, tokenizer, threading.Lock()
        self._sampling(config)  # So that a bad config fails before the training starts.
        longest = config.max_prompt_length + config.max_tokens_to_generate
        self._context_len = context_len or max(config.kv_cache_size, longest)
        self._seeds = np.random.default_rng(_entropy(config.seed))
        # The engine scores a sequence only if there is room for one more token.
        model_config, dtype = read_config(rollout_actor, self._context_len + 1, config.data_type)
        meshes = split_devices(mesh, config.tensor_parallel_size, config.data_parallel_size)
        params = named_arrays(nnx.state(rollout_actor, nnx.Param))
        with self._using_engines():
            self._replicas = Replicas(params, model_config, dtype, meshes, plan_options)

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: Any,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> Any:
        """A completion of each prompt. Equal prompts are prefilled once."""
        from tunix.generate import utils
        from tunix.rl.rollout.base_rollout import RolloutOutput

        sampling = self._sampling(rollout_config)
        rows = utils.resolve_prompt_tokens(prompts, prompt_token_ids, self._encode)
        room = self._context_len - sampling.max_new_tokens
        if (longest := max(map(len, rows))) > room:
            raise kvjax.InvalidArgumentError(
                f"A prompt of {longest} tokens and an answer of {sampling.max_new_tokens} exceed "
                f"the context of {self._context_len}. Raise kv_cache_size, or give rollout_engine "
                "a context_len."
            )
        requests = self._sample(rows, sampling)
        padded, lengths, _ = utils.left_pad_prompt_tokens(
            rows, rollout_config.max_prompt_length, self.pad_id(), max_allowed_length=room
        )
        logprobs = [np.array(request.tempered_logprobs, np.float32) for request in requests]
        return RolloutOutput(
            # The stop token stays among the tokens, so that the policy learns when to stop.
            text=[
                self._tokenizer.decode(r.token_ids[: -1 if r.finish_reason == "stop" else None])
                for r in requests
            ],
            logits=None,
            tokens=[np.array(request.token_ids, np.int32) for request in requests],
            left_padded_prompt_tokens=padded,
            logprobs=logprobs if rollout_config.return_logprobs else None,
            prompt_lengths=lengths,
        )

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """The raw log-probability of each of `completion_tokens` `[B, L]`; 0 for padding."""
        rows = np.concatenate([np.asarray(prompt_tokens), np.asarray(completion_tokens)], axis=1)
        is_real, scoring = rows != self.pad_id(), Sampling(max_new_tokens=1, prompt_logprobs=True)
        indices = np.flatnonzero(is_real.any(axis=1))
        with self._using_engines():
            groups = self._replicas.run([(rows[i, is_real[i]], scoring) for i in indices])
        logprobs = np.zeros(rows.shape, np.float32)
        for index, (request,) in zip(indices, groups, strict=True):
            logprobs[index, np.flatnonzero(is_real[index])[1:]] = request.prompt_logprobs
        return jnp.asarray(logprobs[:, prompt_tokens.shape[1] :])

    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        # With `offload_to_cpu`, Tunix hands back the state of `model()`, which is empty.
        if arrays := named_arrays(params):
            with self._using_engines():
                self._replicas.update(arrays)

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Free the caches, which come back when they are next needed, and perhaps the weights."""
        with self._using_engines():
            self._replicas.release(weights=free_weights)

    def close(self) -> None:
        self.release_for_training(free_weights=False)

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """There is no Tunix model here. That also tells Tunix to send the weights after a step."""

    @contextlib.contextmanager
    def _using_engines(self) -> Iterator[None]:
        """Tunix calls from several threads, and under a mesh that is not the engines'."""
        with self._lock, jax.set_mesh(None):
            yield

    def _encode(self, text: str) -> list[int]:
        """As Tunix's own samplers do, so that a change of engine changes no prompt."""
        bos_id, ids = self._tokenizer.bos_id(), self._tokenizer.encode(text)
        return self._tokenizer.dedup_bos_ids([bos_id, *ids] if bos_id else ids)

    def _sampling(self, config: Any) -> Sampling:
        for name, default in _UNSUPPORTED.items():
            if getattr(config, name) != default:
                raise kvjax.UnsupportedError(f"kvjax's rollouts need {name}={default}.")
        return Sampling(
            max_new_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_k=config.top_k if config.top_k and config.top_k > 0 else None,
            top_p=1 if config.top_p is None else config.top_p,
            stop_ids=frozenset(config.eos_tokens or [self.eos_id()]),
        )

    def _sample(self, rows: list[np.ndarray], sampling: Sampling) -> list[Request]:
        """One sample for each row, with noise that no other row or call has had."""
        copies: dict[bytes, list[int]] = {}
        for index, row in enumerate(rows):
            copies.setdefault(row.tobytes(), []).append(index)
        with self._using_engines():
            seeds = self._seeds.integers(2**63, size=len(copies)).tolist()
            work = [
                (rows[indices[0]], dataclasses.replace(sampling, n=len(indices), seed=seed))
                for indices, seed in zip(copies.values(), seeds, strict=True)
            ]
            samples = dict(zip(copies, self._replicas.run(work), strict=True))
        return [samples[row.tobytes()].pop() for row in rows]


def _entropy(seed: Any) -> list[int] | None:
    """The words of a seed that is an integer, or a JAX key of either kind."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    return None if seed is None else [int(word) % 2**64 for word in np.ravel(seed)]
