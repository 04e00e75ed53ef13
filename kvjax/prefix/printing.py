"""Draws the tree as text. Token ids, salts and digests are private, so none is shown."""

from kvjax.planning.limits import check_int
from kvjax.prefix.nodes import Node
from kvjax.prefix.radix import RadixTree


def format_tree(tree: RadixTree, page_size: int, max_nodes: int) -> str:
    max_nodes = check_int("max_nodes", max_nodes, 1)
    lines: list[str] = []
    stack = [(root, f"namespace {i}", "") for i, root in enumerate(tree.roots.values())][::-1]
    while stack and len(lines) < max_nodes:
        node, lead, indent = stack.pop()
        lines.append(lead + _describe(tree, node, page_size))
        for i, child in enumerate(reversed(node.children.values())):
            branch, below = ("├─ ", "│  ") if i else ("└─ ", "   ")
            stack.append((child, indent + branch, indent + below))
    if stack:
        lines.append(f"… and {tree.num_nodes - len(lines):,} more nodes")
    return "\n".join(lines) or "(empty)"


def _describe(tree: RadixTree, node: Node, page_size: int) -> str:
    span = f"tokens {node.start * page_size}..{node.end * page_size}" if node.parent else ""
    pairs = zip(tree.tracks, node.pages, strict=True)
    facts = [f"{track.name}={len(pages)}" for track, pages in pairs if len(pages)]
    if node.pins:
        facts.append(f"pinned by {node.pins}")
    return f"{span}  {', '.join(facts)}".rstrip()
