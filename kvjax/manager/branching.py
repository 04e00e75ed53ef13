"""Forking a sequence and rewinding one. Neither takes a page: copies wait for the next write."""

from kvjax.manager.admission import truncated
from kvjax.manager.lookahead import last_boundary
from kvjax.manager.overlap import Overlap
from kvjax.manager.sequence import Sequence, SequenceState
from kvjax.manager.sharing import Sharing
from kvjax.prefix.nodes import NEVER


def fork(sharing: Sharing, overlap: Overlap, parent: SequenceState) -> Sequence:
    """A new sequence that borrows all of the parent's pages and state. A row must be free."""
    sharing.publish(parent)
    sharing.stop_waiting(parent)
    computed, known = parent.computed, parent.known
    holdings = parent.holdings.fork(parent.num_final() // sharing.page_size, parent.num_columns())
    child = SequenceState(parent.rows, parent.ids(), parent.identity, parent.max_cached)
    child.start_running(handle := Sequence(child))
    child.start_from(holdings, computed, parent.moves)
    child.inherit(parent)
    overlap.copy(parent.row, child.row)
    if parent.rows.plan.pair_keys and computed == known:
        # The last position's KV depends on a next token, which each fork chooses for itself.
        _rewind(sharing, overlap, child, known - 1, known)
    child.num_cached = child.num_matched = child.computed
    sharing.after_commit(parent, NEVER, 0)
    return handle


def truncate(sharing: Sharing, overlap: Overlap, seq: SequenceState, num_tokens: int) -> None:
    num_valid = num_tokens
    if seq.rows.plan.pair_keys and max(seq.known, seq.computed) > num_tokens:
        num_valid -= 1  # The last position's KV was computed with the token that follows it.
    _rewind(sharing, overlap, seq, min(seq.computed, num_valid), num_tokens)
    seq.rows.forget_batches()


def _rewind(
    sharing: Sharing, overlap: Overlap, seq: SequenceState, num_computed: int, num_tokens: int
) -> None:
    """Keep `num_tokens` ids and the KV of `num_computed`, or of fewer if the rest is gone."""
    num_computed = last_boundary(seq.identity.spans, num_computed)
    is_shorter = num_computed < seq.computed
    can_rewind = not (is_shorter and sharing.tree.states) and seq.holdings.can_rewind(num_computed)
    if is_shorter:
        overlap.forget(seq.row)
    if can_rewind:
        sharing.stop_waiting(seq)
    else:
        sharing.leave(seq)
    seq.cut(num_tokens)
    seq.identity = truncated(seq.rows.plan, seq.identity, num_tokens)
    if can_rewind:
        seq.rewind(num_computed)
        sharing.expect_prefill(seq)
    else:
        sharing.attach(seq, is_new_use=False)
