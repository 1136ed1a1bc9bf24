"""One launch of two processes, whose results are compared with those of this one."""

import os

import pytest
import torch

import raydata_feed as rf
from tests.huggingface import runs, tiny
from tests.processes import run_python
from tests.test_trainers import ON_LOOPBACK, TRAINERS, torchrun


def test_trainers_and_accelerate_end_as_on_one_process(tmp_path, monkeypatch, same_cluster):
    two = tmp_path / "two"
    paths = os.pathsep.join(map(str, [TRAINERS.parents[1], TRAINERS]))
    environment = same_cluster | ON_LOOPBACK | {"PYTHONPATH": paths, "ACCELERATE_USE_CPU": "true"}
    run_python(*torchrun(2, runs.__file__, two), env=environment)
    first, second = (torch.load(two / f"rank{rank}.pt", weights_only=False) for rank in (0, 1))

    for run in runs.RUNS:
        whole = runs.outcome(run, tmp_path / "whole", 12, 1)
        resumed = runs.outcome(run, tmp_path / "resumed", 4, 3, resume=two)
        for outcome in (first[run.__name__], second[run.__name__], resumed):
            torch.testing.assert_close(outcome, whole, atol=1e-4, rtol=1e-4)

    (teachers, own), (others, other) = first["teacher"], second["teacher"]
    assert teachers == others and len(teachers - {own, other}) == len(teachers) == 1
    assert first["tensor parallel"] == second["tensor parallel"] == ([[0, 1, 2, 3], [4, 5]], 6)

    monkeypatch.syspath_prepend(TRAINERS)
    from accelerate_loop import main

    ends = [main([str(folder / "accelerate"), "--readers=0"]) for folder in (two, tmp_path)]
    tiny.assert_same_weights(*ends)


def test_accelerate_saves_a_prepared_loaders_position_and_skips_no_batch(tmp_path):
    from accelerate import Accelerator, skip_first_batches

    feed, accelerator = tiny.points(8).shuffle().batch(2), Accelerator(cpu=True)
    accelerator.save_state(tmp_path / "without")
    loader = feed.loader(0)
    assert accelerator.prepare(loader) is loader and accelerator.prepare(loader) is loader
    next(iter(loader))
    accelerator.save_state(tmp_path / "with")
    assert len(list((tmp_path / "with").glob("raydata_feed*"))) == 1
    assert next(iter(loader)).epoch == 1
    accelerator.load_state(tmp_path / "with")
    assert [(batch.epoch, batch.step) for batch in loader] == [(0, 1), (0, 2), (0, 3)]
    with pytest.raises(rf.StateError, match="has no position"):
        accelerator.load_state(tmp_path / "without")
    for skip in (skip_first_batches, accelerator.skip_first_batches):
        with pytest.raises(rf.ArgumentError, match="resumes by itself"):
            skip(loader, 1)
    assert not hasattr(loader, "dataset")
