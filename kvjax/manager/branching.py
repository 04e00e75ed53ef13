"""Forking a sequence and rewinding one. Neither takes a page: copies wait for the next write."""

import numpy as np

from kvjax.manager import lookahead
from kvjax.manager.admission import marked
from kvjax.manager.sequences import ENCODER_HELD, Identity, Moves, Sequence
from kvjax.manager.settlement import columns_in_use
from kvjax.manager.sharing import Sharing
from kvjax.planning.plans import Plan


def fork(sharing: Sharing, parent: Sequence) -> Sequence:
    """A new sequence that holds all of the parent's pages and state. A row must be free."""
    table, source = sharing.table, parent._row
    tokens = table.token_ids(source)
    child = Sequence(table, tokens, parent._identity)
    row = table.seat(child, tokens)
    table.scalars[:, row] = table.scalars[:, source]
    table.synced[row] = 0
    table.overlap.last_step[row] = table.overlap.last_step[source]
    table.encoder_status[row] = min(table.encoder_status[row], ENCODER_HELD)
    for t, ledger in enumerate(table.ledgers):
        table.held(t, row)[:] = pages = table.held(t, source)
        ledger.hold(pages)
    table.shared_tails.update((source, row))
    if source in table.moves:
        table.moves[row] = table.moves[source]
    sharing.move_anchor(child, parent._anchor)
    child._has_old_kv = parent._has_old_kv
    child._uses, child._branch_at = parent._uses, parent._branch_at
    child._shareable = parent._shareable
    child._prefill_end, child._next_checkpoint = parent._prefill_end, parent._next_checkpoint
    if sharing.pair_keys and table.computed[row] == len(tokens):
        # The last position's KV depends on a next token, which each fork chooses for itself.
        _rewind(sharing, child, len(tokens) - 1, child._identity, len(tokens))
    child._num_cached = child._num_matched = child.num_computed
    return child


def truncate(plan: Plan, sharing: Sharing, seq: Sequence, num_tokens: int) -> None:
    num_valid = num_tokens
    if plan.pair_keys and max(seq.num_tokens, seq.num_computed) > num_tokens:
        num_valid -= 1  # The last position's KV was computed with the token that follows it.
    content = [item for item in seq._identity.content if item.start < num_tokens]
    if plan.bidirectional_images:
        content = lookahead.cut_images(content, num_tokens)
    identity = marked(plan, seq._identity, content)
    if not plan.causal:
        identity = identity._replace(spans=((0, min(identity.spans[0][1], num_tokens)),))
    _rewind(sharing, seq, min(seq.num_computed, num_valid), identity, num_tokens)


def _rewind(
    sharing: Sharing, seq: Sequence, num_computed: int, identity: Identity, num_tokens: int
) -> None:
    """Keep `num_tokens` ids and the KV of `num_computed`, or of fewer if the rest is gone."""
    table, row = sharing.table, seq._row
    num_computed = lookahead.last_boundary(seq._identity.spans, num_computed)
    if num_computed < table.computed[row]:
        table.overlap.last_step[row] = 0
    if not _can_rewind(sharing, row, num_computed):
        sharing.leave(seq)
        table.known[row], seq._identity = num_tokens, identity
        sharing.attach(seq, is_new_use=False)
        return
    seq._identity = identity
    table.computed[row], table.known[row] = num_computed, num_tokens
    if (moves := table.moves.pop(row, None)) is not None:
        wanted = moves.targets < num_computed
        if wanted.any():
            table.moves[row] = Moves(moves.sources[wanted], moves.targets[wanted])
    end = sharing.publishable(row) // table.page_size
    if seq._anchor is not None and seq._anchor.end > end:
        sharing.move_anchor(seq, sharing.tree.node_ending_at(seq._anchor, end))
    rows = np.array([row])
    table.shrink(rows, columns_in_use(table, rows))
    table.shared_tails.add(row)
    sharing.expect_prefill(seq)


def _can_rewind(sharing: Sharing, row: int, length: int) -> bool:
    table = sharing.table
    if table.stateful and length < table.computed[row]:
        return False
    return all(
        table.first[t][row] * table.page_size
        <= sharing.tree.tracks[t].retention.first_needed(length)
        for t in table.sliding
    )
