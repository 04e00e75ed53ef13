"""The host tier's memory, and the batched copies between it and the device."""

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
from kvjax.tiers.device_pages import DevicePages
from kvjax.tiers.host_pages import SplitPages
from kvjax.tiers.page_format import PageFormat, padded
from kvjax.tiers.ram import available_ram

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

    def free(self) -> None:
        self.arenas = []

    def copy(self, offloads: Sequence[Copy], loads: Sequence[Copy]) -> bool:
        try:
            for arena, device_pages, host_pages in offloads:
                for span, size in self.formats[arena].batches(len(host_pages)):
                    self._offload(arena, padded(device_pages[span], size), host_pages[span])
            for arena, device_pages, host_pages in loads:
                for span, size in self.formats[arena].batches(len(host_pages)):
                    self._load(arena, padded(device_pages[span], size), host_pages[span])
        except Exception as error:
            logger.warning("A copy between the device and the host failed: %s", error)
            return False
        return True

    def warm_up(self, with_storage: bool) -> None:
        """Run each size of batch on nothing but padding."""
        none = np.zeros(0, np.int32)
        for arena, page_format in enumerate(self.formats):
            for size in page_format.batch_sizes:
                self._offload(arena, padded(none, size), none)
                self._load(arena, padded(none, size), none)
                if with_storage:
                    host, pages = self.arenas[arena], padded(none, size)
                    host.put(pages, host.stage([np.asarray(b) for b in host.snapshot(pages)]))

    def _offload(self, arena: int, device_pages: np.ndarray, host_pages: np.ndarray) -> None:
        # Each block is a new array, so the next step may donate the cache at once.
        blocks = self.device.gather(self.cache, arena, device_pages)
        self.arenas[arena].put(padded(host_pages, len(device_pages)), blocks)

    def _load(self, arena: int, device_pages: np.ndarray, host_pages: np.ndarray) -> None:
        blocks = self.arenas[arena].get(padded(host_pages, len(device_pages)))
        self.cache = self.device.scatter(self.cache, arena, device_pages, blocks)
