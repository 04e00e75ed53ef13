"""A manager driven against a NumPy device whose every slot says which prefix wrote it.

The device sees nothing but `step.inputs`. Each step checks that all a sequence can attend to holds
the value written for exactly its prefix and identity, so a wrong hit, a stale table entry, a lost
copy and a page freed too early all show up as a wrong value.
"""

import dataclasses
import zlib

import numpy as np

import kvjax
from kvjax import MHA, LayerSpec, ModelSpec, RecurrentState, Retention, StateTensor
from kvjax.manager.manager import books_of
from kvjax.planning import plan as make_plan
from kvjax.prefix.eviction import make_room, num_available
from tests.support.simulated_device import POISON, Device

HEADS = MHA(1, 8, 8)
STATE = RecurrentState((), StateTensor((2,), "float32"))
FULL = LayerSpec(HEADS)
WINDOW = LayerSpec(HEADS, Retention("window", 6))
CHUNKED = LayerSpec(HEADS, Retention("chunked", 8))
RECURRENT = LayerSpec(state=STATE)
SPANNING = LayerSpec(state=RecurrentState((), StateTensor((160,), "float32")))
OTHER_SPANNING = LayerSpec(state=RecurrentState((), StateTensor((16,), "float32")))
"""By default, the states of these two lie in pages of KV."""
MODELS = {
    "full": (FULL,),
    "window": (WINDOW,),
    "chunked": (CHUNKED,),
    "recurrent": (RECURRENT,),
    "full+window": (FULL, WINDOW),
    "full+3 windows": (FULL, WINDOW, WINDOW, WINDOW),
    "full+recurrent": (FULL, RECURRENT),
    "mixed": (FULL, WINDOW, CHUNKED, RECURRENT),
    "full+spanning": (FULL, SPANNING),
    "mixed, spanning": (FULL, WINDOW, SPANNING, OTHER_SPANNING),
    "encoder-decoder": (LayerSpec(HEADS, cross_attention=HEADS),),
}


def tiny_plan(model="full", *, page_size=4, num_pages=24, context_len=64, pair_keys=False, **more):
    """Groups of the same page shape share an arena, unless `more` sizes them."""
    layers = MODELS[model] if isinstance(model, str) else model
    has_encoder = any(layer.cross_attention for layer in layers)
    spec = ModelSpec(layers, context_len, max_encoder_len=8 * has_encoder)
    options = {"max_running_requests": 5, "kv_dtype": "float32"}
    if SPANNING in layers:
        more.pop("max_mamba_cache_size", None)
    elif any(layer.state for layer in layers):
        options |= {"max_mamba_cache_size": 10, "states_per_request": 1}
    options |= more
    plan = make_plan(spec, max_total_tokens=num_pages * page_size, page_size=page_size, **options)
    return dataclasses.replace(plan, pair_keys=pair_keys)


def crowded_plan(model, **options):
    """A shared arena with room for two requests' states, and rows for five."""
    plan = tiny_plan(model, max_running_requests=2, **options)
    return dataclasses.replace(plan, max_running_requests=5, table_shape=(5, plan.table_shape[1]))


def evict_all(manager):
    tree = books_of(manager).tree
    for arena in tree.arenas:
        make_room(tree, arena, num_available(tree, arena))


def mix(*values):
    """A deterministic 62-bit hash of integers."""
    return hash(values) & (2**62 - 1)


def label(value):
    return zlib.crc32(repr(value).encode())


@dataclasses.dataclass(eq=False)
class Request:
    """The naive model of one sequence: plain lists, and no pages."""

    seq: kvjax.Sequence
    tokens: list
    known: int
    """How many of `tokens` the manager has been told."""
    identity: int
    content: list
    encoder_len: int
    arguments: dict = dataclasses.field(default_factory=dict)
    """What it was admitted with, for those who want to admit it again."""
    values: list = dataclasses.field(default_factory=list)
    """The hash of the prefix up to each computed position, with the weights that computed it."""

    def embed(self, position, token):
        digests = [label(item) for item in self.content if item.start <= position < item.end]
        return mix(token, *digests)

    def continued(self, values, tokens, weights):
        values = list(values)
        for position, token in enumerate(tokens, len(values)):
            previous = values[-1] if values else self.identity
            values.append(mix(previous, self.embed(position, token), weights))
        return values


@dataclasses.dataclass
class Job:
    """One request's part in a step."""

    request: Request
    count: int
    drafts: list = dataclasses.field(default_factory=list)
    parents: list = dataclasses.field(default_factory=list)
    path: list = dataclasses.field(default_factory=list)
    next_token: int = 0
    """What the model samples if this step reaches the end of the request's tokens."""
    hide_drafts: bool = False
    """Whether the manager gets only the number of drafts."""
    withdrawn: bool = False


@dataclasses.dataclass(eq=False)
class Flight:
    """A prepared step, and once it has run, each job's tokens and values after it."""

    step: kvjax.Step
    jobs: list
    weights: int
    results: list | None = None
    views: dict | None = None
    """By group, the page table and the slots that the host gave for it."""


class Simulation:
    def __init__(self, plan, **options):
        self.plan = plan
        self.manager = kvjax.CacheManager(plan, **options)
        self.device = Device(plan)
        self.requests = []
        self.flights = []
        self.weights = 0
        self.sampled, self.newest = [], 0
        """The requests of the newest committed step, and its number."""

    @property
    def books(self):
        return books_of(self.manager)

    def evict_device(self):
        evict_all(self.manager)

    def running(self):
        return [request for request in self.requests if request.seq.status == "running"]

    # Sequences.

    def admit(self, tokens, salt=None, adapter=None, content=(), encoder=None, **options):
        seq = self.manager.admit(tokens, salt, adapter, content=content, encoder=encoder, **options)
        identity = label((salt, adapter, encoder))
        encoder_len = encoder.num_tokens if encoder else 0
        request = Request(seq, list(tokens), len(tokens), identity, list(content), encoder_len)
        self.requests.append(request)
        self.assume_hit(request)
        return request

    def assume_hit(self, request):
        """Whatever was reused must be what today's weights would compute."""
        assert request.seq.num_computed < request.known
        reused = request.tokens[: request.seq.num_computed]
        request.values = request.continued([], reused, self.weights)

    def deliver(self, requests):
        """Tell the manager one outstanding id of each request."""
        self.manager.append([r.seq for r in requests], [r.tokens[r.known] for r in requests])
        for request in requests:
            request.known += 1

    def deliver_all(self, request):
        self.manager.extend(request.seq, request.tokens[request.known :])
        request.known = len(request.tokens)

    def extend(self, request, tokens, digest=None):
        self.deliver_all(request)
        start = request.known
        content = [kvjax.Content(start, start + len(tokens), digest)] if digest else []
        self.manager.extend(request.seq, tokens, content=content)
        request.tokens += tokens
        request.content = request.content + content
        request.known += len(tokens)

    def release(self, request):
        self.manager.release(request.seq)
        self.requests.remove(request)
        self.withdraw(request)

    def retract(self, request):
        self.manager.retract(request.seq)
        self.withdraw(request)

    def withdraw(self, request):
        for flight in self.flights:
            for job in flight.jobs:
                job.withdrawn |= job.request is request

    def resume(self, request):
        self.deliver_all(request)
        self.manager.resume(request.seq)
        self.assume_hit(request)

    def fork(self, request, next_tokens):
        """Fork once per entry; each fork samples that token where the parent sampled its own."""
        while request.known < len(request.values):
            self.deliver([request])
        children = []
        seqs = self.manager.fork(request.seq, len(next_tokens))
        for seq, token in zip(seqs, next_tokens, strict=True):
            child = dataclasses.replace(request, seq=seq, tokens=request.tokens[: request.known])
            self.requests.append(child)
            self.rewound(child, min(len(request.values), child.known - self.plan.pair_keys))
            if len(request.values) == request.known:
                self.extend(child, [token])
            children.append(child)
        return children

    def truncate(self, request, length, next_token=0):
        self.deliver_all(request)
        is_cut = length < request.known
        self.manager.truncate(request.seq, length)
        request.content = [item for item in request.content if item.start < length]
        request.tokens, request.known = request.tokens[:length], length
        self.rewound(request, min(len(request.values), length - (is_cut and self.plan.pair_keys)))
        if request.seq.num_computed == length:
            self.extend(request, [next_token])

    def rewound(self, request, expected):
        """The KV up to `expected` stays, unless the manager had to fall back to the cache."""
        computed = request.seq.num_computed
        forgets = {group.retention.kind for group in self.plan.groups} - {"full", "encoder"}
        assert computed == expected or (forgets and computed < request.known)
        if not self.books.rows.state_of(request.seq).publishes:
            request.values = request.values[:computed]
        else:
            request.values = request.continued([], request.tokens[:computed], self.weights)

    def invalidate(self, weight_version=None):
        self.manager.invalidate(weight_version)
        self.weights += 1

    def reset(self):
        self.manager.reset()
        self.flights.clear()
        self.device = Device(self.plan)

    # Steps.

    def busy(self, request):
        return any(job.request is request and not job.withdrawn for job in self.jobs())

    def jobs(self):
        return [job for flight in self.flights for job in flight.jobs]

    def prepare(self, jobs):
        options = {}
        if any(job.drafts for job in jobs):
            options["drafts"] = [len(j.drafts) if j.hide_drafts else j.drafts for j in jobs]
            options["draft_parents"] = [job.parents for job in jobs]
        seqs, counts = [job.request.seq for job in jobs], [job.count for job in jobs]
        step = self.manager.prepare(seqs, counts, **options)
        self.flights.append(Flight(step, jobs, self.weights))
        self.check_tokens(step, jobs)
        self.flights[-1].views = {
            g: (step.page_table(g), None if group.retention.is_encoder else step.slots(g))
            for g, group in enumerate(self.plan.groups)
            if not group.retention.is_state
        }
        return self.flights[-1]

    def check_tokens(self, step, jobs):
        expected = []
        for job in jobs:
            request, start = job.request, len(job.request.values)
            positions = range(start, start + job.count)
            expected += [request.tokens[p] if p < request.known else -1 for p in positions]
            expected += [-1] * len(job.drafts) if job.hide_drafts else job.drafts
        assert np.maximum(step.token_ids[: step.num_tokens], -1).tolist() == expected

    def run(self, flight):
        """Do on the device what a model would: write every group, then read and check it."""
        fields = self.device.begin(flight.step.inputs)
        outputs = [self.compute(job, flight.weights) for job in flight.jobs]
        states = self.device.read_states(fields)
        for i, (job, output) in enumerate(zip(flight.jobs, outputs, strict=True)):
            self.write(fields, i, job, *output[:2])
        for i, (job, output) in enumerate(zip(flight.jobs, outputs, strict=True)):
            if not job.withdrawn:
                self.verify(fields, i, job, output[0], [state[i] for state in states])
        flight.results = [output[2] for output in outputs]
        self.check_views(flight, fields)

    def check_views(self, flight, fields):
        """What the step says on the host is what the device's tables say."""
        size, first = self.plan.page_size, 0
        for i in range(len(flight.jobs)):
            row, end, count = fields.rows[i], fields.seq_lens[i], fields.query_lens[i]
            for g, (table, slots) in flight.views.items():
                start, stop = 0, fields.encoder_lens[i] if slots is None else end
                if slots is not None:
                    pages, offsets = self.device.index(g, row, range(end - count, end))
                    assert (slots[first : first + count] == pages * size + offsets).all()
                    start = self.plan.groups[g].retention.first_needed(end - count)
                columns = slice(start // size, -(-stop // size))
                assert (table[i, columns] == self.device.tables[g][row, columns]).all()
                assert not table[i, columns.stop :].any()
            first += count

    def compute(self, job, weights):
        """Each slot's value, each new position's state, and the request after acceptance."""
        if job.withdrawn:
            return None, None, None
        request, start = job.request, len(job.request.values)
        base = start + job.count
        values = request.continued(request.values, request.tokens[start:base], weights)
        branches = {-1: values}
        for i, (token, parent) in enumerate(zip(job.drafts, job.parents, strict=True)):
            branches[i] = request.continued(branches[parent], [token], weights)
        states = [branch[-1] for branch in branches.values()]
        final = branches[job.path[-1] if job.path else -1]
        news = [job.drafts[i] for i in job.path] + [job.next_token] * (base == len(request.tokens))
        stored = values + states[1:]
        if self.plan.pair_keys:
            tokens = request.tokens + news
            paired = [mix(v, request.embed(p + 1, tokens[p + 1])) for p, v in enumerate(final)]
            stored = paired[:base] + states[1:]
            for depth, i in enumerate(job.path):
                stored[base + i] = paired[base + depth]
        return stored, values[start:-1] + states, (final, news)

    def write(self, fields, i, job, stored, states):
        device, end = self.device, fields.seq_lens[i]
        start = end - fields.query_lens[i]
        for g in device.table_groups:
            if self.plan.groups[g].retention.kind != "encoder":
                index = device.index(g, fields.rows[i], range(start, end))
                device.memory(g)[index] = POISON if job.withdrawn else np.array(stored[start:]) + g
            elif fields.encoder_writes[i]:
                positions = np.arange(fields.encoder_lens[i])
                index = device.index(g, fields.rows[i], positions)
                device.memory(g)[index] = job.request.identity + positions
        for s, g in enumerate(device.state_groups):
            drafts = fields.draft_slots[s, i, : len(job.drafts)]
            slots = [fields.state_slots[s, 1, i], *drafts]
            inside = fields.checkpoint_slots[s, i] > 0
            slots += list(fields.checkpoint_slots[s, i, inside])
            lens = fields.checkpoint_lens[i, inside].tolist()
            assert lens == sorted(set(lens) & set(range(1, job.count)))
            values = POISON
            if not job.withdrawn:
                values = [*states[job.count - 1 :], *(states[n - 1] for n in lens)]
                values = np.array(values)[:, None, None] + g
            device.memory(g)[device.state_pages(g, slots)] = values

    def verify(self, fields, i, job, stored, states):
        device, request, start = self.device, job.request, len(job.request.values)
        assert fields.seq_lens[i] == len(stored)
        for g in device.table_groups:
            retention = self.plan.groups[g].retention
            if retention.kind == "encoder":
                positions = np.arange(request.encoder_len)
                expected = request.identity + positions
            else:
                positions = np.arange(retention.first_needed(start), len(stored))
                expected = np.array(stored)[positions] + g
            found = device.memory(g)[device.index(g, fields.rows[i], positions)]
            assert (found == expected).all(), f"group {g}, positions {positions[found != expected]}"
        for s, g in enumerate(device.state_groups):
            assert (fields.state_slots[s, 0, i] == 0) == (start == 0)
            assert not start or (states[s] == request.values[-1] + g).all()

    def commit(self, flight):
        has_drafts = any(job.drafts for job in flight.jobs)
        self.manager.commit(flight.step, [j.path for j in flight.jobs] if has_drafts else None)
        self.flights.remove(flight)
        if not 0 < flight.step.number < self.newest:
            self.sampled = [job.request for job in flight.jobs if not job.withdrawn]
            self.newest = max(self.newest, flight.step.number)
        for job, result in zip(flight.jobs, flight.results, strict=True):
            if not job.withdrawn:
                request = job.request
                request.values = result[0]
                request.tokens = request.tokens + result[1]
                request.known += 0 if job.hide_drafts else len(job.path)

    def step(self, jobs):
        flight = self.prepare(jobs)
        self.run(flight)
        self.commit(flight)
        return flight.step

    def loop(self, requests, reserved, samples):
        """Run a loop in which each request stops after its samples, or at the context's end."""
        step = self.manager.prepare_loop([request.seq for request in requests], reserved)
        fields = self.device.begin(step.inputs)
        fields = fields._replace(
            seq_lens=fields.seq_lens.copy(), state_slots=fields.state_slots.copy()
        )
        sampled = np.full((step.bucket.num_seqs, step.bucket.num_steps), -1, np.int32)
        for turn in range(step.bucket.num_steps):
            states = self.device.read_states(fields)
            for i, (request, own) in enumerate(zip(requests, samples, strict=True)):
                if turn < min(len(own), fields.num_steps[i]):
                    job = Job(request, 1, next_token=own[turn])
                    stored, written, (values, new) = self.compute(job, self.weights)
                    self.write(fields, i, job, stored, written)
                    self.verify(fields, i, job, stored, [state[i] for state in states])
                    request.values, request.tokens = values, request.tokens + new
                    request.known, sampled[i, turn] = len(request.tokens), own[turn]
            fields.seq_lens[:] += 1
            fields.state_slots[:, 0] = fields.state_slots[:, 1]
        self.manager.commit(step, sampled=sampled)
        self.sampled, self.newest = [], max(self.newest, step.number)

    def prefill(self, request, chunk=2**30):
        """Compute the request's tokens, and deliver the one that it samples."""
        end = len(request.tokens)
        self.deliver_all(request)
        while len(request.values) < end:
            self.step([Job(request, self.manager.chunk_len(request.seq, chunk))])
        self.deliver_all(request)

    def decode(self, requests, num_steps=1, token=0):
        for _ in range(num_steps):
            self.step([Job(request, 1, next_token=token) for request in requests])
            self.deliver(requests)

    def serve(self, tokens, num_new=0, chunk=2**30, **identity):
        """Admit, prefill, decode and release. Returns the request."""
        request = self.admit(tokens, **identity)
        self.prefill(request, chunk)
        self.decode([request], num_new)
        self.release(request)
        self.check()
        return request

    def check(self):
        self.manager.audit()
        for request in self.running():
            assert request.seq.num_computed == len(request.values)
            assert request.seq.token_ids.tolist() == request.tokens[: request.known]
        for arena, memory in enumerate(self.device.arenas):
            memory[self.manager.free_pages(arena)] = POISON

    def assert_nothing_held(self):
        self.manager.audit()
        for group in self.manager.stats().groups.values():
            assert group.pinned == 0
        for arena in self.books.tree.arenas:
            assert num_available(self.books.tree, arena) == arena.free.capacity
