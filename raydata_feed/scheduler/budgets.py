"""`Budget`, which divides a scheduler's bytes among the prefetch queues of a program."""

from collections.abc import Callable
from dataclasses import dataclass

from raydata_feed.worker.compiler import Program

RANK_BUDGET = 256 * 2**20
"""This is the default for one rank that has few readers."""
_MANY_QUEUES = 8
_WHOLE = 2**40


@dataclass(frozen=True)
class Budget:
    """Each queue of a program may have `each` bytes under way, and its parts have their own."""

    total: Callable[[], int]
    """It returns the scheduler's bytes, which may follow the number of readers."""
    share: int
    """Each queue has this part of them, out of `_WHOLE`."""
    parts: tuple["Budget", ...] = ()

    @property
    def each(self) -> int:
        return self.total() * self.share // _WHOLE

    @classmethod
    def of(
        cls, program: Program, total: Callable[[], int], share: int = _WHOLE, is_part: bool = False
    ) -> "Budget":
        """Divide the bytes equally, but leave half to the queues that all rows of a mix pass."""
        own, counts = _own_queues(program, is_part), list(map(_all_queues, program.parts))
        of_parts = sum(counts)
        each = share // max(own + of_parts, 1)
        if own and of_parts > _MANY_QUEUES:
            each = max(each, share // (2 * own))
        rest = share - own * each
        shares = (rest * count // max(of_parts, 1) for count in counts)
        parts = zip(program.parts, shares, strict=True)
        return cls(total, each, tuple(cls.of(part, total, its, True) for part, its in parts))


def _own_queues(program: Program, is_part: bool) -> int:
    """Count the queues that hold blocks. A stream also holds chunks in its open shards."""
    source = program.recipe.source
    reads_ahead = not (program.recipe.shuffle or source.is_one_window)
    return (not is_part) + len(program.phases) + reads_ahead * (1 + source.is_sequential)


def _all_queues(part: Program) -> int:
    return _own_queues(part, is_part=True) + sum(map(_all_queues, part.parts))
