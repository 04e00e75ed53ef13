"""A step takes an id from the device only if the previous step sampled it for that sequence."""

import jax
import numpy as np
import pytest

import kvjax
from kvjax import MHA, LayerSpec, ModelSpec, Retention, SequenceError

FULL, WINDOW = LayerSpec(MHA(1, 8, 8)), LayerSpec(MHA(1, 8, 8), Retention("window", 8))


@pytest.fixture(params=[(FULL,), (FULL, WINDOW)], ids=["dense", "window"])
def manager(request):
    spec = ModelSpec(request.param, 64)
    plan = kvjax.plan(spec, max_total_tokens=256, page_size=4, num_draft_tokens=2)
    return kvjax.CacheManager(plan)


def prefilled(manager, *prompts):
    seqs = [manager.admit(prompt) for prompt in prompts]
    manager.commit(manager.prepare(seqs, [len(prompt) for prompt in prompts]))
    return seqs


@pytest.mark.parametrize("between", ["another step", "an idle step", "an open step", "truncate"])
def test_a_sample_that_the_device_has_lost_must_be_appended(manager, between):
    (seq,) = prefilled(manager, [1, 2, 3])
    if between == "another step":
        prefilled(manager, [4, 5])
    elif between == "an idle step":
        manager.commit(manager.prepare([], []))
    elif between == "an open step":
        manager.prepare([manager.admit([4, 5])], 2)
    else:
        manager.truncate(seq, 2)
    before = manager.fingerprint()
    with pytest.raises(SequenceError, match="previous step did not sample it"):
        manager.prepare([seq], 1)
    assert manager.fingerprint() == before
    manager.append([seq], [9])
    assert manager.prepare([seq], 1).token_ids[0] == 9


def test_late_ids_name_their_own_sample_after_steps_that_never_ran(manager):
    a, b = prefilled(manager, [1, 2], [3, 4])
    manager.cancel(manager.prepare([manager.admit([5])], 1))
    manager.cancel(manager.prepare([], []))
    manager.prepare([a], 1)
    assert manager.prepare([b, a], 1).token_ids[:2].tolist() == [-2, -1]


def test_a_forgotten_append_is_refused(manager):
    a, b = prefilled(manager, [1, 2], [3, 4])
    manager.commit(manager.prepare([a, b], 1))
    manager.append([a], [7])
    with pytest.raises(SequenceError, match=r"Sequence\(2.*never appended"):
        manager.prepare([a, b], 1)
    manager.append([b], [8])
    manager.commit(manager.prepare([a, b], 1))


def test_accepted_drafts_may_arrive_a_step_late(manager):
    (seq,) = prefilled(manager, [1, 2])
    manager.commit(manager.prepare([seq], 1, drafts=[2]), [2])
    manager.commit(manager.prepare([seq], 1, drafts=[2]), [0])
    with pytest.raises(SequenceError, match="never appended"):
        manager.prepare([seq], 1)


def test_drafts_never_come_from_another_sequence(manager):
    (a,), (b,) = prefilled(manager, [1, 2]), prefilled(manager, [3, 4])
    manager.append([a], [5])
    step = manager.prepare([a, b], 1, drafts=[2, 2])
    _, batch = jax.jit(kvjax.KVCache.begin)(kvjax.KVCache.create(manager.plan), step.inputs)
    ids = kvjax.fill_token_ids(batch, [70], [[71, 72]])
    assert np.maximum(ids[:6], -1).tolist() == [5, -1, -1, 70, 71, 72]
