"""Each kind of host memory, on whatever device can run it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from kvjax.tiers import host_pages
from kvjax.tiers.host_pages import MappedPages, Piece, PinnedPages, PlainPages, allocate_host_pages

DEVICE = jax.devices()[0]
PIECES = {
    "whole words": [("bfloat16", (2, 4, 8)), ("float32", (2, 3)), ("float8_e4m3fn", (2, 2))],
    "odd bytes": [("uint8", (3, 5)), ("float32", (1, 2))],
}


@pytest.fixture(params=["plain", "pinned", "mapped"])
def allocate(request, monkeypatch):
    if request.param == "plain":
        return PlainPages
    if request.param == "pinned" and DEVICE.platform == "cpu":
        pytest.skip("XLA's CPU back end has no pinned memory")
    if request.param == "mapped" and DEVICE.platform == "tpu":
        pytest.skip("needs CUDA")
    if DEVICE.platform == "cpu":
        # The same compiled copies, over ordinary memory.
        monkeypatch.setattr(host_pages, "pinned_memory", jax.sharding.make_single_device_sharding)
        monkeypatch.setattr(host_pages, "MappedMemory", lambda _, *layout: jnp.zeros(*layout))
        monkeypatch.setattr(MappedPages, "_memory", property(lambda _: None, lambda *_: None))
    kind = PinnedPages if request.param == "pinned" else MappedPages
    return lambda *arguments: kind(DEVICE, *arguments)


@pytest.mark.parametrize("name", PIECES)
def test_pages_keep_their_bits_and_snapshots_their_contents(allocate, name):
    pieces, rng = (
        [Piece(shape, np.dtype(dtype)) for dtype, shape in PIECES[name]],
        np.random.default_rng(0),
    )
    first, second = (
        [
            np.frombuffer(bytearray(rng.bytes(4 * p.num_bytes)), p.dtype).reshape(4, *p.shape)
            for p in pieces
        ]
        for _ in range(2)
    )
    pool, order = allocate(10, pieces), np.array([2, 9, 5, 5], np.int32)
    pool.put(np.array([9, 2, 5, 7], np.int32), list(map(jnp.asarray, first)))
    snapshot = pool.snapshot(order)
    staged = pool.stage(scratch := [block.copy() for block in second])
    if DEVICE.platform != "cpu" or isinstance(pool, PlainPages):
        for block in scratch:
            block[:] = 0
    pool.put(np.array([5, 0, 0, 0], np.int32), staged)
    for then, now, a, b in zip(snapshot, pool.get(order), first, second, strict=True):
        assert np.asarray(then).tobytes() == a[[1, 0, 2, 2]].tobytes()
        assert np.asarray(now).tobytes() == a[[1, 0]].tobytes() + b[[0, 0]].tobytes()


@pytest.mark.skipif(DEVICE.platform != "gpu", reason="needs a GPU")
def test_a_gpus_host_pool_takes_no_device_memory_and_gives_its_ram_back():
    process, size = psutil.Process(), 3 << 28
    jnp.zeros(1).block_until_ready()
    on_device = DEVICE.memory_stats()["bytes_in_use"]
    pool = allocate_host_pages(DEVICE, 768, [Piece((1 << 20,), np.dtype("uint8"))])
    pool.put(np.array([767], np.int32), [np.ones((1, 1 << 20), np.uint8)])
    assert np.asarray(pool.get(np.array([767], np.int32))).all()
    assert DEVICE.memory_stats()["bytes_in_use"] - on_device < size / 8
    with_pool = process.memory_info().rss
    del pool
    assert with_pool - process.memory_info().rss == pytest.approx(size, rel=0.1)


def test_without_a_cuda_driver_the_pool_is_a_pinned_array(monkeypatch):
    def no_driver(*arguments):
        raise OSError("libcuda.so.1: cannot open shared object file")

    monkeypatch.setattr(host_pages, "MappedPages", no_driver)
    monkeypatch.setattr(host_pages, "PinnedPages", lambda *arguments: "pinned")
    device = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version="cuda 13"))
    assert allocate_host_pages(device, 2, []) == "pinned"
