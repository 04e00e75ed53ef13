"""Single arrays across the border between JAX and torch."""

import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import torch

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.pools.checks import check_alive, is_traced

_CPU_ALIGNMENT = 64
_GPU_ALIGNMENT = 16

_shared: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakValueDictionary] = (
    weakref.WeakKeyDictionary()
)
"""For torch memory that JAX sees too, the arrays over it, by id."""


def to_torch(
    array: jax.Array, *, shard: jax.Device | None = None, copy: bool = False
) -> torch.Tensor:
    """A tensor over the memory of `array`. torch's current stream waits for JAX to produce it.

    The memory lives as long as either side holds it. After writing to the tensor, read it in JAX
    through `from_torch`. An array must not be donated while the tensor lives, so share a `KVCache`
    with `lease`, which sees to that.

    Args:
        shard: The device whose part to take, of an array that lies on several.
        copy: Return a copy instead. That also works for a whole sharded array, from a TPU, and
            for fp4, which arrives as bytes of two values, the even one in the low half.
    """
    if not isinstance(array, jax.Array) or is_traced(array):
        raise InvalidArgumentError(
            f"to_torch takes a JAX array, outside jit, not {type(array).__name__}."
        )
    check_alive("array", array)
    part = array if shard is None else shard_on(array, shard)
    obstacle = _export_obstacle(part)
    if obstacle and not copy:
        raise UnsupportedError(f"torch cannot share this array: {obstacle}, or pass copy=True.")
    if obstacle:
        return from_numpy(_pack_fp4(np.array(part)))
    tensor = torch.from_dlpack(part)
    _remember(tensor, array)
    return tensor.clone() if copy else tensor


def from_torch(tensor: torch.Tensor, *, copy: bool = False) -> jax.Array:
    """An array over the memory of `tensor`. JAX waits for torch's current stream to produce it.

    The memory lives as long as either side holds it. torch's packed fp4 arrives as uint8.

    Args:
        copy: Return a copy instead. That also works for any strides and alignment, and narrows
            64-bit types as JAX does.
    """
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgumentError(f"from_torch takes a tensor, not {type(tensor).__name__}.")
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided:
        raise UnsupportedError(
            f"JAX takes dense CPU and CUDA tensors, not a {tensor.layout} one on {tensor.device}."
        )
    tensor = tensor.detach()
    if tensor.dtype == torch.float4_e2m1fn_x2:
        tensor = tensor.view(torch.uint8)
    if copy:
        tensor = tensor.to(
            _narrowed(tensor.dtype), copy=True, memory_format=torch.contiguous_format
        )
    if jax_device(tensor.device) is None:
        if copy:
            return from_torch(tensor.cpu())
        raise UnsupportedError(
            f"JAX has no back end for {tensor.device}. Install jax[cuda13], or pass copy=True."
        )
    if obstacle := _import_obstacle(tensor):
        raise UnsupportedError(f"JAX cannot share this tensor: {obstacle}. Pass copy=True.")
    array = _import(tensor)
    _remember(tensor, array)
    return array


def empty_in_both(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, jax.Array]:
    """New memory of torch's, in the type that JAX narrows `dtype` to. The caller orders its uses.

    Unlike memory from `from_torch`, dropping it does not wait for the device.
    """
    with torch.inference_mode(False):
        tensor = torch.empty(shape, dtype=_narrowed(dtype), device=device)
    return tensor, _import(tensor)


def is_shared(arrays: Iterable[jax.Array]) -> bool:
    """Whether a living tensor from `to_torch` or `from_torch` views any of these."""
    return bool(_shared) and any(id(a) in known for a in arrays for known in _shared.values())


def jax_device(device: torch.device) -> jax.Device | None:
    """JAX's name for a device, if it has a back end for it."""
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    try:
        devices = jax.local_devices(backend="gpu")
    except RuntimeError:
        return None
    return next((each for each in devices if each.local_hardware_id == device.index), None)


def wait_for(device: torch.device) -> None:
    """Return when everything queued on the device has run, whichever stream it is on."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)


def torch_dtype(numpy_name: str) -> torch.dtype:
    dtype = getattr(torch, numpy_name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch has no {numpy_name}. Convert to a type that it has.")
    return dtype


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise UnsupportedError(f"JAX has no {dtype}. Convert to a type that it has.") from None


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy` for bf16 and fp8 too."""
    dtype = torch_dtype(array.dtype.name)
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(dtype)


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    return torch_dtype(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)).name)


def _import(tensor: torch.Tensor) -> jax.Array:
    with torch.cuda.device(tensor.device if tensor.is_cuda else -1):
        return jax.dlpack.from_dlpack(tensor, copy=False)


def _remember(tensor: torch.Tensor, array: jax.Array) -> None:
    storage = tensor.untyped_storage()
    if storage not in _shared:
        _shared[storage] = weakref.WeakValueDictionary()
        # Each allocator reuses freed memory at once, knowing only of its own framework's queue.
        weakref.finalize(storage, wait_for, tensor.device).atexit = False
    _shared[storage][id(array)] = array
    for each in _shared[storage].values():
        _forget_host_copy(each)


def _forget_host_copy(array: Any) -> None:
    """An array keeps the host copy that printing it made, and torch may have written since."""
    if not array.is_deleted() and array._npy_value is not None:
        # JAX has no public way to drop it. This points the array at its own buffers again.
        parts = [shard.data for shard in array.addressable_shards]
        array._replace_with(type(array)(array.aval, array.sharding, parts, array.committed))


def shard_on(array: jax.Array, device: jax.Device) -> jax.Array:
    parts = {shard.device: shard.data for shard in array.addressable_shards}
    if device not in parts:
        raise InvalidArgumentError(f"shard must be one of {list(parts)}, not {device!r}.")
    return parts[device]


def platform_obstacle(platform: str) -> str | None:
    if platform == "gpu" and not torch.cuda.is_available():
        return "it is on a GPU, and torch has no CUDA. Install a build that has"
    if platform not in ("cpu", "gpu"):
        return f"it is on a {platform.upper()}. Move it to a CPU or GPU"
    return None


def _export_obstacle(array: jax.Array) -> str | None:
    devices = array.devices()
    if obstacle := platform_obstacle(next(iter(devices)).platform):
        return obstacle
    if len(devices) > 1:
        return f"it lies on {len(devices)} devices. Choose one with shard="
    if array.dtype.name == "float4_e2m1fn":
        return "DLPack has no unpacked fp4. Share it as packed uint8, as fp4 pools hold it"
    torch_dtype(array.dtype.name)
    return None


def _import_obstacle(tensor: torch.Tensor) -> str | None:
    dtype = numpy_dtype(tensor.dtype)
    alignment = _GPU_ALIGNMENT if tensor.is_cuda else _CPU_ALIGNMENT
    if not tensor.is_contiguous():
        return f"shape {tuple(tensor.shape)} with strides {tensor.stride()} is not contiguous"
    if tensor.data_ptr() % alignment:
        return f"its address is no multiple of {alignment}"
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return f"without jax_enable_x64 it would narrow {dtype}"
    return None


def _pack_fp4(array: np.ndarray) -> np.ndarray:
    if array.dtype.name != "float4_e2m1fn":
        return array
    if not array.ndim or array.shape[-1] % 2:
        raise InvalidArgumentError(f"fp4 packs in pairs, so shape {array.shape} must end even.")
    codes = array.view(np.uint8) & 15
    return codes[..., ::2] | codes[..., 1::2] << 4
