"""The host tier's memory, and the batched copies between it and the device."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.plans import Plan, arena_page_bytes
from kvjax.tiers.device_pages import CachePages, DevicePages
from kvjax.tiers.host_pages import Access
from kvjax.tiers.mapped_pages import free_unused_pages
from kvjax.tiers.page_format import PageFormat, padded
from kvjax.tiers.placement import read_ahead
from kvjax.tiers.placement.transfers import Agree, Copy, Stage
from kvjax.tiers.split_pages import SplitPages
from kvjax.tiers.staging import Staging, agree_on_staging, size_staging

logger = logging.getLogger("kvjax.tiers")

_READ_FACTOR = 4


class HostPool(Stage):
    """Host pages for each arena. Page 0 pads batches, as on the device."""

    def __init__(
        self,
        plan: Plan,
        device: DevicePages,
        formats: Sequence[PageFormat],
        num_pages: Sequence[int],
        agree: Agree,
    ) -> None:
        self._plan, self.device, self.formats = plan, device, formats
        self.cache: Any = None
        """The device half, while a call of the user's has lent it."""
        try:
            self.arenas = [
                SplitPages([part.device for part in f.parts], count + 1, f.pieces)
                for f, count in zip(formats, num_pages, strict=True)
            ]
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            raise InvalidArgumentError(
                f"The host tier cannot be allocated; lower host_memory or host_ratio. {error}"
            ) from error
        self._direct = [
            device
            if host.mapped and isinstance(device, CachePages) and not device.needs_staging(arena)
            else None
            for arena, host in enumerate(self.arenas)
        ]
        """By arena: the device half, if pages go straight between its buffers and the host's."""
        self.staging: Staging | None = None
        if isinstance(device, CachePages) and self.arenas and all(a.mapped for a in self.arenas):
            self.staging = Staging(plan, self.arenas, num_pages, size_staging(plan, formats))
        capacity = agree_on_staging(self.staging.capacity if self.staging else 0, agree)
        if self.staging is not None:
            self.staging.capacity = capacity
        self.read_ahead_bytes = capacity // 2
        """The other half is for saves."""

    def free(self) -> None:
        if self.staging is not None:
            self.staging.close()
        self.arenas, self.staging = [], None
        free_unused_pages()

    def access(self, arena: int, pages: np.ndarray, *, to_fill: bool) -> Access:
        """Host pages for a storage thread. Nothing else may write to them while it has them."""
        if self.staging is not None and to_fill:
            self.staging.before_writing(arena, pages)
        receipts = self.staging.receipts(arena, pages) if self.staging else ()
        return self.arenas[arena].access(pages, to_fill=to_fill, after=receipts)

    def copy(
        self, offloads: Sequence[Copy], loads: Sequence[Copy], check: Future[None] | None = None
    ) -> bool:
        """If there is a `check`, the offloaded pages can be used only once it has passed."""
        try:
            for arena, pages, host_pages in offloads:
                for span, size in self._batches(arena, len(pages)):
                    self._save(arena, pages[span], host_pages[span], size, check)
            for load in loads:
                arena, pages, host_pages = self._load_staged(load)
                for span, size in self._batches(arena, len(pages)):
                    self._load(arena, padded(pages[span], size), padded(host_pages[span], size))
        except Exception as error:
            logger.warning("A copy between the device and the host failed: %s", error)
            return False
        return True

    def warm_up(self, with_storage: bool) -> None:
        """Run each size of batch on nothing but padding."""
        for arena, each in enumerate(self.formats):
            for size in self._sizes(arena):
                padding = padded(each.no_pages, size), np.zeros(size, np.int32)
                self._offload(arena, *padding)
                self._load(arena, *padding)
                if (staging := self.staging) and staging.takes(arena, size):
                    jax.block_until_ready(self.device.gather(self.cache, arena, padding[0]))
            for size in self._read_sizes(arena):
                if (staging := self.staging) and staging.takes(arena, size):
                    pages, blocks = padded(each.no_pages, size), self.arenas[arena].empty(size)
                    self.cache = self.device.scatter(self.cache, arena, pages, blocks)
            sizes = each.batch_sizes if with_storage else []
            for size, to_fill in itertools.product(sizes, (False, True)):
                access = self.arenas[arena].access(np.zeros(size, np.int32), to_fill=to_fill)
                access.wait()
                access.stage()
                access.land()

    # The `Stage` of `placement`.

    def room_to_save(self) -> int | None:
        if self.staging is None or self.read_ahead_bytes < read_ahead.MIN_BYTES:
            return None
        return max(0, self.staging.room() - self.staging.capacity // 8)  # Batches are padded.

    def read(self, host_pages: Sequence[np.ndarray]) -> None:
        staging = self.staging
        assert staging is not None
        try:
            for arena, pages in enumerate(host_pages):
                for span, size in self.formats[arena].batches(len(pages), self._read_sizes(arena)):
                    if staging.takes(arena, size) and staging.make_room(arena, size):
                        staging.fetch(arena, pages[span], size)
        except Exception as error:
            logger.info("Pages could not be read ahead, and are loaded between steps: %s", error)

    def has_read(self) -> bool:
        return self.staging is None or self.staging.has_arrived()

    def drop_read(self) -> None:
        if self.staging is not None:
            self.staging.drop()

    def take_failed_saves(self) -> dict[int, np.ndarray]:
        return self.staging.take_failed() if self.staging else {}

    def finish(self) -> None:
        if self.staging is not None:
            self.staging.finish()

    # Copies.

    def _batches(self, arena: int, count: int) -> Iterator[tuple[slice, int]]:
        return self.formats[arena].batches(count, self._sizes(arena))

    def _sizes(self, arena: int) -> list[int]:
        each = self.formats[arena]
        return each.batch_sizes if self._direct[arena] is None else each.direct_sizes

    def _read_sizes(self, arena: int) -> list[int]:
        """What has come ahead is written in a single `sync`, so in as few calls as may be."""
        sizes = self._sizes(arena)
        part_bytes = _READ_FACTOR * sizes[-1] * arena_page_bytes(self._plan, arena)
        return sizes + [_READ_FACTOR * sizes[-1]] * (2 * part_bytes <= self.read_ahead_bytes)

    def _save(
        self,
        arena: int,
        pages: np.ndarray,
        host_pages: np.ndarray,
        size: int,
        check: Future[None] | None,
    ) -> None:
        """Send one batch beside the steps if there is room for that, and else between them."""
        if (staging := self.staging) is not None:
            staging.before_writing(arena, host_pages)
            if staging.takes(arena, size) and staging.make_room(arena, size):
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # The device is full.
                    blocks = self.device.gather(self.cache, arena, padded(pages, size))
                    staging.send(arena, host_pages, blocks, check)
                    return
            staging.sign(arena, host_pages, check)
        self._offload(arena, padded(pages, size), padded(host_pages, size))

    def _load_staged(self, load: Copy) -> Copy:
        """Write the pages that have come ahead. Return the rest, once the host has them whole."""
        if (staging := self.staging) is None:
            return load
        arena, pages, host_pages = load
        is_left = np.ones(len(pages), np.bool_)
        for blocks, rows, places in staging.fetched(arena, host_pages):
            targets = padded(pages[:0], len(blocks[0]))
            targets[rows], is_left[places] = pages[places], False
            self.cache = self.device.scatter(self.cache, arena, targets, blocks)
        if receipts := staging.receipts(arena, host_pages[is_left]):
            self.arenas[arena].check_in_place()
            for receipt in receipts:
                receipt.result()
        return Copy(arena, pages[is_left], host_pages[is_left])

    def _offload(self, arena: int, pages: np.ndarray, host_pages: np.ndarray) -> None:
        # The device runs this before the next step, which may therefore donate the cache at once.
        if (direct := self._direct[arena]) is None:
            self.arenas[arena].put(host_pages, self.device.gather(self.cache, arena, pages))
            return
        local, parts = direct.split(self.cache, arena), self.formats[arena].parts
        for share, own in self.arenas[arena].mapped:
            share.offload([local[parts[i][:2]][parts[i].device] for i in own], pages, host_pages)

    def _load(self, arena: int, pages: np.ndarray, host_pages: np.ndarray) -> None:
        if (direct := self._direct[arena]) is None:
            blocks = self.arenas[arena].get(host_pages)
            self.cache = self.device.scatter(self.cache, arena, pages, blocks)
            return
        local, parts = direct.split(self.cache, arena), self.formats[arena].parts
        try:
            for share, own in self.arenas[arena].mapped:
                buffers = [local[parts[i][:2]][parts[i].device] for i in own]
                for i, buffer in zip(own, share.load(buffers, pages, host_pages), strict=True):
                    local[parts[i][:2]][parts[i].device] = buffer
        finally:  # If one device fails, those before it have already donated their buffers.
            self.cache = direct.assemble(self.cache, local)
