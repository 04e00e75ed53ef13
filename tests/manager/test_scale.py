"""What the host's work and memory depend on. Work is counted in lines run, never timed."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import kvjax
from kvjax.manager.manager import books_of
from kvjax.prefix.eviction import make_room, num_available
from tests.support.simulation import FULL, RECURRENT, WINDOW, tiny_plan


def count_lines(action):
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return len(lines)


def decoding(prompts, num_steps, model="full", **options):
    plan = tiny_plan(model, page_size=16, num_pages=4000, context_len=256, **options)
    manager, seqs = kvjax.CacheManager(plan), []
    for prompt in prompts:
        seqs.append(seq := manager.admit(prompt))
        manager.commit(manager.prepare([seq], seq.num_tokens - seq.num_cached))
    for _ in range(num_steps):
        manager.append(seqs, np.arange(len(seqs)))
        manager.commit(manager.prepare(seqs, 1))
    return manager, seqs


@pytest.mark.parametrize("question", [lambda i: [i + 2] * 8, lambda i: []], ids=["own", "none"])
def test_admit_does_not_scan_the_sequences_that_share_its_prefix(question):
    counts = []
    for num_running in (20, 400):
        prompts = [[1] * 64 + question(i) for i in range(num_running)]
        manager, _seqs = decoding(prompts, 24, max_running_requests=401)
        counts.append(count_lines(lambda m=manager: m.release(m.admit([1] * 64 + [0, 9] * 50))))
    assert counts[1] < 1.1 * counts[0]


def test_each_of_many_samples_of_one_prompt_can_be_continued():
    manager, seqs = decoding([[1] * 64] * 40, 24, max_running_requests=41)
    hits = []
    for seq in seqs:
        manager.release(turn := manager.admit([*seq.token_ids, 5]))
        hits.append(turn.num_cached)
    assert hits == [80] * 40


@pytest.mark.parametrize("counts", [1, [1] * 50, np.ones(50, np.int32)], ids=type)
@pytest.mark.parametrize("model", [(FULL,), (FULL, WINDOW, WINDOW), (FULL, RECURRENT)], ids=len)
def test_a_decode_step_within_pages_has_no_work_for_each_sequence(model, counts):
    lines = []
    for size in (5, 50):
        options = {"max_running_requests": 50, "max_mamba_cache_size": 150}
        manager, seqs = decoding([[i] * 20 for i in range(size)], 2, model, **options)
        manager.append(seqs, [1] * size)
        own = counts if isinstance(counts, int) else counts[:size]
        lines.append(count_lines(lambda m=manager, s=seqs, n=own: m.commit(m.prepare(s, n))))
    assert lines[0] == lines[1]


def test_memory_follows_the_tokens_that_are_held():
    spec = kvjax.ModelSpec.dense(num_layers=1, num_kv_heads=1, head_dim=8, context_len=2**20)
    plan = kvjax.plan(spec, max_total_tokens=2**20, max_running_requests=512, platform="cpu")
    manager = kvjax.CacheManager(plan)
    seqs = [manager.admit([i] * 64) for i in range(256)]
    manager.commit(manager.prepare(seqs, 64))

    def serve(prompt):
        seq = manager.admit(prompt)
        manager.commit(manager.prepare([seq], len(prompt) - seq.num_cached))
        manager.release(seq)

    tracemalloc.start()
    try:
        serve(np.full(500_000, 999, np.int32))
        cached, _ = tracemalloc.get_traced_memory()
        # All but the first page of that prompt goes, and its ids with it.
        keeper = manager.admit(np.full(20, 999, np.int32))
        manager.cancel(manager.prepare([big := manager.admit(np.arange(1_032_000))], 1_032_000))
        manager.release(big)
        del big
        gc.collect()
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert keeper.num_cached == 16
    assert 2_000_000 < cached < 2_500_000
    assert left < 100_000


LONG_WINDOW = kvjax.LayerSpec(FULL.attention, kvjax.Retention("window", 32))


def long_window_manager(num_pages):
    layers = (FULL, *[LONG_WINDOW] * 5)
    return kvjax.CacheManager(tiny_plan(layers, page_size=1, num_pages=num_pages, context_len=4096))


def prefilled(manager, prompt):
    seq = manager.admit(prompt)
    manager.commit(manager.prepare([seq], seq.num_tokens - seq.num_cached))
    return seq


def test_a_leaf_without_window_pages_is_cut_at_once_and_only_by_the_shortfall():
    lines = []
    for shortfall in (10, 1000):
        manager = long_window_manager(4000)
        manager.release(prefilled(manager, [1] * 2000))
        tree = books_of(manager).tree
        (arena,), (_, window) = tree.arenas, tree.rules
        while window.num_evictable:
            window.evict(arena.queue.first()[0], window.num_evictable)
        wanted = arena.free.num_free + shortfall
        lines.append(count_lines(lambda t=tree, a=arena, n=wanted: make_room(t, a, n)))
        assert arena.free.num_free == wanted
    assert lines[0] == lines[1]


def test_the_pages_that_a_window_leaves_gather_but_still_go_when_nothing_else_can():
    manager = long_window_manager(400)
    manager.release(prefilled(manager, [2] * 20))
    seq = prefilled(manager, [1] * 33)
    tree = books_of(manager).tree
    (arena,) = tree.arenas

    def decode_and_evict(num_steps, num_pages):
        for _ in range(num_steps):
            manager.append([seq], [0])
            manager.commit(manager.prepare([seq], 1))
        make_room(tree, arena, arena.free.num_free + num_pages)
        manager.audit()
        return manager.stats().groups["full"].evicted

    assert decode_and_evict(1, 6) == 1  # Two spare columns wait, so the other prompt is cut.
    assert decode_and_evict(2, 20) == 1  # Now there are four.
    assert decode_and_evict(1, 19 * 6 + 5) == 20
    assert num_available(tree, arena) == arena.free.num_free
