"""Runs sglang-jax on kvjax's allocators, prefix cache and kernels. See docs/sglang-jax.md."""

from kvjax.integrations.sglang_jax.seams import COMMIT, install

__all__ = ["COMMIT", "install"]
