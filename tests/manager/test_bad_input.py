"""Each mistake gets an error that names it, and changes nothing."""

import threading
import types

import numpy as np
import pytest

import kvjax
from kvjax import Content, EncoderInput
from tests.support.simulation import tiny_plan


@pytest.fixture
def w():
    """A manager with a sequence in each state, and an open step."""
    plan = tiny_plan(num_pages=12, context_len=60, num_draft_tokens=3, max_running_requests=4)
    m, other = kvjax.CacheManager(plan), kvjax.CacheManager(plan)
    released, retracted = m.admit([1]), m.admit([2])
    m.release(released)
    m.retract(retracted)
    decoding, fresh, drafting = m.admit([3] * 5), m.admit([4] * 6), m.admit([5])
    done = m.prepare([decoding], [5])
    m.commit(done)
    step = m.prepare([drafting], [1], drafts=[[7, 8, 9]], draft_parents=[[-1, -1, 1]])
    foreign = other.admit([1, 2])
    foreign_step = other.prepare([foreign], [2])
    return types.SimpleNamespace(**locals())


MISTAKES = [
    (lambda w: w.m.admit([]), "empty"),
    (lambda w: w.m.admit([[1, 2]]), r"not shape \(1, 2\)"),
    (lambda w: w.m.admit([1, [2]]), "flat list"),
    (lambda w: w.m.admit(7), "single value"),
    (lambda w: w.m.admit("hello"), "flat list"),
    (lambda w: w.m.admit(None), "flat list"),
    (lambda w: w.m.admit([1, -2]), "entry 1 is -2"),
    (lambda w: w.m.admit(np.array([1, -2], np.int32)), "entry 1 is -2"),
    (lambda w: w.m.admit([1, 2**31]), "entry 1 is 2147483648"),
    (lambda w: w.m.admit([1, 2**70]), "integers below"),
    (lambda w: w.m.admit([1, 2.5]), "not float64"),
    (lambda w: w.m.admit(np.ones(3, np.float32)), "not float32"),
    (lambda w: w.m.admit([True, False]), "not bool"),
    (lambda w: w.m.admit([1] * 61), "context_len=60"),
    (lambda w: w.m.admit([1] * 49), "needs 13 pages .* has 12"),
    (lambda w: w.m.check_prompt([1] * 49), "needs 13 pages .* has 12"),
    (lambda w: w.m.admit([1], salt=1.5), "salt must be str"),
    (lambda w: w.m.admit([1], adapter=["a"]), "adapter must be str"),
    (lambda w: w.m.admit([1], priority="high"), "priority must be an integer"),
    (lambda w: w.m.admit([1], content=[Content(0, 2, "x")]), "outside the tokens"),
    (lambda w: w.m.admit([1], content=[Content(0, 1, "")]), "non-empty"),
    (lambda w: w.m.admit([1], content=[(0, 1, "x")]), "must hold Content"),
    (lambda w: w.m.admit([1], content=Content(0, 1, "x")), "list of Content"),
    (lambda w: w.m.admit([1], encoder=EncoderInput(4, "x")), "no cross attention"),
    (lambda w: w.m.prepare([w.released], [1]), "was released"),
    (lambda w: w.m.prepare([w.retracted], [1]), "Resume it first"),
    (lambda w: w.m.prepare([w.foreign], [2]), "another CacheManager"),
    (lambda w: w.m.prepare([w.fresh, w.decoding, w.fresh], 1), "listed twice"),
    (lambda w: w.m.prepare(w.fresh, [1]), "list of sequences"),
    (lambda w: w.m.prepare([[4, 4]], [1]), "Expected a Sequence"),
    (lambda w: w.m.prepare([np.ones(3)], [1]), "Expected a Sequence"),
    (lambda w: w.m.prepare([w.fresh], [1, 1]), "2 token counts for 1"),
    (lambda w: w.m.prepare([w.fresh], [0]), "is 0"),
    (lambda w: w.m.prepare([w.fresh], [-1]), "negative"),
    (lambda w: w.m.prepare([w.fresh], [1.0]), "not float64"),
    (lambda w: w.m.prepare([w.fresh], [7]), "ids are not known"),
    (lambda w: w.m.prepare([w.fresh], [6], drafts=[4]), "num_draft_tokens"),
    (lambda w: w.m.prepare([w.fresh], [3], drafts=[[1]]), "follow the last known token"),
    (lambda w: w.m.prepare([w.decoding], [1], drafts=[[1]]), "id is outstanding"),
    (lambda w: w.m.prepare([w.fresh], [6], drafts=[[-1]]), "negative"),
    (lambda w: w.m.prepare([w.fresh], [6], drafts=[1, 1]), "one entry for each"),
    (lambda w: w.m.prepare([w.fresh], [6], drafts=[2], draft_parents=[[-1, 1]]), "earlier draft"),
    (lambda w: w.m.prepare([w.fresh], [6], drafts=[2], draft_parents=[[-1]]), "each of its 2"),
    (lambda w: w.m.prepare([w.fresh], [6], drafts=[2], draft_parents=[[-2, 0]]), "earlier draft"),
    (lambda w: w.m.prepare([w.fresh], [6], draft_parents=[[]]), "needs drafts"),
    (lambda w: w.m.commit(w.done), "committed already"),
    (lambda w: w.m.cancel(w.done), "committed already"),
    (lambda w: w.m.commit(w.foreign_step), "another CacheManager"),
    (lambda w: w.m.commit(w.step.inputs), "Expected a Step"),
    (lambda w: w.m.commit(w.step), "say which were accepted"),
    (lambda w: w.m.commit(w.step, [[0, 2]]), "not a path"),
    (lambda w: w.m.commit(w.step, [2]), "not a path"),
    (lambda w: w.m.commit(w.step, [[3]]), "not a path"),
    (lambda w: w.m.append([w.decoding], [1, 2]), "2 token ids for 1"),
    (lambda w: w.m.append([w.decoding], [-1]), "negative"),
    (lambda w: w.m.append([w.decoding, w.released], [1, 1]), "was released"),
    (lambda w: w.m.append([w.retracted, w.foreign], [1, 1]), "another CacheManager"),
    (lambda w: w.m.append([w.decoding, w.decoding], [1, 1]), "listed twice"),
    (lambda w: w.m.append([w.decoding, w.drafting], [1, 1]), "Commit the drafts"),
    (lambda w: w.m.extend(w.decoding, [1] * 57), "no room for 57"),
    (lambda w: w.m.extend(w.decoding, [1], content=[Content(0, 1, "x")]), "outside the tokens"),
    (lambda w: w.m.release(w.foreign), "another CacheManager"),
    (lambda w: w.m.retract(w.released), "was released"),
    (lambda w: w.m.resume(w.fresh), "Only a retracted"),
    (lambda w: w.m.fork(w.decoding, 2), "max_running_requests=4"),
    (lambda w: w.m.fork(w.decoding, -1), "at least 0"),
    (lambda w: w.m.fork(w.drafting), "until its step is committed"),
    (lambda w: w.m.truncate(w.decoding, 0), "at least 1"),
    (lambda w: w.m.truncate(w.decoding, 6), "cannot be truncated"),
    (lambda w: w.m.chunk_len(w.fresh, 0), "at least 1"),
    (lambda w: w.m.invalidate(1.5), "weight_version"),
    (lambda w: w.done.slots(), "only until it is committed"),
    (lambda w: w.step.page_table("window"), "is not one of"),
    (lambda w: kvjax.CacheManager(w.plan, "random"), "Choose from adaptive, lru"),
    (lambda w: kvjax.CacheManager(None), "Expected a Plan"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(w, mistake, message):
    before = w.m.fingerprint(), w.m.stats(), w.retracted.num_tokens
    with pytest.raises(kvjax.KVJaxError, match=message):
        mistake(w)
    assert (w.m.fingerprint(), w.m.stats(), w.retracted.num_tokens) == before
    w.m.commit(w.step, [[1, 2]])
    w.m.audit()


@pytest.mark.parametrize("batch", [1, 2])
def test_limits_of_the_context_and_of_a_step(batch):
    manager = kvjax.CacheManager(tiny_plan(context_len=20, max_step_tokens=16))
    seqs = [manager.admit([i] * 20) for i in range(batch)]
    with pytest.raises(kvjax.InvalidArgumentError, match="max_step_tokens=16"):
        manager.prepare(seqs, 17)
    for count in (8, 8, 4):
        manager.commit(manager.prepare(seqs, count))
    manager.append(seqs, [1] * batch)
    with pytest.raises(kvjax.InvalidArgumentError, match="grow to 21 tokens"):
        manager.prepare(seqs, 1)
    with pytest.raises(kvjax.InvalidArgumentError, match="no room"):
        manager.append(seqs, [1] * batch)
    manager.audit()


def test_an_encoder_model_needs_its_encoder_input():
    manager = kvjax.CacheManager(tiny_plan("encoder-decoder"))
    with pytest.raises(kvjax.InvalidArgumentError, match="pass encoder="):
        manager.admit([1])
    with pytest.raises(kvjax.InvalidArgumentError, match="exceeds the plan's 8"):
        manager.admit([1], encoder=EncoderInput(9, "x"))


def test_a_second_thread_is_refused_but_may_read_statistics():
    manager, inside, leave = kvjax.CacheManager(tiny_plan()), threading.Event(), threading.Event()

    def slow_content():
        inside.set()
        leave.wait(60)
        yield Content(0, 1, "x")

    thread = threading.Thread(target=lambda: manager.admit([1, 2], content=slow_content()))
    thread.start()
    inside.wait(60)
    with pytest.raises(kvjax.ConcurrentUseError, match=r"admit\(\) was called while another"):
        manager.admit([3])
    leave.set()
    assert manager.stats().num_running == 1
    thread.join()
    assert manager.admit([3]).status == "running"
