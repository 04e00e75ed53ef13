"""Reads what a forward call asks for out of its arguments, and cuts them down to fewer tokens."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.planning.plans import Plan
from kvjax.prefix.identity import EncoderInput, Label, content_digest
from kvjax.torch_compat.array_ops import to_bytes

_ENCODER_INPUTS = ("encoder_hidden_states", "encoder_attention_mask")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "labels", "logits_to_keep"}
_HARMLESS = {"use_cache", "return_dict", "num_items_in_batch", "is_first_iteration"}
_PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_MAY_HAVE_DATA = _UNDERSTOOD.union(_ENCODER_INPUTS, _HARMLESS)
_KNOWN = _MAY_HAVE_DATA.union(TOKEN_TYPES, _PER_TOKEN_OUTPUTS)


@dataclasses.dataclass(frozen=True)
class Call:
    """A forward call on a grid of rows and columns, in which each row's padding comes first."""

    ids: np.ndarray
    """`[rows, new columns]`."""
    pads: np.ndarray
    """`[rows]`: the padding columns, counted from the grid's start."""
    width: int
    """The grid's columns, the new ones included."""
    num_wanted: int
    """How many of the last columns run together as given. Only those before them are reused."""
    max_columns: int | None = None
    """How many may run together at most, if not all."""
    identities: tuple[Label, ...] = ()
    """For each row, what computes its KV: the weights, their settings and the row's adapter."""
    is_private: bool = False
    """Whether the KV depends on more than that and the tokens, so that no other call may use it."""
    has_hooks: bool = False
    """Whether hooks are watching, any of which might yet make the call private."""

    def unsplit(self) -> "Call":
        """The same call, run in one pass over all its columns."""
        return dataclasses.replace(self, num_wanted=self.ids.shape[1])

    def private(self) -> "Call":
        return dataclasses.replace(self.unsplit(), is_private=True)

    @property
    def lens(self) -> np.ndarray:
        return self.width - self.pads

    @property
    def longest(self) -> int:
        return self.width - min(self.pads.tolist())

    @property
    def is_padded(self) -> bool:
        return any(self.pads.tolist())

    def ends_a_page(self, plan: Plan) -> bool:
        """Whether some row's last token is the last of a page."""
        return not (self.lens % plan.page_size).all()

    def new_tokens(self, row: int) -> np.ndarray:
        return self.ids[row, -min(self.ids.shape[1], int(self.lens[row])) :]

    def positions(self, num_columns: int) -> np.ndarray:
        """The positions in the last columns; negative for padding."""
        return np.arange(self.width - num_columns, self.width) - self.pads[:, None]


def read_call(kwargs: dict[str, Any], config: Any, past: int, pads: np.ndarray | None) -> Call:
    """Check a call that follows `past` columns with this padding."""
    _check_understood(kwargs)
    ids = kwargs["input_ids"].cpu().numpy()
    if pads is not None and len(ids) != len(pads):
        raise InvalidArgumentError(
            f"This cache holds {len(pads)} rows, and the call has {len(ids)}. Use a new_cache()."
        )
    width = past + ids.shape[1]
    found = _padding(kwargs.get("attention_mask"), len(ids), width, pads)
    wanted: Any = kwargs.get("logits_to_keep")
    can_cut = (
        type(wanted) is int
        and 0 < wanted < ids.shape[1]
        # If wanted columns reach into some row's padding, the whole grid runs as it was given.
        and wanted <= width - found.max()
        and kwargs.get("labels") is None
        and not any(kwargs.get(name) or getattr(config, name, False) for name in _PER_TOKEN_OUTPUTS)
    )
    return Call(ids, found, width, wanted if can_cut else ids.shape[1])


def unknown_options(kwargs: dict[str, Any]) -> list[str]:
    """The arguments, such as `is_causal=False`, that might change the KV."""
    return [
        name
        for name, value in kwargs.items()
        if name not in _KNOWN and not isinstance(value, Cache | None) and value not in ({}, [])
    ]


def encoder_inputs(kwargs: dict[str, Any], row: int) -> dict[str, Tensor]:
    given = {name: kwargs.get(name) for name in _ENCODER_INPUTS}
    return {name: value[row : row + 1] for name, value in given.items() if value is not None}


def encoder_identity(kwargs: dict[str, Any], row: int) -> EncoderInput | None:
    if kwargs.get("encoder_hidden_states") is None:
        return None
    given = encoder_inputs(kwargs, row)
    digest = content_digest(*(to_bytes(each.detach()).cpu().numpy() for each in given.values()))
    return EncoderInput(given["encoder_hidden_states"].shape[1], digest)


def last_columns(
    kwargs: dict[str, Any], call: Call, num_columns: int, add_positions: bool
) -> dict[str, Any]:
    """The call's arguments with only its last columns as input."""
    ids = kwargs["input_ids"]
    by_column = ("input_ids", "position_ids", *TOKEN_TYPES)
    cut = dict(kwargs)
    if num_columns < ids.shape[1]:
        cut |= {n: kwargs[n][..., -num_columns:] for n in by_column if kwargs.get(n) is not None}
    if add_positions and kwargs.get("position_ids") is None:
        cut["position_ids"] = torch.from_numpy(call.positions(num_columns).clip(0)).to(ids.device)
    return cut


def _check_understood(kwargs: dict[str, Any]) -> None:
    others = [
        name
        for name, value in kwargs.items()
        # A processor marks text with token types of 0.
        if name not in _MAY_HAVE_DATA
        and _has_data(value)
        and (name not in TOKEN_TYPES or value.any())
    ]
    if others:
        raise UnsupportedError(
            f"Prefixes are known by their token ids, which say nothing of {', '.join(others)}. "
            "Use transformers' own cache for this call."
        )
    ids = kwargs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
        raise InvalidArgumentError("input_ids must be a [rows, tokens] tensor, and not empty.")


def _has_data(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(_has_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (Tensor, np.ndarray))


def _padding(mask: Any, num_rows: int, width: int, known: np.ndarray | None) -> np.ndarray:
    if mask is None:
        return np.zeros(num_rows, np.intp) if known is None else known
    if not isinstance(mask, Tensor) or mask.shape != (num_rows, width):
        raise InvalidArgumentError(
            f"attention_mask must be [{num_rows}, {width}], for the cached columns and the new "
            f"ones, not {list(getattr(mask, 'shape', ()))}. Each new prompt needs a new_cache()."
        )
    real = (mask != 0).cpu().numpy()
    pads = width - real.sum(axis=1) if known is None else known
    has_empty_row = known is None and pads.max() == width
    if has_empty_row or real.tobytes() != (np.arange(width) >= pads[:, None]).tobytes():
        raise UnsupportedError(
            "Each row must be its padding and then at least one token, in every call. Tokenize "
            "with padding_side='left', and pass whole conversations to a new_cache()."
        )
    return pads


def check_positions(given: Tensor | None, call: Call) -> None:
    if given is None:
        return
    wanted = call.positions(call.ids.shape[1])
    # Vision-language models have a position for each axis of an image. For text, all are equal.
    fits = given.ndim <= 3 and given.shape[-2:] in (wanted.shape, (1, wanted.shape[1]))
    if not fits or ((given.cpu().numpy() != wanted) & (wanted >= 0)).any():
        raise UnsupportedError(
            "Cached KV is shared between calls, so position_ids must count each row's tokens "
            "from 0. Leave them out."
        )
