"""The host tier's memory, and the batched copies between it and the device."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.tiers.device_pages import CachePages, DevicePages
from kvjax.tiers.mapped_pages import free_unused_pages
from kvjax.tiers.page_format import PageFormat, padded
from kvjax.tiers.placement.transfers import Copy
from kvjax.tiers.split_pages import SplitPages

logger = logging.getLogger("kvjax.tiers")


class HostPool:
    """Host pages for each arena. Page 0 pads batches, as on the device."""

    def __init__(
        self, device: DevicePages, formats: Sequence[PageFormat], num_pages: Sequence[int]
    ) -> None:
        self.device, self.formats = device, formats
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

    def free(self) -> None:
        self.arenas = []
        free_unused_pages()

    def copy(self, offloads: Sequence[Copy], loads: Sequence[Copy]) -> bool:
        try:
            for move, copies in ((self._offload, offloads), (self._load, loads)):
                for arena, pages, host_pages in copies:
                    is_direct = self._direct[arena] is not None
                    for span, size in self.formats[arena].batches(len(pages), is_direct):
                        move(arena, padded(pages[span], size), padded(host_pages[span], size))
        except Exception as error:
            logger.warning("A copy between the device and the host failed: %s", error)
            return False
        return True

    def warm_up(self, with_storage: bool) -> None:
        """Run each size of batch on nothing but padding."""
        for arena, each in enumerate(self.formats):
            for size in each.batch_sizes if self._direct[arena] is None else each.direct_sizes:
                padding = padded(each.no_pages, size), np.zeros(size, np.int32)
                self._offload(arena, *padding)
                self._load(arena, *padding)
            sizes = each.batch_sizes if with_storage else []
            for size, to_fill in itertools.product(sizes, (False, True)):
                access = self.arenas[arena].access(np.zeros(size, np.int32), to_fill=to_fill)
                access.wait()
                access.stage()
                access.land()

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
