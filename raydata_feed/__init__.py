"""Training batches from Ray readers: the same batch at step n, whatever the readers or ranks.

The names here are the public API. The modules behind them are private and may change.
"""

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
    read_jsonl,
    read_parquet,
)
from raydata_feed.loading.loader import Loader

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
    "binary",
    "dense",
    "from_arrays",
    "from_generator",
    "from_items",
    "read_csv",
    "read_jsonl",
    "read_parquet",
    "sequence",
    "text",
]
