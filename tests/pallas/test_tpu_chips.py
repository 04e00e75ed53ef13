"""The TPU attention kernel on chips with two cores, and with little VMEM."""

import re
from unittest import mock

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from kvjax.pallas import paged_attention, tpu_common
from tests.pallas.cases import AttentionCase as Case
from tests.pallas.cases import AttentionProblem
from tests.pallas.harness import PLATFORM, no_tpu_races

CASES = [
    Case("both-busy", seqs=((1, 40), (1, 300), (1, 3), (140, 140), (9, 90)), kv_heads=1, lse=True),
    Case("one-idle", seqs=((1, 20),), kv_heads=1),
]


def attend(problem, **choice):
    def op(q, pages, batch, arrays):
        return paged_attention(q, pages, batch, **arrays, **problem.static, backend="tpu", **choice)

    return jax.jit(op), (problem.q, problem.pages, problem.batch, problem.arrays)


@pytest.mark.skipif(PLATFORM != "cpu", reason="CPU runs cover the interpreter")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_two_cores_share_a_batch_without_a_race(case):
    problem = AttentionProblem(case, "tpu")
    op, args = attend(problem, interpret=True)
    v4 = tpu_common.Chip(16 << 20, cores=2)
    with mock.patch.object(tpu_common, "chip", return_value=v4), no_tpu_races():
        problem.verify(jax.device_get(op(*args)))


@pytest.mark.parametrize(
    ("kind", "cores", "mib"), [("TPU v4", 2, 12), ("TPU v5", 2, 48), ("TPU v6 lite", 1, 48)]
)
def test_the_kernel_asks_for_the_chips_cores_and_for_vmem_that_it_has(kind, cores, mib):
    op, args = attend(AttentionProblem(CASES[0], "tpu"))
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(kind, cores, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = op.trace(*args)
        traced.lower(lowering_platforms=("tpu",))
    assert set(re.findall(r"vmem_limit_bytes=(\d+)", str(traced.jaxpr))) == {str(mib << 20)}
    assert set(re.findall(r"grid=\((\d+),", str(traced.jaxpr))) == {str(cores)}
