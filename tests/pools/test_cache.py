"""The cache under the real manager, against dense attention, with NaN wherever nothing is."""

import jax
import numpy as np
import pytest

from kvjax.errors import OutOfPagesError
from kvjax.planning import MHA, MLA, LayerSpec, ModelSpec, RecurrentState, Retention, StateTensor
from kvjax.prefix.identity import EncoderInput
from kvjax.testing import assert_no_recompile
from tests.support.pool_model import NUM_HEADS, Model, small_plan

HEADS = MHA(2, 16, 16)
STATE = RecurrentState((StateTensor((4, 3), "bf16"),), StateTensor((2, 2, 3), "float32"))
FULL, WINDOW = LayerSpec(HEADS), LayerSpec(HEADS, Retention("window", 6))
HYBRID = (
    LayerSpec(HEADS, state=STATE),
    WINDOW,
    LayerSpec(MHA(1, 8, 4), Retention("chunked", 8)),
    LayerSpec(),
    LayerSpec(state=STATE),
)
DRAFT = ModelSpec((LayerSpec(MLA(8, 4)),), 64)


@pytest.fixture(scope="module")
def warm_hybrid():
    if jax.default_backend() != "cpu":
        pytest.skip("compiles for minutes; a smaller hybrid runs the accelerator's kernels")
    model = Model(small_plan(HYBRID, num_draft_tokens=4, draft=DRAFT, pair_keys=False))
    for bucket in model.plan.buckets:
        model.cache, *_ = model.forward(model.cache, *model.empty(bucket))
    model.run([])
    return model


@pytest.fixture
def hybrid(warm_hybrid):
    warm_hybrid.manager.reset()
    warm_hybrid.kinds_run.clear()
    with assert_no_recompile():
        yield warm_hybrid


def prefill(model, seq, budget=16):
    while seq.num_computed < seq.num_tokens:
        model.run([seq], [model.manager.chunk_len(seq, budget)])


def test_prefix_hits_mixed_steps_and_decoding_past_the_window(hybrid):
    first = hybrid.manager.admit(range(21))
    prefill(hybrid, first, budget=8)
    second = hybrid.manager.admit([*range(16), 50, 51, 52])
    assert second.num_cached == 16
    hybrid.manager.append([first], [7])
    hybrid.run([second, first])
    for token in range(9):
        hybrid.decode([first, second], [token, token + 1])
    assert hybrid.kinds_run == {"extend", "decode"}


def test_forks_copy_their_tail_and_state(hybrid):
    parent = hybrid.manager.admit(range(10))
    prefill(hybrid, parent)
    seqs = [parent, *hybrid.manager.fork(parent, 3)]
    for token in range(4):
        hybrid.decode(seqs, [token, 10 + token, 20 + token, 30 + token])
    assert "wide" in hybrid.kinds_run


@pytest.mark.parametrize("path", [[], [1], [0, 2], [1, 3]])
def test_a_tree_of_drafts_is_masked_and_its_accepted_path_kept(hybrid, path):
    seqs = [hybrid.manager.admit(range(6)), hybrid.manager.admit(range(9, 16))]
    hybrid.run(seqs)
    hybrid.manager.append(seqs, [40, 41])
    drafts, parents = [[1, 2, 3, 4], [5, 6, 7]], [[-1, -1, 0, 1], [-1, 0, 0]]
    hybrid.run(seqs, drafts=drafts, draft_parents=parents, accepted=[path, [0, 2]])
    assert seqs[0].num_computed == 7 + len(path)
    for token in range(2):
        hybrid.decode(seqs, [token, token])
    assert "tree" in hybrid.kinds_run


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic(hybrid, seed):
    random_traffic(hybrid, seed)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3"])
def test_random_traffic_through_the_accelerators_kernels(kv_dtype):
    heads = MHA(2, 64, 64)
    layers = LayerSpec(heads, state=STATE), LayerSpec(heads, WINDOW.retention)
    plan = small_plan(layers, num_draft_tokens=4, page_size=8, kv_dtype=kv_dtype)
    scales = ([0.5, 2.0], [2.0, 0.25]) if kv_dtype == "fp8_e4m3" else None
    model = Model(plan, scales=scales, query_dtype="bfloat16")
    random_traffic(model, 0)


def random_traffic(hybrid, seed):
    rng, manager, running = np.random.default_rng(seed), hybrid.manager, []
    for _ in range(50):
        action, ready = rng.integers(6), [s for s in running if s.num_computed == s.num_tokens]
        if len(running) < 4 and (action == 0 or not running):
            running.append(manager.admit([*range(rng.integers(18)), *rng.integers(3, size=2)]))
        elif len(running) < 4 and action == 1 and ready:
            running += manager.fork(ready[0], 1)
        elif action == 2 or max(seq.num_tokens for seq in running) > 26:
            running.sort(key=lambda seq: seq.num_tokens)
            manager.release(running.pop())
        else:
            manager.append(ready, rng.integers(3, size=len(ready)))
            try:
                _random_step(hybrid, rng, running, ready[:3] if action == 3 else [])
            except OutOfPagesError:
                manager.release(running.pop())
    assert {"extend", "wide", "tree"} <= hybrid.kinds_run


def _random_step(model, rng, running, drafting):
    if not drafting:
        model.run(running, [model.manager.chunk_len(seq, 4) for seq in running])
        return
    parents = [[rng.integers(-1, i) for i in range(rng.integers(5))] for _ in drafting]
    paths = []
    for tree in parents:
        paths.append([])
        node = rng.integers(-1, len(tree))
        while node >= 0:
            paths[-1].insert(0, node)
            node = tree[node]
    drafts = [rng.integers(3, size=len(tree)).tolist() for tree in parents]
    model.run(drafting, drafts=drafts, draft_parents=parents, accepted=paths)


def test_a_dropped_step_leaves_the_table_right(hybrid):
    seq = hybrid.manager.admit(range(11))
    hybrid.run([seq], [4])
    hybrid.manager.cancel(hybrid.manager.prepare([seq], [7]))
    hybrid.run([hybrid.manager.admit(range(20, 29)), seq])


def test_the_check_itself_notices_a_wrong_page(hybrid):
    seq = hybrid.manager.admit(range(9))
    hybrid.run([seq])
    k, *others = hybrid.cache.pools[0].buffers
    shifted = jax.device_put(np.roll(np.asarray(k), 1, axis=1), k.sharding)
    hybrid.cache = hybrid.cache.with_buffers(0, [shifted, *others])
    with pytest.raises(AssertionError, match="attention 0"):
        hybrid.decode([seq], [1])


def test_release_frees_the_memory_and_create_restores(hybrid):
    seq = hybrid.manager.admit(range(9))
    prefill(hybrid, seq)
    live_bytes = sum(array.nbytes for array in jax.live_arrays())
    hybrid.cache.release()
    hybrid.cache.release()
    assert live_bytes - sum(array.nbytes for array in jax.live_arrays()) >= hybrid.plan.total_bytes
    hybrid.allocate()
    hybrid.manager.reset()
    hybrid.manager.resume(seq)
    assert seq.num_computed == 0
    prefill(hybrid, seq)


NSA = LayerSpec(MLA(16, 4, 8))
SINKS = np.linspace(-1, 2, NUM_HEADS, dtype=np.float32)
EXTRAS = {"scale": 0.3, "soft_cap": 3.0, "sinks": SINKS}
FORMATS = {
    "float16": ([LayerSpec(MHA(2, 16, 8))], {"kv_dtype": "float16", "page_size": 1}, {}),
    "bf16 shared": ([FULL, LayerSpec(shares_kv_with=0)], {"kv_dtype": "bf16"}, EXTRAS),
    "e4m3 shared arena": ([WINDOW, FULL], {"kv_dtype": "fp8_e4m3"}, {}),
    "e5m2 mla": ([LayerSpec(MLA(8, 4))] * 2, {"kv_dtype": "fp8_e5m2"}, {}),
    "fp4 window": ([LayerSpec(MHA(2, 32, 16), WINDOW.retention)], {"kv_dtype": "fp4"}, EXTRAS),
    "fp4 mla": ([LayerSpec(MLA(24, 8), state=STATE)], {"kv_dtype": "fp4"}, {}),
    "nsa packed": ([NSA] * 2, {"kv_dtype": "fp8_e4m3"}, EXTRAS),
    "nsa plain": ([LayerSpec(MLA(16, 4, 8, 0, False, False))] * 2, {"kv_dtype": "fp8_e4m3"}, {}),
    "labels": ([FULL, LayerSpec(MHA(2, 8, 8, 4), WINDOW.retention)], {"kv_dtype": "fp8_e4m3"}, {}),
    "tpu flattened pages": (
        [LayerSpec(NSA.attention, state=STATE)],
        {"platform": "tpu-v5e", "kv_dtype": "fp8_e4m3"},
        {},
    ),
    "tpu": ([LayerSpec(MHA(1, 16, 8)), LayerSpec(MLA(8, 4))], {"platform": "tpu-v6e"}, {}),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_attends_and_travels_with_its_pages(name):
    layers, plan_options, options = FORMATS[name]
    plan = small_plan(layers, num_draft_tokens=3, **plan_options)
    scales = None
    if plan.pools[0].scale_shape:
        scales = [[0.25, 2.0], [4.0, 0.5]][: 1 + isinstance(layers[0].attention, MHA)]
    model = Model(plan, scales=scales, options=options)
    seqs = [model.manager.admit(range(9))]

    # Every step has a tree, so that one compiled step does prefill, page copies and slot moves.
    def run(counts):
        trees = {"drafts": [[1, 2, 3]] * len(seqs), "draft_parents": [[-1, -1, 1]] * len(seqs)}
        model.run(seqs, counts, accepted=[[1, 2]] * len(seqs), **trees)

    run([9])
    seqs += model.manager.fork(seqs[0], 2)
    for token in range(2):
        model.manager.append(seqs, [token, 10 + token, 20 + token])
        run([1, 1, 1])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model.cache)) == plan.total_bytes


def test_cross_attention_stores_the_encoder_output_once():
    model = Model(small_plan([LayerSpec(HEADS, cross_attention=MHA(1, 8, 8))], max_encoder_len=10))

    def admit(prompt, audio):
        seq = model.manager.admit(prompt, encoder=EncoderInput(len(audio), bytes(audio)))
        model.encoders[seq] = audio
        return seq

    first, second = admit(range(6), [1] * 10), admit(range(6), [2] * 5)
    model.run([first, second])
    assert model.batch.encoder_writes.tolist() == [True, True, False, False]
    model.manager.release(first)
    again, other = admit(range(6), [1] * 10), admit(range(3), [3] * 7)
    assert again.num_cached == 4
    model.manager.append([second], [1])
    model.run([again, second, other])
    assert model.batch.encoder_writes.tolist() == [False, False, True, False]
    model.decode([other, again], [1, 2])
