"""The options of `plan`, checked once."""

import dataclasses
import difflib
import math
import numbers
from fractions import Fraction
from typing import Any, Literal

from kvjax.errors import InvalidArgumentError
from kvjax.planning import limits
from kvjax.planning.dtypes import canonical_platform
from kvjax.planning.sizes import parse_bytes, parse_count
from kvjax.planning.spec import ModelSpec

_COUNT_RANGES = {
    "page_size": (1, limits.MAX_PAGE_SIZE),
    "max_running_requests": (1, limits.MAX_RUNNING_REQUESTS),
    "max_total_tokens": (1, limits.MAX_INDEX),
    "context_len": (1, limits.MAX_CONTEXT_LEN),
    "max_step_tokens": (1, limits.MAX_INDEX),
    "max_decode_steps": (1, limits.MAX_PAGE_SIZE),
    "request_len": (1, limits.MAX_CONTEXT_LEN),
    "max_encoder_len": (1, limits.MAX_CONTEXT_LEN),
    "max_window_tokens": (1, limits.MAX_INDEX),
    "max_encoder_tokens": (1, limits.MAX_INDEX),
    "max_mamba_cache_size": (1, limits.MAX_INDEX),
    "states_per_request": (1, 64),
    "num_draft_tokens": (0, limits.MAX_DRAFT_TOKENS),
    "heavy_channel_num": (0, limits.MAX_WIDTH),
    "tp": (1, limits.MAX_DEVICES),
    "dp": (1, limits.MAX_DEVICES),
    "pp": (1, limits.MAX_LAYERS),
    "pp_rank": (0, limits.MAX_LAYERS),
}
_RATIO_LIMITS = {
    "mem_fraction_static": 1,
    "swa_full_tokens_ratio": 1,
    "mamba_full_memory_ratio": 1000,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The keyword arguments of `plan`. docs/planning.md describes each."""

    memory: int | None = None
    total_memory: int | None = None
    mem_fraction_static: Fraction | None = None
    staging_memory: int | None = None
    platform: str = "cpu"
    page_size: int = 16
    kv_dtype: object = "bf16"
    max_running_requests: int | None = None
    max_total_tokens: int | None = None
    context_len: int | None = None
    max_step_tokens: int | None = None
    max_decode_steps: int = 1
    request_len: int | None = None
    max_encoder_len: int | None = None
    reuse: bool = True
    swa_full_tokens_ratio: Fraction | None = None
    max_window_tokens: int | None = None
    max_encoder_tokens: int | None = None
    mamba_full_memory_ratio: Fraction | None = None
    max_mamba_cache_size: int | None = None
    states_per_request: int | None = None
    fixed_state_pool: bool = False
    checkpoints_in_step: bool = False
    batch_invariant: bool = False
    num_draft_tokens: int = 0
    draft: ModelSpec | Literal["mtp"] | None = None
    pair_keys: bool | None = None
    disaggregated_decode: bool = False
    heavy_channel_num: int = 0
    nsa_packed_rows: bool | None = None
    nsa_fp8_index: bool | None = None
    tp: int = 1
    dp: int = 1
    pp: int = 1
    pp_rank: int = 0

    @classmethod
    def parse(cls, given: dict[str, object], spec: ModelSpec) -> "PlanOptions":
        """Check and convert what a caller gave. None stands for an option's default."""
        known = {field.name for field in dataclasses.fields(cls)}
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise InvalidArgumentError(f"plan has no option {name!r}.{hint}")
        values: dict[str, Any] = {
            name: _convert(name, value) for name, value in given.items() if value is not None
        }
        values.setdefault("page_size", _default_page_size(spec, values.get("draft")))
        options = cls(**values)
        options._check_together()
        return options

    def _check_together(self) -> None:
        if self.pp_rank >= self.pp:
            raise InvalidArgumentError(f"pp_rank must be below pp={self.pp}, not {self.pp_rank}.")
        for first, second in (
            ("swa_full_tokens_ratio", "max_window_tokens"),
            ("mamba_full_memory_ratio", "max_mamba_cache_size"),
        ):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise InvalidArgumentError(f"Give {first} or {second}, not both.")
        if self.total_memory is not None and self.mem_fraction_static is None:
            raise InvalidArgumentError("total_memory only has an effect with mem_fraction_static.")
        if self.total_memory is not None and self.total_memory < (self.memory or 0):
            raise InvalidArgumentError(
                "total_memory is the free memory before the weights were loaded, so it cannot be "
                "less than memory."
            )
        for name in ("max_total_tokens", "max_window_tokens", "max_encoder_tokens"):
            if (getattr(self, name) or self.page_size) < self.page_size:
                raise InvalidArgumentError(
                    f"{name}={getattr(self, name)} is less than one page of {self.page_size} "
                    "tokens. Raise it or lower page_size."
                )

    @property
    def keeps_states_apart(self) -> bool:
        """Whether recurrent state gets a pool of its own, even where it could share KV's."""
        sizes = self.mamba_full_memory_ratio, self.max_mamba_cache_size, self.states_per_request
        # A stage may have states and no KV, and all stages follow one manager.
        return self.fixed_state_pool or any(sizes) or self.pp > 1

    @property
    def budget_bytes(self) -> int | None:
        """`memory`, less the share of the device that `mem_fraction_static` keeps free."""
        if self.memory is None or self.mem_fraction_static is None:
            return self.memory
        total = self.memory if self.total_memory is None else self.total_memory
        return math.floor(self.memory - total * (1 - self.mem_fraction_static))


def _default_page_size(spec: object, draft: object) -> int:
    """A page holds whole rows of every role."""
    if not isinstance(spec, ModelSpec):
        raise InvalidArgumentError(
            f"plan takes a ModelSpec, not {type(spec).__name__}. Use ModelSpec.from_hf."
        )
    layers = {
        *spec.layers,
        *spec.mtp_layers,
        *(draft.layers if isinstance(draft, ModelSpec) else ()),
    }
    sizes = (role.tokens_per_row for layer in layers for role in layer.extra_roles)
    return math.lcm(PlanOptions.page_size, *sizes)


def _convert(name: str, value: Any) -> object:
    if name in ("memory", "total_memory", "staging_memory"):
        return parse_bytes(value, name)
    if name in _COUNT_RANGES:
        count = parse_count(value, name) if isinstance(value, str) else value
        return limits.check_int(name, count, *_COUNT_RANGES[name])
    if name in _RATIO_LIMITS:
        return _ratio(name, value, _RATIO_LIMITS[name])
    if name == "platform":
        return canonical_platform(value)
    if name == "draft":
        if not isinstance(value, ModelSpec) and value != "mtp":
            raise InvalidArgumentError(f'draft must be a ModelSpec or "mtp", not {value!r}.')
    elif name != "kv_dtype" and not isinstance(value, bool):
        raise InvalidArgumentError(f"{name} must be True or False, not {value!r}.")
    return value


def _ratio(name: str, value: Any, high: int) -> Fraction:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) <= high
    ):
        raise InvalidArgumentError(f"{name} must be above 0 and at most {high}, not {value!r}.")
    # Through its decimal form, so that 0.8 means 4/5 and not the nearest float.
    return Fraction(str(value))
