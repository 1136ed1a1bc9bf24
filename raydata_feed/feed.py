"""`Feed`: the public description of where rows come from and what is done to them."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Schema
from raydata_feed.errors import ArgumentError, ArgumentTypeError, FeedWarning, OutOfRangeError
from raydata_feed.loading.config import private_config, shared_config
from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.loading.loader import Loader
from raydata_feed.loading.options import BatchOptions
from raydata_feed.loading.ranks import RankFinder
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.plan.windows import DEFAULT_WINDOW_BYTES, Shuffle
from raydata_feed.primitives.arguments import field_names, one_of, whole_number
from raydata_feed.recipe import row_sets
from raydata_feed.recipe.description import Description
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.pack import Packed
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.windows import check_shuffle, position_of
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.scheduler.hosts import InlineHost
from raydata_feed.service import Service
from raydata_feed.steps.batch import batch_settings
from raydata_feed.steps.filter import Filter
from raydata_feed.steps.map import Map
from raydata_feed.steps.pack import Packing
from raydata_feed.steps.protocol import GroupStep, Step
from raydata_feed.steps.select import Select
from raydata_feed.storage.listing import PathLike
from raydata_feed.teachers.distill import Distill
from raydata_feed.teachers.teacher import Teacher
from raydata_feed.usercode.function import UserCode
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.context import ProbeResult, WorkerCache
from raydata_feed.worker.probe import (
    final_schema,
    run_probe,
    schema_before_remote_steps,
)
from raydata_feed.writing.written import Written

Function = Callable[..., Any]
Declaration = Mapping[str, Any] | None


class Feed:
    """An immutable, picklable description. Each step returns a new feed, and starts no actor."""

    __slots__ = ("_probe", "_recipe")

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._probe: ProbeResult | None = None

    def __repr__(self) -> str:
        rows = "" if self.num_rows is None else f", {self.num_rows:,} rows"
        return f"<Feed {self._recipe}{rows}>"

    def __str__(self) -> str:
        """Its steps and fields. Functions see the first rows for that, but no teacher is loaded."""
        return self._description().text()

    def _repr_html_(self) -> str:
        return self._description().html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a feed only describes batches; loop over feed.batch(size).loader()"
        )

    @property
    def num_rows(self) -> int | None:
        """The rows of an epoch, or None when only reading can tell."""
        return self._recipe.num_rows

    @property
    def label_names(self) -> list[str] | None:
        """The names that `read_files` has numbered as `label`, or None if it has numbered none.

        Pass them as `label=` of another set, so that it gets the same numbers.
        """
        plain = (member.source for member in self._recipe.family() if not member.parts)
        first, *others = (source.label_names for source in plain)
        return list(first) if first and all(names == first for names in others) else None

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
        window_bytes = whole_number("window_bytes", window_bytes, 1)
        shuffle = Shuffle(whole_number("seed", seed, bits=64), window_bytes, full)
        return Feed(row_sets.shuffled(self._open("shuffle"), shuffle))

    def subset(self, row_ids: Iterable[int]) -> "Feed":
        """The source rows with these ids, as `batch.row_ids` gives them, in storage order.

        After `pack` they are the ids of the sequences, not of the packed rows.
        """
        return Feed(row_sets.subset(self._open("subset"), row_ids))

    def take(self, n: int) -> "Feed":
        """The first `n` rows in storage order, the same in every epoch."""
        return Feed(row_sets.taken(self._open("take"), whole_number("n", n)))

    def split(self, fractions: Sequence[float], seed: int = 0) -> list["Feed"]:
        """Random parts of the source's rows that share none and together hold all.

        Their sizes are exact where the source knows its rows, and else right on average.
        """
        seed = whole_number("seed", seed, bits=64)
        return list(map(Feed, row_sets.split(self._open("split"), fractions, seed)))

    def select(self, names: str | Iterable[str]) -> "Feed":
        """Only these fields, in this order."""
        step, recipe = Select(names=field_names("names", names)), self._recipe
        if schema := self._recipe.plain_schema():
            step.pick(schema)
            if not recipe.parts and all(earlier.only_selects for earlier in recipe.steps):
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

    def cache(self, *, freeze_draws: bool = False) -> "Feed":
        """A loader keeps the rows made so far, so that its later epochs skip the steps before.

        Code before it that draws at random is an error, since every epoch would get the same
        draws. `freeze_draws=True` asks for just that.
        """
        return Feed(row_sets.cached(self._open("cache()"), bool(freeze_draws)))

    def distill(
        self,
        teachers: Teacher | Sequence[Teacher] | Mapping[str, Teacher],
        cache: PathLike | None = None,
        merge: Mapping[str, str] | None = None,
        *,
        filesystem: Any = None,
        packed: bool | None = None,
    ) -> "Feed":
        """Adds the teachers' outputs to each row. In a dict, their keys prefix their fields.

        Args:
            cache: A folder or URL that keeps what a teacher's version has said of each input.
            merge: "mean" or "sum" for each name that several teachers emit.
            packed: Whether the rows are packed, where their fields do not show it.
        """
        step = Distill.of(teachers, cache, merge, filesystem, packed)
        step.check(self._recipe.steps, self._recipe.plain_schema())
        return self._then(step)

    def pack(self, field: str, length: int, *, long: str = "split", pad: Any = 0) -> "Feed":
        """Rows of `length` tokens, each of several sequences, with every sequence field alongside.

        It adds `segment_ids` (from 1, and 0 on padding), `positions`, and `loss_mask`, which is
        True where the next token is of the same segment. Other fields get a value for each segment.

        Args:
            long: "split", "cut" or "raise", for a sequence that is longer than a row.
            pad: The padding of `field`, or a dict with that of any fields. Others get 0.
        """
        return Feed(Recipe(Packed(self._open("pack"), Packing.of(field, length, long, pad))))

    def batch(
        self,
        size: int | None = None,
        *,
        budget: int | None = None,
        weight: str | Function | None = None,
        bucket: bool = False,
        drop_last: bool = False,
        overshoot: bool = False,
        heavy: str = "raise",
    ) -> "Feed":
        """Global batches of `size` rows, or of at most `budget` weight. This step comes last.

        Args:
            weight: A field (its tokens, nodes, ids or bytes, or its number) or `fn(sample)`. The
                ranks then share each batch by weight.
            bucket: Put rows of similar weight together, and count each as the heaviest.
            overshoot: Add rows until the budget is reached, and not only while they fit.
            heavy: "raise", "skip" or "alone", for a row that weighs more than the budget.
        """
        batching, weigher = batch_settings(
            size, budget, weight, bucket, drop_last, overshoot, heavy
        )
        if weigher and (schema := self._open("batch").plain_schema()):
            weigher.require_in(schema)
        return self._with("batch", batching=batching, weigher=weigher)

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
        shared: bool | str = False,
        prefetch_bytes: int | None = None,
        prefetch_steps: int | None = None,
        reader_cpus: float | None = None,
        reader_resources: Mapping[str, float] | None = None,
        reader_labels: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Loader:
        """This rank's batches.

        Args:
            num_workers: Reader actors. 0 runs in this process, with no Ray; None picks up to 8.
            framework: "numpy", "torch" or "arrow".
            device: A torch device; or a list of them, for a list with a batch on each.
            rank, world_size, group: By default those of `torch.distributed` when the loop starts.
            collate: Runs in the readers on this rank's batch, and may return anything.
            micro_batch_size: Makes each step a list of batches, equally long on all ranks.
            shared: One pool of readers and one teacher for all ranks of a torch job, which must
                make their shared loaders in the same order.
            prefetch_bytes: The budget for blocks made ahead, beside the shuffle's two windows. By
                default 256 MiB, and at least 32 MiB for each rank that shares it.
            prefetch_steps: The most steps to assemble and collate ahead. Few make a loader slow.
            reader_cpus: The CPUs that a reader holds: by default 1, or 0 on an embedded cluster.
            reader_resources, reader_labels: What else a reader holds, and Ray's label selector for
                the nodes that it may run on.
            timeout: Seconds to wait for the readers' next block before raising.
        """
        recipe = self._batched("loader")
        pool_config = PoolConfig.of(
            "reader", num_workers, reader_cpus, reader_resources, reader_labels
        )
        ranks = RankFinder(rank, world_size, group)
        options = BatchOptions.of(
            framework,
            device,
            collate,
            micro_batch_size,
            timeout,
            pool_config.size != 0,
            prefetch_steps,
        )
        if shared and not (ranks.known and ranks.known[1] == 1):
            return Loader(
                shared_config(recipe, pool_config, prefetch_bytes, ranks, shared), ranks, options
            )
        return Loader(private_config(recipe, pool_config, prefetch_bytes), ranks, options)

    def serve(
        self,
        name: str,
        world_size: int,
        num_workers: int | None = None,
        *,
        prefetch_bytes: int | None = None,
        reader_cpus: float | None = None,
        reader_resources: Mapping[str, float] | None = None,
        reader_labels: Mapping[str, str] | None = None,
    ) -> Service:
        """One pool of readers, to which each rank on this Ray cluster can `rf.connect` by `name`.

        The other arguments are as for `loader`.
        """
        pool_config = PoolConfig.of(
            "reader", num_workers, reader_cpus, reader_resources, reader_labels
        )
        return Service(self._batched("serve"), name, world_size, pool_config, prefetch_bytes)

    def batch_at(self, step: int, epoch: int = 0) -> Batch:
        """That global batch, made in this process. If counts are unknown, the epoch is replayed."""
        recipe = self._batched("batch_at")
        step, epoch = whole_number("step", step), whole_number("epoch", epoch)
        check_shuffle(recipe)
        rows, start = recipe.num_rows, Position(epoch)
        assert recipe.batching is not None
        if rows is not None and (size := recipe.batching.size):
            if step >= (steps := recipe.batching.steps(rows)):
                raise OutOfRangeError(f"step {step} is past the end of an epoch of {steps} steps")
            if not recipe.batching.bucket:
                start = position_of(recipe, epoch, step * size, step)
        host = InlineHost(compile_recipe(recipe), probe=self._probed())
        try:
            for batch, *_ in EpochReader(lambda: host, Share()).epoch(start, False, step):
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
        worker_resources: Mapping[str, float] | None = None,
        worker_labels: Mapping[str, str] | None = None,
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
            worker_cpus, worker_resources, worker_labels: As for a loader's readers.
            progress: Whether to show a bar; by default, if standard error is a terminal.
        """
        from raydata_feed.writing.job import ShardSettings, write_data_set

        settings = ShardSettings.of(rows_per_shard, compressor, version)
        workers = PoolConfig.of("worker", num_workers, worker_cpus, worker_resources, worker_labels)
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
        worker_resources: Mapping[str, float] | None = None,
        worker_labels: Mapping[str, str] | None = None,
        progress: bool | None = None,
    ) -> Written:
        """One Parquet file with the rows of epoch 0, written by this process. It appears whole."""
        from raydata_feed.writing.parquet import write_parquet

        workers = PoolConfig.of("worker", num_workers, worker_cpus, worker_resources, worker_labels)
        recipe = self._unbatched("write_parquet")
        return write_parquet(recipe, path, filesystem, overwrite, workers, progress)

    def _description(self) -> Description:
        return Description.of(self._recipe, self._known_fields)

    def _known_fields(self) -> tuple[Schema, str]:
        """Return the fields that can be told without loading a teacher, and a note on the rest."""
        if self._probe is not None or not compile_recipe(self._recipe).remote_steps:
            return self.schema, ""
        note = "Fields from distill on are not shown; feed.schema loads the teachers to tell them."
        return schema_before_remote_steps(self._recipe), note

    def _probed(self) -> ProbeResult:
        if self._probe is None:
            self._probe, warning = run_probe(compile_recipe(self._recipe), WorkerCache())
            if warning:
                warnings.warn(warning, FeedWarning, stacklevel=3)
        return self._probe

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
        return Feed(replace(self._open(step), **changes))

    def _open(self, step: str) -> Recipe:
        """The recipe, if that step may still be added to it."""
        if self._recipe.batching:
            raise ArgumentError(
                f"batch() comes last, so put {step} before it; to work on finished batches, pass "
                "collate= to the loader"
            )
        return self._recipe


def mix(
    feeds: Sequence[Feed] | Mapping[str, Feed],
    weights: Sequence[float] | Mapping[str, float],
    rows: int | None = None,
) -> Feed:
    """Return the rows of feeds with one schema, which take turns in proportion to their weights.

    Each feed is one endless stream. An epoch goes on where the last one stopped, and a feed that
    runs out starts again, in a fresh order and with fresh random draws. If any feed is shuffled,
    the turns are drawn anew in each epoch.

    Args:
        feeds: A list, or a dict whose names key each feed's seed and its part of saved state.
        weights: A number for each feed, in a list or a dict as `feeds` is.
        rows: The rows of an epoch. By default it has as many as the feeds have together.
    """
    given = list(feeds.values()) if isinstance(feeds, Mapping) else feeds
    if (
        not isinstance(given, list | tuple)
        or not given
        or not all(isinstance(f, Feed) for f in given)
    ):
        raise ArgumentTypeError(
            f"mix needs a list or a dict of one or more feeds, not {repr(feeds)[:80]}"
        )
    parts = [feed._open("mix") for feed in given]
    named = dict(zip(feeds, parts, strict=True)) if isinstance(feeds, Mapping) else parts
    return Feed(Recipe(Mixed.of(named, weights, rows)))


def _skips(on_error: str) -> bool:
    return one_of("on_error", on_error, ("raise", "skip")) == "skip"
