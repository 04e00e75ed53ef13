"""The sequences behind one transformers cache, and the steps that a forward call turns into."""

import collections
import contextlib
import copy
import secrets
import threading
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, SequenceError, TooManySequencesError
from kvjax.manager import CacheManager, Sequence
from kvjax.prefix.identity import Content, EncoderInput, Label
from kvjax.tiers import Tiers
from kvjax.torch_compat.hf.calls import Call
from kvjax.torch_compat.hf.grid import Grid, group_of
from kvjax.torch_compat.views import TorchKVCache

_POLL_SECONDS = 0.001


class Backing:
    """The cache, its manager and its tiers, for one thread at a time."""

    def __init__(self, views: TorchKVCache, manager: CacheManager, tiers: Tiers | None) -> None:
        self.views, self.manager, self.tiers = views, manager, tiers
        self.lock = threading.RLock()

    def sync(self, wait: bool = False) -> None:
        if self.tiers is not None:
            self.tiers.sync(self.views, wait=wait)

    def store(self, seqs: list[Sequence]) -> None:
        """Write out all finished pages, since there may never be another call to do it."""
        if self.tiers is None:
            return
        # The manager caches decoded pages only when a sequence ends, so a fork ends in its place.
        # Recurrent layers keep to their own checkpoints: a state for each page would be too much.
        for seq in () if self.has_state else seqs:
            with contextlib.suppress(TooManySequencesError):
                self.manager.release(*self.manager.fork(seq))
        self.sync()
        while (stats := self.manager.stats().tiers) and stats.pending_pages:
            time.sleep(_POLL_SECONDS)
            self.sync()

    @property
    def has_state(self) -> bool:
        return any(group.retention.is_state for group in self.manager.plan.groups)


class Rows:
    """A sequence for each row of the batch. Padding is stored nowhere."""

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
        self.grid: Grid | None = None
        """The forward pass that is running."""
        self._is_admitted_private = False
        self._marked_at: int | None = None
        """The column from which a mark keeps each row's KV from everyone else."""

    @property
    def past(self) -> int:
        return self.width if self.grid is None else self.grid.past

    def running(self) -> Grid:
        if self.grid is None:
            raise SequenceError(
                "This cache works only inside a call of the model that its TransformersBridge was "
                "made for, while the bridge is open. A copy of the model needs its own bridge."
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
            self._extend(call)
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
        if self._marked_at is not None and self._marked_at >= width:
            self._marked_at = None
        self.width = width
        return None

    def select(self, chosen: list[int]) -> None:
        """Make row `i` what row `chosen[i]` was. Rows that repeat share their pages."""
        manager, counts = self.backing.manager, collections.Counter(chosen)
        if not chosen or not all(0 <= row < len(self.seqs) for row in counts):
            raise InvalidArgumentError(f"Choose rows from 0 to {len(self.seqs) - 1}, not {chosen}.")
        self._check_room(len(chosen) - len(self.seqs))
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

    def fork(self) -> "Rows":
        """Rows that share these rows' pages, and go on apart from them."""
        self._check_room(len(self.seqs))
        self._marked_at = None
        other = copy.copy(self)
        other.seqs = [self.backing.manager.fork(seq)[0] for seq in self.seqs]
        return other

    def read_between_calls(self, layer: int, name: str, cross: bool = False) -> Tensor | None:
        """A copy `[rows, heads, columns, width]` of a full-attention or encoder layer."""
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

    def release(self) -> None:
        if self.grid is not None:
            self.backing.manager.cancel(self.grid.step)
        for seq in self.seqs:
            self.backing.manager.release(seq)
        self.seqs, self.pads, self.width, self.grid = [], None, 0, None
        self._marked_at = None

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
        if call.is_private and is_behind and (call.pads.any() or not self._is_admitted_private):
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
        plan = self.backing.manager.plan
        limits = [call.max_columns or call.ids.shape[1], plan.max_step_tokens // len(call.ids)]
        limits += [seq.num_tokens - seq.num_computed for seq in self.seqs]
        if self.backing.has_state:
            # A state can be reused only if a step ends on a page boundary.
            limits += [(seq.num_tokens - 1) % plan.page_size + 1 for seq in self.seqs]
        return call.num_wanted if has_twins else max(call.num_wanted, min(limits))

    def _begin(self, seqs: list[Sequence], counts: list[int], past: int, num_new: int) -> Grid:
        self.backing.sync()
        step = self.backing.manager.prepare(seqs, counts)
        try:
            self.grid = Grid(self.backing.views, step, past, num_new)
        except BaseException:
            self.backing.manager.cancel(step)
            raise
        return self.grid
