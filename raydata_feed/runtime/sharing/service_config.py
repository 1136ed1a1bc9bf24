"""What a service is told about a feed, and what it tells the ranks. This imports no Ray."""

from dataclasses import dataclass
from typing import Any

from raydata_feed.recipe.fingerprint import Fingerprint
from raydata_feed.runtime.cluster.resources import PoolConfig


@dataclass(frozen=True)
class ServiceConfig:
    """All that a service needs to run a feed."""

    shipment: Any
    """This is the `Shipment` of the program. The service gets a reference to it instead."""
    pool_config: PoolConfig
    budget: int
    world_size: int
    teachers: dict[str, Any]
    """By each teacher's key, it holds the `RouterHandle` of a running teacher, or a name. The
    service itself runs one teacher for all feeds that give the same name."""
    expected_ranks: int = 0
    """This many ranks will connect. 0 means all of them."""


@dataclass(frozen=True)
class ServiceInfo:
    """What a rank must know about a served feed to make a loader of it."""

    world_size: int
    fingerprint: Fingerprint
