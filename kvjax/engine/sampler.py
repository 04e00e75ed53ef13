"""Chooses tokens from logits on the device. Nothing here sorts the vocabulary."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.engine.requests import Request

_SETTINGS = np.dtype([("seed", "<u8"), ("temperature", "<f4"), ("top_p", "<f4"), ("top_k", "<u4")])
_BITS_PER_PASS = 2
"""More bits mean fewer passes over the logits, but each pass takes `2**bits - 1` sums."""

ChosenRow = tuple[list[int], list[float], list[float], list[float]]
"""One sequence's tokens, and their raw, tempered and sampled log-probabilities."""


class Choice(NamedTuple):
    """The tokens chosen after each sequence's last `1 + drafts` positions."""

    packed: jax.Array
    """int32 `[n, seqs, 1 + drafts]`: the tokens, then the bits of their raw log-probabilities and,
    unless all were greedy, of the tempered and sampled ones. One array is one copy to the host."""
    last: jax.Array
    """[max_running_requests]: the last column, in one shape for whatever step comes next."""
    prompt_logprobs: jax.Array | None = None
    """[T], if the step was given prompt tokens to score."""

    def read(self) -> Iterator[ChosenRow]:
        """Wait for the step, and give each sequence's share."""
        packed = np.asarray(self.packed)
        raw, *others = packed[1:].view(np.float32).tolist()
        tempered, sampled = others or (raw, itertools.repeat([0.0] * packed.shape[2]))
        return zip(packed[0].tolist(), raw, tempered, sampled, strict=False)


def log_probabilities(logits: jax.Array, token_ids: jax.Array) -> jax.Array:
    """Of one token from each row of `logits`, in float32."""
    logits = logits.astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, token_ids[..., None], axis=-1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def choose(token_ids: jax.Array, logprobs: Sequence[jax.Array], previous: jax.Array) -> Choice:
    token_ids = token_ids.astype(jnp.int32)
    bits = [jax.lax.bitcast_convert_type(each, jnp.int32) for each in logprobs]
    return Choice(
        jnp.stack([token_ids, *bits]), previous.at[: len(token_ids)].set(token_ids[:, -1])
    )


def greedy(logits: jax.Array, previous: jax.Array) -> Choice:
    token_ids = logits.argmax(-1)
    return choose(token_ids, [log_probabilities(logits, token_ids)], previous)


def pack_settings(requests: Sequence[Request], num_rows: int) -> np.ndarray:
    """The requests' `_SETTINGS` as uint32 `[num_rows, 5]`, so that they are a single upload."""
    settings = np.zeros(num_rows, _SETTINGS)
    settings[: len(requests)] = [
        (r.seed, r.sampling.temperature, r.sampling.top_p, r.sampling.top_k or 0) for r in requests
    ]
    return settings.view(np.uint32).reshape(num_rows, -1)


def _setting(settings: jax.Array, name: str) -> jax.Array:
    """One 32-bit setting of each sequence, as `[seqs, 1, 1]`."""
    assert _SETTINGS.fields is not None
    dtype, offset = _SETTINGS.fields[name][:2]
    return jax.lax.bitcast_convert_type(settings[:, offset // 4, None, None], dtype)


def _tempered(logits: jax.Array, settings: jax.Array) -> jax.Array:
    """Scores of at most 0. Dividing first would lose digits at a low temperature."""
    gaps = logits.astype(jnp.float32) - logits.max(-1, keepdims=True).astype(jnp.float32)
    return gaps / jnp.maximum(_setting(settings, "temperature"), 1e-6)


@jax.jit
def keep_top_k(logits: jax.Array, settings: jax.Array) -> jax.Array:
    """Set all but the `top_k` largest of `logits` `[seqs, 1 + drafts, vocab]` to minus infinity."""
    top_k = _setting(settings, "top_k").astype(jnp.int32)
    kept = _largest(logits, jnp.int32(1), top_k)
    return jnp.where(kept | (top_k == 0), logits, -jnp.inf)


@jax.jit
def keep_top_p(logits: jax.Array, settings: jax.Array) -> jax.Array:
    """Likewise keep the fewest that hold `top_p` of the probability at the row's temperature."""
    top_p, weights = _setting(settings, "top_p"), jnp.exp(_tempered(logits, settings))
    # The largest logit weighs 1, and is always kept.
    needed = jnp.maximum(top_p * weights.sum(-1, keepdims=True), 0.5)
    return jnp.where(_largest(logits, weights, needed) | (top_p >= 1), logits, -jnp.inf)


def _largest(logits: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
    """Mark the fewest largest logits whose weights add up to `needed`, and any that tie with them.

    The cutoff is found exactly, from its highest bits to its lowest: 8 passes for 16-bit logits.
    """
    num_bits = 8 * logits.dtype.itemsize
    unsigned = np.dtype(f"uint{num_bits}")

    def settle_bits(cutoff: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        ranks, best = _as_ordered(logits, unsigned), cutoff
        for digit in range(1, 2**_BITS_PER_PASS):
            trial = cutoff | (digit << shift)
            total = jnp.where(ranks >= trial, weights, 0).sum(-1, keepdims=True)
            best = jnp.where(total >= needed, trial, best)
        return best, None

    shifts = jnp.asarray(np.arange(0, num_bits, _BITS_PER_PASS, dtype=unsigned)[::-1])
    cutoff, _ = jax.lax.scan(settle_bits, jnp.zeros((*logits.shape[:-1], 1), unsigned), shifts)
    return _as_ordered(logits, unsigned) >= cutoff


def _as_ordered(floats: jax.Array, unsigned: np.dtype) -> jax.Array:
    """Unsigned integers of the same width that compare as the floats do, both zeros alike."""
    bits = jax.lax.bitcast_convert_type(floats, unsigned)
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    return jnp.where(bits > sign, ~bits, bits | sign)


@jax.jit
def draw(
    logits: jax.Array,
    kept: jax.Array,
    positions: jax.Array,
    settings: jax.Array,
    previous: jax.Array,
) -> Choice:
    """Draw tokens from `kept`, which is what top-k and top-p have left of `logits`.

    The noise depends on the seed and position alone, so batching and speculation change nothing.
    """

    def draw_one(scores: jax.Array, position: jax.Array, seed: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed[::-1], impl="threefry2x32")
        return jax.random.categorical(jax.random.fold_in(key, position), scores)

    scores = _tempered(kept, settings)
    drawn = jax.vmap(jax.vmap(draw_one, (0, 0, None)))(scores, positions, settings[:, :2])
    is_greedy = _setting(settings, "temperature")[..., 0] == 0
    token_ids = jnp.where(is_greedy, logits.argmax(-1), drawn)
    raw = log_probabilities(logits, token_ids)
    tempered = jnp.where(is_greedy, raw, log_probabilities(_tempered(logits, settings), drawn))
    sampled = jnp.where(is_greedy, 0, log_probabilities(scores, drawn))
    return choose(token_ids, [raw, tempered, sampled], previous)


def sample(
    logits: jax.Array, positions: jax.Array, requests: Sequence[Request], previous: jax.Array
) -> Choice:
    """Draw each request's tokens from its row of `logits` `[seqs, 1 + drafts, vocab]`."""
    settings, kept = jax.device_put(pack_settings(requests, len(logits))), logits
    # A batch pays for a filter only if it asks. On GPU, a branch in one program would stall it.
    warm = [request.sampling for request in requests if request.sampling.temperature]
    if any(sampling.top_k for sampling in warm):
        kept = keep_top_k(kept, settings)
    if any(sampling.top_p < 1 for sampling in warm):
        kept = keep_top_p(kept, settings)
    return draw(logits, kept, positions, settings, previous)
