"""Where each page of one prefix is, and how much of the prefix can be put together."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.prefix.nodes import PrefixKey

if TYPE_CHECKING:
    from kvjax.prefix.host import HostIndex

Masks = Sequence[np.ndarray]
"""By track, a flag for each column."""


class Prefix(NamedTuple):
    """All that a request could reuse. The key starts at column 0."""

    namespace: bytes
    key: PrefixKey
    encoder_columns: int
    spans: tuple[tuple[int, int], ...] = ()
    """Ranges of tokens inside which the request cannot resume, such as images."""


class Survey:
    """`device[t]` and `host[t]` give track `t`'s page for each column of the key, or 0.

    An encoder's columns are its own pages. It is wanted whole, whatever the prefix's length.
    """

    def __init__(self, index: "HostIndex", prefix: Prefix) -> None:
        namespace, key, encoder_columns, spans = prefix
        self.tracks, self.end = index.tree.tracks, key.end
        self.encoders = [t for t, k in enumerate(self.tracks) if k.retention.kind == "encoder"]
        size, self._can_end = self.tracks[0].page_size, np.ones(key.end + 1, np.bool_)
        for start, end in spans:
            self._can_end[start // size + 1 : -(-end // size)] = False
        lengths = [
            encoder_columns if t in self.encoders else key.end for t in range(len(self.tracks))
        ]
        self.device = [np.zeros(length, np.intp) for length in lengths]
        self.host = [np.zeros(length, np.intp) for length in lengths]
        for node, end in index.cold.descend(namespace, key):
            for t, (device, host) in enumerate(zip(node.pages, node.host.pages, strict=True)):
                if node.parent is None:
                    self.device[t][: len(device)], self.host[t][: len(host)] = device, host
                elif t not in self.encoders:
                    self.host[t][node.start : end] = host[: end - node.start]
                    if (first := node.end - len(device)) < end:
                        self.device[t][first:end] = device[: end - first]

    def in_memory(self) -> list[np.ndarray]:
        return [(device | host) > 0 for device, host in zip(self.device, self.host, strict=True)]

    def choose(
        self, have: Masks, costs: Masks, ledgers: Sequence[PageLedger]
    ) -> tuple[int, list[np.ndarray]]:
        """The last column at which a request could resume, and by track the columns that it needs.

        Args:
            have: The columns that can be had.
            costs: The columns that would take one of the available pages of the track's ledger.
        """
        # A copy waits for this answer, and it is nearly always the longest that could be.
        end = self.end
        for t, track in enumerate(self.tracks):
            if track.retention.kind == "full" and end and not have[t][hole := have[t].argmin()]:
                end = min(end, int(hole))
        if not self._can_end[end]:
            return self._search(have, costs, ledgers)
        needed, room = self._needed(end, True), {each: each.num_available for each in ledgers}
        for t, columns in enumerate(needed):
            room[ledgers[t]] -= int(np.count_nonzero(costs[t][columns]))
            if room[ledgers[t]] < 0 or np.count_nonzero(have[t][columns]) < len(columns):
                return self._search(have, costs, ledgers)
        return end, needed

    def _search(
        self, have: Masks, costs: Masks, ledgers: Sequence[PageLedger]
    ) -> tuple[int, list[np.ndarray]]:
        ends = np.arange(self.end + 1)
        room = {ledger: np.full(len(ends), ledger.num_available) for ledger in ledgers}
        with_encoder = all(have[t].all() for t in self.encoders)
        for t in self.encoders if with_encoder else ():
            room[ledgers[t]] -= np.count_nonzero(costs[t])
        if any(left[0] < 0 for left in room.values()):
            return self._search(
                [have[t] & (t not in self.encoders) for t in range(len(have))], costs, ledgers
            )
        fits = self._can_end.copy()
        for t, track in enumerate(self.tracks):
            if t not in self.encoders:
                firsts = track.first_column(ends)
                fits &= _count_between(~have[t], firsts) == 0
                room[ledgers[t]] -= _count_between(costs[t], firsts)
        end = int(
            np.flatnonzero(np.logical_and.reduce([fits, *(r >= 0 for r in room.values())]))[-1]
        )
        return end, self._needed(end, with_encoder)

    def _needed(self, end: int, with_encoder: bool) -> list[np.ndarray]:
        return [
            np.arange(len(self.host[t]) * with_encoder)
            if t in self.encoders
            else np.arange(track.first_column(end), end)
            for t, track in enumerate(self.tracks)
        ]


def _count_between(mask: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """For each `end`, how many of the columns `[firsts[end], end)` are flagged."""
    totals = np.concatenate([[0], np.cumsum(mask)])
    return totals - totals[firsts]
