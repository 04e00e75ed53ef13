"""Drafts for speculation, from a sequence's own repeats."""

import numpy as np

MIN_MATCH, MAX_MATCH = 2, 4


def propose(token_ids: np.ndarray, count: int) -> list[int]:
    """Guess `count` tokens: what followed the latest, longest repeat of the last few."""
    ends = np.flatnonzero(token_ids[:-1] == token_ids[-1])
    matched = 1
    while matched < min(MAX_MATCH, len(token_ids)):
        longer = ends[ends >= matched]
        longer = longer[token_ids[longer - matched] == token_ids[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < MIN_MATCH:
        return []
    # A repeat that reaches the end of the text is a cycle, so continue it.
    return np.resize(token_ids[ends[-1] + 1 :], count).tolist()
