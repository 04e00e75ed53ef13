"""Ops that decode a pool's rows as they go: sparse attention, and the "coded" ops, which write
and attend in number formats whose rows carry scales.

They are dispatched like the kernels, so `backends_used` lists them and a Pallas back end that was
asked for by name raises. Their arguments are already validated.
"""

import dataclasses

import jax

from kvjax.pallas.backends import Op
from kvjax.planning.layout import PoolLayout
from kvjax.planning.limits import check_int
from kvjax.pools.checks import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerPages:
    """One layer of a pool."""

    buffers: tuple[jax.Array, ...]
    page_offset: jax.Array
    layout: PoolLayout = dataclasses.field(metadata=STATIC)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TopK:
    count: int
    block_size: int = 1
    local_blocks: int = 0
    """As in `IndexKeys`."""
    ordered: bool = True
    """Whether the best must come first."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_int("top_k", self.count, 1))


write_coded = Op(__name__, "write_coded")
coded_attention = Op(__name__, "coded_attention")
selected_attention = Op(__name__, "selected_attention")
select_tokens = Op(f"{__name__}.selection", "select_tokens")
