"""Finds a running sequence that has decoded what a new request's prompt goes on with."""

import itertools

from kvjax.manager.sequence import SequenceState
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import Node

_MOST_EXAMINED = 16
"""Of the sequences that have the same prompt, a request looks at this many."""


class Offers:
    """Decoded pages are not in the tree until someone wants them, so decode steps never touch it.

    Instead, each sequence is filed once, under the node where its published pages end and the
    first ids after that. The number of those is a power of two, or zero, so that a request has
    few places to look.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._by_place: dict[tuple[Node, bytes], dict[SequenceState, None]] = {}
        self._place_of: dict[SequenceState, tuple[Node, bytes]] = {}

    def add(self, seq: SequenceState) -> None:
        """File a sequence, unless it is filed already."""
        if seq in self._place_of:
            return
        anchor, size = seq.holdings.anchor, 4 * self._page_size
        ids = seq.ids()[anchor.end * size : (anchor.end + 1) * size]
        self._place_of[seq] = place = anchor, ids[: 1 << len(ids).bit_length() >> 1]
        self._by_place.setdefault(place, {})[seq] = None

    def discard(self, seq: SequenceState) -> None:
        if (place := self._place_of.pop(seq, None)) is not None:
            del self._by_place[place][seq]
            if not self._by_place[place]:
                del self._by_place[place]

    def candidates(self, node: Node, ids: bytes) -> list[SequenceState]:
        """Some sequences that are anchored at `node`, and may go on as `ids` do after it."""
        if not self._place_of:
            return []
        size = 4 * self._page_size
        found: list[SequenceState] = []
        page = ids[node.end * size : (node.end + 1) * size]
        for length in (*(4 << power for power in reversed(range(self._page_size.bit_length()))), 0):
            found += itertools.islice(self._by_place.get((node, page[:length]), ()), _MOST_EXAMINED)
        return found


def has_decoded(seq: SequenceState, key: PrefixKey) -> bool:
    """Whether the sequence could publish the page that `key` has after the sequence's anchor."""
    column, length = seq.holdings.anchor.end, min(seq.num_final(), seq.shareable)
    if seq.holdings.locked is not seq.holdings.anchor or length // seq.rows.page_size <= column:
        return False
    return seq.key(column, column + 1).edge(column) == key.edge(column)
