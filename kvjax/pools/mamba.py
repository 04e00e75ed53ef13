"""The states of recurrent layers: one slot for each sequence, checkpoint or draft."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.backends import no_derivative
from kvjax.pallas.checks import as_floats, as_indices
from kvjax.planning.layers import RecurrentState, StateTensor
from kvjax.planning.limits import check_int
from kvjax.pools import codecs, storage
from kvjax.pools.base import Pool, PoolOptions
from kvjax.pools.checks import STATIC, check_type


class LayerState(NamedTuple):
    """One layer's state for several sequences, which lie along the leading axes."""

    conv: tuple[Any, ...]
    temporal: Any = None


class SlotAllocator(Protocol):
    def alloc(self, need_size: int, /) -> np.ndarray | None: ...

    def free(self, free_index: np.ndarray, /) -> None: ...


@jax.tree_util.register_dataclass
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
        pool = cls._create(shape, total, page_size=1, dtype="bf16", layer_num=layer_num, **options)
        return dataclasses.replace(
            pool, spec_state_size=requests, speculative_num_draft_tokens=drafts
        )

    def read(self, layer_id: ArrayLike, indices: ArrayLike) -> LayerState:
        """The states `[*indices.shape, ...]` in these slots. Padding reads as zeros."""
        index = self._index(layer_id)
        ids = self._as_slots("indices", indices, (None,) * np.ndim(indices))
        slots, tensors = self._in_layer(index, ids), []
        with jax.named_scope("kvjax.read_state"):
            for which, tensor in enumerate(self._tensors):
                data = storage.take_rows(self.layout, self.buffers, which, slots)
                is_real = jnp.expand_dims((ids > 0) & (slots >= 0), range(ids.ndim, data.ndim))
                data = codecs.reinterpret(jnp.where(is_real, data, 0), _type(tensor))
                tensors.append(self._or_nan(index, data))
        num_conv = len(self._format.conv)
        return LayerState(tuple(tensors[:num_conv]), *tensors[num_conv:])

    def write(self, layer_id: ArrayLike, indices: ArrayLike, state: LayerState) -> Self:
        """Store `state [*indices.shape, ...]` in distinct slots. Slot 0 counts as padding."""
        index = self._index(layer_id)
        ids = self._as_slots("indices", indices, (None,) * np.ndim(indices))
        ids = self._as_targets("indices", ids - (ids == 0), ids.shape)
        slots, buffers = self._in_layer(index, ids).reshape(-1), self.buffers
        tensors = no_derivative(self._unpack(state))
        named = zip(self.layout.buffers, self._tensors, tensors, strict=True)
        with jax.named_scope("kvjax.write_state"):
            for which, (buffer, tensor, given) in enumerate(named):
                data = jnp.asarray(as_floats(buffer.name, given, (*ids.shape, *tensor.shape)))
                data = codecs.reinterpret(data.astype(_type(tensor)), buffer.dtype)
                data = data.reshape(len(slots), *tensor.shape)
                buffers = storage.put_rows(self.layout, buffers, which, slots, data)
        return dataclasses.replace(self, buffers=buffers)

    def mamba2_layer_cache(self, layer_id: ArrayLike) -> LayerState:
        """A copy of all of one layer's slots."""
        return self.read(layer_id, np.arange(self.size + 1))

    def copy_from(self, src_index: ArrayLike, dst_index: ArrayLike) -> Self:
        """Copy states in every layer. Copying from slot 0 gives a fresh state."""
        targets = as_indices("dst_index", dst_index, (None,))
        return self.move_pages(targets - (targets == 0), src_index)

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
        sources = self._as_slots("src_index", src_index, low=0)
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

    @property
    def _format(self) -> RecurrentState:
        assert isinstance(self.layout.format, RecurrentState)
        return self.layout.format

    @property
    def _tensors(self) -> list[StateTensor]:
        return list(self._format.tensors.values())

    def _unpack(self, state: LayerState) -> list[Any]:
        check_state(self._format, state)
        return [*state.conv] if state.temporal is None else [*state.conv, state.temporal]


def check_state(shape: RecurrentState, state: LayerState) -> None:
    check_type("state", state, LayerState, "reading a state")
    is_sequence = isinstance(state.conv, tuple | list)
    if not is_sequence or len(state.conv) != len(shape.conv):
        raise InvalidArgumentError(f"state.conv must be a tuple of {len(shape.conv)} arrays.")
    if (state.temporal is None) != (shape.temporal is None):
        wanted = "None" if shape.temporal is None else "an array"
        raise InvalidArgumentError(f"state.temporal must be {wanted} for this layer.")


def _type(tensor: StateTensor) -> np.dtype:
    return storage.number_type(tensor.dtype)


@functools.partial(jax.jit, donate_argnames="pool")
def _copy_in_place(pool: MambaPool, sources: Array, targets: Array) -> MambaPool:
    return pool.copy_from(sources, targets)
