"""Where a feed's windows lie, as far as the metadata of its source tells."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.errors import ArgumentError
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.plan.windows import FEWEST_CHUNKS, Windows, cut_windows
from raydata_feed.recipe.recipe import Composed, Recipe
from raydata_feed.sources.protocol import Chunked

T = TypeVar("T")

CACHE_BLOCKS = 64
_LOAD_BYTES, _LEAST_LOAD_BYTES = 32 * 2**20, 2**20
_MOST_CHUNKS_A_LOAD = 512
"""A chunk costs time however small it is, so many tiny files must be shared among the readers."""
_SHARING_A_WINDOW = 16
"""Up to this many readers each decode a part of one shuffled window."""
_MEMOIZED = 4
_MOST_WARNED = 3


class ChunkPlan:
    """The chunks of a chunked source that hold a selected row, and the windows that they form.

    `numbers`, `rows` and `nbytes` give each chunk's number, and about what is selected of it.
    """

    def __init__(
        self, recipe: Recipe, stop: int = NO_STOP, readers: int = 1, ahead: int = 1
    ) -> None:
        """The `readers` load `ahead` windows side by side."""
        self._ahead = ahead
        source, self._shuffle = cast(Chunked, recipe.source), recipe.shuffle
        self._loads_wanted = min(max(readers, 2), _SHARING_A_WINDOW) if recipe.shuffle else 1
        chunks, rows = source.chunks, source.selected_rows(recipe.selection.before(stop))
        self.numbers: Ints = np.flatnonzero(rows)
        self.rows: Ints = rows[self.numbers]
        self.nbytes: Ints = chunks.nbytes[self.numbers]
        self._windows: dict[int, Windows] = {}
        self._loads: dict[tuple[int, int], list[tuple[tuple[int, ...], int]]] = {}
        if source.id_range is not None:
            kept = self.rows / (chunks.stop_ids - chunks.first_ids)[self.numbers]
            self.nbytes = (self.nbytes * kept).astype(np.int64)

    def windows(self, epoch: int) -> Windows:
        return _memoized(
            self._windows, epoch, partial(cut_windows, self.nbytes, self._shuffle, epoch)
        )

    def loads(self, epoch: int, window: int, cached: bool) -> list[tuple[tuple[int, ...], int]]:
        """Return the chunks that each task of the window decodes, and their bytes."""
        cut = partial(self._cut_loads, self.windows(epoch), window, cached)
        return _memoized(self._loads, (epoch, window), cut)

    def _cut_loads(
        self, windows: Windows, window: int, cached: bool
    ) -> list[tuple[tuple[int, ...], int]]:
        chunks, shuffled = windows[window], self._shuffle is not None
        nbytes = self.nbytes[chunks]
        # Small chunks are loaded together, since each block costs every task that gathers from it.
        # Unshuffled windows are small, and several of them are loaded side by side.
        total = int(nbytes.sum())
        count = max(self._loads_wanted, -(-total // _LOAD_BYTES))
        count = -(-count // min(self._ahead, len(windows)))
        load_bytes = max(-(-total // count), _LEAST_LOAD_BYTES)
        if cached:
            load_bytes = 0 if shuffled and len(windows) > 1 else total // CACHE_BLOCKS
        loads = (np.cumsum(nbytes) - nbytes) // load_bytes if load_bytes else chunks
        loads = loads + np.arange(len(chunks)) // _MOST_CHUNKS_A_LOAD
        return [
            (tuple(self.numbers[part].tolist()), int(self.nbytes[part].sum()))
            for part in np.split(chunks, np.flatnonzero(np.diff(loads)) + 1)
        ]


def _memoized(latest: dict[Any, T], key: Any, make: Callable[[], T]) -> T:
    """Keep the latest few results, since all ranks of a service ask for them at about one time."""
    if key not in latest:
        latest[key] = make()
        if len(latest) > _MEMOIZED:
            del latest[next(iter(latest))]
    return latest[key]


def can_seek(recipe: Recipe) -> bool:
    """Tell whether the position of every row can be computed."""
    return recipe.num_rows is not None and all(map(can_seek, recipe.parts))


def position_of(recipe: Recipe, epoch: int, row: int, step: int = 0) -> Position:
    """Return the position of that row of the epoch, in a feed that knows its number of rows."""
    if recipe.source.chunks is None:
        return Position(epoch, step, 0, row)
    starts = window_starts(recipe, epoch)
    window = int(np.searchsorted(starts, row, "right")) - 1
    return Position(epoch, step, window, row - int(starts[window]))


def is_at_step(recipe: Recipe, position: Position) -> bool | None:
    """Tell whether the position's place is that of its step, or None if only reading can."""
    rows, batching = recipe.num_rows, recipe.batching
    if rows is None or batching is None or not batching.size:
        return None
    starts = np.array([0, rows])
    if recipe.source.chunks is not None:
        starts = window_starts(recipe, position.epoch)
    if position.step > batching.steps(rows) or position.window >= len(starts):
        return False
    row = int(starts[position.window]) + position.place
    # A last span of buckets also uses up the rows that `drop_last` leaves out.
    is_end = row == rows and position.step == batching.steps(rows)
    return is_end or row == (position.step - position.emitted) * batching.size


def window_starts(recipe: Recipe, epoch: int) -> Ints:
    """Return the first row of each of the epoch's windows, and then the number of rows."""
    plan = ChunkPlan(recipe)
    windows = plan.windows(epoch)
    if sampling := recipe.sampling:
        return offsets_of([own.count for own in sampling.of_windows(epoch, plan.numbers, windows)])
    starts: Ints = offsets_of(plan.rows[windows.order])[windows.offsets]
    return starts


def needs_spilling(recipe: Recipe) -> bool:
    """Tell whether the feed asks for a uniform order that one window may not be able to give."""
    if not (recipe.shuffle and recipe.shuffle.full):
        return False
    if recipe.source.chunks is not None:
        return len(ChunkPlan(recipe).windows(0)) > 1
    return not recipe.source.is_one_window


def check_shuffle(recipe: Recipe) -> str | None:
    """Return a warning if the windows mix badly, and raise if they cannot give a full shuffle."""
    shuffle, source = recipe.shuffle, recipe.source
    if isinstance(source, Composed):
        if spilling := next(filter(needs_spilling, source.parts), None):
            raise ArgumentError(
                f"{source.method} cannot follow shuffle(full=True) of {spilling.source}, which may "
                f"not fit one window; write the shuffled rows first, and {source.method} those"
            )
        texts = list(filter(None, map(check_shuffle, source.parts)))
        if len(texts) > _MOST_WARNED:
            texts[_MOST_WARNED:] = [f"and likewise for {len(texts) - _MOST_WARNED:,} more feed(s)"]
        return "; ".join(texts) or None
    if shuffle is None or source.is_one_window:
        return None
    if needs_spilling(recipe):
        raise ArgumentError(
            f"a loader cannot give shuffle(full=True) for {source}, which may not fit one window; "
            "use it with write_recordio, or leave full out and raise window_bytes to the size of "
            "the data for a uniform order"
        )
    plan = None if source.chunks is None else ChunkPlan(recipe)
    return mixing_warning(recipe, plan) if plan and not recipe.limits else None


def mixing_warning(recipe: Recipe, plan: ChunkPlan) -> str | None:
    """Return a warning if a shuffled window holds too few chunks to mix them."""
    shuffle, source = recipe.shuffle, recipe.source
    if shuffle is None or (windows := len(plan.windows(0))) < 2:
        return None
    if (each := len(plan.numbers) / windows) >= FEWEST_CHUNKS - 0.5:
        return None
    enough = min(int(plan.nbytes.mean() * 2 * FEWEST_CHUNKS), int(plan.nbytes.sum())) + 1
    return (
        f"the shuffle's window of {shuffle.window_bytes:,} bytes holds only about {each:.0f} of "
        f"the {len(plan.numbers):,} chunks of {source}, too few to mix rows that are stored in "
        f"order; pass shuffle(window_bytes={enough:_}), or write smaller row groups"
    )
