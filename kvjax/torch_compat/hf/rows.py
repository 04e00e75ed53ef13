"""The sequences behind one transformers cache, and the steps that a forward call turns into."""

import collections
import contextlib
import copy
import dataclasses
import secrets
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvjax.errors import (
    InvalidArgumentError,
    KVJaxError,
    OutOfPagesError,
    SequenceError,
    TooManySequencesError,
    UnsupportedError,
)
from kvjax.manager import Sequence
from kvjax.prefix.identity import Content, EncoderInput, Label
from kvjax.torch_compat.hf.backing import Backing
from kvjax.torch_compat.hf.calls import Call
from kvjax.torch_compat.hf.grid import Grid, group_of
from kvjax.torch_compat.hf.working import Columns

_MAX_WAITING = 256
"""The most decoded columns that go to the pool in one step."""

StoreStates = Callable[[Grid], None]
"""Writes the recurrent states, which a cache's layers hold, to a step's slots."""


@dataclasses.dataclass(frozen=True)
class Pass:
    """A forward pass over `num_new` columns that follow `past` others."""

    past: int
    num_new: int
    stored: int
    """How many of the past columns the pool has."""
    pads: np.ndarray
    """`[rows]`: the padding columns, counted from the grid's start."""
    grid: Grid | None
    """Its step. A pass that needs nothing from the pool, and whose KV can wait, has none."""
    unwritten: set[tuple[int, str]]
    """The layers and roles that the model has yet to store. Unless it does, nothing is kept."""

    def check_written(self) -> None:
        if self.unwritten:
            layer, role = min(self.unwritten)
            raise UnsupportedError(
                f"The plan keeps {role} for layer {layer}, and the model stored none. Plan from "
                "this model's config, and call it with use_cache=True."
            )


class Rows:
    """A sequence for each row of the batch, and a working copy of their KV.

    Decoded columns *wait* in the working copy, and go to the manager and the pool several at a
    time. The pool holds no padding.
    """

    def __init__(self, backing: Backing, salt: Label = None, adapter: Label = None) -> None:
        self.backing, self.salt, self.adapter = backing, salt, adapter
        self.seqs: list[Sequence] = []
        self.pads: np.ndarray | None = None
        self.width = 0
        """The columns that transformers takes to be cached."""
        self.encoder_len = 0
        self.num_cached: list[int] = []
        self.identities: tuple[Label, ...] = ()
        """Those of the call that admitted the rows."""
        self.current: Pass | None = None
        self.working: dict[tuple[int, tuple[str, ...]], Columns] = {}
        """By layer and fields. Whatever is missing is read from the pool."""
        self._waiting: dict[int, np.ndarray] = {}
        """By column, the ids `[rows]` of the last ones, which the manager does not know yet."""
        self._conditions: object = None
        """The weights and modes under which the working copy was made."""
        self._is_loaded = False
        """Whether the layers hold all that the next pass needs."""
        self._is_admitted_private = False
        self._marked_at: int | None = None
        """The column from which a mark keeps each row's KV from everyone else."""

    @property
    def past(self) -> int:
        return self.width if self.current is None else self.current.past

    def running(self) -> Pass:
        if self.current is None:
            raise SequenceError(
                "This cache works only inside a call of the model that its TransformersBridge was "
                "made for, while the bridge is open. A copy of the model needs its own bridge."
            )
        return self.current

    def load(self, layer: int, names: tuple[str, ...], like: Tensor, first: int) -> Columns:
        """Add fields to the working copy, with the pool's columns from `first` on."""
        running = self.running()
        assert running.grid is not None
        if like.shape[-2] != running.num_new:
            raise UnsupportedError(
                f"Layer {layer} caches {like.shape[-2]} columns for {running.num_new} tokens."
            )
        if first < running.past:
            held = [running.grid.read(layer, name, first).to(like) for name in names]
        else:
            held = [like[..., :0, :]] * len(names)
        self.working[layer, names] = Columns(held, first, running.num_new)
        return self.working[layer, names]

    def held(self, layer: int, name: str, first: int, end: int) -> Tensor | None:
        """A view of a field's columns, if the working copy has that field."""
        for (own, names), columns in self.working.items():
            if own == layer and name in names:
                return columns.views(first, end)[names.index(name)]
        return None

    def start(
        self,
        call: Call,
        encoder: Callable[[int], EncoderInput | None],
        run_alone: Callable[[int, Pass], None],
        store_states: StoreStates,
    ) -> Pass:
        """Take in a call's tokens, and begin its last columns.

        Rows that are further behind catch up first, each through `run_alone`.
        """
        conditions = call.identities, torch.is_inference_mode_enabled()
        if conditions == self._conditions and self._can_wait(call):
            stored, roles = self.width - len(self._waiting), set(self.backing.written_roles)
            self.current = Pass(self.width, 1, stored, call.pads, None, roles)
            return self.current
        self.flush(store_states)
        if conditions != self._conditions:
            self.working, self._conditions = {}, conditions
        manager, twins = self.backing.manager, {}
        if self.seqs:
            self._extend(call)
        else:
            twins = self._admit(call, encoder)
        distinct = [row for row in range(len(call.ids)) if row not in twins]
        num_columns = self._num_columns(call, bool(twins))
        for row, seq in zip(distinct, self.seqs, strict=True):
            while (behind := seq.num_tokens - num_columns - seq.num_computed) > 0:
                count = manager.chunk_len(seq, min(behind, manager.plan.max_step_tokens))
                self.working = {}
                run_alone(row, self._begin([seq], [count], seq.num_computed, count))
                self.working = {}
        if twins:
            self.select([distinct.index(twins.get(row, row)) for row in range(len(call.ids))])
        counts = [seq.num_tokens - seq.num_computed for seq in self.seqs]
        return self._begin(self.seqs, counts, call.width - num_columns, num_columns)

    def commit(self, store_states: StoreStates | None) -> None:
        """End a pass that has a step: copy its columns from the working copy to the pool."""
        grid = self.running().grid
        assert grid is not None
        for (layer, names), columns in self.working.items():
            new = columns.views(grid.past, grid.past + grid.num_new)
            grid.write(layer, dict(zip(names, new, strict=True)))
        if store_states is not None:
            store_states(grid)
        self.backing.manager.commit(grid.step)
        self.current = None

    def finish(self, call: Call, store_states: StoreStates) -> None:
        """End a call's last pass."""
        backing = self.backing
        if self.running().grid is not None:
            self.commit(store_states)
        else:
            self.current = None
            self._waiting[self.width] = call.ids[:, 0].copy()
        self.width, self.pads, self._is_loaded = call.width, call.pads, True
        # A state can be kept only from a step that ends with a page, and storage is owed each page.
        is_due = (backing.has_state or backing.has_storage) and call.ends_a_page(backing.plan)
        if is_due or len(self._waiting) >= self._max_waiting:
            self.flush(store_states)

    def flush(self, store_states: StoreStates | None) -> None:
        """Store the waiting columns. If that fails, the next call computes them again."""
        count = left = len(self._waiting)
        try:
            self._hand_over()
            while left:
                count = min(count, left)
                try:
                    self._begin(self.seqs, [count] * len(self.seqs), self.width - left, count)
                except OutOfPagesError:
                    if count == 1 or self.backing.has_state:
                        raise
                    count //= 2  # A window gives pages back after each step.
                else:
                    self.commit(store_states)
                    left -= count
        except BaseException:
            self.drop_working_copy()
            raise

    def roll_back(self, width: int) -> None:
        """Forget the tokens of a call that began at this width and did not finish."""
        if self.current is not None and self.current.grid is None and not self.backing.has_state:
            self.current = None
            return
        self.drop_working_copy()
        self.keep_columns(width)

    def keep_columns(self, width: int) -> None:
        """Where a window or state for that length is gone, the next call computes it again."""
        if self.pads is None or not width:
            return self.release()
        if width <= self.pads.max():
            raise InvalidArgumentError(f"The first {width} columns hold no token of some row.")
        for seq, length in zip(self.seqs, (width - self.pads).tolist(), strict=True):
            if seq.status == "running" and seq.num_tokens > length:
                self.backing.manager.truncate(seq, length)
        if self._marked_at is not None and self._marked_at >= width:
            self._marked_at = None
        self.width, self._is_loaded = width, False
        self.working = {key: each for key, each in self.working.items() if each.filled_at <= width}
        return None

    def select(self, chosen: list[int]) -> None:
        """Make row `i` what row `chosen[i]` was. Rows that repeat share their pages."""
        manager, counts = self.backing.manager, collections.Counter(chosen)
        if not chosen or not all(0 <= row < len(self.seqs) for row in counts):
            raise InvalidArgumentError(f"Choose rows from 0 to {len(self.seqs) - 1}, not {chosen}.")
        self._check_room(len(chosen) - len(self.seqs))
        working, self.working, self._is_loaded = self.working, {}, False
        for row, seq in enumerate(self.seqs):
            if row not in counts:
                manager.release(seq)
        copies = {
            row: [*(manager.fork(self.seqs[row], count - 1) if count > 1 else ()), self.seqs[row]]
            for row, count in counts.items()
        }
        self.seqs = [copies[row].pop() for row in chosen]
        self.num_cached = [self.num_cached[row] for row in chosen]
        self.identities = tuple(self.identities[row] for row in chosen)
        self.pads = None if self.pads is None else self.pads[chosen]
        if len(counts) < len(chosen):
            self._marked_at = None  # Forks have their parent's mark, and each needs its own.
        index = torch.tensor(chosen, device=self.backing.views.device)
        for columns in working.values():
            columns.select(index)
        self.working = working  # Only now, since a copy that is half selected must not be used.

    def fork(self) -> "Rows":
        """Rows that share these rows' pages, and go on apart from them."""
        self._check_room(len(self.seqs))
        self._marked_at = None
        self._is_loaded = False
        other = copy.copy(self)
        other.working, other._waiting = {}, {}
        other.seqs = [self.backing.manager.fork(seq)[0] for seq in self.seqs]
        return other

    def read_between_calls(self, layer: int, name: str, cross: bool = False) -> Tensor | None:
        """The pool's `[rows, heads, columns, width]` of a full-attention or encoder layer."""
        views, manager = self.backing.views, self.backing.manager
        if self.pads is None:
            return None
        group = group_of(views.plan, layer, cross)
        size, rows = views.plan.page_size, []
        for seq, pad in zip(self.seqs, self.pads.tolist(), strict=True):
            with self.backing.lock:
                slots = (manager.page_table(seq, group)[:, None] * size + np.arange(size)).ravel()
                length = self.encoder_len if cross else seq.num_computed
                held = views.read(layer, torch.from_numpy(slots[:length]), name, cross=cross)
            padding = (0, 0) if cross else (pad, self.width - pad - length)
            rows.append(torch.nn.functional.pad(held.transpose(0, 1), (0, 0, *padding)))
        return torch.stack(rows)

    def drop_working_copy(self) -> None:
        """Also gives up the pass that is running. Columns that were waiting will run again."""
        if self.current is not None and self.current.grid is not None:
            self.backing.manager.cancel(self.current.grid.step)
        self.current, self.working, self._is_loaded = None, {}, False
        self._hand_over()

    def shrink(self) -> None:
        """Free all of the working copy that `release` does not need. A finalizer may call it."""
        with self.backing.if_free() as is_free:
            if is_free and (self.backing.has_state or not self._waiting):
                self.working = {}
            elif is_free:
                for columns in self.working.values():
                    columns.keep_only(self.width - len(self._waiting), self.width)

    def release(self) -> None:
        # With recurrent state, what waits is less than a page, which could not be cached anyway.
        if not (self.backing.has_state or self.backing.is_running):
            with contextlib.suppress(KVJaxError):  # The pool may be full, or lent out.
                self.flush(None)
        self._waiting = {}
        self.drop_working_copy()
        for seq in self.seqs:
            self.backing.manager.release(seq)
        self.seqs, self.pads, self.width, self._marked_at = [], None, 0, None

    @property
    def _max_waiting(self) -> int:
        return min(_MAX_WAITING, self.backing.plan.max_step_tokens // len(self.seqs))

    def _can_wait(self, call: Call) -> bool:
        if not self._is_loaded or call.ids.shape[1] > 1:
            return False
        # A pass that fails ruins the states of the waiting columns, which must then run again.
        if self.backing.has_state and (call.is_private or call.has_hooks):
            return False
        needs_mark = call.is_private and self._marked_at is None
        return not needs_mark and call.longest <= self.backing.plan.context_len

    def _hand_over(self) -> None:
        """Give the manager the ids of the waiting columns. It may be repeated after Ctrl-C."""
        for column, ids in self._waiting.items():
            if self.pads is not None and self.pads[0] + self.seqs[0].num_tokens == column:
                self.backing.manager.append(self.seqs, ids)
        self._waiting = {}

    def _admit(self, call: Call, encoder: Callable[[int], EncoderInput | None]) -> dict[int, int]:
        """Admit each distinct row. Returns, for the others, the first row that is the same."""
        manager, twins, rests = self.backing.manager, {}, []
        first: dict[tuple[bytes, EncoderInput | None, Label], int] = {}
        for row, identity in enumerate(call.identities):
            tokens, source = call.new_tokens(row), encoder(row)
            adapter = secrets.token_bytes() if call.is_private else self._label(identity)
            if (twin := first.setdefault((tokens.tobytes(), source, adapter), row)) != row:
                twins[row] = twin
                continue
            manager.check_prompt(tokens)
            # Reuse stops short of the last token admitted, and so of every wanted column.
            split = max(len(tokens) - call.num_wanted, 0) + 1
            self.seqs.append(manager.admit(tokens[:split], self.salt, adapter, encoder=source))
            rests.append(tokens[split:])
            self.encoder_len = source.num_tokens if source else 0
        self.identities = tuple(
            each for row, each in enumerate(call.identities) if row not in twins
        )
        self._is_admitted_private = call.is_private
        self._marked_at = 0 if call.is_private else None
        self.backing.sync(wait=True)
        self.num_cached = [seq.num_cached for seq in self.seqs]
        for seq, rest in zip(self.seqs, rests, strict=True):
            if len(rest):
                manager.extend(seq, rest)
        return twins

    def _label(self, identity: Label) -> Label:
        return self.adapter if identity is None else repr((self.adapter, identity))

    def _extend(self, call: Call) -> None:
        is_behind = any(seq.num_computed < seq.num_tokens for seq in self.seqs)
        if call.is_private and is_behind and (call.is_padded or not self._is_admitted_private):
            raise SequenceError(
                "The window or state that this cache was cropped to is gone, and cannot be "
                "computed again as it was, since the model or the kind of call has changed. Pass "
                "the whole conversation to a new_cache()."
            )
        needs_mark = call.is_private and self._marked_at is None
        if needs_mark:
            self._marked_at = self.width
        for row, seq in enumerate(self.seqs):
            # Random content makes a prefix that no other sequence has.
            start = seq.num_tokens
            mark = Content(start, start + 1, secrets.token_bytes(), is_image=False)
            self.backing.manager.extend(seq, call.new_tokens(row), content=[mark] * needs_mark)

    def _check_room(self, count: int) -> None:
        manager = self.backing.manager
        limit = manager.plan.max_running_requests + manager.plan.num_prealloc_rows
        if count > 0 and (running := manager.stats().num_running) + count > limit:
            raise TooManySequencesError(
                f"{running} sequences are running, and {count} more would exceed "
                f"max_running_requests={limit}. Reset another cache, or raise it."
            )

    def _num_columns(self, call: Call, has_twins: bool) -> int:
        """How many columns the batch runs together."""
        plan, width = self.backing.plan, call.max_columns or call.ids.shape[1]
        counts = [seq.num_tokens - seq.num_computed for seq in self.seqs]
        limits = [width, max(counts)]
        # Rows that start from nothing can be padded. Others would have to run cached tokens again.
        limits += [n for n, seq in zip(counts, self.seqs, strict=True) if seq.num_computed]
        if sum(counts) > plan.max_step_tokens:
            limits.append(plan.max_step_tokens // len(call.ids))
        if self.backing.has_state:
            # A state can be reused only if a step ends on a page boundary.
            limits += [(seq.num_tokens - 1) % plan.page_size + 1 for seq in self.seqs]
        return call.num_wanted if has_twins else max(call.num_wanted, min(limits))

    def _begin(self, seqs: list[Sequence], counts: list[int], past: int, num_new: int) -> Pass:
        self.backing.sync()
        step = self.backing.manager.prepare(seqs, counts)
        try:
            grid = Grid(self.backing.views, step, past, num_new)
        except BaseException:
            self.backing.manager.cancel(step)
            raise
        self.current = Pass(past, num_new, past, grid.pads, grid, set(self.backing.written_roles))
        return self.current
