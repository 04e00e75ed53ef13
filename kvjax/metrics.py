"""A manager's statistics as Prometheus metrics."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.manager import CacheManager, Stats

_Sample = tuple[str, str, dict[str, str], int]
"""A metric's name, its help text, the sample's labels, and its value."""


class PrometheusCollector:
    """Register one with `prometheus_client.REGISTRY.register`. Any thread may scrape it.

    Args:
        manager: One manager, or several by name or in a list. That name or index is then the
            label `replica`.
        labels: Added to every sample.
    """

    def __init__(
        self,
        manager: CacheManager | Mapping[str, CacheManager] | Sequence[CacheManager],
        *,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        try:
            from prometheus_client import core
        except ImportError as error:
            raise UnsupportedError(
                "PrometheusCollector needs the client library: pip install prometheus-client."
            ) from error
        common = {str(key): str(value) for key, value in (labels or {}).items()}
        named: Any = dict(enumerate(manager)) if isinstance(manager, list | tuple) else manager
        self._core = core
        self._managers: list[tuple[CacheManager, dict[str, str]]] = (
            [(each, common | {"replica": str(name)}) for name, each in named.items()]
            if isinstance(named, Mapping)
            else [(named, common)]
        )
        for each, _ in self._managers:
            if not isinstance(each, CacheManager):
                raise InvalidArgumentError(f"Expected a CacheManager, not {type(each).__name__}.")

    def describe(self) -> list[Any]:
        """Empty, so that a registry accepts several collectors with different labels."""
        return []

    def collect(self) -> Iterator[Any]:
        families: dict[str, Any] = {}
        for name, text, labels, value in self._all_samples():
            if name not in families:
                is_counter = name.endswith("_total")
                kind = (
                    self._core.CounterMetricFamily if is_counter else self._core.GaugeMetricFamily
                )
                families[name] = kind(f"kvjax_{name}", text)
            families[name].add_sample(f"kvjax_{name}", labels, value)
        yield from families.values()

    def _all_samples(self) -> Iterator[_Sample]:
        for manager, own in self._managers:
            for name, text, labels, value in _samples(manager.stats()):
                yield name, text, own | labels, value


def _samples(stats: Stats) -> Iterator[_Sample]:
    yield "running_sequences", "Sequences that hold a row.", {}, stats.num_running
    yield "tree_nodes", "Nodes in the prefix tree.", {}, stats.num_nodes
    yield "requests_total", "Sequences admitted.", {}, stats.num_requests
    yield "retractions_total", "Sequences retracted.", {}, stats.num_retractions
    yield "steps_total", "Steps committed.", {}, stats.num_steps
    yield "prompt_tokens_total", "Prompt tokens admitted.", {}, stats.prompt_tokens
    yield "hit_tokens_total", "Prompt tokens reused.", {}, stats.hit_tokens
    for name, group in stats.groups.items():
        labels = {"group": name}
        yield "capacity_pages", "Device pages.", labels, group.capacity
        for state in ("free", "pinned", "evictable"):
            yield "pages", "Device pages by use.", labels | {"state": state}, getattr(group, state)
        yield "evicted_pages_total", "Device pages evicted.", labels, group.evicted
        text = "Matched tokens recomputed for want of this group's window or state."
        yield "lost_hit_tokens_total", text, labels, group.lost_hit_tokens
    for name, value in dataclasses.asdict(stats.tiers).items() if stats.tiers else ():
        text = f"Lower tiers: {name.replace('_', ' ')}."
        if isinstance(value, dict):
            yield from ((f"{name}_pages", text, {"group": g}, count) for g, count in value.items())
        else:
            yield name if name == "pending_pages" else f"{name}_total", text, {}, value
