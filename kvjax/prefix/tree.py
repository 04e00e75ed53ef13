"""The one radix tree: which pages hold which prefixes, on the device and on the host."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvjax.planning.plans import Group
from kvjax.prefix.arenas import Arena
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import NO_KEY, Node, TreeListener
from kvjax.prefix.policies import Policy
from kvjax.prefix.queue import EvictionQueue
from kvjax.prefix.rules import make_rules
from kvjax.prefix.rules.base import Context, Rule, TableRule
from kvjax.prefix.rules.paged import FullRule, LocalRule, PagedRule
from kvjax.prefix.rules.partial import PartialRule
from kvjax.prefix.rules.whole import EncoderRule, StateRule


class Tree:
    """Nodes, their locks, and the order in which leaves go. The rules keep the nodes' pages.

    Whoever is given a node must lock it or `prune` it, or an empty one would stay for good.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        new_arenas: Callable[[], list[Arena]],
        policy: Policy,
        page_size: int,
        pair_keys: bool = False,
    ) -> None:
        self.groups, self.policy, self._new_arenas = groups, policy, new_arenas
        self.page_size, self.page_bytes = page_size, page_size * (8 if pair_keys else 4)
        self.listeners: list[TreeListener] = []
        self.clock = 0
        """Counts admissions and releases. No decision depends on the time of day."""
        self.num_created = 0
        self._start_empty()

    def _start_empty(self) -> None:
        self.roots: dict[bytes, Node] = {}
        self.leaves: EvictionQueue[Node] = EvictionQueue()
        """The unlocked nodes that have device pages and no children on the device."""
        self.num_nodes = 0
        """Those on the device, private ones apart."""
        self.num_idle_columns = 0
        """The columns of the unlocked nodes on the device. Their full-attention pages can go."""
        self.arenas = self._new_arenas()
        context = Context(self.page_size, self.policy.rank, self.listeners)
        self.rules = rules = make_rules(self.groups, self.arenas, context)
        self.rule_of = [rule for rule in rules for _ in rule.groups]
        """By group."""
        self.tables = [rule for rule in rules if isinstance(rule, TableRule)]
        self.paged = [rule for rule in rules if isinstance(rule, PagedRule)]
        self.full = [rule for rule in rules if isinstance(rule, FullRule)]
        self.partial = [rule for rule in rules if isinstance(rule, PartialRule)]
        self.local = [rule for rule in rules if isinstance(rule, LocalRule)]
        self.states = [rule for rule in rules if isinstance(rule, StateRule)]
        self.encoders = [rule for rule in rules if isinstance(rule, EncoderRule)]
        first = 0
        for rule in self.tables:
            rule.tables = range(first, first := first + rule.width)
        self.paged_tables = [table for rule in self.paged for table in rule.tables]
        for rule in self.paged:
            rule.arena.paged_width += rule.width
            rule.arena.full_width += rule.width * rule.retention.is_full

    def num_evictable(self, rule: Rule) -> int:
        """The rule's cached pages that no sequence uses."""
        if isinstance(rule, PartialRule):
            return rule.num_evictable
        return self.num_idle_columns * rule.width

    def reset(self) -> None:
        """Start again with every page free, whatever state the tree is in."""
        evicted = [rule.num_evicted for rule in self.rules]
        self._start_empty()
        for rule, count in zip(self.rules, evicted, strict=False):
            rule.num_evicted = count
        for listener in self.listeners:
            listener.was_reset()

    def nodes(self, top: Node | None = None) -> Iterator[Node]:
        """Every node that is not private, or those from `top` down, parents first. It is slow."""
        stack = list(self.roots.values())[::-1] if top is None else [top]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children.values()))

    # Finding and adding nodes.

    def root(self, namespace: bytes, on_device: bool = True) -> Node:
        node = self.roots.get(namespace) or self._add(None, namespace, NO_KEY, 0)
        if on_device and not node.on_device:
            self._bring_on_device(node, 0, 0)
        return node

    def walk(self, node: Node, key: PrefixKey, on_device: bool = True) -> list[Node]:
        """The nodes below `node` that match `key`, split so that the last ends with the match."""
        path = []
        while node.end < key.end:
            child = node.children.get(key.edge(node.end))
            if child is None or (on_device and not child.on_device):
                break
            end = key.agrees_until(child)
            node = child if end == child.end else self.split(child, end)
            path.append(node)
        return path

    def insert(self, node: Node, key: PrefixKey) -> list[Node]:
        """The nodes below `node` for all of `key`. New ones are not on the device yet."""
        path = self.walk(node, key, on_device=False) if node.children else []
        node = path[-1] if path else node
        while node.end < key.end:
            start, end = node.end, key.run_end(node.end) if key.marks else key.end
            node = self._add(node, key.edge(start), _compact(key.view(start, end)), end)
            path.append(node)
        return path

    def publish(self, node: Node, key: PrefixKey, uses: float, priority: int) -> list[Node]:
        """Like `insert`, for nodes that are about to get device pages."""
        path = self.insert(node, key)
        for each in path:
            if not each.on_device:
                self._bring_on_device(each, uses, priority)
            elif each.priority < priority:
                each.priority = priority
        return path

    def add_private(self, parent: Node | None, end: int) -> Node:
        node = Node(parent, b"", NO_KEY, end, len(self.rules))
        node.is_private = node.on_device = True
        self.num_idle_columns += end - node.start
        return node

    def split(self, node: Node, column: int) -> Node:
        """Give the node a new parent that ends at `column`, and return that parent."""
        assert node.start < column < node.end
        assert node.parent is not None
        count = column - node.start
        size = count * self.page_bytes
        upper = Node(node.parent, node.edge, _compact(node.key[:size]), column, len(self.rules))
        upper.created, upper.last_used, upper.uses = node.created, node.last_used, node.uses
        upper.priority, upper.locks, upper.kept_from = node.priority, node.locks, node.kept_from[:]
        upper.on_device, upper.is_private = node.on_device, node.is_private
        node.key = _compact(node.key[size:])
        node.parent, node.start, node.edge = upper, column, bytes(node.key[: self.page_bytes])
        for rule in self.rules:
            rule.split(upper, node)
        if node.is_private:
            return upper
        self._siblings(upper)[upper.edge] = upper
        upper.children[node.edge] = node
        upper.num_device_children = int(node.on_device)
        self.num_nodes += node.on_device
        if node.host_pages:
            upper.host_pages = [pages[:count].copy() for pages in node.host_pages]
            node.host_pages = [pages[count:].copy() for pages in node.host_pages]
        if node.digests is not None:
            upper.digests, node.digests = node.digests[:count], node.digests[count:]
        for listener in self.listeners:
            listener.split(upper, node)
        if not node.on_device and not node.is_needed_by_host(column):
            self._drop(node)
        return upper

    def node_ending_at(self, node: Node, column: int) -> Node:
        """The first ancestor that ends at `column`, made by a split if there is none."""
        while node.parent is not None and node.start >= column:
            node = node.parent
        return node if node.end == column else self.split(node, column)

    def _siblings(self, node: Node) -> dict[bytes, Node]:
        return node.parent.children if node.parent else self.roots

    def _add(self, parent: Node | None, edge: bytes, key: memoryview, end: int) -> Node:
        node = Node(parent, edge, key, end, len(self.rules))
        (parent.children if parent else self.roots)[edge] = node
        self.num_created += 1
        node.created, node.last_used = self.num_created, self.clock
        return node

    def _bring_on_device(self, node: Node, uses: float, priority: int) -> None:
        node.on_device, node.last_used, node.uses, node.priority = True, self.clock, uses, priority
        self.num_nodes += 1
        if not node.locks:
            self.num_idle_columns += node.end - node.start
        if (parent := node.parent) is not None:
            parent.num_device_children += 1
            if not parent.locks:
                self.leaves.discard(parent)
        for listener in self.listeners:
            listener.came_on_device(node)

    # Locks.

    def lock(self, node: Node | None, stop: Node | None = None) -> None:
        """Protect the node and its ancestors below `stop` from eviction."""
        while node is not stop and node is not None:
            if not node.locks and node.on_device:
                self.num_idle_columns -= node.end - node.start
                if not node.num_device_children:
                    self.leaves.discard(node)
            node.locks += 1
            node = node.parent

    def unlock(self, node: Node | None, stop: Node | None = None) -> None:
        """Undo `lock`. The caller then prunes `node`."""
        while node is not stop and node is not None:
            node.locks -= 1
            if not node.locks and node.on_device:
                self.num_idle_columns += node.end - node.start
            node = node.parent

    # Removing pages and nodes.

    def prune(self, node: Node | None) -> None:
        """Queue the node if it is now an idle leaf; remove it and its like if it holds nothing."""
        while node is not None and not node.locks and not node.num_device_children:
            if node.on_device and any(node.pages) and not node.is_private:
                if self.full:
                    self.leaves.put(node, self.policy.rank(node))
                return
            if not node.on_device and node.is_needed_by_host(node.start):
                break
            if node.on_device and not node.is_private:
                for listener in self.listeners:
                    listener.cutting(node, node.start)
            node = self._drop(node)
        if node is not None and self.listeners:
            self.report_change(node)

    def cut_tail(self, leaf: Node, num_columns: int) -> None:
        """Evict up to that many of the last columns of an idle leaf."""
        column = leaf.end - num_columns if leaf.end - num_columns > leaf.start else leaf.start
        for listener in self.listeners:
            listener.cutting(leaf, column)
        if column > leaf.start:
            if not (leaf.host_pages and leaf.is_needed_by_host(column)):
                self._shorten(leaf, column)
                return
            self.split(leaf, column)
        self.prune(self._drop(leaf, is_eviction=True))

    def forget(self) -> None:
        """Make every node private, so that only those that sequences have locked stay."""
        for node in reversed(list(self.nodes())):
            for listener in self.listeners:
                if node.on_device:
                    listener.cutting(node, node.start)
                listener.removed(node)
            node.is_private, node.num_device_children, node.digests = True, 0, None
            node.key, node.children, node.host_pages = NO_KEY, {}, []
            if not node.locks:
                self._drop(node)
        self.roots, self.num_nodes = {}, 0

    def report_change(self, node: Node) -> None:
        if not node.is_private:
            for listener in self.listeners:
                listener.changed(node)

    def _shorten(self, leaf: Node, column: int) -> None:
        count = column - leaf.start
        for rule in self.rules:
            pages = rule.detach(leaf, (leaf.end - column) * rule.width)
            rule.give(pages)
            rule.num_evicted += len(pages)
        self.num_idle_columns -= leaf.end - column
        leaf.end, leaf.is_branch = column, False
        leaf.key = _compact(leaf.key[: count * self.page_bytes])
        if self.listeners:
            leaf.host_pages = [pages[:count] for pages in leaf.host_pages]
            self.report_change(leaf)
        if leaf.digests is not None:
            del leaf.digests[count:]

    def _drop(self, node: Node, is_eviction: bool = False) -> Node | None:
        """Take an idle node off the device, and out of the tree unless the host needs it.

        Returns its parent.
        """
        parent = node.parent
        for rule in self.rules:
            if pages := node.pages[rule.index]:
                rule.give(rule.detach(node, len(pages)))
                rule.num_evicted += len(pages) * is_eviction
        self.num_idle_columns -= (node.end - node.start) * node.on_device
        self.leaves.discard(node)
        if parent is not None and parent.last_used < node.last_used:
            parent.last_used = node.last_used
        if node.is_private:
            return parent
        if node.on_device:
            node.on_device = False
            self.num_nodes -= 1
            if parent is not None:
                parent.num_device_children -= 1
        if (
            node.host_pages
            and node.is_needed_by_host(node.start)
            and not self._join_with_child(node)
        ):
            self.report_change(node)
            return parent
        if (siblings := self._siblings(node))[node.edge] is node:
            del siblings[node.edge]
        for listener in self.listeners:
            listener.removed(node)
        # A stale entry of a queue may outlive the node, so leave it nothing large to keep alive.
        node.parent, node.key, node.host_pages, node.digests = None, NO_KEY, [], None
        return parent

    def _join_with_child(self, node: Node) -> bool:
        """Let a node's only child absorb it, if eviction has cut both from one node.

        Otherwise a leaf that goes to the host a page at a time would leave a node for each page.
        """
        if len(node.children) != 1 or node.parent is None or node.is_branch:
            return False
        (child,) = node.children.values()
        if (child.created, child.kept_from) != (node.created, node.kept_from):
            return False
        if not node.host_pages or not child.host_pages:
            return False
        pairs = zip(node.host_pages, child.host_pages, strict=True)
        child.host_pages = list(map(np.concatenate, pairs))
        child.digests = node.digests + child.digests if node.digests and child.digests else None
        child.parent, child.start, child.edge = node.parent, node.start, node.edge
        child.key = memoryview(b"".join([node.key, child.key]))
        node.parent.children[node.edge], node.children = child, {}
        self.report_change(child)
        return True


def _compact(key: memoryview) -> memoryview:
    """A key may view the ids of the request that it came from, while it is most of them."""
    return key if 4 * len(key) > 3 * len(key.obj) else memoryview(bytes(key))  # type: ignore[arg-type]
