"""The host tier's memory, and the batched copies between it and the device."""

import itertools
import logging
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager.transfers import Agree, Copy
from kvjax.planning.plans import Plan
from kvjax.planning.sizes import format_bytes, parse_bytes
from kvjax.tiers.device_pages import CachePages, DevicePages
from kvjax.tiers.mapped_pages import free_unused_pages
from kvjax.tiers.page_format import PageFormat, padded
from kvjax.tiers.ram import available_ram
from kvjax.tiers.split_pages import SplitPages

logger = logging.getLogger("kvjax.tiers")

_DEFAULT_RATIO, _DEFAULT_SHARE_OF_RAM, _MAX_SHARE_OF_RAM = 2.0, 0.25, 0.9
_MAX_PAGES = 2**31 - 2


def size_host_pool(
    plan: Plan,
    formats: Sequence[PageFormat],
    memory: int | str | None,
    ratio: float | None,
    agree: Agree,
) -> list[int]:
    """Usable host pages for each arena, in the proportions of the device's."""
    free_unused_pages()  # Of tiers that were dropped without being closed.
    sizes = [(arena.num_pages, f.page_bytes) for arena, f in zip(plan.arenas, formats, strict=True)]
    device_bytes, ram = max(1, sum(math.prod(size) for size in sizes)), available_ram()
    if memory is not None and ratio is not None:
        raise InvalidArgumentError("Give host_memory or host_ratio, not both.")
    if memory is not None:
        wanted = parse_bytes(memory, "host_memory")
    elif ratio is None:
        wanted = int(min(_DEFAULT_RATIO * device_bytes, _DEFAULT_SHARE_OF_RAM * ram))
    elif isinstance(ratio, numbers.Real) and 0 < ratio < 2**32:
        wanted = int(ratio * device_bytes)
    else:
        raise InvalidArgumentError(f"host_ratio must be a positive number, not {ratio!r}.")
    counts = [min(wanted * pages // device_bytes - 1, _MAX_PAGES) for pages, _ in sizes]
    # All ranks must refuse together, and have the same number of pages.
    fits, *counts = agree(np.array([wanted <= _MAX_SHARE_OF_RAM * ram, *counts], np.int32)).tolist()
    if not fits:
        raise InvalidArgumentError(
            f"A host tier of {format_bytes(wanted)} does not fit on every host. This one has "
            f"{format_bytes(ram)} of RAM available, container limits included, and a tenth of "
            "that stays free. Lower host_memory or host_ratio."
        )
    if min(counts, default=0) < 1:
        least = -(-2 * device_bytes // min((pages for pages, _ in sizes), default=1))
        raise InvalidArgumentError(
            f"A host tier of {format_bytes(wanted)} cannot hold a page of each group. "
            f"That takes host_memory={least} or more."
        )
    return counts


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
            if host.mapped and isinstance(device, CachePages) and not device.has_replicas(arena)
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
                padding = np.zeros(size, np.int32)
                self._offload(arena, padding, padding)
                self._load(arena, padding, padding)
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
            self.cache = direct.assemble(self.cache, arena, local)
