"""Divides memory between a model's groups. Reserved pages, scales and tables come on top."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvjax.planning.layers import Retention
from kvjax.planning.limits import MAX_INDEX
from kvjax.planning.options import PlanOptions

TYPICAL_LEN = 4096
"""The length assumed for a request, unless `request_len` or a short context says otherwise."""
SHORT_LEN = 256
"""A `max_running_requests` that was asked for is met if requests of this length allow it."""
PREFILL_LEN = 8192
"""The step that window groups leave room for, unless `max_step_tokens` is given."""
MAX_PREALLOC_REQUESTS = 32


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

    def counts(self, budget: int) -> Counts:
        """The most that `budget` bytes hold. Some count is 0 if they are too few."""
        num_requests, num_states = self._requests_and_states(budget)
        uncapped = self._tokens(budget, num_requests, num_states)
        if self.options.max_running_requests is None:
            num_requests = min(num_requests, max(2048, 512 * uncapped // self.context_len))
        num_tokens = min(uncapped, self.options.max_total_tokens or uncapped)
        units = self._units(num_tokens, num_requests, num_states)
        return Counts(self._align(num_tokens), num_requests, units)

    def prealloc_rows(self, num_requests: int) -> int:
        """Rows for requests whose KV is still arriving from a prefill worker."""
        wanted = self.options.disaggregated_decode and num_requests <= MAX_PREALLOC_REQUESTS
        return 2 * num_requests * wanted

    def _align(self, num_tokens: int) -> int:
        return num_tokens - num_tokens % self.options.page_size

    def _round_up(self, num_tokens: int) -> int:
        return self._align(num_tokens + self.options.page_size - 1)

    def _has(self, kind: str) -> bool:
        return any(retention.kind == kind for retention in self.retentions)

    def _bytes(self, *kinds: str) -> int:
        pairs = zip(self.retentions, self.unit_bytes, strict=True)
        return sum(size for retention, size in pairs if retention.kind in kinds)

    @property
    def _typical_len(self) -> int:
        default = max(1, min(TYPICAL_LEN, self.context_len // 4))
        return self._round_up(self.options.request_len or default)

    @property
    def _running_len(self) -> int:
        if self.options.max_running_requests and not self.options.request_len:
            return min(self._typical_len, self._round_up(SHORT_LEN))
        return self._typical_len

    @property
    def states_per_request(self) -> int:
        """With reuse: the live state, its checkpoint, and one of a finished request."""
        return self.options.states_per_request or (3 if self.options.reuse else 1)

    def _extra_states(self, num_requests: int) -> int:
        """The states after each draft, and those of requests that are still arriving."""
        waiting = self.prealloc_rows(num_requests)
        return waiting + (num_requests + waiting) * self.options.num_draft_tokens

    def _requests_and_states(self, budget: int) -> tuple[int, int | None]:
        """How many requests may run, and the number of states unless it depends on the tokens."""
        options = self.options
        asked = options.max_running_requests
        most = asked or 4096
        if not self._has("state"):
            return most, 0
        if asked and (options.num_draft_tokens or not options.reuse):
            most = max(1, asked // options.dp)
        if options.max_mamba_cache_size:
            num_states = options.max_mamba_cache_size // options.dp
            return min(most, max(num_states > 0, num_states // self.states_per_request)), num_states
        if options.mamba_full_memory_ratio and (options.reuse or not asked):
            return self._split_by_ratio(budget, most)
        if not asked and options.max_total_tokens:
            most = min(most, max(8, options.max_total_tokens // self._typical_len))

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

        count = largest(most, lambda count: count * self.states_per_request <= num_states(count))
        return count, num_states(count)

    def _tokens(self, budget: int, num_requests: int, num_states: int | None) -> int:
        options = self.options
        if not self._bytes("full", "window", "chunked"):
            fits = self._cost(0, num_requests, num_states) <= budget
            return min(MAX_INDEX, num_requests * self._round_up(self.context_len)) * fits
        ratio = options.swa_full_tokens_ratio
        if ratio and self._has("full") and num_states is not None and not self._has("encoder"):
            full, local = self._bytes("full"), self._bytes("window", "chunked")
            rest = budget - self._bytes("state") * (num_states + self._extra_states(num_requests))
            uniform = max(0, rest // (full + local))
            if not local:
                return min(MAX_INDEX, uniform)
            return min(MAX_INDEX, self._align(uniform) * (full + local) // (full + ratio * local))
        return largest(
            MAX_INDEX, lambda tokens: self._cost(tokens, num_requests, num_states) <= budget
        )

    def _cost(self, num_tokens: int, num_requests: int, num_states: int | None) -> int:
        units = self._units(num_tokens, num_requests, num_states)
        return sum(count * size for count, size in zip(units, self.unit_bytes, strict=True))

    def _units(self, num_tokens: int, num_requests: int, num_states: int | None) -> tuple[int, ...]:
        options = self.options
        running = max(1, min(num_requests, num_tokens // self._running_len))
        cached = num_tokens // self._typical_len if options.reuse else 0
        units = []
        for retention in self.retentions:
            if retention.kind == "state":
                if num_states is None:
                    spare = max(0, cached - num_requests) if self._has("full") else 0
                    count = num_requests * self.states_per_request + spare
                else:
                    count = num_states
                units.append(count + self._extra_states(num_requests))
            elif retention.kind == "encoder":
                wanted = max(running, cached) * self._round_up(self.max_encoder_len)
                units.append(self._align(options.max_encoder_tokens or wanted))
            elif retention.is_local:
                units.append(self._local_tokens(retention, num_tokens, running + cached))
            else:
                units.append(self._align(num_tokens))
        return tuple(units)

    def _local_tokens(self, retention: Retention, num_tokens: int, num_windows: int) -> int:
        """A window for each running and each cached request, and room for a prefill step."""
        options = self.options
        if options.max_window_tokens:
            exact = options.max_window_tokens
            return self._align(exact if self._has("full") else min(exact, num_tokens))
        if not self._has("full"):
            return self._align(num_tokens)
        if options.swa_full_tokens_ratio:
            return self._align(math.floor(num_tokens * options.swa_full_tokens_ratio))
        window = self._round_up(retention.num_tokens + options.num_draft_tokens) + options.page_size
        step = self._round_up(options.max_step_tokens or min(PREFILL_LEN, self.context_len))
        return min(self._align(num_tokens), num_windows * window + step)
