"""Draws the tree as text. Token ids, salts and digests are private, so none is shown."""

from collections.abc import Iterable

from kvjax.planning.limits import check_int
from kvjax.prefix.nodes import Node
from kvjax.prefix.tree import Tree


def format_tree(tree: Tree, max_nodes: int) -> str:
    max_nodes = check_int("max_nodes", max_nodes, 1)
    lines: list[str] = []
    roots = _on_device(tree.roots.values())
    stack = [(root, f"namespace {i}", "") for i, root in enumerate(roots)][::-1]
    while stack and len(lines) < max_nodes:
        node, lead, indent = stack.pop()
        lines.append(lead + _describe(tree, node))
        for i, child in enumerate(reversed(_on_device(node.children.values()))):
            branch, below = ("├─ ", "│  ") if i else ("└─ ", "   ")
            stack.append((child, indent + branch, indent + below))
    if stack:
        lines.append(f"… and {tree.num_nodes - len(lines):,} more nodes")
    return "\n".join(lines) or "(empty)"


def _on_device(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.on_device]


def _describe(tree: Tree, node: Node) -> str:
    size = tree.page_size
    span = f"tokens {node.start * size}..{node.end * size}" if node.parent else ""
    facts = [
        f"{group.name}={len(node.pages[rule.index]) // rule.width}"
        for group, rule in zip(tree.groups, tree.rule_of, strict=True)
        if node.pages[rule.index]
    ]
    if ending_here := node.locks - sum(child.locks for child in node.children.values()):
        facts.append(f"pinned by {ending_here}")
    return f"{span}  {', '.join(facts)}".rstrip()
