"""The sources that read shards, folders of files, archives and graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import optional_names, watched_feed
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.files import WholeFiles, chosen_files
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.clutter import CLUTTER
from raydata_feed.storage.listing import PathLike, list_files

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


def read_recordio(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    names: str | Iterable[str] | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    records: Literal["tensors", "bytes", "images"] | None = None,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed of a data set that `Feed.write_recordio` made, or of other RecordIO files.

    A data set is a folder whose manifest gives its fields, counts and checksums. The files of
    Paddle (in the Fluid or the Go dialect) and of MXNet have no manifest, and so need `names`.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        names: The field names, for files with no manifest: one for each tensor of a record, a
            single one for records of plain bytes, or `["label", "data"]` for MXNet images. By
            default they are the names in `schema`.
        schema: The types of some or all fields, to which their values are cast. Each is a dtype or
            a field type, as in `{"label": "uint8", "ids": rf.sequence("int32")}`.
        fill_null: The value that replaces a null, for each field that needs one, as in
            `{"label": -1}`.
        records: What the records of files with no manifest hold: "tensors", "bytes" or "images". By
            default the first record and the names decide.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that knows its length if the files have a manifest, or an MXNet `.idx` file.

    Raises:
        ArgumentError: `names` is missing for files with no manifest, is given for files that have
            one, or does not match the records; or an argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, or data sets differ in their fields or types. On
            reading, it means that a value does not fit its type.
        DataError: A file is not RecordIO, the manifest is damaged, or a file that it lists is
            missing or cut. On reading, it means that a checksum is wrong or a file has changed.

    Example:
        >>> written = rf.from_arrays({"x": [1, 2, 3]}).write_recordio("numbers", num_workers=0)
        >>> rf.read_recordio("numbers").batch(3).batch_at(0)["x"]
        array([1, 2, 3])
    """
    from raydata_feed.sources.recordio import RecordIO
    from raydata_feed.sources.recordio_catalog import find_recordio
    from raydata_feed.sources.recordio_foreign import Foreign

    foreign = Foreign.of(names, schema, records, fill_null)
    found = find_recordio(paths, filesystem, ChunkCache.of(cache_dir, cache_bytes))
    return Feed(Recipe(RecordIO(found, optional_names("columns", columns), foreign)))


def read_files(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    label: bool | Literal["name"] | Sequence[str] | None = None,
    extensions: str | Iterable[str] | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed with a row for each file, such as the images in a tree of folders.

    The field `path` is the file's path below the folder that was given, and `data` is its bytes.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to keep, out of `path`, `data` and `label`. By default all are kept.
        label: How to make the field `label` from the name of each file's folder. True gives the
            name's index among all such names, sorted, which `Feed.label_names` lists. A list of
            names gives its index in that list, and "name" gives the name itself. By default there
            is no label.
        extensions: The extensions of the files to read, as in `["jpg", "png"]`. Any case and any
            usual spelling matches, so `jpg` also takes `.JPEG`. By default all files are read.
        schema: The types of some or all fields, as in `{"data": rf.text(), "label": "uint8"}`.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: The folders do not give each file a label, or an argument has the wrong type
            or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist. On reading, it means that a file does not fit the
            declared type.
        DataError: A file has over 1 GiB. On reading, it also means that a file has changed since
            this call.

    Example:
        >>> from pathlib import Path
        >>> for name in ("cat", "dog"):
        ...     Path("pets", name).mkdir(parents=True)
        ...     size = Path("pets", name, "1.jpg").write_bytes(b"pixels")
        >>> feed = rf.read_files("pets", label=True, extensions=["jpg"])
        >>> batch = feed.batch(2).batch_at(0)
        >>> batch["path"], batch["label"], feed.label_names
        (['cat/1.jpg', 'dog/1.jpg'], array([0, 1]), ['cat', 'dog'])
    """
    listed = list_files(paths, filesystem, CLUTTER, ChunkCache.of(cache_dir, cache_bytes))
    files = chosen_files(listed, optional_names("extensions", extensions))
    return Feed(
        Recipe(WholeFiles(files, optional_names("columns", columns), label, Declared.of(schema)))
    )


def read_webdataset(
    paths: PathLike | Sequence[PathLike],
    columns: str | Iterable[str] | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    key_until: Literal["first dot", "last dot"] | None = None,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    fill_null: Mapping[str, Any] | None = None,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed of the samples in WebDataset tar archives, which may be compressed.

    The neighbouring members `a.jpg` and `a.cls` are the fields `jpg` and `cls` of one row, whose
    field `__key__` is `a`. A member with no extension is the field `data`. Fields are bytes, except
    for the usual extensions of integers (such as `cls`) and of text (such as `txt` and `json`). The
    first rows are read now and decide the fields. A later fault is raised only on reading.

    Args:
        paths: A file, a folder, a glob, a numbered range such as `a-{000..127}.ext`, a URL such as
            `s3://bucket/folder`, or a list of these. The files of a folder or a glob are read in
            the order of their paths.
        columns: The fields to read. By default all are read.
        rename: A dict of extension to field name, which can put several extensions into one field,
            as in `{"jpeg": "jpg", "png": "jpg"}`.
        key_until: Where the key ends in a name such as `cat.1.jpg`. "last dot" makes it the field
            `jpg` of the row `cat.1`, and "first dot" the field `1.jpg` of the row `cat`. By default
            the key ends at the first dot, and names that leave a doubt are an error.
        schema: The types of some or all fields, as in `{"cls": "uint8", "caption": rf.text()}`.
        fill_null: The value that replaces a missing member, for each field that may lack one, as in
            `{"cls": -1}`. Any other missing member is None in a sample.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that does not know its length.

    Raises:
        ArgumentError: An argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: A named field does not exist, the names are ambiguous, a row has a member that
            the first rows lack, or a member does not fit its type.
        DataError: An archive is cut or damaged, holds a link, or has a row's members apart. On
            reading, it also means that a file has changed since this call.

    Example:
        >>> import io, tarfile
        >>> with tarfile.open("pets.tar", "w") as archive:
        ...     for name, data in [("a.jpg", b"pixels"), ("a.cls", b"7")]:
        ...         member = tarfile.TarInfo(name)
        ...         member.size = len(data)
        ...         archive.addfile(member, io.BytesIO(data))
        >>> batch = rf.read_webdataset("pets.tar").batch(1).batch_at(0)
        >>> batch["__key__"], batch["jpg"], batch["cls"]
        (['a'], [b'pixels'], array([7]))
    """
    from raydata_feed.sources.webdataset import WebDataset

    files = list_files(paths, filesystem, cache=ChunkCache.of(cache_dir, cache_bytes))
    declared = Declared.of(schema, fill_null)
    return watched_feed(
        WebDataset(files, optional_names("columns", columns), rename, key_until, declared)
    )


def read_graphs(
    paths: PathLike | Sequence[PathLike],
    *,
    self_loops: bool = False,
    one_hot: Literal["tags", "degrees"] | None = None,
    renumber: bool = True,
    encoding: str = "utf-8-sig",
    whole: bool = False,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    r"""Return a feed with the fields `graph` and `label`, from GIN text files or TU data sets.

    All the graphs are read now, and held in memory. Nodes have the features `tag` and `attr`, and
    edges `edge_label` and `edge_attr`, where the files give them.

    Args:
        paths: A file in the GIN text format, the folder of a TU data set, a glob, a URL such as
            `s3://bucket/folder`, or a list of these.
        self_loops: Whether to add an edge from each node to itself, where it has none.
        one_hot: Whether to add the node feature `x`, with a one-hot encoding of the nodes' "tags"
            or of their "degrees". Added self-loops do not count in a degree.
        renumber: Whether to number labels, tags and edge labels from 0, in the order of their
            values.
        encoding: The name of the text encoding.
        whole: True confirms that a list of edges is complete, although its end looks cut.
        schema: The types of some or all fields, as in `{"label": "uint8"}`.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that knows its length.

    Raises:
        ArgumentError: The graphs cannot be given the `one_hot` feature, or an argument has the
            wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        SchemaError: The files differ in their features, or do not fit `schema`.
        DataError: A file is cut or malformed, or has over 2 GiB of text, or expands over 500 times.

    Example:
        The file has one graph, of two nodes that are each other's only neighbour.

        >>> with open("graphs.txt", "w") as file:
        ...     print("1", "2 0", "0 1 1", "0 1 0", sep="\n", file=file)
        >>> graphs = rf.read_graphs("graphs.txt").batch(1).batch_at(0)["graph"]
        >>> graphs.edges.tolist()
        [[0, 1], [1, 0]]
    """
    from raydata_feed.sources.graphs import GraphFiles, GraphOptions

    options = GraphOptions.of(self_loops, one_hot, renumber, encoding, whole)
    cache = ChunkCache.of(cache_dir, cache_bytes)
    return Feed(Recipe(GraphFiles(paths, filesystem, options, Declared.of(schema), cache)))
