"""What a teacher does to GPUs. Without one, a stand-in shows what it asks of `torch.cuda`."""

import contextlib
import os
import sys
from types import SimpleNamespace

import pytest
import torch

import raydata_feed as rf
from raydata_feed.teachers import cuda
from tests.processes import run_python
from tests.promises import epochs, numbers, read
from tests.teachers.echo import teacher_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class OneGpu:
    """Its generator's state is the last seed."""

    def __init__(self, is_initialized=True):
        self.state, self._is_initialized = 7, is_initialized

    def is_available(self):
        return True

    def is_initialized(self):
        return self._is_initialized

    def manual_seed_all(self, seed):
        self.state = seed

    def get_rng_state_all(self):
        self._is_initialized = True
        return [self.state]

    def set_rng_state_all(self, states):
        (self.state,) = states


def test_a_replica_with_no_gpu_sees_none_and_seeds_cuda_as_this_process_does(monkeypatch):
    def load():
        if os.getpid() != trainer:
            assert os.environ["CUDA_VISIBLE_DEVICES"] == os.environ["HIP_VISIBLE_DEVICES"] == ""
            sys.modules["torch"] = SimpleNamespace(cuda=gpu, no_grad=contextlib.nullcontext)
        return lambda batch: {"seed": [gpu.state % 2**62] * batch.num_rows}

    trainer, gpu = os.getpid(), OneGpu()
    monkeypatch.setattr(cuda, "_cuda", lambda: gpu)
    feed = numbers(8).distill(rf.Teacher(load, "n", version=1, batch_size=2)).batch(8)
    ((*_, rows),) = expected = epochs(feed)
    assert len({row["seed"] for row in rows}) == 4 and gpu.state == 7
    assert epochs(feed, num_workers=1) == expected


@pytest.mark.parametrize("num_gpus", [0, 1])
def test_only_a_teacher_with_a_gpu_initialises_cuda_in_this_process(num_gpus, monkeypatch):
    monkeypatch.setattr(cuda, "_cuda", lambda: gpu)
    gpu = OneGpu(is_initialized=False)
    teacher = teacher_of(lambda b: {"is_seeded": [gpu.state != 7]}, num_gpus=num_gpus)
    assert teacher({"n": [1]})["is_seeded"][0] == gpu.is_initialized() == bool(num_gpus)
    assert gpu.state == 7


def test_a_load_that_imports_torch_itself_is_seeded():
    code = """if True:
        import raydata_feed as rf
        def load():
            import torch
            weights = torch.rand(1, 3)
            return lambda batch: {"y": weights}
        first, second = (rf.Teacher(load, "n", version=1)({"n": [1]})["y"] for _ in range(2))
        print((first == second).all())
    """
    assert run_python("-c", code).stdout.strip() == "True"


@needs_gpu
def test_a_replica_sees_only_the_gpus_that_it_holds():
    for count in (0, 1):
        with teacher_of(lambda b: {"y": [torch.cuda.device_count()]}, num_gpus=count) as teacher:
            assert teacher({"n": [1]})["y"] == [count]


@needs_gpu
def test_draws_on_a_gpu_repeat_and_leave_the_trainers_alone():
    teacher = teacher_of(lambda b: {"y": torch.rand(b.num_rows, device="cuda")}, num_gpus=1)
    feed, before = numbers(99).distill(teacher), torch.cuda.get_rng_state()
    assert len(set(read(feed)["y"])) == 99 and torch.equal(torch.cuda.get_rng_state(), before)
    assert epochs(feed.batch(9), num_workers=1) == epochs(feed.batch(9))
