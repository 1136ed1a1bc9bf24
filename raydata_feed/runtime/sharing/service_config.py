"""What a service is told of a feed, and tells the ranks. Importing this does not import Ray."""

from dataclasses import dataclass
from typing import Any

from raydata_feed.recipe.fingerprint import Fingerprint
from raydata_feed.runtime.cluster.resources import PoolConfig


@dataclass(frozen=True)
class ServiceConfig:
    shipment: Any
    """Of the program; on its way, a reference to that."""
    pool_config: PoolConfig
    budget: int
    world_size: int
    teachers: dict[str, Any]
    """By their keys: a link, or a name under which the service is to run one copy for all feeds."""
    joining: int = 0
    """How many of the ranks will come, if not all."""


@dataclass(frozen=True)
class ServiceInfo:
    world_size: int
    fingerprint: Fingerprint
