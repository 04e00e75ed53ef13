"""Each kind of host memory, on whatever device can run it."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvjax.tiers import pinned_pages, split_pages
from kvjax.tiers.host_pages import Piece, PlainPages
from kvjax.tiers.mapped_pages import MappedPages
from kvjax.tiers.pinned_pages import PinnedPages
from tests.support.mapped_memory import use_mapped_pages

DEVICE = jax.devices()[0]
PIECES = {
    "whole words": [("bfloat16", (2, 4, 8)), ("float32", (2, 3)), ("float8_e4m3fn", (2, 2))],
    "odd bytes": [("uint8", (3, 5)), ("float32", (1, 2))],
}


@pytest.fixture(params=["plain", "pinned", "mapped"])
def allocate(request, monkeypatch):
    if request.param == "plain":
        return PlainPages
    if request.param == "mapped" and DEVICE.platform == "tpu":
        pytest.skip("needs CUDA")
    use_mapped_pages(monkeypatch)
    if DEVICE.platform == "cpu":
        # XLA's CPU back end has no pinned memory, so NumPy moves the pages.
        def put(pool, pages, block):
            pool = np.array(pool)
            pool[pages] = block
            return pool

        copies = put, lambda pool, pages: np.asarray(pool)[pages]
        monkeypatch.setattr(pinned_pages, "pinned_memory", jax.sharding.make_single_device_sharding)
        monkeypatch.setattr(pinned_pages, "pinned_copies", lambda _: copies)
    kind = PinnedPages if request.param == "pinned" else MappedPages
    return lambda *arguments: kind(DEVICE, *arguments)


@pytest.mark.parametrize("name", PIECES)
def test_pages_keep_their_bits_whether_the_device_or_a_thread_moves_them(allocate, name):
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
    reading = pool.access(order, to_fill=False)
    reading.wait()
    for i, row in enumerate([1, 0, 2, 2]):
        assert [a.tobytes() for a in reading.page(i)] == [b[row].tobytes() for b in first]
    filling = pool.access(np.array([5, 0, 0, 0], np.int32), to_fill=True)
    filling.wait()
    for array, block in zip(filling.page(0), second, strict=True):
        array[...] = block[0]
    filling.stage()
    if DEVICE.platform != "cpu":  # There, staging does not copy.
        following = pool.access(np.array([7, 0, 0, 0], np.int32), to_fill=True)
        following.wait()
        for array in following.page(0):
            array[...] = 0
    filling.land()
    for now, a, b in zip(pool.get(order), first, second, strict=True):
        assert np.asarray(now).tobytes() == a[[1, 0]].tobytes() + b[[0, 0]].tobytes()


def test_without_a_cuda_driver_the_pool_is_a_pinned_array(monkeypatch):
    def no_driver(*arguments):
        raise OSError("libcuda.so.1: cannot open shared object file")

    monkeypatch.setattr(split_pages, "MappedPages", no_driver)
    monkeypatch.setattr(split_pages, "PinnedPages", lambda *arguments: "pinned")
    device = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version="cuda 13"))
    assert split_pages.allocate_host_pages(device, 2, []) == "pinned"
