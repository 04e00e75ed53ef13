"""`causal_conv`, `gated_delta` and `ssd` against float64 references, with NaN in all padding."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import kvjax
from kvjax.pallas.recurrent.linear import xla
from kvjax.testing import assert_in_place
from tests.support.recurrences import LAYER, VOCAB, Bench, Conv, Delta, Ssd

CASES = {
    "conv": Conv(),
    "conv-inputs-first": Conv(width=5, channels_first=False, bias=False, activation=None),
    "conv-square-bf16": Conv(3, channels_first=False, dtype="bfloat16", state_dtype="bf16"),
    "conv-two-taps": Conv(width=2),
    "delta": Delta(),
    "delta-strong-decay": Delta(strong_decay=True, normalize=False, scale=0.7),
    "delta-alike-keys": Delta(key_heads=4, alike_keys=True),
    "delta-bf16": Delta(dtype="bfloat16", state_dtype="bf16"),
    "kda": Delta(per_channel=True),
    "kda-strong-decay": Delta(key_heads=4, per_channel=True, strong_decay=True),
    "ssd": Ssd(),
    "ssd-strong-decay": Ssd(key_heads=1, strong_decay=True, skip=False),
}
EACH_OP = pytest.mark.parametrize("name", ["conv", "kda", "ssd"])


def admit(bench, *lengths):
    rng = np.random.default_rng(lengths)
    return [bench.manager.admit(rng.integers(0, VOCAB, length)) for length in lengths]


def decode(bench, seqs, **drafts):
    bench.manager.append(seqs, [7 + i for i in range(len(seqs))])
    return bench.run(seqs, [1] * len(seqs), **drafts)


@pytest.mark.parametrize("name", CASES)
def test_ragged_prefill_then_mixed_steps_then_decode(name):
    bench = Bench(CASES[name], max_step_tokens=400)
    seqs = admit(bench, 2, 66, 130, 4, 455, 5)
    bench.run(seqs, [1, 64, 129, 2, 193, 3])  # Ten chunks, so the fifth sequence spans two turns.
    drafts = [[3, 4, 5], [6], [], [], [8, 9], [1, 2, 3]]
    bench.run(seqs, [1, 2, 1, 2, 262, 2], drafts, accepted=[2, 0, 0, 0, 2, 3])
    for _ in range(2):
        assert decode(bench, seqs[::-1][:5]).bucket.is_decode


@EACH_OP
def test_hits_forks_and_trees_of_drafts(name, monkeypatch):
    monkeypatch.setattr(xla, "BYTES_AT_ONCE", 1200)  # As at real sizes, the states take turns.
    bench = Bench(CASES[name], max_step_tokens=16, max_running_requests=5)
    manager, (first,) = bench.manager, admit(bench, 12)
    bench.run([first], [12])
    prompt = first.token_ids.tolist()
    hits = [manager.admit(prompt + tail) for tail in ([1], [2, 3, 4])]
    assert [seq.num_cached for seq in hits] == [12, 12]
    bench.run(hits, [1, 3])

    # The last of the forks overwrites the state that the others start from.
    seqs = [hits[0], *manager.fork(hits[0], 2)]
    for seq, tail in zip(seqs, ([5, 6, 7], [8, 9], [10]), strict=True):
        manager.extend(seq, tail)
    sources, targets = bench.run(seqs, [3, 2, 1]).inputs.unpack().state_slots[-1, :, :3]
    assert sources.tolist() == [targets[2]] * 3

    trees = {
        "drafts": [[1, 2, 3], [4, 5], [6, 7, 8]],
        "parents": [[-1, -1, 0], [-1, 0], [-1, 0, 0]],
    }
    assert decode(bench, seqs, **trees, accepted=[[0, 2], [], [0, 1]]).bucket.has_trees
    decode(bench, seqs)


@pytest.mark.parametrize("name", ["conv", "delta"])
def test_the_layout_of_a_tpu(name):
    bench = Bench(CASES[name], platform="tpu-v6e", max_step_tokens=16, backend="xla")
    assert bench.cache.pools[-1].layout.buffers[-1].content_shape
    seqs = admit(bench, 7, 3)
    bench.run(seqs, [6, 1])
    bench.run(seqs, [1, 2], [[1, 2], [3]], accepted=[1, 1])


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
@pytest.mark.parametrize(
    ("op", "kind"),
    [
        (Conv(), AxisType.Auto),
        (Conv(channels_first=False), AxisType.Explicit),
        (Delta(key_heads=4, heads=8), AxisType.Auto),
        (Delta(shard_axis=None), AxisType.Auto),
        (Ssd(key_heads=2), AxisType.Explicit),
    ],
)
def test_heads_split_over_devices_beside_an_idle_replica(op, kind):
    mesh = jax.make_mesh((2, 4), ("dp", "tp"), (kind,) * 2)
    bench = Bench(op, mesh=mesh, tp=4, dp=2, max_running_requests=12, max_step_tokens=16)
    seqs = admit(bench, 7, 3)
    bench.run(seqs, [6, 1])
    bench.run(seqs, [1, 2], [[1, 2], [3]], accepted=[1, 1])
    bench.manager.append(seqs, [1, 2])
    bench.run(seqs, [1, 1], [[5], []], accepted=[0, 0])


@EACH_OP
@pytest.mark.parametrize("kind", ["decode", "tree"])
def test_no_step_copies_the_pool(name, kind):
    bench = Bench(CASES[name], max_step_tokens=128)
    bucket = [bucket for bucket in bench.plan.buckets if bucket.kind == kind][-1]
    assert_in_place(bench.forward, bench.cache, kvjax.StepInputs.empty(bucket))


@EACH_OP
def test_traced_layers_in_and_outside_the_group(name):
    bench = Bench(CASES[name], max_step_tokens=16)
    (seq,) = admit(bench, 1)
    cache, batch = jax.jit(kvjax.KVCache.begin)(bench.cache, bench.manager.prepare([seq], 1).inputs)
    run = jax.jit(lambda layer: bench.op.apply(*bench.arguments(batch), cache, layer, batch))
    out, _ = run(LAYER)
    np.testing.assert_allclose(out[0], bench.expected(seq.token_ids.tolist())[1], atol=1e-5)
    out, after = run(0)
    assert np.isnan(out[0]).all()
    assert not any(np.any(buffer) for buffer in after.pools[-1].buffers)


@EACH_OP
def test_a_cache_that_missed_a_step_gives_nan(name):
    bench = Bench(CASES[name], max_step_tokens=16)
    seqs = admit(bench, 2)
    bench.manager.commit(bench.manager.prepare(seqs, 1))
    out, _ = jax.jit(bench.forward)(bench.cache, bench.manager.prepare(seqs, 1).inputs)
    assert np.isnan(out[0]).all()


def attempt(op, call):
    """Trace `call(arrays, (cache, layer, batch))` with arguments that suit `op`."""
    bench = Bench(op, max_step_tokens=16)

    def step(cache, inputs):
        cache, batch = cache.begin(inputs)
        return call(bench.arguments(batch), (cache, LAYER, batch))

    jax.eval_shape(step, bench.cache, bench.manager.prepare(admit(bench, 3), 3).inputs)


def changing(op, position, change, **options):
    def call(arrays, site):
        arrays = [change(x) if i == position else x for i, x in enumerate(arrays)]
        return op.apply(*arrays, *site, **options)

    return op, call


def conv_with(**options):
    return Conv(), lambda arrays, site: kvjax.causal_conv(*arrays[:2], *site, **options)


@pytest.mark.parametrize(
    ("op", "call", "message"),
    [
        (*changing(Conv(), 0, lambda x: x[1:]), "x must have shape [16, any], not [15, 8]"),
        (*changing(Conv(), 0, lambda x: x.astype(int)), "x must hold floating-point"),
        (*changing(Conv(), 1, lambda w: w.T), "weight must have shape [8, any]"),
        (*changing(Conv(), 1, lambda w: w[:, 1:]), "2 inputs, split by channel if at all; layer 2"),
        (*changing(Conv(), 2, lambda b: b[1:]), "bias must have shape [8]"),
        (*conv_with(), "has 2 convolutions"),
        (*conv_with(index=2), "index must be"),
        (*conv_with(index=1, activation="relu"), "activation must be"),
        (*conv_with(index=1, backend="cuda"), "backend must be"),
        (*changing(Delta(), 0, lambda q: q[:, :1]), "q must have shape [16, 2, 8]"),
        (*changing(Delta(), 2, lambda v: v[..., 1:]), "[4, 5, 8]; layer 2 keeps a temporal of"),
        (*changing(Delta(), 3, lambda g: g[..., None]), "g must have shape [16, 4, 8]"),
        (*changing(Delta(), 4, lambda beta: beta[:, :2]), "beta must have shape [16, 4]"),
        (*changing(Delta(scale=np.nan), 0, lambda q: q), "scale must be a finite"),
        (*changing(Delta(key_heads=3), 0, lambda q: q), "The 3 heads of k do not divide the 4"),
        (*changing(Delta(shard_axis=1), 0, lambda q: q), "splits a state by head"),
        (*changing(Delta(), 0, lambda q: q, backend="gpu"), "'gpu' back end cannot run"),
        (*changing(Ssd(), 1, lambda dt: dt[0]), "dt must have shape [16, 4]"),
        (*changing(Ssd(), 4, lambda a: a[:2]), "a must have shape [4]"),
        (*changing(Ssd(), 5, lambda d: d[:2]), "d must have shape [4]"),
        (Conv(), lambda a, site: kvjax.ssd(*[a[0]] * 5, *site), "a state with a 'temporal' of 3"),
        (Ssd(), lambda a, site: kvjax.causal_conv(*a[:2], *site), "has no convolution"),
        (Ssd(), lambda a, s: Ssd().apply(*a, s[0], 0, s[2]), "Layer 0 stores no recurrent state"),
        (Ssd(), lambda a, s: Ssd().apply(*a, s[0], 0, s[2], role="attention"), "use write and"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(op, call, message):
    with pytest.raises(kvjax.KVJaxError, match=re.escape(message)):
        attempt(op, call)


def test_derivatives_are_refused():
    def call(arrays, site):
        return jax.grad(lambda q: Delta().apply(q, *arrays[1:], *site)[0].sum())(arrays[0])

    with pytest.raises(kvjax.UnsupportedError, match="no derivatives"):
        attempt(Delta(), call)
