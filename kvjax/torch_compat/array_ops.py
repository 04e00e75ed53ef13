"""torch's array functions, as number formats use them. All can be captured in a CUDA graph."""

import torch
from torch import Tensor

from kvjax.planning.number_formats.base import ArrayOps
from kvjax.torch_compat.dlpack import torch_dtype

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class _TorchOps(ArrayOps):
    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(torch_dtype(dtype))

    def view(self, x: Tensor, dtype: str) -> Tensor:
        wanted = torch_dtype(dtype)
        if wanted.itemsize == x.itemsize:
            return x.view(wanted)
        # torch changes the size of elements only in contiguous, aligned memory.
        flat = x.flatten().clone(memory_format=torch.contiguous_format)
        return flat.view(wanted).view(*x.shape[:-1], x.shape[-1] * x.itemsize // wanted.itemsize)

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        return a / b


TORCH_OPS = _TorchOps(torch)


def to_bytes(x: Tensor) -> Tensor:
    """`[..., n]` of any type as uint8 `[..., n * itemsize]`."""
    return TORCH_OPS.view(x, "uint8")


def bits(tensor: Tensor) -> Tensor:
    """The same memory in a type that all of torch's indexing kernels take."""
    return tensor.view(_BITS[tensor.itemsize])
