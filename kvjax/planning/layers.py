"""What one layer of a model stores (its format) and for how long (its retention)."""

import dataclasses
import math
import numbers

from kvjax.errors import InvalidArgumentError
from kvjax.planning.dtypes import number_format
from kvjax.planning.formats import MHA, MLA, Format, RecurrentState, check_fields
from kvjax.planning.limits import MAX_PAGE_SIZE, MAX_WIDTH
from kvjax.planning.retention import Retention
from kvjax.planning.side_formats import IndexKeys, PoolingInputs


@dataclasses.dataclass(frozen=True)
class Role:
    """One thing that a layer keeps. Calls that write or read it pass its name as `role=`."""

    name: str
    format: Format
    retention: Retention = Retention()
    """`Retention("encoder")` keeps the encoder's output. A `RecurrentState` needs none."""
    kv_dtype: object = None
    """By default the plan's."""
    tokens_per_row: int = 1
    """Above 1 the role is compressed: `compress` pools that many tokens into each row."""
    input_dim: int = 0
    """The numbers that `compress` is then given for each token."""
    overlap_tokens: int = 0
    """How many tokens before its own a row is also made of."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InvalidArgumentError(f"A role's name is a string, not {self.name!r}.")
        if not isinstance(self.format, Format) or not isinstance(self.retention, Retention):
            raise InvalidArgumentError(
                f"Role {self.name!r} takes a format, such as MHA, and a Retention, not "
                f"{self.format!r} and {self.retention!r}."
            )
        if self.format.is_state and self.retention == Retention():
            object.__setattr__(self, "retention", Retention("state"))
        if self.format.is_state != self.retention.is_state:
            raise InvalidArgumentError(
                f"Role {self.name!r} has the retention {self.retention}. A RecurrentState, and "
                'nothing else, has Retention("state").'
            )
        if self.kv_dtype is not None:
            object.__setattr__(self, "kv_dtype", number_format(self.kv_dtype))
        check_fields(self, 1, MAX_PAGE_SIZE, "tokens_per_row")
        is_compressed = self.tokens_per_row > 1
        check_fields(self, int(is_compressed), MAX_WIDTH * is_compressed, "input_dim")
        check_fields(self, 0, MAX_PAGE_SIZE * is_compressed, "overlap_tokens")
        if (is_compressed or isinstance(self.format, IndexKeys)) and not self.retention.is_full:
            raise InvalidArgumentError(
                f"Role {self.name!r} has index keys or pooled rows, so it must keep all tokens, "
                f"not {self.retention}."
            )

    @property
    def inputs(self) -> "Role | None":
        """For a compressed role, the one that keeps the tokens of its unfinished row."""
        if self.tokens_per_row == 1:
            return None
        span = self.tokens_per_row + self.overlap_tokens
        kept = Retention("window" if self.overlap_tokens else "chunked", span)
        return Role(f"{self.name}_inputs", PoolingInputs(self.input_dim), kept)

    @property
    def is_attached(self) -> bool:
        """Whether it uses the page ids of any group that keeps the same tokens."""
        return self.tokens_per_row > 1 or isinstance(self.format, IndexKeys | PoolingInputs)

    @property
    def spans_tokens(self) -> bool:
        """Whether neighbouring slots are taken together, which a tree of drafts would mix up."""
        blocks = isinstance(self.format, IndexKeys) and self.format.block_size > 1
        return blocks or self.tokens_per_row > 1


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """One layer. With every field at its default, it stores nothing."""

    attention: MHA | MLA | None = None
    retention: Retention = Retention()
    state: RecurrentState | None = None
    cross_attention: MHA | None = None
    shares_kv_with: int | None = None
    """The earlier layer whose keys and values this one reads. It stores none of its own."""
    bidirectional_images: bool = False
    """Whether each token of an image also attends to the later tokens of that image. A window
    still limits how far back it looks."""
    softmax_scale: float | None = None
    """What `attend` multiplies the scores by. `from_hf` gives it for MLA, where it does not follow
    from the width of what is stored."""
    extra_roles: tuple[Role, ...] = ()
    """Whatever else the layer keeps. The fields above that have a format are the roles
    "attention", "state" and "cross_attention"."""

    def __post_init__(self) -> None:
        for name, kinds in _FIELD_TYPES.items():
            value = getattr(self, name)
            if not isinstance(value, kinds):
                expected = " or ".join(kind.__name__ for kind in kinds)
                raise InvalidArgumentError(f"A layer's {name} is {expected}, not {value!r}.")
        if not self.retention.is_paged:
            raise InvalidArgumentError(
                "A layer's retention is full, window or chunked. For recurrent state or encoder "
                "output, give `state` or `cross_attention`."
            )
        if (scale := self.softmax_scale) is not None:
            if not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
                raise InvalidArgumentError(f"softmax_scale is a positive number, not {scale!r}.")
            object.__setattr__(self, "softmax_scale", float(scale))
        self._check_extra_roles()

    @property
    def roles(self) -> tuple[Role, ...]:
        """All that the layer stores itself. Keys and values that it shares are not among them."""
        usual = (
            ("attention", self.attention if self.shares_kv_with is None else None, self.retention),
            ("state", self.state, Retention("state")),
            ("cross_attention", self.cross_attention, Retention("encoder")),
        )
        own = (Role(name, each, kept) for name, each, kept in usual if each)
        return (*own, *self._extra_with_inputs)

    @property
    def _extra_with_inputs(self) -> list[Role]:
        return [each for role in self.extra_roles for each in (role, role.inputs) if each]

    def _check_extra_roles(self) -> None:
        extra = self.extra_roles
        if not isinstance(extra, tuple | list) or not all(isinstance(r, Role) for r in extra):
            raise InvalidArgumentError(f"extra_roles must be a tuple of Role, not {extra!r}.")
        object.__setattr__(self, "extra_roles", tuple(extra))
        names = ["attention", "state", "cross_attention"]
        for role in self._extra_with_inputs:
            if role.name in names:
                raise InvalidArgumentError(
                    f"The role name {role.name!r} is taken. Choose one that is not in {names}."
                )
            names.append(role.name)
        for role in extra:
            if isinstance(role.format, IndexKeys):
                self._check_index(role, role.format)

    def _check_index(self, role: Role, keys: IndexKeys) -> None:
        full = {
            each.name: each for each in self.roles if each.format.heads and each.retention.is_full
        }
        if keys.selects not in full:
            raise InvalidArgumentError(
                f"The index keys {role.name!r} select from {keys.selects!r}, which is not among "
                f"the layer's roles with full attention: {list(full)}."
            )
        pooled, rest = divmod(role.tokens_per_row, full[keys.selects].tokens_per_row)
        if rest or (keys.block_size > 1 and role.tokens_per_row > 1):
            raise InvalidArgumentError(
                f"Each of the index keys {role.name!r} must stand for whole rows of "
                f"{keys.selects!r}, and with a block_size, for one token."
            )
        if keys.top_k % (size := pooled * keys.block_size):
            raise InvalidArgumentError(
                f"The index keys {role.name!r} choose {size} rows at a time, so top_k cannot be "
                f"{keys.top_k}."
            )


_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "attention": (MHA, MLA, type(None)),
    "retention": (Retention,),
    "state": (RecurrentState, type(None)),
    "cross_attention": (MHA, type(None)),
    "bidirectional_images": (bool,),
}
