"""Under random use, a cache's record raises no false alarm and misses no skipped step."""

import random

import pytest

from kvjax import OutOfStepError
from kvjax.manager.order import NEW_RECORD, Stamp, advance, check_record
from tests.support.random_ops import RandomOps
from tests.support.simulation import FULL, RECURRENT, tiny_plan


class Recording(RandomOps):
    """Keeps the record of a cache that runs every step, and of one that misses a single step."""

    record, lagging, missed = NEW_RECORD, None, None
    num_caught = 0

    def run(self, flight):
        super().run(flight)
        fields = flight.step.inputs.unpack()
        step = Stamp(*fields.stamp.tolist()), bool(fields.state_slots[:, 0].any())
        if self.missed is None and flight.jobs:
            self.lagging, self.missed = self.record, flight
        elif self.missed is not None:
            self.lagging = advance(self.lagging, *step)
        self.record = advance(self.record, *step)
        check_record(self.record, self.manager.step_log)

    def commit(self, flight):
        super().commit(flight)
        check_record(self.record, self.manager.step_log)
        if flight is self.missed:
            with pytest.raises(OutOfStepError):
                check_record(self.lagging, self.manager.step_log)
            self.missed, self.num_caught = None, self.num_caught + 1

    def reset(self):
        super().reset()
        self.missed = None


@pytest.mark.parametrize("layers", [(FULL,), (FULL, RECURRENT)], ids=["dense", "hybrid"])
def test_random_operations(layers):
    sim, rng = Recording(tiny_plan(layers, num_draft_tokens=2)), random.Random(0)
    for _ in range(2000):
        sim.random_op(rng)
    assert sim.num_caught > 200
    assert sim.seen["dropped"] > 10
