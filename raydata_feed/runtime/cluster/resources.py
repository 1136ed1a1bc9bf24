"""What readers, writers and teachers ask of the cluster. Importing this does not import Ray."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.primitives.arguments import amount, whole_number

TIMEOUT, LOAD_TIMEOUT = 600.0, 1800.0
"""These are the seconds for a replica's call and for its load, unless the user sets others."""

_VALUE = r"[a-zA-Z0-9](?:[\w.-]{0,61}[a-zA-Z0-9])?"
_CONDITION = re.compile(rf"(!?)(?:in\(({_VALUE}(?:, ?{_VALUE})*)\)|({_VALUE}))", re.ASCII)
_LABEL = re.compile(rf"(?:[a-zA-Z0-9][\w.-]{{0,252}}/)?{_VALUE}", re.ASCII)


@dataclass(frozen=True)
class Resources:
    """What one actor holds, under Ray's names, and a selector for the nodes that it may run on."""

    amounts: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, prefix: str, resources: Any, labels: Any, **named: tuple[str, Any]) -> "Resources":
        """Check a user's arguments, whose names begin with `prefix`.

        `named` has the resources that have an argument of their own, such as CPU. Each gives that
        argument's name and value.
        """
        if not isinstance(resources, Mapping | None) or not all(
            isinstance(name, str) and name not in named for name in resources or ()
        ):
            raise ArgumentTypeError(
                f"{prefix}resources must be a dict of name to amount, without "
                f"{' and '.join(named)}, not {resources!r}"
            )
        named |= {n: (f"{prefix}resources[{n!r}]", count) for n, count in (resources or {}).items()}
        held = {name: amount(*given) for name, given in named.items()}
        for name, count in held.items():
            if count and count > 1 and count % 1:
                raise ArgumentError(
                    f"Ray gives {name} in parts of one or in whole numbers, not {count}"
                )
        counts = {name: float(count) for name, count in held.items() if count is not None}
        return cls(counts, _selector(f"{prefix}labels", labels))

    def __str__(self) -> str:
        held = " and ".join(f"{count:g} {name}" for name, count in self.held.items())
        return f"{held or 'a place'} on one node{self.where}"

    @property
    def held(self) -> dict[str, float]:
        """The amounts that are not zero."""
        return {name: count for name, count in self.amounts.items() if count}

    @property
    def where(self) -> str:
        """A phrase about the labels, to follow "a node" in a message."""
        return f" with the labels {self.labels}" if self.labels else ""

    def with_cpus(self, default: float) -> "Resources":
        return replace(self, amounts={"CPU": default, **self.amounts})

    def admits(self, labels: Mapping[str, str]) -> bool:
        """Return whether the actor may run on a node with these labels."""
        for name, condition in self.labels.items():
            found: Any = _CONDITION.fullmatch(condition)
            if (labels.get(name) in re.split(", ?", found[2] or found[3])) == bool(found[1]):
                return False
        return True


def _selector(argument: str, labels: Any) -> dict[str, str]:
    if not isinstance(labels, Mapping | None) or not all(
        isinstance(text, str) and form.fullmatch(text)
        for pair in (labels or {}).items()
        for form, text in zip((_LABEL, _CONDITION), pair, strict=True)
    ):
        raise ArgumentTypeError(
            f'{argument} must be a dict of a node\'s label to "value", "!value", "in(a,b)" or '
            f'"!in(a,b)", not {labels!r}'
        )
    return dict(labels or {})


@dataclass(frozen=True)
class PoolConfig:
    """The size and resources of a pool of readers or writers. The cluster decides what is unset."""

    size: int | None
    resources: Resources = field(default_factory=Resources)
    role: str = "reader"
    """Messages call the actors this, and the names of the user's arguments begin with it."""

    @classmethod
    def of(cls, role: str, size: Any, cpus: Any, resources: Any, labels: Any) -> "PoolConfig":
        size = None if size is None else whole_number("num_workers", size)
        return cls(
            size, Resources.of(f"{role}_", resources, labels, CPU=(f"{role}_cpus", cpus)), role
        )


@dataclass(frozen=True)
class ReplicaConfig:
    """The number, resources and timeouts of a teacher's replicas."""

    name: str
    replicas: int
    resources: Resources
    timeout: float | None
    load_timeout: float | None

    def too_late(self, seconds: float) -> str:
        return f"{self.name} did not answer a call within timeout={seconds:g} s"

    def loads_too_late(self, seconds: float) -> str:
        return f"{self.name} did not load within load_timeout={seconds:g} s"
