"""Train a small network on scikit-learn's handwritten digits, from batches that Ray readers make.

Two writers scale the digits and store them as RecordIO shards. Two readers decode, shuffle and
augment those. Half-way the run moves to a new loader with one reader, and gets the batches that it
would have got anyway. Then the trained network teaches a student that never sees a label.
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


def scale(batch: rf.Batch) -> dict:
    return {"pixels": batch["pixels"] / 16, "label": batch["label"]}


def add_noise(sample: dict, rng: np.random.Generator) -> dict:
    return {**sample, "pixels": sample["pixels"] + rng.normal(0, 0.1, 64).astype("float32")}


def accuracy(model: MLPClassifier, loader: rf.Loader) -> float:
    right = [model.predict(batch["pixels"]) == batch["label"] for batch in loader]
    return float(np.concatenate(right).mean())


def convert(folder: Path) -> None:
    pixels, labels = load_digits(return_X_y=True)
    digits = rf.from_arrays({"pixels": pixels.astype("float32"), "label": labels})
    print("starting Ray")
    written = digits.map_batches(scale).write_recordio(folder, num_workers=2, rows_per_shard=500)
    print(f"wrote {written.num_rows} rows to {len(written.shards)} shards")


def train(folder: Path) -> MLPClassifier:
    training, held_out = rf.read_recordio(folder).split([0.8, 0.2])
    feed = training.shuffle(seed=0).random_map(add_noise).batch(32)
    model = MLPClassifier(learning_rate_init=0.003, random_state=0)
    print(f"{training.num_rows} training rows of {feed.schema}")

    with held_out.batch(256).loader(num_workers=1) as validation:
        saved = None
        for readers, last_epoch in ((2, EPOCHS // 2), (1, EPOCHS)):
            with feed.loader(num_workers=readers) as loader:
                if saved:
                    loader.load_state_dict(json.loads(saved))
                while loader.epoch < last_epoch:
                    for batch in loader:
                        model.partial_fit(batch["pixels"], batch["label"], classes=range(10))
                saved = json.dumps(loader.state_dict())
            score = accuracy(model, validation)
            print(f"epoch {last_epoch}, {readers} reader(s): held-out accuracy {score:.1%}")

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
    with tempfile.TemporaryDirectory() as folder:
        shards = Path(folder, "shards")
        convert(shards)
        distil(shards, train(shards), Path(folder, "cache"))
