"""The pages of a sequence that moves to another process, on the side that sends and receives."""

import hashlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvjax.errors import InvalidArgumentError, SequenceError
from kvjax.manager.reservation import check_available
from kvjax.manager.sequences import ENCODER_HELD, Checkpoint, Sequence
from kvjax.prefix.eviction import make_room
from kvjax.prefix.hashes import root_digest
from kvjax.prefix.identity import encode_label

if TYPE_CHECKING:
    from kvjax.manager.manager import CacheManager


class Incoming(NamedTuple):
    """Pages set aside for a sequence: by track, the last of those in `columns(...)`."""

    num_computed: int
    """What the sequence had of its own at the time."""
    length: int
    pages: list[np.ndarray]


def columns(manager: "CacheManager", seq: Sequence, length: int) -> list[range]:
    """By track, the columns from which a sequence of `length` computed tokens can go on."""
    size, spans = manager.plan.page_size, []
    for group in manager.plan.groups:
        if group.retention.kind == "state":
            spans.append(range(1))
        elif group.retention.kind == "encoder":
            spans.append(range(-(-seq._identity.encoder_len // size)))
        else:
            spans.append(range(group.retention.first_needed(length) // size, -(-length // size)))
    return spans


def used_in_last_page(manager: "CacheManager", seq: Sequence, t: int) -> int:
    """The tokens in track `t`'s last page if it is only partly full; otherwise 0."""
    lengths = {"state": 0, "encoder": seq._identity.encoder_len}
    plan = manager.plan
    return lengths.get(plan.groups[t].retention.kind, seq.num_computed) % plan.page_size


def digest(manager: "CacheManager", seq: Sequence, length: int) -> bytes:
    """Names all that the KV of the first `length` tokens depends on, besides the model."""
    end = length + manager.plan.pair_keys
    if not 0 < length <= end <= seq.num_tokens or length > manager.plan.context_len:
        raise SequenceError(
            f"The KV of {length} tokens belongs with {max(1, end)} ids, and {seq} has "
            f"{seq.num_tokens}. It must have run, and have all ids appended that it ran with."
        )
    if seq.num_tokens > length + 1 and _looks_ahead(manager, seq):
        raise SequenceError(
            f"In this model the KV of {length} tokens depends on those that follow, and {seq} has "
            "more than one further id. Hand it over once its whole prompt is computed."
        )
    marks = seq._identity.marks.items()
    parts = [mark for column, mark in marks if column * manager.plan.page_size < length]
    parts.append(seq.token_ids[:end].astype("<i4").tobytes())
    encoded = b"".join(encode_label(part, "part") for part in parts)
    return hashlib.sha256(root_digest(seq._identity.namespace) + encoded).digest()


def outgoing(manager: "CacheManager", seq: Sequence) -> list[np.ndarray]:
    """By track, the pages for `columns(manager, seq, seq.num_computed)`."""
    _check_current(manager, seq, "exported")
    table, fixed_len = manager._table, manager.plan.fixed_rope_len
    if fixed_len and 0 < seq.num_computed <= fixed_len < seq.num_tokens:
        raise SequenceError(
            f"{seq} is longer than the {fixed_len} tokens for which rope is fixed, so its KV would "
            "pass for that of a shorter one. Compute its remaining tokens first."
        )
    if seq._row in table.moves:
        raise SequenceError(f"{seq} has accepted drafts that are not in place until its next step.")
    return [
        table.pages[t][seq._row, span.start : span.stop].copy()
        if t in table.pages
        else table.held(t, seq._row).copy()
        for t, span in enumerate(columns(manager, seq, seq.num_computed))
    ]


def reserve(manager: "CacheManager", seq: Sequence, length: int) -> Incoming:
    """Take the pages that `seq` lacks for its first `length` tokens: all of them or none."""
    _check_current(manager, seq, "given KV")
    sharing, table, have = manager._sharing, manager._table, seq.num_computed
    is_whole_pages = table.reserved[seq._row] * table.page_size == have
    if have != seq.num_cached or not is_whole_pages or seq._row in table.moves:
        raise SequenceError(f"{seq} has already run. Only a new sequence can receive KV.")
    digest(manager, seq, length)
    if any(step._reservation.live is not None for step in manager._open.steps):
        raise SequenceError("A step that has lost a sequence must be committed or cancelled first.")
    counts, demand = [], dict.fromkeys(table.ledgers, 0)
    for t, span in enumerate(columns(manager, seq, length)):
        skipped = max(0, have // table.page_size - span.start) if t in table.paged else 0
        is_there = seq.encoder_cached if t in table.encoders else length <= have
        counts.append(0 if is_there else len(span) - skipped)
        demand[table.ledgers[t]] += counts[t]
    old = sharing.incoming.get(seq)
    if old is not None and (*old[:2], [len(p) for p in old.pages]) == (have, length, counts):
        return old
    check_available(demand)
    sharing.stop_receiving(seq)
    for ledger, count in demand.items():
        make_room(sharing.tree, ledger, count)
    pages = [ledger.take(count) for ledger, count in zip(table.ledgers, counts, strict=True)]
    sharing.incoming[seq] = Incoming(have, length, pages)
    return sharing.incoming[seq]


def accept(manager: "CacheManager", seq: Sequence) -> None:
    """The reserved pages have been written: they are the sequence's now, and may be shared."""
    sharing, table, row = manager._sharing, manager._table, seq._row
    have, length, pages = sharing.incoming.pop(seq)
    if table.encoders and not seq.encoder_cached:
        for t in table.encoders:
            table.pages[t][row, : len(pages[t])] = pages[t]
        table.encoder_status[row] = ENCODER_HELD
        sharing.publish_encoder(seq)
    if length <= have:
        return
    for t, span in enumerate(columns(manager, seq, length)):
        if t in table.paged:
            passed = max(0, span.start - table.first[t][row])
            table.ledgers[t].drop(table.held(t, row)[:passed])
            table.pages[t][row, span.stop - len(pages[t]) : span.stop] = pages[t]
            table.first[t][row] += passed
        elif t in table.stateful:
            table.ledgers[t].drop(table.held(t, row))
            table.state[t][row] = pages[t][0]
    table.computed[row], table.reserved[row] = length, -(-length // table.page_size)
    table.synced[row] = 0
    if not manager.plan.causal:  # The ids that were sampled since are no part of the prompt.
        seq._identity = seq._identity._replace(spans=((0, min(seq._identity.spans[0][1], length)),))
    if seq._anchor is not None:
        state = Checkpoint(length, {t: int(table.state[t][row]) for t in table.stateful})
        sharing.after_commit(seq, [state])


def check_named(manager: "CacheManager") -> None:
    """Raise unless `weight_version` tells the weights in use from all others."""
    if manager.weight_version in (None, "", b""):
        raise InvalidArgumentError(
            "KV leaves this process, so the weights need a name that no others have: "
            "CacheManager(plan, weight_version=...), and a new one in each invalidate()."
        )
    if manager._is_version_repeated:
        raise InvalidArgumentError(
            f"invalidate() was given {manager.weight_version!r:.80}, which already named the "
            "weights before it. Give it a new weight_version."
        )


def check_receiver(manager: "CacheManager", seq: Sequence) -> None:
    """Raise if `seq` cannot be given KV, whatever the data."""
    _check_current(manager, seq, "given KV")


def _looks_ahead(manager: "CacheManager", seq: Sequence) -> bool:
    plan = manager.plan
    return not plan.causal or seq.num_tokens > (plan.fixed_rope_len or seq.num_tokens)


def _check_current(manager: "CacheManager", seq: Sequence, action: str) -> None:
    manager._open.check_idle(seq, action)
    if seq._has_old_kv:
        raise SequenceError(f"{seq} has KV from before invalidate(). Retract and resume it first.")
    check_named(manager)
