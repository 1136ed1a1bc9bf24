"""The source that reads files of token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import FieldType
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.feed import Feed
from raydata_feed.inputs.common import watched_feed
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.sources.token_listing import list_token_files
from raydata_feed.sources.tokens import Tokens
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.listing import PathLike

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem


def read_tokens(
    paths: PathLike | Sequence[PathLike],
    length: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    schema: Mapping[str, FieldType | DTypeLike] | None = None,
    filesystem: FileSystem | None = None,
    cache_dir: PathLike | None = None,
    cache_bytes: int | None = None,
) -> Feed:
    """Return a feed of the windows or the documents in files of token ids.

    It reads raw files such as nanoGPT's, `.npy` files, the shards of llm.c, and Megatron-LM's
    `.bin` with its `.idx`. Rows are read where they lie, so the shuffle is uniform at any size.

    The one field, `ids`, is int32, or int64 if the files have a type that int32 cannot hold.

    Args:
        paths: A file, the prefix of a `.bin` and an `.idx`, a folder, a glob, a numbered range such
            as `a-{000..127}.bin`, a URL such as `s3://bucket/folder`, or a list of these. The
            files of a folder or a glob are read in the order of their paths.
        length: The number of ids in a row. Each file is cut into consecutive windows of this
            length, and a shorter rest at its end is left out. By default the rows are the documents
            of an `.idx`, or the rows of a 2-D `.npy`.
        dtype: The type of the ids in files with no header and no `.idx`, such as "uint16".
        schema: Another type for the field, as in `{"ids": rf.dense("int64", 1024)}` or
            `{"ids": rf.sequence("int64")}`.
        filesystem: The pyarrow file system that holds the files, for storage that needs settings or
            credentials. By default the path or URL chooses one.
        cache_dir: A folder on each node's own disk that keeps what is read from remote storage, so
            that later epochs and other jobs need not fetch it again. By default nothing is kept.
        cache_bytes: The most that `cache_dir` may hold on a node, by default 50 GiB.

    Returns:
        A feed that knows its length. Windows are a dense field, and documents a sequence.

    Raises:
        ArgumentError: A file needs `dtype` or `length`, `dtype` is not the type of its ids, no file
            has `length` ids, or an argument has the wrong type or value.
        StorageError: A path does not exist, matches no file or cannot be read.
        DataError: A file is cut, holds no whole numbers or does not match its index. On reading,
            it means that an index is damaged or a file has changed.
        SchemaError: On reading, an id does not fit the field's type.

    Example:
        >>> np.arange(10, dtype="uint16").tofile("train.bin")
        >>> rf.read_tokens("train.bin", length=4, dtype="uint16").batch(2).batch_at(0)["ids"]
        array([[0, 1, 2, 3],
               [4, 5, 6, 7]], dtype=int32)
    """
    length = None if length is None else whole_number("length", length, least=1)
    stored, declared = None if dtype is None else _whole_dtype(dtype), Declared.of(schema)
    files = list_token_files(paths, filesystem, ChunkCache.of(cache_dir, cache_bytes))
    return watched_feed(Tokens(files, length, stored, declared))


def _whole_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] | None = np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise ArgumentTypeError(
            f'dtype must be a NumPy type of whole numbers, such as "uint16", not {given!r}'
        )
    return dtype
