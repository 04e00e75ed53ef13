"""Freeing cached pages: only in the arena that is short, and only the shortfall."""

from kvjax.errors import OutOfPagesError
from kvjax.prefix.nodes import Node
from kvjax.prefix.rules.base import Arena
from kvjax.prefix.rules.partial import SPARE, PartialRule
from kvjax.prefix.tree import Tree


def num_available(tree: Tree, arena: Arena) -> int:
    """Pages that are free or evictable."""
    count = arena.free.num_free + tree.num_idle_columns * arena.full_width
    for rule in tree.partial:
        if rule.arena is arena:
            count += rule.num_evictable
    return count


def check_available(tree: Tree, arena: Arena, count: int, num_returned: int = 0) -> None:
    """Raise unless `count` pages can be had, once `num_returned` others have been given back."""
    available = num_available(tree, arena)
    if (shortfall := count - available - num_returned) > 0:
        free = arena.free.num_free
        raise OutOfPagesError(
            f"Group {arena.name!r} needs {count} pages; {free + num_returned} are free and "
            f"{available - free} evictable, {shortfall} short. Release or retract a "
            "sequence, run fewer tokens, or plan more memory.",
            shortfall,
            arena.name,
        )


def make_room(tree: Tree, arena: Arena, count: int) -> None:
    """Evict until `count` pages of `arena` are free. That many must be available.

    Spare window pages and states go first, then the tails of leaves, then spare ones that are
    still gathering. Kept ones go last: the full-attention pages before them would be of no use.
    """
    free, queue = arena.free, arena.queue
    while (shortfall := count - free.num_free) > 0:
        item = queue.first() if tree.partial else None
        is_spare = item is not None and queue.rank(item)[0] == SPARE
        if arena.full_width and not is_spare and (leaf := tree.leaves.first()) is not None:
            tree.cut_tail(leaf, _columns_to_cut(tree, arena, leaf, shortfall))
            continue
        assert item is not None
        node, rule = item[0], tree.rules[item[1]]
        assert isinstance(rule, PartialRule)
        rule.evict(node, shortfall)
        tree.report_change(node)
        if not any(node.pages):
            tree.prune(node)


def _columns_to_cut(tree: Tree, arena: Arena, leaf: Node, shortfall: int) -> int:
    """At least one, and otherwise no more than it takes. A leaf may lack some window pages."""
    others = 0
    for rule in tree.local:
        if rule.arena is arena:
            others += len(leaf.pages[rule.index])
    return max(shortfall // arena.paged_width, (shortfall - others) // arena.full_width, 1)
