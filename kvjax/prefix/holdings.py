"""One sequence's pages: those that it owns, and those that it borrows from the tree."""

from kvjax.allocators.free_list import Pages
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import NEVER, Node
from kvjax.prefix.rules.base import Holding, Write
from kvjax.prefix.tree import Tree


class Holdings:
    """A `Holding` for each rule, and the lock that keeps the borrowed pages alive.

    The sequence shares the columns up to `anchor.end` for good. After a fork or a truncation it
    also borrows a *tail*, the nodes from there down to `locked`. Its next step writes to those
    pages, and so copies them first.
    """

    __slots__ = ("anchor", "by_rule", "locked", "root", "stale_from", "tree")

    def __init__(self, tree: Tree, root: Node, node: Node, like: "Holdings | None" = None) -> None:
        """Start from the end of `node`, or with the pages of `like`, which owns none of them."""
        self.tree, self.root, self.locked = tree, root, node
        self.anchor: Node = node if like is None else like.anchor
        self.stale_from = 0
        """The first column whose page the device's tables may not have, or `NEVER`."""
        tree.lock(node)
        self.by_rule: list[Holding] = []
        for rule in tree.rules:
            held = rule.share(like.by_rule[rule.index], node) if like else rule.borrow(node, root)
            self.by_rule.append(held)

    def release(self) -> None:
        tree, node = self.tree, self.locked
        node.last_used = tree.clock
        for rule in tree.rules:
            rule.release(self.by_rule[rule.index], node)
        tree.unlock(node)
        tree.prune(node)

    def is_in_place(self) -> bool:
        """Whether the device has all the pages, and a step can write to them without a copy."""
        return self.stale_from == NEVER and self.locked is self.anchor

    def has_encoder(self) -> bool:
        """Whether the sequence has the pages of its encoder's output, in every such group."""
        encoders = self.tree.encoders
        return bool(encoders) and all(self.by_rule[rule.index].pages for rule in encoders)

    # Giving pages to the tree.

    def publish(self, key: PrefixKey, uses: float, priority: int) -> list[Node]:
        """Let other requests find the columns of `key`, which starts at the anchor's end."""
        self.anchor.last_used = self.tree.clock
        path = self.tree.publish(self.anchor, key, uses, priority)
        self._hand_to(path)
        self.anchor = self.locked
        return path

    def fork(self, num_whole: int, num_columns: int) -> "Holdings":
        """The same pages for another sequence. Neither will write to the first `num_whole`."""
        tree = self.tree
        if self.locked is self.anchor and self.anchor.end < num_whole:
            self._hand_to([tree.add_private(self.anchor, num_whole)])
            self.anchor = self.locked
        states = [rule for rule in tree.states if rule.is_writable(self.by_rule[rule.index])]
        if states or (tree.paged and self.locked.end < num_columns):
            self._hand_to([tree.add_private(self.locked, num_columns)])
            for rule in states:
                rule.lend_from(self.locked, self.by_rule[rule.index])
        return Holdings(tree, self.root, self.locked, like=self)

    def _hand_to(self, path: list[Node]) -> None:
        """Give the sequence's pages to the nodes that follow `locked`, and borrow them back."""
        old, self.locked = self.locked, path[-1]
        self.tree.lock(self.locked, old)
        for rule in self.tree.paged:
            held = self.by_rule[rule.index]
            for node in path:
                if (changed_from := rule.hand_to(node, held)) < self.stale_from:
                    self.stale_from = changed_from
        for local in self.tree.local:
            local.use(self.by_rule[local.index].first, self.locked, old)

    # Steps.

    def commit(self, write: Write, fresh: list[Pages]) -> None:
        """Take a dispatched step's pages. The others that borrow the same tail must come first."""
        tree = self.tree
        if (tail := write.taken_over) is not None:
            self._unlock_below(self.anchor)
            for paged in tree.paged:
                paged.take_over(self.by_rule[paged.index], tail)
            for state in tree.states:
                state.take_over(self.by_rule[state.index], tail)
            tree.prune(tail)
        for rule in tree.rules:
            rule.commit(self.by_rule[rule.index], write, fresh[rule.index], self.root)
        if (tail := self.locked) is not self.anchor:
            self._unlock_below(self.anchor)
            tree.prune(tail)
        self.stale_from = NEVER
        for encoder in tree.encoders:
            if (pages := fresh[encoder.index]) and pages is not self.by_rule[encoder.index].pages:
                self.stale_from = 0  # It has taken the pages of a request that was first.

    def resend_from(self, column: int) -> None:
        self.stale_from = min(self.stale_from, column)

    def receive(self, length: int, encoder_len: int, pages: list[Pages]) -> None:
        """Take pages that another process has filled, to go on from `length` tokens."""
        for rule, own in zip(self.tree.rules, pages, strict=True):
            if own or (rule.retention.is_local and length > self.anchor.end * rule.page_size):
                columns = rule.columns_at(length, encoder_len)
                rule.receive(self.by_rule[rule.index], self.locked, columns, own, self.root)
        self.stale_from = 0

    # Letting go.

    def slide(self, column: int) -> None:
        """Let go of the pages that are not needed to go on from `column`."""
        for rule in self.tree.local:
            rule.slide(self.by_rule[rule.index], self.locked, rule.first_column(column))

    def can_rewind(self, length: int) -> bool:
        """Whether each window still has the pages to go on from an earlier length."""
        return all(
            self.by_rule[rule.index].first <= rule.columns_at(length, 0).start
            for rule in self.tree.local
        )

    def trim(self, num_whole: int, num_columns: int) -> None:
        """Keep `num_columns`, and be ready to write to those from `num_whole` on."""
        tree, old = self.tree, self.locked
        for rule in tree.paged:
            rule.trim(self.by_rule[rule.index], old, num_columns)
        if num_whole < self.anchor.end:
            self.anchor.last_used = tree.clock
            self.anchor = tree.node_ending_at(self.anchor, num_whole)
        if num_columns < old.end:
            self._unlock_below(tree.node_ending_at(old, num_columns))
            tree.prune(old)

    def _unlock_below(self, node: Node) -> None:
        for rule in self.tree.local:
            rule.stop_using(self.by_rule[rule.index].first, self.locked, node)
        self.tree.unlock(self.locked, node)
        self.locked = node

    # Checkpoints of recurrent state.

    def save_states(self) -> None:
        for rule in self.tree.states:
            rule.save(self.by_rule[rule.index])

    def publish_saved_states(self, column: int) -> Node:
        node = self.tree.node_ending_at(self.anchor, column)
        for rule in self.tree.states:
            rule.hand_saved_to(node, self.by_rule[rule.index])
        return node

    def drop_saved_states(self) -> None:
        for rule in self.tree.states:
            rule.drop_saved(self.by_rule[rule.index])
