"""Many decode steps in one jitted call give what the same steps give one at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax
from kvjax import MHA, InvalidArgumentError, LayerSpec, Retention, Role, SequenceError, StateTensor
from kvjax.testing import assert_in_place, poison
from tests.pallas.harness import strict_promotion
from tests.support.pool_model import jit_as_deployed

HEADS, VOCAB, STEPS = MHA(2, 8, 8), 23, 12
STATE = kvjax.RecurrentState(
    (StateTensor((16, 2), "float32", 0),), StateTensor((2, 8, 8), "float32", 0)
)
SPEC = kvjax.ModelSpec(
    (
        LayerSpec(HEADS, extra_roles=(Role("pooled", HEADS, tokens_per_row=2, input_dim=16),)),
        LayerSpec(HEADS, Retention("window", 5), state=STATE),
    ),
    context_len=40,
)
EMBEDDING = np.random.default_rng(0).normal(size=(VOCAB, 2, 8)).astype(np.float32)
PROMPTS = [[3, 1, 4, 1, 5, 9, 2], [2, 7], list(range(17)) * 2]


def model(cache, batch):
    """The next tokens, and each token's last hidden state."""

    def pool(inputs, positions):
        return (inputs.mean(1).reshape(-1, 2, 8),) * 2

    x = jnp.asarray(EMBEDDING)[batch.token_ids]
    cache = kvjax.compress(x.reshape(len(x), -1), pool, cache, 0, batch, role="pooled")
    cache = cache.write(0, batch, x, x)
    x += kvjax.attend(x, cache, 0, batch, role=("attention", "pooled"))
    cache = cache.write(1, batch, x, x)
    y = kvjax.attend(x, cache, 1, batch)
    y, cache = kvjax.causal_conv(y.reshape(len(x), -1), jnp.ones((16, 3)), cache, 1, batch)
    y, gate = y.reshape(x.shape), jnp.full(x.shape[:2], 0.5)
    y, cache = kvjax.gated_delta(x, x, y, -gate, gate, cache, 1, batch)
    last = y[batch.last_token_indices]
    return cache, jnp.einsum("bhd,vhd->bv", last, EMBEDDING[::-1]).argmax(1), y


@jax.jit
def one_step(cache, inputs):
    return model(*cache.begin(inputs))


@jax.jit
def scanned(cache, inputs, limits):
    """It turns more often than any sequence may. One stops on reaching its length in `limits`."""

    def turn(carry, _):
        cache, batch = carry
        cache, tokens, y = model(cache, batch)
        stop = batch.seq_lens >= limits
        return (cache, kvjax.advance(cache, batch, tokens, stop=stop)), y

    (cache, batch), hidden = jax.lax.scan(turn, cache.begin(inputs), length=STEPS + 2)
    return cache, batch.sampled, hidden


def until_done(cache, inputs):
    def turn(carry):
        cache, tokens, _ = model(*carry)
        return cache, kvjax.advance(cache, carry[1], tokens)

    cache, batch = jax.lax.while_loop(lambda c: c[1].running.any(), turn, cache.begin(inputs))
    return cache, batch.sampled


def make_plan(**options):
    sizes = {"max_total_tokens": 256, "max_running_requests": 4, "max_decode_steps": STEPS}
    return kvjax.plan(SPEC, page_size=4, kv_dtype="float32", **sizes | options)


class Server:
    def __init__(self, **options):
        plan = make_plan(**options)
        self.cache, self.manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
        self.seqs = [self.manager.admit(prompt) for prompt in PROMPTS]
        self.step(self.seqs, list(map(len, PROMPTS)))

    def step(self, seqs, counts=1):
        self.cache = poison(self.cache, self.manager)
        step = self.manager.prepare(seqs, counts)
        self.cache, tokens, hidden = one_step(self.cache, step.inputs)
        self.manager.commit(step)
        self.manager.append(seqs, np.asarray(tokens)[: len(seqs)])
        return np.asarray(hidden)


def test_sequences_stop_early_at_their_budget_and_at_the_contexts_end():
    looped, single = Server(), Server()
    for server in (looped, single):
        server.seqs.append(*server.manager.fork(server.seqs[0]))
    cache = poison(looped.cache, looped.manager)
    step = looped.manager.prepare_loop(looped.seqs, [STEPS, STEPS, STEPS, 9])
    with strict_promotion():
        looped.cache, sampled, hidden = scanned(cache, step.inputs, np.int32([10, 99, 99, 99]))
    looped.manager.commit(step, sampled=sampled)
    looped.manager.audit()
    for i, (seq, num_steps) in enumerate(zip(single.seqs, [3, STEPS, 6, 9], strict=True)):
        expected = [single.step([seq])[0] for _ in range(num_steps)]
        np.testing.assert_allclose(hidden[:num_steps, i], expected, atol=1e-5)
        assert not np.asarray(hidden[num_steps:, i]).any()
        assert looped.seqs[i].token_ids.tolist() == seq.token_ids.tolist()
    # Each state is that of its sequence's own last step.
    after = [server.step([server.seqs[i] for i in (0, 1, 3)]) for server in (looped, single)]
    np.testing.assert_allclose(*after, atol=1e-5)
    assert (
        looped.manager.stats().groups["full"].pinned == single.manager.stats().groups["full"].pinned
    )


def test_replicas_loop_together_beside_an_idle_one():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((2, 2), ("dp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    plan, single = make_plan(tp=2, dp=2), Server()
    managers = [kvjax.CacheManager(plan) for _ in range(2)]
    seq, same = managers[1].admit([5]), single.manager.admit([5])
    steps = [managers[0].prepare_loop([], []), managers[1].prepare_loop([seq], 7)]
    cache = kvjax.KVCache.create(plan, mesh=mesh)
    _, sampled = jax.jit(until_done)(cache, kvjax.stack_inputs(steps))
    for manager, step, own in zip(managers, steps, np.split(np.asarray(sampled), 2), strict=True):
        manager.commit(step, sampled=own)
    for _ in range(7):
        single.step([same])
    assert seq.token_ids.tolist() == same.token_ids.tolist()
    with pytest.raises(InvalidArgumentError, match="all must"):
        kvjax.stack_inputs([managers[0].prepare([], []), managers[1].prepare_loop([seq], 1)])


def test_a_loop_copies_no_pool():
    plan = make_plan(max_total_tokens=1 << 20, max_mamba_cache_size=1 << 16)
    bucket = next(b for b in plan.buckets if b.kind == "loop" and b.num_seqs == 4)
    cache = jax.eval_shape(functools.partial(kvjax.KVCache.create, plan))
    assert_in_place(jit_as_deployed(until_done), cache, kvjax.StepInputs.empty(bucket))


def test_forks_share_their_prefix_in_a_loop():
    spec = kvjax.ModelSpec.dense(num_layers=1, num_kv_heads=1, head_dim=8, context_len=4096)
    plan = kvjax.plan(spec, max_total_tokens=9000, max_decode_steps=4, platform="gpu")
    manager = kvjax.CacheManager(plan)
    manager.commit(manager.prepare([seq := manager.admit(range(2001))], 2000))
    step = manager.prepare_loop([seq, *manager.fork(seq, 7)], 4)
    assert step.bucket.kind == "shared_loop"
    assert step.inputs.unpack().shared[0].tolist() == [2000] * 8


def test_misuse_is_refused_and_changes_nothing():
    server = Server()
    manager, seqs, unstarted = server.manager, server.seqs[:2], server.manager.admit([8, 8])
    with pytest.raises(SequenceError, match="finish its prefill"):
        manager.prepare_loop([unstarted], 2)
    for num_steps in (0, STEPS + 1, [1, 0]):
        with pytest.raises(InvalidArgumentError, match=f"max_decode_steps={STEPS}"):
            manager.prepare_loop(seqs, num_steps)
    step = manager.prepare(seqs, 1)
    with pytest.raises(InvalidArgumentError, match="needs a step from"):
        kvjax.advance(*server.cache.begin(step.inputs), np.zeros(4, np.int32))
    with pytest.raises(InvalidArgumentError, match="Use append"):
        manager.commit(step, sampled=np.zeros((2, 1), np.int32))

    step = manager.prepare_loop(seqs, 2)
    before = manager.fingerprint()
    with pytest.raises(SequenceError, match="Commit the loop"):
        manager.append(seqs, [1, 1])
    with pytest.raises(InvalidArgumentError, match="This step is a loop"):
        manager.commit(step)
    for row in ([-1, -1, -1], [1, 1, 1], [1, -2, -1], [-1, 1, -1]):
        with pytest.raises(InvalidArgumentError, match=r"sampled\[1\] must start with 1 to 2 ids"):
            manager.commit(step, sampled=np.int32([[1, -1, -1], row]))
    assert manager.fingerprint() == before
