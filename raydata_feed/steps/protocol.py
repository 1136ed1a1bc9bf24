"""The interface of a step. Other packages use its attributes, and never test a step's class."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared, Sample
from raydata_feed.columns.types import Array, Schema
from raydata_feed.usercode.function import UserCode

T = TypeVar("T")

RowCall = Callable[[Sample, int, int], Sample | Iterable[Sample] | None]
"""It takes a sample, its row id and its random key, and returns the next sample.

It returns None to drop the row. The call of a step that `expands` returns an iterable of samples.
"""

Mode = Literal["row", "group", "remote", "marker"]
"""A step runs on each row, on groups of rows, through requests to other actors, or not at all."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """An immutable description of one operation on a feed's rows.

    `str(step)` names it in errors and in the fingerprint of saved state.
    """

    code: UserCode | None = None
    seed: int | None = None
    """It is set if the step's purpose is to draw anew in each epoch. Others use the shuffle's."""
    declared: Declared = field(default_factory=Declared)
    skips_errors: bool = False

    mode: ClassVar[Mode]
    rewrites: ClassVar[bool] = False
    """Whether it makes values of its own, whose types only the probe can tell."""
    expands: ClassVar[bool] = False
    """Whether it turns one row into any number of rows, which share that row's id.

    Such a step also `rewrites`.
    """
    filters: ClassVar[bool] = False
    """Whether its function decides which rows are kept."""
    only_selects: ClassVar[bool] = False
    """Whether all that it does is `pick` fields, so that it needs no loop over rows."""
    caches: ClassVar[bool] = False
    """Whether a loader keeps the rows that reach it."""

    def __init_subclass__(cls) -> None:
        cls.rewrites |= cls.expands

    def __str__(self) -> str:
        return str(self.code)

    @property
    def label(self) -> str:
        """The name of its stage in `stats()`."""
        return self.code.label if self.code else str(self)

    @property
    def changes_row_count(self) -> bool:
        """Whether only running it can tell how many rows come out."""
        return self.filters or self.expands or self.skips_errors

    @property
    def runs_code(self) -> bool:
        """Whether it calls anything of the user's, which could draw random numbers."""
        return not (self.only_selects or self.caches)

    @property
    def group_rows(self) -> int | None:
        """How many rows its function sees at once, if their results depend on that."""
        return None

    def pick(self, fields: Mapping[str, T]) -> Mapping[str, T]:
        """Return the entries of a sample, of columns or of a schema that it passes on."""
        return fields

    def settings(self) -> str:
        """Return its name, and all else that decides its output, for the fingerprint."""
        extras = (
            f" seed={self.seed}" * (self.seed is not None)
            + " on_error=skip" * self.skips_errors
            + f" {self.declared}" * bool(self.declared)
        )
        return f"{self}{extras}"

    def sampled_content(self) -> str | None:
        """Return a digest of a sample of the data that the step holds, if it holds any."""
        return None

    def held_data(self) -> list[Any]:
        """Return the user's collections from which it takes rows."""
        return []

    def looked_up(self, ids: Array, schema: Schema) -> Columns | None:
        """Return these fields of its results, if it can tell them exactly without running."""
        return None

    def model_labels(self) -> list[str]:
        """Return a label for each model that it uses, which tells two of one version apart."""
        return []

    def teacher_labels(self) -> dict[str, str]:
        """Return the teacher that makes each output, by the start of that output's name."""
        return {}

    def model_values(self) -> list[dict[str, Any]]:
        """Return the plain values that the code of each of its models has bound."""
        return []


class RowStep(Step):
    """A step that sees one sample at a time. Adjacent row steps run together in one loop."""

    mode = "row"

    def bind(self, fn: Any) -> RowCall:
        """Return the call for one row. `fn` is the user's function, or an instance of its class."""
        raise NotImplementedError

    def bind_for(self, fn: Any, ids: list[int]) -> RowCall:
        """Do the work of `bind` for a loop that will meet the rows with these ids, in order."""
        return self.bind(fn)


@dataclass(frozen=True, kw_only=True, eq=False)
class GroupStep(Step):
    """A step whose function maps a `Batch` of at most `rows` rows to as many rows of columns."""

    rows: int

    mode = "group"
    rewrites = True

    @property
    def group_rows(self) -> int:
        return self.rows

    def settings(self) -> str:
        return f"{super().settings()} rows={self.rows}"
