"""Ctrl-C inside any call, and sequences that are dropped without `release`."""

import contextlib
import copy
import dataclasses
import gc
import random
import sys
from pathlib import Path

import pytest

import kvjax
from tests.support.random_ops import RandomOps
from tests.support.simulation import Device, Job, Simulation, tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps

PACKAGE = Path(kvjax.__file__).parent
INTERRUPTED = tuple(str(PACKAGE / name) for name in ("manager", "prefix", "tiers/placement"))


@contextlib.contextmanager
def ctrl_c_before_line(count):
    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(INTERRUPTED):
            return None
        if event == "line" and (count := count - 1) < 0:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def mend(sim):
    """Reset, check that no token was lost, and go on with the sequences that the test knows."""
    sim.manager.reset()
    sim.flights, sim.device, sim.sampled = [], Device(sim.plan), []
    # An interrupted `invalidate` may or may not have taken the new name.
    sim.invalidate(f"weights {sim.weights + 1}")
    sim.requests = [request for request in sim.requests if request.seq.status != "released"]
    for request in list(sim.requests):
        ids = request.seq.token_ids.tolist()
        common = min(len(ids), request.known)
        assert request.seq.status == "retracted"
        assert ids[:common] == request.tokens[:common]
        if len(ids) != request.known or request.content:
            sim.release(request)
    assert all(group.free == group.capacity for group in sim.manager.stats().groups.values())
    sim.check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("has_tiers", [False, True])
@pytest.mark.parametrize("model", ["mixed", "encoder-decoder"])
def test_after_ctrl_c_anywhere_reset_mends_the_manager(model, has_tiers):
    plan, rng, num_refused = tiny_plan(model, num_draft_tokens=3), random.Random(0), 0
    sim = TieredOps(plan, {"storage": MemoryStorage()}) if has_tiers else RandomOps(plan)
    sim.op_restart = lambda rng: None
    for _ in range(120):
        for _ in range(8):
            sim.random_op(rng)
        sim.check()
        with pytest.raises(KeyboardInterrupt), ctrl_c_before_line(rng.randrange(1500)):  # noqa: PT012
            while True:
                sim.random_op(rng)
        try:
            sim.manager.audit()
        except kvjax.InterruptedCallError:
            num_refused += 1
        mend(sim)
    sim.drain()
    assert 20 < num_refused < 110


def test_an_interrupted_manager_says_so_and_can_still_release():
    manager = kvjax.CacheManager(tiny_plan())
    done, going = manager.admit(range(14)), manager.admit(range(9))
    step = manager.prepare([done, going], [14, 9])
    with pytest.raises(KeyboardInterrupt), ctrl_c_before_line(60):
        manager.commit(step)
    with pytest.raises(kvjax.InterruptedCallError, match=r"Call reset\(\)"):
        manager.prepare([going], 1)
    manager.release(done)
    manager.reset()
    manager.resume(going)
    assert (done.status, going.num_tokens, manager.stats().num_running) == ("released", 9, 1)


def test_an_error_in_the_callers_own_arguments_needs_no_reset():
    manager = kvjax.CacheManager(tiny_plan())
    with pytest.raises(ZeroDivisionError):
        manager.admit([1, 2], content=(1 / 0 for _ in range(1)))
    assert manager.admit([1, 2]).status == "running"


def test_leaving_the_tiers_after_ctrl_c_still_finishes_their_writes():
    sim = TieredOps(tiny_plan(), {"storage": (storage := MemoryStorage())})
    sim.serve(list(range(17)))
    assert not storage.values
    with pytest.raises(KeyboardInterrupt), sim.tiers, ctrl_c_before_line(80):
        sim.manager.admit(list(range(30)))
    assert len(storage.values) == 4
    sim.manager.reset()
    sim.manager.audit()


@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_dropped_sequence_gives_up_its_row_and_pages(is_in_step, caplog):
    manager = kvjax.CacheManager(tiny_plan(max_running_requests=1, num_pages=4))
    for token in range(3):
        step = manager.prepare([manager.admit([token] * 16)], 16)
        if not is_in_step:
            manager.commit(step)
        del step
        manager.audit()
    assert caplog.text.count("was dropped without release(); it is released now") == 2


def test_a_dropped_sequence_keeps_its_prefix_cached_and_the_others_running():
    sim = Simulation(tiny_plan("mixed"))
    kept, dropped = sim.admit([1] * 9), sim.admit([2] * 9)
    sim.step([Job(kept, 8), Job(dropped, 8)])
    sim.requests.remove(dropped)
    sim.sampled.clear()
    del dropped
    gc.collect()
    sim.prefill(kept)
    sim.decode([kept], 2)
    assert sim.serve([2] * 9).seq.num_cached == 8
    sim.release(sim.admit([3]))
    assert sim.manager.stats().num_running == 1


def test_hosts_that_must_decide_alike_only_report_a_dropped_sequence(caplog):
    manager = kvjax.CacheManager(dataclasses.replace(tiny_plan(max_running_requests=1), tp=2))
    manager.admit([1, 2, 3])
    with pytest.raises(kvjax.TooManySequencesError, match="1 were dropped without release"):
        manager.admit([4])
    assert "dropped without release(); it keeps its row until reset()" in caplog.text


def test_a_copy_of_a_handle_is_the_handle():
    manager = kvjax.CacheManager(tiny_plan())
    kept = copy.deepcopy({"seq": copy.copy(manager.admit([1, 2, 3]))})
    manager.release(manager.admit([4]))
    assert kept["seq"].status == "running"
