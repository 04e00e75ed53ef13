"""The pools' quantised formats in torch, bit for bit. All can be captured in a CUDA graph."""

import torch
from torch import Tensor

from kvjax.planning.formats import FP4_BLOCK, NSA_BLOCK
from kvjax.pools.codecs import E4M3_MAX, num_fp8_blocks

_MIN_FP4_EXPONENT = -33
_BIAS = 127


def quantize(x: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    """Numbers as a pool stores them: for fp8, divided by the scale and saturated."""
    if scale is None or x.dtype == dtype:
        return x.to(dtype)
    limit = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-limit, limit).to(dtype)


def encode_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """`[..., n]` as uint8 codes `[..., n / 2]` and power-of-two scales `[..., n / 16]`."""
    blocks = x.float().unflatten(-1, (-1, FP4_BLOCK))
    amax = blocks.abs().amax(-1)
    fraction, exponent = torch.frexp(amax)
    # ceil(log2(amax / 6)), where 6 is 0.75 * 2**3.
    exponent = torch.where(amax > 0, exponent - 3 + (fraction > 0.75), _MIN_FP4_EXPONENT)
    scale = exponent.clamp(min=_MIN_FP4_EXPONENT) + _BIAS
    size = blocks.abs() * _power_of_two(2 * _BIAS - scale)[..., None]
    # The values are 0.5 apart up to 2, then 1 apart up to 4; the last is 6.
    halves = ((size * 4).floor() + 1).div(2, rounding_mode="floor")
    codes = torch.where(size < 2, halves, (size + 2.5).floor().clamp(max=6) + (size >= 5))
    codes = (codes.nan_to_num(0) + 8 * (blocks < 0)).to(torch.uint8).flatten(-2)
    scale = torch.where(amax.isfinite(), scale, 255)
    return codes[..., ::2] | codes[..., 1::2] << 4, scale.to(torch.uint8)


def decode_fp4(packed: Tensor, scale: Tensor) -> Tensor:
    """The inverse of `encode_fp4`, in bf16."""
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scale.shape, FP4_BLOCK)
    index = (codes & 7).float()
    size = torch.maximum(torch.maximum(index / 2, index - 2), 2 * index - 8)
    values = torch.where(codes >= 8, -size, size) * _power_of_two(scale)[..., None]
    return values.flatten(-2).bfloat16()


def encode_fp8_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """`[..., n]` as e4m3 bytes, and the bytes of a float32 scale for every 128 values."""
    width = x.shape[-1]
    padded = torch.nn.functional.pad(x.float(), (0, num_fp8_blocks(width) * NSA_BLOCK - width))
    amax = padded.unflatten(-1, (-1, NSA_BLOCK)).abs().amax(-1)
    # Dividing by a Python number would multiply by its rounded reciprocal.
    scale = amax / torch.full_like(amax, E4M3_MAX)
    values = x.float() * _per_value(1 / torch.where(scale > 0, scale, 1), width)
    return to_bytes(values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)), to_bytes(scale)


def decode_fp8_blocks(values: Tensor, scale: Tensor) -> Tensor:
    """The inverse of `encode_fp8_blocks`, in float32."""
    scales = _per_value(from_bytes(scale, torch.float32), values.shape[-1])
    return from_bytes(values, torch.float8_e4m3fn).float() * scales


def encode_nsa_row(row: Tensor, rank: int) -> Tensor:
    rope = to_bytes(row[..., rank:].bfloat16())
    return torch.cat([*encode_fp8_blocks(row[..., :rank]), rope], -1)


def decode_nsa_row(data: Tensor, rank: int) -> Tensor:
    latent, scale, rope = data.tensor_split([rank, rank + 4 * num_fp8_blocks(rank)], -1)
    return torch.cat([decode_fp8_blocks(latent, scale), from_bytes(rope, torch.bfloat16)], -1)


def to_bytes(x: Tensor) -> Tensor:
    return x.flatten().contiguous().view(torch.uint8).view(*x.shape[:-1], x.shape[-1] * x.itemsize)


def from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    width = data.shape[-1] // dtype.itemsize
    return data.flatten().clone().view(dtype).view(*data.shape[:-1], width)


def _per_value(per_block: Tensor, width: int) -> Tensor:
    return per_block[..., None].expand(*per_block.shape, NSA_BLOCK).flatten(-2)[..., :width]


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent.int() << 23).view(torch.float32)
