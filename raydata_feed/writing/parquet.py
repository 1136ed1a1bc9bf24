"""The work of `write_parquet`, which exports a feed for tools that cannot read RecordIO."""

import re
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raydata_feed.columns.arrow import exported
from raydata_feed.columns.column import Column, Nested
from raydata_feed.columns.flat import flatten
from raydata_feed.columns.null_times import exported_field
from raydata_feed.columns.segments import with_pack_fields
from raydata_feed.errors import FeedWarning, PathExistsError, SchemaError
from raydata_feed.formats.null_levels import as_lists
from raydata_feed.formats.parquet_times import NullTimes
from raydata_feed.plan.batches import Batching
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.windows import check_shuffle
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.runtime.launch import host_starter
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import PathLike, like_given, naming_failures
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.probe import final_schema
from raydata_feed.writing.chunks import cut_chunks
from raydata_feed.writing.file_writer import FileWriter
from raydata_feed.writing.progress import progress_bar
from raydata_feed.writing.written import Written

_ROW_GROUP_BYTES = 8 * 2**20
_MOST_SECONDS = (2**63 - 1) // 1000
_STEP_ROWS = 32
"""Blocks hold whole steps, so this is the fewest rows that are fetched at once."""


def write_parquet(
    recipe: Recipe,
    path: PathLike,
    filesystem: Any,
    overwrite: bool,
    workers: PoolConfig,
    progress: bool | None,
) -> Written:
    """Write the recipe's rows to one Parquet file, from this process."""
    if warning := check_shuffle(recipe):
        warnings.warn(warning, FeedWarning, stacklevel=3)
    folder, name = Folder.around(path, filesystem)
    if (exists := folder.find(name)) and not overwrite:
        raise PathExistsError(f"{folder / name} exists; pass overwrite=True to replace it")
    folder.make()
    if not exists and Folder(folder.filesystem, folder / name).files():
        raise PathExistsError(f"{folder / name} is a folder; name a file, such as one in it")
    program = compile_recipe(replace(recipe, batching=Batching(_STEP_ROWS)))
    start_host = host_starter(program, workers, DEFAULT_BUDGET)
    host, rows = start_host(), 0
    try:
        file_writer = FileWriter(host, program)
        fields = final_schema(program, file_writer.probe())
        schema = pa.schema(map(exported_field, fields, fields.values()))
        null_times = NullTimes(fields)
        blocks = map(with_pack_fields, file_writer.blocks())
        with (
            folder.create(name) as stream,
            _writer(stream, schema) as writer,
            progress_bar(progress, "writing", recipe.num_rows) as bar,
        ):
            for group in cut_chunks(blocks, recipe.source.name_row, _ROW_GROUP_BYTES):
                table = pa.Table.from_arrays(
                    list(map(_storable, group.columns, group.columns.values())), schema=schema
                )
                with naming_failures(folder / name, "written"):
                    writer.write_table(table, row_group_size=len(group))
                null_times.add(group.columns)
                rows += len(group)
                bar.update(len(group))
            if exists and not rows:
                raise PathExistsError(
                    f"the feed has no rows, so {folder / name} was not replaced; if an empty file "
                    "is meant, delete that one first"
                )
            with naming_failures(folder / name, "written"):
                writer.add_key_value_metadata(null_times.metadata())
                writer.close()
        skipped = sum(host.report().skipped.values())
    finally:
        host.close()
    file = folder.find(name)
    shown = like_given(path, filesystem, folder / name)
    return Written(rows, [shown], file.size if file else 0, skipped_rows=skipped)


def _storable(name: str, column: Column) -> Any:
    """Return the column as an Arrow array, or raise if it has a time that Parquet cannot hold.

    Parquet stores seconds as milliseconds, and some releases of pyarrow let those overflow.
    """
    items: Any
    for items in flatten(as_lists(column)[0]):
        while isinstance(items, Nested):
            items = items.items
        # NaT passes this test, since it is the one value that `abs` leaves negative.
        if items.dtype == "M8[s]" and np.abs(items.view(np.int64)).max(initial=0) > _MOST_SECONDS:
            raise SchemaError(
                f"field {name!r} has a time over 292 million years from 1970, which Parquet cannot "
                'hold; turn the times into whole numbers in a map, with astype("int64")'
            )
    return exported(name, column)


def _writer(stream: Any, schema: Any) -> Any:
    for field in schema:
        # pyarrow would write a list of fixed size 0, but could not read it back.
        if re.search(r">\[0\]", str(field.type)):
            raise SchemaError(f"Parquet cannot hold field {field.name!r}, whose shape has a 0")
    try:
        return pq.ParquetWriter(stream, schema, write_page_checksum=True)
    except pa.ArrowException as error:
        raise SchemaError(f"Parquet cannot hold one of the fields: {error}") from None
