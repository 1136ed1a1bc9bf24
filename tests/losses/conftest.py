import pytest
import torch

from raydata_feed.losses import _pieces


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """With 32 classes, a piece has 5 positions and a part has 2, so the last of each is short."""
    monkeypatch.setattr(_pieces, "LOGITS_IN_PIECE", 160)
    monkeypatch.setattr(_pieces, "LOGITS_IN_PART", {"cpu": 64, "other": 64})
    torch.manual_seed(0)
    # On a busy machine, each of so many small operations would wait for its other threads.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
