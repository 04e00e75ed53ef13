"""Freeing cached pages: only in the arena that is short, and only the shortfall."""

from kvjax.allocators.ledger import PageLedger
from kvjax.prefix.nodes import Node
from kvjax.prefix.radix import KEPT, SPARE, Lane, RadixTree


def make_room(tree: RadixTree, ledger: PageLedger, count: int) -> None:
    """Evict until `count` pages of `ledger` are free. That many must be available.

    Spare window pages and states go first, then the tails of leaves, and kept ones last: without
    them, the full-attention pages before them would be of no use.
    """
    if (shortfall := count - len(ledger.free)) <= 0:
        return
    num_full = tree.num_full[ledger]
    if (lane := tree.lane_of.get(ledger)) is not None:
        _evict_with_lane(tree, lane, count, num_full)
        return
    while shortfall > 0:
        leaf = tree.leaves.first()
        assert leaf is not None
        tree.drop_tail(leaf, shortfall // num_full or 1)
        shortfall = count - len(ledger.free)


def _evict_with_lane(tree: RadixTree, lane: Lane, count: int, num_full: int) -> None:
    ledger, in_use = lane.ledger, []
    while (shortfall := count - len(ledger.free)) > 0:
        node = lane.queue.first()
        is_spare = node is not None and lane.queue.rank(node)[0] == SPARE
        leaf = tree.leaves.first() if num_full and not is_spare else None
        if leaf is not None:
            tree.drop_tail(leaf, shortfall // (num_full + len(lane.tracks)) or 1)
            continue
        assert node is not None
        if is_spare or not _all_held(lane, node):
            tree.drop_front(node, lane, shortfall // len(lane.tracks) or 1)
        else:
            lane.queue.discard(node)
            in_use.append(node)
    for node in in_use:
        # Evicting these would have freed nothing. They count as just used.
        if node.pages and tree.has_pages(node, lane):
            node.last_used = tree.clock
            lane.queue.put(node, (KEPT, tree.policy.rank(node)))


def _all_held(lane: Lane, node: Node) -> bool:
    return all(lane.ledger.holders[node.pages[t]].all() for t in lane.tracks)
