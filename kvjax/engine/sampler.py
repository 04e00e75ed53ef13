"""Chooses tokens from logits on the device. Nothing here sorts the vocabulary."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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


def _gaps(logits: jax.Array, top: jax.Array) -> jax.Array:
    """Scores of at most 0. Dividing by a low temperature first would lose digits."""
    return logits.astype(jnp.float32) - top.astype(jnp.float32)


def _coldness(settings: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(_setting(settings, "temperature"), 1e-6)


@jax.jit
def keep_top_k(logits: jax.Array, settings: jax.Array) -> jax.Array:
    """Set all but the `top_k` largest of `logits` `[seqs, 1 + drafts, vocab]` to minus infinity."""
    top_k = _setting(settings, "top_k").astype(jnp.int32)
    kept = _largest(logits, lambda _: jnp.int32(1), top_k)
    return jnp.where(kept | (top_k == 0), logits, -jnp.inf)


@jax.jit
def keep_top_p(logits: jax.Array, settings: jax.Array) -> jax.Array:
    """Likewise keep the fewest that hold `top_p` of the probability at the row's temperature."""
    top_p, top = _setting(settings, "top_p"), logits.max(-1, keepdims=True)
    coldness = _coldness(settings)

    def weigh(logits: jax.Array) -> jax.Array:
        return jnp.exp(_gaps(logits, top) * coldness)

    # The largest logit weighs 1, and is always kept.
    needed = jnp.maximum(top_p * weigh(logits).sum(-1, keepdims=True), 0.5)
    return jnp.where(_largest(logits, weigh, needed) | (top_p >= 1), logits, -jnp.inf)


def _largest(
    logits: jax.Array, weigh: Callable[[jax.Array], jax.Array], needed: jax.Array
) -> jax.Array:
    """Mark the fewest largest logits whose weights add up to `needed`, and any that tie with them.

    The cutoff is found exactly, from its highest bits to its lowest: 8 passes for 16-bit logits.
    """
    num_bits = 8 * logits.dtype.itemsize
    unsigned = np.dtype(f"uint{num_bits}")

    def settle_bits(cutoff: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        # Weighing again in each pass is faster than reading the weights.
        values, cutoff = jax.lax.optimization_barrier((logits, cutoff))
        ranks, weights = _as_ordered(values, unsigned), weigh(values)
        trials = [cutoff | (digit << shift) for digit in range(1, 2**_BITS_PER_PASS)]
        totals = _sums([jnp.where(ranks >= trial, weights, 0) for trial in trials])
        for trial, total in zip(trials, totals, strict=True):
            cutoff = jnp.where(total[..., None] >= needed, trial, cutoff)
        return cutoff, None

    shifts = jnp.asarray(np.arange(0, num_bits, _BITS_PER_PASS, dtype=unsigned)[::-1])
    cutoff, _ = jax.lax.scan(settle_bits, jnp.zeros((*logits.shape[:-1], 1), unsigned), shifts)
    return _as_ordered(logits, unsigned) >= cutoff


def _sums(arrays: list[jax.Array]) -> list[jax.Array]:
    """Over the last axis, in one pass."""
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return jax.lax.reduce(
        arrays, zeros, lambda a, b: list(map(jnp.add, a, b)), (arrays[0].ndim - 1,)
    )


def _in_blocks(scores: jax.Array) -> jax.Array:
    """Cut the last axis into blocks, about as many as each is long, filled up with no chance."""
    *rows, size = scores.shape
    width = 1 << (size.bit_length() + 1) // 2
    padding = [(0, 0)] * len(rows) + [(0, -size % width)]
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*rows, -1, width)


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
    A block of the vocabulary is drawn first and then a token of it, since noise for every token
    would cost more than all the rest.
    """

    def draw_one(
        scores: jax.Array, block_totals: jax.Array, position: jax.Array, seed: jax.Array
    ) -> jax.Array:
        key = jax.random.wrap_key_data(seed[::-1], impl="threefry2x32")
        first, second = jax.random.split(jax.random.fold_in(key, position))
        block = jax.random.categorical(first, jnp.log(block_totals))
        return block * scores.shape[1] + jax.random.categorical(second, scores[block])

    top, coldness = logits.max(-1, keepdims=True), _coldness(settings)
    gaps = _gaps(logits, top)
    kinds = [_in_blocks(each) for each in (gaps, gaps * coldness, _gaps(kept, top) * coldness)]
    by_block = _sums([jnp.exp(each) for each in kinds])
    draw_all = jax.vmap(jax.vmap(draw_one, (0, 0, 0, None)))
    drawn = draw_all(kinds[2], by_block[2], positions, settings[:, :2])
    is_greedy = _setting(settings, "temperature")[..., 0] == 0
    token_ids = jnp.where(is_greedy, logits.argmax(-1), drawn)

    gap = _gaps(jnp.take_along_axis(logits, token_ids[..., None], axis=-1), top)[..., 0]
    score, totals = gap * coldness[..., 0], _sums(by_block)
    raw = gap - jnp.log(totals[0])
    tempered = jnp.where(is_greedy, raw, score - jnp.log(totals[1]))
    sampled = jnp.where(is_greedy, 0, score - jnp.log(totals[2]))
    return choose(token_ids, [raw, tempered, sampled], previous)


class Sampler:
    """Draws the tokens of these requests. It serves every step that has them in the same rows."""

    def __init__(self, requests: Sequence[Request], num_rows: int) -> None:
        self._requests = list(requests)
        self._settings = jax.device_put(pack_settings(requests, num_rows))
        # A batch pays for a filter only if it asks. On GPU, a branch in one program would stall it.
        warm = [request.sampling for request in requests if request.sampling.temperature]
        self._filters = [keep_top_k] * any(sampling.top_k for sampling in warm)
        self._filters += [keep_top_p] * any(sampling.top_p < 1 for sampling in warm)

    def serves(self, requests: Sequence[Request], num_rows: int) -> bool:
        return num_rows == len(self._settings) and requests == self._requests

    def __call__(self, logits: jax.Array, positions: jax.Array, previous: jax.Array) -> Choice:
        """Draw each request's tokens from its row of `logits` `[seqs, 1 + drafts, vocab]`."""
        kept = logits
        for keep in self._filters:
            kept = keep(kept, self._settings)
        return draw(logits, kept, positions, self._settings, previous)

    def lower(self, logits: Any, positions: Any, previous: jax.Array) -> list[jax.stages.Lowered]:
        """The programs that such a call runs."""
        filters = [keep.lower(logits, self._settings) for keep in self._filters]
        return [*filters, draw.lower(logits, logits, positions, self._settings, previous)]
