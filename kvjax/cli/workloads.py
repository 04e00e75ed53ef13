"""Generated traffic of several shapes, for `kvjax replay` without a trace."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator

from kvjax.cli.traces import TraceRequest

Blocks = list[int]


class _Source:
    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self._ids = itertools.count()

    def fresh(self, low: int, high: int) -> Blocks:
        return list(itertools.islice(self._ids, self.rng.randint(low, high)))

    def popular(self, items: list[Blocks]) -> Blocks:
        """Zipf's law: the chance of an item falls with its index."""
        return items[int((len(items) + 1) ** self.rng.random()) - 1]

    def dialogues(
        self,
        opening: Callable[[], Blocks],
        goes_on: Callable[[int], bool],
        mean_gap: float,
    ) -> Iterator[Blocks]:
        """Interleaved histories that grow by a turn, and return after about `mean_gap` requests."""
        waiting: list[tuple[float, int, Blocks]] = []
        for now in itertools.count():
            is_due = waiting and waiting[0][0] <= now
            _, turn, history = heapq.heappop(waiting) if is_due else (now, 0, opening())
            history = history + self.fresh(1, 4)
            if goes_on(turn + 1) and len(history) < 200:
                gap = self.rng.expovariate(1 / mean_gap)
                heapq.heappush(waiting, (now + gap, turn + 1, history))
            yield history


def _chat(source: _Source) -> Iterator[Blocks]:
    """People who leave after any turn with the same chance, behind a few system prompts."""
    prompts = [source.fresh(1, 4) for _ in range(8)]
    return source.dialogues(
        lambda: source.popular(prompts) + source.fresh(0, 20),
        lambda turn: source.rng.random() < 0.6,
        mean_gap=150,
    )


def _agents(source: _Source) -> Iterator[Blocks]:
    """Tool loops that return quickly for twenty turns and then never again."""
    tools = source.fresh(12, 12)
    return source.dialogues(lambda: tools + source.fresh(4, 30), lambda turn: turn < 20, 40)


def _documents(source: _Source) -> Iterator[Blocks]:
    """Questions about a library in which some documents are far more popular than others."""
    library = [source.fresh(4, 60) for _ in range(2000)]
    while True:
        yield source.popular(library) + source.fresh(1, 1)


def _drift(source: _Source) -> Iterator[Blocks]:
    """Documents again, but the popular ones are replaced every 500 requests."""
    while True:
        library = [source.fresh(4, 60) for _ in range(150)]
        for _ in range(500):
            yield source.popular(library) + source.fresh(1, 1)


def _mixed(source: _Source) -> Iterator[Blocks]:
    """All of the above at once, among long prompts that are never seen again."""
    streams = [_chat(source), _agents(source), _documents(source), _drift(source)]
    while True:
        is_one_off = source.rng.random() < 0.3
        yield source.fresh(10, 80) if is_one_off else next(source.rng.choice(streams))


WORKLOADS = {
    "mixed": _mixed,
    "chat": _chat,
    "agents": _agents,
    "documents": _documents,
    "drift": _drift,
}


def generate_trace(name: str, seed: int, block_tokens: int = 512) -> Iterator[TraceRequest]:
    """An endless, reproducible stream of requests."""
    source = _Source(seed)
    for index, blocks in enumerate(WORKLOADS[name](source)):
        length = len(blocks) * block_tokens
        yield TraceRequest(length, blocks, source.rng.randint(16, 512), index)
