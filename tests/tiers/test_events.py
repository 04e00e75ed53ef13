import random

import msgpack
import pytest

import kvjax
from kvjax import PageEvents
from kvjax.tiers import get_hash_str
from tests.support.simulation import Simulation, tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps


class Router:
    """Rebuilds what a replica holds from its events alone."""

    def __init__(self, events=()):
        self.pages = {"device": set(), "host": set()}
        self.known = {""}
        self.follow(events)

    def follow(self, events):
        for event in events:
            pages, hashes = self.pages[event.tier], set(event.hashes)
            if event.kind == "cleared":
                pages.clear()
            elif event.kind == "stored":
                assert not pages & hashes
                # A failed read can leave a hole before pages on the host.
                assert event.parent_hash in self.known or event.tier == "host"
                pages |= hashes
                self.known |= hashes
            else:
                assert hashes <= pages
                pages -= hashes


def test_events_name_pages_by_their_chained_hash():
    sim = Simulation(tiny_plan(num_pages=3))
    events = PageEvents(sim.manager)
    assert [event.kind for event in events.drain()] == ["cleared", "cleared"]
    sim.serve([1, 2, 3, 4, 5, 6, 7, 8, 9])
    (stored,) = events.drain()
    first = get_hash_str([1, 2, 3, 4])
    assert (stored.parent_hash, stored.page_size, stored.adapter) == ("", 4, None)
    assert (stored.kind, stored.tier, stored.token_ids) == ("stored", "device", (*range(1, 9),))
    assert stored.hashes == (first, get_hash_str([5, 6, 7, 8], first))
    assert "1, 2, 3" not in repr(stored)
    sim.serve([1, 2, 3, 4, 5], salt="other")
    removed, salted = events.drain()
    assert (removed.kind, removed.hashes, removed.parent_hash) == (
        "removed",
        stored.hashes[1:],
        first,
    )
    assert salted.hashes != (first,)
    events.close()
    sim.serve([7] * 5)
    assert sim.books.tree.listeners == []
    with pytest.raises(kvjax.InvalidArgumentError, match="closed"):
        events.drain()


@pytest.mark.parametrize(
    ("model", "write_policy", "max_pages"),
    [
        ("full", "write_back", 10**6),
        ("mixed", "write_through", 10**6),
        ("full", "write_through", 9),
    ],
)
def test_a_router_that_follows_the_events_knows_the_cache(model, write_policy, max_pages):
    tiers = {"storage": MemoryStorage(), "write_policy": write_policy, "host_ratio": 1}
    sim = TieredOps(tiny_plan(model, page_size=2), tiers, fault_rate=0.05)
    sim.op_restart = sim.op_reset = lambda rng: None
    events, router, rng = PageEvents(sim.manager, max_pages=max_pages), Router(), random.Random(0)
    resets = 0
    for _ in range(120):
        for _ in range(5):
            sim.random_op(rng)
        router.follow(drained := events.drain())
        resets += any(event.kind == "cleared" for event in drained)
        fresh = PageEvents(sim.manager)
        assert router.pages == Router(fresh.drain()).pages
        fresh.close()
        assert len(router.pages["device"]) == sum(
            node.end - node.start for node in sim.books.tree.nodes() if node.on_device
        )
    assert (resets > 1) == (max_pages == 9)
    assert sim.tier_stats.offloaded_pages


def test_a_reset_tells_the_router_to_forget_everything():
    sim = Simulation(tiny_plan())
    events, router = PageEvents(sim.manager), Router()
    sim.serve(list(range(9)))
    router.follow(events.drain())
    assert len(router.pages["device"]) == 2
    sim.reset()
    sim.serve([5] * 5)
    router.follow(events.drain())
    assert len(router.pages["device"]) == 1


@pytest.mark.parametrize("pair_keys", [False, True])
@pytest.mark.parametrize("adapter", [None, "sql", b"\0sql", -7])
@pytest.mark.parametrize("salt", [None, "tenant"])
def test_a_router_can_hash_a_request_itself(salt, adapter, pair_keys):
    sim, tokens = Simulation(tiny_plan(pair_keys=pair_keys)), list(range(18))
    events = PageEvents(sim.manager)
    events.drain()
    for digest, shared in ("cat", 0), ("car", 2):
        identity = {"salt": salt, "adapter": adapter, "content": [kvjax.Content(10, 13, digest)]}
        sim.serve(tokens, **identity)
        hashes = kvjax.page_hashes(tokens, 4, **identity, pair_keys=pair_keys)
        drained = events.drain()
        assert [each for event in drained for each in event.hashes] == list(hashes[shared:])
        assert (drained[0].parent_hash, drained[0].adapter) == (("", *hashes)[shared], adapter)


def test_events_in_vllms_wire_format():
    sim = Simulation(tiny_plan(num_pages=3))
    events = PageEvents(sim.manager)
    drained = events.drain()[:1]
    for tokens in [1, 2, 3, 4, 5], list(range(1, 10)), [9] * 5:
        sim.serve(tokens, adapter="sql")
        drained += events.drain()
    _, sent, rank = msgpack.unpackb(kvjax.encode_vllm_events(drained, data_parallel_rank=3))
    first, second = (int(h, 16) % 2**64 for h in kvjax.page_hashes(range(1, 10), 4, adapter="sql"))
    stored = {"type": "BlockStored", "medium": "GPU", "block_size": 4}
    stored |= {"lora_id": None, "lora_name": "sql"}
    assert rank == 3
    assert sent[:4] == [
        {"type": "AllBlocksCleared"},
        stored | {"block_hashes": [first], "parent_block_hash": None, "token_ids": [1, 2, 3, 4]},
        stored | {"block_hashes": [second], "parent_block_hash": first, "token_ids": [5, 6, 7, 8]},
        {"type": "BlockRemoved", "medium": "GPU", "block_hashes": [second]},
    ]
    with pytest.raises(kvjax.InvalidArgumentError, match="from drain"):
        kvjax.encode_vllm_events([events])
