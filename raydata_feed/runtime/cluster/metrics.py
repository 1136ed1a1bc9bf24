"""The figures of `stats()` as Ray's metrics, which its dashboard and Prometheus read."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.util.metrics import Gauge


class Metrics:
    """Each figure becomes a gauge. In a figure that is a dict, the keys become the tag `name`."""

    def __init__(self, tags: dict[str, str]) -> None:
        self._tags = tags
        self._gauges: dict[str, Gauge] = {}
        self._bottlenecks: dict[str, float] = {}

    def publish(self, figures: Mapping[str, Any]) -> None:
        if not ray.is_initialized():
            return
        self._bottlenecks = dict.fromkeys(self._bottlenecks, 0.0)
        if figures["bottleneck"]:
            self._bottlenecks[figures["bottleneck"]] = 1.0
        for figure, value in {**figures, "bottleneck": self._bottlenecks}.items():
            if isinstance(value, dict):
                for name, number in value.items():
                    self._set(figure, number, {**self._tags, "name": name})
            elif not isinstance(value, str):
                self._set(figure, value, self._tags)

    def _set(self, figure: str, value: float, tags: dict[str, str]) -> None:
        if figure not in self._gauges:
            description = f"{figure} of a raydata_feed loader's stats()"
            self._gauges[figure] = Gauge(f"feed_{figure}", description, tuple(tags))
        self._gauges[figure].set(value, tags)
