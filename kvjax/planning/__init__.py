"""Layer specs, config readers, layouts and the memory plan. Never imports JAX."""

from kvjax.planning.formats import MHA, MLA, RecurrentState, StateTensor
from kvjax.planning.layers import LayerSpec, Role
from kvjax.planning.layout import pool_layout
from kvjax.planning.planner import plan
from kvjax.planning.plans import Plan
from kvjax.planning.retention import Retention
from kvjax.planning.side_formats import IndexKeys
from kvjax.planning.spec import ModelSpec

__all__ = [
    "MHA",
    "MLA",
    "IndexKeys",
    "LayerSpec",
    "ModelSpec",
    "Plan",
    "RecurrentState",
    "Retention",
    "Role",
    "StateTensor",
    "plan",
    "pool_layout",
]
