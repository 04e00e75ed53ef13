"""The manager's random operations, with real tiers whose transfers are late or fail.

Only the threads and the clock are replaced, so that a seed decides when each call ends.
"""

import collections
import contextlib
import random
import warnings
from concurrent.futures import Future

import jax
import numpy as np

import kvjax
from kvjax.prefix.eviction import num_available
from kvjax.tiers import Handover, Part, Storage, Tiers
from kvjax.tiers.workers import run_job
from tests.support.random_ops import RandomOps
from tests.support.simulated_device import POISON, Device
from tests.support.simulation import Job


class MemoryStorage(Storage):
    def __init__(self):
        self.values = {}

    def get(self, key):
        return self.values.get(key)

    def set(self, key, value):
        self.values[key] = bytes(value)

    def exists(self, key):
        return key in self.values

    def delete(self, key):
        self.values.pop(key, None)

    def clear(self):
        self.values.clear()


class Faults(random.Random):
    """Says when something goes wrong. Ranks that share their operations differ in this."""

    rate = 0.0

    def strike(self, weight=1.0):
        return self.random() < self.rate * weight

    def maybe_raise(self, weight=1.0):
        if self.strike(weight):
            raise OSError("injected")


class FlakyStorage(Storage):
    """Fails, loses values, tears them, flips their bits, and answers with another key's."""

    def __init__(self, inner, faults):
        self.inner, self.faults, self.last = inner, faults, None

    def get(self, key):
        self.faults.maybe_raise(0.3)
        value, other = self.inner.get(key), self.last
        self.last = value
        return other if self.faults.strike() else value

    def set(self, key, value):
        self.faults.maybe_raise(0.3)
        value = bytearray(value)
        if self.faults.strike(0.3):
            value[self.faults.randrange(len(value))] ^= 1 << self.faults.randrange(8)
        if self.faults.strike(0.3):
            del value[self.faults.randrange(len(value)) :]
        self.inner.set(key, value)

    def exists(self, key):
        self.faults.maybe_raise(0.3)
        return self.inner.exists(key) or self.faults.strike(0.3)

    def delete(self, key):
        self.faults.maybe_raise()
        self.inner.delete(key)

    def clear(self):
        self.inner.clear()


class SimulatedPages:
    """The simulation's device as `DevicePages`: its integers start each slot of the first layer."""

    reads_stripes = True

    def __init__(self, plan, faults):
        self.plan, self.faults = plan, faults

    def check(self, cache):
        assert isinstance(cache, Device)

    def parts(self, arena):
        return [Part(self.plan.arenas[arena].pools[0], 0, 0, jax.devices("cpu")[0])]

    def _layout(self, arena):
        return self.plan.pools[self.plan.arenas[arena].pools[0]]

    def gather(self, cache, arena, pages):
        self.faults.maybe_raise()
        layout = self._layout(arena)
        buffer, size = layout.buffers[0], layout.page_size
        block = np.zeros((len(pages), layout.num_layers, *buffer.page_shape), buffer.dtype)
        found = cache.memory_of(arena)[pages.reshape(len(pages), -1), :size]
        is_whole = (found == found[:, :1]).all(axis=1)
        _integers(block, size)[:] = np.where(is_whole, found[:, 0], POISON)
        return [block]

    def scatter(self, cache, arena, pages, blocks):
        self.faults.maybe_raise()
        size, pages = self._layout(arena).page_size, pages.reshape(len(pages), -1)
        real = pages[:, 0] > 0
        cache.memory_of(arena)[pages[real], :size] = _integers(blocks[0], size)[real, None]
        return cache

    def scales(self, cache):
        return []


def _integers(block, page_size):
    return block.reshape(*block.shape[:2], page_size, -1).view(np.int64)[:, 0, :, 0]


class HeldJobs:
    """Stands in for the threads and the clock: a job ends only when it is told to."""

    def __init__(self):
        self.jobs, self.time = [], 0.0

    def install(self, tiers):
        calls = tiers._calls
        calls.close()
        calls._readers = calls._writers = self
        calls.now, calls.wait = lambda: self.time, lambda _: self.run(lambda: True)

    def submit(self, job):
        self.jobs.append((Future(), job))
        return self.jobs[-1][0]

    def run(self, is_chosen):
        jobs, self.jobs = self.jobs, []
        for item in jobs:
            run_job(*item) if is_chosen() else self.jobs.append(item)

    def close(self, timeout):
        pass


def stage_at_random(pool, faults):
    """Have saves wait, and loads come ahead. The pages of those must not change in the meantime."""
    seen = []

    def contents(host_pages):
        shares = (host._shares[0][0] for host in pool.arenas)
        return [s._pools[0][pages].tobytes() for s, pages in zip(shares, host_pages, strict=True)]

    def has_read():
        assert contents(seen[-1][0]) == seen[-1][1]
        return faults.random() < 0.5

    def drop_read():
        if seen:
            has_read()
        seen.clear()

    pool.read_ahead_bytes = 3 * max(each.page_bytes for each in pool.formats)
    pool.read = lambda host_pages: seen.append((host_pages, contents(host_pages)))
    pool.room_to_save = lambda: faults.choice([0, 1024, 1 << 20])
    pool.has_read, pool.drop_read = has_read, drop_read


class TieredOps(RandomOps):
    is_staged = False
    WEIGHTS = (
        *RandomOps.WEIGHTS,
        ("op_sync", 20),
        ("op_admit_and_wait", 8),
        ("op_finish", 16),
        ("op_crowd_out", 6),
        ("op_flush", 1),
        ("op_come_back", 2),
        ("op_export", 1.5),
        ("op_receive", 1.5),
        ("op_purge", 1),
        ("op_restart", 0.4),
    )

    def __init__(
        self, plan, tiers=None, *, fault_rate=0.0, fault_seed=0, real_time=False, **options
    ):
        super().__init__(plan, weight_version="weights 0", **options)
        self.faults, self.threads = Faults(fault_seed), None if real_time else HeldJobs()
        self.faults.rate = fault_rate
        self.history = collections.deque(maxlen=24)
        self.options, self.parcel, self.awaited = options, None, None
        self.tier_options = {"load_threshold": 1, "prefetch_threshold": 1} | (tiers or {})
        if fault_rate and self.tier_options.get("storage") is not None:
            self.tier_options["storage"] = FlakyStorage(self.tier_options["storage"], self.faults)
        self.attach_tiers()

    def attach_tiers(self):
        pages = SimulatedPages(self.plan, self.faults)
        self.tiers = Tiers(self.manager, self.device, device_pages=pages, **self.tier_options)
        if self.is_staged:
            stage_at_random(self.tiers._pool, self.faults)
        if self.threads is not None and self.tiers._calls is not None:
            self.threads.install(self.tiers)
        reliable = SimulatedPages(self.plan, Faults())
        self.handover = Handover(self.manager, self.device, device_pages=reliable)

    @property
    def tier_stats(self):
        return self.manager.stats().tiers

    def sync(self, method=None, **options):
        # The one thing that `sync` asks of its caller.
        if any(f.results is None and all(j.withdrawn for j in f.jobs) for f in self.flights):
            self.finish_flights()
        (method or self.tiers.sync)(self.device, **options)
        for request in self.running():
            if request.seq.num_computed != len(request.values):
                assert not self.busy(request)
                self.assume_hit(request)

    def admit_and_wait(self, tokens, **identity):
        request = self.admit(tokens, **identity)
        self.sync(wait=True)
        return request

    def serve(self, tokens, num_new=0, chunk=2**30, **identity):
        request = self.admit_and_wait(tokens, **identity)
        self.deliver_all(request)
        while len(request.values) < len(tokens) + num_new:
            self.step([Job(request, self.manager.chunk_len(request.seq, chunk))])
            self.deliver_all(request)
            self.sync()
        self.release(request)
        self.sync()
        self.check()
        return request

    def hit(self, tokens, **identity):
        """Serve a prompt, which checks all that it reuses, and return how much that was."""
        return self.serve(tokens, **identity).seq.num_cached

    def flush(self):
        self.sync(self.tiers.flush)

    def evict_host(self):
        index = self.tiers._tiering.index
        for group, ledger in enumerate(index.ledgers):
            ledger.drop(index.take(group, ledger.num_available))

    def restart(self):
        """As a new process would: only storage is left."""
        self.count_tiers()
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of lost pages
            self.tiers.close()
        version = f"weights {self.weights}"
        self.manager = kvjax.CacheManager(self.plan, weight_version=version, **self.options)
        self.device, self.requests, self.flights = Device(self.plan), [], []
        self.attach_tiers()

    def count_tiers(self):
        self.seen.update({k: v for k, v in vars(self.tier_stats).items() if isinstance(v, int)})

    def op_sync(self, rng):
        self.threads.time += self.faults.choice([0.01] * 40 + [2] * 2 + [40])
        self.threads.run(lambda: self.faults.random() < 0.6)
        self.sync()

    def op_admit_and_wait(self, rng):
        self.op_admit(rng)
        self.sync(wait=True)

    def op_finish(self, rng):
        """See a request through, so that there are whole prefixes to come back to."""
        self.finish_flights()
        if running := [r for r in self.running() if len(r.tokens) < self.plan.context_len]:
            request = rng.choice(running)
            with contextlib.suppress(kvjax.OutOfPagesError):
                self.prefill(request, rng.choice([8, 64]))
            self.release(request)
            self.history.append((request.tokens, request.arguments | {"content": request.content}))

    def op_crowd_out(self, rng):
        """Evict as other traffic would."""
        self.sync()
        tree, offloader = self.books.tree, self.tiers._tiering.offloader
        arena = rng.choice(tree.arenas)
        self.tiers._pool.cache = self.device
        self.books.guard.is_changing = True
        offloader.make_room(arena, rng.randint(arena.num_free, num_available(tree, arena)))
        offloader.copy([])
        self.books.guard.is_changing = False

    def op_flush(self, rng):
        self.flush()
        assert self.tier_stats.pending_pages == 0

    def op_come_back(self, rng):
        """A request that arrives after a long while, when only storage has its prefix."""
        self.op_finish(rng)
        self.flush()
        self.books.guard.is_changing = True  # As in the manager's own calls, in case of Ctrl-C.
        self.evict_device()
        self.evict_host()
        self.books.guard.is_changing = False
        self.op_admit_and_wait(rng)

    def op_purge(self, rng):
        if not self.history:
            return
        self.sync()
        tokens, identity = rng.choice(self.history)
        identity = {name: value for name, value in identity.items() if name != "priority"}
        refusals = kvjax.SequenceError, kvjax.InvalidArgumentError, kvjax.StorageError
        with contextlib.suppress(*refusals):
            self.tiers.purge(self.device, tokens, **identity, keep=rng.choice([0, 2, 5]))
            self.seen["purged"] += 1

    def op_invalidate(self, rng):
        same = self.manager.weight_version
        self.invalidate(rng.choice([f"weights {self.weights + 1}"] * 4 + [None, same]))

    def op_restart(self, rng):
        self.restart()

    def op_export(self, rng):
        if idle := self.idle():
            request = rng.choice(idle)
            self.deliver_all(request)
            with self.may_refuse(kvjax.SequenceError, kvjax.InvalidArgumentError):
                data = self.handover.export(self.device, request.seq)
                arguments = request.arguments | {"content": request.content}
                made_by = self.weights, self.manager.weight_version
                self.parcel = data, len(request.values), list(request.tokens), arguments, made_by

    def op_receive(self, rng):
        """Admit the sequence that was exported, perhaps reserve its pages, and later fill them."""
        if self.parcel is None or self.parcel[4] != (self.weights, self.manager.weight_version):
            return
        data, length, tokens, arguments, _ = self.parcel
        self.finish_flights()
        request, parcel = self.awaited or (None, None)
        self.awaited = None
        if parcel is not self.parcel or not any(request is other for other in self.running()):
            request = None
            with self.may_refuse(kvjax.CapacityError, kvjax.InvalidArgumentError):
                request = self.admit(tokens, **arguments)
                request.arguments = arguments
        if request is None:
            return
        with self.may_refuse(kvjax.OutOfPagesError, kvjax.SequenceError, kvjax.StorageError):
            if rng.random() < 0.4:
                self.handover.reserve(request.seq, length)
                self.awaited = request, self.parcel
                return
            self.handover.receive(self.device, request.seq, data)
            assert request.seq.num_computed >= length
            reused = request.tokens[: request.seq.num_computed]
            request.values = request.continued([], reused, self.weights)
            self.seen["received"] += 1
            if request.seq.num_computed == len(request.tokens):
                self.extend(request, [0])

    def check(self):
        super().check()
        for host, ledger in zip(
            self.tiers._pool.arenas, self.tiers._tiering.index.arenas, strict=True
        ):
            host._shares[0][0]._pools[0][ledger.free.peek()] = np.nan

    def drain(self):
        """As on the device, everything on the host must be evictable once nothing runs."""
        self.flush()
        super().drain()
        self.flush()
        self.count_tiers()
        assert not any(ledger.num_held for ledger in self.tiers._tiering.index.ledgers)
        self.evict_host()
        self.manager.audit()
        assert not list(self.books.tree.nodes())
        self.tiers.close()
