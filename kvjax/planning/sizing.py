"""Divides memory between a model's groups. Reserved pages, scales and tables come on top."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvjax.planning.limits import MAX_INDEX
from kvjax.planning.options import PlanOptions
from kvjax.planning.retention import Retention, Scope

TYPICAL_LEN = 4096
"""The length assumed for a request, unless `request_len` or a short context says otherwise."""
SHORT_LEN = 256
"""A `max_running_requests` that was asked for is met if requests of this length allow it."""
PREFILL_LEN = 8192
"""The step that window groups leave room for, unless `max_step_tokens` is given."""
MAX_PREALLOC_REQUESTS = 32
FEW_REQUESTS = 8
"""By default even the smallest plans allow this many requests, if they have the pages."""
MIN_DEFAULT_REQUESTS, MAX_DEFAULT_REQUESTS = 2048, 4096
REQUESTS_PER_CONTEXT = 512
"""Between those bounds, the default is this many requests for each whole context that fits."""


class Counts(NamedTuple):
    num_tokens: int
    num_requests: int
    units: tuple[int, ...]
    """Per group: tokens in whole pages, or states."""


def largest(high: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `high` that fits, or 0. Whatever is below one that fits must too."""
    if fits(high):
        return high
    return bisect.bisect_left(range(1, high), True, key=lambda number: not fits(number))


@dataclasses.dataclass(frozen=True)
class Sizer:
    """The sizing rules for one pipeline stage."""

    options: PlanOptions
    retentions: Sequence[Retention]
    unit_bytes: Sequence[int]
    """Per group: the bytes of one token, or of one state."""
    context_len: int
    max_encoder_len: int
    is_compressed: bool = False

    def counts(self, budget: int, most_requests: int = MAX_INDEX) -> Counts:
        """The most that `budget` bytes hold. Some count is 0 if they are too few."""
        num_requests, num_states = self._requests_and_states(budget, most_requests)
        uncapped = self._tokens(budget, num_requests, num_states)
        if self.options.max_running_requests is None:
            uniform = self._uniform_tokens(budget, num_requests, num_states or 0)
            usual = REQUESTS_PER_CONTEXT * uniform // self.context_len
            num_requests = min(num_requests, max(MIN_DEFAULT_REQUESTS, usual))
        num_tokens = min(uncapped, self.options.max_total_tokens or uncapped)
        if self.options.max_window_tokens and not self._has("full") and self._has("local"):
            num_tokens = min(num_tokens, self.options.max_window_tokens)
        units = self._units(num_tokens, num_requests, num_states)
        return Counts(self._align(num_tokens), num_requests, units)

    def total_bytes(self, units: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(units, self.unit_bytes, strict=True))

    def prealloc_rows(self, num_requests: int) -> int:
        """Rows for requests whose KV is still arriving from a prefill worker."""
        wanted = self.options.disaggregated_decode and num_requests <= MAX_PREALLOC_REQUESTS
        return 2 * num_requests * wanted

    def short_requests(self, units: Sequence[int]) -> int:
        """How many short requests can run in these units, if states may take the room of KV."""

        def fits(count: int) -> bool:
            num_states = count * self._states_per_request + self._extra_states(count)
            tokens = count * min(self._typical_len, self._round_up(SHORT_LEN))
            needed = num_states * self._bytes("state") + tokens * self._bytes("full", "local")
            return needed <= self.total_bytes(units)

        return largest(MIN_DEFAULT_REQUESTS, fits)

    def _align(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.options.page_size

    def _round_up(self, num_tokens: int) -> int:
        return self._align(num_tokens + self.options.page_size - 1)

    @functools.cached_property
    def _scopes(self) -> set[Scope]:
        return {retention.scope for retention in self.retentions}

    def _has(self, *scopes: Scope) -> bool:
        return not self._scopes.isdisjoint(scopes)

    def _bytes(self, *scopes: Scope) -> int:
        return sum(size for retention, size in self._sizes if retention.scope in scopes)

    @property
    def _sizes(self) -> Iterator[tuple[Retention, int]]:
        return zip(self.retentions, self.unit_bytes, strict=True)

    def _window(self, retention: Retention) -> int:
        """The tokens that one request has room for in a local group."""
        size = self.options.page_size
        return size * retention.pages_in_decode(MAX_INDEX, 0, size) + self.options.num_draft_tokens

    @functools.cached_property
    def _typical_len(self) -> int:
        # Where states dwarf KV, room for longer requests is cheap: a quarter as much again.
        state_bytes = self._states_per_request * self._bytes("state")
        cheap = min(self.context_len, state_bytes // 4 // max(1, self._bytes("full")))
        if self.is_compressed:  # Such a model is meant for long contexts, so its rows get half.
            windows = (self._window(r) * size for r, size in self._sizes if r.is_local)
            cheap = min(self.context_len, (state_bytes + 2 * sum(windows)) // self._bytes("full"))
        default = max(1, min(TYPICAL_LEN, self.context_len // 4), cheap * self._has("full"))
        return self._round_up(self.options.request_len or default)

    @functools.cached_property
    def _running_len(self) -> int:
        if self.options.max_running_requests and not self.options.request_len:
            return min(self._typical_len, self._round_up(SHORT_LEN))
        return self._typical_len

    @functools.cached_property
    def _states_per_request(self) -> int:
        """With reuse: the live state, its checkpoint, and one of a finished request."""
        return self.options.states_per_request or (3 if self.options.reuse else 1)

    def _extra_states(self, num_requests: int) -> int:
        """The states after each draft, and those of requests that are still arriving."""
        waiting = self.prealloc_rows(num_requests)
        return waiting + (num_requests + waiting) * self.options.num_draft_tokens

    def _requests_and_states(self, budget: int, most: int) -> tuple[int, int | None]:
        """How many requests may run, and the number of states unless it depends on the tokens."""
        options = self.options
        asked = options.max_running_requests
        most = min(most, asked or MAX_DEFAULT_REQUESTS)
        if not self._has("state"):
            return most, 0
        if asked and (options.num_draft_tokens or not options.reuse):
            most = min(most, max(1, asked // options.dp))
        if options.max_mamba_cache_size:
            num_states = options.max_mamba_cache_size // options.dp
            return min(most, max(1, num_states // self._states_per_request)), num_states
        has_tokens = self._has("full", "local")
        if options.mamba_full_memory_ratio and has_tokens and (options.reuse or not asked):
            return self._split_by_ratio(budget, most)
        if not asked and options.max_total_tokens:
            most = min(most, max(FEW_REQUESTS, options.max_total_tokens // self._typical_len))

        def fits(count: int) -> bool:
            return self._cost(count * self._running_len, count, None) <= budget

        return max(1, largest(most, fits)), None

    def _split_by_ratio(self, budget: int, most: int) -> tuple[int, int]:
        ratio, state_bytes = self.options.mamba_full_memory_ratio, self._bytes("state")
        assert ratio is not None

        def num_states(count: int) -> int:
            if not state_bytes:
                return MAX_INDEX
            rest = budget - self._extra_states(count) * state_bytes
            return max(0, math.floor(rest * ratio / (1 + ratio) / state_bytes))

        count = largest(most, lambda count: count * self._states_per_request <= num_states(count))
        return count, num_states(count)

    def _uniform_tokens(self, budget: int, num_requests: int, num_states: int) -> int:
        """The tokens that fit beside the states, if every layer kept all of them."""
        rest = budget - self._bytes("state") * (num_states + self._extra_states(num_requests))
        return max(0, rest) // max(1, self._bytes("full", "local"))

    def _tokens(self, budget: int, num_requests: int, num_states: int | None) -> int:
        options = self.options
        if not self._has("full", "local"):
            fits = self._cost(0, num_requests, num_states) <= budget
            return min(MAX_INDEX, num_requests * self._round_up(self.context_len)) * fits
        ratio = options.swa_full_tokens_ratio
        if ratio and self._has("full") and num_states is not None and not self._has("encoder"):
            full, local = self._bytes("full"), self._bytes("local")
            uniform = self._uniform_tokens(budget, num_requests, num_states)
            if not local:
                return min(MAX_INDEX, uniform)
            return min(MAX_INDEX, self._align(uniform) * (full + local) // (full + ratio * local))
        most = MAX_INDEX
        if self._bytes("full"):
            most = min(most, budget // self._bytes("full") + options.page_size)
        return largest(most, lambda count: self._cost(count, num_requests, num_states) <= budget)

    def _cost(self, num_tokens: int, num_requests: int, num_states: int | None) -> int:
        return self.total_bytes(self._units(num_tokens, num_requests, num_states))

    def _units(self, num_tokens: int, num_requests: int, num_states: int | None) -> tuple[int, ...]:
        options = self.options
        # Fractions of a request count too, so that no size jumps and leaves memory unused.
        running = max(1.0, min(num_requests, num_tokens / self._running_len))
        cached = num_tokens / self._typical_len if options.reuse else 0.0
        units = []
        for retention in self.retentions:
            if retention.is_state:
                spare = max(0, int(cached) - num_requests) if self._has("full") else 0
                wanted = num_requests * self._states_per_request + spare
                count = wanted if num_states is None else num_states
                units.append(count + self._extra_states(num_requests))
            elif retention.is_encoder:
                wanted = int(max(running, cached)) * self._round_up(self.max_encoder_len)
                units.append(self._align(options.max_encoder_tokens or wanted))
            elif retention.is_local:
                units.append(
                    self._align(self._local_tokens(retention, num_tokens, running + cached))
                )
            else:
                units.append(self._align(num_tokens))
        return tuple(units)

    def _local_tokens(self, retention: Retention, num_tokens: int, num_windows: float) -> int:
        """A window for each running and each cached request, and room for a prefill step."""
        options = self.options
        if not self._has("full"):
            return num_tokens
        if options.max_window_tokens:
            return options.max_window_tokens
        if options.swa_full_tokens_ratio:
            return math.floor(num_tokens * options.swa_full_tokens_ratio)
        step = self._round_up(options.max_step_tokens or min(PREFILL_LEN, self.context_len))
        return min(num_tokens, int(num_windows * self._window(retention)) + step)
