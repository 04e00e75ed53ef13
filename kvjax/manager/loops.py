"""Checks on a loop: several decode steps that are reserved at once and advance on the device."""

from typing import Any

import numpy as np

from kvjax.errors import InvalidArgumentError, SequenceError
from kvjax.manager.sequence import Rows
from kvjax.planning.limits import check_int
from kvjax.prefix.tokens import Ints, as_int32

NOT_RUN = -1
"""In `Batch.sampled`, a step that the sequence did not run."""


def read_num_steps(rows: Rows, batch: list[int], num_steps: Ints | int) -> list[int]:
    """The steps to reserve for each of the rows `batch`. None goes past the context."""
    plan = rows.plan
    if np.ndim(num_steps):
        wanted = as_int32(num_steps, "num_steps").tolist()
    else:
        wanted = [check_int("num_steps", num_steps)] * len(batch)
    if len(wanted) != len(batch):
        raise InvalidArgumentError(f"Got {len(wanted)} step counts for {len(batch)} sequences.")
    if plan.max_decode_steps == 1 or not all(0 < n <= plan.max_decode_steps for n in wanted):
        raise InvalidArgumentError(
            "A loop needs a plan with max_decode_steps above 1, and num_steps from 1 to that. "
            f"This plan has max_decode_steps={plan.max_decode_steps}."
        )
    for row in batch:
        if rows.known[row] != rows.computed[row] + 1:
            raise SequenceError(
                f"A loop starts from a sequence's last token, and {rows.states[row]} does not have "
                "exactly that one left. Append its sampled token, or finish its prefill."
            )
    room = (plan.context_len - rows.computed[row] for row in batch)
    return list(map(min, wanted, room))


def read_sampled(sampled: Any, reserved: list[int] | None) -> list[bytes] | None:
    """The int32 ids that each sequence sampled in a loop. None for a step that is no loop."""
    if reserved is None:
        if sampled is not None:
            raise InvalidArgumentError("sampled is for a step from prepare_loop. Use append.")
        return None
    ids = np.asarray(sampled)
    if ids.dtype != np.int32 or ids.ndim != 2 or len(ids) < len(reserved):
        raise InvalidArgumentError(
            "This step is a loop: pass the last batch's int32 `sampled` as sampled=, with a row "
            f"for each of the {len(reserved)} sequences."
        )
    lists = []
    for i, (row, most) in enumerate(zip(ids, reserved, strict=False)):
        own = row[: np.count_nonzero(row != NOT_RUN)]
        if not 0 < len(own) <= most or own.min() < 0:
            raise InvalidArgumentError(
                f"sampled[{i}] must start with 1 to {most} ids, not {row.tolist()}. Call "
                "kvjax.advance after each step of the loop, with ids that are not negative."
            )
        lists.append(own.tobytes())
    return lists
