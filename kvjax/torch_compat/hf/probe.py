"""Finds out, by running a few tokens, which ways of calling a model give the same KV.

A config does not say whether a model's code can go on from a cached state with several tokens, or
whether it counts padding as positions. So the bridge tries, on a small cache of its own.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kvjax.errors import UnsupportedError
from kvjax.manager import CacheManager
from kvjax.planning import ModelSpec
from kvjax.pools.device import plan as make_plan
from kvjax.torch_compat.hf import calls
from kvjax.torch_compat.hf.backing import Backing
from kvjax.torch_compat.hf.caches import PagedCache
from kvjax.torch_compat.hf.layers import StateLayer
from kvjax.torch_compat.hf.passes import Passes
from kvjax.torch_compat.hf.rows import Rows
from kvjax.torch_compat.views import TorchKVCache

_log = logging.getLogger("kvjax.torch")

_COMPARED = 4
"""The last tokens of a row, whose outputs are compared. A split prompt runs them apart."""
_PADDING = 3
_MAX_WINDOW = 64
"""A row reaches past a window up to this long. A longer one would make the trial slow."""
_ENCODER_LEN = 6


@dataclasses.dataclass(frozen=True)
class Abilities:
    """Which changes to a call leave its results as they are. KV is shared only across those."""

    splits: bool
    """Running a prompt in parts."""
    ignores_padding: bool
    """Padding the rows, with `position_ids` that leave the padding out."""
    counts_positions: bool
    """Leaving out `position_ids`."""
    counts_padded_positions: bool
    """Leaving them out of a padded call."""
    ignores_token_types: bool
    """Giving `token_type_ids` of 0."""


def probe(passes: Passes, spec: ModelSpec) -> Abilities:
    """Raises `UnsupportedError` if the model is wrong on kvjax's cache even when run unsplit."""
    with torch.no_grad(), _in_eval_mode(passes.model):
        try:
            trial = _Trial(passes, spec)
            trial.check_decode()
            whole = trial.prefill()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"{type(passes.model).__name__} does not work with a kvjax cache, so use "
                f"transformers' own. A trial run ended in {type(error).__name__}: {error}"
            ) from error

        def agrees(outputs_only: bool = False, **options: Any) -> bool:
            try:
                results = trial.prefill(**options)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # It can fail in any way, and then is never run like this.
                _log.debug("A trial run with %s failed", options, exc_info=True)
                return False
            return all(map(trial.is_close, results[:1] if outputs_only else results, whole))

        ignores_padding = agrees(padding=_PADDING)
        # Moshi applies its window to cached tokens alone, which the trial may be too short to see.
        leaves_window_out = passes.model.config.model_type == "moshi" and any(
            0 < layer.retention.num_tokens < spec.context_len for layer in spec.layers
        )
        may_split = spec.causal and not leaves_window_out
        has_positions = "position_ids" in passes.parameters
        return Abilities(
            splits=may_split and agrees(split=True, padding=_PADDING * ignores_padding),
            ignores_padding=ignores_padding,
            counts_positions=not has_positions or agrees(positions=False),
            # Shifting all of a row's positions rotates its keys, and leaves its outputs alone.
            counts_padded_positions=not has_positions
            or agrees(outputs_only=True, positions=False, padding=_PADDING),
            ignores_token_types=agrees(types=True),
        )


class _Trial:
    """Runs the same two rows in several ways, and owns the small cache that they run on."""

    def __init__(self, passes: Passes, spec: ModelSpec) -> None:
        self.model, self.module, self._passes = passes.model, passes.module, passes
        self.parameters = passes.parameters
        model = passes.model
        windows = (layer.retention.num_tokens for layer in spec.layers)
        self._length = max(n for n in (2, *windows) if n <= _MAX_WINDOW) + _COMPARED + 3
        plan = make_plan(
            spec,
            kv_dtype=model.dtype,
            platform="gpu" if model.device.type == "cuda" else "cpu",
            nsa_fp8_index=False,
            fixed_state_pool=True,
            page_size=4,
            context_len=2 * self._length,
            max_total_tokens=8 * self._length,
            max_running_requests=2,
            max_encoder_len=_ENCODER_LEN,
            reuse=False,
        )
        views = TorchKVCache.create(plan, device=model.device)
        self._backing = Backing(views, CacheManager(plan), None)
        # Half the digits must agree. A GPU may multiply float32 with as few as float16 has.
        is_rounded = model.dtype == torch.float32 and model.device.type == "cuda"
        self._tolerance = 2 * torch.finfo(torch.float16 if is_rounded else model.dtype).eps ** 0.5
        generator = torch.Generator().manual_seed(0)
        self._ids = _ordinary_tokens(model.config, 2 * (self._length + 1), generator).view(2, -1)
        self._encoded = {}
        if model.config.is_encoder_decoder:
            shape = 2, _ENCODER_LEN, self.module.config.hidden_size
            states = torch.randn(shape, generator=generator, device="cpu")
            self._encoded["encoder_hidden_states"] = states.to(model.device, model.dtype)
        self._is_split = False
        self._stored: list[Tensor] = []

    def is_close(self, ours: Tensor, expected: Tensor) -> bool:
        # Some models rule tokens out with huge negative logits, which would hide all else.
        ours, expected = (x.float().masked_fill(expected < -1e4, 0) for x in (ours, expected))
        return bool((ours - expected).norm() <= self._tolerance * expected.norm())

    def prefill(
        self, padding: int = 0, split: bool = False, positions: bool = True, types: bool = False
    ) -> list[Tensor]:
        """The last outputs, and then what the first layers stored."""
        inputs = self._inputs(padding, 0, padding + self._length)
        if not positions:
            del inputs["position_ids"]
        if types:
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        self._is_split = split
        with self.cache_for(Rows(self._backing)) as cache:
            output = self.module.forward(**inputs, **{self._passes.keyword: cache})
        return [output[0][:, -_COMPARED:], *self._stored]

    def check_decode(self) -> None:
        """Compare a padded prefill and a step after it with those on transformers' own cache."""
        keyword, width, theirs = self._passes.keyword, _PADDING + self._length, None
        self._is_split = False
        with self.cache_for(Rows(self._backing)) as ours:
            for start, end in ((0, width), (width, width + 1)):
                inputs = self._inputs(_PADDING, start, end)
                expected = self.module.forward(**inputs, **{keyword: theirs})
                output, theirs = self.module.forward(**inputs, **{keyword: ours}), expected[keyword]
                if not self.is_close(output[0][:, -_COMPARED:], expected[0][:, -_COMPARED:]):
                    raise UnsupportedError("Its outputs differ from those on transformers' cache.")

    def cache_for(self, rows: Rows) -> PagedCache:
        return self._passes.new_cache(rows, self)

    def run(self, cache: PagedCache, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        call = calls.read_call(kwargs, self.model.config, cache.rows.width, cache.rows.pads)
        call = dataclasses.replace(call.unsplit(), identities=(None, None))
        if self._is_split:
            call = dataclasses.replace(call, num_wanted=_COMPARED, max_columns=_COMPARED)
        cache.rows.drop_working_copy()  # What the pool holds must be enough to go on from.
        output = self._passes.run(cache, forward, kwargs, call, add_positions=False)
        self._stored = list(_first_stored(cache))
        return output

    def _inputs(self, padding: int, start: int, end: int) -> dict[str, Any]:
        columns = torch.arange(-padding, end - padding, device="cpu").expand(2, -1)
        pad_id = getattr(self.model.config.get_text_config(decoder=True), "pad_token_id", None)
        if not (isinstance(pad_id, int) and 0 <= pad_id < _vocab_size(self.model.config)):
            pad_id = 0
        ids = self._ids.gather(1, columns.clamp(0))
        inputs = {
            "input_ids": ids.masked_fill(columns < 0, pad_id)[:, start:],
            "attention_mask": (columns >= 0).long(),
        }
        if "position_ids" in self.parameters:
            inputs["position_ids"] = columns.clamp(0)[:, start:]
        inputs = {name: x.contiguous().to(self.model.device) for name, x in inputs.items()}
        return {**inputs, **self._encoded, "use_cache": True, "return_dict": True}


def _first_stored(cache: PagedCache) -> Iterator[Tensor]:
    """The last token's keys in the first attention layer, and the first recurrent layer's state.

    A state that was lost, or a position that is off, may hardly move the outputs but shows here.
    """
    rows, plan = cache.rows, cache.rows.backing.plan
    for layer, routes in enumerate(plan.routes):
        if (route := routes.get("attention")) and route.owner:
            name = plan.pools[route.pool].heads.key_field
            keys = rows.held(layer, name, rows.width - 1, rows.width)
            assert keys is not None
            yield keys
            break
    for each in cache.layers:
        if isinstance(each, StateLayer):
            yield from each.states().values()
            break


def _vocab_size(config: Any) -> int:
    return config.get_text_config(decoder=True).vocab_size


def _ordinary_tokens(config: Any, count: int, generator: torch.Generator) -> Tensor:
    """Random ids, of which none stands for padding, an image or the like."""
    fields = vars(config) | vars(config.get_text_config(decoder=True))
    special = [v for name, v in fields.items() if "token_i" in name and isinstance(v, int)]
    ids = torch.arange(min(_vocab_size(config), 10_000), device="cpu")
    ids = ids[~torch.isin(ids, ids.new_tensor(special))]
    return ids[torch.randint(len(ids), (count,), generator=generator, device="cpu")]


@contextlib.contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
