"""What a step spends on recurrent state follows its own sequences."""

import jax
import pytest

import kvjax

STATE = kvjax.RecurrentState(conv=(), temporal=kvjax.StateTensor((8, 128, 128), "float32"))
STATE_BYTES = 8 * 128 * 128 * 4
SPEC = kvjax.ModelSpec((kvjax.LayerSpec(kvjax.MHA(2, 8, 8)), kvjax.LayerSpec(state=STATE)), 1024)


def make_plan(max_running_requests, **options):
    sizes = {"max_total_tokens": 300_000, "max_mamba_cache_size": 1536, "max_step_tokens": 1024}
    return kvjax.plan(SPEC, max_running_requests=max_running_requests, **sizes, **options)


def prefill(plan, lens):
    manager = kvjax.CacheManager(plan)
    return manager.prepare([manager.admit([i] * count) for i, count in enumerate(lens)], lens)


@pytest.mark.parametrize(("count", "room"), [(1, 8), (8, 8), (9, 64), (64, 64), (65, 256)])
def test_a_bucket_has_room_for_the_sequences_of_its_step(count, room):
    step = prefill(make_plan(256), [300] + [2] * (count - 1))
    assert (step.bucket.num_tokens, step.bucket.num_seqs) == (512, room)


def test_forks_and_trees_of_drafts_get_few_rows_too():
    manager = kvjax.CacheManager(make_plan(256, num_draft_tokens=2))
    seq = manager.admit(range(300))
    manager.commit(manager.prepare([seq], 5))
    seqs = [seq, *manager.fork(seq, 1)]
    wide = manager.prepare(seqs, 295).bucket
    tree = manager.prepare(seqs, 295, drafts=[[1, 2], []], draft_parents=[[-1, -1], []]).bucket
    assert [(each.kind, each.num_seqs) for each in (wide, tree)] == [("wide", 8), ("tree", 8)]


def test_replicas_share_a_bucket_that_holds_the_most_tokens_and_the_most_sequences():
    plan = make_plan(256)
    bucket = kvjax.stack_inputs([prefill(plan, [300]), prefill(plan, [2] * 9)]).bucket
    assert (bucket.num_tokens, bucket.num_seqs) == (512, 64)


def test_one_prompts_temporaries_do_not_grow_with_max_running_requests():
    def forward(cache, inputs):
        cache, batch = cache.begin(inputs)
        state = cache.read_state(1, batch)
        return cache.write_state(1, batch, state._replace(temporal=state.temporal + 1))

    def temporary_bytes(plan):
        cache = jax.eval_shape(lambda: kvjax.KVCache.create(plan))
        lowered = jax.jit(forward, donate_argnums=0).lower(cache, prefill(plan, [256]).inputs)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(make_plan(256)) < temporary_bytes(make_plan(8)) + STATE_BYTES
