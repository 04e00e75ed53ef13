"""How much of the available RAM the host tier takes."""

import math
import numbers
from collections.abc import Sequence

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.plans import Plan
from kvjax.planning.ram import available_ram
from kvjax.planning.sizes import format_bytes, parse_bytes
from kvjax.tiers.mapped_pages import free_unused_pages
from kvjax.tiers.page_format import PageFormat
from kvjax.tiers.placement.transfers import Agree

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
    shares = [arena.nominal_pages or arena.num_pages for arena in plan.arenas]
    sizes = [(pages, each.page_bytes) for pages, each in zip(shares, formats, strict=True)]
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
