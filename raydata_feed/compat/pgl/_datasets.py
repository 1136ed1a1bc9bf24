"""`GINDataset`, and the ways to split a data set."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import raydata_feed as rf
from raydata_feed.compat.pgl._graphs import Graph
from raydata_feed.errors import OutOfRangeError
from raydata_feed.primitives.arguments import whole_number

_FOLDS = 10


class BaseDataset:
    """`dataset[i]` is a graph and its label."""

    def __getitem__(self, idx: int) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError


class Subset(BaseDataset):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, idx: int) -> Any:
        return self.dataset[self.indices[idx]]

    def __len__(self) -> int:
        return len(self.indices)


class GINDataset(BaseDataset):
    """The graphs of `data_path/NAME/NAME.txt`. Labels and tags count from 0 as they first appear.

    Nodes have the features `nlabel`, which is the tag, and `attr`: the file's floats, or else a
    one-hot of `nlabel`. With `degree_as_nlabel` the in-degree stands for the tag.
    """

    def __init__(
        self,
        data_path: str | os.PathLike[str],
        dataset_name: str,
        self_loop: bool,
        degree_as_nlabel: bool = False,
    ) -> None:
        self.data_path, self.dataset_name = data_path, dataset_name
        self.self_loop, self.degree_as_nlabel = self_loop, degree_as_nlabel
        path = os.path.join(data_path, dataset_name, f"{dataset_name}.txt")
        feed = rf.read_graphs(path, self_loops=self_loop, renumber=False)
        if not feed.num_rows:
            raise rf.DataError(f"{path} holds no graph")
        whole = feed.batch(feed.num_rows).batch_at(0)
        graphs = whole["graph"]
        labels, self.glabel_dict = _numbered(whole["label"])
        tags, self.nlabel_dict = _numbered(graphs.node_feat["tag"])
        degrees, self.ndegree_dict = _numbered(graphs.in_degree())
        hot, known = (degrees, self.ndegree_dict) if degree_as_nlabel else (tags, self.nlabel_dict)
        if (attr := graphs.node_feat.get("attr")) is None:
            attr = (hot[:, None] == np.arange(len(known))).astype(np.float32)
        nlabel = graphs.in_degree() if degree_as_nlabel else tags
        graphs.node_feat = {"nlabel": nlabel[:, None], "attr": attr}
        self.graph_list = [Graph(graph.num_nodes, graph.edges, graph.node_feat) for graph in graphs]
        self.glabel_list = labels.tolist()
        self.num_graph, self.n, self.m = len(graphs), graphs.num_nodes, graphs.num_edges
        self.gclasses, self.nclasses, self.eclasses = len(self.glabel_dict), len(known), 0
        self.dim_nfeats = attr.shape[1]

    def __getitem__(self, idx: int) -> tuple[Graph, int]:
        return self.graph_list[idx], self.glabel_list[idx]

    def __len__(self) -> int:
        return self.num_graph


def _numbered(values: Any) -> tuple[Any, dict[int, int]]:
    """The values numbered in the order of their first appearance, and the number of each."""
    distinct, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    order = firsts.argsort()
    return order.argsort()[places], {v: number for number, v in enumerate(distinct[order].tolist())}


def fold10_split(
    dataset: Any, fold_idx: int = 0, seed: int = 0, shuffle: bool = True
) -> tuple[Subset, Subset]:
    """The training and the validation part of a stratified fold, as scikit-learn makes them."""
    if whole_number("fold_idx", fold_idx) >= _FOLDS:
        raise OutOfRangeError(f"fold_idx must be from 0 to {_FOLDS - 1}, not {fold_idx}")
    try:
        from sklearn.model_selection import StratifiedKFold
    except ImportError:
        raise rf.ResourceError("fold10_split needs pip install scikit-learn") from None
    labels = np.ravel([dataset[index][1] for index in range(len(dataset))])
    folds = StratifiedKFold(_FOLDS, shuffle=bool(shuffle), random_state=seed if shuffle else None)
    try:
        train, valid = list(folds.split(labels, labels))[fold_idx]
    except ValueError as error:
        raise rf.ArgumentError(f"{len(labels)} examples give no {_FOLDS} folds: {error}") from None
    return Subset(dataset, train.tolist()), Subset(dataset, valid.tolist())


def random_split(
    dataset: Any, split_ratio: float = 0.7, seed: int = 0, shuffle: bool = True
) -> tuple[Subset, Subset]:
    """`split_ratio` of the examples for training, and the rest."""
    if not 0 <= split_ratio <= 1:
        raise rf.ArgumentError(f"split_ratio must be from 0 to 1, not {split_ratio!r}")
    indices = list(range(len(dataset)))
    if shuffle:  # The legacy generator, so that a seed gives the split that it gave in PGL.
        np.random.RandomState(seed).shuffle(indices)
    cut = int(split_ratio * len(indices))
    return Subset(dataset, indices[:cut]), Subset(dataset, indices[cut:])
