"""Freeing cached pages: only in the arena that is short, and only the shortfall."""

from kvjax.allocators.ledger import PageLedger
from kvjax.prefix.nodes import Node
from kvjax.prefix.radix import KEPT, SPARE, Lane, RadixTree


def make_room(tree: RadixTree, ledger: PageLedger, count: int) -> None:
    """Evict until `count` pages of `ledger` are free. That many must be available.

    Spare window pages and states go first, then the tails of leaves, and kept ones last: without
    them, the full-attention pages before them would be of no use.
    """
    if count <= len(ledger.free):
        return
    assert count <= ledger.num_available
    lane, num_full = tree.lane_of.get(ledger), tree.num_full.get(ledger, 0)
    in_use = []
    while (shortfall := count - len(ledger.free)) > 0:
        node = lane.queue.first() if lane else None
        is_spare = lane is not None and node is not None and lane.queue.rank(node)[0] == SPARE
        leaf = tree.leaves.first() if num_full and not is_spare else None
        if leaf is not None:
            pages_per_column = num_full + (len(lane.tracks) if lane else 0)
            tree.drop_tail(leaf, max(1, shortfall // pages_per_column))
            continue
        assert lane is not None
        assert node is not None
        if is_spare or not _all_held(lane, node):
            tree.drop_front(node, lane, max(1, shortfall // len(lane.tracks)))
        else:
            lane.queue.discard(node)
            in_use.append(node)
    for node in in_use:
        assert lane is not None
        # Evicting these would have freed nothing. They count as just used.
        if node.pages and tree.has_pages(node, lane):
            node.last_used = tree.clock
            lane.queue.put(node, (KEPT, tree.policy.rank(node)))


def _all_held(lane: Lane, node: Node) -> bool:
    return all(lane.ledger.holders[node.pages[t]].all() for t in lane.tracks)
