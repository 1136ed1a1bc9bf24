"""One launch of two processes, whose results are compared with those of this one."""

import json
import os
import subprocess
import sys

import pytest
import torch

import raydata_feed as rf
from tests.huggingface import runs, tiny
from tests.test_trainers import ON_LOOPBACK, TRAINERS, torchrun


def test_trainers_and_accelerate_end_as_on_one_process(tmp_path, monkeypatch, same_cluster):
    """The launch ends with the SFT example, which kills itself in its second epoch."""
    two, chats, model = tmp_path / "two", tmp_path / "chats.jsonl", tmp_path / "model"
    chats.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in tiny.chats(50)))
    tiny.llama().save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    options = [f"--model={model}", "--length=48", "--steps=9", "--save-every=2", "--readers=0"]
    options += ["--learning-rate=0.01", str(chats)]

    paths = os.pathsep.join(map(str, [TRAINERS.parents[1], TRAINERS]))
    environment = same_cluster | ON_LOOPBACK | {"PYTHONPATH": paths, "ACCELERATE_USE_CPU": "true"}
    command = [sys.executable, *torchrun(2, runs.__file__, two, *options)]
    killed = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert "SIGKILL" in killed.stderr and (two / "sft").exists(), killed.stderr
    first, second = (torch.load(two / f"rank{rank}.pt", weights_only=False) for rank in (0, 1))

    for run in runs.RUNS:
        whole = runs.outcome(run, tmp_path / "whole", 12, 1)
        resumed = runs.outcome(run, tmp_path / "resumed", 4, 3, resume=two)
        for outcome in (first[run.__name__], second[run.__name__], resumed):
            torch.testing.assert_close(outcome, whole, atol=1e-4, rtol=1e-4)

    (teachers, own), (others, other) = first["teacher"], second["teacher"]
    assert teachers == others and len(teachers - {own, other}) == len(teachers) == 1
    steps = [batch["n"].tolist() for batch in tiny.points(6).shuffle(42).batch(4).loader(0)]
    assert first["tensor parallel"] == second["tensor parallel"] == (steps, 6)

    steps = first["DataLoader"]
    epochs = [[row for step in steps[at : at + 3] for row in step] for at in (0, 3)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(11)) and epochs[0] != epochs[1]
    assert steps == second["DataLoader"] and len(steps) == 6
    assert runs.with_a_prepared_dataloader(two / "DataLoader", 4) == steps[1:]

    monkeypatch.syspath_prepend(TRAINERS)
    import accelerate_loop
    import sft

    tiny.assert_same_weights(
        *(accelerate_loop.main([str(at / "accelerate"), "--readers=0"]) for at in (two, tmp_path))
    )

    state = json.loads((two / "sft/checkpoint-4/trainer_state.json").read_text())
    position = state["stateful_callbacks"]["raydata_feed"]
    assert (position["epoch"], position["step"]) == (1, 1)
    resumed, whole = (sft.main([*options, str(at / "sft")]) for at in (two, tmp_path))
    assert resumed.feed_loader.stats(show=False)["steps"] == 5
    tiny.assert_same_weights(resumed.model, whole.model, atol=1e-4)
    assert (whole.model.lm_head.weight - tiny.llama().lm_head.weight).abs().max() > 1e-2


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
