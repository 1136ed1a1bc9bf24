"""GIN on MUTAG with 10-fold cross-validation, from our batches and from PyG's.

    python examples/mutag_gin.py PATH [--epochs 100] [--seeds 1] [--loaders feed pyg]

PATH is MUTAG.txt in the GIN format, or a folder with the TU files. It needs torch_geometric and
scikit-learn. The GIN paper reports the epoch at which the mean over the folds is highest. That
epoch is chosen on the held-out graphs, so the last epoch's figure is the fairer one.
"""

import argparse
from collections.abc import Callable, Iterable

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINConv, global_add_pool

import raydata_feed as rf

WIDTH, LAYERS, BATCH = 32, 4, 32
Epoch = Callable[[], Iterable]


class GIN(nn.Module):
    """The classes' scores are summed over the pooled input and the pooled output of each layer."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        widths = [features, *[WIDTH] * LAYERS]
        self.layers = nn.ModuleList(
            GINConv(MLP([width, WIDTH, WIDTH], plain_last=False)) for width in widths[:-1]
        )
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(width, classes), nn.Dropout(0.5)) for width in widths
        )

    def forward(self, graphs: Data) -> torch.Tensor:
        states = [graphs.x]
        for layer in self.layers:
            states.append(layer(states[-1], graphs.edge_index))
        pooled = (global_add_pool(state, graphs.batch, graphs.num_graphs) for state in states)
        return sum(head(state) for head, state in zip(self.heads, pooled, strict=True))


def from_feed(graphs: rf.Feed, rows: np.ndarray, seed: int) -> Epoch:
    # 188 graphs need no reader.
    loader = graphs.subset(rows).shuffle(seed).batch(BATCH).loader(0, framework="torch")
    return lambda: (batch["graph"].to_pyg(y=batch["label"]) for batch in loader)


def from_pyg(graphs: rf.Feed, rows: np.ndarray, seed: int) -> Epoch:
    whole = graphs.subset(rows).batch(len(rows)).batch_at(0)
    items = [
        Data(torch.tensor(graph.node_feat["x"]), torch.tensor(graph.edges.T), y=torch.tensor([y]))
        for graph, y in zip(whole["graph"], whole["label"], strict=True)
    ]
    loader = DataLoader(items, BATCH, shuffle=True, generator=torch.Generator().manual_seed(seed))
    return lambda: loader


def accuracies(model: GIN, train: Epoch, test: Epoch, epochs: int) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, max(epochs // 5, 1), 0.5)
    history = []
    for _ in range(epochs):
        model.train()
        for batch in train():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch.y).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        with torch.no_grad():
            right = torch.cat([model(batch).argmax(1) == batch.y for batch in test()])
        history.append(100 * right.float().mean().item())
    return history


def main() -> None:
    loaders = {"feed": from_feed, "pyg": from_pyg}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=1, help="how many, for folds and weights")
    parser.add_argument("--loaders", nargs="+", choices=loaders, default=list(loaders))
    args = parser.parse_args()
    torch.set_num_threads(1)

    graphs = rf.read_graphs(args.path, one_hot="tags")
    labels = graphs.batch(graphs.num_rows).batch_at(0)["label"]
    (features,) = graphs.schema["graph"].node_feat["x"].shape
    for seed in range(args.seeds):
        folds = list(StratifiedKFold(10, shuffle=True, random_state=seed).split(labels, labels))
        for name in args.loaders:
            by_fold = []
            for fold, parts in enumerate(folds):
                torch.manual_seed(10 * seed + fold)
                train, test = (loaders[name](graphs, rows, 10 * seed + fold) for rows in parts)
                by_fold.append(
                    accuracies(GIN(features, labels.max() + 1), train, test, args.epochs)
                )
            means, spreads = np.mean(by_fold, axis=0), np.std(by_fold, axis=0)
            best = means.argmax()
            print(
                f"seed {seed}, {name}: best epoch ({best + 1}) {means[best]:.1f}% ± "
                f"{spreads[best]:.1f}, last epoch {means[-1]:.1f}% ± {spreads[-1]:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
