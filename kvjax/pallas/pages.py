"""A pool's key and value arrays, and the five ways in which they can be laid out."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import check_shape
from kvjax.pallas.padding import LANES, pad_axis, round_up
from kvjax.pallas.pytrees import pytree
from kvjax.pallas.rows import Rows

Layout = Literal["split", "joined", "latent", "packed", "packed_latent"]

_NUMBER_TYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


def quantize(values: Array, dtype: Any, scale: Array | None = None) -> Array:
    """`values / scale` as `dtype`. fp8 saturates, where a plain cast would give NaN or infinity.

    `scale` is a scalar, or has a number for each head of `values [T, H, D]`.
    """
    if scale is not None:
        values = values.astype(jnp.float32) / (scale[None, :, None] if np.ndim(scale) else scale)
    if np.dtype(dtype).itemsize == 1 and values.dtype != dtype:
        limit = float(jnp.finfo(dtype).max)
        values = jnp.clip(values.astype(jnp.float32), -limit, limit)
    return values.astype(dtype)


@pytree
@dataclasses.dataclass(frozen=True)
class KVPages:
    """`N` pages of `P` tokens' keys and values. Build one with a class method.

    Layouts, where `pack` elements fill 32 bits:
        split: keys `[N, P, H, D]` and values `[N, P, H, Dv]`.
        joined: `[N, P, H, D + Dv]`, each head's key and then its value, as vLLM keeps them.
        latent: MLA's `[N, P, 1, D]`. A row is the key, and its first `Dv` columns the value.
        packed: `[N, P, ceil(2H / pack), pack, W]`, for TPU. A token's rows are K0, V0, K1, V1...,
            padded to `W`, a multiple of 128. Heads of up to 64 have one row each, `[K | V]`.
        packed_latent: `[N, ceil(P / pack), pack, W]`, MLA for TPU.

    The buffers hold `dtype` itself, or unsigned integers with the same bits.
    """

    buffers: tuple[Array, ...]
    layout: Layout = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    page_size: int = dataclasses.field(metadata={"static": True})
    num_kv_heads: int = dataclasses.field(metadata={"static": True})
    head_dim: int = dataclasses.field(metadata={"static": True})
    v_head_dim: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def split(cls, k: Array, v: Array, *, dtype: Any = None) -> "KVPages":
        check_shape("k", k, (None,) * 4)
        check_shape("v", v, (*k.shape[:3], None))
        if k.dtype != v.dtype:
            raise InvalidArgumentError(f"k is {k.dtype} but v is {v.dtype}; they must agree.")
        _, page_size, heads, dim = k.shape
        return cls((k, v), "split", _number_type(k, dtype), page_size, heads, dim, v.shape[3])

    @classmethod
    def joined(cls, kv: Array, *, v_head_dim: int, dtype: Any = None) -> "KVPages":
        check_shape("kv", kv, (None,) * 4)
        _, page_size, heads, width = kv.shape
        if not 0 < v_head_dim < width:
            raise InvalidArgumentError(
                f"v_head_dim must lie in [1, {width - 1}], to leave a key room, not {v_head_dim}."
            )
        dtype = _number_type(kv, dtype)
        return cls((kv,), "joined", dtype, page_size, heads, width - v_head_dim, v_head_dim)

    @classmethod
    def latent(cls, kv: Array, *, v_head_dim: int, dtype: Any = None) -> "KVPages":
        check_shape("kv", kv, (None, None, 1, None))
        _, page_size, _, dim = kv.shape
        _check_latent(dim, v_head_dim)
        return cls((kv,), "latent", _number_type(kv, dtype), page_size, 1, dim, v_head_dim)

    @classmethod
    def packed(
        cls, kv: Array, *, num_kv_heads: int, head_dim: int, v_head_dim: int, dtype: Any = None
    ) -> "KVPages":
        check_shape("kv", kv, (None,) * 5)
        dtype = _number_type(kv, dtype)
        pages = cls((kv,), "packed", dtype, kv.shape[1], num_kv_heads, head_dim, v_head_dim)
        width = max(pages.head_width, LANES)
        rows = 2 * num_kv_heads * pages.head_width // width
        check_shape("kv", kv, (None, None, -(-rows // pages.pack), pages.pack, width))
        return pages

    @classmethod
    def packed_latent(
        cls, kv: Array, *, page_size: int, head_dim: int, v_head_dim: int, dtype: Any = None
    ) -> "KVPages":
        _check_latent(head_dim, v_head_dim)
        dtype = _number_type(kv, dtype)
        pages = cls((kv,), "packed_latent", dtype, page_size, 1, head_dim, v_head_dim)
        words = -(-page_size // pages.pack)
        check_shape("kv", kv, (None, words, pages.pack, round_up(head_dim, LANES)))
        return pages

    @property
    def num_pages(self) -> int:
        return self.buffers[0].shape[0]

    @property
    def is_latent(self) -> bool:
        return self.layout in ("latent", "packed_latent")

    @property
    def holds_bits(self) -> bool:
        """Whether the buffers are unsigned integers that stand for numbers of `dtype`."""
        return self.buffers[0].dtype != self.dtype

    @property
    def pack(self) -> int:
        """How many elements fill 32 bits."""
        return 4 // self.dtype.itemsize

    @property
    def head_width(self) -> int:
        """The columns that one key, or one value, takes in the packed layout."""
        widest = max(self.head_dim, self.v_head_dim)
        return LANES // 2 if widest <= LANES // 2 else round_up(widest, LANES)

    def with_buffers(self, *buffers: Array) -> "KVPages":
        return dataclasses.replace(self, buffers=buffers)

    def locate(self, slots: Array) -> tuple[Array, ...]:
        """The index of `slots` in each buffer."""
        page, offset = jnp.divmod(slots, self.page_size)
        if self.layout == "packed_latent":
            return (page, *jnp.divmod(offset, self.pack))
        return page, offset

    def encode(
        self, k: Array, v: Array | None, k_scale: Array | None, v_scale: Array | None
    ) -> tuple[Array, ...]:
        """Turn `k [T, H, D]` and `v [T, H, Dv]` into what each buffer holds for those tokens."""
        stored = self.buffers[0]
        parts = [
            lax.bitcast_convert_type(quantize(part, self.dtype, scale), stored.dtype)
            for part, scale in ((k, k_scale), (v, v_scale))
            if part is not None
        ]
        if self.layout == "packed_latent":
            return (pad_axis(parts[0][:, 0], 1, stored.shape[-1]),)
        if self.layout == "packed":
            rows = jnp.concatenate([pad_axis(part, 2, self.head_width) for part in parts], axis=2)
            rows = pad_axis(rows.reshape(len(k), -1), 1, int(np.prod(stored.shape[2:])))
            return (rows.reshape(len(k), *stored.shape[2:]),)
        return (jnp.concatenate(parts, axis=2),) if self.layout == "joined" else tuple(parts)

    def read(self, slots: Array) -> tuple[Array, Array]:
        """Keys `[*slots.shape, H, D]` and values in `dtype`, without their scales applied."""
        index = self.locate(slots)
        return self._decode([Rows().take(buffer, index) for buffer in self.buffers])

    def read_pages(self, page_ids: Array) -> tuple[Array, Array]:
        """Keys `[*page_ids.shape, P, H, D]` and values, likewise."""
        parts = [Rows().take(buffer, (page_ids,)) for buffer in self.buffers]
        if self.layout == "packed_latent":
            rows = parts[0].reshape(*page_ids.shape, -1, parts[0].shape[-1])
            parts = [rows[..., : self.page_size, :]]
        return self._decode(parts)

    def _decode(self, parts: list[Array]) -> tuple[Array, Array]:
        k, v = parts[0], parts[-1]
        if self.layout == "packed_latent":
            k = v = k[..., None, :]
        elif self.layout == "joined":
            v = k[..., self.head_dim :]
        elif self.layout == "packed":
            rows = k.reshape(*k.shape[:-3], -1, 2 * self.head_width)[..., : self.num_kv_heads, :]
            k, v = rows, rows[..., self.head_width :]
        return (
            lax.bitcast_convert_type(k[..., : self.head_dim], self.dtype),
            lax.bitcast_convert_type(v[..., : self.v_head_dim], self.dtype),
        )


def check_pages(pages: Any) -> None:
    if not isinstance(pages, KVPages):
        raise InvalidArgumentError(
            f"pages must be a KVPages, not {type(pages).__name__}. Wrap plain arrays with "
            "KVPages.split(k, v)."
        )


def unsupported_on_tpu(pages: KVPages) -> str | None:
    """Why the TPU kernels cannot use these pages, or None."""
    if pages.layout not in ("packed", "packed_latent"):
        return "the pool does not have the TPU layout (plan it for a TPU platform)"
    if pages.buffers[0].dtype == jnp.float16:
        return "TPUs have no float16 (use bf16)"
    return None


def _number_type(buffer: Array, dtype: Any) -> np.dtype:
    stored = np.dtype(buffer.dtype)
    number = stored if dtype is None else np.dtype(dtype)
    if number.name not in _NUMBER_TYPES:
        raise InvalidArgumentError(
            f"Pages hold one of {', '.join(_NUMBER_TYPES)}, not {number}. For buffers of "
            "unsigned integers, pass the type that their bits stand for as dtype."
        )
    if stored not in (number, np.dtype(f"uint{8 * number.itemsize}")):
        raise InvalidArgumentError(f"A {stored} buffer cannot hold {number} numbers.")
    return number


def _check_latent(head_dim: int, v_head_dim: int) -> None:
    if not 0 < v_head_dim <= head_dim:
        raise InvalidArgumentError(
            f"v_head_dim must lie in [1, {head_dim}], the latent row's width, not {v_head_dim}."
        )
