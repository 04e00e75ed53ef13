import pytest

from kvjax.tiers.placement.remote import Remote
from tests.support import soak


def test_a_short_soak():
    seen = soak.soak_share(0, 1200, seed=0) + soak.soak_share(1, 1200, seed=0)
    hard = {"host_hit_tokens", "storage_hit_tokens", "copy_errors", "storage_errors", "moved path"}
    assert hard <= set(seen)


def test_the_soak_notices_a_leak(monkeypatch, tmp_path):
    leaked, poll = [], Remote.poll
    monkeypatch.setattr(
        Remote, "poll", lambda self: (leaked.append([[] for _ in range(299)]), poll(self))
    )
    with pytest.raises(AssertionError, match="memory grew"):
        soak.soak_one(soak.POLICIES[0], 400, 0, tmp_path)
