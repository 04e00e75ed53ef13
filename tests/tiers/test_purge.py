import pytest

import kvjax
from kvjax.errors import StorageError
from tests.support.simulation import MODELS, tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps

SYSTEM = list(range(8))
SECRET, OTHER = [*SYSTEM, *range(100, 117)], [*SYSTEM, *range(200, 217)]


def serving(model="full", storage=None, **tiers):
    tiers |= {"storage": storage or MemoryStorage()}
    return TieredOps(tiny_plan(model, num_pages=60), tiers, checkpoint_interval=4)


def purge(sim, tokens, **options):
    sim.tiers.purge(sim.device, tokens, **options)
    sim.check()


@pytest.mark.parametrize("place", ["device", "host", "storage"])
@pytest.mark.parametrize("model", MODELS)
def test_nothing_of_a_purged_request_is_left_and_others_keep_theirs(model, place):
    identity = {"encoder": kvjax.EncoderInput(7, "audio")} if "encoder" in model else {}
    sim = serving(model, storage := MemoryStorage())
    sim.serve(SECRET, salt="bystander", **identity)
    sim.flush()
    bystanders = dict(storage.values)
    sim.serve(SECRET, **identity)
    sim.flush()
    assert len(storage.values) == 2 * len(bystanders)
    if place == "host":
        sim.evict_device()
    elif place == "storage":
        sim.restart()
    purge(sim, SECRET, **identity)
    sim.flush()
    assert storage.values == bystanders
    # The start of a chunk needs no pages.
    assert sim.hit(SECRET, **identity) == (24 if model == "chunked" else 0)
    assert sim.hit(SECRET, salt="bystander", **identity) == 24
    sim.drain()


@pytest.mark.parametrize(("keep", "left"), [(8, 8), (11, 8), (12, 12)])
def test_the_first_pages_can_stay_and_continuations_go(keep, left):
    sim = serving(storage=(storage := MemoryStorage()))
    for tokens in SECRET, OTHER, [*SECRET[:20], *range(300, 309)]:
        sim.serve(tokens)
    sim.flush()
    purge(sim, SECRET[:16], keep=keep)
    assert len(storage.values) == (left + 16) // 4
    assert (sim.hit(SECRET), sim.hit(OTHER)) == (left, 24)
    sim.drain()


def test_writes_in_flight_do_not_bring_a_page_back():
    sim = serving(storage=(storage := MemoryStorage()))
    sim.serve(SECRET)
    sim.sync()
    assert sim.tier_stats.pending_pages
    purge(sim, SECRET)
    sim.flush()
    assert not storage.values


def test_a_fetch_in_flight_does_not_bring_a_page_back():
    sim = serving()
    sim.serve(SECRET)
    sim.flush()
    sim.restart()
    request = sim.admit(SECRET)
    for _ in range(2):
        sim.sync()
        sim.threads.run(lambda: True)
    sim.release(request)
    purge(sim, SECRET)
    assert sim.hit(SECRET) == 0
    sim.drain()


def test_refusals_change_nothing():
    class Stubborn(MemoryStorage):
        def delete(self, key):
            raise StorageError("no")

    sim = serving(storage=Stubborn())
    sim.serve(SECRET)
    sim.flush()
    request = sim.admit(SECRET)
    with pytest.raises(kvjax.SequenceError, match="1 running sequence"):
        purge(sim, SECRET, keep=8)
    sim.release(request)
    before = sim.manager.fingerprint()
    with pytest.raises(kvjax.InvalidArgumentError, match="no whole page of 4 after 24"):
        purge(sim, SECRET, keep=24)
    with pytest.raises(StorageError, match="no"):
        purge(sim, SECRET)
    assert sim.manager.fingerprint() == before
    assert sim.hit(SECRET) == 24
