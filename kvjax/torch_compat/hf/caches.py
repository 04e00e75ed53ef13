"""The objects that a model takes as its cache."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, EncoderDecoderCache

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.torch_compat.hf.grid import Grid
from kvjax.torch_compat.hf.layers import AttentionLayer, CrossLayer, HybridLayer, StateLayer
from kvjax.torch_compat.hf.rows import Pass, Rows


class Owner(Protocol):
    """What runs the calls that carry a cache."""

    model: Any
    module: torch.nn.Module
    """The part of the model that is given the token ids."""
    parameters: list[str]
    """Those of its `forward`."""

    def run(self, cache: "PagedCache", forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        """Do what `forward(**kwargs)` would with transformers' own cache."""

    def cache_for(self, rows: Rows) -> "PagedCache": ...


class PagedCache(Cache):
    """One batch's sequences. They are released when it is reset or dropped, or its `with` ends."""

    def __init__(self, rows: Rows, owner: Owner, unsliding: set[int]) -> None:
        self.rows, self.owner, config = rows, owner, owner.model.config
        # The pool's temporal state is [heads, value, key]; a gated delta net's is the reverse.
        is_transposed = hasattr(config.get_text_config(decoder=True), "linear_key_head_dim")
        layers: list[Any] = [
            AttentionLayer(rows, layer, slides=layer not in unsliding)
            if "state" not in routes
            else (HybridLayer if "attention" in routes else StateLayer)(rows, layer, is_transposed)
            for layer, routes in enumerate(rows.backing.views.plan.routes)
        ]
        Cache.__init__(self, layers=layers)
        self._state_layers = [layer for layer in layers if isinstance(layer, StateLayer)]
        self.look: Any = None
        """What the owner saw of the model at the last call."""
        self.fallback: Cache | None = None
        """transformers' cache, if this one took its place unasked. It serves a refused prompt."""

    @property
    def num_cached(self) -> list[int]:
        """For each row, the prompt tokens that were reused rather than computed."""
        return list(self.rows.num_cached)

    @property
    def is_compileable(self) -> bool:
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.rows.past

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
        with self.rows.backing.lock:
            if count:
                self.rows.flush(self.store_states)
                self.rows.keep_columns(max(self.rows.width + count, 0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        given = torch.as_tensor(indices)
        chosen = given.nonzero()[:, 0] if given.dtype == torch.bool else given
        with self.rows.backing.lock:
            if self.rows.seqs:
                self.rows.flush(self.store_states)
                self.rows.select(chosen.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.rows.seqs)).repeat_interleave(repeats))

    def reset(self) -> None:
        with self.rows.backing.lock:
            self.rows.release()
            self.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.rows.seqs)} rows, {self.rows.width} columns)"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        """A cache that goes on from here by itself. The two share the pages that they have."""
        with self.rows.backing.lock:
            self.rows.flush(self.store_states)
            return self.owner.cache_for(self.rows.fork())

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedError(
            "This cache cannot be pickled or copied shallowly. Use copy.deepcopy, or give the "
            "bridge a `storage` to keep prefixes beyond this process."
        )

    def load(self, grid: Grid) -> None:
        """Hand the layers what the pool has for a pass that is about to run."""
        for layer in self._state_layers:
            layer.load(grid, self.owner.model.dtype, self.owner.model.device)

    def unload(self) -> None:
        self.look = None
        for layer in self._state_layers:
            layer.unload()

    def check_written(self, ended: Pass) -> None:
        for layer in self._state_layers:
            layer.check_updated(ended.unwritten)
        ended.check_written()

    def store_states(self, grid: Grid) -> None:
        for layer in self._state_layers:
            layer.store(grid)


class PagedEncoderDecoderCache(PagedCache, EncoderDecoderCache):
    """Likewise, with the encoder's keys and values, which are reused whole or not at all."""

    def __init__(self, rows: Rows, owner: Owner, unsliding: set[int]) -> None:
        PagedCache.__init__(self, rows, owner, unsliding)
        self._cross: list[Any] = [CrossLayer(rows, i, owner.model) for i in range(len(self.layers))]
        EncoderDecoderCache.__init__(self, Cache(layers=self.layers), Cache(layers=self._cross))

    def unload(self) -> None:
        super().unload()
        for layer in self._cross:
            layer.unload()

    def load(self, grid: Grid) -> None:
        super().load(grid)
        for layer in self._cross:
            layer.unload()
        is_stored = not grid.step.inputs.unpack().encoder_writes.any()
        self.is_updated = dict.fromkeys(range(len(self.layers)), is_stored)
