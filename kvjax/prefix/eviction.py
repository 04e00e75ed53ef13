"""Freeing cached pages: only in the arena that is short, and only the shortfall."""

from collections.abc import Iterable

from kvjax.errors import OutOfPagesError
from kvjax.prefix.arenas import Arena
from kvjax.prefix.nodes import Node
from kvjax.prefix.rules.base import Rule
from kvjax.prefix.rules.partial import SPARE, PartialRule
from kvjax.prefix.tree import Tree


def num_available(tree: Tree, arena: Arena) -> int:
    """Pages that are free or evictable."""
    home = arena.home
    count = home.num_free + tree.num_idle_columns * home.full_width
    for rule in tree.partial:
        if rule.home is home:
            count += rule.num_evictable * rule.span
    return count // arena.span


def demand_by_home(rules: Iterable[Rule], counts: Iterable[int]) -> dict[Arena, int]:
    """The pages that it takes to give each rule its count of pages or states."""
    demand: dict[Arena, int] = {}
    for rule, count in zip(rules, counts, strict=True):
        demand[rule.home] = demand.get(rule.home, 0) + count * rule.span
    return demand


def check_available(tree: Tree, arena: Arena, count: int, num_returned: int = 0) -> None:
    """Raise unless `count` pages can be had, once `num_returned` others have been given back."""
    available = num_available(tree, arena)
    if (shortfall := count - available - num_returned) > 0:
        free = arena.num_free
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
    A kept state that spans pages is worth many tokens, so it competes by rank with other leaves
    than its own.
    """
    arena, count, queue = arena.home, count * arena.span, arena.queue
    while (shortfall := count - arena.num_free) > 0:
        item = queue.first() if tree.partial else None
        leaf = tree.leaves.first() if arena.full_width else None
        if leaf is not None and (item is None or not _goes_before(tree, item, leaf)):
            tree.cut_tail(leaf, _columns_to_cut(tree, arena, leaf, shortfall))
            continue
        assert item is not None
        node, rule = item[0], tree.rules[item[1]]
        assert isinstance(rule, PartialRule)
        rule.evict(node, shortfall)
        tree.report_change(node)
        if not any(node.pages):
            tree.prune(node)


def _goes_before(tree: Tree, item: tuple[Node, int], leaf: Node) -> bool:
    arena = tree.rules[item[1]].arena
    kind, rank = arena.queue.rank(item)
    if kind == SPARE or arena.home is arena:
        return kind == SPARE
    return rank < tree.leaves.rank(leaf) and item[0] not in leaf.ancestry()


def _columns_to_cut(tree: Tree, arena: Arena, leaf: Node, shortfall: int) -> int:
    """At least one, and otherwise no more than it takes. A leaf may lack some window pages."""
    for state in tree.states:  # A leaf's state goes with its last column.
        if state.home is arena:
            shortfall -= len(leaf.pages[state.index]) * state.span
    others = 0
    for rule in tree.local:
        if rule.arena is arena:
            others += len(leaf.pages[rule.index])
    return max(shortfall // arena.paged_width, (shortfall - others) // arena.full_width, 1)
