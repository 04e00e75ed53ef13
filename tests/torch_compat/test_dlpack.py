import gc
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kvjax import InvalidArgumentError, UnsupportedError
from kvjax.torch_compat import from_torch, to_torch
from tests.support.torch_caches import DEVICE, on_host, random

DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "uint8", "uint16"]
VALUES = np.arange(8).reshape(2, 4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pool_dtype_crosses_both_ways_without_a_copy(dtype):
    array = jnp.copy(VALUES.astype(dtype))
    tensor = to_torch(array)
    back = from_torch(tensor)
    assert (tensor.dtype, back.dtype) == (getattr(torch, dtype), np.dtype(dtype))
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == back.unsafe_buffer_pointer()
    assert np.array_equal(on_host(tensor), VALUES)


def test_fp4_crosses_as_packed_bytes():
    packed = torch.arange(8, dtype=torch.uint8, device=DEVICE)
    array = from_torch(packed.view(torch.float4_e2m1fn_x2))
    assert (array.dtype, array.unsafe_buffer_pointer()) == (np.uint8, packed.data_ptr())
    values = np.array([6, 0.5, -1, 3], ml_dtypes.float4_e2m1fn)
    unpacked = jax.device_put(values, jax.devices("cpu")[0])
    with pytest.raises(UnsupportedError, match="packed uint8"):
        to_torch(unpacked)
    assert to_torch(unpacked, copy=True).tolist() == [0x17, 0x5A]


def test_memory_lives_as_long_as_either_side_holds_it():
    tensor = to_torch(array := jnp.ones(2**16))
    array.delete()
    array = from_torch(source := torch.ones(2**16, device=DEVICE))
    storage = weakref.ref(source.untyped_storage())
    del source
    others = [(jnp.zeros(2**16), torch.zeros(2**16, device=DEVICE)) for _ in range(4)]
    assert tensor.sum() == np.asarray(array + 0).sum() == 2**16
    assert storage() is not None
    del array, others
    for _ in range(20):  # JAX lets go from another thread, once its queue has moved on.
        if storage() is not None:
            jnp.zeros(2).block_until_ready()
            gc.collect()
    assert storage() is None


def sharded(values):
    mesh = Mesh(jax.devices("cpu")[:2], ("x",))
    return jax.device_put(values.astype(np.float32), NamedSharding(mesh, PartitionSpec("x")))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_array_that_was_printed_shows_what_torch_then_wrote(is_sharded):
    """Printing leaves a host copy behind: on a GPU always, and on CPU for a sharded array."""
    array = sharded(VALUES) if is_sharded else jnp.asarray(VALUES) + 0.0
    assert "99" not in repr(array)
    tensor = to_torch(array, shard=array.addressable_shards[0].device if is_sharded else None)
    for value in (99, 77):
        tensor[0, 0] = value
        back = from_torch(tensor)
        for reader in (array, back):
            assert str(value) in repr(reader)
            assert np.asarray(reader)[0, 0] == np.asarray(reader + 0)[0, 0] == value


def test_a_sharded_array_is_shared_shard_by_shard_or_copied():
    array = sharded(VALUES)
    with pytest.raises(UnsupportedError, match="2 devices"):
        to_torch(array)
    assert to_torch(array, copy=True).tolist() == VALUES.tolist()
    for shard in array.addressable_shards:
        assert to_torch(array, shard=shard.device).data_ptr() == shard.data.unsafe_buffer_pointer()
    with pytest.raises(InvalidArgumentError, match="shard must be one of"):
        to_torch(array, shard=jax.devices("cpu")[2])


def test_an_array_on_a_tpu_is_only_copied(monkeypatch):
    array = jnp.arange(4, dtype=jnp.bfloat16)
    tpu = type("Device", (), {"platform": "tpu"})()
    monkeypatch.setattr(type(array), "devices", lambda _: {tpu})
    with pytest.raises(UnsupportedError, match="on a TPU"):
        to_torch(array)
    assert to_torch(array, copy=True).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: random(4, 6)[:, ::2], "not contiguous"),
        (lambda: random(4, 6).T, "not contiguous"),
        (lambda: random(1).expand(5), "not contiguous"),
        (lambda: random(9)[1:], "address"),
        (lambda: torch.arange(4, device=DEVICE), "narrow int64"),
    ],
)
def test_what_cannot_be_shared_is_copied_only_when_asked(make, reason):
    tensor = make()
    with pytest.raises(UnsupportedError, match=reason):
        from_torch(tensor)
    assert np.asarray(from_torch(tensor, copy=True)).tolist() == tensor.tolist()


def test_a_copy_is_a_copy_even_where_sharing_would_work():
    array, tensor = jnp.ones(4), torch.ones(4, device=DEVICE, requires_grad=True)
    assert to_torch(array, copy=True).data_ptr() != array.unsafe_buffer_pointer()
    assert from_torch(tensor, copy=True).unsafe_buffer_pointer() != tensor.data_ptr()


def test_bad_arguments_are_named():
    with pytest.raises(InvalidArgumentError, match="not ndarray"):
        to_torch(VALUES)
    with pytest.raises(InvalidArgumentError, match="outside jit"):
        jax.eval_shape(to_torch, VALUES)
    with pytest.raises(InvalidArgumentError, match="not ndarray"):
        from_torch(VALUES)
    with pytest.raises(UnsupportedError, match="on meta"):
        from_torch(torch.empty(2, device="meta"))
    (array := jnp.ones(2)).delete()
    with pytest.raises(InvalidArgumentError, match="donated"):
        to_torch(array)


def test_without_torch_the_bridge_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; import kvjax; import kvjax.torch_compat"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.strip().endswith("needs torch: pip install torch")
