"""Copies that an NVIDIA card's copy engines make while its steps run.

A step donates the cache, so nothing outside the order of the steps may touch it. Pages therefore
stop over in blocks of device memory that belong to one copy. The short way between the cache and
a block is in order with the steps; a thread sees to the long way between the block and the host.
"""

import collections
import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kvjax.planning.plans import Plan, arena_page_bytes
from kvjax.tiers import cuda_memory
from kvjax.tiers.host_pages import Block
from kvjax.tiers.page_format import PageFormat
from kvjax.tiers.placement.transfers import Agree
from kvjax.tiers.split_pages import SplitPages

_DEFAULT_BYTES, _DEFAULT_SHARE_OF_FREE = 4 << 30, 0.25
_MIN_BYTES = 16 << 20
"""A smaller batch delays the steps by less than it takes to stage it."""


def size_staging(plan: Plan, formats: Sequence[PageFormat]) -> int:
    """The bytes that blocks may take on each device. With the cache's, they fit the budget."""
    if plan.staging_bytes is not None:
        return plan.staging_bytes
    reports = (part.device.memory_stats() or {} for each in formats for part in each.parts)
    free = [each["bytes_limit"] - each["bytes_in_use"] for each in reports if "bytes_limit" in each]
    most = min(_DEFAULT_BYTES, int(_DEFAULT_SHARE_OF_FREE * min(free, default=0)))
    return most if plan.budget_bytes is None else min(most, plan.budget_bytes - plan.total_bytes)


def agree_on_staging(num_bytes: int, agree: Agree) -> int:
    """Ranks must cut a load into the same parts. Counting KiB keeps the size within int32."""
    return int(agree(np.array([min(num_bytes >> 10, 2**31 - 1)], np.int32))[0]) << 10


class _Batch(NamedTuple):
    """Host pages that are on their way into the first rows of blocks."""

    arena: int
    host_pages: np.ndarray
    num_bytes: int
    arrival: Future[Sequence[Block]]


class Staging:
    """Keeps the blocks within `capacity` bytes a device, and knows which host pages are in flux.

    Each save leaves a *receipt* on its host pages. Whoever reads them waits for it and fails with
    it; whoever overwrites them waits for it too.
    """

    def __init__(
        self, plan: Plan, arenas: Sequence[SplitPages], num_pages: Sequence[int], capacity: int
    ) -> None:
        self._arenas = arenas
        self.capacity = capacity if cuda_memory.can_copy() else 0
        self._page_bytes = [arena_page_bytes(plan, arena) for arena in range(len(arenas))]
        self._receipts = [np.full(count + 1, None, object) for count in num_pages]
        self._out = ThreadPoolExecutor(1, "kvjax-copy-out")
        self._in = ThreadPoolExecutor(1, "kvjax-copy-in")
        self._allocator = ThreadPoolExecutor(1, "kvjax-blocks")
        self._leaving: collections.deque[tuple[Future[None], int]] = collections.deque()
        """The receipt and bytes of each batch that may still be on the device, oldest first."""
        self._num_recent = 0
        """How many of those follow the newest step."""
        self._arriving: list[_Batch] = []
        self._unproven: set[Future[None]] = set()
        """The receipts that have failed, and those that still may."""

    def takes(self, arena: int, size: int) -> bool:
        """Whether a batch of `size` pages is worth staging, and can be."""
        return _MIN_BYTES <= size * self._page_bytes[arena] <= self.capacity

    def note_steps(self) -> None:
        """Steps may have been dispatched since the last copy."""
        self._num_recent = 0

    def room(self) -> int:
        """The bytes that blocks could take now."""
        leaving = sum(num_bytes for receipt, num_bytes in self._leaving if not receipt.done())
        return self.capacity - leaving - sum(each.num_bytes for each in self._arriving)

    def make_room(self, arena: int, size: int) -> bool:
        """Wait for earlier blocks to leave, but for none that itself waits for the newest step."""
        room = self.capacity - size * self._page_bytes[arena]
        room -= sum(each.num_bytes for each in self._arriving)
        sizes = [num_bytes for _, num_bytes in self._leaving]
        num_earlier = len(sizes) - self._num_recent
        fits = sum(sizes[max(0, num_earlier) :]) <= room
        while self._leaving and (self._leaving[0][0].done() or (fits and sum(sizes) > room)):
            self._leaving[0][0].exception()
            self._leaving.popleft()
            del sizes[0]
        return sum(sizes) <= room

    # To the host.

    def check_later(self, check: Callable[[], None]) -> Future[None]:
        """Run a check that waits for the device, ahead of the saves that follow."""
        return self._out.submit(check)

    def send(
        self,
        arena: int,
        host_pages: np.ndarray,
        blocks: Sequence[Block],
        check: Future[None] | None,
    ) -> None:
        """Store the blocks' first rows, unless `check` fails. `make_room` must have agreed."""
        host, held = self._arenas[arena], list(blocks)

        def job() -> None:
            try:
                if check is not None:
                    check.result()
                host.transfer(host_pages, held, to_host=True)
            finally:
                held.clear()  # Before the receipt says that their memory is free.

        receipt = self._out.submit(job)
        self._leaving.append((receipt, len(blocks[0]) * self._page_bytes[arena]))
        self._num_recent += 1
        self.sign(arena, host_pages, receipt)

    def sign(self, arena: int, host_pages: np.ndarray, receipt: Future[None] | None) -> None:
        self._receipts[arena][host_pages] = receipt
        self._unproven = {each for each in self._unproven if not each.done() or each.exception()}
        if receipt is not None:
            self._unproven.add(receipt)

    def take_failed(self) -> dict[int, np.ndarray]:
        """For each arena with any: the host pages whose save has failed since the last call."""
        failed = {each for each in self._unproven if each.done() and each.exception()}
        if not failed:
            return {}
        self._unproven -= failed
        found = (np.flatnonzero([each in failed for each in own]) for own in self._receipts)
        return {arena: pages for arena, pages in enumerate(found) if len(pages)}

    def receipts(self, arena: int, host_pages: np.ndarray) -> set[Future[None]]:
        return set(self._receipts[arena][host_pages].tolist()) - {None}

    def before_writing(self, arena: int, host_pages: np.ndarray) -> None:
        """Wait until no earlier save can still arrive in these pages."""
        concurrent.futures.wait(self.receipts(arena, host_pages))
        self.sign(arena, host_pages, None)

    # To the device.

    def fetch(self, arena: int, host_pages: np.ndarray, size: int) -> None:
        """Start to bring pages into blocks of `size`. They must not change until `drop`."""
        host, receipts = self._arenas[arena], self.receipts(arena, host_pages)
        earlier = host.access(host_pages, to_fill=False, after=receipts)
        # JAX hands out memory in the order of its work, so new blocks wait for the steps in flight.
        empty = self._allocator.submit(host.empty, size)

        def job() -> Sequence[Block]:
            earlier.wait()
            host.transfer(host_pages, empty.result(), to_host=False)
            return empty.result()

        num_bytes = size * self._page_bytes[arena]
        self._arriving.append(_Batch(arena, host_pages, num_bytes, self._in.submit(job)))

    def has_arrived(self) -> bool:
        return all(batch.arrival.done() for batch in self._arriving)

    def fetched(
        self, arena: int, host_pages: np.ndarray
    ) -> Iterator[tuple[Sequence[Block], np.ndarray, np.ndarray]]:
        """Blocks that have some of these pages, the rows that do, and their places in the list."""
        for batch in self._arriving:
            if batch.arena == arena:
                _, rows, places = np.intersect1d(batch.host_pages, host_pages, return_indices=True)
                if len(rows) and batch.arrival.exception() is None:
                    yield batch.arrival.result(), rows, places

    def drop(self) -> None:
        """Forget what was fetched. Only a batch that is under way is waited for."""
        batches, self._arriving = self._arriving, []
        concurrent.futures.wait([each.arrival for each in batches if not each.arrival.cancel()])

    def finish(self) -> None:
        """Wait for every save, even one whose receipt was lost to an interrupt."""
        self._out.submit(lambda: None).result()

    def close(self) -> None:
        self._out.shutdown()
        self._in.shutdown(cancel_futures=True)
        self._allocator.shutdown()
        self._arenas, self._receipts, self._arriving = [], [], []
        self._leaving.clear()
        self._unproven.clear()
