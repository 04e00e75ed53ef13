"""Descriptions of test problems, and their construction with poison wherever nothing is stored."""

import dataclasses

import numpy as np

from kvjax.pallas import KVPages, RaggedBatch
from tests.pallas.reference import DTYPES, by_head, dense_attention, make_pages, poison, quantize


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    name: str = dataclasses.field(kw_only=False)
    backends: tuple[str, ...] = ("xla", "tpu")
    """The back ends that must accept the case."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolCase(Case):
    kv_heads: int = 2
    head_dim: int = 128
    v_head_dim: int | None = None
    latent: bool = False
    page_size: int = 16
    dtype: str = "bf16"
    """Of the model's activations, and of the pool unless `kv_dtype` is given."""
    kv_dtype: str | None = None
    k_scale: float | tuple[float, ...] | None = None
    v_scale: float | tuple[float, ...] | None = None
    packed: bool = False
    """The TPU layout for all of `backends`. The TPU back end gets it in any case."""
    joined: bool = False
    as_bits: bool = False

    @property
    def stored_dtype(self):
        return DTYPES[self.kv_dtype or self.dtype]

    def random_kv(self, rng, num_tokens):
        heads = 1 if self.latent else self.kv_heads
        k = rng.standard_normal((num_tokens, heads, self.head_dim), np.float32)
        v_dim = self.v_head_dim or self.head_dim
        v = k[..., :v_dim] if self.latent else rng.standard_normal((*k.shape[:2], v_dim), "f")
        return k, v

    def pages(self, k, v, backend):
        """Lay out `k [slots, H, D]` and `v` for `backend`."""
        k, v = (x.reshape(-1, self.page_size, *x.shape[1:]) for x in (k, v))
        packed = backend == "tpu" or (self.packed and backend in self.backends)
        as_bits = self.as_bits and backend == "xla"
        if self.joined and not packed:
            return KVPages.joined(np.concatenate([k, v], axis=3), v_head_dim=v.shape[3])
        return make_pages(k, v.shape[3] if self.latent else v, packed=packed, as_bits=as_bits)

    @property
    def scales(self):
        named = {"k_scale": self.k_scale, "v_scale": self.v_scale}
        return {name: np.float32(scale) for name, scale in named.items() if scale}


@dataclasses.dataclass(frozen=True, kw_only=True)
class WriteCase(PoolCase):
    num_tokens: int = 24
    num_pages: int = 6
    in_runs: bool = False
    """Consecutive slots, as in prefill, instead of scattered ones."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableCase(Case):
    shape: tuple[int, int] = (8, 256)
    runs: tuple[tuple[int, int], ...] = ()
    """Each sequence's (prefix length, new entries)."""
    prefixes: str | None = None
    """How they are passed: "list", "array" or not at all."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionCase(PoolCase):
    seqs: tuple[tuple[int, int], ...]
    """Each sequence's (queries, keys)."""
    q_heads: int = 4
    pad_seqs: int = 2
    pad_tokens: int = 3
    """Ignored in decode, where there is one token for each sequence."""
    max_query_len: int | None = None
    """By default 1 if that fits, or else all tokens."""
    columns: int | None = None
    causal: bool = True
    window: int | None = None
    chunk: int | None = None
    soft_cap: float | None = None
    scale: float | None = None
    sinks: bool = False
    shared_len: int | None = None
    groups: tuple[int, ...] = ()
    """For each sequence, whose prefix it has. Group `g`'s is `shared_len + 37 * g` long."""
    tree: int = 0
    """The width of a tree mask; each sequence's queries form a random tree."""
    alibi: bool = False
    lse: bool = False
    traced_scale: bool = False
    spans: tuple[tuple[int, int], ...] = ()
    """Ranges of each sequence's queries that see each other, as an image's tokens do."""

    @property
    def tolerance(self):
        return {"float32": 2e-5, "float16": 3e-3, "bf16": 2e-2}[self.dtype]


class AttentionProblem:
    """Shuffled pages in the second of two layers. All that must not be read is NaN or infinite."""

    def __init__(self, case, backend="xla"):
        self.case, self._rng = case, np.random.default_rng(0)
        query_lens, kv_lens = np.array([*case.seqs, *[(0, 0)] * case.pad_seqs], np.int32).T
        decode = (case.max_query_len or query_lens.max()) <= 1
        num_tokens = len(kv_lens) if decode else int(query_lens.sum()) + case.pad_tokens
        starts = np.concatenate([[0], query_lens.cumsum()]).astype(np.int32)
        self._allocate(kv_lens, num_tokens)
        for index, (num_queries, num_keys) in enumerate(case.seqs):
            if num_queries:
                self._add_sequence(index, slice(*starts[index : index + 2]), num_keys)
        self.pages = case.pages(self._k, self._v, backend)
        self.batch = RaggedBatch(
            self._table,
            self._rows,
            kv_lens,
            starts,
            1 if decode else case.max_query_len or num_tokens,
            tree_mask=self._tree_mask if case.tree else None,
            q_positions=self._positions if case.tree else None,
            span_ends=self._span_ends if case.spans else None,
            **self._hints(),
        )
        self.arrays = {"page_offset": np.int32(self._layer_pages), **case.scales}
        if case.sinks:
            self.arrays["sinks"] = self._sinks
        names = ("causal", "window", "chunk", "soft_cap", "scale")
        self.static = {name: getattr(case, name) for name in names} | {"return_lse": case.lse}
        if case.alibi:
            self.arrays["alibi_slopes"] = self._slopes
        if case.traced_scale:
            self.arrays["scale"] = np.float32(self.static.pop("scale"))

    def _allocate(self, kv_lens, num_tokens):
        case, rng = self.case, self._rng
        counts = -(-kv_lens // case.page_size)
        self._layer_pages = int(counts.sum()) + 3
        self._free = list(rng.permutation(np.arange(1, self._layer_pages)))
        self._stale = self._free.pop()
        shape = (len(kv_lens) + 1, case.columns or int(counts.max()) + 2)
        self._table = np.full(shape, self._stale, np.int32)
        self._rows = rng.permutation(shape[0])[: len(kv_lens)].astype(np.int32)
        self._rows[len(case.seqs) :] = 0
        lens = (
            [case.shared_len + 37 * g for g in range(max(case.groups) + 1)] if case.groups else []
        )
        self._prefixes = [
            (case.random_kv(rng, length), self._take(length // case.page_size))
            for length in lens or [case.shared_len or 0]
        ]
        slots = 2 * self._layer_pages * case.page_size
        self._k, self._v = (
            poison((slots, *x.shape[1:]), case.stored_dtype, rng) for x in self._prefixes[0][0]
        )
        self.q = poison((num_tokens, case.q_heads, case.head_dim), DTYPES[case.dtype], rng)
        self.expected = np.zeros((*self.q.shape[:2], self._v.shape[2]))
        self._sinks = rng.normal(2, 2, case.q_heads).astype(np.float32)
        self._sinks[0] = -np.inf
        self.expected_lse = np.full(self.q.shape[:2], -np.inf)
        self._slopes = np.float32(2 ** np.linspace(-1, -8, case.q_heads))
        self._span_ends = np.zeros(num_tokens, np.int32)
        self._tree_mask = np.zeros((num_tokens, case.tree), bool)
        self._positions = np.zeros(num_tokens, np.int32)

    def _hints(self):
        if not self.case.groups:
            return {"shared_len": self.case.shared_len}
        groups = np.int32([*self.case.groups, *[0] * self.case.pad_seqs])
        return {"shared_len": self.case.shared_len + 37 * groups, "shared_group": 9 - groups}

    def _take(self, count):
        return [self._free.pop() for _ in range(count)]

    def _add_sequence(self, index, tokens, num_keys):
        case, size = self.case, self.case.page_size
        visible, distances = self._visibility(tokens, num_keys)
        k, v = case.random_kv(self._rng, num_keys)
        shared_kv, shared_pages = self._prefixes[case.groups[index] if case.groups else 0]
        for own, shared in zip((k, v), shared_kv, strict=True):
            own[: len(shared)] = shared
        v_scale = case.k_scale if case.latent else case.v_scale
        k, v = quantize(k, case.stored_dtype, case.k_scale), quantize(v, case.stored_dtype, v_scale)
        pages = shared_pages + self._take(-(-num_keys // size) - len(shared_pages))
        # Pages that every query has left behind may have been freed and reused.
        first = visible.any(axis=0).argmax() if num_keys else 0
        self._table[self._rows[index], first // size : len(pages)] = pages[first // size :]
        kept = np.arange(first, num_keys)
        slots = (np.array(pages, int)[kept // size] + self._layer_pages) * size + kept % size
        self._k[slots], self._v[slots] = k[kept], v[kept]
        # Scores with a spread of 2 make the result depend on a few keys, so a lost one shows.
        self.q[tokens] = 2 * self._rng.standard_normal(self.q[tokens].shape, np.float32)
        self.expected[tokens], self.expected_lse[tokens] = dense_attention(
            self.q[tokens],
            k.astype(np.float64) * by_head(case.k_scale),
            v.astype(np.float64) * by_head(v_scale),
            visible,
            scale=case.scale or case.head_dim**-0.5,
            soft_cap=case.soft_cap,
            sinks=self._sinks if case.sinks else None,
            bias=-self._slopes[:, None, None] * distances if case.alibi else None,
            lse=True,
        )

    def _visibility(self, tokens, num_keys):
        """Whether each query sees each key, and how far back that key lies."""
        case, num_queries = self.case, tokens.stop - tokens.start
        if not case.causal or not num_keys:
            return np.ones((num_queries, num_keys), bool), None
        positions, first_query = np.arange(num_keys), num_keys - num_queries
        visible = positions <= positions[first_query:, None]
        for first, end in case.spans:
            end = min(end, num_queries)
            visible[first:end, : first_query + end] = True
            self._span_ends[tokens][first:end] = first_query + end
        if case.tree:
            for query in range(max(num_queries - case.tree, 0) + 1, num_queries):
                parent = self._rng.integers(max(num_queries - case.tree, 0), query)
                visible[query] = visible[parent]
                visible[query, first_query + query] = True
                positions[first_query + query] = positions[first_query + parent] + 1
            width = min(case.tree, num_keys)
            self._tree_mask[tokens, -width:] = visible[:, -width:]
            self._positions[tokens] = positions[first_query:]
        if case.window:
            visible &= positions[first_query:, None] - positions < case.window
        if case.chunk:
            visible &= positions[first_query:, None] // case.chunk == positions // case.chunk
        return visible, positions[first_query:, None] - positions

    def verify(self, out):
        if self.case.lse:
            out, lse = out
            assert lse.dtype == np.float32
            np.testing.assert_allclose(lse, self.expected_lse, atol=1e-3, rtol=1e-5)
        assert out.dtype == self.q.dtype
        out, tolerance = out.astype(np.float64), self.case.tolerance
        np.testing.assert_allclose(out, self.expected, atol=tolerance, rtol=tolerance)
        # Long contexts average to small numbers, which the absolute tolerance would not check.
        error, size = (np.linalg.norm(x, axis=(1, 2)) for x in (out - self.expected, self.expected))
        assert np.all(error <= tolerance * size)
