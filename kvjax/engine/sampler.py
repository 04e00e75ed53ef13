"""Chooses tokens from logits on the device. Nothing here sorts the vocabulary."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.engine.requests import Request

_SETTINGS = np.dtype([("seed", "<u8"), ("temperature", "<f4"), ("top_p", "<f4"), ("top_k", "<u4")])
_BITS_PER_PASS = 2
"""More bits mean fewer passes over the logits, but each pass takes `2**bits` sums."""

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
        # One row at a time: a thousand lists at once would keep the garbage collector busy.
        raw, *others = packed[1:].view(np.float32)
        arrays = packed[0], raw, *(others or (raw, np.zeros_like(raw)))
        return zip(*(map(np.ndarray.tolist, array) for array in arrays), strict=True)


class Offer(NamedTuple):
    """What a step leaves to choose from. Each array starts with the axes `[seqs, 1 + drafts]`."""

    logits: jax.Array
    positions: jax.Array
    best: jax.Array
    """The token with the largest logit."""
    top: jax.Array
    """[..., 1]: that logit."""
    floor: jax.Array
    """[..., 1]: the least logit that may be drawn."""

    @classmethod
    def of(cls, logits: jax.Array, positions: jax.Array) -> "Offer":
        top = logits.max(-1, keepdims=True)
        return cls(logits, positions, logits.argmax(-1), top, jnp.full_like(top, -jnp.inf))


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


def greedy(offer: Offer, previous: jax.Array) -> Choice:
    total = jnp.exp(_gaps(offer.logits, offer.top)).sum(-1)
    return choose(offer.best, [-jnp.log(total)], previous)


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
def top_k_floor(offer: Offer, settings: jax.Array) -> jax.Array:
    """The floor that keeps only the `top_k` largest logits."""
    top_k = _setting(settings, "top_k").astype(jnp.float32)
    floor = _highest_floor(offer, None, lambda _: top_k)
    return jnp.where(top_k == 0, offer.floor, floor)


@jax.jit
def top_p_floor(offer: Offer, settings: jax.Array) -> jax.Array:
    """The floor that keeps the fewest that hold `top_p` of the probability at their temperature."""
    top_p, coldness = _setting(settings, "top_p"), _coldness(settings)
    # The largest logit weighs 1, and is always kept.
    floor = _highest_floor(offer, coldness, lambda total: jnp.maximum(top_p * total, 0.5))
    return jnp.where(top_p >= 1, offer.floor, floor)


def _highest_floor(
    offer: Offer, coldness: jax.Array | None, needed: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """The highest floor that keeps `needed(the weight that is kept now)`. Ties with it are kept.

    A token weighs its probability over the largest one, or without a `coldness`, 1. The floor is
    found exactly, from its highest bits to its lowest: a pass over the logits for every few.
    """
    (*rows, size), dtype = offer.logits.shape, offer.logits.dtype
    # Left to itself, XLA cuts a row into parts too short for a GPU.
    parts = offer.logits.reshape(*rows, math.gcd(size, 32), -1)
    num_bits = 8 * dtype.itemsize
    unsigned = np.dtype(f"uint{num_bits}")

    def settle_bits(rank: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        # Weighing again in each pass is faster than reading the weights.
        logits, rank = jax.lax.optimization_barrier((parts, rank))
        trials = [rank | (digit << shift) for digit in range(1, 2**_BITS_PER_PASS)]
        floors = [offer.floor, *(_float_of_rank(trial, dtype) for trial in trials)]
        gaps = _gaps(logits, offer.top[..., None])
        weights = jnp.float32(1) if coldness is None else jnp.exp(gaps * coldness[..., None])
        masked = [jnp.where(logits >= floor[..., None], weights, 0) for floor in floors]
        total, *kept = _sums(_sums(masked))
        for trial, weight in zip(trials, kept, strict=True):
            rank = jnp.where(weight[..., None] >= needed(total[..., None]), trial, rank)
        return rank, None

    shifts = jnp.asarray(np.arange(0, num_bits, _BITS_PER_PASS, dtype=unsigned)[::-1])
    is_unrolled = jax.default_backend() == "gpu"  # Each turn of a loop would add small kernels.
    rank, _ = jax.lax.scan(
        settle_bits, jnp.zeros(offer.floor.shape, unsigned), shifts, unroll=is_unrolled
    )
    return jnp.maximum(_float_of_rank(rank, dtype), offer.floor)


def _float_of_rank(rank: jax.Array, dtype: np.dtype) -> jax.Array:
    """Numbers all floats in ascending order. The ranks beyond either infinity give that one."""
    sign = rank.dtype.type(1 << (8 * dtype.itemsize - 1))
    value = jax.lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), dtype)
    return jnp.where(jnp.isnan(value), jnp.where(rank >= sign, jnp.inf, -jnp.inf), value)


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


@jax.jit
def draw(offer: Offer, settings: jax.Array, previous: jax.Array) -> Choice:
    """Draw tokens from those that reach the floor.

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

    logits, coldness = offer.logits, _coldness(settings)
    gaps = _gaps(logits, offer.top)
    kept = jnp.where(logits >= offer.floor, gaps * coldness, -jnp.inf)
    kinds = [_in_blocks(each) for each in (gaps, gaps * coldness, kept)]
    by_block = _sums([jnp.exp(each) for each in kinds])
    draw_all = jax.vmap(jax.vmap(draw_one, (0, 0, 0, None)))
    drawn = draw_all(kinds[2], by_block[2], offer.positions, settings[:, :2])
    is_greedy = _setting(settings, "temperature")[..., 0] == 0
    token_ids = jnp.where(is_greedy, offer.best, drawn)

    gap = _gaps(jnp.take_along_axis(logits, token_ids[..., None], axis=-1), offer.top)[..., 0]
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
        self._filters = [top_k_floor] * any(sampling.top_k for sampling in warm)
        self._filters += [top_p_floor] * any(sampling.top_p < 1 for sampling in warm)

    def serves(self, requests: Sequence[Request], num_rows: int) -> bool:
        return num_rows == len(self._settings) and requests == self._requests

    def __call__(self, offer: Offer, previous: jax.Array) -> Choice:
        """Draw each request's tokens from its row."""
        for find_floor in self._filters:
            offer = offer._replace(floor=find_floor(offer, self._settings))
        return draw(offer, self._settings, previous)

    def lower(self, offer: Offer, previous: jax.Array) -> list[jax.stages.Lowered]:
        """The programs that such a call runs."""
        filters = [find_floor.lower(offer, self._settings) for find_floor in self._filters]
        return [*filters, draw.lower(offer, self._settings, previous)]
