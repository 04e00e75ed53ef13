"""What a caller asks of a step, checked before anything changes."""

import collections.abc
from typing import Any, NamedTuple

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager import lookahead
from kvjax.manager.sequences import Members, SequenceTable
from kvjax.manager.spans import Spans
from kvjax.planning.limits import check_int
from kvjax.planning.plans import Plan
from kvjax.prefix.tokens import Ints, as_int32

PerSequence = collections.abc.Sequence[Ints | int] | np.ndarray
"""For each sequence of a step, a list of integers or just a count."""
Accepted = tuple[np.ndarray, np.ndarray]
"""How many drafts each sequence accepts, `[B]`, and which, `[B, D]` padded with -1."""


class Drafts(NamedTuple):
    """Speculative tokens that follow each sequence's own. `D` is `plan.num_draft_tokens`."""

    lens: np.ndarray  # [B]
    ids: np.ndarray  # [B, D]; -1 where the id is only on the device
    parents: np.ndarray  # [B, D]
    is_tree: bool


class Work(NamedTuple):
    """A step computes each sequence's positions `[start, end)`; from `base` on they are drafts."""

    members: Members
    starts: np.ndarray
    bases: np.ndarray
    ends: np.ndarray
    num_tokens: int
    drafts: Drafts | None
    span_ends: np.ndarray | None = None
    """By token, if the step has an image that attends both ways."""


def check_work(
    plan: Plan,
    table: SequenceTable,
    members: Members,
    num_tokens: Ints | int,
    drafts: PerSequence | None,
    draft_parents: PerSequence | None,
) -> Work:
    seqs, rows = members
    if len(seqs) > plan.max_running_requests:
        raise InvalidArgumentError(
            f"A step of {len(seqs)} sequences exceeds "
            f"max_running_requests={plan.max_running_requests}."
        )
    starts = table.computed[rows]
    if all_ones(num_tokens, len(seqs)):
        bases, total = starts + 1, len(seqs)
    else:
        counts = _check_counts(num_tokens, len(seqs))
        bases, total = starts + counts, int(np.add.reduce(counts, dtype=np.intp))
        unknown = (bases > table.known[rows]) & (counts > 1)
        if np.count_nonzero(unknown):
            i = int(unknown.argmax())
            raise InvalidArgumentError(
                f"{seqs[i]} cannot run {counts[i]} more tokens: their ids are not known. "
                "Only a step of one token may run ahead of append()."
            )
    checked = _check_drafts(plan, table, members, bases, drafts, draft_parents)
    ends = bases
    if checked is not None:
        ends, total = bases + checked.lens, total + int(checked.lens.sum())
    longest = ends.item(ends.argmax()) if seqs else 0
    if longest > plan.context_len:
        raise InvalidArgumentError(
            f"{seqs[ends.argmax()]} would grow to {longest} tokens, "
            f"past context_len={plan.context_len}."
        )
    span_ends = None
    if plan.bidirectional_images or not plan.causal:
        span_ends = _check_spans(plan, table, Work(members, starts, bases, ends, total, checked))
    table.grow(longest + 1)
    return Work(members, starts, bases, ends, total, checked, span_ends)


def _check_spans(plan: Plan, table: SequenceTable, work: Work) -> np.ndarray | None:
    """Refuse a step that would split a span. Returns `Work.span_ends`."""
    (seqs, rows), found = work.members, None
    offsets = np.cumulative_sum(work.ends - work.starts, include_initial=True)
    for i in np.flatnonzero(work.starts < table.known[rows] - plan.causal).tolist():
        spans, start, end = seqs[i]._identity.spans, work.starts.item(i), work.ends.item(i)
        lookahead.check_chunk(seqs[i], spans, work.bases.item(i))
        if not plan.causal and start < spans[0][1] < end:
            raise InvalidArgumentError(
                f"The prompt of {seqs[i]} would attend to the tokens after it. Run its "
                f"{spans[0][1]} tokens alone, as chunk_len() says."
            )
        if plan.causal and spans and (ends := lookahead.span_ends(spans, start, end)).any():
            found = np.zeros(work.num_tokens, np.int32) if found is None else found
            found[offsets[i] : offsets[i + 1]] = ends
    return found


def check_accepted(work: Work, accepted: PerSequence | None) -> Accepted | None:
    """Read which drafts were accepted. Returns None for a step without drafts."""
    seqs, drafts = work.members.seqs, work.drafts
    if accepted is None:
        if drafts is None:
            return None
        raise InvalidArgumentError("This step has drafts: say which were accepted with accepted=.")
    lens, paths = _ragged(accepted, len(seqs), drafts.ids.shape[1] if drafts else 0, "accepted")
    if drafts is None:
        return None
    order = np.arange(paths.shape[1])
    used = order < lens[:, None]
    paths = np.where(used & (paths < 0), order, paths)  # A count stands for the first drafts.
    wrong = used & (paths >= drafts.lens[:, None])
    parents = np.take_along_axis(drafts.parents, np.where(used & ~wrong, paths, 0), axis=1)
    wrong |= used & (parents != np.pad(paths[:, :-1], ((0, 0), (1, 0)), constant_values=-1))
    if wrong.any():
        i = int(wrong.any(axis=1).argmax())
        raise InvalidArgumentError(
            f"accepted[{i}] names drafts {paths[i, : lens[i]].tolist()}, which is not a path from "
            f"the root through the {drafts.lens[i]} drafts of {seqs[i]}."
        )
    return lens, paths


def all_ones(num_tokens: Any, num_seqs: int) -> bool:
    if type(num_tokens) is list:
        # Counting alone would let lists of True, or with a 1.0, through.
        return num_tokens.count(1) == num_seqs == len(num_tokens) and (
            not num_seqs or type(num_tokens[0]) is type(sum(num_tokens)) is int
        )
    return type(num_tokens) is int and num_tokens == 1


def _check_counts(num_tokens: Any, num_seqs: int) -> np.ndarray:
    if isinstance(num_tokens, int | np.integer):
        num_tokens = [check_int("num_tokens", num_tokens, 1)] * num_seqs
    counts = as_int32(num_tokens, "num_tokens")
    if len(counts) != num_seqs:
        raise InvalidArgumentError(f"Got {len(counts)} token counts for {num_seqs} sequences.")
    if np.count_nonzero(counts) < num_seqs:
        raise InvalidArgumentError(
            f"num_tokens[{counts.argmin()}] is 0. Leave a sequence without work out of the step."
        )
    return counts


def _check_drafts(
    plan: Plan,
    table: SequenceTable,
    members: Members,
    bases: np.ndarray,
    drafts: PerSequence | None,
    draft_parents: PerSequence | None,
) -> Drafts | None:
    if drafts is None:
        if draft_parents is not None:
            raise InvalidArgumentError("draft_parents needs drafts.")
        return None
    seqs, width = members.seqs, plan.num_draft_tokens
    lens, ids = _ragged(drafts, len(seqs), width, "drafts")
    if not lens.any():
        return None
    known = table.known[members.rows]
    misplaced = (lens > 0) & ((bases < known) | ((bases > known) & (ids[:, 0] >= 0)))
    if misplaced.any():
        raise InvalidArgumentError(
            f"Drafts must follow the last known token of {seqs[misplaced.argmax()]}. Run all its "
            "tokens in this step, and pass a count in place of ids while an id is outstanding."
        )
    chain = np.broadcast_to(np.arange(width) - 1, ids.shape)
    if draft_parents is None:
        return Drafts(lens, ids, chain, False)
    parents = _check_parents(draft_parents, lens, width)
    parents = np.where(np.arange(width) < lens[:, None], parents, chain)
    return Drafts(lens, ids, parents, bool((parents != chain).any()))


def _check_parents(draft_parents: Any, lens: np.ndarray, width: int) -> np.ndarray:
    try:
        # Shifted by one, since `_ragged` takes no negatives. Any that remain go out of range.
        shifted = [np.asarray(parents) + 1 for parents in draft_parents]
        shifted = [np.where(parents < 0, width + 1, parents) for parents in shifted]
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError("draft_parents must hold a list per sequence.") from error
    given, parents = _ragged(shifted, len(lens), width, "draft_parents")
    used = np.arange(width) < lens[:, None]
    wrong = (given != lens) | (used & ((parents < 0) | (parents > np.arange(width)))).any(axis=1)
    if wrong.any():
        raise InvalidArgumentError(
            f"draft_parents[{wrong.argmax()}] must give, for each of its {lens[wrong.argmax()]} "
            "drafts, an earlier draft's index or -1."
        )
    return parents - 1


def _ragged(items: Any, num_seqs: int, width: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Read a list or a count per sequence into lengths and `[num_seqs, width]`, padded with -1."""
    if hasattr(items, "__array__"):
        items = np.asarray(items).tolist()
    if not isinstance(items, collections.abc.Sized) or len(items) != num_seqs:
        raise InvalidArgumentError(f"{what} needs one entry for each of the {num_seqs} sequences.")
    lens, is_list, flat = [], [], []
    for item in items:  # type: ignore[attr-defined]
        item = item.tolist() if hasattr(item, "tolist") else item
        is_list.append(isinstance(item, list | tuple | range))
        lens.append(len(item) if is_list[-1] else check_int(f"A count in {what}", item))
        if is_list[-1]:
            flat.extend(item)
    if max(lens, default=0) > width:
        raise InvalidArgumentError(
            f"{what} has {max(lens)} drafts for one sequence, but at most {width} are possible. "
            "The plan's num_draft_tokens sets the limit."
        )
    counts = np.array(lens, np.intp)
    padded = np.full((num_seqs, width), -1, np.intp)
    spans = Spans(np.arange(num_seqs), counts * 0, counts * np.array(is_list, np.intp))
    padded[spans.index] = as_int32(flat, what)
    return counts, padded
