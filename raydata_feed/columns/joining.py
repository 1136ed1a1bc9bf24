"""`GraphBatch.from_graphs`: a list of graphs takes the way of a feed's rows, in one call."""

from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Declared, fit_columns, schema_of_columns
from raydata_feed.columns.graph import Graph
from raydata_feed.columns.graph_batch import GraphBatch
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.errors import ArgumentTypeError


def join_graphs(graphs: list[Any]) -> GraphBatch:
    if not graphs or not all(isinstance(graph, Graph) for graph in graphs):
        raise ArgumentTypeError(f"one or more Graphs are needed, not {repr(graphs)[:80]}")
    # Finding a graph's type costs more than joining it, so one stands for all that look like it.
    unlike = list({_looks(graph): graph for graph in graphs}.values())
    schema = schema_of_columns({"graph": unlike}, Declared(), "the graphs")
    columns = fit_columns({"graph": graphs}, schema, Declared(), "graph {}".format)
    cut_batch = batch_slicer(Block(columns, np.arange(len(graphs))), "numpy")
    return cut_batch(BatchSlice.alone(0, len(graphs)))["graph"]  # type: ignore[no-any-return]


def _looks(graph: Graph) -> tuple[Any, ...]:
    features = (*graph.node_feat.items(), *graph.edge_feat.items())
    kinds = [(name, getattr(values, "dtype", None)) for name, values in features]
    return bool(graph.num_nodes), bool(len(graph.edges)), *kinds
