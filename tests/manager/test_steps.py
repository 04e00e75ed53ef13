"""What a step looks like: its bucket, its metadata, and what it uploads."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kvjax
from kvjax import ForwardMode
from tests.support.simulation import Job, Simulation, tiny_plan


def test_metadata_of_a_mixed_step():
    sim = Simulation(tiny_plan())
    first, second = sim.admit([1, 2, 3, 4, 5]), sim.admit([6, 7, 8])
    sim.prefill(first)
    step = sim.prepare([Job(first, 1), Job(second, 3)]).step
    assert (step.mode, step.num_tokens, step.seqs) == (
        ForwardMode.MIXED,
        4,
        (first.seq, second.seq),
    )
    assert step.token_ids.tolist() == [0, 6, 7, 8] + [0] * 12
    assert step.positions.tolist() == [5, 0, 1, 2]
    assert step.seq_lens.tolist() == [6, 3]
    assert step.query_start_loc.tolist() == [0, 1, 4]
    assert step.page_table("full").tolist() == [[1, 2], [3, 0]]
    assert step.slots().tolist() == [9, 12, 13, 14]
    assert repr(step) == "Step(MIXED, 2 sequences, 4 tokens padded to 16, prepared)"


def test_modes():
    sim = Simulation(tiny_plan(num_draft_tokens=1))
    request = sim.admit([1, 2])
    modes = [sim.step(jobs).mode for jobs in ([], [Job(request, 2)], [Job(request, 1)])]
    sim.deliver_all(request)
    modes.append(sim.step([Job(request, 1, [5], [-1])]).mode)
    assert [mode.name for mode in modes] == ["IDLE", "EXTEND", "DECODE", "TARGET_VERIFY"]


def test_a_decode_step_uploads_only_new_pages():
    sim = Simulation(tiny_plan())
    request = sim.admit(list(range(30)))
    sim.prefill(request)
    uploads = []
    for _ in range(7):
        uploads.append(sim.step([Job(request, 1)]).inputs.unpack().entry_counts.sum())
        sim.deliver([request])
    assert uploads == [0, 0, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("num_seqs", [1, 3, 64])
def test_long_cached_prefixes_find_a_listed_bucket(num_seqs):
    plan = tiny_plan(page_size=1, num_pages=30_000, context_len=20_000, max_running_requests=64)
    manager, prompt = kvjax.CacheManager(plan), np.arange(19_000)
    first = manager.admit(prompt)
    manager.commit(manager.prepare([first], 19_000))
    manager.release(first)
    step = manager.prepare([manager.admit(prompt) for _ in range(num_seqs)], 1)
    assert step.bucket in plan.buckets
    assert step.bucket.num_tokens <= 256
    assert step.inputs.unpack().entry_counts.sum() == num_seqs * 19_000


def test_replicas_are_stacked_in_a_common_bucket():
    plan = tiny_plan("full+recurrent", num_draft_tokens=3)
    sims = [Simulation(plan) for _ in range(4)]
    requests = [sim.admit([1, 2, 3][: i + 1]) for i, sim in enumerate(sims[:3])]
    flights = [
        sims[0].prepare([Job(requests[0], 1)]),
        sims[1].prepare([Job(requests[1], 2, [4, 5], [-1, 0], [0])]),
        sims[2].prepare([Job(requests[2], 3, [4, 5], [-1, -1], [1])]),
        sims[3].prepare([]),
    ]
    stacked = kvjax.stack_inputs(flight.step for flight in flights)
    assert stacked.bucket.kind == "tree"
    for sim, flight, packed in zip(sims, flights, stacked.packed, strict=True):
        flight.step.inputs = kvjax.StepInputs(packed, stacked.bucket)
        sim.run(flight)
        sim.commit(flight)
        sim.check()
    assert flights[1].step.inputs.unpack().draft_parents[0, :2].tolist() == [-1, 0]


def test_processes_with_different_hash_seeds_decide_alike():
    script = """
import random
from tests.support.random_ops import RandomOps
from tests.support.simulation import tiny_plan
sim, rng = RandomOps(tiny_plan("mixed", num_draft_tokens=2)), random.Random(1)
for _ in range(300):
    sim.random_op(rng)
    print(sim.manager.fingerprint())
"""
    runs = [
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
        ).split()
        for seed in "12"
    ]
    assert runs[0] == runs[1]
    assert len(set(runs[0])) > 100


def test_a_default_plan_lists_no_huge_bucket_and_still_takes_a_huge_step():
    spec = kvjax.ModelSpec.dense(num_layers=1, num_kv_heads=1, head_dim=8, context_len=2**17)
    plan = kvjax.plan(spec, max_total_tokens=2**20)
    assert max(bucket.num_tokens for bucket in plan.buckets) == 16_384
    manager = kvjax.CacheManager(plan)
    assert manager.prepare([manager.admit(range(16_384))], 16_384).bucket in plan.buckets
    assert manager.prepare([manager.admit(range(100_000))], 100_000).bucket.num_tokens == 2**17
    chosen = kvjax.plan(spec, max_total_tokens=2**20, max_step_tokens=50_000)
    assert max(bucket.num_tokens for bucket in chosen.buckets) == 50_000
