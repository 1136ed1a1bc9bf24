"""Graph data sets as text: one file in the GIN format, or the files of a TU data set."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
from raydata_feed.formats.number_lines import NumberLines, usual

TU_PARTS = (
    "A",
    "graph_indicator",
    *(f"{of}_{what}" for of in ("graph", "node", "edge") for what in ("labels", "attributes")),
)


@dataclass(frozen=True, eq=False)
class GraphSet:
    """The nodes and edges of many graphs, graph after graph. Edges use their own graph's ids."""

    nodes: Array
    edge_counts: Array
    edges: Array
    fields: dict[str, Array]
    node_feat: dict[str, Array]
    edge_feat: dict[str, Array]


def parse_gin(text: NumberLines) -> GraphSet:
    """Parse a file in the GIN format.

    It starts with the number of graphs. Each graph has a line `nodes label`, and then a line `tag
    count ids...` for each node.
    """
    heads = _gin_heads(text)
    nodes = text.whole(text.offsets[heads], "a number of nodes")
    labels = text.whole(text.offsets[heads] + 1, "a graph's label")
    rows = np.delete(np.arange(len(text)), np.append(heads, 0))
    starts, counts = text.offsets[rows], text.counts[rows]
    if (short := np.flatnonzero(counts < 2)).size:
        raise text.fault(rows[short[0]], "needs a node's tag and its number of neighbours")
    tags, degrees = text.whole(starts, "a tag"), text.whole(starts + 1, "a number of neighbours")
    extras = counts - 2 - degrees
    width = max(usual(extras), 0) if len(rows) else 0
    if (wrong := np.flatnonzero((extras != width) | (degrees < 0))).size:
        at = int(wrong[0])
        raise text.fault(
            rows[at],
            f"has {counts[at] - 2} number(s) after the tag and the count, but needs {degrees[at]} "
            f"neighbour(s) and {width} feature(s); the file may be cut or miscounted",
        )
    edge_offsets, node_offsets = offsets_of(degrees), offsets_of(nodes)
    indices = (starts + 2 - edge_offsets[:-1]).repeat(degrees) + np.arange(edge_offsets[-1])
    targets, edge_counts = text.whole(indices, "a neighbour"), np.diff(edge_offsets[node_offsets])
    limits = nodes.repeat(edge_counts)
    if (wrong := np.flatnonzero((targets < 0) | (targets >= limits))).size:
        edge = int(wrong[0])
        raise text.fault(
            rows[edge_offsets.searchsorted(edge, "right") - 1],
            f"has the neighbour {targets[edge]}, but its graph has {limits[edge]} nodes, numbered "
            "from 0",
        )
    sources = (np.arange(len(rows)) - node_offsets[:-1].repeat(nodes)).repeat(degrees)
    node_feat = {"tag": tags}
    if width:
        indices = (starts + 2 + degrees)[:, None] + np.arange(width)
        node_feat["attr"] = text.floats(indices)
    edges = np.stack([sources, targets], axis=1)
    return GraphSet(nodes, edge_counts, edges, {"label": labels}, node_feat, {})


def _gin_heads(text: NumberLines) -> Array:
    """Return the rows at which a graph starts."""
    if not len(text):
        raise DataError(f"{text.path} is empty")
    counts = text.counts
    if (
        counts[0] != 1
        or (total := int(text.whole(text.offsets[:1], "the number of graphs")[0])) < 0
    ):
        raise text.fault(0, "must hold only the number of graphs, as a file in the GIN format does")
    heads: list[int] = []
    row = 1
    while len(heads) < total and row < len(text):
        nodes = text.values.item(text.offsets.item(row))
        if counts[row] != 2 or nodes < 0 or not nodes.is_integer():
            before = (
                f"; the graph at line {text.lines[heads[-1]]} may be miscounted" if heads else ""
            )
            raise text.fault(row, f"must start graph {len(heads)} with its nodes and label{before}")
        heads.append(row)
        row += 1 + int(nodes)
    if row > len(text):
        raise text.fault(
            heads[-1],
            f"gives graph {len(heads) - 1} {row - heads[-1] - 1} nodes, but the file ends after "
            f"{len(text) - heads[-1] - 1}; it is cut or miscounted",
        )
    if len(heads) < total:
        raise text.fault(
            0,
            f"promises {total} graphs, but the file ends at line {text.lines[-1]} after "
            f"{len(heads)}; it is cut or miscounted",
        )
    if row < len(text):
        raise text.fault(row, f"comes after the {total} graphs that the first line promises")
    return np.array(heads, np.int64)


def parse_tu(parts: Mapping[str, NumberLines], prefix: str) -> GraphSet:
    """Parse the files of a TU data set, which are keyed by the endings in `TU_PARTS`.

    The ids of nodes and graphs count from 1 through the whole set.
    """
    per_graph = parts.get("graph_labels", parts.get("graph_attributes"))
    needed = [*(name for name in TU_PARTS[:2] if name not in parts), "graph_labels"]
    if per_graph is None or len(needed) > 1:
        raise DataError(
            f"{prefix}_{needed[0]}.txt is missing, or not among the paths; pass the folder that "
            "has all files of the TU data set"
        )
    pairs, indicator, graphs = parts["A"], parts["graph_indicator"], len(per_graph)
    graph_of = _ids(indicator, 1, graphs, "graph", per_graph)[:, 0]
    ends = _ids(pairs, 2, len(graph_of), "node", indicator)
    owners = graph_of[ends]
    if (wrong := np.flatnonzero(owners[:, 0] != owners[:, 1])).size:
        first, second = owners[wrong[0]] + 1
        raise pairs.fault(int(wrong[0]), f"joins a node of graph {first} to one of graph {second}")
    nodes = np.bincount(graph_of, minlength=graphs)
    node_order, edge_order = (np.argsort(of, kind="stable") for of in (graph_of, owners[:, 0]))
    own_ids = np.empty_like(node_order)
    own_ids[node_order] = np.arange(len(own_ids)) - offsets_of(nodes)[:-1].repeat(nodes)
    fields = _features(parts, "graph", ("label", "attr"), per_graph, np.arange(graphs))
    return GraphSet(
        nodes,
        np.bincount(owners[:, 0], minlength=graphs),
        own_ids[ends[edge_order]],
        fields if "label" in fields else {"label": _narrowed(fields["attr"])},
        _features(parts, "node", ("tag", "attr"), indicator, node_order),
        _features(parts, "edge", ("edge_label", "edge_attr"), pairs, edge_order),
    )


def _ids(text: NumberLines, width: int, count: int, what: str, lister: NumberLines) -> Array:
    """Return the file's ids, which count from 1, as ids that count from 0."""
    ids = text.whole(text.table(width), f"a {what}'s id") - 1
    if (wrong := np.flatnonzero((ids < 0) | (ids >= count))).size:
        raise text.fault(
            int(wrong[0]) // width,
            f"names {what} {ids.flat[wrong[0]] + 1}, but {lister.path} has the {what}s 1 to {count}"
            + "; that file may be cut" * int(ids.flat[wrong[0]] >= 0),
        )
    return ids


def _features(
    parts: Mapping[str, NumberLines],
    of: str,
    names: tuple[str, str],
    lister: NumberLines,
    order: Array,
) -> dict[str, Array]:
    features = {}
    for name, what in zip(names, ("labels", "attributes"), strict=True):
        if (text := parts.get(f"{of}_{what}")) is None:
            continue
        indices = text.table()
        if len(text) != len(lister):
            short = min(text, lister, key=len)
            raise DataError(
                f"{text.path} has {len(text):,} lines for the {len(lister):,} {of}s of "
                f"{lister.path}; {short.path} may be cut after line {short.lines[-1:].sum()}"
            )
        if what == "labels":
            features[name] = _narrowed(text.whole(indices, "a label")[order])
        else:
            features[name] = text.floats(indices)[order]
    return features


def _narrowed(table: Array) -> Array:
    return table[:, 0] if table.shape[1] == 1 else table
