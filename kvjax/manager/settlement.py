"""What happens when a step is committed."""

import numpy as np

from kvjax.manager.reservation import Reservation
from kvjax.manager.sequences import ENCODER_READY, Checkpoint, Moves, SequenceTable
from kvjax.manager.sharing import Sharing
from kvjax.manager.spans import Spans
from kvjax.manager.work import Accepted


def settle(
    sharing: Sharing, reservation: Reservation, accepted: Accepted | None, number: int
) -> None:
    """Advance the step's live sequences, publish those that are due, and give back the rest."""
    table, work = reservation.table, reservation.work
    rows, index = work.members.rows, table.indices[: len(work.starts)]
    lengths = work.ends if accepted is None else work.bases + accepted[0]
    columns = reservation.columns
    if reservation.live is not None:
        index = index[reservation.live]
        rows, lengths, columns = rows[index], lengths[index], columns[index]
    table.computed[rows] = lengths
    table.synced[rows] = columns
    table.last_index[rows], table.overlap.last_step[rows] = index, number
    if accepted is not None or table.shared_tails or table.moves:
        _finish_rewrites(reservation, accepted, index)
    if table.encoders:
        _finish_encoders(sharing, reservation, index)
    states = _final_states(reservation, accepted, index) if reservation.states else {}
    for t, slots in states.items():
        table.state[t][rows] = slots

    for i in index[(lengths >= table.publish_at[rows]).nonzero()].tolist():
        produced = _produced_states(reservation, accepted, i) if states else []
        sharing.after_commit(work.members.seqs[i], produced)
    for t, kept in states.items():
        _drop_states(reservation, t, index, kept)
    if table.sliding:
        _slide_windows(sharing, rows, lengths)


def columns_in_use(table: SequenceTable, rows: np.ndarray) -> np.ndarray:
    """The columns that cover each row's computed tokens and the sources of its waiting moves."""
    lengths = table.computed[rows]
    if table.moves:
        for i, row in enumerate(rows.tolist()):
            if row in table.moves:
                lengths[i] = max(lengths[i], table.moves[row].sources[-1] + 1)
    return -(-lengths // table.page_size)


def _finish_rewrites(
    reservation: Reservation, accepted: Accepted | None, index: np.ndarray
) -> None:
    """The step's copies and moves are done; rejected drafts go, and an accepted path must move."""
    table, work = reservation.table, reservation.work
    rows = work.members.rows[index]
    for t, copies in reservation.copies.items():
        table.ledgers[t].drop_each(copies.sources[reservation.live_mask()[copies.seqs]])
    table.shared_tails.difference_update(rows.tolist())
    if table.moves:
        for row in rows.tolist():
            table.moves.pop(row, None)
    if accepted is not None and work.drafts is not None:
        lens, paths = accepted[0][index], accepted[1][index]
        order, bases = np.arange(paths.shape[1]), work.bases[index]
        displaced = (paths > order) & bool(table.paged)
        for i in np.flatnonzero(displaced.any(axis=1)).tolist():
            moved = displaced[i]
            table.moves[int(rows[i])] = Moves(bases[i] + paths[i, moved], bases[i] + order[moved])
        ids = np.take_along_axis(work.drafts.ids[index], np.maximum(paths, 0), axis=1)
        counts = lens * (ids[:, 0] >= 0)
        table.tokens[Spans(rows, bases, bases + counts).index] = ids[order < counts[:, None]]
        table.known[rows] += counts
    table.shrink(rows, columns_in_use(table, rows))


def _finish_encoders(sharing: Sharing, reservation: Reservation, index: np.ndarray) -> None:
    members, writes = reservation.work.members, reservation.encoder_writes
    assert writes is not None
    reservation.table.encoder_status[members.rows[index]] = ENCODER_READY
    for i in index[writes[index]].tolist():
        sharing.publish_encoder(members.seqs[i])


def _final_states(
    reservation: Reservation, accepted: Accepted | None, index: np.ndarray
) -> dict[int, np.ndarray]:
    if accepted is None:
        return {t: slots.targets[index] for t, slots in reservation.states.items()}
    lens, paths = accepted[0][index], accepted[1]
    last = paths[index, lens - 1]
    return {
        t: np.where(lens > 0, slots.drafts[index, last], slots.targets[index])
        for t, slots in reservation.states.items()
    }


def _produced_states(
    reservation: Reservation, accepted: Accepted | None, i: int
) -> list[Checkpoint]:
    """Sequence `i`'s state after its own tokens, and after each draft that it accepted."""
    base, states = int(reservation.work.bases[i]), reservation.states
    produced = [Checkpoint(base, {t: int(slots.targets[i]) for t, slots in states.items()})]
    if accepted is not None:
        for length, draft in enumerate(accepted[1][i, : accepted[0][i]], base + 1):
            chosen = {t: int(slots.drafts[i, draft]) for t, slots in states.items()}
            produced.append(Checkpoint(length, chosen))
    return produced


def _drop_states(reservation: Reservation, t: int, index: np.ndarray, kept: np.ndarray) -> None:
    sources, targets, drafts = reservation.states[t]
    replaced = np.where(sources == targets, 0, sources)
    slots = np.column_stack([replaced, targets, drafts])[index]
    reservation.table.ledgers[t].drop_each(slots[(slots > 0) & (slots != kept[:, None])])


def _slide_windows(sharing: Sharing, rows: np.ndarray, lengths: np.ndarray) -> None:
    table, size = sharing.table, sharing.page_size
    if sharing.reuse:
        # Keep the window of the last page boundary that is sure to be publishable.
        lengths = np.maximum(lengths - 1 - sharing.pair_keys, 0)
    if table.moves:
        lengths = lengths.copy()
        for i, row in enumerate(rows.tolist()):
            if row in table.moves:
                lengths[i] = min(lengths[i], table.moves[row].targets[0])
    if sharing.reuse:
        lengths = lengths // size * size
    for t in table.sliding:
        old = table.first[t][rows]
        new = np.maximum(sharing.tree.tracks[t].retention.first_needed(lengths) // size, old)
        passed = Spans(rows, old, new)
        if passed.total:
            table.ledgers[t].drop_each(table.pages[t][passed.index])
            table.first[t][rows] = new
