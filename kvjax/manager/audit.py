"""Finds every page's owner anew, and compares that with the counts."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.errors import AuditError
from kvjax.manager.sequence import SequenceState
from kvjax.manager.work import Work
from kvjax.prefix.arenas import Arena
from kvjax.prefix.nodes import Node
from kvjax.prefix.rules.base import Rule
from kvjax.prefix.tree import Tree


class Claim(NamedTuple):
    owner: object
    rule: Rule
    pages: Pages


def audit(tree: Tree, seqs: list[SequenceState], works: list[Work]) -> None:
    locks = collections.Counter(node for seq in seqs for node in seq.holdings.locked.ancestry())
    nodes = [*tree.nodes(), *(node for node in locks if node.is_private)]
    claims = list(_claims(tree, nodes, seqs, works))
    for arena in tree.arenas:
        _check_owners(arena, [claim for claim in claims if claim.rule.arena is arena])
    for rule in tree.rules:
        taken = sum(len(claim.pages) for claim in claims if claim.rule is rule)
        idle = sum(len(n.pages[rule.index]) - rule.num_pinned(n) * rule.width for n in nodes)
        name = tree.groups[rule.groups.start].name
        require(
            (rule.num_taken, tree.num_evictable(rule)) == (taken, idle), f"{name!r} miscounts pages"
        )
    require(set(locks) <= set(nodes), "A sequence has locked a node outside the tree")
    num_nodes = sum(node.on_device and not node.is_private for node in nodes)
    require(tree.num_nodes == num_nodes, "The tree miscounts its nodes")
    for node in nodes:
        _check_node(tree, node, locks[node])
    _check_pins(tree, seqs)
    for seq in seqs:
        _check_sequence(tree, seq)


def _claims(
    tree: Tree, nodes: list[Node], seqs: list[SequenceState], works: list[Work]
) -> Iterator[Claim]:
    for rule in tree.rules:
        for seq in seqs:
            holdings = seq.holdings
            yield Claim(seq, rule, rule.owned(holdings.by_rule[rule.index], holdings.locked))
            if seq.incoming is not None:
                yield Claim(seq, rule, seq.incoming.pages[rule.index])
        for work in works:
            yield Claim(f"step {work.number}", rule, work.fresh_pages(rule.index))
        for node in nodes:
            yield Claim(node, rule, node.pages[rule.index])


def _check_owners(arena: Arena, claims: list[Claim]) -> None:
    owners = [(str(claim.owner), np.array(claim.pages)) for claim in claims if claim.pages]
    owners.append(("the free list", arena.free.peek()))
    for guest in arena.guests:
        is_assembled = np.ones(guest.capacity + 1, np.bool_)
        is_assembled[[0, *np.setdiff1d(guest.peek(), guest.idle)]] = False
        owners.append(("the recurrent states", guest.pages[is_assembled].ravel()))
    pages, capacity = np.concatenate([own for _, own in owners]), arena.free.capacity
    if len(outside := pages[(pages < 1) | (pages > capacity)]):
        page, problem = int(outside[0]), f"is outside 1..{capacity}"
    else:
        counts = np.bincount(pages, minlength=capacity + 1)[1:]
        if (counts == 1).all():
            return
        page = 1 + int((counts != 1).argmax())
        problem = "is doubly owned" if counts[page - 1] else "is lost"
    names = ", ".join(name for name, own in owners if page in own) or "none"
    raise AuditError(f"Page {page} of {arena.name!r} {problem}. Owners: {names}.")


def _check_node(tree: Tree, node: Node, locks: int) -> None:
    length = node.end - node.start
    is_idle_leaf = node.on_device and not node.num_device_children and not node.locks
    checks = {
        "has a wrong lock count": node.locks == locks,
        "does not follow its parent": node.start == (node.parent.end if node.parent else 0),
        "has a key of another length": node.is_private or len(node.key) == length * tree.page_bytes,
        "miscounts its children": (
            node.num_device_children == sum(child.on_device for child in node.children.values())
        ),
        "has the wrong number of full-attention pages": all(
            len(node.pages[rule.index]) == length * rule.width * node.on_device
            for rule in tree.full
        ),
        "is an empty leaf": not is_idle_leaf or any(node.pages),
        "has left the device with pages, or for nothing": node.on_device
        or (node.is_needed_by_host(node.start) and not any(node.pages)),
        "is queued wrongly as a leaf": (node in tree.leaves) == (is_idle_leaf and bool(tree.full)),
        "is queued wrongly for its windows or states": all(
            ((node, rule.index) in rule.arena.queue)
            == (len(node.pages[rule.index]) > rule.num_pinned(node) * rule.width)
            for rule in tree.partial
        ),
    }
    for problem, holds in checks.items():
        if not holds:
            raise AuditError(f"{node} {problem}.")


def _check_pins(tree: Tree, seqs: list[SequenceState]) -> None:
    for rule in tree.partial:
        pins = collections.defaultdict(list)
        for seq in seqs:
            held = seq.holdings.by_rule[rule.index]
            if held.lender is not None:
                pins[held.lender].append(rule.first_cached(held.lender))
            for node in seq.holdings.locked.ancestry() if rule.retention.is_local else ():
                if (first := max(held.first, node.start)) < node.end:
                    pins[node].append(first)
        name = tree.groups[rule.groups.start].name
        found = {node: sorted(columns) for node, columns in pins.items()}
        require(found == rule.pins, f"{name!r} has other pins than its sequences account for")


def _check_sequence(tree: Tree, seq: SequenceState) -> None:
    holdings, problem = seq.holdings, None
    for rule in tree.paged:
        held, node = holdings.by_rule[rule.index], holdings.locked
        if held.first + len(held.pages) // rule.width != seq.num_columns():
            problem = "lacks its last page, or has too many"
        elif held.first > rule.columns_at(seq.computed, 0).start:
            problem = "lacks a page of its window"
        elif held.pages[: rule.offset(held, node.end)] != rule.gather(node, held.first):
            problem = "does not have the pages of its shared prefix"
    for state in tree.states:
        if bool(holdings.by_rule[state.index].pages) != bool(seq.computed):
            problem = "lacks its state"
    if problem is not None:
        raise AuditError(f"{seq} {problem}.")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise AuditError(f"{problem}.")
