"""`MixMemory`, which refuses a mix whose feeds' windows cannot all be in memory.

Each batch of a mix may have rows of every feed, so whichever process makes it needs the current
window of each. Meanwhile the next window of each is loaded. The same holds for the spans in which a
shuffle parts the rows of a `flat_map`, or the pieces of a `pack`.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from raydata_feed.errors import ResourceError
from raydata_feed.plan.parting import LEAST_SPAN_BYTES
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.plan.windows import UNSHUFFLED_WINDOW_BYTES
from raydata_feed.primitives.memory import Memory
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.windows import ChunkPlan
from raydata_feed.worker.compiler import Program

Path = tuple[int, ...]
"""It has the numbers of the parts that lead to a feed."""

_WINDOWS_HELD = 2
_ADVISED_SHARE = 4
"""The advice fills a quarter of the memory, since Ray's object store has 30% of it by default."""
_SIZES = [2**bits for bits in range(10, 50)]


@dataclass(frozen=True)
class _Feed:
    """What decides the size of one feed's windows."""

    window_bytes: int | None
    """It is None if the feed is not shuffled."""
    nbytes: int | None = None
    """This is the size of all its rows, by which its windows are cut. A stream has none."""
    chunks: int = 0
    largest_chunk: int = 0
    kept: float | None = None
    """This is the part of those bytes that it keeps, or None until reading has shown that."""
    read: int = 0
    """A stream has read this much of its first window."""

    @classmethod
    def of(cls, plan: ChunkPlan, window_bytes: int | None, kept: float | None) -> "_Feed":
        sizes = plan.nbytes
        return cls(window_bytes, int(sizes.sum()), len(sizes), int(sizes.max(initial=0)), kept)

    @property
    def held(self) -> int:
        """The bytes that it is known to hold."""
        if self.nbytes is None:
            return _WINDOWS_HELD * self.read
        return 0 if self.kept is None else self.held_with(self.window_bytes or 0)

    def held_with(self, window_bytes: int) -> int:
        """Return the most bytes that it would hold if its shuffle had windows of that size."""
        size = window_bytes if self.window_bytes else UNSHUFFLED_WINDOW_BYTES
        if self.nbytes is None:
            return _WINDOWS_HELD * size
        windows = max(min(-(-self.nbytes // size), self.chunks), _WINDOWS_HELD)
        whole = max(self.nbytes * _WINDOWS_HELD // windows, self.largest_chunk)
        return whole if self.kept is None else int(whole * self.kept)


@dataclass(frozen=True)
class _Spans:
    """The spans of one shuffled `flat_map` or `pack`, whose size only its first rows can show."""

    read: int = 0
    """This much of the first span has been made."""

    @property
    def held(self) -> int:
        """The bytes that they are known to hold."""
        return _WINDOWS_HELD * self.read

    def held_with(self, window_bytes: int) -> int:
        """Return the bytes to allow for them if the shuffle had windows of that size."""
        return _WINDOWS_HELD * max(window_bytes // 2, min(self.read, LEAST_SPAN_BYTES))


_Count = TypeVar("_Count", _Feed, _Spans)


class MixMemory:
    """It counts a scheduler's windows: by metadata, or else as the first of each feed is read."""

    def __init__(self, program: Program, limit: Callable[[], Memory | None]) -> None:
        self._program, self._find_limit = program, limit
        has_mix = any(member.source.repeats_rows for member in program.recipe.family())
        programs = self._programs = dict(_programs_in(program, ())) if has_mix else {}
        self._feeds = {path: feed for path, each in programs.items() if (feed := _feed_of(each))}
        self._spans = {path: _Spans() for path, each in programs.items() if each.parts_siblings}
        self._held = sum(feed.held for feed in self._feeds.values())

    @cached_property
    def _limit(self) -> Memory | None:
        return self._find_limit()

    def check(self) -> None:
        """Raise if the windows that are known so far do not fit."""
        if self._held and self._limit and self._held > self._limit.nbytes:
            raise self._refusal(self._limit)

    def count_window(self, path: Path, plan: ChunkPlan, estimate: int, nbytes: int) -> None:
        """Note the size of a loaded window beside what metadata said of it, and check."""
        if (feed := self._feeds.get(path)) and feed.kept is None:
            kept = nbytes / max(estimate, 1)
            self._update(self._feeds, path, _Feed.of(plan, feed.window_bytes, kept))

    def count_stream(self, path: Path, nbytes: int) -> None:
        """Note how much of a stream's first window has been read, and check."""
        if (feed := self._feeds.get(path)) and nbytes > feed.read:
            self._update(self._feeds, path, replace(feed, read=nbytes))

    def count_span(self, path: Path, nbytes: int) -> None:
        """Note how much of a span of a shuffled `flat_map` or `pack` has been made, and check."""
        if path in self._programs and nbytes > self._spans.setdefault(path, _Spans()).read:
            self._update(self._spans, path, _Spans(nbytes))

    def _update(self, counts: dict[Path, _Count], path: Path, count: _Count) -> None:
        self._held += count.held - counts[path].held
        counts[path] = count
        self.check()

    def _refusal(self, limit: Memory) -> ResourceError:
        feeds: list[_Feed | _Spans] = [*self._feeds.values(), *self._spans.values()]
        is_known = not self._spans and all(feed.kept is not None for feed in self._feeds.values())
        kinds = [
            ("windows", len(self._feeds), "feed(s) of files or generators"),
            ("spans", len(self._spans), "shuffled flat_map(s) or pack(s)"),
        ]
        held = ", and ".join(
            f"{_WINDOWS_HELD} {unit} for each of {count:,} {kind}"
            for unit, count, kind in kinds
            if count
        )
        problem = (
            f"the mix holds up to {held}. Those take {'about' if is_known else 'at least'} "
            f"{_size(self._held)}, but {limit.owner} has {_size(limit.nbytes)} of memory"
        )
        least = sum(feed.held_with(_SIZES[0]) for feed in feeds if feed.held)
        if least > limit.nbytes:
            spans = f", and a span may always have {_size(LEAST_SPAN_BYTES)}" * bool(self._spans)
            return ResourceError(
                f"{problem}. No window_bytes is small enough, since a window has at least one "
                f"chunk of a file{spans}; write smaller row groups, or join some feeds into one"
            )
        most = max(limit.nbytes // _ADVISED_SHARE, least + (limit.nbytes - least) // 8)
        fitting = bisect.bisect_right(
            _SIZES, most, lo=1, key=lambda size: sum(feed.held_with(size) for feed in feeds)
        )
        is_full = any(each.shuffle and each.shuffle.full for each in self._program.recipe.family())
        return ResourceError(
            f"{problem}. Pass window_bytes={_SIZES[fitting - 1]:_} to each shuffle of the mix or "
            "of its feeds" + ", without full=True" * is_full
        )


def _programs_in(program: Program, path: Path) -> Iterator[tuple[Path, Program]]:
    """Yield the program and all those behind it, apart from a mix's feeds that give no rows."""
    yield path, program
    source = program.recipe.source
    for number, part in enumerate(program.parts):
        if program.is_expanded or not isinstance(source, Mixed) or source.shares[number]:
            yield from _programs_in(part, (*path, number))


def _feed_of(program: Program) -> _Feed | None:
    """Return the windows of the program's source, or None if it holds none.

    A cached program holds what its steps make instead, and an expanded one's part reads the source.
    """
    recipe, source = program.recipe, program.recipe.source
    if source.is_one_window or program.cached or program.is_expanded:
        return None
    window_bytes = recipe.shuffle.window_bytes if recipe.shuffle else None
    if source.chunks is not None:
        return _Feed.of(ChunkPlan(recipe), window_bytes, 1.0 if _keeps_all(recipe) else None)
    return _Feed(window_bytes) if window_bytes else None


def _keeps_all(recipe: Recipe) -> bool:
    """Tell whether the feed keeps all the fields and rows that its `ChunkPlan` counts."""
    source, selection = recipe.source, recipe.selection
    if recipe.limits or selection.bands or any(step.only_selects for step in recipe.steps):
        return False
    if source.id_range is None:
        return selection.ids is None and selection.stop == NO_STOP
    return source.num_rows is not None


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
