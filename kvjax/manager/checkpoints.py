"""Checkpoints of recurrent state from the middle of a prefill step: where, and in which slots."""

from collections.abc import Callable, Iterable

from kvjax.manager.lookahead import last_boundary
from kvjax.manager.sequence import SequenceState
from kvjax.manager.work import Chunk
from kvjax.planning.buckets import MAX_CHECKPOINTS
from kvjax.prefix.arenas import Arena
from kvjax.prefix.eviction import demand_by_home, make_room, num_available
from kvjax.prefix.resuming import keep
from kvjax.prefix.tree import Tree

TEMPLATE_TOKENS = 8
"""A chat template may drop this many of a prompt's last tokens when it renders the next turn."""
QUESTION_TOKENS = (64, 256, 1024, 4096)
"""Guesses at how much of a new prompt follows a prefix that later ones will share."""


def reserve(tree: Tree, chunks: Iterable[Chunk]) -> None:
    """Give the chunks slots for their checkpoints, once the step has all that it cannot do without.

    One that a request is likely to want may evict. A guess takes only memory that is free.
    """
    prefills = [c for c in chunks if c.seq.publishes and c.start < c.seq.prefill_end]
    for chunk in prefills:
        seq = chunk.seq
        likely = seq.expected_branch, seq.branch_at, _turn_start(seq), seq.prefill_end - 1
        _take(tree, chunk, likely, lambda home: num_available(tree, home))
    for chunk in prefills:
        guesses = [*(chunk.seq.prefill_end - count for count in QUESTION_TOKENS), chunk.base]
        new = [length for length in guesses if length > chunk.seq.num_matched]
        _take(tree, chunk, new, lambda home: home.num_free)
        chunk.checkpoints.sort()


def publish(tree: Tree, chunk: Chunk) -> None:
    """Give a committed chunk's checkpoints to the nodes that its sequence has just published."""
    seq, anchor, size = chunk.seq, chunk.seq.holdings.anchor, tree.page_size
    published = min(anchor.end * size, seq.shareable) if seq.publishes else 0
    for i, length in enumerate(chunk.checkpoints):
        node = tree.node_ending_at(anchor, length // size) if length <= published else None
        for rule in tree.states:
            slots = chunk.checkpoint_slots[rule.index][i * rule.width : (i + 1) * rule.width]
            if node is None or node.pages[rule.index]:
                rule.give(slots)
            else:
                rule.add(node, slots)
        if node is not None and node.is_branch:
            keep(tree, node)
    if chunk.start < (length := _turn_start(seq)) <= published:
        keep(tree, tree.node_ending_at(anchor, length // size))


def _turn_start(seq: SequenceState) -> int:
    """Where a chat's next turn can resume, whatever the template does to this prompt's end.

    It is 0 if this prompt went on from the very end of a cached one: its template drops nothing.
    """
    if 0 < seq.num_cached == seq.num_matched and not seq.branch_at:
        return 0
    return _boundary(seq, seq.prefill_end - TEMPLATE_TOKENS)


def _boundary(seq: SequenceState, length: int) -> int:
    return last_boundary(seq.identity.spans, length, seq.rows.page_size)


def _take(tree: Tree, chunk: Chunk, lengths: Iterable[int], room: Callable[[Arena], int]) -> None:
    """Add a checkpoint at the last boundary up to each length, for as long as there is room."""
    demand = demand_by_home(tree.states, (rule.width for rule in tree.states))
    for length in (_boundary(chunk.seq, each) for each in lengths):
        is_inside = chunk.start < length < chunk.base and length <= chunk.seq.shareable
        if not is_inside or length in chunk.checkpoints:
            continue
        is_short = any(room(home) < count for home, count in demand.items())
        if is_short or len(chunk.checkpoints) == MAX_CHECKPOINTS:
            return
        for home, count in demand.items():
            make_room(tree, home, count)
        chunk.add_checkpoint(length, {rule.index: rule.take(rule.width) for rule in tree.states})
