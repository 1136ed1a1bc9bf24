"""One job that converts, distils and trains. It is a single file, since `ray submit` copies one.

    python cluster/job.py FOLDER
    ray job submit --working-dir cluster -- python job.py FOLDER
    ray submit cluster/local.yaml cluster/job.py -- FOLDER

All nodes must see FOLDER, as on NFS or S3. The data are points in ten clouds, made up on the spot,
and the models are NumPy's; put yours in place of `points`, `load_teacher` and `train`.
"""

import argparse
import socket

import numpy as np

import raydata_feed as rf

CENTRES = np.random.default_rng(0).normal(size=(10, 16)).astype("float32")
PARTS, PART_ROWS = 8, 2500


def points(part: int):
    rng = np.random.default_rng(part)
    labels = rng.integers(10, size=PART_ROWS)
    yield {"x": CENTRES[labels] + rng.normal(size=(PART_ROWS, 16)).astype("float32"), "y": labels}


def load_teacher():
    def score(batch: rf.Batch) -> dict:
        logits = -np.square(batch["x"][:, None] - CENTRES).sum(axis=2) / 2
        return {"logits": logits, "node": [socket.gethostname()] * batch.num_rows}

    return score


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def train(loader: rf.Loader, epochs: int) -> tuple[np.ndarray, np.ndarray]:
    weights, bias = np.zeros((16, 10)), np.zeros(10)
    for _ in range(epochs):
        for batch in loader:
            errors = softmax(batch["x"] @ weights + bias) - softmax(batch["logits"])
            weights -= batch["x"].T @ errors / batch.num_rows
            bias -= errors.mean(axis=0)
    return weights, bias


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--teacher-gpus", type=float, default=0, help="for each replica")
    parser.add_argument("--reader-role", help="the nodes' label `role`, for readers and writers")
    parser.add_argument("--teacher-role", help="the same, for the teacher")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    raw, taught = (f"{args.folder.rstrip('/')}/{name}" for name in ("raw", "taught"))
    readers, teachers = (
        {"role": role} if role else None for role in (args.reader_role, args.teacher_role)
    )
    writing = {"num_workers": args.readers, "worker_labels": readers, "overwrite": True}

    source = rf.from_generator(points, list(range(PARTS)), batched=True)
    print(f"converted {source.write_recordio(raw, **writing).num_rows} rows", flush=True)

    teacher = rf.Teacher(
        load_teacher,
        inputs=["x"],
        version="1",
        replicas=args.replicas,
        num_gpus=args.teacher_gpus,
        labels=teachers,
        batch_size=1024,
    )
    rf.read_recordio(raw).distill(teacher).write_recordio(taught, **writing)
    training, held_out = rf.read_recordio(taught).split([0.9, 0.1])
    rows = held_out.batch(held_out.num_rows).batch_at(0)
    print(f"distilled on {', '.join(sorted(set(rows['node'])))}", flush=True)

    feed = training.select(["x", "logits"]).shuffle(seed=0).batch(256)
    with feed.loader(args.readers, reader_labels=readers) as loader:
        weights, bias = train(loader, args.epochs)
    right = (rows["x"] @ weights + bias).argmax(axis=1) == rows["y"]
    print(f"the student has {right.sum()} of {len(right)} held-out rows right")


if __name__ == "__main__":
    main()
