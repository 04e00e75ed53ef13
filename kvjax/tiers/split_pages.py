"""The host pages of an arena: each device's share, in the memory that suits that device."""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import TypeVar

import jax
import numpy as np

from kvjax.tiers.host_pages import Access, Block, HostPages, Piece, PlainPages
from kvjax.tiers.mapped_pages import MappedPages
from kvjax.tiers.pinned_pages import PinnedPages

Item = TypeVar("Item")


def allocate_host_pages(device: jax.Device, num_pages: int, pieces: Sequence[Piece]) -> HostPages:
    if device.platform == "cpu":
        return PlainPages(num_pages, pieces)
    if "cuda" in device.client.platform_version.lower():
        with contextlib.suppress(OSError):
            return MappedPages(device, num_pages, pieces)
    return PinnedPages(device, num_pages, pieces)


class SplitPages(HostPages):
    """Pieces that belong to several devices, each kept beside its own."""

    def __init__(
        self, devices: Sequence[jax.Device], num_pages: int, pieces: Sequence[Piece]
    ) -> None:
        members = {d: [i for i, other in enumerate(devices) if other == d] for d in devices}
        self._shares = [
            (allocate_host_pages(device, num_pages, [pieces[i] for i in own]), own)
            for device, own in members.items()
        ]
        self._places = [i for own in members.values() for i in own]
        mapped = [(share, own) for share, own in self._shares if isinstance(share, MappedPages)]
        self.mapped = mapped if len(mapped) == len(self._shares) else []
        """If every device addresses its share: the shares, each with its pieces' places."""

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        for share, own in self._shares:
            share.put(pages, [blocks[i] for i in own])

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return _join(self._places, [share.get(pages) for share, _ in self._shares])

    def empty(self, size: int) -> Sequence[Block]:
        return _join(self._places, [share.empty(size) for share, _ in self.mapped])

    def transfer(self, pages: np.ndarray, blocks: Sequence[Block], *, to_host: bool) -> None:
        """See `MappedPages`, which every share must be."""
        for share, own in self.mapped:
            share.transfer(pages, [blocks[i] for i in own], to_host=to_host)

    def check_in_place(self) -> None:
        for share, _ in self.mapped:
            share.check_in_place()

    def access(
        self, pages: np.ndarray, *, to_fill: bool, after: Collection[Future[None]] = ()
    ) -> Access:
        """Its `wait` also waits for `after`, and fails with them."""
        shares = [share.access(pages, to_fill=to_fill) for share, _ in self._shares]
        return _SplitAccess(shares, self._places, after)


class _SplitAccess(Access):
    def __init__(
        self, shares: list[Access], places: list[int], after: Collection[Future[None]]
    ) -> None:
        self._shares, self._places, self._after = shares, places, after

    def wait(self) -> None:
        for future in self._after:
            future.result()
        for share in self._shares:
            share.wait()

    def page(self, i: int) -> list[np.ndarray]:
        return _join(self._places, [share.page(i) for share in self._shares])

    def stage(self) -> None:
        for share in self._shares:
            share.stage()

    def land(self) -> None:
        for share in self._shares:
            share.land()


def _join(places: list[int], by_share: Sequence[Sequence[Item]]) -> list[Item]:
    items = dict(zip(places, itertools.chain(*by_share), strict=True))
    return [items[i] for i in range(len(items))]
