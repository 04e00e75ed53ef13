"""The queue of writes to storage, and the order that keeps a full store useful.

A stored page is of use only with every page before it, and a full store drops what was used
longest ago. So writes go in *rounds*, one at a time. A round first touches (marks as used) each
prefix that its pages continue or that a request has reused, and then writes its pages. All of them
get the round's date, less a little for each column, so a prefix always outlives what follows it.

Touching also shows which pages of a reused prefix the store has lost. While a round runs, the next
one collects, so a prefix that many requests share is touched once for all of them.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from kvjax.tiers.placement.transfers import Run

Owner = TypeVar("Owner")


class Page(NamedTuple):
    column: int
    digest: bytes
    host_page: int


@dataclasses.dataclass
class Round(Generic[Owner]):
    """What one round has to do. An `Owner` is whatever lets the caller find a prefix again."""

    pages: list[list[Page]]
    """By group: the pages whose write has not been started."""
    runs: dict[tuple[int, int, bytes], Run] = dataclasses.field(default_factory=dict)
    """The pages to touch."""
    reused: dict[tuple, Owner] = dataclasses.field(default_factory=dict)
    """The prefixes that requests have reused, by the names of their runs."""
    queued: set[tuple[int, bytes]] = dataclasses.field(default_factory=set)
    """The group and digest of every page that the round writes."""
    has_written: bool = False

    def touch(self, runs: Iterable[Run], reused_by: Owner | None = None) -> None:
        named = {_name(run): run for run in runs if run.digests}
        self.runs |= named
        if named and reused_by is not None:
            self.reused[tuple(named)] = reused_by

    def write(self, group: int, pages: list[Page]) -> None:
        self.pages[group] += pages
        self.queued.update((group, page.digest) for page in pages)

    def take(self, group: int, count: int) -> list[Page]:
        batch = self.pages[group][:count]
        del self.pages[group][:count]
        return batch

    def lost(self, found: np.ndarray) -> Iterator[tuple[Owner, dict[int, list[int]]]]:
        """Each reused prefix with holes in the store, and by group the columns of those.

        `found` has a flag for each page of `runs`. What this round writes is no hole.
        """
        holes, at = {}, 0
        for name, (group, start, digests) in self.runs.items():
            absent = np.flatnonzero(~found[at : at + len(digests)]).tolist()
            holes[name] = [start + i for i in absent if (group, digests[i]) not in self.queued]
            at += len(digests)
        for names, owner in self.reused.items():
            columns: dict[int, list[int]] = {}
            for name in filter(holes.get, names):
                columns.setdefault(name[0], []).extend(holes[name])
            if columns:
                yield owner, columns


def _name(run: Run) -> tuple[int, int, bytes]:
    return run.group, run.start, run.digests[-1]
