"""Takes one prefix, and all that continues it, out of the tree."""

from kvjax.errors import SequenceError
from kvjax.prefix.hashes import chain, encoder_digests, node_digests, root_digest
from kvjax.prefix.nodes import NEVER, Node
from kvjax.tiers.placement.host_index import HostIndex
from kvjax.tiers.placement.survey import Prefix, descend


class Purge:
    """The pages of `prefix` from the column `first` on. Constructing it changes nothing.

    All of a namespace attends to its encoder's output, so that goes only with all of it.
    """

    def __init__(self, index: HostIndex, prefix: Prefix, first: int) -> None:
        self._index, self._tree, self._prefix, self._first = index, index.tree, prefix, first
        self._takes_root = bool(prefix.encoder_columns) and not first
        path = descend(self._tree, prefix)
        self._top = next((node for node, end in path if end > first or self._takes_root), None)
        if self._top is not None and self._top.locks:
            raise SequenceError(
                f"{self._top.locks} running sequence(s) use this prefix. Release or retract them, "
                "then purge it."
            )

    def stored_names(self) -> list[tuple[int, bytes]]:
        """The group and digest of each page that storage may have, as far as they are known."""
        tree, prefix, key = self._tree, self._prefix, self._prefix.key
        own = chain(root_digest(prefix.namespace), key.view(0, key.end), key.page_bytes, key.marks)
        paged = dict.fromkeys(own[self._first :])
        for node in self._nodes():
            if node.parent is not None:
                digests = node_digests(node, tree.page_bytes)
                paged |= dict.fromkeys(digests[max(self._first - node.start, 0) :])
        encoder = encoder_digests(prefix.namespace, prefix.encoder_columns * self._takes_root)
        return [
            (index, digest)
            for index, group in enumerate(tree.groups)
            for digest in (encoder if group.retention.is_encoder else paged)
        ]

    def remove_from_memory(self) -> None:
        tree, top = self._tree, self._top
        if top is None:
            return
        if top.start < self._first:
            upper = tree.split(top, self._first)
            if not upper.children:  # The rest had no pages, so the split has dropped it.
                tree.prune(upper)
                return
        nodes = self._nodes()
        self._index.forget(nodes)
        for node in reversed(nodes):
            if node.on_device:
                tree.cut_tail(node, NEVER)

    def _nodes(self) -> list[Node]:
        return [] if self._top is None else list(self._tree.nodes(self._top))
