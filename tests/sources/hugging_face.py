"""What the tests of Hugging Face data sets share."""

import io

import datasets
import huggingface_hub.constants
import numpy as np
import pytest
from PIL import Image

from tests.promises import epochs

datasets.disable_progress_bars()


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Both libraries read their variables on import, and the readers get those of this process."""
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def tokenized(rows=40):
    return datasets.Dataset.from_dict(
        {
            "n": range(rows),
            "input_ids": [[n] * (n % 5) for n in range(rows)],
            "text": [f"é{n}" * (n % 7) for n in range(rows)],
        }
    )


def on_disk(dataset, folder, shards=3):
    dataset.save_to_disk(folder, num_shards=shards)
    return datasets.load_from_disk(folder)


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def rows(feed):
    """The rows of an epoch, with no ids."""
    records = epochs(feed.batch(1000))
    return [{k: v for k, v in row.items() if k != "id"} for *_, own in records for row in own]


def samples(feed):
    """The rows as a function sees them, with lists for arrays."""
    seen = {}

    def note(row):
        seen[int(row["n"])] = {name: listed(value) for name, value in row.items()}
        return {"n": row["n"]}

    return [seen[row["n"]] for row in rows(feed.map(note))]


def listed(value):
    if isinstance(value, list):
        return list(map(listed, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
