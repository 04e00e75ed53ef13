"""What one layer of a model stores (its format) and for how long (its retention)."""

import dataclasses
from typing import Literal, TypeVar

import numpy as np

Length = TypeVar("Length", int, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Retention:
    """Which of a sequence's tokens a layer still needs.

    `full` needs all, `window` the last `num_tokens` (the query's own included), `chunked` those
    since the last multiple of `num_tokens`. `state` needs one recurrent state, taken at exactly
    the current length. `encoder` needs the whole encoder output and none of the decoder's tokens.
    """

    kind: Literal["full", "window", "chunked", "state", "encoder"] = "full"
    num_tokens: int = 0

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


@dataclasses.dataclass(frozen=True)
class MLA:
    """One latent row per token. `index_head_dim` adds NSA's index keys."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    index_head_dim: int = 0
    index_topk: int = 0


@dataclasses.dataclass(frozen=True)
class StateTensor:
    """One tensor of a recurrent layer's state, for one sequence on one device."""

    shape: tuple[int, ...]
    dtype: str
    shard_axis: int | None = None
    """The axis that tensor parallelism splits."""


@dataclasses.dataclass(frozen=True)
class RecurrentState:
    """The convolution windows and the temporal state of a linear-attention or Mamba layer."""

    conv: tuple[StateTensor, ...]
    temporal: StateTensor | None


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
