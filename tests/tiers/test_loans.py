"""A storage thread that wakes after its call has ended leaves the host pages alone."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from kvjax.tiers.host_pages import InPlace
from kvjax.tiers.loans import Loan
from tests.support.simulation import tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps
from tests.tiers.test_storage_tier import PROMPT, finish_calls, stored

OTHER = list(range(100, 141))


def interrupt(monkeypatch, storage, method, meanwhile):
    """Have `meanwhile` happen while the next call of `method` is on its way."""

    def slow(*arguments):
        monkeypatch.undo()
        meanwhile()
        return getattr(storage, method)(*arguments)

    monkeypatch.setattr(storage, method, slow)


def test_a_late_read_does_not_overwrite_reused_pages_or_delete_its_values(monkeypatch):
    sim = stored(host_ratio=0.3)
    keys, request = set(sim.storage.values), sim.admit(PROMPT)
    sim.sync()
    finish_calls(sim)

    def reuse_the_pages():
        sim.release(request)
        sim.serve(OTHER)
        sim.flush()

    interrupt(monkeypatch, sim.storage, "batch_get", reuse_the_pages)
    finish_calls(sim)
    assert keys < set(sim.storage.values)
    sim.evict_device()
    assert sim.hit(OTHER) == 40
    assert (sim.tier_stats.host_hit_tokens, sim.tier_stats.storage_errors) == (40, 0)
    sim.drain()


def test_a_late_write_does_not_store_reused_pages_under_its_keys(monkeypatch):
    storage = MemoryStorage()
    sim = TieredOps(tiny_plan("full", page_size=4, num_pages=40), {"storage": storage})
    sim.serve(PROMPT)

    def reuse_the_pages():
        sim.manager.reset()
        sim.serve(OTHER)
        sim.flush()

    interrupt(monkeypatch, storage, "batch_exists", reuse_the_pages)
    finish_calls(sim)
    sim.restart()
    assert (sim.hit(PROMPT), sim.hit(OTHER)) == (0, 40)
    sim.drain()


def test_ending_a_loan_waits_for_the_page_that_is_in_use():
    loan = Loan(InPlace([np.zeros((2, 1))], np.array([1])))
    ending = threading.Thread(target=loan.end)
    with loan.page(0):
        ending.start()
        ending.join(0.05)
        assert ending.is_alive()
    ending.join()
    with pytest.raises(CancelledError), loan.page(0):
        pass
