"""`write_recordio` from start to commit."""

import warnings
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from raydata_feed.arguments import one_of, whole_number
from raydata_feed.columns.types import Schema
from raydata_feed.engine.chunks import check_shuffle, needs_spilling
from raydata_feed.engine.compiler import Program, Stage, compile_recipe
from raydata_feed.engine.operations import RowChain, Selecting
from raydata_feed.engine.probe import final_schema
from raydata_feed.engine.recipe import Recipe, digest
from raydata_feed.engine.scheduler import DEFAULT_BUDGET, Route
from raydata_feed.errors import ArgumentTypeError, FeedWarning
from raydata_feed.formats.fluid import COMPRESSORS
from raydata_feed.formats.layouts import COLUMNS, RecordLayout
from raydata_feed.formats.manifest import Manifest, require_storable
from raydata_feed.runtime.staffing import Crew
from raydata_feed.runtime.starting import host_starter
from raydata_feed.steps.select import Select
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import PathLike, like_given
from raydata_feed.writing import cutting
from raydata_feed.writing.commit import Destination
from raydata_feed.writing.identity import identity_of
from raydata_feed.writing.passes import Passes
from raydata_feed.writing.progress import progress_bar
from raydata_feed.writing.receipts import PILES, SHARDS, Receipt, Series
from raydata_feed.writing.spilling import PileWindows, into_buckets
from raydata_feed.writing.tasks import in_order
from raydata_feed.writing.written import Written


@dataclass(frozen=True)
class Settings:
    """What decides the shards' bytes, beside the feed."""

    rows_per_shard: int | None
    compressor: str
    version: str | int | None

    @classmethod
    def of(cls, rows_per_shard: Any, compressor: Any, version: Any) -> "Settings":
        if not isinstance(version, str | int | None):
            raise ArgumentTypeError(f"version must be a str or an int, not {version!r}")
        if rows_per_shard is not None:
            rows_per_shard = whole_number("rows_per_shard", rows_per_shard, 1)
        return cls(rows_per_shard, one_of("compressor", compressor, COMPRESSORS), version)


def write_data_set(
    recipe: Recipe,
    folder: PathLike,
    filesystem: Any,
    overwrite: bool,
    settings: Settings,
    workers: Crew,
    progress: bool | None,
) -> Written:
    if not needs_spilling(recipe) and (warning := check_shuffle(recipe)):
        warnings.warn(f"{warning}; or pass full=True", FeedWarning, stacklevel=3)
    program, early_stages = _compile(recipe)
    start_host = host_starter(program, workers, DEFAULT_BUDGET)
    destination = Destination(Folder.of(folder, filesystem), overwrite)
    host = start_host()  # First, so that the workers start while the data is hashed.
    try:
        try:
            layout = *astuple(settings), cutting.SHARD_BYTES
            identity = identity_of(recipe, settings.version, layout)
            destination.begin(identity)
            series = Series(
                destination.folder, destination.attempt, SHARDS, settings.compressor, bool(identity)
            )
            passes = Passes(host, destination.check_turn, destination.earlier)
            schema, receipts, kept = _write_shards(
                passes, recipe, program, early_stages, series, settings, progress
            )
            skipped = sum(host.report().skipped.values())
        finally:
            host.close()
        shards = [receipt.shard for receipt in receipts]
        manifest = Manifest(
            RecordLayout(COLUMNS, schema), shards, destination.attempt, settings.version
        )
        destination.commit(manifest)
    except BaseException:
        destination.abandon()
        raise
    paths = [like_given(folder, filesystem, destination.folder / name) for name in manifest.by_name]
    return Written(manifest.num_rows, paths, sum(s.size for s in manifest.shards), kept, skipped)


def _compile(recipe: Recipe) -> tuple[Program, int | None]:
    """The program; and if the shuffle spills, how many of its stages come before that.

    All steps run as stages, so that slow code keeps every worker busy however few the shards.
    """
    is_plain = recipe.source.schema and not recipe.parts
    if is_plain and all(isinstance(step, Select) for step in recipe.steps):
        recipe = replace(recipe, steps=())  # The source reads only the selected fields already.
    program = replace(compile_recipe(recipe, all_staged=True), weighs=True)
    if not needs_spilling(recipe):
        return program, None
    # Steps that see one row at a time give the same in any order. They run first, since what a
    # generator yields to them need not fit a schema, and so could not be stored.
    stages = program.stages
    early: tuple[Stage, ...] = ()
    if stages:
        operations = stages[0].operations
        by_row = tuple(takewhile(lambda op: isinstance(op, RowChain | Selecting), operations))
        early = (Stage(by_row),) if by_row else ()
        rest = operations[len(by_row) :]
        stages = (*early, *([Stage(rest)] if rest else []), *stages[1:])
    return replace(program, recipe=replace(recipe, shuffle=None), stages=stages), len(early)


def _write_shards(
    passes: Passes,
    recipe: Recipe,
    program: Program,
    early_stages: int | None,
    series: Series,
    settings: Settings,
    progress: bool | None,
) -> tuple[Schema, list[Receipt], int]:
    """The shards' fields and receipts, and how many of them an earlier run wrote."""
    facts, route, rows = passes.facts(), Route(), recipe.num_rows
    schema = final_schema(program, facts)
    require_storable(schema)
    basis = digest(schema)
    if early_stages is not None and recipe.shuffle:
        piling = replace(series, kind=PILES)
        piled_schema = final_schema(program, facts, early_stages)
        piled_basis = digest(piled_schema)
        receipts = passes.write(
            Route(stop_stage=early_stages),
            piling,
            partial(into_buckets, 0),
            None,
            piled_basis,
            passes.finished(piling, piled_basis),
            partial(progress_bar, progress, "shuffling", rows),
        )
        piles = [receipt.shard for receipt in receipts]
        route = Route(PileWindows(piling, piled_schema, recipe.shuffle, piles), early_stages)
        basis = digest((basis, [digest(pile.chunks.tolist()) for pile in piles]))
        if len(program.stages) == early_stages:
            rows = sum(pile.rows for pile in piles)
    finished = passes.finished(series, basis)
    bar = partial(progress_bar, progress, "writing", rows)
    receipts = passes.write(route, series, in_order, settings.rows_per_shard, basis, finished, bar)
    return schema, receipts, sum(finished.get(r.start.step) is r for r in receipts)
