import pytest
import torch

import raydata_feed as rf
from raydata_feed.dataloader.iterator import WorkerSets


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Torch's threads take far longer to wake than these small batches take to stack."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def worker_sets():
    """Loaders share two readers through this, since each reader takes seconds to import torch."""
    yield (shared := WorkerSets())
    shared.close()


@pytest.fixture(scope="package")
def two_workers(worker_sets):
    def make(*arguments, **options):
        loader = rf.DataLoader(*arguments, **options, num_workers=2)
        loader._DataLoader__worker_sets = worker_sets
        return loader

    return make


@pytest.fixture(params=[0, pytest.param(2, marks=pytest.mark.slow)], ids="{} workers".format)
def make(request):
    return request.getfixturevalue("two_workers") if request.param else rf.DataLoader
