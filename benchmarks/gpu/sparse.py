"""Sparse attention, selection, and decode over fp4. Each is checked against the XLA back end."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.gpu import peers
from benchmarks.gpu.timing import Contender, graphed, measure
from kvjax import MHA, MLA
from kvjax.pallas import RaggedBatch, merge_attention, paged_attention
from kvjax.pallas.ragged import AttentionOptions
from kvjax.planning.layout import PoolLayout, pool_layout
from kvjax.pools import decoded, rows, storage
from kvjax.pools.decoded import LayerPages, TopK

_LAYERS = 4
_TOLERANCE = 0.02
_BYTES_PER_US, _FP8_FLOP_PER_US = 3.2e6, 1300e6
_INDEX_HEADS, _V4_WINDOW = 64, 128
_NSA = MLA(512, 64, index_head_dim=128, index_topk=2048, packed_rows=True, fp8_index=True)
_V4 = MLA(448, 64, packed_rows=True, rope_in_value=True)
_FORMATS = {"nsa": _NSA, "select": _NSA, "v4": _V4, "fp4": MHA(8, 128, 128)}


@dataclasses.dataclass(frozen=True)
class SparseCase:
    """A step is one call for each of a few layers, whose pages are shuffled."""

    group: str
    name: str
    op: str
    """"nsa", "select", "fp4", or "v4": a window and chosen entries in one softmax."""
    num_seqs: int
    queries: int
    keys: int
    heads: int
    kv_dtype: str
    chosen: int = 2048
    page_size: int = 64

    def compile(self) -> dict[str, Any]:
        steps = {"kvjax": self._compile(self.kv_dtype), "XLA": self._compile(self.kv_dtype, "xla")}
        if self.op == "select":
            steps["kvjax, best first"] = self._compile(self.kv_dtype, ordered=True)
        if self.op == "fp4":
            steps["kvjax, bf16"] = self._compile("bf16")
        return steps

    def run(self, steps: dict[str, Any]) -> dict[str, Any]:
        arguments = self._arguments(self.kv_dtype)
        expected = torch.from_dlpack(steps["XLA"](*arguments)[-1].block_until_ready())

        def contender(name: str) -> Contender:
            own = self._arguments("bf16") if "bf16" in name else arguments
            return Contender(name, lambda: steps[name](*own), lambda x: torch.from_dlpack(x[-1]))

        def check(name: str, out: torch.Tensor) -> None:
            if self.op == "select":  # Rounding may swap the last few.
                error = max(
                    torch.isin(*pair, invert=True).float().mean()
                    for pair in zip(out, expected, strict=True)
                )
            else:
                difference = out.float().view(expected.shape) - expected.float()
                error = (difference.norm(dim=(1, 2)) / expected.float().norm(dim=(1, 2))).max()
            # The bf16 pool has the same numbers before fp4 rounded them.
            if not error < (0.5 if "bf16" in name else _TOLERANCE):
                raise ValueError(f"{name} differs from the reference by {error:.3g}.")

        contenders = [contender(name) for name in steps if name != "XLA"]
        results = measure(contenders + self._flash_mla(*arguments), _LAYERS, check)
        if self.op == "select":
            products = 2 * self.queries * _INDEX_HEADS * 128 / _FP8_FLOP_PER_US
            results["us"]["its floor"] = (
                self.num_seqs * self.keys * max(132 / _BYTES_PER_US, products)
            )
        return results

    def _layout(self, kv_dtype: str) -> PoolLayout:
        sizes = {"num_pages": self.num_seqs * self.keys // self.page_size, "num_layers": _LAYERS}
        options = {"page_size": self.page_size, "kv_dtype": kv_dtype, "platform": "gpu"}
        return pool_layout(_FORMATS[self.op], **sizes, **options)

    def _arguments(self, kv_dtype: str) -> tuple[Any, ...]:
        return jax.block_until_ready(_drawing(self, kv_dtype)())

    def draw(self, kv_dtype: str) -> tuple[Any, ...]:
        """The pool, the batch, and each layer's queries with its selection or its weights."""
        layout, count, key = self._layout(kv_dtype), self.num_seqs * self.queries, jax.random.key(0)
        slots = jnp.arange(layout.num_pages * self.page_size)

        def fill(layer: jax.Array, buffers: Any) -> Any:
            for number, (name, field) in enumerate(layout.fields.items()):
                own = jax.random.fold_in(key, 2 * layer + number)
                values = jax.random.normal(own, (len(slots), *field.shape), jnp.bfloat16)
                buffers = rows.write_field(
                    layout, buffers, name, slots + layer * len(slots), values, None
                )
            return buffers

        buffers = tuple(jnp.zeros(layout.shape(each), each.dtype) for each in layout.buffers)
        table = np.random.default_rng(0).permutation(layout.num_pages).reshape(self.num_seqs, -1)
        seqs = jnp.arange(self.num_seqs + 1)
        batch = RaggedBatch(
            table, seqs[:-1], seqs[1:] * 0 + self.keys, seqs * self.queries, self.queries
        )
        shape = (_INDEX_HEADS, 128) if self.op == "select" else (self.heads, layout.heads.key_dim)
        q = jax.random.normal(key, (_LAYERS, count, *shape), jnp.bfloat16)
        extra = jax.random.normal(key, (_LAYERS, count, _INDEX_HEADS))
        if self.op != "select":
            # One key at random from each of as many stretches as are chosen.
            stretch = (self.keys - self.queries) // self.chosen
            extra = jax.random.randint(key, (_LAYERS, count, 1, self.chosen), 0, stretch)
            extra += jnp.arange(self.chosen) * stretch
        return jax.lax.fori_loop(0, _LAYERS, fill, buffers), batch, list(q), list(extra)

    def _compile(self, kv_dtype: str, backend: str = "gpu", ordered: bool = False) -> Any:
        layout, kernels = self._layout(kv_dtype), {"backend": backend, "interpret": False}
        options = AttentionOptions(layout.heads.key_dim**-0.5, return_lse=self.op == "v4")

        def call(pages: LayerPages, batch: RaggedBatch, q: jax.Array, extra: jax.Array) -> Any:
            if self.op == "select":
                top_k = TopK(self.chosen, ordered=ordered)
                return decoded.select_tokens(q, pages, batch, extra, top_k, options, **kernels)
            if self.op == "fp4" and layout.kernel_dtype:
                plain = storage.kv_pages(layout, pages.buffers)
                return paged_attention(q, plain, batch, page_offset=pages.page_offset, **kernels)
            if self.op == "fp4":
                return decoded.coded_attention(q, pages, batch, options, **kernels)
            sparse = decoded.selected_attention(q, pages, batch, extra, options, **kernels)
            if self.op == "nsa":
                return sparse
            recent = dataclasses.replace(options, window=_V4_WINDOW)
            return merge_attention(
                [sparse, decoded.coded_attention(q, pages, batch, recent, **kernels)]
            )[0]

        def step(buffers: Any, batch: RaggedBatch, queries: Any, extras: Any) -> list[Any]:
            layers = range(_LAYERS) if backend == "gpu" else [_LAYERS - 1]
            offsets = [jnp.int32(layer * layout.num_pages) for layer in range(_LAYERS)]
            return [
                call(LayerPages(buffers, offsets[i], layout), batch, queries[i], extras[i])
                for i in layers
            ]

        return jax.jit(step).lower(*_drawing(self, kv_dtype).out_info).compile()

    def _flash_mla(
        self, buffers: Any, batch: RaggedBatch, queries: Any, lists: Any
    ) -> list[Contender]:
        """It is given slots, where kvjax finds them from positions. Its schedule is made once."""
        ops, size = peers.flash_mla(), self.page_size
        if ops is None or self.op not in ("nsa", "v4"):
            return []
        pool, table = torch.from_dlpack(buffers[0]), torch.from_dlpack(batch.table)
        pool, queries = pool.view(len(pool), size, 1, -1), list(map(torch.from_dlpack, queries))
        scale = queries[0].shape[2] ** -0.5

        def slots(layer: int, keys: torch.Tensor) -> torch.Tensor:
            pages = table.repeat_interleave(self.queries, 0)[:, None].gather(2, keys.long() // size)
            return ((pages + layer * table.numel()) * size + keys % size).int()

        last = torch.arange(self.keys - _V4_WINDOW, self.keys, device="cuda")
        windows = [slots(layer, last.expand(len(queries[0]), 1, -1)) for layer in range(_LAYERS)]
        chosen = [slots(layer, torch.from_dlpack(keys)) for layer, keys in enumerate(lists)]

        def step() -> torch.Tensor:
            schedule = [None, None]
            for q, own, window in zip(queries, chosen, windows, strict=True):
                if self.queries > 1:
                    out = ops.sparse_prefill_fwd(
                        q, pool.flatten(0, 1), own, scale, 512, None, None, None
                    )[0]
                    continue
                first, second = (window, (pool, own)) if self.op == "v4" else (own, (None, None))
                out, _, *schedule = ops.sparse_decode_fwd(
                    q[:, None],
                    pool,
                    first,
                    None,
                    None,
                    *schedule,
                    *second,
                    None,
                    512,
                    scale,
                    None,
                    False,
                )
            return out

        return [graphed("FlashMLA", step)]


@functools.cache
def _drawing(case: SparseCase, kv_dtype: str) -> Any:
    return jax.jit(functools.partial(case.draw, kv_dtype)).lower().compile()
