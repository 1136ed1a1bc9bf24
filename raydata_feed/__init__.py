"""Feed a model with training batches from Ray, which are the same for any readers and ranks.

A source such as `read_parquet` or `from_arrays` returns a `Feed`. Add steps to it, end with
`batch`, and loop over its `loader`. `help(Feed)` has the steps. The names here are the public API,
and the modules behind them are private and may change.

Example:
    >>> import raydata_feed as rf
    >>> feed = rf.from_arrays({"x": range(100)}).shuffle(seed=0).batch(32)
    >>> [batch.num_rows for batch in feed.loader(num_workers=0)]
    [32, 32, 32, 4]
"""

import gc
import importlib.util
import sys
from typing import TYPE_CHECKING

# New classes set off a collection of all objects, which after `import torch` takes nearly as long
# as the rest of this import.
if gc.isenabled():
    gc.disable()
    try:
        importlib.import_module("raydata_feed.inputs.objects")
    finally:
        gc.enable()

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.graph_batch import GraphBatch
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.sparse import Sparse
from raydata_feed.columns.types import (
    binary,
    decimal,
    dense,
    graph,
    json,
    pixels,
    sequence,
    sparse,
    text,
)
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
from raydata_feed.inputs.objects import from_arrays, from_generator, from_items
from raydata_feed.loading.loader import Loader
from raydata_feed.service import Service, connect
from raydata_feed.version import __version__ as __version__
from raydata_feed.writing.written import Written

__all__ = [
    "ArgumentError",
    "Batch",
    "ChunkedSource",
    "DataError",
    "DataLoader",
    "Feed",
    "FeedError",
    "FeedWarning",
    "Graph",
    "GraphBatch",
    "Loader",
    "NextToken",
    "Ragged",
    "ReaderError",
    "ResourceError",
    "Sampled",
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
    "decimal",
    "dense",
    "from_arrays",
    "from_generator",
    "from_huggingface",
    "from_items",
    "graph",
    "huggingface",
    "image",
    "index_recordio",
    "json",
    "losses",
    "mix",
    "pixels",
    "read_arrow",
    "read_csv",
    "read_files",
    "read_graphs",
    "read_json",
    "read_jsonl",
    "read_parquet",
    "read_recordio",
    "read_tokens",
    "read_webdataset",
    "recordio",
    "sequence",
    "sparse",
    "text",
    "verify_recordio",
]

if TYPE_CHECKING:
    from raydata_feed import huggingface, image, losses, recordio
    from raydata_feed.dataloader.loader import DataLoader
    from raydata_feed.inputs.arrow_files import read_arrow
    from raydata_feed.inputs.chunked_source import ChunkedSource
    from raydata_feed.inputs.files import read_files, read_graphs, read_recordio, read_webdataset
    from raydata_feed.inputs.hugging_face import from_huggingface
    from raydata_feed.inputs.json_files import read_json, read_jsonl
    from raydata_feed.inputs.tables import read_csv, read_parquet
    from raydata_feed.inputs.token_files import read_tokens
    from raydata_feed.maintenance import Verified, index_recordio, verify_recordio
    from raydata_feed.teachers.next_token import NextToken
    from raydata_feed.teachers.sampled import Sampled
    from raydata_feed.teachers.serving import Serving
    from raydata_feed.teachers.teacher import Teacher
    from raydata_feed.teachers.topk import TopK
else:
    _LATE_NAMES = {
        "DataLoader": "dataloader.loader",
        "read_arrow": "inputs.arrow_files",
        "ChunkedSource": "inputs.chunked_source",
        "read_files": "inputs.files",
        "read_graphs": "inputs.files",
        "read_recordio": "inputs.files",
        "read_webdataset": "inputs.files",
        "from_huggingface": "inputs.hugging_face",
        "read_json": "inputs.json_files",
        "read_jsonl": "inputs.json_files",
        "read_csv": "inputs.tables",
        "read_parquet": "inputs.tables",
        "read_tokens": "inputs.token_files",
        "Verified": "maintenance",
        "index_recordio": "maintenance",
        "verify_recordio": "maintenance",
        "Serving": "teachers.serving",
        "Teacher": "teachers.teacher",
        "NextToken": "teachers.next_token",
        "Sampled": "teachers.sampled",
        "TopK": "teachers.topk",
    }

    if not (sys.modules.get("torch") or importlib.util.find_spec("torch")):
        __all__.remove("DataLoader")  # `import *` must work without torch.

    def __dir__():
        return sorted({*globals(), *__all__})

    def __getattr__(name):
        """Import a module or a name on its first use, since most programs need few of them."""
        if name in _LATE_NAMES:
            module = importlib.import_module(f"raydata_feed.{_LATE_NAMES[name]}")
            return globals().setdefault(name, getattr(module, name))
        if name in ("huggingface", "image", "losses", "recordio"):
            return importlib.import_module(f"raydata_feed.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
