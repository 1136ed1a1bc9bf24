"""Training batches from Ray readers: the same batch at step n, whatever the readers or ranks.

The names here are the public API. The modules behind them are private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.graph_batch import GraphBatch
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.sparse import Sparse
from raydata_feed.columns.types import binary, dense, graph, sequence, sparse, text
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
    TeacherError,
)
from raydata_feed.feed import Feed, mix
from raydata_feed.inputs import (
    from_arrays,
    from_generator,
    from_items,
    read_csv,
    read_files,
    read_graphs,
    read_jsonl,
    read_parquet,
    read_recordio,
    read_webdataset,
)
from raydata_feed.loading.loader import Loader
from raydata_feed.maintenance import Verified, index_recordio, verify_recordio
from raydata_feed.service import Service, connect
from raydata_feed.teachers.teacher import Serving, Teacher
from raydata_feed.teachers.topk import TopK
from raydata_feed.version import __version__ as __version__
from raydata_feed.writing.written import Written

__all__ = [
    "ArgumentError",
    "Batch",
    "DataError",
    "Feed",
    "FeedError",
    "FeedWarning",
    "Graph",
    "GraphBatch",
    "Loader",
    "Ragged",
    "ReaderError",
    "ResourceError",
    "SchemaError",
    "Service",
    "Serving",
    "Sparse",
    "StateError",
    "StorageError",
    "Teacher",
    "TeacherError",
    "TopK",
    "Verified",
    "Written",
    "binary",
    "connect",
    "dense",
    "from_arrays",
    "from_generator",
    "from_items",
    "graph",
    "huggingface",
    "index_recordio",
    "losses",
    "mix",
    "read_csv",
    "read_files",
    "read_graphs",
    "read_jsonl",
    "read_parquet",
    "read_recordio",
    "read_webdataset",
    "recordio",
    "sequence",
    "sparse",
    "text",
    "verify_recordio",
]

if TYPE_CHECKING:
    from raydata_feed import huggingface, losses, recordio
else:

    def __getattr__(name):
        """The public modules load on first use, since most programs need none."""
        if name in ("huggingface", "losses", "recordio"):
            return importlib.import_module(f"raydata_feed.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
