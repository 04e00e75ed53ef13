"""Layer specs, config readers, layouts and the memory plan. Never imports JAX."""

from kvjax.planning.formats import pool_layout
from kvjax.planning.layers import MHA, MLA, LayerSpec, RecurrentState, Retention, StateTensor
from kvjax.planning.planner import plan
from kvjax.planning.plans import Plan
from kvjax.planning.spec import ModelSpec

__all__ = [
    "MHA",
    "MLA",
    "LayerSpec",
    "ModelSpec",
    "Plan",
    "RecurrentState",
    "Retention",
    "StateTensor",
    "plan",
    "pool_layout",
]
