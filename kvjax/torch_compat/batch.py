"""A step's metadata as tensors, and its changes to tables and pages, applied in place."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvjax.manager import Step
from kvjax.manager.inputs import StepFields, StepInputs, spread
from kvjax.manager.order import Record
from kvjax.planning.plans import Plan
from kvjax.pools.routing import group_index
from kvjax.torch_compat.memory import Memory


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TorchBatch:
    """A step of `B` sequences and `T` tokens on the cache's device, without padding.

    The dicts are keyed by the names of `plan.groups`. None of these tensors is a view of the cache.
    """

    step: Step | None
    """None if `begin` was given only its inputs."""
    inputs: StepInputs
    record: Record
    token_ids: Tensor
    """int64 `[T]`. An id that has not arrived yet is `-1 - i`: sequence `i` of the last step."""
    positions: Tensor
    """int64 `[T]`."""
    rows: Tensor
    """int64 `[B]`: each sequence's row of the request tables."""
    seq_lens: Tensor
    """int32 `[B]`, this step's tokens included."""
    query_start_loc: Tensor
    """int32 `[B + 1]`."""
    max_query_len: int
    max_seq_len: int
    slot_mapping: dict[str, Tensor]
    """int64 `[T]`: where each token goes. For an encoder group, where the outputs of the
    sequences in `encoder_writes` go, end to end."""
    block_table: dict[str, Tensor]
    """int32 `[B, pages]`. Entries before a window and past a length are stale, but in range."""
    state_slots: dict[str, Tensor]
    """int64 `[B]`: the slot that holds each sequence's state, to be updated in place."""
    draft_slots: dict[str, Tensor]
    """int64 `[B, D]`: where the state after each draft goes; 0 where there is no draft."""
    draft_lens: Tensor
    """int32 `[B]` in a step that can have drafts, and otherwise empty."""
    draft_parents: Tensor
    """int32 `[B, D]` where drafts form trees, and otherwise empty."""
    encoder_lens: Tensor
    """int32 `[B]` if the model has an encoder, and otherwise empty."""
    encoder_writes: Tensor
    """bool, likewise: whose encoder keys and values this step must store."""
    span_ends: Tensor
    """int32 `[T]` in a step with an image that attends both ways, and otherwise empty: a token
    also sees its sequence's keys below this index."""

    def __repr__(self) -> str:
        sizes = f"{len(self.rows)} sequences, {len(self.positions)} tokens"
        return f"TorchBatch({sizes}, on {self.rows.device})"


def begin_step(
    memory: Memory, step: Step | None, inputs: StepInputs, record: Record, is_repeat: bool
) -> TorchBatch:
    plan, fields = memory.plan, inputs.unpack()
    if is_repeat:  # A step overwrites the sources of its own moves, so it must not move again.
        fields = fields._replace(copies=fields.copies[..., :0], moves=fields.moves[..., :0])
    wide, narrow = _host_arrays(plan, fields)
    on = {**upload(wide, torch.int64, memory.device), **upload(narrow, torch.int32, memory.device)}
    block_table, slots = {}, {}
    for name, _ in _numbered(plan, states=False):
        group = group_index(plan, name)
        table = memory.leaf((group, "table"))
        if wide["entries", name].size:
            rows, columns, pages = on["entries", name]
            table[rows, columns] = pages.int()
        is_encoder = plan.groups[group].retention.is_encoder
        longest = int((fields.encoder_lens if is_encoder else fields.seq_lens).max())
        block_table[name] = table[:, : -(-longest // plan.page_size)][on["rows"]]
        rows, columns, offsets = on["places", is_encoder]
        slots[name] = offsets.add(table[rows, columns], alpha=plan.page_size)
    for arena in range(len(plan.arenas)):
        for kind, whole_pages in (("copies", True), ("moves", False)):
            if wide[kind, arena].size:
                sources, targets = on[kind, arena]
                memory.move(arena, targets, sources, whole_pages=whole_pages)

    def by_group(kind: str) -> dict[str, Tensor]:
        return {g.name: on[kind, g.name] for g in plan.groups if (kind, g.name) in on}

    plain = {name: tensor for name, tensor in on.items() if isinstance(name, str)}
    return TorchBatch(
        step=step,
        inputs=inputs,
        record=record,
        max_query_len=int(fields.query_lens.max()),
        max_seq_len=int(fields.seq_lens.max()),
        slot_mapping=slots,
        block_table=block_table,
        state_slots=by_group("states"),
        draft_slots=by_group("drafts"),
        encoder_writes=plain.pop("encoder_writes") > 0,
        **plain,
    )


def upload(
    arrays: dict[Any, np.ndarray], dtype: torch.dtype, device: torch.device
) -> dict[Any, Tensor]:
    """Many small arrays in one copy, which does not wait for the device."""
    # Kernels may ask for aligned arguments.
    sizes = [-(-array.size // 16) * 16 for array in arrays.values()]
    packed = torch.zeros(sum(sizes), dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    host, starts = packed.numpy(), np.cumsum([0, *sizes[:-1]]).tolist()
    for start, array in zip(starts, arrays.values(), strict=True):
        host[start : start + array.size] = array.ravel()
    packed = packed.to(device, non_blocking=True)
    return {
        name: packed[start : start + array.size].view(array.shape)
        for start, (name, array) in zip(starts, arrays.items(), strict=True)
    }


def table_entries(plan: Plan, fields: StepFields) -> Iterator[tuple[str, np.ndarray]]:
    """For each group with a table, the rows, columns and pages `[3, n]` that the step changes."""
    for name, number in _numbered(plan, states=False):
        starts, counts = fields.entry_starts[number], fields.entry_counts[number]
        rows = fields.rows.repeat(counts)
        columns = np.arange(len(rows)) + (starts + counts - counts.cumsum()).repeat(counts)
        yield name, np.stack([rows, columns, fields.entries[number, : len(rows)]])


def _numbered(plan: Plan, *, states: bool) -> list[tuple[str, int]]:
    """The state groups or the others, each with its place in a step's fields."""
    names = [group.name for group in plan.groups if (group.retention.is_state) == states]
    return [(name, number) for number, name in enumerate(names)]


def _host_arrays(
    plan: Plan, fields: StepFields
) -> tuple[dict[Any, np.ndarray], dict[Any, np.ndarray]]:
    """What goes to the device as int64, and as int32."""
    (size, num_tokens, _), groups = fields.counts, {group.name: group for group in plan.groups}
    seq, index = fields.places()
    wide: dict[Any, np.ndarray] = {
        "token_ids": fields.token_ids[:num_tokens],
        "positions": fields.positions(),
        "rows": fields.rows[:size],
        ("places", False): np.stack([fields.rows[seq], *np.divmod(index, plan.page_size)]),
    }
    if fields.encoder_lens.size:
        seq, index = spread(fields.encoder_lens, fields.encoder_lens * fields.encoder_writes)
        wide["places", True] = np.stack([fields.rows[seq], *np.divmod(index, plan.page_size)])
    wide |= {("entries", name): entries for name, entries in table_entries(plan, fields)}
    # Groups that share an arena go together, since one's source may be another's target.
    none = np.zeros((2, 0), np.int32)
    wide |= {(kind, a): none for a in range(len(plan.arenas)) for kind in ("copies", "moves")}

    def add(kind: str, name: str, pairs: np.ndarray) -> None:
        key, wanted = (kind, groups[name].arena), (pairs[1] > 0) & (pairs[0] != pairs[1])
        wide[key] = np.concatenate([wide[key], pairs[:, wanted]], axis=1)

    for name, number in _numbered(plan, states=False):
        add("copies", name, fields.copies[number])
        add("moves", name, fields.moves[number])
    for name, number in _numbered(plan, states=True):
        # torch's kernels update a state in place, so it moves first. Slot 0 holds a fresh one.
        add("copies", name, fields.state_slots[number])
        wide["states", name] = fields.state_slots[number, 1, :size]
        wide["drafts", name] = fields.draft_slots[number, :size]
    names = ("seq_lens", "draft_lens", "draft_parents", "encoder_lens", "encoder_writes")
    narrow = {name: getattr(fields, name)[:size] for name in names}
    narrow["span_ends"] = fields.span_ends[:num_tokens]
    starts = np.cumulative_sum(fields.query_lens[:size], include_initial=True)
    return wide, {**narrow, "query_start_loc": starts}
