"""This module holds `Feed`, which says where rows come from and what is done to them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.padding import require_paddable
from raydata_feed.columns.types import FieldType, Schema
from raydata_feed.errors import ArgumentError, ArgumentTypeError, FeedWarning, OutOfRangeError
from raydata_feed.loading.config import private_config, shared_config
from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.loading.loader import Loader
from raydata_feed.loading.options import BatchOptions
from raydata_feed.loading.ranks import RankFinder
from raydata_feed.loading.skipping import start_of_step
from raydata_feed.loading.state import load_state
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.plan.sampling import ROW_BITS
from raydata_feed.plan.windows import DEFAULT_WINDOW_BYTES, Shuffle
from raydata_feed.primitives.arguments import field_names, one_of, whole_number
from raydata_feed.primitives.constructors import private_constructor
from raydata_feed.recipe import row_sets
from raydata_feed.recipe.description import Description
from raydata_feed.recipe.fingerprint import Fingerprint
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.pack import Packed
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.windows import check_shuffle, position_of
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.scheduler.hosts import InlineHost
from raydata_feed.service import Service
from raydata_feed.steps.batch import batch_settings
from raydata_feed.steps.filter import Filter
from raydata_feed.steps.flat_map import FlatMap
from raydata_feed.steps.image_function import with_image_type
from raydata_feed.steps.map import Map
from raydata_feed.steps.pack import Packing
from raydata_feed.steps.protocol import GroupStep, Step
from raydata_feed.steps.select import Select
from raydata_feed.storage.listing import PathLike
from raydata_feed.usercode.function import UserCode
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.context import ProbeResult, WorkerCache
from raydata_feed.worker.probe import (
    final_schema,
    run_probe,
    schema_before_remote_steps,
)
from raydata_feed.worker.sampling import sampled
from raydata_feed.writing.written import Written

if TYPE_CHECKING:
    import torch
    from pyarrow.fs import FileSystem
    from torch.distributed import ProcessGroup

    from raydata_feed.teachers.teacher import Teacher


@private_constructor
class Feed:
    """A feed describes a stream of training data: a source of rows, and the steps applied to them.

    Get a feed from a source, such as `rf.read_parquet` or `rf.from_arrays`, and not by calling this
    class. Add steps such as `shuffle` and `map`, end with `batch`, and loop over `loader()`. A row
    has named fields, and a function sees one row as a dict, which is called a sample.

    A feed is immutable and can be pickled. Each step returns a new feed and runs nothing, so an
    error that depends on the rows is raised only on reading: by a loader, `batch_at`, `schema` or a
    writer. The batch at a given step of a given epoch is the same for any number of reader
    processes and ranks, and after a resume.

    Example:
        >>> feed = rf.from_arrays({"x": np.arange(5)}).map(lambda row: {"x": row["x"] * 10})
        >>> for batch in feed.batch(2).loader(num_workers=0):
        ...     print(batch["x"])
        [ 0 10]
        [20 30]
        [40]
    """

    __slots__ = ("_probe", "_recipe")

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._probe: ProbeResult | None = None

    def __repr__(self) -> str:
        rows = "" if self.num_rows is None else f", {self.num_rows:,} rows"
        return f"<Feed {self._recipe}{rows}>"

    def __str__(self) -> str:
        """Return the feed's steps and fields as text.

        The feed's functions run on its first rows to find the types, but no teacher is loaded.
        """
        return self._description().text()

    def _repr_html_(self) -> str:
        return self._description().html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __iter__(self) -> NoReturn:
        """Refuse to be looped over, since it is a feed's `loader` that yields batches.

        Raises:
            ArgumentError: It is always raised, and is also a `TypeError`.
        """
        raise ArgumentTypeError(
            "a feed only describes batches; loop over feed.batch(size).loader()"
        )

    @property
    def num_rows(self) -> int | None:
        """Return the number of rows in an epoch, or None if only reading can tell."""
        return self._recipe.num_rows

    @property
    def label_names(self) -> list[str] | None:
        """Return the folder names that `read_files` has numbered in the field `label`, or None.

        Pass them as `label=` when reading another set of files, so that it gets the same numbers. A
        mix has them only if all its feeds have the same names. For a Hugging Face data set, they
        are the names of the `ClassLabel` column `label`, or of the only such column.
        """
        plain = (member.source for member in self._recipe.family() if not member.parts)
        first, *others = (source.label_names for source in plain)
        return list(first) if first and all(names == first for names in others) else None

    @property
    def schema(self) -> dict[str, FieldType]:
        """Return a dict of each field's name to its type.

        If functions or teachers decide the types, they run on the first rows, in this process.

        Raises:
            SchemaError: The first rows do not fit the declared types, or fit no field type.

        Example:
            >>> rf.from_arrays({"ids": [[1, 2], [3]], "text": ["a b", "c"]}).schema
            {'ids': rf.sequence("int64"), 'text': rf.text()}
        """
        return final_schema(compile_recipe(self._recipe), self._probed())

    def shuffle(
        self, seed: int = 0, *, window_bytes: int = DEFAULT_WINDOW_BYTES, full: bool = False
    ) -> Feed:
        """Return a feed whose rows come in a new random order in each epoch.

        The shuffle acts on the source's rows, wherever it stands among the steps. The order is
        uniform for `from_arrays`, `from_items` and `read_files`, and for data that fits
        `window_bytes`. Larger data is shuffled one window at a time. A window is a random set of
        chunks of storage, such as Parquet row groups, whose rows are shuffled together in memory.
        The rows that `flat_map` makes are then mixed again, about 1,000 source rows at a time.

        Args:
            seed: The number that, together with the epoch, decides the order.
            window_bytes: The size of a window's decoded rows, by default 256 MiB. A loader holds
                two windows.
            full: Whether the order must be uniform at any size. `write_recordio` achieves that by
                writing the rows twice, and a loader refuses data that may not fit one window.

        Returns:
            The shuffled feed.

        Raises:
            ArgumentError: An argument has the wrong type or value, or the feed is shuffled already
                or ends in `batch`.

        Example:
            >>> feed = rf.from_arrays({"x": np.arange(6)}).shuffle(seed=1).batch(6)
            >>> feed.batch_at(0, epoch=0)["x"]
            array([1, 0, 3, 2, 4, 5])
            >>> feed.batch_at(0, epoch=1)["x"]
            array([5, 2, 0, 1, 4, 3])
        """
        window_bytes = whole_number("window_bytes", window_bytes, 1)
        shuffle = Shuffle(whole_number("seed", seed, bits=64), window_bytes, full)
        return Feed(row_sets.shuffled(self._open("shuffle"), shuffle))

    def subset(self, row_ids: Iterable[int]) -> Feed:
        """Return a feed of the source rows that have these ids, in storage order.

        Args:
            row_ids: The ids, as `batch.row_ids` gives them, in any order. After `pack` they are the
                ids of the sequences, and not of the packed rows.

        Returns:
            A feed with the same rows in every epoch.

        Raises:
            ArgumentError: An id is repeated, is no whole number or is not in the feed, or the feed
                is a mix or ends in `batch`. If the source does not know its length, a missing id
                may be found only on reading.

        Example:
            >>> feed = rf.from_arrays({"word": ["a", "b", "c", "d"]})
            >>> feed.subset([3, 1]).batch(2).batch_at(0)["word"]
            ['b', 'd']
        """
        return Feed(row_sets.subset(self._open("subset"), row_ids))

    def take(self, n: int) -> Feed:
        """Return a feed of the first `n` rows in storage order, which are the same in every epoch.

        Args:
            n: The number of rows, counted after any earlier `filter` or `flat_map`.

        Returns:
            A feed of `n` rows, or of all rows if there are fewer.

        Raises:
            ArgumentError: `n` is no whole number from 0 up, or this step follows `shuffle`, `mix`,
                `pack` or `batch`. It also means that random draws decide which rows reach this
                step, which may be found only on reading.

        Example:
            >>> rf.from_arrays({"x": np.arange(100)}).take(3).batch(8).batch_at(0)["x"]
            array([0, 1, 2])
        """
        return Feed(row_sets.taken(self._open("take"), whole_number("n", n)))

    def split(self, fractions: Sequence[float], seed: int = 0) -> list[Feed]:
        """Divide the source's rows at random into feeds that share no row and together hold all.

        The sizes are exact if the source knows its length. Otherwise they are right on average.

        Args:
            fractions: Each part's share of the rows. They must add up to 1.
            seed: The number that decides which part each row goes to.

        Returns:
            A feed for each fraction, which has the same rows in every epoch.

        Raises:
            ArgumentError: The fractions do not add up to 1, an argument has the wrong type or
                value, or the feed already ends in `batch`.

        Example:
            >>> train, validation = rf.from_arrays({"x": np.arange(100)}).split([0.9, 0.1])
            >>> train.num_rows, validation.num_rows
            (90, 10)
        """
        seed = whole_number("seed", seed, bits=64)
        return list(map(Feed, row_sets.split(self._open("split"), fractions, seed)))

    def sample(self, weights: ArrayLike | str, rows: int | None = None, seed: int = 0) -> Feed:
        """Return a feed whose epochs each draw `rows` rows by weight, in a random order.

        A row comes as often as its share of the weights says, rounded up or down at random. The
        draws act on the source's rows, and every step that is not cached runs on each draw, with
        random numbers of its own. A `shuffle` is implied, and is needed only for its settings.

        Unlike other steps, this one reads at once what it needs: a field of weights, or the rows
        that an earlier `filter` leaves. That runs the earlier steps on all rows, in this process,
        if they make the field or drop rows.

        Args:
            weights: The name of a field with a number for each row, or an array of such numbers:
                one for each row of this feed in storage order, or for each row id of its source.
                They need not add up to 1, and a row of weight 0 is never drawn.
            rows: The number of rows in an epoch. By default it is as many as this feed has.
            seed: The number that, together with the epoch, decides the draws.

        Returns:
            The feed of the drawn rows, which keep their ids.

        Raises:
            ArgumentError: An argument has the wrong type or value, no row weighs more than 0, or
                the source can only be read in order. It also means that this step follows
                `sample`, `flat_map`, `mix`, `pack`, `batch` or `shuffle(full=True)`, or that
                random draws decide the weights or the rows that reach it.
            SchemaError: The field is missing, or has a value that is no number from 0 up.
            DataError: A file is damaged or has changed.
            StorageError: A file cannot be read.

        Example:
            >>> labels = np.array([0] * 98 + [1] * 2)
            >>> feed = rf.from_arrays({"label": labels}).sample(1 / np.bincount(labels)[labels])
            >>> int((feed.batch(100).batch_at(0)["label"] == 1).sum())
            50
        """
        rows = None if rows is None else whole_number("rows", rows, 1, ROW_BITS)
        seed = whole_number("seed", seed, bits=64)
        return Feed(sampled(self._open("sample"), weights, rows, seed))

    def select(self, names: str | Iterable[str]) -> Feed:
        """Return a feed that keeps only these fields, in this order.

        Args:
            names: The name of one field, or several names.

        Returns:
            The feed without its other fields.

        Raises:
            ArgumentError: `names` is empty or has a name twice, or the feed already ends in
                `batch`.
            SchemaError: The feed has no such field. After a function, this is raised only on
                reading.

        Example:
            >>> list(rf.from_arrays({"a": [1], "b": [2], "c": [3]}).select(["c", "a"]).schema)
            ['c', 'a']
        """
        step, recipe = Select(names=field_names("names", names)), self._recipe
        if schema := self._recipe.plain_schema():
            step.pick(schema)
            if not recipe.parts and all(earlier.only_selects for earlier in recipe.steps):
                field = recipe.sampling.field if recipe.sampling else None
                read = tuple(dict.fromkeys((*step.names, field))) if field else step.names
                return self._with("select", source=recipe.source.project(read), steps=(step,))
        return self._then(step)

    def map(
        self,
        fn: Callable[[dict[str, Any]], Any] | type,
        *,
        schema: Mapping[str, FieldType | DTypeLike] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Feed:
        """Return a feed in which each row is replaced by what `fn` makes of it.

        The global generators of `random`, NumPy and torch are seeded for each row, so the draws of
        `fn` are repeatable. A generator is seeded only once `fn` has been seen to use it, and `fn`
        is then called again for the rows of the block, which is the run of rows that a reader
        process works on at once. It also runs again on the first rows to find their types, and
        after a crash. So `fn` should have no side effects.

        Args:
            fn: A function that gets a sample, which is a dict of field name to value, and returns
                the whole new sample. A class is built once in each reader process, with no
                arguments, and its instance is called.
            schema: The types of some or all fields of the result. Each is a dtype or a field type,
                as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The other types are
                inferred from the first rows.
            fill_null: The value that replaces a None or a missing key in the result, for each field
                that needs one, as in `{"label": -1}`.
            on_error: With "raise", an exception of `fn` reaches the training loop as it is. With
                "skip", the row is dropped and counted in `Loader.stats`.

        Returns:
            The feed of the new rows.

        Raises:
            ArgumentError: An argument has the wrong type or value, or the feed already ends in
                `batch`.
            SchemaError: On reading, `fn` returns no dict, or a sample that does not fit the types.
            DataError: On reading, `on_error="skip"` leaves no row.

        Example:
            >>> def tokenize(sample):
            ...     return {"ids": list(sample["text"].encode())}
            >>> texts = rf.from_arrays({"text": ["hi", "you"]})
            >>> feed = texts.map(tokenize, schema={"ids": rf.sequence("int32")})
            >>> feed.batch(2).batch_at(0)["ids"].lengths
            array([2, 3])
        """
        code, declared = UserCode(fn, "map"), Declared.of(schema, fill_null)
        declared = with_image_type(declared, fn, self._recipe.source.schema, self._recipe.steps)
        return self._then(Map(code=code, declared=declared, skips_errors=_skips(on_error)))

    def random_map(
        self,
        fn: Callable[[dict[str, Any], np.random.Generator], Any] | type,
        seed: int = 0,
        *,
        schema: Mapping[str, FieldType | DTypeLike] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Feed:
        """Return a feed in which each row is replaced by what `fn` makes of it with random draws.

        The draws depend only on the seed, the epoch, the row and this step's position in the feed.
        `fn` may run more than once for a row, so it should have no side effects.

        Args:
            fn: A function that gets a sample, which is a dict of field name to value, and a NumPy
                `Generator`, and returns the whole new sample. A class is built once in each reader
                process, with no arguments, and its instance is called.
            seed: The seed of the generators.
            schema: The types of some or all fields of the result. Each is a dtype or a field type,
                as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The other types are
                inferred from the first rows.
            fill_null: The value that replaces a None or a missing key in the result, for each field
                that needs one, as in `{"label": -1}`.
            on_error: With "raise", an exception of `fn` reaches the training loop as it is. With
                "skip", the row is dropped and counted in `Loader.stats`.

        Returns:
            The feed of the new rows.

        Raises:
            ArgumentError: An argument has the wrong type or value, or the feed already ends in
                `batch`.
            SchemaError: On reading, `fn` returns no dict, or a sample that does not fit the types.
            DataError: On reading, `on_error="skip"` leaves no row.

        Example:
            >>> def jitter(sample, rng):
            ...     return {"x": sample["x"] + rng.normal()}
            >>> feed = rf.from_arrays({"x": [0.0]}).random_map(jitter, seed=1).batch(1)
            >>> first, again, later = (feed.batch_at(0, epoch)["x"] for epoch in (0, 0, 1))
            >>> print(first == again, first == later)
            [ True] [False]
        """
        code, declared = UserCode(fn, "random_map"), Declared.of(schema, fill_null)
        declared = with_image_type(declared, fn, self._recipe.source.schema, self._recipe.steps)
        seed = whole_number("seed", seed, bits=64)
        return self._then(
            Map(code=code, seed=seed, declared=declared, skips_errors=_skips(on_error))
        )

    def flat_map(
        self,
        fn: Callable[[dict[str, Any]], Iterable[Any]] | type,
        *,
        schema: Mapping[str, FieldType | DTypeLike] | None = None,
        fill_null: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Feed:
        """Return a feed in which each row is replaced by any number of rows, which `fn` makes.

        The rows that are made from one row are siblings, and have its id. `split` and `subset` keep
        them together, and `shuffle` parts them, wherever those steps stand. Draws from the global
        generators are repeatable, as in `map`, and each sibling gets its own in later steps. `fn`
        may run more than once for a row, so it should have no side effects.

        Args:
            fn: A function that gets a sample, which is a dict of field name to value, and returns a
                list of new samples or yields them. A generator is read a few MB at a time, and may
                reuse its dict and arrays. A class is built once in each reader process, with no
                arguments, and its instance is called.
            schema: The types of some or all fields of the result. Each is a dtype or a field type,
                as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The other types are
                inferred from the first rows.
            fill_null: The value that replaces a None or a missing key in the result, for each field
                that needs one, as in `{"label": -1}`.
            on_error: With "raise", an exception of `fn` reaches the training loop as it is. With
                "skip", the row is dropped and counted in `Loader.stats`. What `fn` has yielded for
                it is dropped too, apart from each full 16 MiB that has been passed on already.

        Returns:
            The feed of the new rows, which does not know its length.

        Raises:
            ArgumentError: An argument has the wrong type or value, or the feed already ends in
                `batch`.
            SchemaError: On reading, `fn` returns a single dict or None, or gives a sample that is
                no dict or does not fit the types.
            DataError: On reading, `on_error="skip"` leaves no row.

        Example:
            >>> def words(sample):
            ...     return [{"word": word} for word in sample["text"].split()]
            >>> feed = rf.from_arrays({"text": ["good film", "", "dull"]}).flat_map(words)
            >>> batch = feed.batch(8).batch_at(0)
            >>> batch["word"], batch.row_ids
            (['good', 'film', 'dull'], array([0, 0, 2]))
        """
        code, declared = UserCode(fn, "flat_map"), Declared.of(schema, fill_null)
        return self._then(FlatMap(code=code, declared=declared, skips_errors=_skips(on_error)))

    def filter(self, fn: Callable[[dict[str, Any]], object] | type) -> Feed:
        """Return a feed of the rows for which `fn` is true.

        Every rank that has its own readers runs the filter, and the steps before it, on all rows.
        `fn` may run more than once for a row, so it should have no side effects.

        Args:
            fn: A function that gets a sample, which is a dict of field name to value, and returns
                whether to keep it. A class is built once in each reader process, with no arguments,
                and its instance is called.

        Returns:
            The filtered feed, which does not know its length.

        Raises:
            ArgumentError: `fn` is not callable, or the feed already ends in `batch`.

        Example:
            >>> even = rf.from_arrays({"x": np.arange(6)}).filter(lambda row: row["x"] % 2 == 0)
            >>> even.batch(8).batch_at(0)["x"]
            array([0, 2, 4])
        """
        return self._then(Filter(code=UserCode(fn, "filter")))

    def map_batches(
        self,
        fn: Callable[[Batch], Any] | type,
        rows: int = 256,
        *,
        schema: Mapping[str, FieldType | DTypeLike] | None = None,
        fill_null: Mapping[str, Any] | None = None,
    ) -> Feed:
        """Return a feed whose rows are changed a group at a time, which is faster than `map`.

        The groups are the same for any readers, ranks and batch size. `fn` may run more than once
        for a group, so it should have no side effects.

        Args:
            fn: A function that gets a `Batch` of NumPy columns, and returns all the new columns as
                a dict of arrays, lists or `Ragged`, or as an Arrow table. It must keep every row,
                in order. A class is built once in each reader process, with no arguments, and its
                instance is called.
            rows: The most rows in a group.
            schema: The types of some or all fields of the result. Each is a dtype or a field type,
                as in `{"label": "uint8", "ids": rf.sequence("int32")}`. The other types are
                inferred from the first rows.
            fill_null: The value that replaces a None or a missing key in the result, for each field
                that needs one, as in `{"label": -1}`.

        Returns:
            The feed of the new rows.

        Raises:
            ArgumentError: An argument has the wrong type or value, or the feed already ends in
                `batch`. On reading, it means that `fn` returned neither a dict nor a table.
            SchemaError: On reading, `fn` returns another number of rows, or columns that do not fit
                the types.

        Example:
            >>> feed = rf.from_arrays({"x": [1, 2, 3]}).map_batches(lambda b: {"y": b["x"] ** 2})
            >>> feed.batch(3).batch_at(0)["y"]
            array([1, 4, 9])
        """
        code, rows = UserCode(fn, "map_batches"), whole_number("rows", rows, 1)
        return self._then(GroupStep(code=code, rows=rows, declared=Declared.of(schema, fill_null)))

    def cache(self, *, freeze_draws: bool = False) -> Feed:
        """Return a feed whose loader keeps the rows made so far, so that later epochs reuse them.

        The rows are kept in Ray's object store, or in this process with `num_workers=0`, until the
        loader closes. A `shuffle` still gives a new order in each epoch.

        Args:
            freeze_draws: Whether earlier steps may draw at random. Every epoch then gets the draws
                of epoch 0.

        Returns:
            The feed with the cache as its latest step.

        Raises:
            ArgumentError: This step follows `mix`, `pack` or `batch`, or an earlier step draws at
                random and `freeze_draws` is False. A draw from a global generator is found only on
                reading.

        Example:
            >>> def slow(sample):
            ...     return {"x": sample["x"] + 1}
            >>> feed = rf.from_arrays({"x": [1, 2]}).map(slow).cache().batch(2)
            >>> with feed.loader(num_workers=0) as loader:
            ...     [batch["x"].tolist() for epoch in range(2) for batch in loader]
            [[2, 3], [2, 3]]
        """
        return Feed(row_sets.cached(self._open("cache()"), bool(freeze_draws)))

    def distill(
        self,
        teachers: Teacher | Sequence[Teacher] | Mapping[Any, Teacher],
        cache: PathLike | None = None,
        merge: Mapping[str, Literal["mean", "sum"]] | None = None,
        *,
        route: str | None = None,
        filesystem: FileSystem | None = None,
        packed: bool | None = None,
        cache_bytes: int | None = None,
    ) -> Feed:
        """Return a feed in which each row also has the outputs of teacher models, as new fields.

        Args:
            teachers: One teacher, a list of them, or a dict whose keys prefix their teachers'
                fields: `{"big": teacher}` gives `big_logits` in place of `logits`.
            cache: A folder or URL that keeps the outputs for each input, so that later epochs and
                other jobs ask the same version of a teacher only about new rows.
            merge: For each output that several teachers have, whether to take its "mean" or its
                "sum".
            route: A field whose value names each row's only teacher, as a key of the dict or an
                index into the list. The teachers must then give the same fields, which get no
                prefix.
            filesystem: The pyarrow file system that holds `cache`, for storage that needs settings
                or credentials.
            packed: Whether each row holds several sequences, which `segment_ids` tells apart and
                which are then scored alone. By default that follows from `pack`, or from the values
                of stored rows.
            cache_bytes: The most that a node's copies of caches in remote storage may take, by
                default 50 GiB. What does not fit is read by range.

        Returns:
            The feed with the teachers' fields after its own.

        Raises:
            ArgumentError: An argument has the wrong type or value, or the feed already ends in
                `batch`. On reading, it means that another model with the same version filled the
                cache.
            SchemaError: The feed lacks a teacher's input, an output has the name of a field, or
                teachers share an output that `merge` does not cover. What only the rows or the
                model can show, such as an output with the wrong number of rows, is raised on
                reading.
            TeacherError: On reading, a teacher keeps dying or is gone.

        Example:
            >>> def load():
            ...     return lambda batch: {"score": batch["x"] / 2}
            >>> teacher = rf.Teacher(load, inputs=["x"], version=1)
            >>> feed = rf.from_arrays({"x": [1, 2]}).distill(teacher, cache="scores")
            >>> feed.batch(2).batch_at(0)["score"]
            array([0.5, 1. ])
        """
        from raydata_feed.teachers.distill import Distill

        step = Distill.of(teachers, cache, merge, filesystem, packed, cache_bytes, route)
        step.check(self._recipe.steps, self._recipe.plain_schema())
        return self._then(step)

    def pack(
        self,
        field: str,
        length: int,
        *,
        long: Literal["split", "cut", "raise"] = "split",
        pad: ArrayLike | Mapping[str, ArrayLike] = 0,
        whole: bool = True,
        separator: ArrayLike | Mapping[str, ArrayLike] | None = None,
    ) -> Feed:
        """Return a feed whose rows have `length` tokens each, joined from several sequences.

        Each sequence in a packed row is a segment. Every other sequence field must have an item for
        each token, and is packed alongside. Any other field gets a value for each segment.
        With a shuffle, the rows that a long sequence fills are spread among the others.

        Three fields are added. `segment_ids` numbers a row's segments from 1, and is 0 on padding.
        `positions` counts from 0 in each segment. `loss_mask` is True where the next token is of
        the same segment.

        Args:
            field: The name of the sequence field that holds the tokens.
            length: The number of tokens in a packed row.
            long: What happens to a sequence that is longer than a row: "split" makes several
                segments of it, "cut" drops its end, and "raise" makes it an error.
            pad: The value that pads `field`, or a dict of field name to value. Other fields are
                padded with 0.
            whole: With True, a sequence that fits a row is never cut, and sequences change their
                order to fill the rows better. With False, they are joined end to end and cut every
                `length` tokens, so that only an epoch's last row has padding.
            separator: A token that is appended to each sequence, such as the end of text, or a dict
                of field name to value. Other fields get their padding there.

        Returns:
            The feed of packed rows.

        Raises:
            ArgumentError: An argument has the wrong type or value, `pad` or `separator` does not
                fit its field, or the feed already ends in `batch`.
            SchemaError: `field` is missing or is no sequence, or another field cannot be packed;
                after a function, the fields are checked only on reading. On reading, it also means
                that a row's sequences differ in length, or are too long for `long="raise"`.

        Example:
            >>> feed = rf.from_arrays({"ids": [[1, 2], [3, 4, 5]]}).pack("ids", 6, pad=-1)
            >>> batch = feed.batch(1).batch_at(0)
            >>> print(batch["ids"], batch["segment_ids"])
            [[ 1  2  3  4  5 -1]] [[1 1 2 2 2 0]]
            >>> texts = rf.from_arrays({"ids": [[1, 2], [3, 4, 5]]})
            >>> texts.pack("ids", 4, whole=False, separator=9).batch(2).batch_at(0)["ids"].tolist()
            [[1, 2, 9, 3], [4, 5, 9, 0]]
        """
        packing = Packing.of(field, length, long, pad, whole, separator)
        return Feed(Recipe(Packed(self._open("pack"), packing)))

    def batch(
        self,
        size: int | None = None,
        *,
        budget: int | None = None,
        weight: str | Callable[[dict[str, Any]], Any] | type | None = None,
        bucket: bool = False,
        drop_last: bool = False,
        overshoot: bool = False,
        heavy: Literal["raise", "skip", "alone"] = "raise",
    ) -> Feed:
        """Return a feed of batches that have `size` rows, or at most `budget` weight.

        This step comes last. It describes the global batch, which the ranks of a distributed job
        divide among them.

        Args:
            size: The number of rows in a batch. Pass either this or `budget`.
            budget: The most that the rows of a batch may weigh together. It needs `weight`.
            weight: A function that returns a sample's weight as a whole number, or a field's name.
                A sequence weighs its items, a graph its nodes, a sparse value its ids, text its
                bytes, and a number itself. The ranks then divide each batch by weight.
            bucket: Whether to put rows of similar weight together, which saves padding. A budget
                then counts each row as the heaviest of its batch. It needs `weight`.
            drop_last: Whether to drop an epoch's last batch if it is not full.
            overshoot: Whether a batch takes rows until it reaches the budget, and not only while
                they fit.
            heavy: What happens to a row that weighs more than the budget: "raise" makes it an
                error, "skip" drops it, and "alone" gives it a batch of its own.

        Returns:
            A feed that is ready for `loader`, `serve` or `batch_at`.

        Raises:
            ArgumentError: The arguments are wrong or do not go together, or the feed already ends
                in `batch`. On reading, it means that `heavy="skip"` leaves no row.
            SchemaError: `weight` names no field that can be weighed; after a function, this is
                found only on reading. On reading, it also means that a weight is no whole number,
                or is over the budget with `heavy="raise"`.

        Example:
            >>> feed = rf.from_arrays({"ids": [[1, 2, 3], [4], [5, 6], [7, 8]]})
            >>> [batch.num_rows for batch in feed.batch(3).loader(num_workers=0)]
            [3, 1]
            >>> by_tokens = feed.batch(budget=4, weight="ids")
            >>> [batch["ids"].lengths.tolist() for batch in by_tokens.loader(num_workers=0)]
            [[3, 1], [2, 2]]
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
        framework: Literal["numpy", "torch", "arrow"] = "numpy",
        device: torch.device | str | int | Sequence[torch.device | str | int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: ProcessGroup | None = None,
        pad: Mapping[str, float] | None = None,
        collate: Callable[[Batch], Any] | type | None = None,
        micro_batch_size: int | None = None,
        shared: bool | str = False,
        prefetch_bytes: int | None = None,
        prefetch_steps: int | None = None,
        reader_cpus: float | None = None,
        reader_resources: Mapping[str, float] | None = None,
        reader_labels: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Loader:
        """Return a loader that yields this rank's share of each batch, epoch after epoch.

        The work is done ahead of the loop by readers, which are Ray actors that start with the
        first batch. They send rows in blocks of one or more batches. If the program has no Ray
        cluster, it starts an embedded one, which runs on this machine and ends with the program.
        By default, a feed with nothing to decode and no user code needs no Ray: its rows are
        gathered on threads of this process.

        Args:
            num_workers: The number of readers. With 0 the work runs in this process, with no Ray.
                With None, threads of this process gather a feed that only copies rows. Any other
                feed gets up to 8 readers, and more while those are all busy and there are CPUs.
            framework: The form of a batch's columns: "numpy" arrays, "torch" tensors or "arrow"
                arrays.
            device: The torch device to copy each batch to, which needs `framework="torch"`. A list
                of devices divides this rank's rows, and each step is then a list with one batch on
                each device.
            rank: This process's number among those that divide each batch. By default it is that of
                `torch.distributed` when the loop starts, or else 0.
            world_size: The number of processes that divide each batch. By default it is that of
                `torch.distributed` when the loop starts, or else 1.
            group: The `torch.distributed` process group whose ranks divide the batches. By default
                it is the whole job.
            pad: The number with which to pad each of some sequence fields, as in `{"ids": 0}`.
                Such a field becomes an array as wide as the batch's longest sequence, and the
                batch gets a field such as "ids_mask", which is True for the real items.
            collate: A function that turns this rank's batch into whatever the loop should get. It
                runs in the readers. `Loader.last` keeps the batch's attributes.
            micro_batch_size: If given, each step is a list of batches of at most this many rows,
                for gradient accumulation. The list is equally long on all ranks.
            shared: Whether all ranks of a torch job use one pool of readers and teachers, so that
                each row is read once. True matches the ranks' shared loaders by the order in which
                each rank creates them, and a name by that name. With True, a rank whose functions
                hold other values gets a pool of its own.
            prefetch_bytes: The memory for blocks that are made ahead: by default 256 MiB for each
                rank that shares the readers and 128 MiB for each reader beyond two, but at most a
                quarter of Ray's object store. A shuffle also holds two windows of rows, each of up
                to its `window_bytes`. Shared readers may spend `prefetch_bytes` on further ones.
            prefetch_steps: The most steps to assemble and collate ahead. By default only
                `prefetch_bytes` limits them. A small number makes the loader slow.
            reader_cpus: The CPUs that Ray reserves for each reader: by default 1, or 0 on an
                embedded cluster.
            reader_resources: Other Ray resources to reserve for each reader, as in
                `{"memory": 2**30}`.
            reader_labels: Ray's label selector for the nodes that may run readers, as in
                `{"role": "!trainer"}`.
            timeout: The seconds to wait for the readers' next rows. By default there is no limit.

        Returns:
            A `Loader`. Close it, or use it in a `with` block, to stop its readers.

        Raises:
            ArgumentError: The feed does not end in `batch`, an argument has the wrong type or
                value, or `shuffle(full=True)` has data that may not fit one window. When the loop
                starts, it means that the rank cannot be found, or that ranks share a loader but
                have different feeds.
            SchemaError: A field of `pad` is missing, or is no sequence of numbers.
            ResourceError: torch or the device is not available. When the loop starts, it means that
                Ray cannot start or has no room for the readers.
            pickle.PicklingError: A function of the feed, or `collate`, cannot be sent to readers.

        Warns:
            FeedWarning: A window of the shuffle holds too few chunks of storage to mix the rows
                well.

        Example:
            >>> feed = rf.from_arrays({"x": np.arange(8)}).batch(4)
            >>> with feed.loader(num_workers=0, rank=1, world_size=2) as loader:
            ...     for batch in loader:
            ...         print(batch.step, batch["x"])
            0 [2 3]
            1 [6 7]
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
            pad,
            recipe.teacher_labels(),
        )
        if pad and (schema := recipe.plain_schema()):
            require_paddable(schema, pad)
        if (shared or shared == "") and not (ranks.known and ranks.known[1] == 1):
            return Loader(
                shared_config(recipe, pool_config, prefetch_bytes, ranks, shared), ranks, options
            )
        config = private_config(
            recipe, pool_config, prefetch_bytes, bool(shared or options.collate)
        )
        return Loader(config, ranks, options)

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
        """Start one pool of readers, from which every rank on this Ray cluster can get its batches.

        Each rank calls `rf.connect(name, rank)`. Storage is then read once, and not once for each
        rank. Readers are Ray actors. If the program has no Ray cluster, it starts an embedded one,
        which runs on this machine and ends with the program.

        Args:
            name: The name by which ranks find the service.
            world_size: The number of ranks that divide each batch.
            num_workers: The number of readers, which must be at least 1. None starts up to 8, and
                more while those are all busy and there are CPUs.
            prefetch_bytes: The memory for rows that are made ahead, with the default of a shared
                loader. As much again may be kept for ranks that are behind.
            reader_cpus: The CPUs that Ray reserves for each reader: by default 1, or 0 on an
                embedded cluster.
            reader_resources: Other Ray resources to reserve for each reader, as in
                `{"memory": 2**30}`.
            reader_labels: Ray's label selector for the nodes that may run readers, as in
                `{"role": "!trainer"}`.

        Returns:
            The running `Service`, which goes on until it is closed or this program ends.

        Raises:
            ArgumentError: The feed does not end in `batch`, an argument has the wrong type or
                value, or another feed is served under this name.
            ResourceError: Ray cannot start, or has no room for the actors.
            pickle.PicklingError: A function of the feed cannot be sent to readers.
        """
        pool_config = PoolConfig.of(
            "reader", num_workers, reader_cpus, reader_resources, reader_labels
        )
        return Service(self._batched("serve"), name, world_size, pool_config, prefetch_bytes)

    def batch_at(self, step: int, epoch: int = 0, *, state: dict[str, Any] | None = None) -> Batch:
        """Return the global batch of one step, made in this process.

        It has the rows that the loaders of all ranks yield together at that step. If only reading
        can tell where the step starts, as after `filter` or with a `budget`, the epoch is read up
        to there. An exception of one of the feed's functions is raised as it is.

        Args:
            step: The batch's number within the epoch, from 0.
            epoch: The epoch's number, from 0.
            state: For a run that was changed with `allow_changes`, any state that a loader of this
                feed has saved since the last change. The step must not lie before that change.

        Returns:
            A `Batch` of NumPy columns.

        Raises:
            ArgumentError: The feed does not end in `batch`, or an argument has the wrong type or
                value. For a step past the end of the epoch, it is also an `IndexError`.
            StateError: `state` is not of this feed.
            SchemaError: A row does not fit the feed's types.
            DataError: A file is damaged or has changed.
            StorageError: A file cannot be read.

        Example:
            >>> batch = rf.from_arrays({"x": np.arange(10)}).batch(4).batch_at(2)
            >>> batch.step, batch["x"]
            (2, array([8, 9]))
        """
        recipe = self._batched("batch_at")
        step, epoch = whole_number("step", step), whole_number("epoch", epoch)
        check_shuffle(recipe)
        rows, start = recipe.num_rows, Position(epoch)
        assert recipe.batching is not None
        if state is None and rows is not None and (size := recipe.batching.size):
            if step >= (steps := recipe.batching.steps(rows)):
                raise OutOfRangeError(f"step {step} is past the end of an epoch of {steps} steps")
            if not recipe.batching.bucket:
                start = position_of(recipe, epoch, step * size, step)
        host = InlineHost(compile_recipe(recipe), probe=self._probed())
        try:
            reader = EpochReader(lambda: host, Share(), recipe.source.name_row)
            if state is not None:
                saved, _ = load_state(state, Fingerprint.of(recipe), False, lambda at: None)
                start = start_of_step(saved, epoch, step, reader.ask)
            for batch, *_ in reader.epoch(start, False, step):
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
        compressor: Literal["snappy", "none"] | None = None,
        overwrite: bool = False,
        version: str | int | None = None,
        filesystem: FileSystem | None = None,
        worker_cpus: float | None = None,
        worker_resources: Mapping[str, float] | None = None,
        worker_labels: Mapping[str, str] | None = None,
        progress: bool | None = None,
    ) -> Written:
        """Write the rows of epoch 0, in order, as a data set that `rf.read_recordio` reads.

        A data set is a folder of RecordIO files, called shards, with a manifest that lists them.
        The manifest is written last, so the data set appears whole or not at all. If a job is
        interrupted, the same job run again keeps the shards that were finished.

        Args:
            folder: The folder's path or URL, which every node of the cluster must see.
            num_workers: The number of workers, which are Ray actors. With 0 the work runs in this
                process, with no Ray. None picks them by the CPUs. If the program has no Ray
                cluster, it starts an embedded one, which runs on this machine and ends with the
                program.
            rows_per_shard: The number of rows in each shard. By default a shard ends at about 32
                MiB.
            compressor: Whether the shards are compressed with "snappy", or with "none". By default
                they are, unless a field is `rf.pixels()`.
            overwrite: Whether to replace a data set in the folder, which stays readable until the
                new one is complete.
            version: A name for the state of the feed's functions and of all that they read. A feed
                with functions keeps the shards of an interrupted job only if this is given and
                equal.
            filesystem: The pyarrow file system that holds the files, for storage that needs
                settings or credentials. By default the path or URL chooses one.
            worker_cpus: The CPUs that Ray reserves for each worker: by default 1, or 0 on an
                embedded cluster.
            worker_resources: Other Ray resources to reserve for each worker, as in
                `{"memory": 2**30}`.
            worker_labels: Ray's label selector for the nodes that may run workers, as in
                `{"role": "!trainer"}`.
            progress: Whether to show a progress bar. By default one is shown if standard error is a
                terminal.

        Returns:
            A `Written`, with the number of rows and the paths of the shards.

        Raises:
            ArgumentError: The feed ends in `batch`, or an argument has the wrong type or value.
            StorageError: The folder cannot be written, a source file cannot be read, or another job
                has begun to write there. It is also a `FileExistsError` if the folder holds a data
                set and `overwrite` is False, or if a feed with no rows would replace one that has
                some.
            SchemaError: A row does not fit the feed's types, or the format cannot hold a field.
            DataError: A source file is damaged or has changed.
            ResourceError: Ray cannot start, or has no room for the workers.
            ReaderError: Workers keep dying, or the cluster has failed.

        Example:
            >>> feed = rf.from_arrays({"x": np.arange(100)})
            >>> written = feed.write_recordio("numbers", num_workers=0, rows_per_shard=50)
            >>> written.num_rows, len(written.shards)
            (100, 2)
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
        filesystem: FileSystem | None = None,
        worker_cpus: float | None = None,
        worker_resources: Mapping[str, float] | None = None,
        worker_labels: Mapping[str, str] | None = None,
        progress: bool | None = None,
    ) -> Written:
        """Write the rows of epoch 0, in order, to one Parquet file.

        Workers make the rows, and this process writes the file, which appears whole or not at all.

        Args:
            path: The path or URL of the file.
            num_workers: The number of workers, which are Ray actors. With 0 the work runs in this
                process, with no Ray. None picks them by the CPUs. If the program has no Ray
                cluster, it starts an embedded one, which runs on this machine and ends with the
                program.
            overwrite: Whether to replace a file that is there.
            filesystem: The pyarrow file system that holds the files, for storage that needs
                settings or credentials. By default the path or URL chooses one.
            worker_cpus: The CPUs that Ray reserves for each worker: by default 1, or 0 on an
                embedded cluster.
            worker_resources: Other Ray resources to reserve for each worker, as in
                `{"memory": 2**30}`.
            worker_labels: Ray's label selector for the nodes that may run workers, as in
                `{"role": "!trainer"}`.
            progress: Whether to show a progress bar. By default one is shown if standard error is a
                terminal.

        Returns:
            A `Written`, whose `shards` has the one path.

        Raises:
            ArgumentError: The feed ends in `batch`, or an argument has the wrong type or value.
            StorageError: The file cannot be written, or a source file cannot be read. It is also a
                `FileExistsError` if the path is a folder, if the file exists and `overwrite` is
                False, or if a feed with no rows would replace it.
            SchemaError: A row does not fit the feed's types, or the format cannot hold a field.
            DataError: A source file is damaged or has changed.
            ResourceError: Ray cannot start, or has no room for the workers.
            ReaderError: Workers keep dying, or the cluster has failed.

        Example:
            >>> rf.from_arrays({"x": [1, 2, 3]}).write_parquet("x.parquet", num_workers=0).num_rows
            3
        """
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

    def _then(self, step: Step) -> Feed:
        return self._with(str(step), steps=(*self._recipe.steps, step))

    def _with(self, step: str, **changes: Any) -> Feed:
        return Feed(replace(self._open(step), **changes))

    def _open(self, step: str) -> Recipe:
        """Return the recipe, or raise if it ends in `batch` and so cannot take that step."""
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
    """Return a feed in which the rows of several feeds take turns, in proportion to weights.

    Each feed is one endless stream. An epoch goes on where the last one stopped, and a feed that
    runs out starts again, in a fresh order and with fresh random draws. If any feed is shuffled,
    the turns are drawn anew in each epoch. Otherwise they are evenly spaced.

    Args:
        feeds: Feeds with the same fields and types, in a list or a dict. A name in a dict keys its
            feed's seed and its part of saved state, so the dict's order does not matter.
        weights: Each feed's share of the rows, in a list or a dict as `feeds` is. They need not add
            up to 1.
        rows: The number of rows in an epoch. By default it is as many as the feeds have together,
            which they must then know.

    Returns:
        The mixed feed.

    Raises:
        ArgumentError: The weights do not match the feeds, `rows` is needed but missing, or a feed
            ends in `batch`. It also means that a feed with a share has no row, which may be found
            only on reading.
        SchemaError: The feeds differ in their fields or types. If functions decide those, this is
            raised only on reading.

    Warns:
        FeedWarning: A feed's share of an epoch rounds to 0 rows.

    Example:
        >>> web, code = rf.from_arrays({"kind": ["web"] * 6}), rf.from_arrays({"kind": ["code"]})
        >>> feed = rf.mix({"web": web, "code": code}, {"web": 3, "code": 1}, rows=8)
        >>> feed.batch(8).batch_at(0)["kind"].count("code")
        2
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
