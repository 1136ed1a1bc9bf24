"""The work of `write_recordio`, from the start of a job to its commit."""

import warnings
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from raydata_feed.columns.types import Pixels, Schema
from raydata_feed.errors import ArgumentTypeError, FeedWarning
from raydata_feed.formats.fluid import COMPRESSORS
from raydata_feed.formats.layouts import COLUMNS, RecordLayout
from raydata_feed.formats.manifest import Manifest, require_storable
from raydata_feed.primitives.arguments import one_of, whole_number
from raydata_feed.recipe.recipe import Recipe, digest
from raydata_feed.recipe.windows import check_shuffle, needs_spilling
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.runtime.launch import host_starter
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET, PlannerChain
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import PathLike, like_given
from raydata_feed.worker.compiler import Program, compile_for_writing
from raydata_feed.worker.probe import final_schema
from raydata_feed.writing import planner
from raydata_feed.writing.commit import Destination
from raydata_feed.writing.file_writer import FileWriter
from raydata_feed.writing.identity import identity_of
from raydata_feed.writing.progress import progress_bar
from raydata_feed.writing.receipts import SHARDS, SPILLS, FileSeries, Receipt
from raydata_feed.writing.spilling import SpillWindows, into_partitions
from raydata_feed.writing.tasks import in_order
from raydata_feed.writing.written import Written


@dataclass(frozen=True)
class ShardSettings:
    """The arguments that, together with the feed, decide the shards' bytes."""

    rows_per_shard: int | None
    compressor: str | None
    """If it is None, the types of the fields decide."""
    version: str | int | None

    @classmethod
    def of(cls, rows_per_shard: Any, compressor: Any, version: Any) -> "ShardSettings":
        if not isinstance(version, str | int | None):
            raise ArgumentTypeError(f"version must be a str or an int, not {version!r}")
        if rows_per_shard is not None:
            rows_per_shard = whole_number("rows_per_shard", rows_per_shard, 1)
        if compressor is not None:
            compressor = one_of("compressor", compressor, COMPRESSORS)
        return cls(rows_per_shard, compressor, version)


def write_data_set(
    recipe: Recipe,
    folder: PathLike,
    filesystem: Any,
    overwrite: bool,
    settings: ShardSettings,
    workers: PoolConfig,
    progress: bool | None,
) -> Written:
    """Write the recipe's rows to the folder as shards, and commit their manifest."""
    if not needs_spilling(recipe) and (warning := check_shuffle(recipe)):
        warnings.warn(f"{warning}; or pass full=True", FeedWarning, stacklevel=3)
    program, early_phases = compile_for_writing(recipe)
    start_host = host_starter(program, workers, DEFAULT_BUDGET)
    destination = Destination(Folder.of(folder, filesystem), overwrite)
    # The host is started first, so that the workers start while the data is hashed.
    host = start_host()
    try:
        try:
            layout = *astuple(settings), planner.SHARD_BYTES
            identity = identity_of(recipe, settings.version, layout)
            destination.begin(identity)
            compressor = settings.compressor or "snappy"
            series = FileSeries(
                destination.folder, destination.attempt, SHARDS, compressor, bool(identity)
            )
            writer = FileWriter(host, program, destination.check_turn, destination.earlier)
            schema, receipts, kept = _write_shards(
                writer, recipe, program, early_phases, series, settings, progress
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


def _write_shards(
    writer: FileWriter,
    recipe: Recipe,
    program: Program,
    early_phases: int | None,
    series: FileSeries,
    settings: ShardSettings,
    progress: bool | None,
) -> tuple[Schema, list[Receipt], int]:
    """Write the shards. Return their schema, their receipts, and how many an earlier run wrote."""
    probe, chain, rows = writer.probe(), PlannerChain(), recipe.num_rows
    schema = final_schema(program, probe)
    require_storable(schema)
    if settings.compressor is None and Pixels() in schema.values():
        # Snappy saves about a seventh of a photograph's bytes, and makes them far slower to read.
        series = replace(series, compressor="none")
    basis = digest(schema)
    if early_phases is not None and recipe.shuffle:
        spilling = replace(series, kind=SPILLS)
        spilled_schema = final_schema(program, probe, early_phases)
        spilled_basis = digest(spilled_schema)
        receipts = writer.write(
            PlannerChain(stop_phase=early_phases),
            spilling,
            partial(into_partitions, 0),
            None,
            spilled_basis,
            writer.finished(spilling, spilled_basis),
            partial(progress_bar, progress, "shuffling", rows),
        )
        spill_files = [receipt.shard for receipt in receipts]
        chain = PlannerChain(
            SpillWindows(spilling, spilled_schema, recipe.shuffle, spill_files), early_phases
        )
        basis = digest((basis, [digest(file.chunks.tolist()) for file in spill_files]))
        if len(program.phases) == early_phases:
            rows = sum(file.rows for file in spill_files)
    finished = writer.finished(series, basis)
    bar = partial(progress_bar, progress, "writing", rows)
    receipts = writer.write(chain, series, in_order, settings.rows_per_shard, basis, finished, bar)
    return schema, receipts, sum(finished.get(r.number) is r for r in receipts)
