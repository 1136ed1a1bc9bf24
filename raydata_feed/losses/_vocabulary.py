"""Check that a student and a teacher have one vocabulary, but for padding classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from raydata_feed.columns.device_checks import is_found
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.arguments import whole_number

Rows = Callable[[], Tensor]
"""This gives the index in the batch of each value's row, which only an error needs."""
_ADVICE = (
    "they need one vocabulary. If only their last classes differ, pass the number of those that "
    "they share as vocab_size=. If you passed hidden states, pass output_layer= too"
)


@dataclass(frozen=True)
class Vocabulary:
    """A student's number of classes, with the checks that a teacher's targets fit it."""

    student: int
    stated: int | None
    """This is the caller's `vocab_size`."""
    teacher: str = "the teacher"
    row_ids: Any = None

    def __post_init__(self) -> None:
        if self.stated is not None and whole_number("vocab_size", self.stated, 1) > self.student:
            raise SchemaError(
                f"vocab_size is {self.stated}, but the student has only {self.student} classes"
            )

    @property
    def classes(self) -> int:
        """Return the number of the student's classes that take part."""
        return self.stated or self.student

    def require_sizes(self, sizes: Tensor, rows: Rows) -> None:
        """Refuse a teacher of any of these numbers of classes, unless it fits. 0 is not known."""
        if self.stated is None:
            larger, excess = sizes.clamp(min=self.student), (sizes - self.student).abs()
            is_padding = (larger % 64 == 0) & (excess <= 512) & (4 * excess <= larger)
            fits, advice = (excess == 0) | is_padding, _ADVICE
        else:
            fits, advice = sizes >= self.stated, f"vocab_size={self.stated} is more than they share"
        self._refuse(
            ~fits & (sizes != 0),
            rows,
            "has another vocabulary",
            lambda at: f"has {int(sizes[at])}",
            advice,
        )

    def require_ids(self, ids: Tensor, size: Tensor, rows: Rows) -> None:
        """Refuse ids that the student lacks, unless they can be the teacher's padding classes."""
        if self.stated is None:
            self._refuse(
                (ids >= size.clamp(min=self.student)).any(-1),
                rows,
                "names a class that the student lacks",
                lambda at: f"names class {(top := int(ids[at].max()))}, so has {top + 1} or more,",
            )

    def require_no_mass(self, lacking: Tensor, size: Tensor, rows: Rows) -> None:
        """Refuse a teacher that uses the classes that the student lacks, so that none are padding.

        `lacking` is their probability at each position. An untrained teacher, or a high
        temperature, gives them about their share, so only much more than that is a fault.
        """
        if self.stated is None:
            share = 1 - self.student / size.clamp(min=self.student)
            self._refuse(
                lacking > 0.05 + 2 * share,
                rows,
                "uses classes that the student lacks",
                lambda at: f"has {int(size)} and gives real probability to the others",
            )

    def _refuse(
        self,
        faults: Tensor,
        rows: Rows,
        brief: str,
        detail: Callable[[int], str],
        advice: str = _ADVICE,
    ) -> None:
        start = f"the student has {self.student} classes, but {self.teacher}"
        if is_found(faults, f"{start} {brief}"):
            row = int(rows()[at := int(faults.nonzero()[0])])
            has_id = self.row_ids is not None and int(self.row_ids[row]) >= 0
            where = f"row {int(self.row_ids[row])}" if has_id else f"row {row} of the batch"
            raise SchemaError(f"{start} {detail(at)} in {where}; {advice}")
