"""Checks of the tensors that a caller passes."""

from typing import Any

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError


def check_ids(name: str, ids: Any, end: int, device: torch.device) -> Tensor:
    """Slots or pages as int64, with padding sent to the reserved page.

    Ids on a GPU are not read back. There, torch's indexing checks their range.
    """
    try:
        tensor = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{name} must be a tensor of integers.") from error
    if tensor.dtype not in (torch.int32, torch.int64) and tensor.numel():
        raise InvalidArgumentError(f"{name} must be int32 or int64, not {tensor.dtype}.")
    if tensor.is_cpu and tensor.numel() and (highest := int(tensor.max())) >= end:
        raise InvalidArgumentError(f"{name} holds {highest}, and the last there is is {end - 1}.")
    return tensor.to(device, torch.int64).clamp(min=0)


def check_rows(name: str, x: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        given = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InvalidArgumentError(f"{name} must be a floating-point tensor, not {given}.")
    if x.shape != shape or x.device != device:
        raise InvalidArgumentError(
            f"{name} must be {list(shape)} on {device}, not {list(x.shape)} on {x.device}."
        )
    return x.detach()
