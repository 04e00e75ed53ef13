"""Where a request can resume, and which window pages and states are worth keeping for that."""

import itertools

from kvjax.prefix.nodes import Node
from kvjax.prefix.rules.base import Rule
from kvjax.prefix.tree import Tree


def last_resumable(tree: Tree, node: Node, limit: int) -> tuple[int, Rule | None]:
    """The last column up to `limit` at which the path to `node` has what every rule needs.

    Also returns the rule that cut the most off `limit`, if any did.
    """
    culprit = None
    while True:
        end, strictest = limit, None
        for rule in tree.partial:
            if (possible := rule.last_resumable(node, limit)) < end:
                end, strictest = possible, rule
        if end == limit:
            return limit, culprit
        limit, culprit = end, culprit or strictest


def keep(tree: Tree, node: Node) -> None:
    """Rank what is needed to resume at the node's end behind all spare pages."""
    for rule in tree.partial:
        rule.keep(node, tree.clock)


def stop_keeping(tree: Tree, node: Node) -> None:
    """Undo `keep`, since the conversation that ended at `node` has gone on."""
    branch = node
    while not branch.is_branch and branch.parent is not None:
        branch = branch.parent
    for rule in tree.partial:
        rule.stop_keeping(node, branch.end)


def stop_keeping_earlier_states(tree: Tree, node: Node) -> None:
    """Likewise for the states since the last branch, which were kept in case it went on there."""
    for each in itertools.takewhile(lambda each: not each.is_branch, node.ancestry()):
        for rule in tree.states:
            rule.stop_keeping(each, each.start)
