"""The sequences behind one transformers cache, and the steps that a forward call turns into."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, SequenceError
from kvjax.manager import CacheManager, Sequence
from kvjax.prefix.identity import EncoderInput
from kvjax.tiers import Tiers
from kvjax.torch_compat.hf.calls import Call
from kvjax.torch_compat.hf.grid import Grid
from kvjax.torch_compat.views import TorchKVCache


class Backing(NamedTuple):
    views: TorchKVCache
    manager: CacheManager
    tiers: Tiers | None

    def sync(self, wait: bool = False) -> None:
        if self.tiers is not None:
            self.tiers.sync(self.views, wait=wait)


class Rows:
    """A sequence for each row of the batch. Padding is stored nowhere."""

    def __init__(self, backing: Backing, identity: dict[str, Any]) -> None:
        self.backing, self._identity = backing, identity
        self.seqs: list[Sequence] = []
        self.pads: np.ndarray | None = None
        self.width = 0
        """The columns that transformers takes to be cached."""
        self.num_cached: list[int] = []
        self.grid: Grid | None = None
        """The forward pass that is running."""

    @property
    def past(self) -> int:
        return self.width if self.grid is None else self.grid.past

    def running(self) -> Grid:
        if self.grid is None:
            raise SequenceError(
                "This cache works only inside a call of the model that its TransformersBridge was "
                "made for, while the bridge is open. Call model(...), not model.forward(...)."
            )
        return self.grid

    def start(
        self,
        call: Call,
        encoder: Callable[[int], EncoderInput | None],
        run_alone: Callable[[int, Grid], None],
    ) -> Grid:
        """Take in a call's tokens, and begin its last columns.

        Rows that are further behind catch up first, each through `run_alone`.
        """
        manager, twins = self.backing.manager, {}
        if self.seqs:
            for row, seq in enumerate(self.seqs):
                manager.extend(seq, call.new_tokens(row))
        else:
            twins = self._admit(call, encoder)
        distinct = [row for row in range(len(call.ids)) if row not in twins]
        num_columns = self._num_columns(call, bool(twins))
        for row, seq in zip(distinct, self.seqs, strict=True):
            while (behind := seq.num_tokens - num_columns - seq.num_computed) > 0:
                count = manager.chunk_len(seq, min(behind, manager.plan.max_step_tokens))
                run_alone(row, self._begin([seq], [count], seq.num_computed, count))
        if twins:
            self.select([distinct.index(twins.get(row, row)) for row in range(len(call.ids))])
        counts = [seq.num_tokens - seq.num_computed for seq in self.seqs]
        return self._begin(self.seqs, counts, call.width - num_columns, num_columns)

    def commit(self) -> None:
        grid = self.running()
        grid.check_written()
        self.backing.manager.commit(grid.step)
        self.grid = None

    def roll_back(self) -> None:
        """Forget the tokens of a call that did not finish."""
        if self.grid is not None:
            self.backing.manager.cancel(self.grid.step)
            self.grid = None
        self.keep_columns(self.width)

    def keep_columns(self, width: int) -> None:
        """Where a window or state for that length is gone, the next call computes it again."""
        if self.pads is None or not width:
            return self.release()
        if width <= self.pads.max():
            raise InvalidArgumentError(f"The first {width} columns hold no token of some row.")
        for seq, length in zip(self.seqs, (width - self.pads).tolist(), strict=True):
            if seq.status == "running" and seq.num_tokens > length:
                self.backing.manager.truncate(seq, length)
        self.width = width
        return None

    def select(self, chosen: list[int]) -> None:
        """Make row `i` what row `chosen[i]` was. Rows that repeat share their pages."""
        manager, counts = self.backing.manager, collections.Counter(chosen)
        if not chosen or not all(0 <= row < len(self.seqs) for row in counts):
            raise InvalidArgumentError(f"Choose rows from 0 to {len(self.seqs) - 1}, not {chosen}.")
        manager._table.check_rows(len(chosen) - len(self.seqs))
        for row, seq in enumerate(self.seqs):
            if row not in counts:
                manager.release(seq)
        copies = {
            row: [*(manager.fork(self.seqs[row], count - 1) if count > 1 else ()), self.seqs[row]]
            for row, count in counts.items()
        }
        self.seqs = [copies[row].pop() for row in chosen]
        self.num_cached = [self.num_cached[row] for row in chosen]
        self.pads = None if self.pads is None else self.pads[chosen]

    def read_between_calls(self, layer: int, name: str, cross: bool = False) -> Tensor | None:
        """A copy `[rows, heads, columns, width]` of a full-attention or encoder layer."""
        views, table = self.backing.views, self.backing.manager._table
        if self.pads is None:
            return None
        group = views._route(layer, "cross_attention" if cross else "attention").group
        size, rows = views.plan.page_size, []
        for seq, pad in zip(self.seqs, self.pads.tolist(), strict=True):
            slots = table.held(group, table.check_running(seq))[:, None] * size + np.arange(size)
            length = seq._identity.encoder_len if cross else seq.num_computed
            held = views.read(layer, torch.from_numpy(slots.ravel()[:length]), name, cross=cross)
            padding = (0, 0) if cross else (pad, self.width - pad - length)
            rows.append(torch.nn.functional.pad(held.transpose(0, 1), (0, 0, *padding)))
        return torch.stack(rows)

    def release(self) -> None:
        if self.grid is not None:
            self.backing.manager.cancel(self.grid.step)
        for seq in self.seqs:
            self.backing.manager.release(seq)
        self.seqs, self.pads, self.width, self.grid = [], None, 0, None

    def _admit(self, call: Call, encoder: Callable[[int], EncoderInput | None]) -> dict[int, int]:
        """Admit each distinct row. Returns, for the others, the first row that is the same."""
        manager, twins, rests = self.backing.manager, {}, []
        first: dict[tuple[bytes, EncoderInput | None], int] = {}
        for row in range(len(call.ids)):
            tokens, source = call.new_tokens(row), encoder(row)
            if (twin := first.setdefault((tokens.tobytes(), source), row)) != row:
                twins[row] = twin
                continue
            manager.check_prompt(tokens)
            # Reuse stops short of the last token admitted, and so of every wanted column.
            split = max(len(tokens) - call.num_wanted, 0) + 1
            self.seqs.append(manager.admit(tokens[:split], encoder=source, **self._identity))
            rests.append(tokens[split:])
        self.backing.sync(wait=True)
        self.num_cached = [seq.num_cached for seq in self.seqs]
        for seq, rest in zip(self.seqs, rests, strict=True):
            if len(rest):
                manager.extend(seq, rest)
        return twins

    def _num_columns(self, call: Call, has_twins: bool) -> int:
        """How many columns the batch runs together."""
        plan = self.backing.manager.plan
        limits = [call.ids.shape[1], plan.max_step_tokens // len(call.ids)]
        limits += [seq.num_tokens - seq.num_computed for seq in self.seqs]
        if any(group.retention.kind == "state" for group in plan.groups):
            # A state can be reused only if a step ends on a page boundary.
            limits += [(seq.num_tokens - 1) % plan.page_size + 1 for seq in self.seqs]
        return call.num_wanted if has_twins else max(call.num_wanted, min(limits))

    def _begin(self, seqs: list[Sequence], counts: list[int], past: int, num_new: int) -> Grid:
        views, manager, _ = self.backing
        self.backing.sync()
        views._memory.check()
        self.grid = Grid(views, manager.prepare(seqs, counts), past, num_new)
        return self.grid
