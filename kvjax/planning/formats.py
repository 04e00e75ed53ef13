"""Formats: what a layer stores for each token, or for each sequence, whatever the platform."""

import abc
import dataclasses
from typing import ClassVar, Self

from kvjax.errors import InvalidArgumentError, PlanError, UnsupportedError
from kvjax.planning.dtypes import NUMBER_FORMATS, UNQUANTIZED, canonical_dtype
from kvjax.planning.fields import Field, Heads
from kvjax.planning.limits import MAX_CONTEXT_LEN, MAX_INDEX, MAX_WIDTH, check_int
from kvjax.planning.number_formats.base import NumberFormat
from kvjax.planning.number_formats.floats import BF16, FP8_E4M3
from kvjax.planning.number_formats.fp8_blocks import FP8IndexKey, FP8LatentRow
from kvjax.planning.number_formats.fp8_powers import FP8PowerRow


def check_fields(instance: object, low: int, high: int, *names: str) -> None:
    """Check integer fields of a frozen dataclass, and store them as Python ints."""
    for name in names:
        object.__setattr__(instance, name, check_int(name, getattr(instance, name), low, high))


class Format(abc.ABC):
    """Lists a layer's fields. Buffers, bytes, writes and reads all follow from that list."""

    is_state: ClassVar[bool] = False
    """Whether a slot belongs to a whole sequence, and not to one token."""
    is_kv: ClassVar[bool] = True
    """Whether it counts towards `Plan.bytes_per_token`."""

    @abc.abstractmethod
    def fields(self, number: NumberFormat) -> tuple[Field, ...]:
        """What is stored when the kv dtype is `number`. Keys and values come first."""

    @abc.abstractmethod
    def shard(self, tp: int) -> Self:
        """What each of `tp` tensor-parallel devices holds."""

    @property
    def heads(self) -> Heads | None:
        """Where attention finds its keys and values, if the format has any."""
        return None

    @property
    def default_top_k(self) -> int | None:
        """How many keys sparse attention chooses, if the model says."""
        return None

    def describe(self) -> list[str]:
        """A few words for the table of `kvjax plan`."""
        return []

    def with_options(
        self, *, heavy_channel_num: int, packed_rows: bool | None, fp8_index: bool | None
    ) -> Self:
        """Apply those of `plan`'s options that choose between ways to store the same layer."""
        return self


@dataclasses.dataclass(frozen=True)
class MHA(Format):
    """Keys and values per head. `heavy_channel_num` adds double sparsity's labels."""

    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    heavy_channel_num: int = 0

    def __post_init__(self) -> None:
        check_fields(self, 1, MAX_WIDTH, "num_kv_heads", "head_dim", "v_head_dim")
        check_fields(self, 0, self.head_dim, "heavy_channel_num")

    def fields(self, number: NumberFormat) -> tuple[Field, ...]:
        count = self.num_kv_heads
        k = Field("k", (count, self.head_dim), number, shard_axis=0)
        v = Field("v", (count, self.v_head_dim), number, shard_axis=0, scale_column=1)
        if not self.heavy_channel_num:
            return k, v
        if "label" in number.unsupported_fields:
            raise UnsupportedError(
                f"Double sparsity does not work in {number.name}. Use fp8 or bf16."
            )
        return k, v, Field("label", (count, self.heavy_channel_num), number, shard_axis=0)

    def shard(self, tp: int) -> Self:
        return dataclasses.replace(self, num_kv_heads=_share(self.num_kv_heads, tp, "KV heads"))

    @property
    def heads(self) -> Heads:
        return Heads(self.num_kv_heads, self.head_dim, self.v_head_dim, "k", "v")

    def describe(self) -> list[str]:
        sizes = f"{self.num_kv_heads} x ({self.head_dim} + {self.v_head_dim})"
        return [sizes, "labels"] if self.heavy_channel_num else [sizes]

    def with_options(
        self, *, heavy_channel_num: int, packed_rows: bool | None, fp8_index: bool | None
    ) -> Self:
        channels = heavy_channel_num or self.heavy_channel_num
        return dataclasses.replace(self, heavy_channel_num=channels)


@dataclasses.dataclass(frozen=True)
class MLA(Format):
    """One latent row per token. `index_head_dim` adds NSA's index keys."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    index_head_dim: int = 0
    index_topk: int = 0
    packed_rows: bool = True
    """Whether NSA in fp8 keeps a scale per 128 latent values and bf16 rope, or plain fp8 rows."""
    fp8_index: bool = True
    """Whether index keys are fp8 with a scale per 128 values, or unquantised."""
    rope_in_value: bool = False
    """Whether the whole row is the value, as in DeepSeek-V4, whose packed row is another."""

    def __post_init__(self) -> None:
        check_fields(self, 1, MAX_WIDTH, "kv_lora_rank")
        check_fields(self, 0, MAX_WIDTH, "qk_rope_head_dim", "index_head_dim")
        check_fields(self, 0, MAX_CONTEXT_LEN, "index_topk")

    def fields(self, number: NumberFormat) -> tuple[Field, ...]:
        row, rows = (1, self.heads.key_dim), number
        if self.packed_rows and number == FP8_E4M3:
            if self.rope_in_value:
                rows = FP8PowerRow(self.kv_lora_rank)
            elif self.index_head_dim:
                rows = FP8LatentRow(self.kv_lora_rank)
        if not self.index_head_dim:
            return (Field("kv", row, rows),)
        if "index" in number.unsupported_fields:
            raise UnsupportedError(
                f"Sparse attention with index keys (NSA) does not work in {number.name}. "
                "Use bf16 or fp8_e4m3."
            )
        keys = index_number(number, self.fp8_index)
        return Field("kv", row, rows), Field("index", (self.index_head_dim,), keys)

    def shard(self, tp: int) -> Self:
        """Every query head reads the one row, so every device holds it whole."""
        return self

    @property
    def heads(self) -> Heads:
        width = self.kv_lora_rank + self.qk_rope_head_dim
        return Heads(1, width, width if self.rope_in_value else self.kv_lora_rank, "kv", "kv")

    @property
    def default_top_k(self) -> int | None:
        return self.index_topk or None

    def describe(self) -> list[str]:
        sizes = f"latent {self.kv_lora_rank} + {self.qk_rope_head_dim}"
        return [sizes, "index keys"] if self.index_head_dim else [sizes]

    def with_options(
        self, *, heavy_channel_num: int, packed_rows: bool | None, fp8_index: bool | None
    ) -> Self:
        if heavy_channel_num:
            raise UnsupportedError("Double sparsity (heavy_channel_num) does not work with MLA.")
        return dataclasses.replace(
            self,
            packed_rows=self.packed_rows if packed_rows is None else packed_rows,
            fp8_index=self.fp8_index if fp8_index is None else fp8_index,
        )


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
class RecurrentState(Format):
    """The convolution windows and the temporal state of a linear-attention or Mamba layer."""

    conv: tuple[StateTensor, ...]
    temporal: StateTensor | None

    is_state = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "conv", tuple(self.conv))
        if not self.tensors or not all(isinstance(t, StateTensor) for t in self.tensors.values()):
            raise InvalidArgumentError("A recurrent state consists of one StateTensor or more.")

    @property
    def tensors(self) -> dict[str, StateTensor]:
        """The tensors by the names of their buffers."""
        named = {f"conv{index}": tensor for index, tensor in enumerate(self.conv)}
        return named if self.temporal is None else {**named, "temporal": self.temporal}

    def fields(self, number: NumberFormat) -> tuple[Field, ...]:
        formats = {**NUMBER_FORMATS, "auto": _unquantized(number)}
        return tuple(
            Field(name, tensor.shape, formats[tensor.dtype], tensor.shard_axis)
            for name, tensor in self.tensors.items()
        )

    def shard(self, tp: int) -> Self:
        conv = tuple(_shard_tensor(tensor, tp) for tensor in self.conv)
        temporal = self.temporal and _shard_tensor(self.temporal, tp)
        return dataclasses.replace(self, conv=conv, temporal=temporal)


def index_number(number: NumberFormat, is_fp8: bool) -> NumberFormat:
    """The format of index keys, when the kv dtype is `number`."""
    return FP8IndexKey() if is_fp8 else _unquantized(number)


def _unquantized(number: NumberFormat) -> NumberFormat:
    return BF16 if number.is_quantized else number


def _share(count: int, tp: int, what: str) -> int:
    """One device's heads or groups. Where they are fewer than the devices, they are replicated."""
    if count % tp and tp % count:
        raise PlanError(
            f"{count} {what} cannot be split over tp={tp} devices. Choose a tp that divides "
            f"{count} or is a multiple of it."
        )
    return max(1, count // tp)


def _shard_tensor(tensor: StateTensor, tp: int) -> StateTensor:
    axis = tensor.shard_axis
    if axis is None:
        return tensor
    by_head = tensor.shape[axis] - tensor.num_groups * tensor.group_width
    if by_head % tp:
        raise PlanError(
            f"Axis {axis} of a recurrent state of shape {tensor.shape} cannot be split over "
            f"tp={tp} devices. Choose a tp that divides the number of state heads."
        )
    num_groups = tensor.num_groups and _share(tensor.num_groups, tp, "state groups")
    size = by_head // tp + num_groups * tensor.group_width
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return dataclasses.replace(tensor, shape=shape, num_groups=num_groups)
