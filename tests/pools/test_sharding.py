"""Tensor, data and pipeline parallelism on virtual devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from kvjax.errors import InvalidArgumentError
from kvjax.manager.inputs import StepInputs
from kvjax.manager.manager import CacheManager
from kvjax.planning import MHA, MLA, LayerSpec, RecurrentState, Retention, StateTensor
from kvjax.pools.attention import attend
from kvjax.pools.cache import KVCache
from kvjax.testing import assert_in_place, assert_no_recompile, dense_attention
from tests.support.pool_generate import generate, tokens_of_one_device, toy_plan
from tests.support.pool_model import NUM_HEADS, Model, small_plan

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")

STATE = RecurrentState((StateTensor((8, 3), "bf16", 0),), StateTensor((4, 2, 3), "float32", 0))
LAYERS = (
    LayerSpec(MHA(8, 8, 8), state=STATE),
    LayerSpec(MHA(2, 8, 4), Retention("window", 6)),
    LayerSpec(MLA(8, 4)),
)
DENSE = (LayerSpec(MHA(4, 8, 8)),)
COLLECTIVES = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")


def make_mesh(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_split_replicated_and_latent_heads_on_replicas_that_may_idle(kind):
    plan = small_plan(LAYERS, tp=4, dp=2, max_running_requests=8, num_draft_tokens=3)
    sinks = np.linspace(-1, 1, NUM_HEADS, dtype=np.float32)
    model = Model(plan, mesh=make_mesh(kind, dp=2, tp=4), options={"sinks": sinks})
    left, right = ([manager.admit(range(n, 9))] for n, manager in enumerate(model.managers))

    def work(seqs):
        trees = {"drafts": [[1, 2, 3]] * len(seqs), "draft_parents": [[-1, -1, 1]] * len(seqs)}
        return (seqs, None, trees, [[1, 2]] * len(seqs)) if seqs else ([], None, {}, None)

    model.run_replicas([work(left), work([])])
    with assert_no_recompile():
        model.run_replicas([work([]), work(right)])
        right += model.managers[1].fork(right[0], 1)
        model.managers[0].append(left, [5])
        model.managers[1].append(right, [6, 7])
        model.run_replicas([work(left), work(right)])
    assert model.batch.num_seqs.tolist() == [1, 2]
    assert np.asarray(model.batch.last_token_indices)[[0, 4, 5]].tolist() == [3, 19, 23]
    compiled = model.forward.lower(model.cache, *model.empty(model.batch.bucket)).compile()
    assert not COLLECTIVES.search(compiled.as_text())


@pytest.mark.parametrize("platform", ["cpu", "tpu-v6e"])
def test_each_device_holds_what_was_planned_even_with_hidden_padding(platform):
    plan = small_plan(LAYERS[1:], tp=8, kv_dtype="fp8_e4m3", platform=platform, memory="1MiB")
    cache = KVCache.create(plan, mesh=make_mesh(model=8), tp_axis="model")
    for device in jax.devices()[:8]:
        shards = [s for leaf in jax.tree.leaves(cache) for s in leaf.addressable_shards]
        assert sum(s.data.nbytes for s in shards if s.device == device) == plan.total_bytes <= 2**20
    assert len(cache.pools[0].get_contiguous_buf_infos(jax.devices()[3]).addresses) == 1


def test_no_device_ever_makes_more_than_its_shard():
    plan = small_plan(DENSE, tp=4, dp=2, max_total_tokens=4096)
    create = jax.jit(lambda: KVCache.create(plan, mesh=make_mesh(dp=2, tp=4)))
    memory = create.lower().compile().memory_analysis()
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 1.1 * plan.total_bytes


def _step(cache, inputs, q, k):
    cache, batch = cache.begin(inputs)
    cache = cache.write(0, batch, k, k)
    return cache, attend(q, cache, 0, batch)


@pytest.mark.parametrize("manual", [{"tp", "other"}, {"other"}, set()])
def test_a_step_may_be_inside_a_shard_map_of_its_own(manual):
    plan, mesh = small_plan(DENSE, tp=4), make_mesh(other=2, tp=4)
    cache, manager, step = KVCache.create(plan, mesh=mesh), CacheManager(plan), _step
    if manual:
        specs, heads = (cache.partition_specs(), P(None, "tp")) if "tp" in manual else (P(), P())
        step = jax.shard_map(
            step,
            mesh=mesh,
            in_specs=(specs, P(), heads, heads),
            out_specs=(specs, heads),
            axis_names=manual,
            check_vma=False,
        )
    q, k = np.random.default_rng(0).normal(size=(2, 16, 4, 8)).astype(np.float32)
    inputs = manager.prepare([manager.admit(range(7))], 7).inputs
    if not manual:
        assert_in_place(step, cache, inputs, q, k)
    _, out = jax.jit(step)(cache, inputs, q, k)
    np.testing.assert_allclose(out, dense_attention(q, k, k, lens=[7]), atol=1e-5)


def test_pipeline_stages_hold_their_own_layers_and_share_one_manager():
    layers = (*DENSE, LayerSpec(state=STATE), *DENSE)
    plans = [small_plan(layers, pp=2, pp_rank=rank) for rank in range(2)]
    stages = [Model(plan, device=jax.devices()[rank]) for rank, plan in enumerate(plans)]
    for rank, stage in enumerate(stages):
        seq = stage.manager.admit(range(11))
        first, second = stage.run([seq], [5]), stage.run([seq])
        assert jax.tree.leaves(stage.cache)[0].devices() == {jax.devices()[rank]}
        if rank == 0:
            inputs = [first.inputs, second.inputs]
    for ours, theirs in zip([first.inputs, second.inputs], inputs, strict=True):
        assert ours.bucket == theirs.bucket
        assert (ours.packed != theirs.packed).sum() == 1  # The stamp names the manager.
    with pytest.raises(InvalidArgumentError, match=r"on pipeline stage 1.*\[2\]"):
        attend(np.ones((16, 4, 8)), stages[1].cache, 0, stages[1].batch)


@pytest.mark.parametrize(("dp", "tp"), [(1, 8), (4, 2)])
def test_sharded_runs_give_the_tokens_of_one_device(dp, tp):
    tokens, _ = generate(toy_plan(dp=dp, tp=tp), make_mesh(dp=dp, tp=tp))
    assert tokens == tokens_of_one_device()
    assert len({token for row in tokens for token in row}) > 5


def test_mistakes_are_named():
    plan = small_plan(DENSE, tp=4, dp=2)
    with pytest.raises(InvalidArgumentError, match="mesh axis 'dp' of size 2"):
        KVCache.create(plan, mesh=make_mesh(data=2, tp=4))
    with pytest.raises(InvalidArgumentError, match="no mesh"):
        KVCache.create(plan).partition_specs()
    cache = KVCache.create(plan, mesh=make_mesh(dp=2, tp=4))
    with pytest.raises(InvalidArgumentError, match="split over a mesh"):
        cache.pools[0].move_pages([1], [2])
    empty = StepInputs.empty(plan.buckets[0])
    with pytest.raises(InvalidArgumentError, match="stack_inputs"):
        cache.begin(empty)
    inputs = StepInputs.empty(empty.bucket, dp=2)
    with pytest.raises(InvalidArgumentError, match=r"k must have shape \[2, 4, 8\]"):
        jax.eval_shape(_step, cache, inputs, np.ones((2, 4, 8)), np.ones((2, 2, 8)))
    with pytest.raises(InvalidArgumentError, match="do not divide among tp=4"):
        jax.eval_shape(_step, cache, inputs, np.ones((2, 6, 8)), np.ones((2, 4, 8)))
