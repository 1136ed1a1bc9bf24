"""Training batches from Ray readers: the same batch at step n, whatever the readers or ranks.

The names here are the public API. The modules behind them are private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.types import binary, dense, sequence, text
from raydata_feed.errors import (
    ArgumentError,
    DataError,
    FeedError,
    FeedWarning,
    ReaderError,
    ResourceError,
    SchemaError,
    StateError,
    StorageError,
)
from raydata_feed.feed import Feed
from raydata_feed.inputs import (
    from_arrays,
    from_generator,
    from_items,
    read_csv,
    read_files,
    read_jsonl,
    read_parquet,
    read_recordio,
    read_webdataset,
)
from raydata_feed.loading.loader import Loader
from raydata_feed.upkeep import Verified, index_recordio, verify_recordio
from raydata_feed.writing.written import Written

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Batch",
    "DataError",
    "Feed",
    "FeedError",
    "FeedWarning",
    "Loader",
    "Ragged",
    "ReaderError",
    "ResourceError",
    "SchemaError",
    "StateError",
    "StorageError",
    "Verified",
    "Written",
    "binary",
    "dense",
    "from_arrays",
    "from_generator",
    "from_items",
    "index_recordio",
    "read_csv",
    "read_files",
    "read_jsonl",
    "read_parquet",
    "read_recordio",
    "read_webdataset",
    "recordio",
    "sequence",
    "text",
    "verify_recordio",
]

if TYPE_CHECKING:
    from raydata_feed import recordio
else:

    def __getattr__(name):
        """`recordio` loads on first use, since it brings protobuf and the codecs with it."""
        if name == "recordio":
            return importlib.import_module("raydata_feed.recordio")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
