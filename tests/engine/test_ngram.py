import numpy as np
import pytest

from kvjax.engine.ngram import propose


@pytest.mark.parametrize(
    ("token_ids", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 1, 2, 4, 5, 1, 2], [4, 5, 1]),
        ([9, 1, 2, 3, 1, 2, 4, 9, 1, 2], [3, 1, 2]),
        ([1, 2, 1, 2], [1, 2, 1]),
        ([7, 7, 7], [7, 7, 7]),
        ([2, 5, 2, 2], []),
    ],
)
def test_drafts_follow_the_latest_longest_repeat(token_ids, drafts):
    assert propose(np.array(token_ids), 3) == drafts
