"""The part of the tree that has left the device.

A node is *warm* while the device half knows it. When it is evicted with pages on the host, it
turns *cold*: it still hangs under its parent, but in `host.cold` rather than `children`, so that
matching and evicting on the device never meet it. Publishing its prefix again makes it warm.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from kvjax.prefix.hashes import node_digests
from kvjax.prefix.nodes import NO_PAGES, Node, PrefixKey
from kvjax.prefix.radix import RadixTree


@dataclasses.dataclass(slots=True)
class Residency:
    """What a node has below the device."""

    pages: list[np.ndarray]
    """By track: a host page for each column, 0 for a hole. A root's are its encoder's pages."""
    is_cold: bool = False
    cold: dict[bytes, Node] = dataclasses.field(default_factory=dict)
    """The cold children. A cold node has no others."""
    kept: frozenset[int] = frozenset()
    """The window and state tracks whose pages let a request resume where one ended or branched."""
    digests: list[bytes] | None = None

    def is_empty(self) -> bool:
        return not self.cold and not any(map(np.count_nonzero, self.pages))

    def take_front(self, count: int) -> "Residency":
        """Move the first `count` columns to a new record."""
        front = Residency([pages[:count].copy() for pages in self.pages], self.is_cold)
        front.kept, self.pages = self.kept, [pages[count:].copy() for pages in self.pages]
        if self.digests is not None:
            front.digests, self.digests = self.digests[:count], self.digests[count:]
        return front


class ColdNodes:
    """Keeps the shape of the cold part in step with the warm part. It takes and frees no page."""

    def __init__(self, tree: RadixTree) -> None:
        self.tree = tree
        self.roots: dict[bytes, Node] = {}

    def nodes(self) -> Iterator[Node]:
        """Every node, warm or cold. For audits and other rare work only."""
        stack = [*self.tree.roots.values(), *self.roots.values()]
        while stack:
            node = stack.pop()
            yield node
            stack += [*node.children.values(), *node.host.cold.values()]

    def descend(self, namespace: bytes, key: PrefixKey) -> list[tuple[Node, int]]:
        """The nodes that match `key` from the root on, each with the column where it stops to."""
        node = self.tree.roots.get(namespace) or self.roots.get(namespace)
        path = []
        while node is not None:
            end = key.agrees_until(node) if node.parent else 0
            path.append((node, end))
            if end < node.end or end == key.end:
                break
            edge = key.edge(end)
            node = node.children.get(edge) or node.host.cold.get(edge)
        return path

    def insert(self, namespace: bytes, key: PrefixKey) -> list[Node]:
        """The nodes for all of `key`, from the root on. Those that are missing are added cold."""
        matches = self.descend(namespace, key) or [(self._add(None, namespace, bytearray(), 0), 0)]
        path, (node, end) = [node for node, _ in matches], matches[-1]
        if end < node.end:
            path[-1] = node = (self.split if node.host.is_cold else self.tree.split)(node, end)
        while node.end < key.end:
            start, end = node.end, key.run_end(node.end)
            node = self._add(node, key.edge(start), key.run(start, end), end)
            path.append(node)
        return path

    def split(self, node: Node, column: int) -> Node:
        """Give a cold node a new parent that ends at `column`, and return that parent."""
        size = (column - node.start) * self.tree.page_bytes
        upper = self._like(node, node.parent, node.edge, node.key[:size], column)
        upper.host = node.host.take_front(column - node.start)
        del node.key[:size]
        node.parent, node.start, node.edge = upper, column, bytes(node.key[: self.tree.page_bytes])
        upper.host.cold[node.edge] = node
        return upper

    def cool(self, node: Node, column: int) -> Node:
        """A cold node for the columns from `column` on, which the warm `node` is about to lose."""
        record, size = node.host, (column - node.start) * self.tree.page_bytes
        key = node.key[size:]
        if column == node.start:
            cold = self._like(node, node.parent, node.edge, key, node.end)
        else:
            node.host = record.take_front(column - node.start)
            cold = self._like(node, node, bytes(key[: self.tree.page_bytes]), key, node.end)
            cold.start = column
        record.is_cold, cold.is_junction = True, node.is_junction
        _adopt(cold, record)
        return cold

    def warm(self, node: Node) -> Node | None:
        """Give a new warm node what its cold twin has, and return the twin if there was one."""
        twin = self._siblings(node).pop(node.edge, None)
        if twin is None:
            node.host = self.new_record(node)
            return None
        assert twin.end == node.end
        twin.host.is_cold, node.is_junction = False, twin.is_junction
        _adopt(node, twin.host)
        return twin

    def absorb_child(self, node: Node) -> Node | None:
        """Join a cold node with its only child, if eviction cut both from one node. Return that.

        Otherwise a leaf that is evicted a page at a time would leave a node for each page.
        """
        if len(node.host.cold) != 1 or node.parent is None or node.is_junction:
            return None
        (child,) = node.host.cold.values()
        mine, theirs = node.host, child.host
        if (child.created, theirs.kept) != (node.created, mine.kept):
            return None
        node.key += child.key
        node.end, node.is_junction = child.end, child.is_junction
        theirs.pages = list(map(np.concatenate, zip(mine.pages, theirs.pages, strict=True)))
        theirs.digests = mine.digests + theirs.digests if mine.digests and theirs.digests else None
        _adopt(node, theirs)
        return child

    def remove(self, node: Node) -> Node | None:
        """Unlink a cold node, and return its parent."""
        del self._siblings(node)[node.edge]
        if node.parent is not None:
            node.parent.last_used = max(node.parent.last_used, node.last_used)
        return node.parent

    def digests(self, node: Node) -> list[bytes]:
        """`node_digests`, computed when first asked for."""
        unknown = []
        for ancestor in node.ancestry():
            if ancestor.host.digests is not None:
                break
            unknown.append(ancestor)
        for each in reversed(unknown):
            prior = self.digests(each.parent)[-1] if each.parent else b""
            each.host.digests = node_digests(each, prior, self.tree.page_bytes)
        assert node.host.digests is not None
        return node.host.digests

    def new_record(self, node: Node) -> Residency:
        length = node.end - node.start
        kinds = [track.retention.kind for track in self.tree.tracks]
        return Residency(
            [NO_PAGES if kind == "encoder" else np.zeros(length, np.intp) for kind in kinds]
        )

    def _siblings(self, node: Node) -> dict[bytes, Node]:
        return node.parent.host.cold if node.parent else self.roots

    def _add(self, parent: Node | None, edge: bytes, key: bytearray, end: int) -> Node:
        node = Node(parent, edge, key, end, len(self.tree.tracks))
        self._siblings(node)[edge] = node
        self.tree.num_created += 1
        node.created, node.last_used = self.tree.num_created, self.tree.clock
        node.host = self.new_record(node)
        node.host.is_cold = True
        return node

    def _like(
        self, model: Node, parent: Node | None, edge: bytes, key: bytearray, end: int
    ) -> Node:
        node = Node(parent, edge, key, end, len(self.tree.tracks))
        self._siblings(node)[edge] = node
        node.start, node.created, node.last_used = model.start, model.created, model.last_used
        node.uses, node.priority = model.uses, model.priority
        return node


def _adopt(node: Node, record: Residency) -> None:
    node.host = record
    for child in record.cold.values():
        child.parent = node
