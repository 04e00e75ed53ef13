"""The states of recurrent layers: one slot for each sequence, checkpoint or draft."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.pallas.pytrees import pytree
from kvjax.planning.formats import RecurrentState, StateTensor
from kvjax.planning.layout import PoolLayout
from kvjax.planning.limits import check_int
from kvjax.pools.base import Pool, PoolOptions, as_slots, as_targets, create_pool
from kvjax.pools.checks import STATIC, check_type
from kvjax.pools.layer import PoolLayer


class LayerState(NamedTuple):
    """One layer's state for several sequences, which lie along the leading axes."""

    conv: tuple[Any, ...]
    temporal: Any = None


class SlotAllocator(Protocol):
    def alloc(self, need_size: int, /) -> np.ndarray | None: ...

    def free(self, free_index: np.ndarray, /) -> None: ...


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MambaPool(Pool):
    """Convolution windows and temporal states. Slot 0 is reserved and always reads as zeros."""

    spec_state_size: int = dataclasses.field(default=0, metadata=STATIC)
    speculative_num_draft_tokens: int = dataclasses.field(default=0, metadata=STATIC)

    @classmethod
    def create(
        cls,
        size: int,
        *,
        layer_num: int,
        conv_shapes: Sequence[Sequence[int]],
        temporal_shape: Sequence[int] | None,
        conv_dtype: Any = "bf16",
        temporal_dtype: Any = "float32",
        spec_state_size: int = 0,
        speculative_num_draft_tokens: int = 0,
        **options: Unpack[PoolOptions],
    ) -> Self:
        """A zeroed pool with slots 1 to `size`.

        After them come `speculative_num_draft_tokens` more for each of `spec_state_size` requests:
        see `intermediate_slots`.
        """
        shape = RecurrentState(
            tuple(StateTensor(tuple(shape), conv_dtype) for shape in conv_shapes),
            None if temporal_shape is None else StateTensor(tuple(temporal_shape), temporal_dtype),
        )
        requests = check_int("spec_state_size", spec_state_size, 0)
        drafts = check_int("speculative_num_draft_tokens", speculative_num_draft_tokens, 0)
        total = check_int("size", size, 1) + requests * drafts
        pool = create_pool(
            cls, shape, total, page_size=1, dtype="bf16", layer_num=layer_num, **options
        )
        return dataclasses.replace(
            pool, spec_state_size=requests, speculative_num_draft_tokens=drafts
        )

    def read(self, layer_id: ArrayLike, indices: ArrayLike) -> LayerState:
        """The states `[*indices.shape, ...]` in these slots. Padding reads as zeros."""
        layer, slots = PoolLayer(self, layer_id), self._without_slot_0(indices)
        with jax.named_scope("kvjax.read_state"):
            return join_state({name: layer.read(name, slots) for name in self.layout.fields})

    def write(self, layer_id: ArrayLike, indices: ArrayLike, state: LayerState) -> Self:
        """Store `state [*indices.shape, ...]` in distinct slots. Slot 0 counts as padding."""
        layer, slots = PoolLayer(self, layer_id), self._without_slot_0(indices)
        slots, rows = as_targets(self, "indices", slots, slots.shape), {}
        for name, tensor in split_state(self.layout, state).items():
            shape = self.layout.fields[name].shape
            rows[name] = as_floats(name, tensor, (*slots.shape, *shape)).reshape(slots.size, *shape)
        with jax.named_scope("kvjax.write_state"):
            return layer.write(slots.reshape(-1), rows)

    def mamba2_layer_cache(self, layer_id: ArrayLike) -> LayerState:
        """A copy of all of one layer's slots."""
        return self.read(layer_id, np.arange(self.size + 1))

    def copy_from(self, src_index: ArrayLike, dst_index: ArrayLike) -> Self:
        """Copy states in every layer. Copying from slot 0 gives a fresh state."""
        targets = as_indices("dst_index", dst_index, (None,))
        return self.move_pages(targets - (targets == 0).astype(np.int32), src_index)

    def intermediate_slots(self, spec_indices: ArrayLike) -> Array:
        """`[B, D]`: where requests 0 to `spec_state_size - 1` keep the state after each draft.

        `write` the states there, then `copy_from` the last accepted draft's slot.
        """
        last, drafts = self.spec_state_size - 1, self.speculative_num_draft_tokens
        requests = as_indices("spec_indices", spec_indices, (None,), high=last)[:, None]
        slots = self._last_ordinary_slot + 1 + requests * drafts + np.arange(drafts, dtype=np.int32)
        return jnp.where((requests >= 0) & (requests <= last), slots, -1)

    def alloc(self, need_size: int, allocator: SlotAllocator) -> tuple[Self, np.ndarray | None]:
        """Take slots from a `TokenToKVPoolAllocator` and zero them. See `fork_from`."""
        return self.fork_from(np.zeros(check_int("need_size", need_size, 0), int), allocator)

    def fork_from(
        self, src_index: ArrayLike, allocator: SlotAllocator
    ) -> tuple[Self, np.ndarray | None]:
        """Take a slot for each source and copy it there: the new pool, and the slots or None.

        Call it outside `jit`. It donates this pool.
        """
        sources = as_slots(self, "src_index", src_index, low=0)
        slots = allocator.alloc(len(sources))
        if slots is None:
            return self, None
        if len(slots) and slots.max() > self._last_ordinary_slot:
            allocator.free(slots)
            raise InvalidArgumentError(
                f"The allocator is larger than this pool's {self._last_ordinary_slot} slots."
            )
        return _copy_in_place(self, sources, slots), slots

    @property
    def _last_ordinary_slot(self) -> int:
        return self.size - self.spec_state_size * self.speculative_num_draft_tokens

    def _without_slot_0(self, indices: ArrayLike) -> Any:
        """These slots, with padding in place of the reserved one."""
        slots = as_slots(self, "indices", indices, (None,) * np.ndim(indices))
        return slots - (slots == 0).astype(np.int32)


def join_state(by_field: Mapping[str, Any]) -> LayerState:
    """A `LayerState` from a value for each field of a pool of state."""
    conv = tuple(value for name, value in by_field.items() if name != "temporal")
    return LayerState(conv, by_field.get("temporal"))


def split_state(layout: PoolLayout, state: LayerState) -> dict[str, Any]:
    """The inverse of `join_state`, for a caller's state. It must have the pool's tensors."""
    check_type("state", state, LayerState, "reading a state")
    wanted = join_state(layout.fields)
    if not isinstance(state.conv, tuple | list) or len(state.conv) != len(wanted.conv):
        raise InvalidArgumentError(f"state.conv must be a tuple of {len(wanted.conv)} arrays.")
    if (state.temporal is None) != (wanted.temporal is None):
        expected = "None" if wanted.temporal is None else "an array"
        raise InvalidArgumentError(f"state.temporal must be {expected} for this layer.")
    return dict(zip(layout.fields, (*state.conv, state.temporal), strict=False))


@functools.partial(jax.jit, donate_argnames="pool")
def _copy_in_place(pool: MambaPool, sources: Array, targets: Array) -> MambaPool:
    return pool.copy_from(sources, targets)
