"""What one layer of a model stores (its format) and for how long (its retention)."""

import dataclasses
import math
import numbers

from kvjax.errors import InvalidArgumentError
from kvjax.planning.dtypes import number_format
from kvjax.planning.formats import MHA, MLA, Format, RecurrentState
from kvjax.planning.retention import Retention


@dataclasses.dataclass(frozen=True)
class Role:
    """One thing that a layer keeps. Calls that write or read it pass its name as `role=`."""

    name: str
    format: Format
    retention: Retention = Retention()
    """`Retention("encoder")` keeps the encoder's output. A `RecurrentState` needs none."""
    kv_dtype: object = None
    """By default the plan's."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InvalidArgumentError(f"A role's name is a string, not {self.name!r}.")
        if not isinstance(self.format, Format) or not isinstance(self.retention, Retention):
            raise InvalidArgumentError(
                f"Role {self.name!r} takes an MHA, MLA or RecurrentState and a Retention, not "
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
        return (*(Role(name, each, kept) for name, each, kept in usual if each), *self.extra_roles)

    def _check_extra_roles(self) -> None:
        extra = self.extra_roles
        if not isinstance(extra, tuple | list) or not all(isinstance(r, Role) for r in extra):
            raise InvalidArgumentError(f"extra_roles must be a tuple of Role, not {extra!r}.")
        object.__setattr__(self, "extra_roles", tuple(extra))
        names = ["attention", "state", "cross_attention"]
        for role in extra:
            if role.name in names:
                raise InvalidArgumentError(
                    f"The role name {role.name!r} is taken. Choose one that is not in {names}."
                )
            names.append(role.name)


_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "attention": (MHA, MLA, type(None)),
    "retention": (Retention,),
    "state": (RecurrentState, type(None)),
    "cross_attention": (MHA, type(None)),
    "bidirectional_images": (bool,),
}
