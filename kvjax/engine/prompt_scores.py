"""Which prompt tokens a step scores, and where their log-probabilities go.

The logits at position `p` score the token at `p + 1`. A request's list only ever grows at its
end, so tokens that run again after a retraction or an interrupt are not scored twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvjax.engine.requests import Request, max_cached
from kvjax.engine.scheduler import Work


class Span(NamedTuple):
    """Consecutive positions of one prompt, from `position` on, and their rows in a step."""

    request: Request
    position: int
    rows: slice

    def record(self, logprobs: np.ndarray) -> None:
        """Take the span's share of a step's `logprobs` `[T]`."""
        scored = self.request.prompt_logprobs
        assert scored is not None
        assert self.position <= len(scored)
        scored.extend(logprobs[self.rows][len(scored) - self.position :].tolist())


def find_spans(work: Sequence[Work]) -> list[Span]:
    """What a step that is not committed yet has to score."""
    if all(item.job.request.prompt_logprobs is None for item in work):
        return []
    spans, row = [], 0
    for job, num_tokens, drafts, _ in work:
        if max_cached(job.request) is not None:
            position = job.seq.num_computed
            count = min(num_tokens, len(job.request.prompt_ids) - 1 - position)
            if count > 0:
                spans.append(Span(job.request, position, slice(row, row + count)))
        row += num_tokens + len(drafts)
    return spans


def next_tokens(spans: Sequence[Span], num_tokens: int) -> np.ndarray:
    """For each of a step's `num_tokens` rows, the token to score; 0 outside the spans."""
    targets = np.zeros(num_tokens, np.int32)
    for request, position, rows in spans:
        targets[rows] = request.prompt_ids[position + 1 :][: rows.stop - rows.start]
    return targets
