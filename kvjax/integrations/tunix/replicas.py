"""Engines that share a rollout's devices, each with a copy of the weights and its own cache."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import kvjax
from kvjax.engine import Engine, Llama, Request, Sampling
from kvjax.engine.config import ModelConfig
from kvjax.integrations.tunix.weights import convert

_STEP_LIMITS = {"max_running_requests": 256, "max_step_tokens": 2048}
_MEM_FRACTION = 0.7
"""Lower than a server's, since the reference and reward models run while the cache exists."""


def split_devices(mesh: Mesh, tp: int, dp: int) -> list[Mesh]:
    """A mesh for each replica. -1 means not given: `tp` is then the size of the mesh's own axis."""
    devices = np.array(jax.local_devices()[:1]) if mesh.empty else mesh.devices
    if any(device.process_index != jax.process_index() for device in devices.flat):
        raise kvjax.UnsupportedError("kvjax's rollouts need all their devices in one process.")
    if "tp" in mesh.axis_names:
        devices = np.moveaxis(devices, mesh.axis_names.index("tp"), -1)
    if tp == -1:
        tp = devices.size // dp if dp > 0 else mesh.shape.get("tp", 1)
    if tp < 1 or devices.size % tp or dp not in (-1, devices.size // tp):
        raise kvjax.InvalidArgumentError(
            f"The rollout's {devices.size} devices cannot be split with tensor_parallel_size={tp} "
            f"and data_parallel_size={dp}. Their product must be the number of devices."
        )
    return [Mesh(row, ("tp",), axis_types=(AxisType.Auto,)) for row in devices.reshape(-1, tp)]


class Replicas:
    """The caches exist from the first `run` until `release`."""

    def __init__(
        self,
        params: Mapping[str, jax.Array],
        config: ModelConfig,
        dtype: np.dtype,
        meshes: list[Mesh],
        plan_options: Mapping[str, Any],
    ) -> None:
        self._config, self._dtype, self._meshes = config, dtype, meshes
        self._models: list[Llama] = []
        self._engines: list[Engine] = []
        self._num_updates = 0
        self.update(params)
        # After the weights, so that the plan sees what they leave.
        options: dict[str, Any] = {
            "kv_dtype": dtype,
            "staging_memory": 0,
            **_STEP_LIMITS,
            **plan_options,
        }
        if not plan_options.keys() & {"memory", "max_total_tokens"}:
            options.setdefault("mem_fraction_static", _MEM_FRACTION)
        plan = functools.partial(kvjax.plan, config.spec, tp=meshes[0].size)
        most = plan(**options)
        # Weights change often, so pages beyond what the running requests can fill are wasted.
        useful = most.max_running_requests * (most.context_len + most.page_size)
        options["max_total_tokens"] = min(useful, most.max_total_tokens)
        self._plan = plan(**options)

    def update(self, params: Mapping[str, jax.Array]) -> None:
        """Take new weights. Nothing that was cached is reused, and nothing compiles."""
        self._models = [convert(params, self._config, self._dtype, mesh) for mesh in self._meshes]
        self._num_updates += 1
        for engine, model in zip(self._engines, self._models, strict=False):
            engine.update_weights(model, str(self._num_updates))

    def release(self, *, weights: bool) -> None:
        engines, self._engines = self._engines, []
        for engine in engines:
            engine.cache.release()
        if weights:
            self._models = []

    def run(self, work: Sequence[tuple[np.ndarray, Sampling]]) -> list[list[Request]]:
        """The samples of each prompt. The replicas take the prompts in turn, and run together."""
        if not self._models:
            raise kvjax.KVJaxError("The rollout's weights were released. Call update_params first.")
        engines = self._engines = self._engines or list(
            map(self._start, self._models, self._meshes)
        )
        try:
            groups = [engines[i % len(engines)].submit(*item) for i, item in enumerate(work)]
            while busy := [engine for engine in engines if engine.busy]:
                for engine in busy:
                    engine.step()
        except BaseException:
            self.release(weights=False)  # Or the next call would finish these requests too.
            raise
        if any(request.finish_reason == "pool" for group in groups for request in group):
            raise kvjax.CapacityError(
                f"A rollout outgrew the cache's {self._plan.max_total_tokens:,} tokens. Give "
                "rollout_engine more memory or max_total_tokens."
            )
        return groups

    def _start(self, model: Llama, mesh: Mesh) -> Engine:
        where: dict[str, Any] = {"mesh": mesh} if mesh.size > 1 else {"device": mesh.devices.item()}
        cache = kvjax.KVCache.create(self._plan, **where)
        return Engine(model, cache, kvjax.CacheManager(self._plan))
