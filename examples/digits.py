"""Train a small network on scikit-learn's handwritten digits, and distil it through Ray.

The digits are in memory, so threads gather the first epochs and Ray is not needed. Half-way the run
moves to a Ray reader, and gets the batches that it would have got anyway. Then two writers store
the digits as RecordIO shards, and the network teaches a student that never sees a label.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import raydata_feed as rf

EPOCHS = 20


def accuracy(model: MLPClassifier, loader: rf.Loader) -> float:
    right = [model.predict(batch["pixels"]) == batch["label"] for batch in loader]
    return float(np.concatenate(right).mean())


def train(digits: rf.Feed) -> MLPClassifier:
    training, held_out = digits.split([0.8, 0.2])
    feed = training.shuffle(seed=0).batch(32)
    model = MLPClassifier(learning_rate_init=0.003, random_state=0)
    print(f"{training.num_rows} training rows of {feed.schema}")

    saved = None
    for readers, last_epoch in ((None, EPOCHS // 2), (1, EPOCHS)):
        print("starting Ray, for one reader" if readers else "gathering on threads")
        with feed.loader(num_workers=readers) as loader:
            if saved:
                loader.load_state_dict(json.loads(saved))
            while loader.epoch < last_epoch:
                for batch in loader:
                    noise = np.random.default_rng([batch.epoch, batch.step]).normal
                    pixels = batch["pixels"] + noise(0, 0.1, batch["pixels"].shape).astype("f4")
                    model.partial_fit(pixels, batch["label"], classes=range(10))
            saved = json.dumps(loader.state_dict())
            waited = loader.stats(show=False)["wait_share"]
        score = accuracy(model, held_out.batch(256).loader())
        print(f"epoch {last_epoch}: held-out accuracy {score:.1%}, waited {waited:.1%} of the time")

    again = feed.batch_at(batch.step, batch.epoch)
    same = np.array_equal(again["pixels"], batch["pixels"])
    print(f"the last batch, made again with no reader, is {'the same' if same else 'DIFFERENT'}")
    return model


def distil(folder: Path, trained: MLPClassifier, cache: Path) -> None:
    def load():
        return lambda batch: {"targets": trained.predict_proba(batch["pixels"])}

    teacher = rf.Teacher(
        load, inputs=["pixels"], version="digits-1", outputs={"targets": "float16"}
    )
    training, held_out = rf.read_recordio(folder).split([0.8, 0.2])
    feed = training.select("pixels").shuffle(seed=1).distill(teacher, cache=cache).batch(32)
    weights = np.zeros((64, 10))
    with feed.loader(num_workers=1) as loader:
        for _ in range(EPOCHS):
            for batch in loader:
                errors = softmax(batch["pixels"] @ weights, axis=1) - batch["targets"]
                weights -= batch["pixels"].T @ errors / batch.num_rows
        stats = loader.stats()
    rows = held_out.batch(held_out.num_rows).batch_at(0)
    score = ((rows["pixels"] @ weights).argmax(axis=1) == rows["label"]).mean()
    print(f"a teacher scored {stats['scored_rows']} rows; its cache served {stats['cached_rows']}")
    print(f"its linear student: held-out accuracy {score:.1%}")


if __name__ == "__main__":
    pixels, labels = load_digits(return_X_y=True)
    digits = rf.from_arrays({"pixels": (pixels / 16).astype("float32"), "label": labels})
    model = train(digits)
    with tempfile.TemporaryDirectory() as folder:
        shards = Path(folder, "shards")
        written = digits.write_recordio(shards, num_workers=2, rows_per_shard=500)
        print(f"wrote {written.num_rows} rows to {len(written.shards)} shards")
        distil(shards, model, Path(folder, "cache"))
