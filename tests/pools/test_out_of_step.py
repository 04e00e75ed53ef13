"""A cache that has not run what its manager counts on gives NaN, and says why."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax
from kvjax import MHA, LayerSpec, ModelSpec, OutOfStepError, RecurrentState, StateTensor, testing
from kvjax.tiers import Handover

HEADS = LayerSpec(MHA(2, 8, 8))
COUNTER = LayerSpec(state=RecurrentState((StateTensor((1,), "float32"),), None))
OPTIONS = {"max_total_tokens": 64, "page_size": 4, "max_running_requests": 4, "kv_dtype": "float32"}
DENSE = kvjax.plan(ModelSpec((HEADS,), 32, "dense"), **OPTIONS)
HYBRID = kvjax.plan(ModelSpec((HEADS, COUNTER), 32), **OPTIONS)
EMBEDDING = np.random.default_rng(0).normal(size=(99, 2, 8)).astype(np.float32)


@jax.jit
def forward(cache, inputs):
    """Attention for each token, and for a hybrid how many tokens each state has taken in."""
    cache, batch = cache.begin(inputs)
    x, counts = jnp.asarray(EMBEDDING)[batch.token_ids], None
    cache = cache.write(0, batch, x, x)
    if len(cache.plan.routes) > 1:
        counts = cache.read_state(1, batch).conv[0] + batch.query_lens[:, None]
        cache = cache.write_state(1, batch, kvjax.LayerState((counts,)))
    return cache, kvjax.attend(x, cache, 0, batch), counts


class Server:
    def __init__(self, plan=DENSE):
        self.cache = kvjax.KVCache.create(plan)
        self.manager = kvjax.CacheManager(plan, weight_version="v1")

    def prepare(self, seq=None, first=0):
        """The next 4 tokens of `seq`, or of a new sequence."""
        return self.manager.prepare([seq or self.manager.admit(range(first, first + 20))], 4)

    def run(self, step):
        self.cache, out, self.counts = forward(self.cache, step.inputs)
        self.out = np.asarray(out)[: step.num_tokens]
        return step

    def serve(self, seq=None, first=0):
        self.manager.commit(step := self.run(self.prepare(seq, first)))
        return step.seqs[0]

    def assert_right(self, seq):
        x = EMBEDDING[seq.token_ids[: seq.num_computed]]
        np.testing.assert_allclose(self.out, testing.dense_attention(x[-4:], x, x), atol=1e-5)
        self.cache.check(self.manager)


def new_cache(server, seq):
    server.cache = kvjax.KVCache.create(server.cache.plan)


def not_rebound(server, seq):
    before = server.cache
    server.serve(seq)
    server.cache = before


def skipped(server, seq):
    server.manager.commit(server.prepare(seq))


def skipped_before_one_that_ran(server, seq):
    first, second = server.prepare(seq), server.run(server.prepare(first=50))
    server.manager.commit(second)
    server.manager.commit(first)


def skipped_long_ago(server, seq):
    skipped(server, seq)
    for _ in range(40):
        server.manager.cancel(server.prepare(seq))


def swapped(server, seq):
    steps = server.prepare(seq), server.prepare(first=50)
    for step in reversed(steps):
        server.manager.commit(server.run(step))


def replayed(server, seq):
    server.manager.commit(old := server.run(server.prepare(seq)))
    server.serve(seq)
    server.run(old)


def second_manager(server, seq):
    other = kvjax.CacheManager(server.cache.plan)
    server.run(other.prepare([other.admit(range(50, 54))], 4))
    assert np.isfinite(server.out).all()


SLIPS = {
    new_cache: "manager was not reset",
    not_rebound: "was not kept",
    skipped: "was skipped",
    skipped_before_one_that_ran: "was skipped",
    skipped_long_ago: "was skipped",
    swapped: "out of order",
    replayed: "out of order",
    second_manager: "second manager",
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_gives_nan_and_its_cause_until_the_manager_is_reset(slip):
    server = Server()
    slip(server, seq := server.serve())
    with pytest.raises(OutOfStepError, match=SLIPS[slip]):
        server.cache.check(server.manager)
    for each in (seq, None):
        server.serve(each, first=70)
        assert np.isnan(server.out).all()
    with pytest.raises(OutOfStepError, match=SLIPS[slip]):
        server.cache.check()
    with pytest.raises(OutOfStepError, match=SLIPS[slip]):
        server.cache.begin(kvjax.StepInputs.empty(DENSE.buckets[0]))
    server.manager.reset()
    server.assert_right(server.serve())


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
@pytest.mark.parametrize("slip", [new_cache, skipped, swapped, second_manager])
def test_nothing_leaves_a_cache_that_is_out_of_step(slip, write_policy, tmp_path):
    server = Server()
    manager = server.manager
    with kvjax.Tiers(manager, server.cache, storage=tmp_path, write_policy=write_policy) as tiers:
        handover = Handover(manager, server.cache)
        slip(server, seq := server.serve())
        for call in (tiers.sync, tiers.flush, functools.partial(handover.export, seq=seq)):
            with pytest.raises(OutOfStepError, match=SLIPS[slip]):
                call(server.cache)
        assert manager.stats().tiers.offloaded_pages == 0
    assert not list(tmp_path.rglob("*.kv"))


@pytest.mark.parametrize("source", ["storage", "handover"])
def test_pages_that_arrived_without_a_step_are_missed_in_a_new_cache(source, tmp_path):
    sender, server = Server(), Server()
    options = {"storage": tmp_path, "load_threshold": 1, "prefetch_threshold": 1}
    with kvjax.Tiers(sender.manager, sender.cache, **options) as tiers:
        sent = sender.serve()
        data = Handover(sender.manager, sender.cache).export(sender.cache, sent)
        tiers.flush(sender.cache)
    with kvjax.Tiers(server.manager, server.cache, **options) as tiers:
        seq = server.manager.admit(range(20))
        if source == "storage":
            loaded = tiers.sync(server.cache, wait=True)
        else:
            loaded = Handover(server.manager, server.cache).receive(server.cache, seq, data)
        loaded = tiers.flush(loaded)
    assert seq.num_computed == 4
    server.cache = kvjax.KVCache.create(DENSE)
    step = server.run(server.prepare(seq))
    assert np.isnan(server.out).all()
    server.cache = loaded
    server.manager.commit(server.run(step))
    server.assert_right(seq)


@pytest.mark.parametrize("again", ["run", "prepare", "cancel"])
def test_recurrent_state_never_advances_twice(again):
    server = Server(HYBRID)
    seq = server.manager.admit(range(20))
    server.manager.commit(server.run(server.manager.prepare([seq], 3)))
    step = server.run(server.prepare(seq))
    assert server.counts[0] == 7
    if again == "cancel":
        server.manager.cancel(step)
    server.run(step if again == "run" else server.prepare(seq))
    assert np.isnan(server.counts[0]).all()
    with pytest.raises(OutOfStepError, match="recurrent state twice"):
        server.cache.check()


@pytest.mark.parametrize("plan", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_all_that_the_rules_allow_stays_in_step(plan):
    server = Server(plan)
    manager, seq = server.manager, server.manager.admit(range(30))
    manager.commit(server.run(server.run(manager.prepare([seq], 3))))  # It starts from zeros.
    for _ in range(40):
        manager.cancel(server.prepare(seq))
    server.prepare(seq)
    server.serve(seq)
    server.cache = forward(server.cache, kvjax.StepInputs.empty(plan.buckets[0]))[0]
    manager.commit(manager.prepare([], []))
    manager.release(server.run(server.prepare(first=40)).seqs[0])
    first, dropped, last = server.prepare(seq), server.prepare(first=50), server.prepare(first=60)
    manager.cancel(dropped)
    server.run(first), server.run(last)
    manager.commit(last), manager.commit(first)
    server.assert_right(server.serve(seq))
    assert plan is DENSE or server.counts[0] == 15
    server.manager = kvjax.CacheManager(plan)
    server.assert_right(server.serve(first=7))


def test_a_step_that_moves_accepted_drafts_can_run_again():
    server = Server(kvjax.plan(DENSE.spec, num_draft_tokens=3, **OPTIONS))
    manager, seq = server.manager, server.manager.admit([1, 2])
    step = manager.prepare([seq], 2, drafts=[[3, 4, 5]], draft_parents=[[-1, -1, 1]])
    manager.commit(server.run(step), [[1, 2]])
    manager.extend(seq, [6, 7, 8, 9])
    manager.commit(server.run(server.run(server.prepare(seq))))
    server.assert_right(seq)


def test_step_numbers_wrap_around():
    server = Server()
    server.manager.step_log.number = 2**31 - 3
    seq = server.serve()
    for _ in range(3):
        server.assert_right(server.serve(seq))
    skipped(server, seq)
    with pytest.raises(OutOfStepError, match="was skipped"):
        server.cache.check(server.manager)


def test_layers_under_scan_give_nan_too():
    @jax.jit
    def scanned(cache, inputs):
        cache, batch = cache.begin(inputs)

        def layer(cache, index):
            cache = cache.write(index, batch, EMBEDDING[:16], EMBEDDING[:16])
            return cache, kvjax.attend(EMBEDDING[:16], cache, index, batch)

        return jax.lax.scan(layer, cache, jnp.arange(1))[1][0, :4]

    server = Server()
    step = server.prepare(server.serve())
    assert np.isfinite(scanned(server.cache, step.inputs)).all()
    assert np.isnan(scanned(kvjax.KVCache.create(DENSE), step.inputs)).all()


def test_a_batch_does_not_go_with_the_cache_from_before_begin():
    @jax.jit
    def forgetful(cache, inputs):
        _, batch = cache.begin(inputs)
        x = jnp.ones((16, 2, 8))
        return kvjax.attend(x, cache.write(0, batch, x, x), 0, batch)

    server = Server()
    step = server.prepare(server.serve())
    assert np.isnan(forgetful(server.cache, step.inputs)[:4]).all()


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3", "fp4"])
def test_every_format_and_option_gives_nan(kv_dtype):
    tiny = testing.tiny_step(kv_dtype=kv_dtype)
    cache = dataclasses.replace(tiny.cache, record=jnp.zeros_like(tiny.cache.record))

    @jax.jit
    def outputs(cache, batch):
        x, first = jnp.ones((16, 2, 16)), jnp.zeros((16, 1), jnp.int32)
        options = [{"soft_cap": 5.0, "sinks": jnp.zeros(2)}, {"selected": first}]
        written = cache.write(0, batch, x, x)
        keys = written.pools[0].read(0, batch.slots[0])[0]
        return [keys, *(kvjax.attend(x, written, 0, batch, **each) for each in options)]

    assert not any(np.isfinite(out[:8]).any() for out in outputs(cache, tiny.batch))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_each_replica_keeps_its_own_record():
    plan = kvjax.plan(DENSE.spec, dp=2, tp=2, **OPTIONS)
    cache = kvjax.KVCache.create(plan, mesh=jax.make_mesh((2, 2), ("dp", "tp")))
    managers = [kvjax.CacheManager(plan) for _ in range(2)]
    seqs = [manager.admit(range(8)) for manager in managers]
    managers[1].commit(managers[1].prepare(seqs[1:], 4))

    @jax.jit
    def step(cache, inputs):
        cache, batch = cache.begin(inputs)
        x = jnp.ones((32, 2, 8))
        return cache, kvjax.attend(x, cache.write(0, batch, x, x), 0, batch)

    steps = [manager.prepare([seq], 4) for manager, seq in zip(managers, seqs, strict=True)]
    cache, out = step(cache, kvjax.stack_inputs(steps))
    assert np.allclose(np.asarray(out)[:4], 1)
    assert np.isnan(np.asarray(out)[16:20]).all()
    with pytest.raises(OutOfStepError, match="none of the steps"):
        cache.check(managers)
    managers[1].reset()
    cache.check(managers)
