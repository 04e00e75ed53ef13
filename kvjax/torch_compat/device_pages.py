"""Lets the lower tiers copy pages of a cache that torch holds."""

from collections.abc import Sequence

import jax
import numpy as np
import torch

from kvjax.errors import InvalidArgumentError
from kvjax.manager.order import Record
from kvjax.planning.limits import check_int
from kvjax.pools.checks import check_type
from kvjax.tiers.device_pages import Part
from kvjax.tiers.host_pages import Block
from kvjax.torch_compat import dlpack
from kvjax.torch_compat.array_ops import bits
from kvjax.torch_compat.batch import upload
from kvjax.torch_compat.views import TorchKVCache


class TorchPages:
    """The `device_pages` of `Tiers` for a `TorchKVCache`, which is then its `cache`.

    Copies run in place on torch's current stream. They go through pinned memory if JAX has a back
    end for the device, and otherwise through ordinary memory.

    Args:
        shard: Which of the plan's `tp` tensor shards this cache is.
    """

    def __init__(self, views: TorchKVCache, *, shard: int | None = None) -> None:
        check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
        self._plan = plan = views.plan
        if shard is None and plan.tp > 1:
            raise InvalidArgumentError(f"This cache is one of {plan.tp} shards. Say which: shard=.")
        rank = check_int("shard", shard or 0, 0, plan.tp - 1)
        device = dlpack.jax_device(views.device) if views.device.type == "cuda" else None
        self._is_direct = device is not None
        device = device or jax.local_devices(backend="cpu")[0]
        self._parts = [
            [
                Part(pool, index, 0 if buffer.shard_axis is None else rank, device)
                for pool in arena.pools
                for index, buffer in enumerate(plan.pools[pool].buffers)
            ]
            for arena in plan.arenas
        ]

    def check(self, cache: TorchKVCache) -> None:
        check_type("cache", cache, TorchKVCache, "TorchKVCache.create or Lease.views")
        if cache.plan is not self._plan and cache.plan != self._plan:
            raise InvalidArgumentError("The cache and the tiers have different plans.")
        cache.check()

    def parts(self, arena: int) -> Sequence[Part]:
        return self._parts[arena]

    def gather(self, cache: TorchKVCache, arena: int, pages: np.ndarray) -> Sequence[Block]:
        ids = upload({"pages": pages}, torch.int64, cache.device)["pages"]
        blocks: list[Block] = []
        for part in self._parts[arena]:
            buffer = self._plan.pools[part.pool].buffers[part.buffer]
            block = self._by_page(cache, part).index_select(0, ids).contiguous()
            if self._is_direct:
                blocks.append(dlpack.from_torch(block.view(dlpack.torch_dtype(buffer.dtype))))
            else:
                blocks.append(block.cpu().numpy().view(buffer.dtype))
        return blocks

    def scatter(
        self, cache: TorchKVCache, arena: int, pages: np.ndarray, blocks: Sequence[Block]
    ) -> TorchKVCache:
        real = np.flatnonzero(pages)
        on = upload({"real": real, "pages": pages[real]}, torch.int64, cache.device)
        for part, block in zip(self._parts[arena], blocks, strict=True):
            if self._is_direct:
                data = dlpack.to_torch(jax.device_put(block, part.device))
            else:
                data = dlpack.from_numpy(np.require(block, requirements="W")).to(cache.device)
            self._by_page(cache, part)[on["pages"]] = bits(data)[on["real"]]
        return cache

    def scales(self, cache: TorchKVCache) -> Sequence[np.ndarray]:
        pools = [index for index, layout in enumerate(self._plan.pools) if layout.scale_shape]
        return [cache.memory.leaf((pool, "scales")).to("cpu", copy=True).numpy() for pool in pools]

    def record(self, cache: TorchKVCache, wait: bool) -> Record:
        return cache.record

    def with_record(self, cache: TorchKVCache, record: Record) -> TorchKVCache:
        cache.record = record
        return cache

    def _by_page(self, cache: TorchKVCache, part: Part) -> torch.Tensor:
        name = self._plan.pools[part.pool].buffers[part.buffer].name
        return bits(cache.memory.buffer(part.pool, name)).transpose(0, 1)
