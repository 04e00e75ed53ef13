"""The layers of a transformers cache, over the forward pass that is running."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from kvjax.errors import UnsupportedError
from kvjax.planning.layers import MHA, MLA, RecurrentState, Retention
from kvjax.torch_compat.hf.grid import Grid, first_column
from kvjax.torch_compat.hf.rows import Rows

Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class AttentionLayer(CacheLayerMixin):
    """Takes and gives `[rows, heads, columns, width]`; for MLA, latents and rotary parts."""

    is_compileable = supports_early_init = False
    is_croppable = True

    def __init__(self, rows: Rows, layer: int) -> None:
        self._rows, self._layer, self.is_initialized = rows, layer, True
        plan = rows.backing.views.plan
        route = plan.routes[layer].attention
        self._retention = plan.groups[route.group].retention if route else Retention()
        self._format = plan.pools[route.pool].format if route else None
        self.is_sliding = self._retention.is_local
        self.latents: tuple[Tensor, Tensor, Expand] | None = None
        """What the model last expanded to heads, and how."""

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        """A copy, for a full-attention layer with heads. Whisper's `generate` returns one."""
        return self._copy("k")

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._copy("v")

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The pools exist already."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        grid, layer, latents = self._rows.running(), self._layer, self.latents
        grid.unwritten.discard((layer, "attention"))
        if not isinstance(self._format, MLA):
            grid.write(layer, k=key_states.transpose(1, 2), v=value_states.transpose(1, 2))
            k, v = grid.read(layer, "k", key_states), grid.read(layer, "v", value_states)
            return k.transpose(1, 2), v.transpose(1, 2)
        if latents is None:
            return self._update_latents(grid, key_states, value_states, self._format.kv_lora_rank)
        # Some releases cache what they have expanded. The pool keeps what it was expanded from.
        self.latents = None
        return latents[2](*self._update_latents(grid, *latents[:2], self._format.kv_lora_rank))

    def update_indexer(self, keys: Tensor, compact: bool = False) -> Tensor:
        grid = self._rows.running()
        grid.write(self._layer, index=keys, compact=compact)
        return grid.read(self._layer, "index", keys, compact=compact)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = first_column(self._retention, self._rows.past)
        return self._rows.past - first + query_length, first

    def get_seq_length(self) -> int:
        return self._rows.past

    def get_max_length(self) -> int:
        return self._retention.num_tokens or -1

    def _copy(self, name: str) -> Tensor | None:
        is_plain = isinstance(self._format, MHA) and not self.is_sliding
        return self._rows.read_between_calls(self._layer, name) if is_plain else None

    def _update_latents(
        self, grid: Grid, latent: Tensor, rope: Tensor, rank: int
    ) -> tuple[Tensor, Tensor]:
        grid.write(self._layer, kv=torch.cat([latent, rope], -1).transpose(1, 2))
        rows = grid.read(self._layer, "kv", latent).transpose(1, 2)
        return rows[..., :rank], rows[..., rank:]


class StateLayer(LinearAttentionLayer):
    """transformers' own layer, filled from the pool before each pass and stored after it.

    Its convolution windows have one column more than the pool's, which no output depends on.
    """

    is_compileable, is_croppable = False, True
    dtype: Any
    device: Any

    def __init__(self, rows: Rows, layer: int, is_transposed: bool) -> None:
        self._rows, self._layer, self._is_transposed = rows, layer, is_transposed
        plan = rows.backing.views.plan
        route = rows.backing.views._route(layer, "state")
        state = plan.pools[route.pool].format
        assert isinstance(state, RecurrentState)
        self._state, self._group = state, plan.groups[route.group].name
        self.unload()

    def unload(self) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=max(len(self._state.conv), 1))

    def load(self, grid: Grid, dtype: torch.dtype, device: torch.device) -> None:
        self.unload()
        if grid.is_fresh:
            return
        slots, self.dtype, self.device = grid.batch.state_slots[self._group], dtype, device
        for index in range(len(self._state.conv)):
            window = grid.views.pages(self._layer, f"conv{index}")[slots].to(device, dtype)
            self.conv_states[index] = torch.nn.functional.pad(window, (1, 0))
            self.conv_kernel_size[index] = window.shape[-1] + 1
            self.is_conv_states_initialized[index] = True
        if self._state.temporal is not None:
            state = grid.views.pages(self._layer, "temporal")[slots].to(device)
            self.recurrent_states[0] = state.mT.contiguous() if self._is_transposed else state
            self.is_recurrent_states_initialized[0] = True
        self.has_previous_state = dict.fromkeys(self.has_previous_state, True)

    def store(self, grid: Grid) -> None:
        slots = grid.batch.state_slots[self._group]
        for name, state in self._results().items():
            pages = grid.views.pages(self._layer, name)
            if state is None:
                return
            if state.shape[1:] != pages.shape[1:]:
                raise UnsupportedError(
                    f"Layer {self._layer} keeps a {name} state of {list(state.shape[1:])}, and the "
                    f"plan has {list(pages.shape[1:])}. Plan from this model's config."
                )
            pages[slots] = state.detach().to(pages)
        grid.unwritten.discard((self._layer, "state"))
        self.unload()

    def get_seq_length(self) -> int:
        return self._rows.past

    def _results(self) -> dict[str, Tensor | None]:
        windows = [self.conv_states[index] for index in range(len(self._state.conv))]
        results = {f"conv{i}": None if w is None else w[..., 1:] for i, w in enumerate(windows)}
        if self._state.temporal is not None:
            state = self.recurrent_states[0]
            results["temporal"] = state.mT if state is not None and self._is_transposed else state
        return results


class HybridLayer(StateLayer, AttentionLayer):
    """A layer with both attention and recurrent state."""

    def __init__(self, rows: Rows, layer: int, is_transposed: bool) -> None:
        AttentionLayer.__init__(self, rows, layer)
        StateLayer.__init__(self, rows, layer, is_transposed)


class CrossLayer(CacheLayerMixin):
    """The encoder's keys and values. Models read `keys` and `values` once they are stored."""

    is_sliding = supports_early_init = False

    def __init__(self, rows: Rows, layer: int, like: Tensor) -> None:
        self._rows, self._layer, self._like, self.is_initialized = rows, layer, like, True

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return self._read("k")

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._read("v")

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The pools exist already."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        grid = self._rows.running()
        grid.write_cross(self._layer, k=key_states.transpose(1, 2), v=value_states.transpose(1, 2))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def get_seq_length(self) -> int:
        seqs = self._rows.seqs
        return seqs[0]._identity.encoder_len if seqs else 0

    def get_max_length(self) -> int:
        return -1

    def _read(self, name: str) -> Any:
        if self._rows.grid is None:
            return self._rows.read_between_calls(self._layer, name, cross=True)
        return self._rows.grid.read_cross(self._layer, name).to(self._like).transpose(1, 2)
