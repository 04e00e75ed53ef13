"""Every operation of the manager, with random arguments. Each takes a `random.Random`."""

import collections
import contextlib

import pytest

import kvjax
from tests.support.simulation import Job, Simulation

VOCABULARY = 3
"""So few that prompts share prefixes and outputs agree by chance."""


class RandomOps(Simulation):
    WEIGHTS = (
        ("op_admit", 14),
        ("op_step", 28),
        ("op_prepare", 10),
        ("op_advance", 12),
        ("op_loop", 3),
        ("op_drop", 2),
        ("op_deliver", 6),
        ("op_extend", 2),
        ("op_release", 10),
        ("op_retract", 3),
        ("op_resume", 4),
        ("op_fork", 4),
        ("op_truncate", 3),
        ("op_invalidate", 0.4),
        ("op_reset", 0.2),
    )

    def __init__(self, plan, **options):
        super().__init__(plan, **options)
        self.history = collections.deque(maxlen=8)
        self.seen = collections.Counter()
        """How often each notable outcome happened."""

    def random_op(self, rng):
        names, weights = zip(*self.WEIGHTS, strict=True)
        getattr(self, rng.choices(names, weights)[0])(rng)

    @contextlib.contextmanager
    def may_refuse(self, *errors):
        """A refusal is fine, if it changes nothing."""
        before = self.manager.fingerprint()
        try:
            yield
        except errors as error:
            self.seen[type(error).__name__] += 1
            assert self.manager.fingerprint() == before

    def idle(self):
        return [request for request in self.running() if not self.busy(request)]

    def op_admit(self, rng):
        tokens, identity = [], {"salt": rng.choice([None] * 4 + ["a", b"a"]), "content": []}
        identity |= {"adapter": rng.choice([None] * 5 + ["a"]), "priority": rng.randrange(3)}
        if self.plan.max_encoder_len:
            identity["encoder"] = kvjax.EncoderInput(rng.choice([3, 8]), rng.choice("xy"))
        if self.history and rng.random() < 0.7:
            tokens, identity = rng.choice(self.history)
            tokens = tokens[: rng.choice([len(tokens), rng.randint(0, len(tokens))])]
        tokens = (tokens + random_tokens(rng, rng.randint(0, 14)))[: self.plan.context_len - 8]
        tokens = tokens or [0]
        content = [item for item in identity["content"] if item.end <= len(tokens)]
        if rng.random() < 0.15:
            start = rng.randrange(len(tokens))
            end = rng.randint(start + 1, len(tokens))
            content = [kvjax.Content(start, end, rng.choice(["cat", "car"]))]
        identity = identity | {"content": content}
        with self.may_refuse(kvjax.TooManySequencesError, kvjax.InvalidArgumentError):
            request = self.admit(tokens, **identity)
            request.arguments = identity
            self.history.append((tokens, identity))
            self.seen["hit"] += request.seq.num_cached > 0
            self.seen["short hit"] += request.seq.limited_by is not None

    def random_jobs(self, rng, first=()):
        requests = [r for r in self.idle() if len(r.values) < self.plan.context_len]
        requests = rng.sample(requests, rng.randint(min(1, len(requests)), len(requests)))
        requests = [*first, *requests][: self.plan.max_running_requests]
        for request in requests:
            # An id arrives at most one step late, and the device has the last step's only.
            is_on_device = not self.flights and any(request is r for r in self.sampled)
            while request.known < len(request.values) or (
                request.known < len(request.tokens) and not (is_on_device and rng.random() < 0.6)
            ):
                self.deliver([request])
        jobs = [self.random_job(rng, request) for request in requests]
        while (
            len(jobs) > 1 and sum(j.count + len(j.drafts) for j in jobs) > self.plan.max_step_tokens
        ):
            jobs.pop()
        return jobs

    def random_job(self, rng, request):
        start, limit = len(request.values), self.plan.context_len
        left = max(1, min(request.known, limit) - start)
        count = rng.choice([left, rng.randint(1, left), self.manager.chunk_len(request.seq, left)])
        job = Job(request, count, next_token=rng.randrange(VOCABULARY))
        room = min(self.plan.num_draft_tokens, limit - start - count)
        if room and start + count == len(request.tokens) and rng.random() < 0.5:
            job.drafts = random_tokens(rng, rng.randint(1, room))
            is_tree = rng.random() < 0.6
            job.parents = [
                rng.randrange(-1, i) if is_tree else i - 1 for i in range(len(job.drafts))
            ]
            job.hide_drafts = request.known < len(request.tokens) or rng.random() < 0.3
            last = rng.randrange(-1, len(job.drafts))
            while last >= 0:
                job.path.insert(0, last)
                last = job.parents[last]
            self.seen["moved path"] += job.path != list(range(len(job.path)))
        return job

    def op_prepare(self, rng):
        jobs = self.random_jobs(rng)
        with self.may_refuse(kvjax.OutOfPagesError):
            self.seen[self.prepare(jobs).step.bucket.kind] += 1

    def op_advance(self, rng):
        """Run or commit the oldest step that is ready for it."""
        waiting = [flight for flight in self.flights if flight.results is None]
        done = [flight for flight in self.flights if flight.results is not None]
        if waiting and (not done or rng.random() < 0.5):
            self.run(waiting[0])
        elif done:
            self.commit(rng.choice(done))

    def op_step(self, rng):
        self.op_prepare(rng)
        self.finish_flights()

    def op_loop(self, rng):
        if self.plan.max_decode_steps == 1:
            return
        self.finish_flights()
        ready = [r for r in self.running() if len(r.values) + 1 == len(r.tokens)]
        requests = [r for r in ready if len(r.values) < self.plan.context_len]
        requests = requests[: self.plan.max_step_tokens]
        for request in requests:
            self.deliver_all(request)
        reserved = [rng.randint(1, self.plan.max_decode_steps) for _ in requests]
        samples = [random_tokens(rng, rng.choice([n, rng.randint(1, n)])) for n in reserved]
        with self.may_refuse(kvjax.OutOfPagesError):
            self.loop(requests, reserved, samples)
            self.seen["loop"] += bool(requests)

    def finish_flights(self):
        for flight in list(self.flights):
            if flight.results is None:
                self.run(flight)
            self.commit(flight)

    def op_drop(self, rng):
        """Cancel a step that has not run, or just prepare one of its sequences again."""
        self.op_prepare(rng)
        waiting = [flight for flight in self.flights if flight.results is None]
        if not waiting:
            return
        flight = rng.choice(waiting)
        requests = [job.request for job in flight.jobs if not job.withdrawn]
        if requests and rng.random() < 0.5:
            jobs, before = self.random_jobs(rng, requests[:1]), len(self.flights)
            with self.may_refuse(kvjax.OutOfPagesError):
                self.prepare(jobs)
            if len(self.flights) == before:
                self.seen["kept after a refusal"] += 1
                return
        else:
            self.manager.cancel(flight.step)
        self.flights.remove(flight)
        with pytest.raises(kvjax.SequenceError, match="cancelled"):
            self.manager.commit(flight.step)
        self.seen["dropped"] += 1

    def op_deliver(self, rng):
        late = [request for request in self.requests if request.known < len(request.tokens)]
        self.deliver(rng.sample(late, rng.randint(0, len(late))))

    def op_extend(self, rng):
        if roomy := [r for r in self.requests if len(r.tokens) < self.plan.context_len - 8]:
            request = rng.choice(roomy)
            if not self.busy(request):
                tokens = random_tokens(rng, rng.randint(1, 7))
                self.extend(request, tokens, rng.choice([None, None, "cat", "car"]))

    def op_release(self, rng):
        if self.requests:
            request = rng.choice(self.requests)
            self.release(request)
            self.history.append((request.tokens, request.arguments | {"content": request.content}))
            if rng.random() < 0.3:
                self.manager.release(request.seq)

    def op_retract(self, rng):
        if running := self.running():
            self.retract(rng.choice(running))

    def op_resume(self, rng):
        if retracted := [r for r in self.requests if r.seq.status == "retracted"]:
            request = rng.choice(retracted)
            self.deliver_all(request)
            with self.may_refuse(kvjax.TooManySequencesError, kvjax.InvalidArgumentError):
                self.resume(request)

    def op_fork(self, rng):
        if idle := [r for r in self.idle() if len(r.tokens) < self.plan.context_len]:
            request = rng.choice(idle)
            while request.known < len(request.values):
                self.deliver([request])
            with self.may_refuse(kvjax.TooManySequencesError):
                self.fork(request, random_tokens(rng, rng.randint(1, 2)))
                self.seen["fork"] += 1

    def op_truncate(self, rng):
        if idle := self.idle():
            request = rng.choice(idle)
            longest = min(len(request.tokens), self.plan.context_len)
            length = rng.choice([rng.randint(1, longest), max(1, longest - rng.randrange(4))])
            self.truncate(request, length, rng.randrange(VOCABULARY))

    def op_invalidate(self, rng):
        self.invalidate(f"weights {self.weights + 1}")

    def op_reset(self, rng):
        self.reset()

    def drain(self):
        """Release everything; then all cached pages must really be evictable."""
        self.finish_flights()
        for request in list(self.requests):
            self.release(request)
        self.assert_nothing_held()
        self.evict_device()
        self.manager.audit()
        assert self.manager.stats().num_nodes == 0


def random_tokens(rng, count):
    return [rng.randrange(VOCABULARY) for _ in range(count)]
