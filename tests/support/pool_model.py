"""Runs any plan through the real manager and checks every layer against a dense reference.

A token's query, key and value are pseudo-random functions of its layer and of the whole prefix
that ends in it, so a page that holds anything else shows in the output. A recurrent layer's state
is the sum of such values over the prefix.
"""

import functools
import itertools
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.manager.inputs import StepInputs
from kvjax.manager.manager import CacheManager
from kvjax.manager.step import stack_inputs
from kvjax.planning import MHA, MLA, ModelSpec
from kvjax.pools import device
from kvjax.pools.attention import attend
from kvjax.pools.cache import KVCache
from kvjax.pools.mamba import LayerState
from kvjax.pools.selection import select_tokens
from kvjax.testing import dense_attention, poison
from tests.support.pool_formats import through, through_fp8_blocks, through_nsa

NUM_HEADS, INDEX_HEADS, TOP_K = 8, 4, 5


def jit_as_deployed(step):
    """`jax.jit` with the first argument donated, and with the scatters that users get.

    To save time the suite switches to XLA's older ones, which could hide a copy.
    """
    is_switched = "xla_cpu_use_fusion_emitters" in os.environ.get("XLA_FLAGS", "")
    options = {"xla_cpu_use_fusion_emitters": True} if is_switched else None
    return jax.jit(step, donate_argnums=0, compiler_options=options)


@functools.lru_cache(maxsize=1 << 16)
def feature(name, layer, prefix, shape):
    seed = [layer, len(prefix), *name.encode(), *prefix]
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def features(name, layer, prefixes, shape):
    return np.array([feature(name, layer, p, shape) for p in prefixes]).reshape(-1, *shape)


def prefixes_of(tokens):
    return [tuple(tokens[: end + 1]) for end in range(len(tokens))]


def attention_shapes(shape):
    if isinstance(shape, MLA):
        width = shape.kv_lora_rank + shape.qk_rope_head_dim
        shapes = {"q": (NUM_HEADS, width), "k": (1, width)}
        if dim := shape.index_head_dim:
            shapes |= {"index_key": (dim,), "iq": (INDEX_HEADS, dim), "weights": (INDEX_HEADS,)}
        return shapes
    heads, channels = shape.num_kv_heads, shape.heavy_channel_num
    shapes = {"q": (NUM_HEADS, shape.head_dim), "k": (heads, shape.head_dim)}
    shapes["v"] = (heads, shape.v_head_dim)
    return shapes | ({"label": (heads, channels), "iq": (NUM_HEADS, channels)} if channels else {})


def forward(cache, inputs, data, options, query_dtype):
    cache, batch = cache.begin(inputs)
    outs = {}
    for (layer, role), x in data.items():
        q = x["q"].astype(query_dtype) if "q" in x else None
        if role == "attention":
            stored = {name: x[name] for name in ("k", "v", "label", "index_key") if name in x}
            if cache.plan.routes[layer]["attention"].owner:
                cache = cache.write(layer, batch, **stored)
            selected = None
            if "iq" in x:
                weights = x.get("weights")
                selected = select_tokens(x["iq"], cache, layer, batch, weights=weights, top_k=TOP_K)
            given = options if "v" in x else {"scale": q.shape[-1] ** -0.5, **options}
            outs[layer, role] = attend(q, cache, layer, batch, selected=selected, **given)
        elif role == "cross_attention":
            cache = cache.write_cross(layer, batch, x["k"], x["v"])
            outs[layer, role] = attend(q, cache, layer, batch, cross=True)
        else:
            before = outs[layer, role] = cache.read_state(layer, batch)
            after = jax.tree.map(jnp.add, before, x["added"])
            drafts = jax.tree.map(lambda old, new: old[:, None] + new, before, x["drafts"])
            cache = cache.write_state(layer, batch, after, drafts=drafts)
    return cache, outs, batch


class Piece(NamedTuple):
    """One sequence's part of a step: the prefix that each of its tokens ends."""

    seq: object
    before: tuple
    tokens: list
    drafts: list


class Model:
    def __init__(self, plan, *, scales=None, options=None, query_dtype="float32", **create):
        self.plan, self.options, self.scales, self.create = plan, options or {}, scales, create
        self.managers = [CacheManager(plan, checkpoint_interval=4) for _ in range(plan.dp)]
        self.manager = self.managers[0]
        step = functools.partial(forward, options=self.options, query_dtype=query_dtype)
        self.forward = jax.jit(step, donate_argnums=0)
        self.tolerance = 2e-5 if query_dtype == "float32" else 3e-2
        self.encoders = {}
        self.kinds_run = set()
        self.allocate()

    def allocate(self):
        self.cache = KVCache.create(self.plan, **self.create)
        if self.scales is not None:
            self.cache = self.cache.with_scales(*self.scales)

    def empty(self, bucket):
        """The arguments of a step without sequences."""
        packed = StepInputs.empty(bucket).packed
        packed = packed if self.plan.dp == 1 else np.stack([packed] * self.plan.dp)
        return StepInputs(packed, bucket), self._data(
            bucket, [[]] * self.plan.dp, [[]] * self.plan.dp
        )

    def run(self, seqs, num_tokens=None, *, accepted=None, **drafts):
        """One checked step; by default of all the tokens that each sequence has left."""
        return self.run_replicas([(seqs, num_tokens, drafts, accepted)])[0]

    def decode(self, seqs, token_ids):
        self.manager.append(seqs, token_ids)
        return self.run(seqs)

    def run_replicas(self, work):
        self.cache = poison(self.cache, self.managers)
        steps, pieces = [], []
        for manager, (seqs, counts, drafts, _) in zip(self.managers, work, strict=True):
            counts = counts or [seq.num_tokens - seq.num_computed for seq in seqs]
            pieces.append([_piece(seq, counts[i], i, **drafts) for i, seq in enumerate(seqs)])
            steps.append(manager.prepare(seqs, counts, **drafts))
        inputs = steps[0].inputs if len(steps) == 1 else stack_inputs(steps)
        writes = [step.inputs.unpack().encoder_writes for step in steps]
        data = self._data(inputs.bucket, pieces, writes)
        self.cache, outs, self.batch = self.forward(self.cache, inputs, data)
        self._verify(inputs.bucket, pieces, jax.device_get(outs))
        for manager, step, (*_, accepted) in zip(self.managers, steps, work, strict=True):
            manager.commit(step, accepted)
            manager.audit()
        self.kinds_run.add(inputs.bucket.kind)
        return steps

    def _roles(self):
        for layer, routes in enumerate(self.plan.routes):
            for role in ("attention", "state", "cross_attention"):
                if role in routes:
                    spec = self.plan.layers[layer]
                    source = layer if spec.shares_kv_with is None else spec.shares_kv_with
                    yield layer, role, source, getattr(self.plan.layers[source], role)

    def _data(self, bucket, pieces, writes):
        def padded(rows, size):
            """Replica after replica, with NaN and infinity in the padding."""
            filler = np.resize([np.nan, np.inf, -np.inf], (size, *rows[0].shape[1:]))
            parts = [np.concatenate([part, filler[len(part) :]]) for part in rows]
            return np.concatenate(parts).astype(np.float32)

        tokens = [[t for p in replica for t in p.tokens + p.drafts] for replica in pieces]
        data = {}
        for layer, role, _, shape in self._roles():
            x = data[layer, role] = {}
            if role == "state":
                parts = {
                    name: [_state_inputs(name, layer, r, t.shape, bucket) for r in pieces]
                    for name, t in shape.tensors.items()
                }
                for i, key in enumerate(("added", "drafts")):
                    arrays = [padded([r[i] for r in p], bucket.num_seqs) for p in parts.values()]
                    x[key] = LayerState(
                        tuple(arrays[: len(shape.conv)]), *arrays[len(shape.conv) :]
                    )
                continue
            for name, dims in attention_shapes(shape).items():
                rows, size = tokens, bucket.num_tokens
                if role == "cross_attention" and name != "q":
                    rows, size = self._encoder_rows(pieces, writes), 2 * self.plan.max_encoder_len
                x[name] = padded([features(name, layer, part, dims) for part in rows], size)
        return data

    def _encoder_rows(self, pieces, writes):
        chosen = map(itertools.compress, pieces, writes)
        return [
            [t for p in replica for t in prefixes_of(self.encoders[p.seq])] for replica in chosen
        ]

    def _verify(self, bucket, pieces, outs):
        positions = np.asarray(self.batch.positions).reshape(len(pieces), -1)
        for number, replica in enumerate(pieces):
            depths = [len(token) - 1 for p in replica for token in p.tokens + p.drafts]
            np.testing.assert_array_equal(positions[number, : len(depths)], depths)
        for layer, role, source, shape in self._roles():
            for number, replica in enumerate(pieces):
                if role == "state":
                    got = jax.tree.leaves(outs[layer, role])
                    for array, (name, t) in zip(got, shape.tensors.items(), strict=True):
                        rows = [
                            _total(name, layer, prefixes_of(p.before), t.shape) for p in replica
                        ]
                        self._check(
                            array, number, bucket.num_seqs, rows, f"{name} of layer {layer}"
                        )
                    continue
                rows = [
                    self._expected(layer, role, source, shape, p.seq, token)
                    for p in replica
                    for token in p.tokens + p.drafts
                ]
                self._check(outs[layer, role], number, bucket.num_tokens, rows, f"{role} {layer}")

    def _check(self, array, replica, size, rows, what):
        got = np.asarray(array[replica * size : (replica + 1) * size], np.float64)
        expected = np.zeros_like(got)
        expected[: len(rows)] = np.reshape(rows, (-1, *got.shape[1:]))
        np.testing.assert_allclose(got, expected, self.tolerance, self.tolerance, False, what)

    def _expected(self, layer, role, source, shape, seq, token):
        shapes, kv_dtype = attention_shapes(shape), self.plan.kv_dtype
        context = prefixes_of(token if role == "attention" else self.encoders[seq])
        x = {name: features(name, source, context, dims) for name, dims in shapes.items()}
        own = {name: features(name, layer, [token], dims) for name, dims in shapes.items()}
        scales = [1.0, 1.0] if self.scales is None else [s[source] for s in self.scales]
        if isinstance(shape, MHA):
            k, v = through(x["k"], kv_dtype, scales[0]), through(x["v"], kv_dtype, scales[1])
        else:
            is_packed = shape.index_head_dim and shape.packed_rows and kv_dtype == "fp8_e4m3"
            rank = shape.kv_lora_rank
            k = through_nsa(x["k"], rank) if is_packed else through(x["k"], kv_dtype, scales[0])
            v = k[..., :rank]
        if role == "cross_attention":
            return dense_attention(own["q"], k, v, causal=False)[0]
        retention = self.plan.layers[source].retention
        mask = np.arange(len(k)) >= retention.first_needed(len(k) - 1)
        if "iq" in own:
            scores = np.where(mask, _scores(shape, kv_dtype, scales[0], x, own), -np.inf)
            # Of equal scores, the earlier key wins.
            ranks = np.argsort(np.argsort(-scores, kind="stable"))
            mask = np.broadcast_to(mask & (ranks < TOP_K), (NUM_HEADS, len(k)))
        return dense_attention(own["q"], k, v, mask=mask[None], **self.options)[0]


def _piece(seq, count, index, drafts=None, draft_parents=None):
    start = seq.num_computed
    prefixes = prefixes_of(seq.token_ids[: start + count].tolist())
    ids = [] if drafts is None else drafts[index]
    parents = range(-1, len(ids) - 1) if draft_parents is None else draft_parents[index]
    nodes = []
    for token, parent in zip(ids, parents, strict=True):
        nodes.append((*(prefixes[-1] if parent < 0 else nodes[parent]), token))
    return Piece(seq, prefixes[-1][:start], prefixes[start:], nodes)


def _total(name, layer, prefixes, shape):
    """Small whole numbers, so that the sum is exact in bf16 too."""
    return np.round(features(name, layer, prefixes, shape)).sum(axis=0)


def _state_inputs(name, layer, pieces, shape, bucket):
    added = np.zeros((len(pieces), *shape))
    drafts = np.full((len(pieces), bucket.num_drafts, *shape), np.nan)
    for i, piece in enumerate(pieces):
        added[i] = _total(name, layer, piece.tokens, shape)
        for j, draft in enumerate(piece.drafts):
            drafts[i, j] = _total(name, layer, prefixes_of(draft)[len(piece.before) :], shape)
    return added, drafts


def _scores(shape, kv_dtype, k_scale, x, own):
    if isinstance(shape, MHA):
        labels = through(x["label"], kv_dtype, k_scale)
        return np.einsum("hc,nhc->hn", own["iq"][0], labels.repeat(NUM_HEADS // labels.shape[1], 1))
    plain = "bf16" if kv_dtype.startswith("fp8") else kv_dtype
    keys = through_fp8_blocks(x["index_key"]) if shape.fp8_index else through(x["index_key"], plain)
    return own["weights"] @ np.maximum(own["iq"][0] @ keys.T, 0)


def small_plan(layers, *, max_encoder_len=0, **options):
    """A plan with few buckets: steps of up to 16 tokens and 4 sequences, in pages of 4."""
    defaults = {"kv_dtype": "float32", "page_size": 4, "max_total_tokens": 128}
    defaults |= {"max_running_requests": 4, "max_step_tokens": 16}
    spec = ModelSpec(tuple(layers), 64, max_encoder_len=max_encoder_len)
    return device.plan(spec, **defaults | options)
