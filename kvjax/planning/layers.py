"""What one layer of a model stores (its format) and for how long (its retention)."""

import dataclasses
import math
import numbers
from typing import Literal, TypeVar

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.dtypes import UNQUANTIZED, canonical_dtype
from kvjax.planning.limits import MAX_CONTEXT_LEN, MAX_INDEX, MAX_WIDTH, check_int

Length = TypeVar("Length", int, np.ndarray)


def check_fields(instance: object, low: int, high: int, *names: str) -> None:
    """Check integer fields of a frozen dataclass, and store them as Python ints."""
    for name in names:
        object.__setattr__(instance, name, check_int(name, getattr(instance, name), low, high))


@dataclasses.dataclass(frozen=True)
class Retention:
    """Which of a sequence's tokens a layer still needs.

    `full` needs all, `window` the last `num_tokens` (the query's own included), `chunked` those
    since the last multiple of `num_tokens`. `state` needs one recurrent state, taken at exactly
    the current length. `encoder` needs the whole encoder output and none of the decoder's tokens.
    """

    kind: Literal["full", "window", "chunked", "state", "encoder"] = "full"
    num_tokens: int = 0

    def __post_init__(self) -> None:
        if self.kind not in ("full", "window", "chunked", "state", "encoder"):
            raise InvalidArgumentError(
                f"A retention is full, window, chunked, state or encoder, not {self.kind!r}."
            )
        low, high = (1, MAX_CONTEXT_LEN) if self.is_local else (0, 0)
        check_fields(self, low, high, "num_tokens")

    @property
    def is_local(self) -> bool:
        """Whether old tokens are dropped as the sequence grows."""
        return self.kind in ("window", "chunked")

    def first_needed(self, length: Length) -> Length:
        """The first position that the token at position `length` attends to."""
        if self.kind == "window":
            start = length - (self.num_tokens - 1)
            return start * (start > 0)
        if self.kind == "chunked":
            return length - length % self.num_tokens
        return length * 0


@dataclasses.dataclass(frozen=True)
class MHA:
    """Keys and values per head. `heavy_channel_num` adds double sparsity's labels."""

    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    heavy_channel_num: int = 0

    def __post_init__(self) -> None:
        check_fields(self, 1, MAX_WIDTH, "num_kv_heads", "head_dim", "v_head_dim")
        check_fields(self, 0, self.head_dim, "heavy_channel_num")


@dataclasses.dataclass(frozen=True)
class MLA:
    """One latent row per token. `index_head_dim` adds NSA's index keys."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    index_head_dim: int = 0
    index_topk: int = 0
    packed_rows: bool = True
    """Whether NSA in fp8 keeps a scale per 128 latent values and bf16 rope, or plain fp8 rows."""
    fp8_index: bool = True
    """Whether index keys are fp8 with a scale per 128 values, or unquantised."""

    def __post_init__(self) -> None:
        check_fields(self, 1, MAX_WIDTH, "kv_lora_rank")
        check_fields(self, 0, MAX_WIDTH, "qk_rope_head_dim", "index_head_dim")
        check_fields(self, 0, MAX_CONTEXT_LEN, "index_topk")


@dataclasses.dataclass(frozen=True)
class StateTensor:
    """One tensor of a recurrent layer's state, for one sequence."""

    shape: tuple[int, ...]
    dtype: str
    """float32, float16, bf16, or "auto": the kv dtype unless that is quantised, and then bf16."""
    shard_axis: int | None = None
    """The axis that tensor parallelism splits."""
    num_groups: int = 0
    group_width: int = 0
    """Mamba2's B and C take `num_groups * group_width` places of that axis. Like KV heads, groups
    are replicated where they are fewer than the devices."""

    def __post_init__(self) -> None:
        shape = tuple(check_int("A state's axis", size, 1, MAX_INDEX) for size in self.shape)
        object.__setattr__(self, "shape", shape)
        check_fields(self, 0, MAX_INDEX, "num_groups", "group_width")
        if self.shard_axis is not None:
            check_fields(self, 0, len(shape) - 1, "shard_axis")
        if self.dtype != "auto":
            object.__setattr__(self, "dtype", canonical_dtype(self.dtype, "A state's dtype"))
            if self.dtype not in UNQUANTIZED:
                raise InvalidArgumentError(
                    f"Recurrent state is kept in float32, float16 or bf16, not {self.dtype}."
                )


@dataclasses.dataclass(frozen=True)
class RecurrentState:
    """The convolution windows and the temporal state of a linear-attention or Mamba layer."""

    conv: tuple[StateTensor, ...]
    temporal: StateTensor | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "conv", tuple(self.conv))
        if not self.tensors or not all(isinstance(t, StateTensor) for t in self.tensors.values()):
            raise InvalidArgumentError("A recurrent state consists of one StateTensor or more.")

    @property
    def tensors(self) -> dict[str, StateTensor]:
        """The tensors by the names of their buffers."""
        named = {f"conv{index}": tensor for index, tensor in enumerate(self.conv)}
        return named if self.temporal is None else {**named, "temporal": self.temporal}


Format = MHA | MLA | RecurrentState


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """One layer. With every field at its default, it stores nothing."""

    attention: MHA | MLA | None = None
    retention: Retention = Retention()
    state: RecurrentState | None = None
    cross_attention: MHA | None = None
    shares_kv_with: int | None = None
    """The earlier layer whose keys and values this one reads. It stores none of its own."""
    bidirectional_images: bool = False
    """Whether each token of an image also attends to the later tokens of that image. A window
    still limits how far back it looks."""
    softmax_scale: float | None = None
    """What `attend` multiplies the scores by. `from_hf` gives it for MLA, where it does not follow
    from the width of what is stored."""

    def __post_init__(self) -> None:
        for name, kinds in _FIELD_TYPES.items():
            value = getattr(self, name)
            if not isinstance(value, kinds):
                expected = " or ".join(kind.__name__ for kind in kinds)
                raise InvalidArgumentError(f"A layer's {name} is {expected}, not {value!r}.")
        if self.retention.kind in ("state", "encoder"):
            raise InvalidArgumentError(
                "A layer's retention is full, window or chunked. For recurrent state or encoder "
                "output, give `state` or `cross_attention`."
            )
        if (scale := self.softmax_scale) is not None:
            if not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
                raise InvalidArgumentError(f"softmax_scale is a positive number, not {scale!r}.")
            object.__setattr__(self, "softmax_scale", float(scale))


_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "attention": (MHA, MLA, type(None)),
    "retention": (Retention,),
    "state": (RecurrentState, type(None)),
    "cross_attention": (MHA, type(None)),
    "bidirectional_images": (bool,),
}
