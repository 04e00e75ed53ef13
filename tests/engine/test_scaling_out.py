"""The engine over several devices and over lower tiers."""

import dataclasses

import jax
import pytest
from jax.sharding import AxisType

import kvjax
from kvjax.engine import Engine, Sampling, load_model, random_model, weight_version
from kvjax.testing import assert_no_recompile
from tests.support.tiny_models import (
    CONFIG,
    assert_same_output,
    make_engine,
    make_prompts,
    run_audited,
    save_checkpoint,
    tiny_model,
)

PROMPTS = make_prompts([3, 20, 9], shared=18)
GREEDY = Sampling(max_new_tokens=16)


def make_mesh(size, axis_type=AxisType.Auto, name="tp"):
    if jax.device_count() < size:
        pytest.skip(f"needs {size} devices")
    return jax.make_mesh((size,), (name,), (axis_type,))


@pytest.mark.parametrize(
    "tp", [2, pytest.param(4, marks=pytest.mark.slow)], ids=["split-heads", "replicated-heads"]
)
def test_tensor_parallel_gives_the_tokens_of_one_device(tp, tmp_path):
    folder, mesh = save_checkpoint(tmp_path), make_mesh(tp)
    model = load_model(folder, dtype="float32", mesh=mesh)
    assert model.blocks[0].down.weight[...].addressable_shards[0].data.shape == (2, 32, 48 // tp)
    engine = make_engine(model, mesh=mesh, tp=tp)
    engine.warm_up(sampled=True)
    single = make_engine(load_model(folder, dtype="float32"))
    for sampling in (GREEDY, Sampling(max_new_tokens=16, temperature=0.8, n=2, seed=1)):
        with assert_no_recompile():
            requests = engine.generate(PROMPTS, sampling)
        assert_same_output(requests, single.generate(PROMPTS, sampling))


def test_random_weights_do_not_depend_on_the_mesh():
    model = random_model(CONFIG, dtype="float32", mesh=make_mesh(2))
    assert weight_version(model) == weight_version(tiny_model())


def test_meshes_and_plans_that_the_engine_cannot_use_are_refused():
    for mesh in (make_mesh(2, AxisType.Explicit), make_mesh(2, name="model")):
        with pytest.raises(kvjax.InvalidArgumentError, match="automatic axis"):
            random_model(CONFIG, mesh=mesh)
    with pytest.raises(kvjax.UnsupportedError, match="dp"):
        make_engine(tiny_model(), dp=2, mesh=make_mesh(2, name="dp"))


def with_tiers(model, **options):
    plain = make_engine(model)
    manager = kvjax.CacheManager(plain.plan, weight_version=weight_version(model))
    eager = {"prefetch_policy": "wait_complete", "prefetch_threshold": 1, "load_threshold": 1}
    tiers = kvjax.Tiers(manager, plain.cache, **eager, **options)
    return Engine(model, plain.cache, manager, tiers=tiers)


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_evicted_prompts_come_back_from_the_host(write_policy):
    prompts = make_prompts([41] * 5)
    engine = with_tiers(tiny_model(), host_ratio=4, write_policy=write_policy)
    with engine.tiers:
        first, second = (run_audited(engine, prompts, GREEDY) for _ in range(2))
    assert [request.cached_tokens for request in first + second] == [0] * 5 + [40] * 5
    expected = make_engine(tiny_model()).generate(prompts, GREEDY)
    assert_same_output(first + second, expected * 2)


def test_storage_serves_another_engine_until_its_weights_change(tmp_path):
    twins, new = dataclasses.replace(GREEDY, n=2), tiny_model(seed=1)
    writer, reader = (with_tiers(tiny_model(), storage=tmp_path) for _ in range(2))
    with writer.tiers, reader.tiers:
        expected = run_audited(writer, PROMPTS, twins)
        writer.cache = writer.tiers.flush(writer.cache)
        requests = run_audited(reader, PROMPTS, twins)
        assert [request.cached_tokens for request in requests[::2]] == [20, 36, 24]
        assert_same_output(requests, expected)

        reader.update_weights(new, weight_version(new))
        requests = run_audited(reader, PROMPTS[:1], GREEDY)
        assert requests[0].cached_tokens == 0
        assert_same_output(requests, make_engine(new).generate(PROMPTS[:1], GREEDY))
        reader.tiers.flush(reader.cache)
