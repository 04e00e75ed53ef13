"""Finds the sequences of a decode step whose common prefix attention should read only once."""

import heapq
from typing import NamedTuple

import numpy as np

from kvjax.manager.sequence import Rows
from kvjax.planning.buckets import MIN_SHARED_SEQS
from kvjax.prefix.nodes import Node

MIN_SHARED_TOKENS = 1024
"""A shorter common prefix is not worth a pass of its own in attention."""
MIN_SAVING = 0.25
"""Of all the keys that the step reads. The kernel that shares is slower on keys that are not."""
NOTHING_SHARED = np.zeros((2, 0), np.int32)


class _Group(NamedTuple):
    """Sequences, by their place in the step, that have the same first `num_columns` pages."""

    members: list[int]
    num_columns: int

    @property
    def saving(self) -> int:
        return (len(self.members) - 1) * self.num_columns


def find_shared_prefixes(rows: Rows, batch: list[int]) -> np.ndarray:
    """`StepFields.shared` for the sequences in the rows `batch`, or `NOTHING_SHARED`."""
    if len(batch) < MIN_SHARED_SEQS:
        return NOTHING_SHARED
    states, size = rows.states, rows.page_size
    least = -(-MIN_SHARED_TOKENS // size)
    below: dict[Node, list[_Group]] = {}
    for i, row in enumerate(batch):
        node = states[row].holdings.anchor
        while node.locks == 1 and node.end >= least:
            node = node.parent
        if node.end >= least:
            below.setdefault(node, []).append(_Group([i], 0))
    groups = [group for group in _join_upwards(below, least) if group.saving]
    saving = size * sum(group.saving for group in groups)
    if not saving or saving < MIN_SAVING * rows.vectors.computed[batch].sum():
        return NOTHING_SHARED
    shared = np.zeros((2, len(batch)), np.int32)
    for number, group in enumerate(groups, 1):
        shared[:, group.members] = [[size * group.num_columns], [number]]
    return shared


def _join_upwards(below: dict[Node, list[_Group]], least: int) -> list[_Group]:
    """Carry the groups from the deepest nodes towards the root, and join them where that pays."""
    final: list[_Group] = []
    # The middle entry keeps the order the same on every host, and nodes from being compared.
    queue = [(-node.end, groups[0].members[0], node) for node, groups in below.items()]
    heapq.heapify(queue)
    while queue:
        _, first, node = heapq.heappop(queue)
        groups, parent = _join(below.pop(node), node.end), node.parent
        if parent is None or parent.end < least:
            final += groups
        elif parent in below:
            below[parent] += groups
        else:
            below[parent] = groups
            heapq.heappush(queue, (-parent.end, first, parent))
    return final


def _join(groups: list[_Group], num_columns: int) -> list[_Group]:
    """A sequence is in one group, so those that join a larger one give up their longer prefix."""
    staying, joining = list[_Group](), list[_Group]()
    for group in groups:
        gains = len(group.members) * num_columns > group.saving
        (joining if gains else staying).append(group)
    joined = _Group([i for group in joining for i in group.members], num_columns)
    return [*staying, joined] if joined.saving > sum(each.saving for each in joining) else groups
