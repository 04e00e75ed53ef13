"""A shortcut for the commonest prefill: one sequence of a model with only full attention.

It does what the general path does, with Python integers in place of arrays of length one, each
operation on which costs a microsecond or two. It declines anything unusual, errors included.
"""

from typing import Any

import numpy as np

from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.inputs import StepInputs, field_map
from kvjax.manager.packing import BucketIndex, Needs
from kvjax.manager.reservation import Solo
from kvjax.manager.sequences import Sequence
from kvjax.manager.sharing import Sharing
from kvjax.manager.steps import Step
from kvjax.planning.plans import Plan
from kvjax.prefix.eviction import make_room

_EXTEND = int(ForwardMode.EXTEND)


def prepare_solo(
    plan: Plan, sharing: Sharing, buckets: BucketIndex, seqs: Any, num_tokens: Any
) -> Step | None:
    table = sharing.table
    if type(seqs) is not list or len(seqs) != 1 or table.shared_tails or table.moves:
        return None
    seq = seqs[0]
    count = num_tokens[0] if type(num_tokens) is list and len(num_tokens) == 1 else num_tokens
    if type(seq) is not Sequence or seq._table is not table or seq._row < 0:
        return None
    if type(count) is not int or not 1 < count <= plan.max_step_tokens:
        return None
    row, ledger = seq._row, table.ledgers[0]
    start, known, have, synced = table.scalars[:4, row].tolist()
    end = start + count
    columns = -(-end // plan.page_size)
    if end > known or end > plan.context_len or columns - have > ledger.num_available:
        return None

    make_room(sharing.tree, ledger, columns - have)
    pages = table.pages[0]
    pages[row, have:columns] = ledger.take(columns - have)
    table.reserved[row] = columns

    needs = Needs("extend", count, columns - synced)
    bucket = buckets.choose(needs)
    at, _, size = field_map(bucket)
    packed = np.zeros(size, np.int32)
    cells = packed.data
    cells[0], cells[1], cells[3] = 1, count, _EXTEND
    cells[at.rows], cells[at.seq_lens], cells[at.query_lens] = row, end, count
    if columns > synced:
        cells[at.entry_starts], cells[at.entry_counts] = synced, columns - synced
        packed[at.entries : at.entries + columns - synced] = pages[row, synced:columns]
    packed[at.token_ids : at.token_ids + count] = table.tokens[row, start:end]
    packed.setflags(write=False)
    return Step(plan, table, StepInputs(packed, bucket), needs, Solo(seq, row, start, end, have))


def settle_solo(sharing: Sharing, solo: Solo) -> None:
    table, (seq, row, _, end, _) = sharing.table, solo
    table.computed[row], table.last_index[row] = end, 0
    table.synced[row] = -(-end // table.page_size)
    if end >= table.publish_at.item(row):
        sharing.after_commit(seq, [])
