"""The KV write and the two index kernels. kvjax's XLA back end runs beside the peers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.gpu import peers
from benchmarks.gpu.attention import random
from benchmarks.gpu.timing import Contender, graphed, measure, to_jax
from kvjax.pallas import KVPages, get_last_loc, write_cache_indices, write_kv

_BACKENDS = {"kvjax": "gpu", "kvjax XLA": "xla"}
_INDEX_KERNELS = "mem_cache/common.py"
_TABLE_SHAPE = (256, 8192)
_INDEX_CALLS = 100


def _in_place(name: str, step: Any, state: Any, *arguments: Any) -> Contender:
    """A JAX step that takes `state` by donation and returns it."""
    held = [state]

    def run() -> Any:
        held[0] = step(held[0], *arguments)
        return held[0]

    return Contender(name, run, lambda state: jax.tree.map(_copy_to_torch, state))


def _copy_to_torch(array: jax.Array) -> torch.Tensor:
    # A view would forbid the next donation.
    return torch.from_dlpack(jnp.copy(array).block_until_ready())


def _require(is_equal: bool, name: str) -> None:
    if not is_equal:
        raise ValueError(f"{name} differs from the reference.")


@dataclasses.dataclass(frozen=True)
class WriteCase:
    """A step writes other keys and values to shuffled pages of each of 16 layers."""

    group: str
    name: str
    num_tokens: int
    fp8: bool = False
    layers = 16
    page = (16, 8, 128)
    layer_pages = 1024
    scale = 1 / 32

    def compile(self) -> dict[str, Any]:
        rows = [jax.ShapeDtypeStruct((self.num_tokens, *self.page[1:]), jnp.bfloat16)] * self.layers
        slots = [jax.ShapeDtypeStruct((self.num_tokens,), jnp.int32)] * self.layers
        scales = {"k_scale": self.scale, "v_scale": self.scale} if self.fp8 else {}

        def compile_for(backend: str) -> Any:
            def step(pools: Any, slots: Any, keys: Any, values: Any) -> Any:
                pages = KVPages.split(*pools)
                for layer in zip(slots, keys, values, strict=True):
                    pages = write_kv(pages, *layer, **scales, backend=backend)
                return pages.buffers

            pools = jax.eval_shape(self._pools)
            return jax.jit(step, donate_argnums=0).lower(pools, slots, rows, rows).compile()

        return {name: compile_for(backend) for name, backend in _BACKENDS.items()}

    def run(self, steps: dict[str, Any]) -> dict[str, Any]:
        size, dtype = self.page[0], torch.float8_e4m3fn if self.fp8 else torch.bfloat16
        pages = torch.randperm(self.layer_pages, device="cuda")
        first = (pages[:, None] * size + torch.arange(size, device="cuda")).ravel()[
            : self.num_tokens
        ]
        slots = [first + layer * self.layer_pages * size for layer in range(self.layers)]
        parts = [[random(self.num_tokens, *self.page[1:]) for _ in slots] for _ in "kv"]
        shape = (self.layers * self.layer_pages * size, *self.page[1:])
        pools = [torch.zeros(shape, dtype=dtype, device="cuda") for _ in parts]

        def assign() -> list[torch.Tensor]:
            for pool, part in zip(pools, parts, strict=True):
                for index, rows in zip(slots, part, strict=True):
                    pool[index] = (rows / self.scale).to(dtype) if self.fp8 else rows
            return pools

        def check(name: str, written: Any) -> None:
            for actual, expected in zip(written, pools, strict=True):
                bits = (each.view(torch.uint8).ravel() for each in (actual, expected))
                _require(torch.equal(*bits), name)

        arguments = to_jax(([index.int() for index in slots], *parts))
        contenders = [graphed("torch", assign)]
        contenders += [_in_place(name, steps[name], self._pools(), *arguments) for name in steps]
        return measure(contenders, self.layers, check)

    def _pools(self) -> tuple[jax.Array, ...]:
        dtype = jnp.float8_e4m3fn if self.fp8 else jnp.bfloat16
        return tuple(jnp.zeros((self.layers * self.layer_pages, *self.page), dtype) for _ in "kv")


@dataclasses.dataclass(frozen=True)
class CacheIndicesCase:
    """256 sequences, with prefix and new lengths drawn evenly up to these."""

    group: str
    name: str
    max_prefix: int
    max_new: int

    def _arguments(self) -> tuple[np.ndarray, ...]:
        rng, count = np.random.default_rng(0), _TABLE_SHAPE[0]
        starts, counts = (
            rng.integers(1, top + 1, count) for top in (self.max_prefix, self.max_new)
        )
        values = rng.integers(1 << 30, size=counts.sum())
        prefixes = rng.integers(1 << 30, size=(count, self.max_prefix))
        arrays = (values, rng.permutation(count), starts, starts + counts, counts, prefixes)
        return tuple(array.astype(np.int32) for array in arrays)

    def compile(self) -> dict[str, Any]:
        def compile_for(backend: str) -> Any:
            def step(table: Any, *arguments: Any) -> Any:
                for _ in range(_INDEX_CALLS):
                    # The barrier stops XLA from sharing index arithmetic between the calls.
                    table, arguments = jax.lax.optimization_barrier((table, arguments))
                    table = write_cache_indices(*arguments, table, backend=backend)
                return table

            table = jax.ShapeDtypeStruct(_TABLE_SHAPE, jnp.int32)
            return jax.jit(step, donate_argnums=0).lower(table, *self._arguments()).compile()

        return {name: compile_for(backend) for name, backend in _BACKENDS.items()}

    def run(self, steps: dict[str, Any]) -> dict[str, Any]:
        values, rows, starts, ends, counts, prefixes = arguments = self._arguments()
        expected = np.zeros(_TABLE_SHAPE, np.int32)
        for index, new in enumerate(np.split(values, counts.cumsum()[:-1])):
            expected[rows[index], : ends[index]] = [*prefixes[index, : starts[index]], *new]
        contenders = [
            _in_place(name, step, jnp.zeros(_TABLE_SHAPE, jnp.int32), *jax.device_put(arguments))
            for name, step in steps.items()
        ]
        if module := peers.sglang(_INDEX_KERNELS):
            table = torch.zeros(_TABLE_SHAPE, dtype=torch.int32, device="cuda")
            values, rows, *lens, prefixes = (torch.from_numpy(x).long().cuda() for x in arguments)
            addresses = [prefix.data_ptr() for prefix in prefixes]
            pointers = torch.tensor(addresses, dtype=torch.uint64, device="cuda")
            kernel = module.write_req_to_token_pool_triton[(len(rows),)]

            def step() -> torch.Tensor:
                for _ in range(_INDEX_CALLS):
                    kernel(table, rows, pointers, *lens, values, _TABLE_SHAPE[1])
                return table

            contenders.append(graphed("SGLang Triton", step))
        return measure(
            contenders,
            _INDEX_CALLS,
            lambda name, table: _require(np.array_equal(table.cpu(), expected), name),
        )


@dataclasses.dataclass(frozen=True)
class LastLocCase:
    """256 sequences. Each call's results are the next one's lengths."""

    group: str
    name: str

    def _arguments(self) -> tuple[np.ndarray, ...]:
        rng, (count, width) = np.random.default_rng(0), _TABLE_SHAPE
        table, lens = (rng.integers(1, width, size, np.int32) for size in (_TABLE_SHAPE, count))
        return table, rng.permutation(count).astype(np.int32), lens

    def compile(self) -> dict[str, Any]:
        def compile_for(backend: str) -> Any:
            def step(table: Any, rows: Any, lens: Any) -> Any:
                for _ in range(_INDEX_CALLS):
                    # The barrier stops XLA from fusing the calls into one.
                    lens = jax.lax.optimization_barrier(lens)
                    lens = get_last_loc(table, rows, lens, backend=backend)
                return lens

            return jax.jit(step).lower(*self._arguments()).compile()

        return {name: compile_for(backend) for name, backend in _BACKENDS.items()}

    def run(self, steps: dict[str, Any]) -> dict[str, Any]:
        table, rows, expected = arguments = self._arguments()
        for _ in range(_INDEX_CALLS):
            expected = table[rows, expected - 1]
        on_device = jax.device_put(arguments)
        contenders = [
            Contender(name, lambda step=step: step(*on_device), torch.from_dlpack)
            for name, step in steps.items()
        ]
        if module := peers.sglang(_INDEX_KERNELS):
            tensors = [torch.from_numpy(array).cuda() for array in arguments]

            def step() -> torch.Tensor:
                lens = tensors[2]
                for _ in range(_INDEX_CALLS):
                    lens = module.get_last_loc_triton(*tensors[:2], lens)
                return lens

            contenders.append(graphed("SGLang Triton", step))
        return measure(
            contenders,
            _INDEX_CALLS,
            lambda name, lens: _require(np.array_equal(lens.cpu(), expected), name),
        )
