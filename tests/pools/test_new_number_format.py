"""A number format that kvjax does not know, written here in one place, works everywhere."""

import dataclasses
import functools
import pickle

import jax
import numpy as np
import pytest

import kvjax
from kvjax import MHA, MLA, InvalidArgumentError, LayerSpec, ModelSpec
from kvjax.planning.number_formats.base import NumberFormat, RowPart
from kvjax.planning.report import itemize
from kvjax.testing import assert_in_place, dense_attention, poison
from tests.support.pool_model import jit_as_deployed


@dataclasses.dataclass(frozen=True)
class Int8(NumberFormat):
    """Whole numbers up to 127, and a float32 step for each row in a buffer of its own."""

    name = "int8"

    def parts(self, width):
        return RowPart(width, "int8"), RowPart(1, "float32", "_scale")

    def encode(self, xp, rows):
        rows = xp.cast(rows, "float32")
        step = xp.clip(xp.amax(xp.abs(rows), -1)[..., None], 1e-6, None) * 2**-6
        return xp.cast(xp.round(rows / step), "int8"), step

    def decode(self, xp, parts, width):
        return xp.cast(parts[0], "float32") * parts[1]


@dataclasses.dataclass(frozen=True)
class Int8InSections(Int8):
    """The same in one buffer, whose pages end with their rows' steps, and with a layer's scale."""

    name = "int8_in_sections"
    has_layer_scale = True

    def parts(self, width):
        return (RowPart(width + 4, "uint8", sections=(width, 4)),)

    def encode(self, xp, rows):
        return [xp.concatenate([xp.view(x, "uint8") for x in super().encode(xp, rows)], -1)]

    def decode(self, xp, parts, width):
        values, step = parts[0][..., :width], parts[0][..., width:]
        return super().decode(xp, [xp.view(values, "int8"), xp.view(step, "float32")], width)


def rounded(rows):
    """What is left of rows in these formats, by NumPy alone."""
    step = np.abs(rows).max(-1, keepdims=True) / 64
    return np.round(rows / step) * step


HEADS, LATENT, PROMPT = MHA(2, 16, 8), MLA(8, 8), list(range(100, 111))
RNG = np.random.default_rng(0)
Q, K, V = (RNG.normal(size=(11, *row)).astype("f4") for row in ((4, 16), (2, 16), (2, 8)))
EAGER = {"load_threshold": 1, "prefetch_threshold": 1, "prefetch_policy": "wait_complete"}


def make_plan(number, shape=HEADS, **options):
    spec = ModelSpec((LayerSpec(shape),) * 2, 32, name="toy")
    sizes = {"page_size": 4, "max_total_tokens": 32, "max_running_requests": 2}
    return kvjax.plan(spec, kv_dtype=number, **sizes | options)


def forward(cache, inputs, q, *kv):
    cache, batch = cache.begin(inputs)
    cache = cache.write(1, batch, *kv)
    return cache, kvjax.attend(q, cache, 1, batch, scale=0.25)


run_forward = jax.jit(forward, donate_argnums=0)


def prefill(manager, cache, seq, *kv):
    """Compute what is left of the prompt. Gives the cache, and attention for those tokens."""
    first, cache = seq.num_computed, poison(cache, manager)
    step = manager.prepare([seq], len(PROMPT) - first)
    rows = [np.resize(x[first:], (step.bucket.num_tokens, *x.shape[1:])) for x in (Q, *kv)]
    cache, out = run_forward(cache, step.inputs, *rows)
    manager.commit(step)
    return cache, np.asarray(out)[: len(PROMPT) - first]


def test_it_is_planned_to_the_byte():
    plan = make_plan(Int8())
    assert (plan.kv_dtype, plan.bytes_per_token) == ("int8", 2 * 2 * (16 + 4 + 8 + 4))
    assert [buffer.name for buffer in plan.pools[0].buffers] == ["k", "v", "k_scale", "v_scale"]
    assert sum(x.nbytes for x in jax.tree.leaves(kvjax.KVCache.create(plan))) == plan.total_bytes
    assert {item.name: item.num_bytes for item in itemize(plan)}["scales"] == 32 * 2 * 2 * 8
    assert pickle.loads(pickle.dumps(plan)) == plan != make_plan(Int8InSections())


@pytest.mark.parametrize(
    ("number", "shape", "platform"),
    [(Int8(), HEADS, "cpu"), (Int8(), LATENT, "tpu-v6e"), (Int8InSections(), HEADS, "cpu")],
    ids=["heads", "latent on tpu", "sections"],
)
def test_a_step_attends_to_it_cold_and_from_a_store(number, shape, platform, tmp_path):
    plan = make_plan(number, shape, platform=platform)
    kv = (K, V) if shape is HEADS else (K[:, :1],)
    k, v = rounded(kv[0]), rounded(V) if shape is HEADS else rounded(kv[0])[..., :8]
    expected = dense_attention(Q, k, v, lens=[11], scale=0.25)
    assert np.abs(expected - dense_attention(Q, kv[0], v, lens=[11], scale=0.25)).max() > 1e-3

    for num_cached in (0, 8):
        cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan, weight_version="1")
        if number.has_layer_scale:
            cache = cache.with_scales([1, 4], [1, 0.5])
        with kvjax.Tiers(manager, cache, storage=tmp_path, **EAGER) as tiers:
            seq = manager.admit(PROMPT)
            cache = tiers.sync(cache, wait=True)
            assert seq.num_cached == num_cached
            cache, out = prefill(manager, cache, seq, *kv)
            tiers.flush(cache)
        np.testing.assert_allclose(out, expected[num_cached:], atol=1e-5)


def test_writing_it_copies_no_pool():
    plan = make_plan(Int8InSections())
    inputs = kvjax.StepInputs.empty(plan.buckets[-1])
    rows = [np.resize(x, (inputs.bucket.num_tokens, *x.shape[1:])) for x in (Q, K, V)]
    assert_in_place(jit_as_deployed(forward), kvjax.KVCache.create(plan), inputs, *rows)


@pytest.mark.parametrize("number", [Int8(), Int8InSections()], ids=["buffers", "sections"])
def test_torch_reads_what_jax_wrote_and_jax_what_torch_wrote(number):
    torch = pytest.importorskip("torch")
    from kvjax.torch_compat import Lease, SGLangPool

    plan, slots = make_plan(number), np.arange(4, 15)
    cache = kvjax.KVCache.create(plan)
    cache = cache.with_scales([2, 4], [0.5, 8]) if number.has_layer_scale else cache
    cache = cache.with_buffers(0, cache.pools[0].set_kv_buffer(1, slots, K, V).buffers)
    with Lease(cache) as lease:
        on = functools.partial(torch.tensor, device=lease.views.device)
        keys = SGLangPool(lease.views).get_key_buffer(1)[on(slots)].cpu()
        lease.views.write(0, on(slots), k=on(K), v=on(V))
    np.testing.assert_allclose(keys, rounded(K), rtol=1e-6)
    np.testing.assert_allclose(lease.cache.pools[0].read(0, slots)[1], rounded(V), rtol=1e-6)


def test_a_format_cannot_take_the_name_of_one_of_kvjax():
    with pytest.raises(InvalidArgumentError, match="another name"):
        make_plan(type("Impostor", (Int8,), {"name": "fp4"})())


def test_an_encoder_that_disagrees_with_its_parts_is_refused():
    with pytest.raises(InvalidArgumentError, match="suffix of its own"):
        make_plan(type("Wrong", (Int8,), {"parts": lambda _, n: (RowPart(n, "int8"),) * 2})())
    parts = RowPart(16, "uint8"), RowPart(1, "float32", "_scale")
    cache = kvjax.KVCache.create(make_plan(type("Wrong", (Int8,), {"parts": lambda *_: parts})()))
    with pytest.raises(InvalidArgumentError, match=r"encodes 'k' as int8\[11, 2, 16\]"):
        cache.pools[0].set_kv_buffer(0, np.arange(11), K, V)
