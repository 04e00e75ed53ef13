"""Recounts every page from its owners, and compares that with the books."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.errors import AuditError
from kvjax.manager.sequences import Sequence, SequenceTable
from kvjax.manager.sharing import Sharing
from kvjax.manager.steps import Step
from kvjax.prefix.host import HostIndex
from kvjax.prefix.nodes import Node
from kvjax.prefix.radix import RadixTree


class Claim(NamedTuple):
    owner: object
    ledger: PageLedger
    pages: np.ndarray


def audit(
    table: SequenceTable, tree: RadixTree, steps: Iterable[Step], sharing: Sharing | None = None
) -> None:
    nodes = list(tree.nodes())
    held = list(_holds(table, steps))
    for seq, incoming in sharing.incoming.items() if sharing else ():
        held += (Claim(seq, *each) for each in zip(table.ledgers, incoming.pages, strict=True))
    cached = [
        Claim(node, track.ledger, pages)
        for node in nodes
        for track, pages in zip(tree.tracks, node.pages, strict=True)
    ]
    for ledger in dict.fromkeys(track.ledger for track in tree.tracks):
        check_ledger(ledger, held, cached)
    _check_tree(tree, nodes, table)
    for seq in table.running():
        _check_sequence(table, tree, seq)
    if sharing and sharing.tiers is not None:
        sharing.tiers.audit()


def audit_host(index: HostIndex, holdings: Iterable[tuple[str, int, np.ndarray]]) -> None:
    """`holdings` gives the owner, track and host pages of each transfer."""
    nodes = list(index.cold.nodes())
    held = [Claim(owner, index.ledgers[t], pages) for owner, t, pages in holdings]
    cached = [
        Claim(node, ledger, pages[pages > 0])
        for node in nodes
        for ledger, pages in zip(index.ledgers, node.host.pages, strict=True)
    ]
    for ledger, queue in index.queues.items():
        check_ledger(ledger, held, cached)
        owners = {node for node in nodes if index.has_pages(node, ledger)}
        is_right = len(queue) == len(owners) and all(node in queue for node in owners)
        _require(is_right, f"The eviction queue of {ledger.name!r} has other nodes than it should")
    for node in nodes:
        record = node.host
        if record.is_cold and record.is_empty():
            raise AuditError(f"{node} has left the device and holds nothing.")
        for edge, child in record.cold.items():
            if edge in node.children or (child.parent, child.start) != (node, node.end):
                raise AuditError(f"{child} does not follow its parent.")


def check_ledger(ledger: PageLedger, held: list[Claim], cached: list[Claim]) -> None:
    free = [Claim("the free list", ledger, ledger.free.peek())]
    holders, caches, frees = (_count(ledger, claims) for claims in (held, cached, free))
    uses = (holders > 0) | (caches > 0)
    lost = ~uses & (frees == 0)
    lost[0] = False
    problems = {
        "is lost": lost,
        "is doubly owned": (frees + uses > 1) | (caches > 1),
        "has other holders than the ledger counts": holders != ledger.holders,
        "is not cached as the ledger says": (caches > 0) != ledger.cached,
    }
    for problem, wrong in problems.items():
        if wrong.any():
            page = int(wrong.argmax())
            owners = [
                str(claim.owner)
                for claim in (*held, *cached, *free)
                if claim.ledger is ledger and page in claim.pages
            ]
            raise AuditError(
                f"Page {page} of {ledger.name!r} {problem}. Owners: {', '.join(owners) or 'none'}."
            )
    _require(ledger.num_held == np.count_nonzero(holders), f"{ledger.name!r} miscounts held pages")


def _holds(table: SequenceTable, steps: Iterable[Step]) -> Iterator[Claim]:
    for seq in table.running():
        for t, ledger in enumerate(table.ledgers):
            yield Claim(seq, ledger, table.held(t, seq._row))
        for t, slot in seq._checkpoint.slots.items() if seq._checkpoint else ():
            yield Claim(seq, table.ledgers[t], np.array([slot]))
    for step in steps:
        for t, pages in step._reservation.holdings():
            yield Claim(step, table.ledgers[t], pages)


def _count(ledger: PageLedger, claims: list[Claim]) -> np.ndarray:
    mine = [claim for claim in claims if claim.ledger is ledger and len(claim.pages)]
    pages = np.concatenate([np.empty(0, np.intp), *(claim.pages for claim in mine)])
    if len(pages) and not 1 <= pages.min() <= pages.max() <= ledger.capacity:
        owner = next(c.owner for c in mine if c.pages.min() < 1 or c.pages.max() > ledger.capacity)
        raise AuditError(f"{owner} has a page of {ledger.name!r} outside 1..{ledger.capacity}.")
    return np.bincount(pages, minlength=ledger.capacity + 1)


def _check_tree(tree: RadixTree, nodes: list[Node], table: SequenceTable) -> None:
    pins = dict.fromkeys(nodes, 0)
    for seq in table.running():
        if seq._anchor is not None:
            _require(seq._anchor in pins, f"{seq} is anchored outside the tree")
            pins[seq._anchor] += 1
    _require(tree.num_nodes == len(nodes), "The tree miscounts its nodes")
    for t, track in enumerate(tree.tracks):
        count = sum(len(node.pages[t]) for node in nodes)
        _require(tree.num_cached[t] == count, f"The tree miscounts the pages of {track.name!r}")
    for node in nodes:
        length, is_idle = node.end - node.start, not node.children and not node.pins
        checks = {
            "has a wrong pin count": node.pins == pins[node],
            "does not follow its parent": node.start == (node.parent.end if node.parent else 0),
            "has a key of another length": len(node.key) == length * tree.page_bytes,
            "lacks full-attention pages": all(len(node.pages[t]) == length for t in tree.full),
            "is an empty leaf": not is_idle or any(map(len, node.pages)),
            "is queued wrongly as a leaf": (node in tree.leaves) == (is_idle and bool(tree.full)),
            "is queued wrongly for its windows or states": all(
                (node in lane.queue) == tree.has_pages(node, lane) for lane in tree.lanes
            ),
        }
        for problem, holds in checks.items():
            if not holds:
                raise AuditError(f"{node} {problem}.")


def _check_sequence(table: SequenceTable, tree: RadixTree, seq: Sequence) -> None:
    row, anchor = seq._row, seq._anchor
    computed = int(table.computed[row])
    _require(table.reserved[row] * table.page_size >= computed, f"{seq} lacks its last page")
    for t in table.sliding:
        needed = tree.tracks[t].retention.first_needed(computed) // table.page_size
        _require(table.first[t][row] <= needed, f"{seq} lacks a page of its window")
    for t in table.stateful:
        _require(bool(table.state[t][row]) == bool(computed), f"{seq} lacks its state")
    for t in tree.full if anchor is not None else ():
        assert anchor is not None
        same = np.array_equal(table.pages[t][row, : anchor.end], tree.gather(anchor, t, 0))
        _require(same, f"{seq} does not hold the pages of its shared prefix")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise AuditError(f"{problem}.")
