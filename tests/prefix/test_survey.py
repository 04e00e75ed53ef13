"""How much of a prefix is put together from the pages that can be had."""

from unittest.mock import Mock

import numpy as np
import pytest

import kvjax
from kvjax.manager.tiering import Tiering
from kvjax.prefix.survey import Survey
from tests.support.simulation import MODELS, tiny_plan


@pytest.mark.parametrize("model", MODELS)
def test_the_longest_candidate_is_taken_only_if_a_search_of_all_lengths_would(model):
    plan, rng = tiny_plan(model, page_size=2), np.random.default_rng(0)
    manager = kvjax.CacheManager(plan)
    tiering, ledgers = Tiering(manager, [8] * len(plan.arenas)), manager._table.ledgers
    encoder = kvjax.EncoderInput(4, "audio") if plan.max_encoder_len else None
    prefix = tiering._prefix(manager.admit(list(range(15)), encoder=encoder))
    survey, ends = Survey(tiering.index, prefix), set()
    for _ in range(300):
        have, costs = ([rng.random(len(h)) < odds for h in survey.host] for odds in (0.9, 0.5))
        rooms = {ledger: Mock(num_available=rng.integers(8)) for ledger in ledgers}
        arguments = have, costs, [rooms[ledger] for ledger in ledgers]
        np.testing.assert_equal(chosen := survey.choose(*arguments), survey._search(*arguments))
        ends.add(chosen[0])
    assert len(ends) > 1
