"""Two JAX processes, each with one shard of the cache. Run as a module, this is one of them."""

import json
from pathlib import Path

import jax
import numpy as np

import kvjax
from tests.support.specs import FULL
from tests.support.tier_caches import PROMPT, pretend_to_run, small_plan
from tests.support.two_hosts import join, run_hosts


def test_one_ranks_bad_file_shortens_the_hit_on_both(tmp_path):
    (report, keys), (other, other_keys) = run_hosts("tests.tiers.test_ranks", tmp_path)
    assert report == other
    assert report[:2] == [16, 1]
    assert len({*keys, *other_keys}) == 12


def serve(folder, rank):
    plan = small_plan((FULL,), tp=2)
    cache = kvjax.KVCache.create(plan, mesh=jax.sharding.Mesh(np.array(jax.devices()), ("tp",)))
    manager = kvjax.CacheManager(plan, weight_version="v1")
    options = {"prefetch_threshold": 1, "prefetch_policy": "wait_complete", "host_ratio": 1 + rank}
    with kvjax.Tiers(manager, cache, storage=folder, **options) as tiers:
        pretend_to_run(manager, manager.admit(PROMPT), 24)
        cache = tiers.flush(cache)
        files = sorted(folder.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)
        if rank == 1:
            files[4].write_bytes(b"torn")
        manager.reset()
        seq = manager.admit(PROMPT)
        cache = tiers.sync(cache, wait=True)
        manager.audit()
        report = [seq.num_cached, manager.stats().tiers.storage_errors, manager.fingerprint()]
    return report, [path.name for path in files]


if __name__ == "__main__":
    (folder,) = join()
    print(json.dumps(serve(Path(folder, str(jax.process_index())), jax.process_index())))
    jax.distributed.shutdown()
