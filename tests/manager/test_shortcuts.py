"""The shortcuts for dense models against the general path."""

import collections
import random

import numpy as np
import pytest

import kvjax
from tests.support.random_ops import RandomOps
from tests.support.simulation import tiny_plan


def without_owner(step):
    """The upload, less the one number that tells two managers apart."""
    fields = step.inputs.unpack()
    return [field.tobytes() for field in fields._replace(stamp=fields.stamp[1:])]


def record_steps(manager, has_shortcuts):
    """Return the list that gets each step's path, bucket and bytes."""
    steps, prepare = [], manager.prepare
    if not has_shortcuts:
        manager._shortcuts = None

    def recording(*arguments, **options):
        step = prepare(*arguments, **options)
        steps.append((type(step._booking).__name__, step.bucket, without_owner(step)))
        return step

    manager.prepare = recording
    return steps


@pytest.mark.parametrize(
    "options", [{}, {"page_size": 1, "num_pages": 90}, {"pair_keys": True}, {"num_draft_tokens": 3}]
)
def test_random_operations_give_the_same_steps_and_state(options):
    paths = collections.Counter()
    for seed in range(3):
        sims = [RandomOps(tiny_plan(**options)) for _ in range(2)]
        rngs = [random.Random(seed) for _ in sims]
        short, general = record_steps(sims[0].manager, True), record_steps(sims[1].manager, False)
        for _ in range(400):
            for sim, rng in zip(sims, rngs, strict=True):
                sim.random_op(rng)
            assert sims[0].manager.fingerprint() == sims[1].manager.fingerprint()
        assert [step[1:] for step in short] == [step[1:] for step in general]
        paths.update(step[0] for step in short)
    assert set(paths) == {"_Prefill", "_Decode", "Reservation"}


@pytest.mark.parametrize("is_late", [False, True])
def test_a_long_decode_over_a_shared_prefix_gives_the_same_steps(is_late):
    spec = kvjax.ModelSpec.dense(num_layers=1, num_kv_heads=1, head_dim=128, context_len=2048)
    plan = kvjax.plan(spec, max_total_tokens=4096, max_running_requests=8, platform="gpu")
    runs = []
    for has_shortcuts in (True, False):
        manager, seqs = kvjax.CacheManager(plan), []
        runs.append(record_steps(manager, has_shortcuts))
        for i in range(8):
            seqs.append(seq := manager.admit([5] * 1024 + [i] * (2 + i)))
            manager.commit(manager.prepare([seq], seq.num_tokens - seq.num_cached))
        for token in range(40):
            ids = np.arange(8) + token
            if not (is_late and token):
                manager.append(seqs, ids)
            manager.commit(manager.prepare(seqs, [1] * 8))
            if is_late and token:
                manager.append(seqs, ids)
        manager.audit()
    assert {(path, bucket.kind) for path, bucket, _ in runs[0][8:]} == {
        ("_Decode", "shared_decode")
    }
    assert [step[1:] for step in runs[0]] == [step[1:] for step in runs[1]]


def test_the_shortcut_for_one_sequence_packs_what_the_general_path_does():
    packed = []
    for has_shortcuts, path in ((True, "_Prefill"), (False, "Reservation")):
        manager = kvjax.CacheManager(tiny_plan())
        steps = record_steps(manager, has_shortcuts)
        for prompt in ([1] * 9, [1] * 8 + [2] * 13):
            seq = manager.admit(prompt)
            for count in (2, seq.num_tokens - seq.num_cached - 2):
                step = manager.prepare([seq], [count])
                packed.append((step.bucket, without_owner(step), step.slots().tolist()))
                manager.cancel(step)
                manager.commit(manager.prepare([seq], [count]))
        packed.append(manager.fingerprint())
        assert {step[0] for step in steps} == {path}
    assert packed[:5] == packed[5:]
