"""The objects that a model takes as its cache."""

from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.torch_compat.hf.grid import Grid
from kvjax.torch_compat.hf.layers import AttentionLayer, CrossLayer, HybridLayer, StateLayer
from kvjax.torch_compat.hf.rows import Rows


class PagedCache(Cache):
    """One batch's sequences. They are released when it is reset or dropped, or its `with` ends."""

    def __init__(self, rows: Rows, model: Any) -> None:
        self._rows, self._like = rows, torch.empty(0, dtype=model.dtype, device=model.device)
        # The pool's temporal state is [heads, value, key]; a gated delta net's is the reverse.
        is_transposed = hasattr(model.config.get_text_config(decoder=True), "linear_key_head_dim")
        layers: list[Any] = [
            AttentionLayer(rows, layer)
            if routes.state is None
            else (HybridLayer if routes.attention else StateLayer)(rows, layer, is_transposed)
            for layer, routes in enumerate(rows.backing.views.plan.routes)
        ]
        Cache.__init__(self, layers=layers)

    @property
    def num_cached(self) -> list[int]:
        """For each row, the prompt tokens that were reused rather than computed."""
        return list(self._rows.num_cached)

    @property
    def is_compileable(self) -> bool:
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._rows.past

    def update_compressed_states(
        self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Index keys, of which these releases have already moved each row's padding to its end."""
        layer: Any = self.layers[layer_idx]
        return layer.update_indexer(states, compact=True)

    def activate_past_recording(self, **kwargs: Any) -> None:
        """`crop` needs none: what it cannot rewind is computed again."""

    def crop(self, tokens_to_remove: int) -> None:
        count = int(tokens_to_remove)
        if count > 0:
            raise InvalidArgumentError(f"crop takes minus the columns to remove, not {count}.")
        self._rows.keep_columns(max(self._rows.width + count, 0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._rows.seqs:
            given = torch.as_tensor(indices)
            self._rows.select(
                (given.nonzero()[:, 0] if given.dtype == torch.bool else given).tolist()
            )

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._rows.seqs)).repeat_interleave(repeats))

    def reset(self) -> None:
        self._rows.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self._rows.seqs)} rows, {self._rows.width} columns)"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedError(
            "This cache cannot be copied or pickled, and need not be: any new_cache() reuses its "
            "prefixes."
        )

    def _load(self, grid: Grid) -> None:
        for layer in self.layers:
            if isinstance(layer, StateLayer):
                layer.load(grid, self._like.dtype, self._like.device)

    def _store(self, grid: Grid) -> None:
        for layer in self.layers:
            if isinstance(layer, StateLayer):
                layer.store(grid)


class PagedEncoderDecoderCache(PagedCache, EncoderDecoderCache):
    """Likewise, with the encoder's keys and values, which are reused whole or not at all."""

    def __init__(self, rows: Rows, model: Any) -> None:
        PagedCache.__init__(self, rows, model)
        cross: list[Any] = [CrossLayer(rows, i, self._like) for i in range(len(self.layers))]
        EncoderDecoderCache.__init__(self, Cache(layers=self.layers), Cache(layers=cross))

    def _load(self, grid: Grid) -> None:
        super()._load(grid)
        is_stored = not grid.step.inputs.unpack().encoder_writes.any()
        self.is_updated = dict.fromkeys(range(len(self.layers)), is_stored)
