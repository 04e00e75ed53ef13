"""Where a token's bytes lie in torch views of a pool, and what numbers they stand for."""

from typing import Any

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError
from kvjax.planning.dtypes import NUMPY_NAMES, UNQUANTIZED
from kvjax.planning.layers import MHA, MLA, RecurrentState
from kvjax.planning.layout import Buffer, PoolLayout
from kvjax.pools.storage import is_coded
from kvjax.torch_compat import codecs
from kvjax.torch_compat.dlpack import torch_dtype

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def element_type(layout: PoolLayout, buffer: Buffer) -> torch.dtype:
    """What a buffer's elements mean: CPU pools store bf16 and fp8 as integers."""
    shape, name = layout.format, layout.kv_dtype
    if isinstance(shape, RecurrentState):
        name = shape.tensors[buffer.name].dtype
    elif isinstance(shape, MLA) and buffer.name == "index":
        if shape.fp8_index:
            return torch.uint8
        name = name if name in UNQUANTIZED else "bf16"
    elif is_coded(layout):
        return torch.uint8
    return torch_dtype(NUMPY_NAMES[name])


def bits(tensor: Tensor) -> Tensor:
    """The same memory in a type that all of torch's indexing kernels take."""
    return tensor.view(_BITS[tensor.itemsize])


def token_parts(layout: PoolLayout, name: str, pages: Tensor) -> list[Tensor]:
    """Views `[..., pages, page_size, ...]` that together hold all that `pages` has of a token."""
    shape = layout.format
    if not (name == "index" and isinstance(shape, MLA) and shape.fp8_index):
        return [pages]
    parts = pages.tensor_split([layout.page_size * shape.index_head_dim], -1)
    return [part.unflatten(-1, (layout.page_size, -1)) for part in parts]


def row_shapes(layout: PoolLayout) -> dict[str, tuple[int, ...]]:
    """What a write takes for each token."""
    shape = layout.format
    if isinstance(shape, MHA):
        widths = {"k": shape.head_dim, "v": shape.v_head_dim, "label": shape.heavy_channel_num}
        return {name: (shape.num_kv_heads, width) for name, width in widths.items() if width}
    assert isinstance(shape, MLA)
    index = {"index": (shape.index_head_dim,)} if shape.index_head_dim else {}
    return {"kv": (1, shape.kv_lora_rank + shape.qk_rope_head_dim), **index}


def encode(layout: PoolLayout, name: str, x: Tensor, scale: Tensor | None) -> list[Tensor]:
    """The rows of each of the token parts of `buffers_of(layout, name)`."""
    shape = layout.format
    if name == "index":
        assert isinstance(shape, MLA)
        if shape.fp8_index:
            return list(codecs.encode_fp8_blocks(x))
        return [x[:, None].to(element_type(layout, layout.buffers[-1]))]
    if layout.kv_dtype == "fp4":
        return list(codecs.encode_fp4(x))
    if isinstance(shape, MLA) and is_coded(layout):
        return [codecs.encode_nsa_row(x, shape.kv_lora_rank)]
    return [codecs.quantize(x, element_type(layout, layout.buffers[0]), scale)]


def decode(layout: PoolLayout, name: str, parts: list[Tensor], scale: Tensor | None) -> Tensor:
    """The inverse of `encode`."""
    shape = layout.format
    if name == "index":
        return codecs.decode_fp8_blocks(*parts) if len(parts) > 1 else parts[0].squeeze(-2)
    if layout.kv_dtype == "fp4":
        return codecs.decode_fp4(*parts)
    if isinstance(shape, MLA) and is_coded(layout):
        return codecs.decode_nsa_row(parts[0], shape.kv_lora_rank)
    return parts[0] if scale is None else parts[0].float() * scale


def buffers_of(layout: PoolLayout, name: str) -> list[str]:
    return [name, f"{name}_scale"] if layout.kv_dtype == "fp4" else [name]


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
