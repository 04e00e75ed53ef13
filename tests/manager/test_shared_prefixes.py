"""Which sequences of a decode step are reported to share a prefix."""

import numpy as np
import pytest

import kvjax

SPEC = kvjax.ModelSpec.dense(num_layers=1, num_kv_heads=1, head_dim=8, context_len=16_384)


@pytest.fixture
def manager():
    plan = kvjax.plan(SPEC, max_total_tokens=400_000, max_running_requests=64, platform="gpu")
    return kvjax.CacheManager(plan)


def start(manager, *runs):
    """A sequence in decode, whose prompt is these runs of (id, count)."""
    seq = manager.admit(np.repeat(*np.array(runs).T))
    manager.commit(manager.prepare([seq], seq.num_tokens - seq.num_cached))
    manager.append([seq], [0])
    return seq


def groups(manager, seqs):
    """Run a decode step. Gives {members: prefix length}, having checked them against the pages."""
    step = manager.prepare(seqs, 1)
    (lens, numbers), table = step.inputs.unpack().shared[:, : len(seqs)], step.page_table()
    found = {}
    for number in set(numbers[lens > 0].tolist()):
        members = np.flatnonzero(numbers == number)
        (length,) = set(lens[members].tolist())
        assert (table[members, : length // 16] == table[members[0], : length // 16]).all()
        found[tuple(members.tolist())] = length
    assert found == {} or step.bucket.kind == "shared_decode"
    manager.commit(step)
    manager.append(seqs, [0] * len(seqs))
    return found


def test_one_prefix_for_all(manager):
    seqs = [start(manager, (1, 1100), (i + 2, 40)) for i in range(8)]
    assert groups(manager, seqs) == {tuple(range(8)): 1088}
    assert groups(manager, seqs[:7]) == {}
    manager.truncate(seqs[3], 1040)
    manager.append([seqs[3]], [0])
    assert groups(manager, seqs) == {tuple(range(8)): 1040}


def test_groups_in_any_order_beside_sequences_that_share_nothing(manager):
    prompts = [1, 2, 7, 1, 2, 2, 8, 1, 9]
    seqs = [start(manager, (p, 2000 * min(p, 3)), (20 + i, 5)) for i, p in enumerate(prompts)]
    assert groups(manager, seqs) == {(0, 3, 7): 2000, (1, 4, 5): 4000}


@pytest.mark.parametrize("reuse", [True, False])
def test_forks_are_a_group(manager, reuse):
    manager = kvjax.CacheManager(manager.plan, reuse=reuse)
    parents = [start(manager, (i, 3000)) for i in (1, 2)]
    seqs = [seq for parent in parents for seq in (parent, *manager.fork(parent, 3))]
    groups(manager, seqs)  # This one copies their last pages.
    assert groups(manager, seqs) == {(0, 1, 2, 3): 2992, (4, 5, 6, 7): 2992}


@pytest.mark.parametrize(
    ("system", "own", "expected"),
    [
        (1024, 8000, {(0, 1, 2, 3): 9024, (4, 5, 6, 7): 9024, (8, 9): 1024}),
        (8000, 160, {tuple(range(10)): 8000}),
    ],
)
def test_of_nested_prefixes_the_one_that_saves_more_is_taken(manager, system, own, expected):
    prompts = [2] * 4 + [3] * 4 + [4, 5]
    seqs = [start(manager, (1, system), (p, own), (9 + i, 3)) for i, p in enumerate(prompts)]
    assert groups(manager, seqs) == expected


def test_a_small_saving_keeps_the_ordinary_kernel(manager):
    seqs = [start(manager, (1, 1024), (i + 2, 9000)) for i in range(8)]
    assert manager.prepare(seqs, 1).bucket.kind == "decode"
