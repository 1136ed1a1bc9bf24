"""PGL's graphs, and the data set and the loader of its GIN example."""

from raydata_feed.compat.pgl._datasets import (
    BaseDataset,
    GINDataset,
    Subset,
    fold10_split,
    random_split,
)
from raydata_feed.compat.pgl._graphs import Graph, MultiGraph
from raydata_feed.compat.pgl._loading import GraphDataloader, batch_iter, scan_batch_iter

__all__ = [
    "BaseDataset",
    "GINDataset",
    "Graph",
    "GraphDataloader",
    "MultiGraph",
    "Subset",
    "batch_iter",
    "fold10_split",
    "random_split",
    "scan_batch_iter",
]
