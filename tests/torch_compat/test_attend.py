"""`torch_compat.attend` against torch's own dense attention."""

import contextlib
import dataclasses
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
import torch

import kvjax
from kvjax.torch_compat import Lease, Loan, TorchKVCache, attend, attention, streams
from kvjax.torch_compat.dlpack import wait_for
from tests.support.torch_caches import DENSE, DEVICE, ON_GPU, needs_gpu, random, small_plan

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


@pytest.mark.parametrize(
    ("layers", "programs", "owner"),
    [((FULL, WINDOW) * 2, 2, "jax"), ((FULL, SCALED, FULL), 3, "torch")],
)
def test_chunks_and_decode_from_the_inputs_alone(layers, programs, owner):
    plan = small_plan(dataclasses.replace(DENSE, layers=layers), max_total_tokens=128)
    manager, lease = kvjax.CacheManager(plan), Lease(kvjax.KVCache.create(plan))
    views = lease.views if owner == "jax" else TorchKVCache.create(plan, device=DEVICE)
    seqs = [manager.admit(range(start, start + 20)) for start in (0, 50)]
    distance = torch.arange(20)[:, None] - torch.arange(20)
    attention._program.cache_clear()
    buckets = set()
    for counts in [(7, 2), (11, 9), (1, 1)]:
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
        buckets.add(step.bucket)
        assert attention._program.cache_info().currsize == programs * len(buckets)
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
    with pytest.raises(kvjax.InvalidArgumentError, match="sinks must be a tensor, not ndarray"):
        attend(q, views, 0, batch, sinks=torch.zeros(4).numpy())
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


def on_a_kernel():
    """In bf16, since the host waits for the loops of the XLA back end, which float32 takes."""
    views, _, _, batch = started(small_plan(kv_dtype="bf16"), 6)
    return views, batch, Q[0, 0, :6].bfloat16()


@needs_gpu
@pytest.mark.parametrize("busy", ["torch", "jax"])
@pytest.mark.parametrize("name", ["default", "side"])
def test_it_takes_its_place_in_a_busy_stream_without_waiting(name, busy):
    views, batch, q = on_a_kernel()
    values, stream = views.pages(0, "v"), torch.cuda.Stream() if name == "side" else None
    expected = [attend(q * 2**n, views, 0, batch) * 2**n for n in range(1, 4)]
    assert expected[0].any()
    late = streams._computation_stream(jax.devices()[0]) if busy == "jax" else stream
    for cycles in (1, 1_000_000_000):  # Loading a kernel waits, so the first round loads torch's.
        torch.cuda.synchronize()
        with torch.cuda.stream(late):
            torch.cuda._sleep(cycles)
        with torch.cuda.stream(stream):
            own, outputs = q.clone(), []
            for _ in expected:
                values.mul_(2)
                outputs.append(attend(own.mul_(2), views, 0, batch))
            values.mul_(1 / 8)
            is_still_busy = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        torch.testing.assert_close(outputs, expected, atol=0, rtol=0)
    assert is_still_busy


def test_threads_with_streams_of_their_own_share_a_batch():
    views, batch, q = on_a_kernel()
    queries = [q * n for n in range(1, 4)]
    expected = [attend(each, views, 0, batch) for each in queries]
    wait_for(DEVICE)

    def work(own):
        with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU else contextlib.nullcontext():
            return [attend(own, views, 0, batch) for _ in range(30)]

    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(work, queries))
    wait_for(DEVICE)
    torch.testing.assert_close(outputs, [[each] * 30 for each in expected], atol=0, rtol=0)


def test_each_role_has_its_own_selection():
    layer = dataclasses.replace(FULL, extra_roles=(kvjax.Role("other", FULL.attention),))
    plan = small_plan(dataclasses.replace(DENSE, layers=(layer,)))
    views, _, _, batch = started(plan, 1)
    slots = batch.slot_mapping[plan.groups[plan.routes[0]["other"].group].name]
    views.write(0, slots, role="other", k=K[1, 0, :1], v=V[1, 0, :1])
    first, none = (torch.tensor([[index]], device=DEVICE) for index in (0, -1))
    for source, lists in enumerate([(first, none), (none, first)]):
        selected = dict(zip(roles := ("attention", "other"), lists, strict=True))
        out = attend(Q[0, 0, :1], views, 0, batch, role=roles, selected=selected)
        torch.testing.assert_close(out, V[source, 0, :1].repeat_interleave(2, 1), atol=2e-3, rtol=0)
