"""The layers of a transformers cache, over the forward pass that is running."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from kvjax.errors import UnsupportedError
from kvjax.planning.formats import RecurrentState
from kvjax.planning.retention import Retention
from kvjax.torch_compat.hf.grid import Grid, check_no_gradient
from kvjax.torch_compat.hf.rows import Pass, Rows

Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class AttentionLayer(CacheLayerMixin):
    """Takes and gives `[rows, heads, columns, width]`; for MLA, latents and rotary parts.

    Args:
        slides: Whether transformers' own cache drops what has left this layer's window. If not,
            the model expects all columns and masks them itself, as GPT-Neo does.
    """

    is_compileable = supports_early_init = False
    is_croppable = True

    def __init__(self, rows: Rows, layer: int, slides: bool) -> None:
        self._rows, self._layer, plan = rows, layer, rows.backing.views.plan
        route = plan.routes[layer].get("attention")
        self.is_initialized = route is not None
        self._retention = plan.groups[route.group].retention if route else Retention()
        self._heads = plan.pools[route.pool].heads if route else None
        self._is_latent = self._heads is not None and self._heads.is_latent
        self.is_sliding = self._retention.is_local and slides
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
        running = self._rows.running()
        running.unwritten.discard((self._layer, "attention"))
        if not self._is_latent:
            if key_states.shape == value_states.shape and key_states.dtype == value_states.dtype:
                keys, values = self._append(running, ("k", "v"), key_states, value_states)
            else:
                [keys] = self._append(running, ("k",), key_states)
                [values] = self._append(running, ("v",), value_states)
            return keys, values
        assert self._heads is not None
        if (latents := self.latents) is None:
            return self._update_latents(key_states, value_states, self._heads.value_dim)
        # Some releases cache what they have expanded. The pool keeps what it was expanded from.
        self.latents = None
        return latents[2](*self._update_latents(*latents[:2], self._heads.value_dim))

    def update_indexer(self, keys: Tensor, compact: bool = False) -> Tensor:
        """If `compact`, each row's padding comes last, in `keys` and in the result."""
        running = self._rows.running()
        if not compact or not running.pads.any():
            return self._append(running, ("index",), keys)[0]
        keys = _shifted(keys, -(running.pads - running.past).clip(0))
        return _shifted(self._append(running, ("index",), keys)[0], running.pads)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._rows.past - self._first_column + query_length, self._first_column

    def get_seq_length(self) -> int:
        return self._rows.past

    def get_max_length(self) -> int:
        return self._retention.num_tokens if self.is_sliding else -1

    @property
    def _first_column(self) -> int:
        """Where the keys start that the model gets. transformers takes a chunk for a window."""
        return max(self._rows.past - self._retention.num_tokens + 1, 0) if self.is_sliding else 0

    def _copy(self, name: str) -> Tensor | None:
        if self._heads is None or self._is_latent or self._retention.is_local:
            return None
        rows, running = self._rows, self._rows.current
        end = rows.past
        if running is not None and (self._layer, "attention") not in running.unwritten:
            end += running.num_new
        if (held := rows.held(self._layer, name, 0, end)) is not None:
            return held.clone()
        if running is None or running.grid is None:
            return rows.read_between_calls(self._layer, name)
        return running.grid.read(self._layer, name, 0)

    def _append(self, running: Pass, names: tuple[str, ...], *states: Tensor) -> list[Tensor]:
        """Take each field's `[rows, ..., new columns, width]`, and give all that the model sees."""
        if torch.is_grad_enabled():
            check_no_gradient(*states)
        rows, layer, first = self._rows, self._layer, self._first_column if self.is_sliding else 0
        columns = rows.working.get((layer, names)) or rows.load(layer, names, states[0], first)
        return columns.append(states, running.past, first, running.stored)

    def _update_latents(self, latent: Tensor, rope: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        [rows] = self._append(self._rows.running(), ("kv",), torch.cat([latent, rope], -1))
        return rows[..., :rank], rows[..., rank:]


def _shifted(keys: Tensor, by: np.ndarray) -> Tensor:
    """`[rows, columns, width]` with each row moved `by[row]` columns to the left, among zeros."""
    count = keys.shape[1]
    index = torch.from_numpy(np.arange(count) + by[:, None]).to(keys.device)[..., None]
    moved = keys.take_along_dim(index.clamp(0, count - 1), dim=1)
    return moved.masked_fill((index < 0) | (index >= count), 0)


class StateLayer(LinearAttentionLayer):
    """transformers' own layer, filled from the pool before a step and stored at its end.

    Its convolution windows have one column more than the pool's, which no output depends on.
    """

    is_compileable, is_croppable = False, True
    dtype: Any
    device: Any

    def __init__(self, rows: Rows, layer: int, is_transposed: bool) -> None:
        self._rows, self._layer = rows, layer
        plan = rows.backing.views.plan
        route = plan.routes[layer]["state"]
        state = plan.pools[route.pool].format
        assert isinstance(state, RecurrentState)
        self._state, self._group = state, plan.groups[route.group].name
        # Delta attention has three windows `[inputs, channels]` in the pool, and one in the model.
        self._is_delta = len(state.conv) == 3
        self._is_transposed = is_transposed or self._is_delta
        self.unload()

    def unload(self) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=1)

    def load(self, grid: Grid, dtype: torch.dtype, device: torch.device) -> None:
        self.unload()
        if grid.is_fresh:
            return
        slots, self.dtype, self.device = grid.batch.state_slots[self._group], dtype, device
        if self._state.conv:
            names = [f"conv{index}" for index in range(len(self._state.conv))]
            window = torch.cat([grid.views.pages(self._layer, name)[slots] for name in names], -1)
            window = (window.mT if self._is_delta else window).to(device, dtype)
            self.conv_states[0] = torch.nn.functional.pad(window, (1, 0)).contiguous()
            self.conv_kernel_size[0] = window.shape[-1] + 1
            self.is_conv_states_initialized[0] = True
        if self._state.temporal is not None:
            state = grid.views.pages(self._layer, "temporal")[slots].to(device)
            self.recurrent_states[0] = state.mT.contiguous() if self._is_transposed else state
            self.is_recurrent_states_initialized[0] = True
        self.has_previous_state = dict.fromkeys(self.has_previous_state, True)

    def check_updated(self, unwritten: set[tuple[int, str]]) -> None:
        """Strike the layer off after a pass, if the model has left all its states here."""
        states: list[Any] = [self.conv_states[0]] * bool(self._state.conv)
        states += [self.recurrent_states[0]] * (self._state.temporal is not None)
        if all(state is not None for state in states):
            check_no_gradient(*states)
            unwritten.discard((self._layer, "state"))

    def store(self, grid: Grid) -> None:
        slots = grid.batch.state_slots[self._group]
        for name, state in self.states().items():
            pages = grid.views.pages(self._layer, name)
            if state.shape[1:] != pages.shape[1:]:
                raise UnsupportedError(
                    f"Layer {self._layer} keeps a {name} state of {list(state.shape[1:])}, and the "
                    f"plan has {list(pages.shape[1:])}. Plan from this model's config."
                )
            pages[slots] = state.to(pages)

    def get_seq_length(self) -> int:
        return self._rows.past

    def states(self) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        if self._state.conv and (window := self.conv_states[0]) is not None:
            parts = window[..., 1:].mT.chunk(3, -1) if self._is_delta else [window[..., 1:]]
            results |= {f"conv{index}": part for index, part in enumerate(parts)}
        if self._state.temporal is not None and (state := self.recurrent_states[0]) is not None:
            results["temporal"] = state.mT if self._is_transposed else state
        return results


class HybridLayer(StateLayer, AttentionLayer):
    """A layer with both attention and recurrent state."""

    def __init__(self, rows: Rows, layer: int, is_transposed: bool) -> None:
        AttentionLayer.__init__(self, rows, layer, slides=True)
        StateLayer.__init__(self, rows, layer, is_transposed)


class CrossLayer(CacheLayerMixin):
    """The encoder's keys and values. Models read `keys` and `values` once they are stored."""

    is_sliding = supports_early_init = False

    def __init__(self, rows: Rows, layer: int, model: Any) -> None:
        self._rows, self._layer, self._model, self.is_initialized = rows, layer, model, True
        self._held: dict[str, Tensor] = {}

    def unload(self) -> None:
        self._held = {}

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
        grid = self._rows.running().grid
        assert grid is not None
        self.unload()
        grid.write_cross(self._layer, k=key_states.transpose(1, 2), v=value_states.transpose(1, 2))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def get_seq_length(self) -> int:
        return self._rows.encoder_len if self._rows.seqs else 0

    def get_max_length(self) -> int:
        return -1

    def _read(self, name: str) -> Any:
        if (running := self._rows.current) is None:
            return self._rows.read_between_calls(self._layer, name, cross=True)
        if name not in self._held:
            assert running.grid is not None
            held = running.grid.read_cross(self._layer, name).transpose(1, 2)
            self._held[name] = held.to(self._model.device, self._model.dtype).contiguous()
        return self._held[name]
