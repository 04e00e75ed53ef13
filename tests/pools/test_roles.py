"""A layer that keeps more than keys and values, a state and an encoder's output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax
from kvjax import (
    MHA,
    MLA,
    InvalidArgumentError,
    LayerSpec,
    LayerState,
    ModelSpec,
    RecurrentState,
    Retention,
    Role,
    StateTensor,
)
from kvjax.testing import dense_attention, poison, tiny_step
from tests.support.pool_formats import through

HEADS, TOTAL = MHA(2, 16, 16), RecurrentState((), StateTensor((16,), "float32"))
LAYER = LayerSpec(
    HEADS,
    Retention("window", 3),
    state=TOTAL,
    extra_roles=(
        Role("twin", HEADS, Retention("window", 3)),
        Role("far", MLA(8, 8), kv_dtype="fp4"),
        Role("squares", TOTAL),
    ),
)
PROMPT = list(range(100, 111))
Q, X = np.random.default_rng(0).normal(size=(2, 2, 11, 2, 16)).astype(np.float32)
"""By layer and token."""
EAGER = {"load_threshold": 1, "prefetch_threshold": 1, "prefetch_policy": "wait_complete"}


def make_plan(layer=LAYER, **options):
    sizes = {"page_size": 4, "max_total_tokens": 64, "max_running_requests": 2}
    spec = ModelSpec((layer, layer), 32, name="roles")
    return kvjax.plan(spec, kv_dtype="float32", **sizes | options)


@jax.jit
def forward(cache, inputs, q, x):
    cache, batch = cache.begin(inputs)

    def layer(cache, args):
        index, q, x = args
        out = {}
        for role, kv in (("attention", (x, -x)), ("twin", (-x, 2 * x)), ("far", (x[:, :1],))):
            cache = cache.write(index, batch, *kv, role=role, group=0)
            out[role] = kvjax.attend(q, cache, index, batch, scale=0.25, role=role, group=0)
        for role, terms in (("state", x[:, 0]), ("squares", x[:, 0] ** 2)):
            added = jnp.where(batch.seq_indices[:, None] == 0, terms, 0).sum(0)
            out[role] = cache.read_state(index, batch, role=role).temporal + added
            cache = cache.write_state(index, batch, LayerState((), out[role]), role=role)
        return cache, out

    return jax.lax.scan(layer, cache, (jnp.arange(2), q, x))


def run_and_check(manager, cache, seq, end):
    first, cache = seq.num_computed, poison(cache, manager)
    step = manager.prepare([seq], end - first)
    padding = [(0, 0), (0, step.bucket.num_tokens - (end - first)), (0, 0), (0, 0)]
    cache, out = forward(cache, step.inputs, *(np.pad(a[:, first:end], padding) for a in (Q, X)))
    manager.commit(step)
    for layer, (q, x) in enumerate(zip(Q[:, :end], X[:, :end], strict=True)):
        far, options = through(x[:, :1], "fp4"), {"lens": [end], "scale": 0.25}
        for role, expected in {
            "attention": dense_attention(q, x, -x, window=3, **options),
            "twin": dense_attention(q, -x, 2 * x, window=3, **options),
            "far": dense_attention(q, far, far[..., :8], **options),
        }.items():
            got = out[role][layer, : end - first]
            np.testing.assert_allclose(got, expected[first:], atol=1e-5, err_msg=role)
        np.testing.assert_allclose(out["state"][layer, 0], x[:, 0].sum(0), atol=1e-5)
        np.testing.assert_allclose(out["squares"][layer, 0], (x[:, 0] ** 2).sum(0), atol=1e-5)
    return cache


def test_every_role_is_planned_to_the_byte_and_alike_ones_share_a_group():
    plan = make_plan()
    assert [(group.name, group.layers) for group in plan.groups] == [
        ("full", (0, 1)),
        ("window", (0, 0, 1, 1)),
        ("state", (0, 0, 1, 1)),
    ]
    assert plan.bytes_per_token == 2 * (2 * 2 * 32 * 4 + 8 + 1)
    assert plan.state_bytes_per_request == 2 * 2 * 16 * 4
    assert sum(x.nbytes for x in jax.tree.leaves(kvjax.KVCache.create(plan))) == plan.total_bytes


def test_each_role_keeps_its_own_data_in_chunks_after_a_hit_and_from_a_store(tmp_path):
    plan = make_plan()
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan, weight_version="1")
    with kvjax.Tiers(manager, cache, storage=tmp_path, **EAGER) as tiers:
        seq = manager.admit(PROMPT)
        for end in (3, 8):
            cache = run_and_check(manager, cache, seq, end)
        manager.release(seq)
        cache = tiers.flush(cache)
        seq = manager.admit(PROMPT)
        assert seq.num_cached == 8
        tiers.flush(run_and_check(manager, cache, seq, 11))

    def from_the_store(plan):
        cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan, weight_version="1")
        with kvjax.Tiers(manager, cache, storage=tmp_path, **EAGER) as tiers:
            seq = manager.admit(PROMPT)
            return manager, tiers.sync(cache, wait=True), seq

    manager, cache, seq = from_the_store(plan)
    assert seq.num_cached == 8
    run_and_check(manager, cache, seq, 11)

    # The same pools under other names mean something else.
    renamed = (*LAYER.extra_roles[:2], Role("cubes", TOTAL))
    other = LayerSpec(HEADS, LAYER.retention, TOTAL, extra_roles=renamed)
    assert from_the_store(make_plan(other))[2].num_cached == 0


def test_torch_sees_each_role():
    torch = pytest.importorskip("torch")
    from kvjax.torch_compat import Lease, vllm_kv_caches

    plan = make_plan()
    manager = kvjax.CacheManager(plan)
    seq = manager.admit(PROMPT)
    cache = run_and_check(manager, kvjax.KVCache.create(plan), seq, 3)
    step = manager.prepare([seq], 1)
    with Lease(cache) as lease:
        views, x = lease.views, torch.tensor(X[1, :4], device=lease.views.device)
        batch = views.begin(step)
        views.write(1, batch.slot_mapping["window"], role="twin", k=x[3:], v=x[3:])
        slots = batch.slot_mapping["window"] + torch.arange(-1, 1, device=views.device)
        assert torch.equal(views.read(1, slots, "k", role="twin"), torch.stack([-x[2], x[3]]))
        written, unwritten = views.read(1, slots, "k")
        assert torch.equal(written, x[2])
        assert unwritten.isnan().all()
        squares = views.pages(1, "temporal", role="squares")[batch.state_slots["state"]]
        assert torch.allclose(squares[0], (x[:3, 0] ** 2).sum(0))
        shapes = [each.shape[1:] for each in vllm_kv_caches(views, {"far": (1, "far")})["far"]]
        assert shapes == [(4, 8), (4, 1)]
        with pytest.raises(InvalidArgumentError, match="holds state"):
            views.write(1, slots, role="squares", temporal=x[:2, 0])


def test_the_bridge_refuses_a_role_that_the_model_does_not_write():
    transformers = pytest.importorskip("transformers")
    from kvjax.torch_compat import TorchKVCache, TransformersBridge

    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    plan = make_plan(LayerSpec(HEADS, extra_roles=(Role("twin", HEADS),)))
    with pytest.raises(InvalidArgumentError, match=r"2 full\+twin"):
        TransformersBridge(model, TorchKVCache.create(plan), kvjax.CacheManager(plan))


def test_a_layer_attends_to_two_encoder_outputs_of_its_own():
    second = Role("second", HEADS, Retention("encoder"))
    layer = LayerSpec(HEADS, cross_attention=HEADS, extra_roles=(second,))
    spec = ModelSpec((layer,), 32, max_encoder_len=5)
    cache, batch, *_ = tiny_step([3], spec)
    q, (one, two) = np.resize(Q[0], (len(batch.positions), 2, 16)), X[:, :5]
    cache = cache.write_cross(0, batch, one, one).write_cross(0, batch, two, two, role="second")
    for options, x in (({"cross": True}, one), ({"role": "second"}, two)):
        weights = jax.nn.softmax(np.einsum("thd,nhd->thn", q[:3], x) / 4)
        out = kvjax.attend(q, cache, 0, batch, **options)[:3]
        np.testing.assert_allclose(out, np.einsum("thn,nhd->thd", weights, x), atol=1e-5)


def test_a_call_for_the_wrong_role_is_refused():
    cache, batch, *_ = tiny_step([3], ModelSpec((LAYER,), 32))
    x = np.zeros((len(batch.positions), 2, 16), np.float32)
    for message, call in {
        r"no role 'near'.*'twin'": lambda: cache.write(0, batch, x, x, role="near"),
        "'squares' of layer 0 holds recurrent": lambda: cache.write(0, batch, x, role="squares"),
        "use read_state": lambda: kvjax.attend(x, cache, 0, batch, role="squares"),
        "'twin' of layer 0 holds the sequence's": lambda: cache.read_state(0, batch, role="twin"),
        "use write and": lambda: cache.write_cross(0, batch, x, x, role="twin"),
        "leave out v": lambda: cache.write(0, batch, x[:, :1], x, role="far"),
        "not both": lambda: kvjax.attend(x, cache, 0, batch, cross=True, role="twin"),
        "role must be": lambda: cache.write(0, batch, x, x, role=["twin"]),
    }.items():
        with pytest.raises(InvalidArgumentError, match=message):
            call()


BAD_ROLES = {
    "'state' is taken": lambda: LayerSpec(extra_roles=(Role("state", TOTAL),)),
    "'a' is taken": lambda: LayerSpec(extra_roles=(Role("a", HEADS), Role("a", TOTAL))),
    "tuple of Role": lambda: LayerSpec(extra_roles=(HEADS,)),
    "name is a string": lambda: Role(HEADS, HEADS),
    "takes a format": lambda: Role("a", Retention()),
    "nothing else": lambda: Role("a", HEADS, Retention("state")),
    "has the retention": lambda: Role("a", TOTAL, Retention("window", 2)),
    "kv_dtype must be": lambda: Role("a", HEADS, kv_dtype="int3"),
    "max_encoder_len": lambda: ModelSpec(
        (LayerSpec(extra_roles=[Role("a", HEADS, Retention("encoder"))]),), 8
    ),
}


@pytest.mark.parametrize("message", BAD_ROLES)
def test_impossible_roles(message):
    with pytest.raises(InvalidArgumentError, match=message):
        BAD_ROLES[message]()
