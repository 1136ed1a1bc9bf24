"""`Feed`: the public description of where rows come from and what is done to them."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from raydata_feed.arguments import field_names, one_of, pool_settings, whole_number
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.infer import as_array
from raydata_feed.columns.types import Schema
from raydata_feed.engine.chunks import check_shuffle, position_of
from raydata_feed.engine.compiler import compile_recipe
from raydata_feed.engine.context import Facts, Memory
from raydata_feed.engine.hosts import InlineHost
from raydata_feed.engine.probe import final_schema, find_facts
from raydata_feed.engine.recipe import Limit, Recipe
from raydata_feed.engine.scheduler import DEFAULT_BUDGET
from raydata_feed.errors import ArgumentError, ArgumentTypeError, FeedWarning, OutOfRangeError
from raydata_feed.loading.loader import Loader
from raydata_feed.loading.reading import Reading
from raydata_feed.plan.batches import Batching, Share
from raydata_feed.plan.position import Position
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.plan.windows import DEFAULT_WINDOW_BYTES, Shuffle
from raydata_feed.steps.cache import Cache
from raydata_feed.steps.filter import Filter
from raydata_feed.steps.map import Map
from raydata_feed.steps.protocol import GroupStep, Step
from raydata_feed.steps.select import Select
from raydata_feed.storage.listing import PathLike
from raydata_feed.teachers.distill import Distill
from raydata_feed.teachers.teacher import Teacher
from raydata_feed.usercode import UserCode
from raydata_feed.writing.written import Written

Function = Callable[..., Any]
Declaration = Mapping[str, Any] | None


class Feed:
    """An immutable, picklable description. Each step returns a new feed, and starts no actor."""

    __slots__ = ("_facts", "_recipe")

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._facts: Facts | None = None

    def __repr__(self) -> str:
        recipe = self._recipe
        steps = [str(step) for step in recipe.steps if str(step) != str(recipe.source)]
        steps += [f"take({limit.rows})" for limit in recipe.limits]
        steps += [f"shuffle(seed={recipe.shuffle.seed})"] if recipe.shuffle else []
        steps += [f"batch({recipe.batching.size})"] if recipe.batching else []
        rows = "" if self.num_rows is None else f", {self.num_rows:,} rows"
        return f"<Feed {'.'.join([str(recipe.source), *steps])}{rows}>"

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a feed only describes batches; loop over feed.batch(size).loader()"
        )

    @property
    def num_rows(self) -> int | None:
        """The rows of an epoch, or None when only reading can tell."""
        return self._recipe.num_rows

    @property
    def schema(self) -> Schema:
        """Field names and types. If functions or teachers decide them, they see the first rows."""
        return final_schema(compile_recipe(self._recipe), self._probed())

    def shuffle(
        self, seed: int = 0, *, window_bytes: int = DEFAULT_WINDOW_BYTES, full: bool = False
    ) -> "Feed":
        """A new order of the source's rows in each epoch.

        It is uniform for arrays and items, and for data that fits `window_bytes`. Larger data is
        shuffled by chunk, then within windows of chunks. With `full`, `write_recordio` gives a
        uniform order at any size, and a loader refuses data for which it cannot.
        """
        if self._recipe.shuffle:
            raise ArgumentError(
                "the feed is shuffled already; keep one shuffle, wherever it stands"
            )
        window_bytes = whole_number("window_bytes", window_bytes, 1)
        return self._with(
            "shuffle", shuffle=Shuffle(whole_number("seed", seed, bits=64), window_bytes, full)
        )

    def subset(self, row_ids: Iterable[int]) -> "Feed":
        """The source rows with these ids, as `batch.row_ids` gives them, in storage order."""
        selection, id_range = self._recipe.selection, self._recipe.source.id_range
        ids = _sorted_ids(row_ids)
        known = (
            (ids >= 0) & (ids < (NO_STOP if id_range is None else id_range)) & selection.mask(ids)
        )
        if not known.all():
            has = "" if id_range is None else f", whose source has the ids 0 to {id_range - 1}"
            raise OutOfRangeError(
                f"subset names row {ids[~known][0]}, which is not in the feed{has}"
            )
        stop = int(ids[-1]) + 1 if ids.size else 0
        return self._with("subset", selection=replace(selection, ids=ids).before(stop))

    def take(self, n: int) -> "Feed":
        """The first `n` rows in storage order, the same in every epoch."""
        recipe, n = self._recipe, whole_number("n", n)
        if recipe.shuffle:
            raise ArgumentError(
                "take after shuffle would give other rows in each epoch, and so leak held-out "
                "rows; write take(n).shuffle(), or use split() for a random part"
            )
        if recipe.num_rows is not None and recipe.num_rows == self._selected_ids():
            return self._with("take", selection=recipe.selection.first(n))
        deciding = max(
            (at + 1 for at, step in enumerate(recipe.steps) if step.drops_rows), default=0
        )
        if random := next(
            (step for step in recipe.steps[:deciding] if step.seed is not None), None
        ):
            raise ArgumentError(
                f"take after {random} and a step that drops rows would give other rows in each "
                "epoch; move take, or the filter, before it"
            )
        return self._with("take", limits=(*recipe.limits, Limit(n, deciding, recipe.selection)))

    def split(self, fractions: Sequence[float], seed: int = 0) -> list["Feed"]:
        """Random parts of the source's rows that share none and together hold all.

        Their sizes are exact where the source knows its rows, and else right on average.
        """
        parts = list(fractions) if isinstance(fractions, Iterable) else []
        if not all(isinstance(p, Real) and p >= 0 for p in parts) or not math.isclose(
            sum(parts), 1, abs_tol=1e-6
        ):
            raise ArgumentError(
                f"fractions must add up to 1, as [0.9, 0.1] do, not be {fractions!r}"
            )
        recipe = self._recipe
        selections = recipe.selection.split(
            parts, whole_number("seed", seed, bits=64), recipe.source.id_range
        )
        unsplit = recipe.unsplit or recipe.selection
        return [self._with("split", selection=part, unsplit=unsplit) for part in selections]

    def select(self, names: str | Iterable[str]) -> "Feed":
        """Only these fields, in this order."""
        step, recipe = Select(names=field_names("names", names)), self._recipe
        if schema := self._plain_schema():
            step.pick(schema)
            if all(isinstance(earlier, Select) for earlier in recipe.steps):
                return self._with("select", source=recipe.source.project(step.names), steps=(step,))
        return self._then(step)

    def map(self, fn: Function, *, schema: Declaration = None, on_error: str = "raise") -> "Feed":
        """`fn(sample)` returns the whole new sample. A class is built once in each reader.

        `on_error="skip"` drops the rows on which it raises, and counts them in `loader.stats()`.
        """
        code, declared = UserCode(fn, "map"), Declared.of(schema)
        return self._then(Map(code=code, declared=declared, skips_errors=_skips(on_error)))

    def random_map(
        self, fn: Function, seed: int = 0, *, schema: Declaration = None, on_error: str = "raise"
    ) -> "Feed":
        """`map` with `fn(sample, rng)`: a NumPy generator keyed by the seed, epoch and row."""
        code, declared = UserCode(fn, "random_map"), Declared.of(schema)
        seed = whole_number("seed", seed, bits=64)
        return self._then(
            Map(code=code, seed=seed, declared=declared, skips_errors=_skips(on_error))
        )

    def filter(self, fn: Function) -> "Feed":
        """The rows for which `fn(sample)` is true."""
        return self._then(Filter(code=UserCode(fn, "filter")))

    def map_batches(self, fn: Function, rows: int = 256, *, schema: Declaration = None) -> "Feed":
        """`fn(batch)` gets up to `rows` rows as NumPy columns, and returns new columns for them.

        The groups are the same for any readers, ranks and batch size.
        """
        code, rows = UserCode(fn, "map_batches"), whole_number("rows", rows, 1)
        return self._then(GroupStep(code=code, rows=rows, declared=Declared.of(schema)))

    def cache(self) -> "Feed":
        """A loader keeps the rows made so far, so that its later epochs skip the steps before."""
        if random := next((step for step in self._recipe.steps if step.seed is not None), None):
            raise ArgumentError(
                f"cache() after {random} would repeat one epoch's draws for ever; put cache() "
                "before it"
            )
        return self._then(Cache())

    def distill(
        self,
        teachers: Teacher | Sequence[Teacher] | Mapping[str, Teacher],
        cache: PathLike | None = None,
        merge: Mapping[str, str] | None = None,
        *,
        filesystem: Any = None,
    ) -> "Feed":
        """Adds the teachers' outputs to each row. In a dict, their keys prefix their fields.

        Args:
            cache: A folder or URL that keeps what a teacher's version has said of each input.
            merge: "mean" or "sum" for each name that several teachers emit.
        """
        step = Distill.of(teachers, cache, merge, filesystem)
        step.check(self._recipe.steps, self._plain_schema())
        return self._then(step)

    def batch(self, size: int | None = None, *, drop_last: bool = False) -> "Feed":
        """Global batches of `size` rows, which the ranks share. This step comes last."""
        return self._with(
            "batch", batching=Batching(whole_number("the batch size", size, 1), bool(drop_last))
        )

    def loader(
        self,
        num_workers: int | None = None,
        *,
        framework: str = "numpy",
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        collate: Function | None = None,
        micro_batch_size: int | None = None,
        prefetch_bytes: int = DEFAULT_BUDGET,
        reader_cpus: float | None = None,
        timeout: float | None = None,
    ) -> Loader:
        """This rank's batches.

        Args:
            num_workers: Reader actors. 0 runs in this process, with no Ray; None picks up to 8.
            framework: "numpy", "torch" or "arrow".
            device: A torch device; or a list of them, for a list with a batch on each.
            rank, world_size, group: By default those of an initialised `torch.distributed`.
            collate: Runs in the readers on this rank's batch, and may return anything.
            micro_batch_size: Makes each step a list of batches, equally long on all ranks.
            prefetch_bytes: The budget for blocks made ahead, beside the shuffle's two windows.
            reader_cpus: The CPUs that a reader holds: by default 1, or 0 on an embedded cluster.
            timeout: Seconds to wait for the readers' next block before raising.
        """
        return Loader(
            self._batched("loader"),
            num_workers=num_workers,
            framework=framework,
            device=device,
            rank=rank,
            world_size=world_size,
            group=group,
            collate=collate,
            micro_batch_size=micro_batch_size,
            prefetch_bytes=prefetch_bytes,
            reader_cpus=reader_cpus,
            timeout=timeout,
        )

    def batch_at(self, step: int, epoch: int = 0) -> Batch:
        """That global batch, made in this process. If counts are unknown, the epoch is replayed."""
        recipe = self._batched("batch_at")
        step, epoch = whole_number("step", step), whole_number("epoch", epoch)
        check_shuffle(recipe)
        rows, start = recipe.num_rows, Position(epoch)
        assert recipe.batching is not None
        if rows is not None:
            if step >= (steps := recipe.batching.steps(rows)):
                raise OutOfRangeError(f"step {step} is past the end of an epoch of {steps} steps")
            start = position_of(recipe, epoch, step)
        host = InlineHost(compile_recipe(recipe))
        host.scheduler.common.facts = self._probed()
        try:
            for batch, _, _ in Reading(lambda: host, Share()).epoch(start, False, step):
                return batch  # type: ignore[no-any-return]
        finally:
            host.close()
        raise OutOfRangeError(f"step {step} is past the end of epoch {epoch}")

    def write_recordio(
        self,
        folder: PathLike,
        *,
        num_workers: int | None = None,
        rows_per_shard: int | None = None,
        compressor: str = "snappy",
        overwrite: bool = False,
        version: str | int | None = None,
        filesystem: Any = None,
        worker_cpus: float | None = None,
        progress: bool | None = None,
    ) -> Written:
        """Shards with the rows of epoch 0 in order, and a manifest that makes them appear at once.

        Args:
            num_workers: Writer actors. 0 runs in this process, with no Ray; None picks up to 8.
            rows_per_shard: By default a shard ends at about 32 MiB.
            compressor: "snappy" or "none".
            overwrite: Replace the folder's data set, which stays readable until then.
            version: Names the state of the feed's functions and of all that they read. A job that
                has functions keeps the shards of an interrupted one only if this is equal.
            worker_cpus: As a loader's `reader_cpus`.
            progress: Whether to show a bar; by default, if standard error is a terminal.
        """
        from raydata_feed.writing.job import Settings, write_data_set

        settings = Settings.of(rows_per_shard, compressor, version)
        workers = pool_settings(num_workers, "worker_cpus", worker_cpus)
        recipe = self._unbatched("write_recordio")
        return write_data_set(recipe, folder, filesystem, overwrite, settings, workers, progress)

    def write_parquet(
        self,
        path: PathLike,
        *,
        num_workers: int | None = None,
        overwrite: bool = False,
        filesystem: Any = None,
        worker_cpus: float | None = None,
        progress: bool | None = None,
    ) -> Written:
        """One Parquet file with the rows of epoch 0, written by this process. It appears whole."""
        from raydata_feed.writing.parquet import write_parquet

        workers = pool_settings(num_workers, "worker_cpus", worker_cpus)
        recipe = self._unbatched("write_parquet")
        return write_parquet(recipe, path, filesystem, overwrite, workers, progress)

    def _probed(self) -> Facts:
        if self._facts is None:
            self._facts, context = find_facts(compile_recipe(self._recipe), Memory())
            if context.warning:
                warnings.warn(context.warning, FeedWarning, stacklevel=3)
        return self._facts

    def _plain_schema(self) -> Schema | None:
        """The schema, if no code must run to tell it."""
        recipe = self._recipe
        if recipe.source.schema and not any(step.rewrites for step in recipe.steps):
            return final_schema(compile_recipe(recipe), Facts())
        return None

    def _selected_ids(self) -> int:
        """More than `num_rows` where the source leaves ids out, as a filter on partitions does."""
        return int(self._recipe.selection.count_below(self._recipe.source.id_range))

    def _batched(self, use: str) -> Recipe:
        if self._recipe.batching is None:
            raise ArgumentError(f"{use} needs batches; write feed.batch(size).{use}(...)")
        return self._recipe

    def _unbatched(self, use: str) -> Recipe:
        if self._recipe.batching:
            raise ArgumentError(f"{use} stores rows, not batches; leave out batch() before it")
        return self._recipe

    def _then(self, step: Step) -> "Feed":
        return self._with(str(step), steps=(*self._recipe.steps, step))

    def _with(self, step: str, **changes: Any) -> "Feed":
        if self._recipe.batching:
            raise ArgumentError(
                f"batch() comes last, so put {step} before it; to work on finished batches, pass "
                "collate= to the loader"
            )
        return Feed(replace(self._recipe, **changes))


def _skips(on_error: str) -> bool:
    return one_of("on_error", on_error, ("raise", "skip")) == "skip"


def _sorted_ids(row_ids: Any) -> Any:
    given = as_array(row_ids)
    if isinstance(given, Iterable) and not isinstance(given, np.ndarray):
        given = [item if hasattr(item, "__index__") else None for item in given]
    ids = np.asarray(given)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"row_ids must be a list of whole numbers, not {repr(row_ids)[:60]}; for a mask, pass "
            "np.flatnonzero(mask)"
        )
    ids = np.sort(ids.astype(np.int64))
    if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
        raise ArgumentError(f"row_ids names row {repeated[0]} twice, but a subset is a set of rows")
    return ids
