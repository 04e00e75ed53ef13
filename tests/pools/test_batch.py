import jax
import numpy as np
import pytest

from kvjax.errors import InvalidArgumentError
from kvjax.manager.manager import CacheManager
from kvjax.planning import MHA, LayerSpec, Retention
from kvjax.pools.batch import compute_position, fill_token_ids
from kvjax.pools.cache import KVCache
from tests.support.pool_model import small_plan

LAYERS = LayerSpec(MHA(1, 8, 8)), LayerSpec(MHA(1, 4, 4), Retention("window", 3))
begin, fill = jax.jit(KVCache.begin), jax.jit(fill_token_ids)


@pytest.fixture
def running():
    """A manager and a cache with three prefilled sequences."""
    plan = small_plan(LAYERS, num_draft_tokens=8)
    manager = CacheManager(plan)
    seqs = [manager.admit(range(n, 2 * n)) for n in (5, 2, 7)]
    step = manager.prepare(seqs, [5, 2, 7])
    cache, _ = begin(KVCache.create(plan), step.inputs)
    manager.commit(step)
    return manager, cache, seqs


def test_compute_position_with_an_empty_request_and_padding():
    positions, starts = jax.jit(compute_position, static_argnums=2)([6, 9, 0], [3, 0, 2], 7)
    assert positions.tolist() == [6, 7, 8, 0, 1, 0, 0]
    assert starts.tolist() == [0, 3, 3]
    with pytest.raises(InvalidArgumentError, match="at least 5"):
        compute_position([6, 0], [3, 2], 4)
    with pytest.raises(InvalidArgumentError, match="extend_seq_lens must have shape"):
        compute_position([6, 0], [3], 4)


@pytest.mark.parametrize("counts", [[1, 1], [3, 1]])
def test_the_batch_agrees_with_the_hosts_description(running, counts):
    manager, cache, (first, _, third) = running
    manager.extend(third, [1, 2, 3])
    manager.append([first], [4])
    step = manager.prepare([third, first], counts)
    batch, n = begin(cache, step.inputs)[1], sum(counts)
    padding = step.bucket.num_tokens - n
    assert batch.token_ids.tolist()[:n] == [*range(1, n), 4]
    assert batch.positions.tolist() == [*step.positions, *[0] * padding]
    assert batch.seq_indices.tolist() == [0] * counts[0] + [1] + [-1] * padding
    for group in range(2):
        assert batch.slots[group].tolist() == [*step.slots(group), *[-1] * padding]
    derived = jax.jit(lambda b: (b.query_lens, b.last_token_indices, b.num_seqs))(batch)
    assert [x.tolist() for x in derived] == [[*counts, 0, 0], [n - 2, *[n - 1] * 3], 2]
    assert batch.seq_lens.tolist() == [7 + counts[0], 6, 0, 0]


def test_a_deep_tree_and_a_short_one(running):
    manager, cache, (first, second, _) = running
    manager.append([first, second], [1, 1])
    parents = [[-1, 0, 1, 2, 3, 4, 5, 0], [-1, -1]]
    step = manager.prepare([first, second], 1, drafts=[8, 2], draft_parents=parents)
    batch = jax.device_get(begin(cache, step.inputs)[1])
    assert batch.positions[:12].tolist() == [5, 6, 7, 8, 9, 10, 11, 12, 7, 2, 3, 3]
    rows = ["".join(map(str, row)) for row in batch.tree_mask.astype(int)]
    assert rows[7:12] == ["11111110", "10000001", "11111111", "11111110", "11111101"]


def test_ids_still_on_the_device_are_filled_in_whatever_the_new_order(running):
    manager, cache, (first, second, third) = running
    sampled, drafts = np.array([100, 200, 300, 0]), np.arange(12).reshape(4, 3) + 50
    manager.append([second], [77])
    new = manager.admit([8, 9])
    step = manager.prepare([third, new, second, first], [1, 2, 1, 1], drafts=[2, 0, 1, 3])
    batch = begin(cache, step.inputs)[1]
    expected = [300, 56, 57, 8, 9, 77, 53, 100, 50, 51, 52]
    assert fill(batch, sampled, drafts).tolist() == expected + [0] * 5
    assert fill(batch, sampled).tolist()[:4] == [300, -1, -1, 8]
    with pytest.raises(InvalidArgumentError, match="drafts must have shape"):
        fill_token_ids(batch, sampled, drafts[:2])
    with pytest.raises(InvalidArgumentError, match="sampled must hold integers"):
        fill_token_ids(batch, sampled / 2)


def test_preparing_the_next_step_does_not_disturb_the_one_in_flight(running):
    manager, cache, seqs = running
    batches, expected = [], []
    for token in range(6):
        step = manager.prepare(seqs, 1)
        expected.append(step.slots(1).tolist())
        cache, batch = begin(cache, step.inputs)
        batches.append(batch)
        manager.commit(step)
        manager.append(seqs, [token] * 3)
    assert [batch.slots[1].tolist()[:3] for batch in batches] == expected
