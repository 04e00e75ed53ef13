"""Reads and checks what a caller says about speculative tokens."""

import collections.abc
from typing import Any, NamedTuple

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import check_int
from kvjax.prefix.tokens import Ints, as_int32

PerSequence = collections.abc.Sequence[Ints | int] | np.ndarray
"""For each sequence of a step, a list of integers or just a count."""


class Drafts(NamedTuple):
    """The speculative tokens that follow one sequence's own."""

    parents: list[int]
    """For each draft, the index of an earlier one, or -1 for the sequence's last token."""
    ids: list[int] | None
    """None while the ids are only on the device."""

    @property
    def is_tree(self) -> bool:
        return self.parents != _chain(len(self.parents))


NO_DRAFTS = Drafts([], None)


def read_drafts(
    drafts: PerSequence | None, draft_parents: PerSequence | None, num_seqs: int, most: int
) -> list[Drafts] | None:
    """Each sequence's drafts, or None if no sequence has any."""
    if drafts is None:
        if draft_parents is not None:
            raise InvalidArgumentError("draft_parents needs drafts.")
        return None
    items = _lists_or_counts(drafts, num_seqs, most, "drafts")
    counts = [item if isinstance(item, int) else len(item) for item in items]
    if not any(counts):
        return None
    parents = map(_chain, counts) if draft_parents is None else _read_parents(draft_parents, counts)
    return [
        Drafts(own, item if isinstance(item, list) and item else None)
        for own, item in zip(parents, items, strict=True)
    ]


def read_accepted(
    accepted: PerSequence | None, drafts: list[Drafts] | None, num_seqs: int, most: int
) -> list[list[int]] | None:
    """Each sequence's accepted path, as indices of its drafts. None for a step without drafts."""
    if accepted is None:
        if drafts is None:
            return None
        raise InvalidArgumentError("This step has drafts: say which were accepted with accepted=.")
    items = _lists_or_counts(accepted, num_seqs, most if drafts else 0, "accepted")
    if drafts is None:
        return None
    paths = [list(range(item)) if isinstance(item, int) else item for item in items]
    for i, (path, (parents, _)) in enumerate(zip(paths, drafts, strict=True)):
        if path and (max(path) >= len(parents) or [parents[j] for j in path] != [-1, *path[:-1]]):
            raise InvalidArgumentError(
                f"accepted[{i}] names drafts {path}, which is not a path from the root through "
                f"that sequence's {len(parents)} drafts."
            )
    return paths


def _chain(count: int) -> list[int]:
    return list(range(-1, count - 1))


def _read_parents(draft_parents: Any, counts: list[int]) -> list[list[int]]:
    lists = _per_sequence(draft_parents, len(counts), "draft_parents")
    for i, (parents, count) in enumerate(zip(lists, counts, strict=True)):
        if not (
            isinstance(parents, list)
            and len(parents) == count
            and all(isinstance(p, int | np.integer) and -1 <= p < j for j, p in enumerate(parents))
        ):
            raise InvalidArgumentError(
                f"draft_parents[{i}] must give, for each of its {count} drafts, an earlier "
                "draft's index or -1."
            )
    return lists


def _lists_or_counts(items: Any, num_seqs: int, most: int, what: str) -> list[list[int] | int]:
    read = _per_sequence(items, num_seqs, what)
    values = iter(as_int32([v for item in read if type(item) is list for v in item], what).tolist())
    for i, item in enumerate(read):
        if type(item) is list:
            read[i], count = [next(values) for _ in item], len(item)
        else:
            read[i] = count = check_int(f"A count in {what}", item)
        if count > most:
            raise InvalidArgumentError(
                f"{what} has {count} drafts for one sequence, but at most {most} are possible. "
                "The plan's num_draft_tokens sets the limit."
            )
    return read


def _per_sequence(items: Any, num_seqs: int, what: str) -> list[Any]:
    """One entry for each sequence, with arrays, tuples and ranges as lists."""
    if hasattr(items, "__array__"):
        items = np.asarray(items).tolist()
    if not isinstance(items, collections.abc.Collection) or len(items) != num_seqs:
        raise InvalidArgumentError(f"{what} needs one entry for each of the {num_seqs} sequences.")
    plain = (item.tolist() if hasattr(item, "tolist") else item for item in items)
    return [list(item) if isinstance(item, list | tuple | range) else item for item in plain]
