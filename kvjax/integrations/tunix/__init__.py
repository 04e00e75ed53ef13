"""Rollouts for Tunix's RL trainers, on the reference engine. See docs/tunix.md."""

from kvjax.integrations.tunix.rollout import rollout_engine

__all__ = ["rollout_engine"]
