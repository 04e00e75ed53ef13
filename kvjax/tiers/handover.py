"""Prefill/decode disaggregation: a sequence's KV and state, as bytes for another process."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.errors import InvalidArgumentError, StorageError
from kvjax.manager import CacheManager, Sequence
from kvjax.manager.guard import Guarded, exclusive
from kvjax.manager.manager import books_of
from kvjax.planning.layout import PoolLayout
from kvjax.planning.limits import check_int
from kvjax.pools.storage import put_rows, take_rows
from kvjax.prefix.identity import Label
from kvjax.tiers.device_pages import DevicePages, outside_any_mesh, reach_device
from kvjax.tiers.in_step import InStep
from kvjax.tiers.keys import NO_MASK, binding, masked, needs_migration, page_key, split
from kvjax.tiers.page_format import padded, page_formats
from kvjax.tiers.placement.moving import Move, check_named
from kvjax.tiers.storage import Bytes
from kvjax.tiers.values import HEADER_BYTES, decode_value, encode_value

Cache = TypeVar("Cache")

_PREAMBLE_BYTES = HEADER_BYTES + 8 + 32 + 32  # the length, the binding, the sequence's digest
_PREAMBLE_KEY = hashlib.sha256(b"kvjax sequence").digest()


class Handover(Guarded):
    """Moves sequences between processes. How the bytes travel is up to you.

    Both managers need a `weight_version` that names the weights. The two sides must agree in it,
    and in config, page size, KV dtype, scales and sharding; their pools may differ in size.
    With several processes a side, each moves its own shards. `replica` and `device_pages` are as
    for `Tiers`.
    """

    def __init__(
        self,
        manager: CacheManager,
        cache: Any,
        *,
        replica: int = 0,
        device_pages: DevicePages | None = None,
    ) -> None:
        self._device = reach_device(manager, cache, replica, device_pages)
        check_named(manager)
        super().__init__(books_of(manager).guard)
        self._manager = manager
        self._in_step = InStep(self._device, manager.step_log)
        self._formats = page_formats(manager.plan, self._device)
        self._arenas = [group.arena for group in manager.plan.groups]

    @exclusive
    def export(self, cache: Any, seq: Sequence) -> bytes:
        """All that `seq` needs to go on from `seq.num_computed`. It waits for the device."""
        self._device.check(cache)
        self._in_step.check(cache)
        move, length = Move(self._manager, seq, "exported"), seq.num_computed
        pages, digest = move.outgoing(), move.digest(length)
        with outside_any_mesh():
            bound = self._binding(cache, self._manager.weight_version)
            preamble = length.to_bytes(8, "little") + masked(*split(bound)) + digest
            values = [encode_value(_PREAMBLE_KEY, [np.frombuffer(preamble, np.uint8)])]
            for group, arena in enumerate(self._arenas):
                used = move.used_in_last_page(group)
                for i, page in enumerate(self._read(cache, arena, pages[group], used)):
                    values.append(encode_value(_key(bound, group, digest, i), page))
        return b"".join(values)

    @exclusive
    def reserve(self, seq: Sequence, num_tokens: int) -> None:
        """Set pages aside for a new sequence's first `num_tokens`, so that `receive` has room.

        Releasing or retracting the sequence gives them back.

        Raises:
            OutOfPagesError: Some group is short of `error.shortfall` pages.
        """
        Move(self._manager, seq, "given KV").reserve(check_int("num_tokens", num_tokens, 1))

    @exclusive
    def receive(self, cache: Cache, seq: Sequence, data: Bytes, *, migrate: bool = False) -> Cache:
        """Give a sequence that has not run yet the KV in `data`. `cache` is donated.

        Admit it as the exported one was, with the same ids and any that were sampled since.

        Args:
            migrate: Also take what kvjax 0.1.0 exported, which names no config and perhaps no
                weights. You vouch that this model computed it.

        Raises:
            StorageError: `data` is damaged, or belongs to another sequence or model.
            OutOfPagesError: Nothing was reserved, and some group is short.
        """
        self._device.check(cache)
        self._in_step.check(cache, wait=False)
        move = Move(self._manager, seq, "given KV")
        if not isinstance(data, Bytes):
            raise InvalidArgumentError(
                f"data must be bytes from export, not {type(data).__name__}."
            )
        with outside_any_mesh():
            length, payloads = self._verify(cache, move, memoryview(data).cast("B"), migrate)
            incoming = move.reserve(length)
            for arena, pages, sent in zip(self._arenas, incoming, payloads, strict=True):
                page_format, wanted = self._formats[arena], sent[len(sent) - len(pages) :]
                for span, size in page_format.batches(len(pages)):
                    blocks = page_format.new_blocks(size)
                    for row, payload in enumerate(wanted[span]):
                        page_format.unpack(payload, [block[row] for block in blocks])
                    cache = self._device.scatter(cache, arena, padded(pages[span], size), blocks)
            cache = self._in_step.note_load(cache)
        move.accept()
        return cache

    def _read(
        self, cache: Any, arena: int, pages: np.ndarray, used: int
    ) -> Iterator[list[np.ndarray]]:
        """Each page's parts. If the last has only `used` tokens, the rest of it is zeroed."""
        page_format, pools = self._formats[arena], self._manager.plan.pools
        for span, size in page_format.batches(len(pages)):
            blocks = self._device.gather(cache, arena, padded(pages[span], size))
            arrays = [np.asarray(block) for block in blocks]
            for i in range(span.start, span.stop):
                page = [array[i - span.start] for array in arrays]
                if used and i == len(pages) - 1:
                    page = [
                        np.asarray(_without_tail(pools[part.pool], part.buffer, piece, used))
                        for part, piece in zip(page_format.parts, page, strict=True)
                    ]
                yield page

    def _binding(self, cache: Any, weight_version: Label) -> bytes:
        scales = self._device.scales(cache)
        return binding(self._manager.plan, weight_version, self._formats, scales)

    def _accepted_bindings(self, cache: Any, migrate: bool) -> Iterator[bytes]:
        """This side's binding, and then those that kvjax 0.1.0 would have had in its place."""
        version = self._manager.weight_version
        yield self._binding(cache, version)
        if migrate or not needs_migration(self._manager.plan, version):
            for name in (version, None, "", b"") if migrate else (version,):
                yield split(self._binding(cache, name))[0] + NO_MASK

    def _verify(
        self, cache: Any, move: Move, data: memoryview, migrate: bool
    ) -> tuple[int, list[list[memoryview]]]:
        """The exported length, and each group's payloads."""
        preamble = decode_value(
            _PREAMBLE_KEY, data[:_PREAMBLE_BYTES], _PREAMBLE_BYTES - HEADER_BYTES
        )
        length, accepted = (
            int.from_bytes(preamble[:8], "little"),
            self._accepted_bindings(cache, migrate),
        )
        bound = next((each for each in accepted if preamble[8:40] == masked(*split(each))), None)
        if bound is None:
            raise StorageError(
                "The sequence was exported with another model, config, weight_version, page size, "
                "KV dtype, fp8 scales or shard. If kvjax 0.1.0 exported it from this very model, "
                "pass migrate=True."
            )
        if preamble[40:] != (digest := move.digest(length)):
            raise StorageError(
                f"The exported sequence has other ids, salt, adapter or content than {move.seq}."
            )
        payloads: list[list[memoryview]] = []
        start = _PREAMBLE_BYTES
        for group, arena in enumerate(self._arenas):
            size = self._formats[arena].page_bytes
            payloads.append([])
            for i in range(len(move.columns(group, length))):
                value = data[start : (start := start + HEADER_BYTES + size)]
                payloads[-1].append(decode_value(_key(bound, group, digest, i), value, size))
        if start != len(data):
            raise StorageError(f"{len(data) - start} bytes follow the exported sequence.")
        return length, payloads


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.named_scope("kvjax.zero_page_tail")
def _without_tail(layout: PoolLayout, which: int, piece: jax.Array, used: int) -> jax.Array:
    """One page of a buffer, less whatever another request left past its first `used` tokens."""
    layout = dataclasses.replace(layout, num_pages=1)
    buffers = tuple(
        piece if i == which else jnp.zeros(layout.shape(buffer), buffer.dtype)
        for i, buffer in enumerate(layout.buffers)
    )
    slots = jnp.arange(layout.num_layers * layout.page_size)
    slots = jnp.where(slots % layout.page_size < used // layout.tokens_per_row, -1, slots)
    zeros = jnp.zeros_like(take_rows(layout, buffers, which, slots))
    return put_rows(layout, buffers, which, slots, zeros)[which]


def _key(bound: bytes, group: int, digest: bytes, index: int) -> bytes:
    return page_key(bound, group, digest + index.to_bytes(4, "little"))
