"""`format_v1/` was written by kvjax 0.1.0. Never regenerate it: every version must read it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import kvjax
from kvjax import MHA, LayerSpec, RecurrentState, StateTensor
from kvjax.tiers import Handover, Tiers, get_hash_str
from tests.support.tier_caches import needed_bytes, pretend_to_run

FIXTURE = Path(__file__).parent / "format_v1"
TOKENS = list(range(1, 11))
IDENTITY = {"salt": "tenant", "adapter": b"\1", "content": [kvjax.Content(5, 7, "image")]}


def start():
    state = RecurrentState((StateTensor((2, 3), "bf16"),), StateTensor((4,), "float32"))
    layers = (LayerSpec(MHA(1, 4, 2)), LayerSpec(state=state), LayerSpec(MHA(1, 4, 2)))
    spec = kvjax.ModelSpec(layers, 32, name="fixture", revision="1")
    plan = kvjax.plan(
        spec, page_size=4, kv_dtype="fp8_e4m3", max_total_tokens=16, max_running_requests=1
    )
    manager = kvjax.CacheManager(plan, weight_version="step 1")
    return manager, kvjax.KVCache.create(plan).with_scales(0.5, 2.0)


def write(folder):
    """How the fixture was made. Each byte of a pool counts up, modulo 251."""
    manager, cache = start()
    for index, pool in enumerate(cache.pools):
        counts = [(np.arange(b.nbytes) % 251).astype(np.uint8) for b in pool.buffers]
        pairs = zip(counts, pool.buffers, strict=True)
        cache = cache.with_buffers(
            index, [b.at[:].set(c.view(b.dtype).reshape(b.shape)) for c, b in pairs]
        )
    with Tiers(manager, cache, storage=folder) as tiers:
        pretend_to_run(manager, seq := manager.admit(TOKENS, **IDENTITY), 8)
        cache = tiers.flush(cache)
    (folder / "stored.bin").write_bytes(needed_bytes(manager, cache, seq))
    pretend_to_run(manager, seq, 9)
    (folder / "sequence.kvjx").write_bytes(Handover(manager, cache).export(cache, seq))
    (folder / "sequence.bin").write_bytes(needed_bytes(manager, cache, seq))


def test_stored_pages_stay_readable(tmp_path):
    manager, cache = start()
    folder = shutil.copytree(FIXTURE, tmp_path / "store")
    options = {"prefetch_threshold": 1, "load_threshold": 1, "prefetch_policy": "wait_complete"}
    with Tiers(manager, cache, storage=folder, **options) as tiers:
        seq = manager.admit(TOKENS, **IDENTITY)
        cache = tiers.sync(cache, wait=True)
    assert seq.num_cached == 8
    assert needed_bytes(manager, cache, seq) == (FIXTURE / "stored.bin").read_bytes()


def test_an_exported_sequence_stays_readable():
    manager, cache = start()
    seq, data = manager.admit(TOKENS, **IDENTITY), (FIXTURE / "sequence.kvjx").read_bytes()
    cache = Handover(manager, cache).receive(cache, seq, data)
    assert seq.num_computed == 9
    assert needed_bytes(manager, cache, seq) == (FIXTURE / "sequence.bin").read_bytes()


def test_get_hash_str_gives_sglangs_values():
    first = get_hash_str([1, 2, 3, 4])
    assert first.startswith("cf97adee")
    assert get_hash_str(np.array([5, 6, 7, 8]), first).startswith("4ebfa8a1")


@pytest.mark.parametrize(("tokens", "prior"), [([1], "abc"), ([1], "ab"), ([1], 7), ([-1], None)])
def test_get_hash_str_refuses_bad_input(tokens, prior):
    with pytest.raises(kvjax.InvalidArgumentError):
        get_hash_str(tokens, prior)
