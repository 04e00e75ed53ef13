"""What a caller asks of the engine, and what comes back."""

import dataclasses
import numbers
import operator
import random
from typing import Literal

import numpy as np

import kvjax

MAX_SAMPLES = 2**16
FinishReason = Literal["stop", "length", "pool", "cancelled"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to continue a prompt. The default is greedy."""

    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int | None = None
    """Draw from this many of the likeliest tokens, and any that tie with the last of them."""
    top_p: float = 1.0
    """Of those, draw from the fewest that hold this share of the probability at `temperature`."""
    stop_ids: frozenset[int] = frozenset()
    """A sample ends with the first of these that it produces."""
    n: int = 1
    """How many samples to draw. The prompt is prefilled once."""
    seed: int | None = None
    """Makes the samples repeatable, whatever else is in their batch. None picks one."""
    prompt_logprobs: bool = False
    """Score the prompt too. That needs its logits, so none of it is taken from the cache."""

    def __post_init__(self) -> None:
        ranges = [
            ("max_new_tokens", numbers.Integral, 1, 2**31 - 1),
            ("n", numbers.Integral, 1, MAX_SAMPLES),
            ("temperature", numbers.Real, 0, 1000),
            ("top_p", numbers.Real, 0, 1),
        ]
        if self.seed is not None:
            ranges.append(("seed", numbers.Integral, 0, 2**64 - 1))
        if self.top_k is not None:
            ranges.append(("top_k", numbers.Integral, 1, 2**31 - 1))
        if not isinstance(self.prompt_logprobs, bool | np.bool_):
            raise kvjax.InvalidArgumentError(
                f"prompt_logprobs must be True or False, not {self.prompt_logprobs!r}."
            )
        for name, kind, low, high in ranges:
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= value <= high):  # type: ignore[operator]
                noun = "an integer" if kind is numbers.Integral else "a number"
                raise kvjax.InvalidArgumentError(
                    f"{name} must be {noun} from {low} to {high}, not {value!r}."
                )
        try:
            object.__setattr__(self, "stop_ids", frozenset(map(operator.index, self.stop_ids)))
        except TypeError as error:
            raise kvjax.InvalidArgumentError("stop_ids must be a set of token ids.") from error


def sample_seeds(sampling: Sampling) -> list[int]:
    """A seed for each sample. They are hashed, so that nearby seeds have none in common."""
    seed = random.getrandbits(64) if sampling.seed is None else int(sampling.seed)
    others = np.random.SeedSequence(seed).generate_state(sampling.n - 1, np.uint64)
    return [seed, *others.tolist()]


@dataclasses.dataclass(eq=False)
class Request:
    """One sample of one prompt. The engine fills it in as it runs."""

    prompt_ids: np.ndarray = dataclasses.field(repr=False)
    sampling: Sampling
    seed: int
    """With this as its `Sampling.seed`, the sample can be drawn again on its own."""
    salt: str | None = dataclasses.field(default=None, repr=False)
    token_ids: list[int] = dataclasses.field(default_factory=list, repr=False)
    logprobs: list[float] = dataclasses.field(default_factory=list, repr=False)
    """Of each token in `token_ids`, raw: before temperature, top-k and top-p."""
    tempered_logprobs: list[float] = dataclasses.field(default_factory=list, repr=False)
    """After temperature but before top-k and top-p; raw for a greedy choice."""
    sampled_logprobs: list[float] = dataclasses.field(default_factory=list, repr=False)
    """Under the distribution that each token was drawn from; 0 for a greedy choice."""
    prompt_logprobs: list[float] | None = dataclasses.field(default=None, repr=False)
    """Of `prompt_ids[1:]`, raw, if `sampling` asks. The samples of a prompt share one list."""
    cached_tokens: int = 0
    """Prompt tokens whose KV was reused and not computed."""
    finish_reason: FinishReason | None = None
    """`"pool"`: the sequence alone outgrew the pool."""


def max_cached(request: Request) -> int | None:
    """How many tokens may come from the cache, while part of the prompt has yet to be scored."""
    scored = request.prompt_logprobs
    return None if scored is None or len(scored) == len(request.prompt_ids) - 1 else len(scored)


def reason_to_finish(request: Request) -> FinishReason | None:
    """Whether the request's last token ends it."""
    if request.token_ids and request.token_ids[-1] in request.sampling.stop_ids:
        return "stop"
    return "length" if len(request.token_ids) == request.sampling.max_new_tokens else None


@dataclasses.dataclass
class EngineStats:
    steps: int = 0
    overlapped_steps: int = 0
    """Steps dispatched before the previous step's tokens were read."""
    computed_tokens: int = 0
    """Tokens that went through the model, drafts aside."""
    generated_tokens: int = 0
    retractions: int = 0
    forks: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
