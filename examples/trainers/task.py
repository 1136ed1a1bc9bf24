"""What the three trainers share: feeds of scikit-learn's digits, a teacher, a model and a loss."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import raydata_feed as rf

BATCH = 64


def feeds() -> tuple[rf.Feed, rf.Feed]:
    """For training and for validation."""
    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype("float32")
    training, held_out = rf.from_arrays({"x": pixels, "y": labels}).split([0.8, 0.2])
    known = training.batch(training.num_rows).batch_at(0)
    means = np.stack([known["x"][known["y"] == digit].mean(axis=0) for digit in range(10)])

    # These two travel by value, so that the readers import neither torch nor scikit-learn.
    def add_noise(sample, rng):
        return {**sample, "x": sample["x"] + rng.normal(0, 0.1, 64).astype("float32")}

    def load_nearest_mean():
        return lambda batch: {"logits": -np.square(batch["x"][:, None] - means).sum(axis=2)}

    teacher = rf.Teacher(load_nearest_mean, inputs=["x"], version="1")
    training = training.shuffle(seed=0).random_map(add_noise).distill(teacher)
    return training.batch(BATCH), held_out.batch(BATCH)


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def loss_of(model: nn.Module, batch: dict, loss_scale: float) -> torch.Tensor:
    """Averaged over the ranks, it is the mean over the global batch."""
    targets = (nn.functional.one_hot(batch["y"], 10) + batch["logits"].softmax(dim=1)) / 2
    return nn.functional.cross_entropy(model(batch["x"]), targets) * loss_scale


@torch.no_grad()
def validate(model: nn.Module, loader: rf.Loader) -> str:
    """Each row counts once, however unevenly the rows divide among the ranks."""
    counts = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        is_right = (model(batch["x"]).argmax(dim=1) == batch["y"]) & batch.valid
        counts += torch.stack([is_right.sum(), batch.valid.sum()])
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(counts)
    right, rows = counts.tolist()
    return f"{right} of {rows} right ({right / rows:.1%})"
