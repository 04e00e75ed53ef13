"""Reading a sequence's pages between steps."""

import pytest

import kvjax


def test_a_sequences_pages_are_those_that_its_step_wrote():
    mha = kvjax.MHA(1, 8, 8)
    layers = (kvjax.LayerSpec(mha), kvjax.LayerSpec(mha, kvjax.Retention("window", 4)))
    plan = kvjax.plan(kvjax.ModelSpec(layers, 64), max_total_tokens=64, page_size=4)
    kinds = [group.retention.kind for group in plan.groups]
    full, manager = kinds.index("full"), kvjax.CacheManager(plan)
    seq = manager.admit(range(10))
    step = manager.prepare([seq], 10)
    written = step.page_table(full)[0].tolist()
    manager.commit(step)
    assert manager.page_table(seq, full).tolist() == written
    with pytest.raises(kvjax.InvalidArgumentError):
        manager.page_table(seq, kinds.index("window"))
    manager.release(seq)
    with pytest.raises(kvjax.SequenceError):
        manager.page_table(seq, full)
