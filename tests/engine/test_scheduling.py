"""Random traffic through the engine's host side, with a counter in place of the model."""

import types
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import kvjax
from kvjax.engine import Engine, Sampling
from kvjax.engine.sampler import Choice

FULL = kvjax.LayerSpec(kvjax.MHA(1, 8, 8))
WINDOW = kvjax.LayerSpec(kvjax.MHA(1, 8, 8), kvjax.Retention("window", 6))
CONTEXT = 64


def successor(token, position):
    """Cycles through five tokens, so that drafts are right, with a jolt that makes some wrong."""
    return (token + 1 + (position % 7 == 0)) % 5


class Counter:
    """Stands in for `Runner`, and like it keeps the last tokens for the next step."""

    def __init__(self, model, cache):
        self.cache, self.previous = cache, np.zeros(cache.plan.max_running_requests, int)

    def flatten_alike(self, model):
        return []

    def run(self, inputs, requests, targets):
        fields, back = inputs.unpack(), np.arange(inputs.bucket.num_drafts, -1, -1)
        ids = fields.token_ids
        ids = np.where(ids < 0, self.previous[np.maximum(-1 - ids, 0)], ids)
        rows = np.maximum(np.cumsum(fields.query_lens)[:, None] - 1 - back, 0)
        chosen = successor(ids[rows], fields.seq_lens[:, None] - 1 - back)
        self.previous = np.resize(chosen[:, -1], len(self.previous))
        return Choice(np.array([chosen, 0 * chosen], np.int32), self.previous)


@st.composite
def engines(draw):
    spec = kvjax.ModelSpec(draw(st.sampled_from([(FULL,), (WINDOW,), (FULL, WINDOW)])), CONTEXT)
    page_size = draw(st.sampled_from([1, 4, 16]))
    plan = kvjax.plan(
        spec,
        platform="cpu",
        page_size=page_size,
        max_total_tokens=draw(st.sampled_from([16, 32, 48, 256])),
        max_running_requests=draw(st.integers(1, 5)),
        max_step_tokens=draw(st.sampled_from([1, 3, 16, 100])),
        num_draft_tokens=draw(st.sampled_from([0, 0, 1, 4])),
    )
    config = types.SimpleNamespace(spec=spec, vocab_size=5)
    model = types.SimpleNamespace(config=config, kv_scales=None)
    manager = kvjax.CacheManager(plan, reuse=draw(st.booleans()))
    with mock.patch("kvjax.engine.engine.Runner", Counter):
        return Engine(model, types.SimpleNamespace(plan=plan), manager, overlap=draw(st.booleans()))


SUBMISSIONS = st.tuples(
    st.builds(
        lambda shared, own: [0] * shared + own,
        st.integers(0, 40),
        st.lists(st.integers(0, 4), min_size=1, max_size=4),
    ),
    st.builds(
        Sampling,
        max_new_tokens=st.integers(1, 30),
        n=st.integers(1, 4),
        stop_ids=st.sampled_from([frozenset(), frozenset(), frozenset({3})]),
    ),
    st.integers(0, 12),
    st.sampled_from([None, None, None, "cancel", "recompute", "keep"]),
)


@settings(max_examples=100)
@given(engines(), st.lists(SUBMISSIONS, min_size=2, max_size=5))
def test_every_request_ends_with_its_own_tokens_and_no_page_held(engine, submissions):
    requests = []
    for index, (prompt, sampling, num_steps, event) in enumerate(submissions):
        try:
            requests += engine.submit(prompt, sampling)
        except kvjax.InvalidArgumentError:
            assert len(prompt) > engine.plan.max_total_tokens
        for _ in range(num_steps):
            engine.step()
        if event == "cancel" and requests:
            engine.cancel(requests[num_steps % len(requests)])
        elif event:
            engine.update_weights(None, str(index), recompute=event == "recompute")
        engine.manager.audit()
    for _ in range(20_000):
        if not engine.busy:
            break
        engine.step()
    engine.manager.audit()
    assert not engine.busy
    assert not any(group.pinned for group in engine.manager.stats().groups.values())

    for request in requests:
        tokens, start = [*request.prompt_ids, *request.token_ids], len(request.prompt_ids)
        assert request.token_ids == [
            successor(tokens[i - 1], i - 1) for i in range(start, len(tokens))
        ]
        assert not request.sampling.stop_ids.intersection(request.token_ids[:-1])
        if request.finish_reason == "length":
            assert len(request.token_ids) == request.sampling.max_new_tokens
        elif request.finish_reason == "stop":
            assert tokens[-1] in request.sampling.stop_ids
        elif request.finish_reason != "cancelled":
            assert request.finish_reason == "pool"
            assert len(tokens) > engine.plan.max_total_tokens - engine.plan.page_size
