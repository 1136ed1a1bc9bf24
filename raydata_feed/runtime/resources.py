"""Whether the cluster has room for some actors. Ray itself would let them wait for ever."""

import time
from collections.abc import Mapping

import ray

from raydata_feed.errors import ResourceError

PLACEMENT_SECONDS = 120.0
_WAIT_SECONDS = 4.0
"""What an actor that was just stopped held takes a moment to come back."""


def free(resource: str) -> float:
    return float(ray.available_resources().get(resource, 0))


def require(count: int, actors: str, each: Mapping[str, float], advice: str) -> None:
    """`each` is what one of the `count` actors holds."""
    deadline = time.monotonic() + _WAIT_SECONDS
    for name, amount in each.items():
        while amount and (available := free(name)) < count * amount - 1e-6:
            total = ray.cluster_resources().get(name, 0)
            if time.monotonic() > deadline:
                raise ResourceError(
                    f"{count} {actors} need {count * amount:g} {name}, but the cluster has "
                    f"{available:g} of its {total:g} free: {count * amount - available:g} {name} "
                    f"short. {advice}"
                )
            time.sleep(0.1)
        if amount > 1 and (most := _most_on_a_node(name)) < amount:
            raise ResourceError(
                f"each of the {actors} needs {amount:g} {name}, but no node has over {most:g}: "
                f"{amount - most:g} {name} short. {advice}"
            )


def _most_on_a_node(resource: str) -> float:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return max(float(node["Resources"].get(resource, 0)) for node in nodes)
