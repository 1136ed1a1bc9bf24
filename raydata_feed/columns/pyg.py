"""Converting PyG's `Data` objects to graphs and samples, without importing PyG."""

from collections.abc import Callable, Iterable
from typing import Any

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.graph import Graph
from raydata_feed.errors import SchemaError

_OF_NODES = ("x", "pos", "z", "normal")


def sample_of(data: Any, is_of_nodes: Callable[[str], bool] | None = None) -> dict[str, Any]:
    """Return a sample with the field `graph`, and a field for each attribute of the whole graph.

    An attribute's name decides before its size does, since a graph may have one node, or as many
    edges as nodes. `is_of_nodes` is asked about the other attributes that have a row for each node.
    """
    if hasattr(type(data), "node_types"):
        raise SchemaError("a HeteroData has no field type; convert it with to_homogeneous()")
    attributes = data.to_dict()
    attributes.pop("num_nodes", None)
    nodes, index = data.num_nodes or 0, attributes.pop("edge_index", None)
    node_feat, edge_feat, fields = {}, {}, {}
    for name, given in attributes.items():
        value = as_array(given)
        rows = len(value) if getattr(value, "ndim", 0) else None
        if rows is not None and (name.endswith("_index") or name in ("face", "adj", "adj_t")):
            raise SchemaError(
                f"the Data has {name!r}, whose node ids a batch would not shift; only edge_index "
                "may hold such ids, so delete it, or make a second rf.Graph of it"
            )
        is_named = name in _OF_NODES or name.startswith("node_")
        if rows is None:
            fields[name] = value
        elif name.startswith("edge_"):
            edge_feat[name] = value
        elif is_named or (rows == nodes and (is_of_nodes(name) if is_of_nodes else nodes != 1)):
            node_feat[name] = value
        else:
            fields[name] = value[0] if rows == 1 else value
    edges = None if index is None else as_array(index).T
    if "graph" in fields:
        raise SchemaError("the Data has an attribute graph, which is the name of our field for it")
    return {"graph": Graph(nodes, edges, node_feat, edge_feat), **fields}


def names_of_nodes(items: Iterable[Any]) -> set[str]:
    """Return the node features that all those `Data` objects have which have several nodes."""
    found = [set(sample_of(d)["graph"].node_feat) for d in items if (d.num_nodes or 0) > 1]
    return set.intersection(*found) if found else set()
