"""Pages that the engine of version 0.1.0 stored keep hitting. Never regenerate `stored_v1`."""

import json
import shutil
from pathlib import Path

import pytest

import kvjax
from kvjax.engine import Engine, Sampling, load_model, weight_version
from tests.support.tiny_models import CONFIG, PLAN, assert_same_output, make_engine, save_checkpoint

EAGER = {"prefetch_policy": "wait_complete", "prefetch_threshold": 1, "load_threshold": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"model_type": "mistral", "sliding_window": 6, "rope_scaling": YARN}


@pytest.mark.parametrize(
    ("changes", "num_cached"),
    [
        ({}, 8),
        ({"tie_word_embeddings": True}, 8),
        (WINDOW | {"_name_or_path": "org/tiny", "torch_dtype": "float16"}, 8),
        ({"rope_theta": 20_000}, 0),
    ],
    ids=["llama", "own head under a tie", "window and yarn", "another rope"],
)
def test_stored_pages_hit(changes, num_cached, tmp_path):
    store = shutil.copytree(Path(__file__).with_name("stored_v1"), tmp_path / "store")
    (save_checkpoint(tmp_path) / "config.json").write_text(json.dumps(CONFIG | changes))
    model = load_model(tmp_path, dtype="float32")
    plain = make_engine(model)
    manager, cache = (
        kvjax.CacheManager(plain.plan, weight_version=weight_version(model)),
        kvjax.KVCache.create(plain.plan),
    )
    prompts, sampling = [range(3, 12)], Sampling(max_new_tokens=3)
    with kvjax.Tiers(manager, cache, storage=store, **EAGER) as tiers:
        requests = Engine(model, cache, manager, tiers=tiers).generate(prompts, sampling)
    assert requests[0].cached_tokens == num_cached
    assert_same_output(requests, plain.generate(prompts, sampling))


def test_a_version_of_the_users_own_does_not_join_ropes_or_dtypes(tmp_path):
    def num_cached(changes, dtype):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        model = load_model(tmp_path, dtype=dtype)
        plan = kvjax.plan(model.config.spec, kv_dtype="float32", **PLAN)
        manager, cache = kvjax.CacheManager(plan, weight_version="v1"), kvjax.KVCache.create(plan)
        with kvjax.Tiers(manager, cache, storage=tmp_path / "store", **EAGER) as tiers:
            engine = Engine(model, cache, manager, tiers=tiers)
            (request,) = engine.generate([range(3, 12)], Sampling(max_new_tokens=1))
            tiers.flush(engine.cache)
        return request.cached_tokens

    save_checkpoint(tmp_path)
    runs = [({}, "float32"), ({}, "bfloat16"), ({"rope_theta": 500}, "float32"), ({}, "float32")]
    assert [num_cached(*run) for run in runs] == [0, 0, 0, 8]
