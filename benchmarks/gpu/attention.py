"""Paged attention. A step is `CALLS` layers: new queries each, over pages that have left L2."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.gpu import peers
from benchmarks.gpu.timing import Contender, graphed, measure, to_jax
from kvjax.pallas import KVPages, RaggedBatch, paged_attention

CALLS = 16
_COLD_BYTES = 2 << 30
"""Layers are added to the pool until it is forty times an H100's L2, or each call has its own."""
_MAX_POOL_BYTES = 24 << 30
_LATENT_VALUES = 512
_FP8_SCALE = 1 / 32
_TOLERANCE = 1e-2
"""Of each token's error, relative to its output's norm."""


@dataclasses.dataclass(frozen=True)
class AttentionCase:
    group: str
    name: str
    seqs: tuple[tuple[int, int], ...]
    """Each sequence's (queries, keys)."""
    heads: tuple[int, int, int] = (32, 8, 128)
    page_size: int = 16
    fp8: bool = False
    """Whether to time an fp8 pool as well."""
    invariant: bool = False
    """Whether to time `batch_invariant` as well."""
    latent: bool = False
    shared_len: int = 0
    num_prefixes: int = 1
    """Sequence `i` starts with prefix `i % num_prefixes`, of `shared_len` tokens."""
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    backend: str = "gpu"

    @property
    def bytes_read(self) -> int:
        """Of the bf16 pool, at the least."""
        tokens = sum(min(keys, self.window or keys) - self.shared_len for _, keys in self.seqs)
        return (tokens + self.num_prefixes * self.shared_len) * self._token_bytes

    def compile(self) -> dict[str, Any]:
        steps = {"kvjax": self._compile(jnp.bfloat16)}
        if self.invariant:
            steps["kvjax invariant"] = self._compile(jnp.bfloat16, batch_invariant=True)
        return steps | ({"kvjax fp8": self._compile(jnp.float8_e4m3fn)} if self.fp8 else {})

    def run(self, steps: dict[str, Any]) -> dict[str, Any]:
        data = _Data(self)
        contenders = [data.kvjax(name, step) for name, step in steps.items()]
        contenders += data.flash_attention() + data.flash_mla() + data.triton()
        return {"bytes": self.bytes_read, **measure(contenders, CALLS, data.check)}

    @property
    def _token_bytes(self) -> int:
        return self.heads[1] * self.heads[2] * (2 if self.latent else 4)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """Shuffled pages."""
        shared = self.shared_len // self.page_size
        counts = [-(-keys // self.page_size) - shared for _, keys in self.seqs]
        sizes = [shared] * self.num_prefixes + counts
        parts = np.split(np.random.default_rng(0).permutation(sum(sizes)), np.cumsum(sizes))
        table = np.zeros((len(counts), shared + max(counts)), np.int32)
        for i, own in enumerate(parts[self.num_prefixes : -1]):
            table[i, : shared + len(own)] = np.concatenate([parts[i % self.num_prefixes], own])
        return table

    @property
    def layer_pages(self) -> int:
        return int(self.table.max()) + 1

    @property
    def pool_shape(self) -> tuple[int, ...]:
        layers = min(-(-_COLD_BYTES // self.bytes_read), CALLS)
        room = _MAX_POOL_BYTES // (self.layer_pages * self.page_size * self._token_bytes)
        return (min(layers, room) * self.layer_pages, self.page_size, *self.heads[1:])

    @property
    def q_shape(self) -> tuple[int, ...]:
        return (sum(queries for queries, _ in self.seqs), self.heads[0], self.heads[2])

    def page_offset(self, call: int) -> int:
        return call * self.layer_pages % self.pool_shape[0]

    def batch(self) -> RaggedBatch:
        queries, keys = np.array(self.seqs, np.int32).T
        starts = np.cumsum([0, *queries], dtype=np.int32)
        rows = np.arange(len(keys), dtype=np.int32)
        hints = {"shared_len": np.int32(self.shared_len), "shared_group": rows % self.num_prefixes}
        hints = hints if self.shared_len else {}
        return RaggedBatch(self.table, rows, keys, starts, int(queries.max()), **hints)

    def _compile(self, pool_type: Any, **mode: bool) -> Any:
        scales = {"k_scale": _FP8_SCALE, "v_scale": _FP8_SCALE} if pool_type != jnp.bfloat16 else {}

        def step(queries: list[Any], pools: list[Any], batch: RaggedBatch, sinks: Any) -> list[Any]:
            split = functools.partial(KVPages.latent, v_head_dim=_LATENT_VALUES)
            pages = split(*pools) if self.latent else KVPages.split(*pools)
            options = {"window": self.window, "soft_cap": self.soft_cap, "sinks": sinks, **scales}
            attend = functools.partial(paged_attention, backend=self.backend, **options, **mode)
            return [
                attend(q, pages, batch, page_offset=self.page_offset(call))
                for call, q in enumerate(queries)
            ]

        queries = [jax.ShapeDtypeStruct(self.q_shape, jnp.bfloat16)] * CALLS
        pools = [jax.ShapeDtypeStruct(self.pool_shape, pool_type)] * (1 if self.latent else 2)
        sinks = jax.ShapeDtypeStruct(self.heads[:1], jnp.float32) if self.sinks else None
        return jax.jit(step).lower(queries, pools, self.batch(), sinks).compile()


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class _Data:
    """A case's tensors, and the contenders that run on them."""

    def __init__(self, case: AttentionCase) -> None:
        self.case, self.batch = case, case.batch()
        self.queries = [2 * random(*case.q_shape) for _ in range(CALLS)]
        self.pools = [random(*case.pool_shape) for _ in range(1 if case.latent else 2)]
        self.sinks = random(case.heads[0]) if case.sinks else None
        self.scale = case.heads[2] ** -0.5
        self.table, self.kv_lens, self.starts = (
            torch.from_numpy(array).cuda()
            for array in (self.batch.table, self.batch.kv_lens, self.batch.query_start_loc)
        )
        self._expected = functools.cache(self._reference)

    @functools.cached_property
    def fp8_pools(self) -> list[torch.Tensor]:
        return [(pool / _FP8_SCALE).to(torch.float8_e4m3fn) for pool in self.pools]

    def kvjax(self, name: str, step: Any) -> Contender:
        pools = self.fp8_pools if "fp8" in name else self.pools
        sinks = None if self.sinks is None else to_jax(self.sinks.float())
        arguments = (to_jax(self.queries), to_jax(pools), jax.device_put(self.batch), sinks)
        return Contender(name, lambda: step(*arguments), lambda outs: torch.from_dlpack(outs[-1]))

    def flash_attention(self) -> list[Contender]:
        """With its schedule made once a step, as vLLM does, and with one made by each call."""
        too_wide = self.case.heads[2] > 256 and not self.case.latent
        if peers.flash_attention() is None or too_wide:
            return []
        settings = [(0, True), (0, False)] + [(32, True)] * (self.batch.max_query_len <= 8)
        return [graphed("FlashAttention-3", self._flash_step(*setting)) for setting in settings]

    def _flash_step(self, splits: int, scheduled: bool) -> Callable[[], torch.Tensor]:
        case, ops = self.case, peers.flash_attention()
        longest = (self.batch.max_query_len, int(self.batch.kv_lens.max()))
        window = (case.window - 1, 0) if case.window else (-1, -1)
        dims = (
            (case.heads[2] - _LATENT_VALUES, _LATENT_VALUES) if case.latent else case.heads[2:] * 2
        )

        def step() -> torch.Tensor:
            schedule = None
            if scheduled:
                schedule = ops.get_scheduler_metadata(
                    *(len(case.seqs), *longest, *case.heads[:2], *dims, torch.bfloat16),
                    *(self.kv_lens, self.starts, None, None, None, None, case.page_size, 0),
                    *(True, *window, case.soft_cap is not None, splits, None, 0),
                )
            for call, q in enumerate(self.queries):
                k, v = self._layer(self.pools, call)
                q_v = None
                if case.latent:
                    q, q_v, k = q[..., dims[1] :], q[..., : dims[1]], k[..., dims[1] :]
                out, *_ = ops.fwd(
                    *(q, k, v, None, None, q_v, None, self.starts, None, None, None, self.kv_lens),
                    *(*longest, self.table, *[None] * 8, self.scale, True, *window),
                    *(
                        case.soft_cap or 0.0,
                        True,
                        schedule,
                        splits,
                        None,
                        0,
                        self.sinks,
                        1,
                        0,
                        None,
                    ),
                )
            return out

        return step

    def flash_mla(self) -> list[Contender]:
        """For decode and drafts, with its schedule made once a step."""
        case, ops = self.case, peers.flash_mla()
        if ops is None or not case.latent or self.batch.max_query_len > 8:
            return []

        def step() -> torch.Tensor:
            schedule = [None, None]
            for call, q in enumerate(self.queries):
                rows, _ = self._layer(self.pools, call)
                out, _, *schedule = ops.dense_decode_fwd(
                    *(q.unflatten(0, (len(case.seqs), -1)), rows, _LATENT_VALUES, self.kv_lens),
                    *(self.table, self.scale, True, *schedule, None),
                )
            return out.flatten(0, 1)

        return [graphed("FlashMLA", step)]

    def triton(self) -> list[Contender]:
        """SGLang's decode kernel, for MLA."""
        module = peers.sglang("layers/attention/triton_ops/decode_attention.py")
        is_wanted = self.case.latent and self.batch.max_query_len == 1
        if module is None or not is_wanted or self.case.backend != "gpu":
            return []
        count, num_heads = len(self.case.seqs), self.case.heads[0]
        slots = torch.cat([self._slots(index) for index in range(count)])
        bounds = torch.nn.functional.pad(self.kv_lens.cumsum(0), (1, 0)).int()

        def contender(splits: int) -> Contender:
            out = random(count, num_heads, _LATENT_VALUES)
            parts = torch.empty(count, num_heads, splits, _LATENT_VALUES, device="cuda")
            totals = torch.empty(count, num_heads, splits, device="cuda")
            scratch = (parts, totals, torch.full_like(self.kv_lens, splits), splits)

            def step() -> torch.Tensor:
                for call, q in enumerate(self.queries):
                    k, v = (pool.flatten(0, 1) for pool in self._layer(self.pools, call))
                    module.decode_attention_fwd(q, k, v, out, bounds, slots, *scratch, self.scale)
                return out

            return graphed("SGLang Triton", step)

        return [contender(splits) for splits in (2, 4, 8, 16)]

    def check(self, name: str, out: torch.Tensor) -> None:
        expected = self._expected("fp8" in name)
        error = ((out.float() - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))).max().item()
        if not error < _TOLERANCE:
            raise ValueError(f"{name} differs from the reference by {error:.3g}.")

    def _layer(self, pools: list[torch.Tensor], call: int) -> tuple[torch.Tensor, torch.Tensor]:
        first = self.case.page_offset(call)
        layer = [pool[first : first + self.case.layer_pages] for pool in pools]
        return layer[0], layer[0][..., :_LATENT_VALUES] if self.case.latent else layer[1]

    def _slots(self, index: int) -> torch.Tensor:
        keys, size = torch.arange(self.case.seqs[index][1], device="cuda"), self.case.page_size
        return self.table[index, keys // size].long() * size + keys % size

    def _reference(self, fp8: bool) -> torch.Tensor:
        """The last call, as dense float32 attention."""
        case, results = self.case, []
        layer = self._layer(self.fp8_pools if fp8 else self.pools, CALLS - 1)
        for index, q in enumerate(self.queries[-1].split([count for count, _ in case.seqs])):
            slots = self._slots(index)
            k, v = (
                pool.flatten(0, 1)[slots].float() * (_FP8_SCALE if fp8 else 1) for pool in layer
            )
            positions = torch.arange(len(k) - len(q), len(k), device="cuda")
            for chunk in zip(q.split(512), positions.split(512), strict=True):
                results.append(self._dense(*chunk, k, v))
        return torch.cat(results)

    def _dense(
        self, q: torch.Tensor, positions: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        case = self.case
        q = q.float().unflatten(1, (case.heads[1], -1))
        scores = torch.einsum("thgd,nhd->hgtn", q, k) * self.scale
        if case.soft_cap:
            scores = case.soft_cap * torch.tanh(scores / case.soft_cap)
        age = positions[:, None] - torch.arange(len(k), device="cuda")
        scores.masked_fill_((age < 0) | (age >= (case.window or len(k))), -torch.inf)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float().view(case.heads[1], -1, 1, 1))
        return torch.einsum("hgtn,nhd->thgd", (scores - total).exp(), v).flatten(1, 2)
