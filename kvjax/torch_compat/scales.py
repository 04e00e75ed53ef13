"""Keeps fp8 scales from changing under stored rows, although torch hands out views of them."""

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError
from kvjax.torch_compat.array_ops import bits
from kvjax.torch_compat.memory import Memory


class ScaleWatch:
    """Remembers the scales of each pool from the moment that a view of them is handed out."""

    def __init__(self, memory: Memory) -> None:
        self._plan, self._memory = memory.plan, memory
        self._known: dict[int, Tensor] = {}
        self._versions: dict[int, int] = {}
        self.written: set[tuple[int, int]] = set()
        """The pools and rows of scales that `TorchKVCache.write` has quantised with."""

    def watch(self, pool: int) -> None:
        if pool not in self._known and not self._is_capturing():
            self._remember(pool)

    def check(self, is_new: bool) -> None:
        """Undo and refuse a change to the scales of a layer that holds rows.

        Args:
            is_new: Whether nothing but `write` can have stored rows so far.
        """
        for pool, known in list(self._known.items()):
            scales = self._memory.leaf((pool, "scales"))
            # Reading a GPU waits for it, so go by torch's count of in-place changes.
            is_untouched = not scales.is_cpu and scales._version == self._versions[pool]
            if is_untouched or self._is_capturing():
                continue
            changed = (scales.cpu() != known).any(dim=1).nonzero().ravel().tolist()
            suspects = [row for row in changed if not is_new or (pool, row) in self.written]
            if any(self._holds_rows(pool, row) for row in suspects):
                scales.copy_(known)
                raise InvalidArgumentError(
                    f"The fp8 scales of pool {self._plan.pools[pool].name!r} were changed under "
                    "rows that it holds, and have been put back. Set scales before the first step."
                )
            self._remember(pool)

    def _remember(self, pool: int) -> None:
        scales = self._memory.leaf((pool, "scales"))
        self._known[pool], self._versions[pool] = scales.to("cpu", copy=True), scales._version

    def _holds_rows(self, pool: int, row: int) -> bool:
        layout = self._plan.pools[pool]
        first = row % layout.num_layers * layout.num_pages
        buffers = (self._memory.leaf((pool, buffer.name)) for buffer in layout.buffers)
        return any(bits(each)[first + 1 : first + layout.num_pages].any() for each in buffers)

    def _is_capturing(self) -> bool:
        return self._memory.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
