"""Writes a step into the one array that goes to the device. See `inputs.StepFields`."""

import bisect
import struct
from array import array
from collections.abc import Sequence

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.manager.buckets import BucketIndex, Needs
from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.inputs import FieldMap, StepFields, StepInputs
from kvjax.manager.lookahead import span_ends
from kvjax.manager.order import Stamp
from kvjax.manager.sequence import Rows
from kvjax.manager.work import Chunk, Vectors, Work
from kvjax.planning.buckets import BucketKind
from kvjax.prefix.rules.base import TableRule
from kvjax.prefix.rules.paged import PagedRule
from kvjax.prefix.tree import Tree

_EXTEND, _DECODE, _MIXED = map(int, (ForwardMode.EXTEND, ForwardMode.DECODE, ForwardMode.MIXED))
_COUNTS, _STAMP = struct.Struct("3i"), struct.Struct(f"{len(Stamp._fields)}i")

Runs = Sequence[tuple[int, int, int]]
"""For each chunk: its index in the step, the first column that changes, and how many do."""


def pack(
    work: Work,
    tree: Tree,
    rows: Rows,
    buckets: BucketIndex,
    shared: np.ndarray,
    stamp: tuple[int, ...],
) -> tuple[StepInputs, Needs]:
    """Build a new array each time, since JAX may still be reading the previous step's."""
    size, (kind, mode) = len(work.rows), _kind_and_mode(work, tree)
    changes, num_entries = [], 0
    for rule in tree.tables:
        runs, pages = _table_changes(work, rule) if work.chunks else ((), work.grown[rule.index])
        changes.append((rule, runs, pages))
        if len(pages) > num_entries * rule.width:
            num_entries = len(pages) // rule.width
    if work.num_steps is not None:
        kind = "shared_loop" if shared.size else "loop"
    elif kind == "decode" and shared.size:
        kind = "shared_decode"
    needs = kind, work.num_tokens, size, num_entries
    layout = buckets.choose(needs)

    packed, at = np.zeros(layout.size, np.int32), layout.starts
    cells = packed.data
    _COUNTS.pack_into(cells, 0, size, work.num_tokens, mode)
    if stamp:
        _STAMP.pack_into(cells, 4 * at.stamp, *stamp)
    if work.vectors is not None:
        _pack_vectors(work, work.vectors, packed, at)
    if work.growing and tree.paged:
        _pack_growth(work, tree, rows, cells, layout)
    _pack_chunks(work, cells, at)
    _pack_tables(cells, layout, changes)
    if tree.states:
        _pack_states(work, tree, rows, packed, layout)
    inputs = StepInputs(packed, layout.bucket)
    for number, slots, sent in work.sent_slots:
        changed, ids = inputs.field("slot_pages")[number, : len(sent)], list(sent)
        changed[:, 0], changed[:, 1 : 1 + slots.span] = ids, slots.pages[ids]
    if shared.size and layout.bucket.shares_prefixes:
        inputs.field("shared")[:, :size] = shared
    if kind in ("wide", "image") or work.drafts or work.num_steps or tree.encoders:
        _pack_rare_fields(work, tree, rows, inputs.unpack())
    packed.setflags(write=False)
    return inputs, needs


def pages_in_step(chunk: Chunk, rule: PagedRule) -> Pages:
    """The chunk's pages from its holding's first column on, as they are while the step runs."""
    held = chunk.seq.holdings.by_rule[rule.index]
    return held.pages[: rule.offset(held, chunk.fresh_from)] + chunk.fresh[rule.index]


def _kind_and_mode(work: Work, tree: Tree) -> tuple[BucketKind, int]:
    size, num_prefills = len(work.rows), 0
    kind: BucketKind = "decode" if work.num_tokens == size else "extend"
    if work.drafts and any(drafts.is_tree for drafts in work.drafts):
        kind = "tree"
    for chunk in work.chunks:
        seq = chunk.seq
        num_prefills += chunk.end - chunk.start > 1 or not chunk.start
        if seq.identity.spans and chunk.has_image():
            kind = "image"
        elif seq.moves or (chunk.fresh_from < seq.holdings.locked.end and tree.paged):
            kind = kind if kind in ("tree", "image") else "wide"
    if work.drafts or not size:
        return kind, ForwardMode.TARGET_VERIFY if size else ForwardMode.IDLE
    return kind, _EXTEND if num_prefills == size else _MIXED if num_prefills else _DECODE


def _pack_vectors(work: Work, vectors: Vectors, packed: np.ndarray, at: StepFields) -> None:
    size = len(work.rows)
    packed[at.rows : at.rows + size] = vectors.rows
    packed[at.seq_lens : at.seq_lens + size] = vectors.ends
    packed[at.query_lens : at.query_lens + size] = vectors.lens
    if work.num_tokens == size:
        packed[at.token_ids : at.token_ids + size] = vectors.ids
    else:
        packed[at.token_ids - 1 :][vectors.lens.cumsum()] = vectors.ids


def _pack_growth(work: Work, tree: Tree, rows: Rows, cells: memoryview, layout: FieldMap) -> None:
    """Each growing sequence has one entry in every paged table, so the first table's are copied."""
    at, size, num_seqs = layout.starts, len(work.rows), layout.bucket.num_seqs
    first = tree.paged_tables[0] * num_seqs
    starts, counts = cells[at.entry_starts + first :], cells[at.entry_counts + first :]
    lengths, row_of, page_size = rows.steady_until, work.rows, tree.page_size
    for i in work.growing:
        starts[i], counts[i] = lengths[row_of[i]] // page_size, 1
    for table in tree.paged_tables[1:]:
        offset = table * num_seqs
        cells[at.entry_starts + offset : at.entry_starts + offset + size] = starts[:size]
        cells[at.entry_counts + offset : at.entry_counts + offset + size] = counts[:size]


def _pack_chunks(work: Work, cells: memoryview, at: StepFields) -> None:
    before = at.token_ids  # Plus the tokens of earlier chunks, less one for each.
    for chunk in work.chunks:
        i, seq, start, base = chunk.index, chunk.seq, chunk.start, chunk.base
        cells[at.rows + i], cells[at.seq_lens + i] = seq.row, chunk.end
        cells[at.query_lens + i] = chunk.end - start
        drafts_at, known = before + i + base - start, seq.rows.known[seq.row]
        if start + 1 < known:
            cells[before + i : drafts_at] = memoryview(seq.ids()).cast("i")[start:base]
        else:
            cells[before + i] = seq.rows.last_id[seq.row] if start < known else chunk.placeholder
        if count := chunk.num_drafts:
            ids = chunk.drafts.ids or [chunk.placeholder] * count
            cells[drafts_at : drafts_at + count] = array("i", ids)
        before += chunk.end - start - 1


def _table_changes(work: Work, rule: TableRule) -> tuple[Runs, Pages]:
    """The rule's runs, and all its changed pages in the order of the step's sequences."""
    grown, runs, pages, done = work.grown[rule.index], [], array("i"), 0
    for chunk in work.chunks:
        held = chunk.seq.holdings.by_rule[rule.index]
        start, changed = rule.entries(held, chunk, chunk.fresh[rule.index])
        runs.append((chunk.index, start, len(changed) // rule.width))
        if grown:
            earlier = bisect.bisect_left(work.growing, chunk.index) * rule.width
            pages += grown[done:earlier]
            done = earlier
        pages += changed
    return runs, pages + grown[done:] if grown else pages


def _pack_tables(
    cells: memoryview, layout: FieldMap, changes: list[tuple[TableRule, Runs, Pages]]
) -> None:
    bucket, at = layout.bucket, layout.starts
    for rule, runs, pages in changes:
        count = len(pages) // rule.width
        for table in rule.tables:
            for i, start, num_columns in runs:
                i += table * bucket.num_seqs
                cells[at.entry_starts + i], cells[at.entry_counts + i] = start, num_columns
            offset = at.entries + table * bucket.num_entries
            cells[offset : offset + count] = pages[table - rule.tables.start :: rule.width]


def _pack_states(work: Work, tree: Tree, rows: Rows, packed: np.ndarray, layout: FieldMap) -> None:
    at, cells, num_seqs, group = layout.starts, packed.data, layout.bucket.num_seqs, 0
    for rule in tree.states:
        for j in range(rule.width):
            reads = at.state_slots + 2 * group * num_seqs
            writes, size = reads + num_seqs, len(work.rows)
            if work.vectors is not None:
                slots = rows.state_slots[group][work.vectors.rows]
                packed[reads : reads + size] = packed[writes : writes + size] = slots
            for i, slot in zip(work.renewing, work.grown[rule.index][j :: rule.width], strict=True):
                cells[writes + i] = slot
            for chunk in work.chunks:
                held, i = chunk.seq.holdings.by_rule[rule.index], chunk.index
                targets = rule.targets(held, chunk, chunk.fresh[rule.index])[j :: rule.width]
                cells[reads + i], cells[writes + i] = held.pages[j] if held.pages else 0, targets[0]
                if chunk.num_drafts:
                    first = at.draft_slots + (group * num_seqs + i) * layout.bucket.num_drafts
                    cells[first : first + chunk.num_drafts] = targets[1:]
                if count := len(chunk.checkpoints):
                    room, saved = layout.bucket.num_checkpoints, chunk.checkpoint_slots[rule.index]
                    first = at.checkpoint_slots + (group * num_seqs + i) * room
                    cells[first : first + count] = saved[j :: rule.width]
                    first = at.checkpoint_lens + i * room
                    packed[first : first + count] = [n - chunk.start for n in chunk.checkpoints]
            group += 1


def _pack_rare_fields(work: Work, tree: Tree, rows: Rows, fields: StepFields) -> None:
    size = len(work.rows)
    if work.num_steps:
        fields.num_steps[:size] = work.num_steps
    if work.drafts:
        fields.draft_lens[:size] = [len(drafts.parents) for drafts in work.drafts]
        if width := fields.draft_parents.shape[1]:
            chain = list(range(-1, width - 1))
            fields.draft_parents[:size] = [p + chain[len(p) :] for p, _ in work.drafts]
    if tree.encoders:
        fields.encoder_lens[:size] = rows.vectors.encoder_len[work.rows]
        for chunk in work.chunks:
            fields.encoder_writes[chunk.index] = not chunk.seq.holdings.has_encoder()
    if fields.span_ends.size:
        ends = fields.query_lens.cumsum()
        for chunk in work.chunks:
            own = span_ends(chunk.seq.identity.spans, chunk.start, chunk.end)
            fields.span_ends[ends[chunk.index] - len(own) : ends[chunk.index]] = own
    for rule in tree.paged if fields.copies.size else ():
        copies, moves = _page_copies(work, rule), _slot_moves(work, rule)
        for field, pairs in ((fields.copies, copies), (fields.moves, moves)):
            field[rule.tables.start : rule.tables.stop, :, : pairs.shape[1]] = pairs.transpose(
                2, 0, 1
            )


def _page_copies(work: Work, rule: PagedRule) -> np.ndarray:
    """`[2, copies, width]`: source pages, then target pages."""
    sources, targets = array("i"), array("i")
    for chunk in work.chunks:
        copied = rule.copied(chunk.seq.holdings.by_rule[rule.index], chunk)
        sources += copied
        targets += chunk.fresh[rule.index][: len(copied)]
    return np.array(sources + targets).reshape(2, -1, rule.width)


def _slot_moves(work: Work, rule: PagedRule) -> np.ndarray:
    """`[2, moves, width]`: source slots, then target slots."""
    sources, targets, size = array("i"), array("i"), rule.page_size
    for chunk in work.chunks:
        if (moves := chunk.seq.moves) is not None:
            held, pages = chunk.seq.holdings.by_rule[rule.index], pages_in_step(chunk, rule)
            for slots, positions in ((sources, moves.sources), (targets, moves.targets)):
                for position in positions:
                    first = rule.offset(held, position // size)
                    own = pages[first : first + rule.width]
                    slots.extend(page * size + position % size for page in own)
    return np.array(sources + targets).reshape(2, -1, rule.width)
