"""What the engine needs to know of a step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from raydata_feed.columns.fit import Declared, Sample
from raydata_feed.usercode import UserCode

RowCall = Callable[[Sample, int, int], Sample | None]
"""From a sample, its row id and its random key to the next sample, or None to drop the row."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """`str(step)` names it in errors, and in the fingerprint of saved state."""

    code: UserCode | None = None
    seed: int | None = None
    """Set on a step whose purpose is to draw anew each epoch. Others use the shuffle's seed."""
    declared: Declared = field(default_factory=Declared)
    skips_errors: bool = False

    rewrites: ClassVar[bool] = False
    """Whether it makes values of its own, whose types only a probe can tell."""

    def __str__(self) -> str:
        return str(self.code)

    @property
    def label(self) -> str:
        """Its stage in `stats()`."""
        return self.code.label if self.code else str(self)

    @property
    def drops_rows(self) -> bool:
        return self.skips_errors

    def settings(self) -> str:
        """The name, and all else that decides the step's output."""
        extras = (
            f" seed={self.seed}" * (self.seed is not None)
            + " on_error=skip" * self.skips_errors
            + f" {self.declared}" * bool(self.declared)
        )
        return f"{self}{extras}"

    def sample(self) -> str | None:
        """Return a digest of a sample of the data that the step holds, if it holds any."""
        return None


class RowStep(Step):
    """Sees one sample at a time. Neighbours run fused, passing samples on as they are."""

    def bind(self, fn: Any) -> RowCall:
        """`fn` is the user's function, or this reader's instance of the user's class."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupStep(Step):
    """Its function maps a `Batch` of at most `rows` rows to columns with as many rows."""

    rows: int

    rewrites = True

    def settings(self) -> str:
        return f"{super().settings()} rows={self.rows}"
