"""`torch_compat.attend` against torch's own dense attention."""

import dataclasses
import pickle
import runpy
from pathlib import Path

import pytest
import torch

import kvjax
from kvjax.torch_compat import Lease, Loan, TorchKVCache, attend, attention
from tests.support.torch_caches import DENSE, DEVICE, needs_gpu, random, small_plan

FULL = DENSE.layers[0]
WINDOW = dataclasses.replace(FULL, retention=kvjax.Retention("window", 5))
SCALED = dataclasses.replace(FULL, softmax_scale=0.5)
Q, K, V = random(4, 2, 20, 4, 16), random(4, 2, 20, 2, 16, seed=1), random(4, 2, 20, 2, 16, seed=2)
"""By layer, sequence and position."""


def scores_of(layer, seq, scale=0.25):
    return (
        torch.einsum("qhd,khd->hqk", Q[layer, seq], K[layer, seq].repeat_interleave(2, 1)) * scale
    )


def weighted(scores, visible, layer, seq):
    weights = scores.masked_fill(~visible.to(DEVICE), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, V[layer, seq].repeat_interleave(2, 1))


def started(plan, count, **options):
    views, manager = TorchKVCache.create(plan, device=DEVICE), kvjax.CacheManager(plan)
    step = manager.prepare([manager.admit(range(20))], count, **options)
    batch = views.begin(step)
    views.write(0, batch.slot_mapping["full"], k=K[0, 0, :count], v=V[0, 0, :count])
    return views, manager, step, batch


@pytest.mark.parametrize("owner", ["torch", "jax"])
@pytest.mark.parametrize(
    ("layers", "programs"), [((FULL, WINDOW) * 2, 2), ((FULL, SCALED, FULL, FULL), 4)]
)
def test_chunks_and_decode_from_the_inputs_alone(layers, programs, owner):
    plan = small_plan(dataclasses.replace(DENSE, layers=layers), max_total_tokens=128)
    manager, lease = kvjax.CacheManager(plan), Lease(kvjax.KVCache.create(plan))
    views = lease.views if owner == "jax" else TorchKVCache.create(plan, device=DEVICE)
    seqs = [manager.admit(range(start, start + 20)) for start in (0, 50)]
    distance = torch.arange(20)[:, None] - torch.arange(20)
    attention._attend.clear_cache()
    for number, counts in enumerate([(7, 2), (11, 9), (1, 1)]):
        spans = [
            slice(s.num_computed, s.num_computed + n) for s, n in zip(seqs, counts, strict=True)
        ]
        step = manager.prepare(seqs, counts)
        batch = views.begin(pickle.loads(pickle.dumps(step.inputs)))
        for layer, spec in enumerate(layers):
            q, k, v = (
                torch.cat([x[layer, i, at] for i, at in enumerate(spans)]) for x in (Q, K, V)
            )
            group = plan.groups[plan.routes[layer]["attention"].group].name
            views.write(layer, batch.slot_mapping[group], k=k, v=v)
            visible = (distance >= 0) & (distance < (5 if spec is WINDOW else 20))
            expected = [
                weighted(scores_of(layer, i, spec.softmax_scale or 0.25), visible, layer, i)[at]
                for i, at in enumerate(spans)
            ]
            out = attend(q, views, layer, batch)
            torch.testing.assert_close(out, torch.cat(expected), atol=2e-3, rtol=0)
        manager.commit(step)
        assert number or attention._attend._cache_size() == programs
    lease.close().check(manager if owner == "jax" else None)


def test_options_take_tensors():
    views, _, _, batch = started(small_plan(), 6)
    q, scores, causal = Q[0, 0, :6], scores_of(0, 0), torch.ones(20, 20).tril() > 0
    sinks = random(4, seed=3)
    _, lse = attend(q, views, 0, batch, sinks=sinks, return_lse=True)
    own = scores.masked_fill(~causal.to(DEVICE), -torch.inf).logsumexp(-1).T[:6]
    torch.testing.assert_close(lse, torch.logaddexp(own, sinks), atol=2e-3, rtol=0)
    selected = torch.tensor([[0, 2, -1]] * 6, device=DEVICE)
    out = attend(q.transpose(1, 2).contiguous().transpose(1, 2), views, 0, batch, selected=selected)
    visible = causal & torch.isin(torch.arange(20), torch.tensor([0, 2]))
    torch.testing.assert_close(out, weighted(scores, visible, 0, 0)[:6], atol=2e-3, rtol=0)


def test_the_pools_are_not_copied_and_can_still_be_lent():
    views, _, _, batch = started(small_plan(), 6)
    before = attend(Q[0, 0, :6], views, 0, batch)
    views.pages(0, "v").mul_(2)
    torch.testing.assert_close(attend(Q[0, 0, :6], views, 0, batch), 2 * before)
    assert views.memory.arrays()[0].unsafe_buffer_pointer() == views.pages(0, "k").data_ptr()
    with Loan(views), pytest.raises(kvjax.LeaseError, match="on loan"):
        attend(Q[0, 0, :6], views, 0, batch)
    torch.testing.assert_close(attend(Q[0, 0, :6], views, 0, batch), 2 * before)


def test_mistakes_are_named():
    views, manager, step, batch = started(small_plan(), 6)
    q = Q[0, 0, :6]
    with pytest.raises(kvjax.InvalidArgumentError, match="each of the step's 6 tokens"):
        attend(q[:5], views, 0, batch)
    with pytest.raises(kvjax.InvalidArgumentError, match="layer"):
        attend(q, views, 2, batch)
    with pytest.raises(kvjax.UnsupportedError, match="no_grad"):
        attend(q.clone().requires_grad_(), views, 0, batch)
    with pytest.raises(kvjax.InvalidArgumentError, match="another plan"):
        TorchKVCache.create(small_plan(num_draft_tokens=2), device=DEVICE).begin(step.inputs)
    manager.commit(step)
    views.begin(manager.prepare(step.seqs, 6).inputs)
    with pytest.raises(kvjax.OutOfStepError, match="last step"):
        attend(q, views, 0, batch)


def test_the_example_engine(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/torch_engine.py"), run_name="__main__")
    assert "Reused [20]\nThe tokens are those of dense attention." in capsys.readouterr().out


@needs_gpu
def test_it_takes_its_place_in_a_busy_stream():
    views, _, _, batch = started(small_plan(), 6)
    q, values = Q[0, 0, :6], views.pages(0, "v")
    expected = attend(q, views, 0, batch)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        outputs = []
        for _ in range(4):
            values.mul_(2)
            outputs.append(attend(q.clone(), views, 0, batch))
    torch.cuda.synchronize()
    torch.testing.assert_close(outputs, [expected * 2**n for n in range(1, 5)])
