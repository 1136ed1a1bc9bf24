"""The work of `index_recordio`, which writes a manifest for files that another program wrote."""

from typing import Any

from raydata_feed.errors import ArgumentError, PathExistsError
from raydata_feed.formats.manifest import NAME, Manifest, Shard, is_inside
from raydata_feed.sources.recordio import RecordFile
from raydata_feed.sources.recordio_catalog import record_files, refuse_unfinished, scan
from raydata_feed.sources.recordio_foreign import Foreign
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import Paths, like_given
from raydata_feed.writing.commit import present_manifest, refusal
from raydata_feed.writing.progress import progress_bar
from raydata_feed.writing.written import Written


def write_index(
    paths: Paths, filesystem: Any, foreign: Foreign, overwrite: bool, progress: bool | None
) -> Written:
    """Read every chunk of the files, and write a manifest of them into their folder."""
    files = record_files(paths, filesystem)
    folder = Folder(files[0].filesystem, files[0].path.removesuffix(files[0].name).rstrip("/"))
    is_taken, old = present_manifest(folder)
    if old and old.attempt:
        raise PathExistsError(f"{folder.path} was made by write_recordio, and needs no index")
    if is_taken and not overwrite:
        raise refusal(folder)
    files = list({file.name: file for file in files if file.name != NAME}.values())
    if not files:
        raise ArgumentError(f"{folder.path} has no file to index")
    for file in files:
        refuse_unfinished(file)
        if not is_inside(file.name) or folder / file.name != file.path:
            raise ArgumentError(f"a manifest in {folder.path} cannot name {file.path}")
    scanned, shards = list(scan(files)), []
    layout, growth = foreign.layout(scanned)
    foreign.declared.require_in(layout.schema, files[0].path)
    with progress_bar(progress, "indexing", sum(file.size for file in files), "B") as bar:
        for found in scanned:
            part, chunks = RecordFile.of_scan(found, layout, growth).with_images_found(), []
            with part.file.open() as handle:
                for number in range(len(part.chunks)):
                    block, extent, nbytes = part.read(handle, number, layout.schema)
                    if extent.size:
                        chunks.append(
                            (extent.size, extent.crc, len(block), nbytes + 4 * extent.records)
                        )
                    bar.update(extent.size)
            shards.append(Shard.of(part.file.name, chunks, part.dialect))
    manifest = Manifest(layout, shards)
    # The files may have been copied here just now, and not be on the disk yet.
    folder.sync(manifest.by_name)
    folder.put(NAME, manifest.encode())
    first: Any = paths[0] if isinstance(paths, list | tuple) else paths
    shown = [like_given(first, filesystem, file.path) for file in files]
    return Written(manifest.num_rows, shown, sum(file.size for file in files))
