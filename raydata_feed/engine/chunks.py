"""The windows of a chunked source, from its metadata alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.engine.composed import Composed
from raydata_feed.engine.recipe import Recipe
from raydata_feed.errors import ArgumentError
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.plan.windows import FEWEST_CHUNKS, Windows, cut_windows
from raydata_feed.sources.protocol import Chunked, Streamed

T = TypeVar("T")

CACHE_BLOCKS = 64
_LOAD_BYTES, _LEAST_LOAD_BYTES = 32 * 2**20, 2**20
_SHARING_A_WINDOW = 16
"""Up to this many readers each get a load of it."""
_RECALLED = 4


class ChunkPlan:
    """The chunks that hold a selected row, with the rows (at most) and bytes that they keep."""

    def __init__(self, recipe: Recipe, stop: int = NO_STOP, readers: int = 1) -> None:
        source, self._shuffle = recipe.source, recipe.shuffle
        self._loads_wanted = min(max(readers, 2), _SHARING_A_WINDOW) if recipe.shuffle else 1
        assert isinstance(source, Chunked)
        chunks, below = source.chunks, recipe.selection.before(stop).count_below
        rows = below(chunks.stop_ids) - below(chunks.first_ids)
        self.numbers: Ints = np.flatnonzero(rows)
        self.rows: Ints = rows[self.numbers]
        self.nbytes: Ints = chunks.nbytes[self.numbers]
        self._windows: dict[int, Windows] = {}
        self._loads: dict[tuple[int, int], list[tuple[tuple[int, ...], int]]] = {}
        if source.id_range is not None:
            kept = self.rows / (chunks.stop_ids - chunks.first_ids)[self.numbers]
            self.nbytes = (self.nbytes * kept).astype(np.int64)

    def windows(self, epoch: int) -> Windows:
        return _recalled(
            self._windows, epoch, partial(cut_windows, self.nbytes, self._shuffle, epoch)
        )

    def loads(self, epoch: int, window: int, cached: bool) -> list[tuple[tuple[int, ...], int]]:
        """The source's chunks that each task of the window decodes, and their bytes."""
        cut = partial(self._cut_loads, self.windows(epoch), window, cached)
        return _recalled(self._loads, (epoch, window), cut)

    def _cut_loads(
        self, windows: Windows, window: int, cached: bool
    ) -> list[tuple[tuple[int, ...], int]]:
        chunks, shuffled = windows[window], self._shuffle is not None
        nbytes = self.nbytes[chunks]
        # Small chunks are loaded together, since each block costs every task that gathers from it.
        # Unshuffled windows are small, and several of them are loaded side by side.
        total = int(nbytes.sum())
        load_bytes = max(
            -(-total // max(self._loads_wanted, -(-total // _LOAD_BYTES))), _LEAST_LOAD_BYTES
        )
        if cached:
            load_bytes = 0 if shuffled and len(windows) > 1 else total // CACHE_BLOCKS
        loads = (np.cumsum(nbytes) - nbytes) // load_bytes if load_bytes else chunks
        return [
            (tuple(self.numbers[part].tolist()), int(self.nbytes[part].sum()))
            for part in np.split(chunks, np.flatnonzero(np.diff(loads)) + 1)
        ]


def _recalled(latest: dict[Any, T], key: Any, make: Callable[[], T]) -> T:
    """Each rank of a service asks for the same, at about the same time."""
    if key not in latest:
        latest[key] = make()
        if len(latest) > _RECALLED:
            del latest[next(iter(latest))]
    return latest[key]


def can_seek(recipe: Recipe) -> bool:
    """Whether the position of any row can be computed."""
    return recipe.num_rows is not None and all(map(can_seek, recipe.parts))


def position_of(recipe: Recipe, epoch: int, row: int, step: int = 0) -> Position:
    """Of that row of the epoch, in a feed that knows its number of rows."""
    if not isinstance(recipe.source, Chunked):
        return Position(epoch, step, 0, row)
    starts = _window_starts(recipe, epoch)
    window = int(np.searchsorted(starts, row, "right")) - 1
    return Position(epoch, step, window, row - int(starts[window]))


def is_at_step(recipe: Recipe, position: Position) -> bool | None:
    """Tell whether the position's place is that of its step, or None if only reading can."""
    rows, batching = recipe.num_rows, recipe.batching
    if rows is None or batching is None or not batching.size:
        return None
    starts = np.array([0, rows])
    if isinstance(recipe.source, Chunked):
        starts = _window_starts(recipe, position.epoch)
    if position.step > batching.steps(rows) or position.window >= len(starts):
        return False
    row = int(starts[position.window]) + position.place
    # A last span of buckets also uses up the rows that `drop_last` leaves out.
    is_end = row == rows and position.step == batching.steps(rows)
    return is_end or row == (position.step - position.emitted) * batching.size


def _window_starts(recipe: Recipe, epoch: int) -> Ints:
    plan = ChunkPlan(recipe)
    windows = plan.windows(epoch)
    starts: Ints = offsets_of(plan.rows[windows.order])[windows.offsets]
    return starts


def needs_spilling(recipe: Recipe) -> bool:
    """Whether the feed asks for a uniform order that one window may not be able to give."""
    if not (recipe.shuffle and recipe.shuffle.full):
        return False
    if isinstance(recipe.source, Chunked):
        return len(ChunkPlan(recipe).windows(0)) > 1
    return isinstance(recipe.source, Streamed)


def check_shuffle(recipe: Recipe) -> str | None:
    """A warning if the windows mix badly, and an error if they cannot give a full shuffle."""
    shuffle, source = recipe.shuffle, recipe.source
    if isinstance(source, Composed):
        if spilling := next(filter(needs_spilling, source.parts), None):
            raise ArgumentError(
                f"{source.word} cannot follow shuffle(full=True) of {spilling.source}, which may "
                f"not fit one window; write the shuffled rows first, and {source.word} those"
            )
        return "; ".join(filter(None, map(check_shuffle, source.parts))) or None
    if shuffle is None or not isinstance(source, Chunked | Streamed):
        return None
    if needs_spilling(recipe):
        raise ArgumentError(
            f"a loader cannot give shuffle(full=True) for {source}, which may not fit one window; "
            "use it with write_recordio, or leave full out and raise window_bytes to the size of "
            "the data for a uniform order"
        )
    plan = ChunkPlan(recipe) if isinstance(source, Chunked) else None
    return mixing_warning(recipe, plan) if plan and not recipe.limits else None


def mixing_warning(recipe: Recipe, plan: ChunkPlan) -> str | None:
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
