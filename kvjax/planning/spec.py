"""What a model keeps between steps, layer by layer."""

import dataclasses
import itertools

from kvjax.errors import InvalidArgumentError
from kvjax.planning.dtypes import canonical_dtype
from kvjax.planning.formats import MHA, check_fields
from kvjax.planning.hf.model import read_model
from kvjax.planning.layers import LayerSpec
from kvjax.planning.limits import MAX_CONTEXT_LEN, MAX_LAYERS, check_int
from kvjax.planning.retention import Retention


@dataclasses.dataclass(frozen=True, repr=False)
class ModelSpec:
    """A whole model, before any split over devices."""

    layers: tuple[LayerSpec, ...]
    context_len: int
    name: str = dataclasses.field(default="", compare=False)
    """With `revision`, it keeps the stored pages of different models apart."""
    dtype: str = "bf16"
    """The dtype of the weights, which `kv_dtype="auto"` selects unless one is declared."""
    max_encoder_len: int = 0
    """The longest encoder output that cross-attention layers hold."""
    revision: str = dataclasses.field(default="", compare=False)
    mtp_layers: tuple[LayerSpec, ...] = ()
    """The model's own multi-token-prediction layers. Only `draft="mtp"` gives them memory."""
    causal: bool = True
    """False if a prompt's tokens attend to later ones, as in PaliGemma. Their KV then depends on
    the whole prompt, so none is shared."""
    fixed_rope_len: int | None = None
    """The length up to which rope is the same for every sequence. In a longer one, dynamic rope and
    LongRoPE rotate even the first token's keys differently, so it shares no KV."""
    config_digest: str = dataclasses.field(default="", compare=False)
    """Stands for the rest of what decides the keys and values, such as rope's settings. It is part
    of the keys of stored pages, and `from_hf` derives it from the config."""
    declared_kv_dtype: str = ""
    """The KV cache that a quantised checkpoint was calibrated for, such as "fp8_e4m3"."""

    def __post_init__(self) -> None:
        for field in ("layers", "mtp_layers"):
            layers = getattr(self, field)
            if not isinstance(layers, tuple | list) or not all(
                isinstance(layer, LayerSpec) for layer in layers
            ):
                raise InvalidArgumentError(f"{field} must be a tuple of LayerSpec.")
            object.__setattr__(self, field, tuple(layers))
        check_int("The number of layers", len(self.layers), 1, MAX_LAYERS)
        check_fields(self, 1, MAX_CONTEXT_LEN, "context_len")
        retentions = {role.retention for layer in set(self.layers) for role in layer.roles}
        has_encoder = Retention("encoder") in retentions
        check_fields(self, int(has_encoder), MAX_CONTEXT_LEN, "max_encoder_len")
        if not isinstance(self.causal, bool):
            raise InvalidArgumentError(f"causal is True or False, not {self.causal!r}.")
        if self.fixed_rope_len is not None:
            check_fields(self, 1, MAX_CONTEXT_LEN, "fixed_rope_len")
        object.__setattr__(self, "dtype", canonical_dtype(self.dtype, "dtype"))
        for index, layer in enumerate(self.layers):
            if layer.shares_kv_with is not None:
                self._check_sharing(index, layer)

    def _check_sharing(self, index: int, layer: LayerSpec) -> None:
        source = check_int(f"shares_kv_with of layer {index}", layer.shares_kv_with, 0, index - 1)
        owner = self.layers[source]
        if owner.attention is None or owner.shares_kv_with is not None:
            raise InvalidArgumentError(
                f"Layer {index} shares the KV of layer {source}, which stores none."
            )
        given = (layer.attention, layer.retention)
        if layer.attention is not None and given != (owner.attention, owner.retention):
            raise InvalidArgumentError(
                f"Layer {index} shares the KV of layer {source}, so it cannot differ from it in "
                "attention or retention."
            )

    def __repr__(self) -> str:
        kinds = sorted(_describe(layer) for layer in self.layers)
        counts = ", ".join(f"{len(list(run))} {kind}" for kind, run in itertools.groupby(kinds))
        return f"ModelSpec({self.name!r}, layers: {counts}; context_len={self.context_len})"

    @classmethod
    def dense(
        cls,
        *,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        v_head_dim: int | None = None,
        context_len: int,
        name: str = "",
    ) -> "ModelSpec":
        """A model whose layers all have the same full attention."""
        attention = MHA(num_kv_heads, head_dim, head_dim if v_head_dim is None else v_head_dim)
        num_layers = check_int("num_layers", num_layers, 1, MAX_LAYERS)
        return cls((LayerSpec(attention),) * num_layers, context_len, name)

    @classmethod
    def from_hf(cls, source: object, *, revision: str | None = None) -> "ModelSpec":
        """Read a hub id, a folder, a config.json, a dict or a transformers config object.

        No code from the model's repository is run. A config whose cache kvjax does not understand
        raises `ConfigError`, naming the field.
        """
        return read_model(source, revision, cls)


class ModelDigest(str):
    """A `weight_version` that is a digest of the config and dtype as well as of the weights.

    The keys of stored pages need no `ModelSpec.config_digest` beside it.
    """


def _describe(layer: LayerSpec) -> str:
    parts = [
        "shared" if layer.shares_kv_with is not None else layer.attention and layer.retention.kind,
        layer.state and "state",
        layer.cross_attention and "cross",
        *(role.name for role in layer.extra_roles),
    ]
    return "+".join(part for part in parts if isinstance(part, str)) or "empty"
