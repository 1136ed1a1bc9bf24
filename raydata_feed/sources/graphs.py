"""The source of `read_graphs`. Its formats cannot be read in parts, so it holds all in memory."""

import io
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.graph_batch import GraphBatch
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, DataError, SchemaError
from raydata_feed.formats.graph_text import TU_PARTS, GraphSet, parse_gin, parse_tu
from raydata_feed.formats.number_lines import NumberLines
from raydata_feed.primitives.arguments import one_of, text_encoding
from raydata_feed.sources.arrays import Arrays
from raydata_feed.sources.text import compression_of
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.clutter import NOT_A_TABLE
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import Paths, list_files

LARGEST_TEXT = 2**31
MOST_GROWTH = 500
"""Compressed text of more than `_ALWAYS_READ` bytes may be this many times as large as its file."""
_ALWAYS_READ = 2**25
_PIECE = 2**20
_MOST_ONE_HOT_VALUES = 2**30
_TU_FILE = re.compile(rf"(.*)_({'|'.join(TU_PARTS)})\.txt(\.\w+)?")
_NOT_GRAPHS = NOT_A_TABLE.also(r"10fold_idx|.*\.(pth?|pkl)")
"""It also ignores the GIN paper's folds, and what PyG keeps in `processed/` beside the files."""
_LABELS = ("label", "tag", "edge_label")
_ENOUGH_ALIKE = 8


@dataclass(frozen=True)
class GraphOptions:
    """The checked arguments of `read_graphs`."""

    self_loops: bool
    one_hot: str | None
    renumber: bool
    encoding: str
    whole: bool

    @classmethod
    def of(
        cls, self_loops: Any, one_hot: Any, renumber: Any, encoding: Any, whole: Any
    ) -> "GraphOptions":
        one_hot = None if one_hot is None else one_of("one_hot", one_hot, ("tags", "degrees"))
        return cls(bool(self_loops), one_hot, bool(renumber), text_encoding(encoding), bool(whole))


class GraphFiles(Arrays):
    """A source of the graphs in files of the TU or the GIN format."""

    def __init__(
        self,
        paths: Paths,
        filesystem: Any,
        options: GraphOptions,
        declared: Declared,
        cache: ChunkCache | None = None,
    ) -> None:
        self.files = list_files(paths, filesystem, _NOT_GRAPHS, cache)
        sets = list(_read_sets(self.files, options))
        self._shown = sets[0][0] + f" and {len(sets) - 1} more" * (len(sets) > 1)
        graphs = _prepared(_joined(sets), options, self._shown)
        offsets = offsets_of(graphs.nodes), offsets_of(graphs.edge_counts)
        column = GraphBatch(_shifted(graphs), *offsets, graphs.node_feat, graphs.edge_feat)
        super().__init__({"graph": column, **graphs.fields}, declared)
        # The identity comes from the values, since the files may be saved again with other line
        # ends.
        self._identity: Any = super().content()

    def __str__(self) -> str:
        return f"read_graphs({self._shown})"


def _read_sets(files: list[File], options: GraphOptions) -> Iterator[tuple[str, GraphSet]]:
    """Yield the path and graphs of each data set. Other files in a TU folder are ignored."""
    matches = {file.path: _TU_FILE.fullmatch(file.path) for file in files}
    tu_folders = {posixpath.dirname(path) for path, match in matches.items() if match}
    done = set()
    for file in files:
        if (match := matches[file.path]) and (path := match[1]) not in done:
            done.add(path)
            own = {m[2]: f for f in files if (m := matches[f.path]) and m[1] == path}
            parts = {part: _numbers(f, options.encoding) for part, f in own.items()}
            graphs = parse_tu(parts, path)
            # Labels or attributes of the edges show how many lines the list of edges must have.
            if not options.whole and not (graphs.edge_feat and parts["A"].is_ended):
                _refuse_if_cut(graphs, own["A"].path, is_counted=bool(graphs.edge_feat))
            yield path, graphs
        elif posixpath.dirname(file.path) not in tu_folders:
            graphs = parse_gin(text := _numbers(file, options.encoding))
            if not options.whole and not text.is_ended:
                _refuse_if_cut(graphs, file.path, is_counted=True)
            yield file.path, graphs


def _numbers(file: File, encoding: str) -> NumberLines:
    """Parse the file in pieces, since text takes many times its size while it is parsed."""
    _require_within_limits(file)
    with file.open() as handle:
        stream = pa.input_stream(handle, compression=compression_of(file))
        text = io.TextIOWrapper(stream, encoding)
        try:
            return NumberLines.parse(
                iter(lambda: text.read(_PIECE) + text.readline(), ""), file.path
            )
        except UnicodeError as error:
            raise DataError(
                f"{file.path} is not text in {encoding} ({error}); pass encoding="
            ) from None


def _require_within_limits(file: File) -> None:
    """Raise if the file has too much text, without holding any of it."""
    size, most = file.size, min(max(file.size * MOST_GROWTH, _ALWAYS_READ), LARGEST_TEXT)
    if (compression := compression_of(file)) and size <= most:
        with file.open() as handle:
            stream, size = pa.input_stream(handle, compression=compression), 0
            while size <= most and (piece := stream.read(_PIECE)):
                size += len(piece)
    if size > LARGEST_TEXT:
        raise DataError(
            f"{file.path} has over {LARGEST_TEXT >> 30} GiB of text, the most that read_graphs "
            "holds; split it, or yield its graphs from a generator"
        )
    if size > most:
        raise DataError(
            f"{file.path} expands to over {MOST_GROWTH} times its size, which is the limit for "
            "compressed graphs; if it is sound, decompress it first"
        )


def _shifted(graphs: GraphSet) -> Array:
    """Return the edges with their nodes numbered across all graphs."""
    shifts = offsets_of(graphs.nodes)[:-1].repeat(graphs.edge_counts)
    return np.asarray(graphs.edges + shifts[:, None])


def _refuse_if_cut(graphs: GraphSet, path: str, is_counted: bool) -> None:
    """Raise if the list of edges seems truncated, because its last graph is unlike all others.

    `is_counted` says that a count has already shown that no line is missing.
    """
    filled = np.flatnonzero(graphs.edge_counts)
    if len(filled) <= _ENOUGH_ALIKE:
        return
    edges, last = _shifted(graphs), int(filled[-1])
    own, may_have_edges = int(graphs.edge_counts[last]), graphs.nodes > 1
    is_lone = np.bincount(edges.ravel(), minlength=graphs.nodes.sum()) == 0
    is_lone &= may_have_edges.repeat(graphs.nodes)
    first, stop = offsets_of(graphs.nodes)[last : last + 2]
    sign = None
    if not _is_undirected(edges[-own:]) and _is_undirected(edges[:-own]):
        sign = f"all graphs list each edge from both ends, except graph {last}, the last with edges"
    elif is_counted:
        return
    elif (
        may_have_edges[last + 1 :].any() and graphs.edge_counts[:last][may_have_edges[:last]].all()
    ):
        sign = f"all graphs have edges up to graph {last}, and none has after it"
    elif is_lone[first:stop].any() and not is_lone[:first].any():
        sign = f"every node has an edge, except in graph {last}, the last with edges"
    if sign:
        raise DataError(f"{path} seems to be cut: {sign}. If it is complete, pass whole=True")


def _is_undirected(edges: Array) -> bool:
    sources, targets = edges.T
    return np.array_equal(np.sort(sources << 32 | targets), np.sort(targets << 32 | sources))


def _joined(sets: list[tuple[str, GraphSet]]) -> GraphSet:
    def shapes(graphs: GraphSet) -> list[dict[str, Any]]:
        kinds = graphs.fields, graphs.node_feat, graphs.edge_feat
        return [{name: (a.dtype.name, *a.shape[1:]) for name, a in kind.items()} for kind in kinds]

    (first_path, first), each = sets[0], [graphs for _, graphs in sets]
    for path, other in sets:
        if shapes(other) != shapes(first):
            raise SchemaError(
                f"the fields, node features and edge features are {shapes(first)} in {first_path} "
                f"but {shapes(other)} in {path}; read the two apart"
            )
    return GraphSet(
        np.concatenate([graphs.nodes for graphs in each]),
        np.concatenate([graphs.edge_counts for graphs in each]),
        np.concatenate([graphs.edges for graphs in each]),
        {n: np.concatenate([graphs.fields[n] for graphs in each]) for n in first.fields},
        {n: np.concatenate([graphs.node_feat[n] for graphs in each]) for n in first.node_feat},
        {n: np.concatenate([graphs.edge_feat[n] for graphs in each]) for n in first.edge_feat},
    )


def _prepared(graphs: GraphSet, options: GraphOptions, shown: str) -> GraphSet:
    for features in (graphs.fields, graphs.node_feat, graphs.edge_feat) if options.renumber else ():
        for name, values in features.items():
            if name in _LABELS and values.ndim == 1 and values.dtype.kind == "i":
                features[name] = np.unique(values, return_inverse=True)[1]
    if options.one_hot:
        graphs.node_feat["x"] = _one_hot(graphs, options.one_hot, shown)
    return _with_loops(graphs) if options.self_loops else graphs


def _one_hot(graphs: GraphSet, of: str, shown: str) -> Array:
    if of == "degrees":
        hot = np.bincount(_shifted(graphs)[:, 1], minlength=graphs.nodes.sum())
    elif (tags := graphs.node_feat.get("tag")) is not None and tags.ndim == 1:
        hot = np.unique(tags, return_inverse=True)[1]
    else:
        raise ArgumentError(f'{shown} has no single tag for each node; pass one_hot="degrees"')
    width = int(hot.max(initial=0)) + 1
    if len(hot) * width > _MOST_ONE_HOT_VALUES:
        raise ArgumentError(
            f'one_hot="{of}" would make {width:,} columns for {len(hot):,} nodes, which is over '
            "4 GiB; leave it out, and embed the tags or each batch's in_degree() in the model"
        )
    table = np.zeros((len(hot), width), np.float32)
    table[np.arange(len(hot)), hot] = 1
    return table


def _with_loops(graphs: GraphSet) -> GraphSet:
    """Add a self-loop to each node that has none.

    The loops follow each graph's own edges, with a label of their own and attributes of 0.
    """
    sources, targets = _shifted(graphs).T
    looped = np.setdiff1d(np.arange(graphs.nodes.sum()), sources[sources == targets])
    node_offsets = offsets_of(graphs.nodes)
    owners = node_offsets.searchsorted(looped, "right") - 1
    at = offsets_of(graphs.edge_counts)[owners + 1]
    return replace(
        graphs,
        edge_counts=graphs.edge_counts + np.bincount(owners, minlength=len(graphs.nodes)),
        edges=np.insert(graphs.edges, at, (looped - node_offsets[owners])[:, None], axis=0),
        edge_feat={
            name: np.insert(
                values, at, values.max(initial=-1) + 1 if name in _LABELS else 0, axis=0
            )
            for name, values in graphs.edge_feat.items()
        },
    )
