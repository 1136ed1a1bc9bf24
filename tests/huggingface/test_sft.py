"""`SFTTrainer` makes the same tokens and labels of a feed as of a data set, and its example."""

import json
import re
import subprocess
import sys

import datasets
import pytest
import torch
from trl import DPOTrainer, SFTConfig, SFTTrainer

import raydata_feed as rf
from tests.huggingface import tiny
from tests.test_trainers import TRAINERS, torchrun

FeedTrainer = rf.huggingface.with_feeds(SFTTrainer)
CHATS = tiny.chats(6)
ASKED, ANSWERED = ([chat[turn]["content"] for chat in CHATS] for turn in (0, 1))
IDS = tiny.documents(6)
MASKED = {"input_ids": IDS, "completion_mask": [[0] + [1] * (len(ids) - 1) for ids in IDS]}
SHARED = [[{"from": turn["role"], "value": turn["content"]} for turn in chat] for chat in CHATS]

KINDS = {
    "text": ({"text": ASKED}, {"max_length": 5}),
    "formatted": ({"question": ASKED}, {"formatting_func": lambda row: "user " + row["question"]}),
    "completion": ({"prompt": [f"{text} " for text in ASKED], "completion": ANSWERED}, {}),
    "chat": ({"messages": CHATS}, {"assistant_only_loss": True}),
    "ShareGPT": ({"conversations": SHARED}, {}),
    "chat completion": (
        {"prompt": [c[:1] for c in CHATS], "completion": [c[1:] for c in CHATS]},
        {},
    ),
    "tokens": (MASKED, {"completion_only_loss": True, "padding_free": True, "max_length": None}),
    "unprepared": ({"input_ids": IDS}, {"dataset_kwargs": {"skip_prepare_dataset": True}}),
    "packed chat": ({"messages": CHATS}, {"assistant_only_loss": True, "packing": True}),
    "packed tokens": (MASKED, {"completion_only_loss": True, "packing": True, "max_length": 7}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_on_a_feed_is_the_step_on_a_data_set(tmp_path, kind):
    columns, options = KINDS[kind]
    options = {"max_length": 48, "max_steps": 1, "per_device_eval_batch_size": 8} | options
    rest = {"formatting_func": options.pop("formatting_func", None)}
    dataset, results = datasets.Dataset.from_dict(columns), []
    for data in (dataset, rf.from_huggingface(dataset)):
        args = tiny.arguments(tmp_path, SFTConfig, **options)
        trainer = FeedTrainer(tiny.llama(), args, None, data, data, tiny.tokenizer(), **rest)
        trainer.train()
        losses = trainer.evaluate()["eval_loss"], trainer.evaluate(data)["eval_loss"]
        results.append((trainer.model.state_dict(), losses))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_what_it_cannot_train_on_is_refused(tmp_path):
    with pytest.raises(rf.ArgumentError, match="takes the class"):
        rf.huggingface.with_feeds(DPOTrainer)
    args, feed = tiny.arguments(tmp_path, SFTConfig), rf.from_arrays({"question": ASKED})
    with pytest.raises(rf.SchemaError, match="set dataset_text_field"):
        FeedTrainer(tiny.llama(), args, None, feed, None, tiny.tokenizer()).train()


def test_the_example_is_killed_on_two_processes_and_resumes_on_one(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TRAINERS)
    from sft import main

    chats, model = tmp_path / "chats.jsonl", tmp_path / "model"
    chats.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in tiny.chats(50)))
    tiny.llama().save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    options = f"--model={model} --length=48 --steps=9 --save-every=2 --readers=0".split()
    options += ["--learning-rate=0.01", str(chats)]

    command = torchrun(2, "sft.py", *options, tmp_path / "broken", "--crash-at=5")
    killed = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=240)
    assert re.search("SIGKILL", killed.stderr), killed.stderr
    state = json.loads((tmp_path / "broken/checkpoint-4/trainer_state.json").read_text())
    position = state["stateful_callbacks"]["raydata_feed"]
    assert (position["epoch"], position["step"]) == (1, 1)

    resumed, whole = (main([*options, str(tmp_path / name)]) for name in ("broken", "whole"))
    assert resumed.feed_loader.stats(show=False)["steps"] == 5
    tiny.assert_same_weights(resumed.model, whole.model, atol=1e-4)
    assert (whole.model.lm_head.weight - tiny.llama().lm_head.weight).abs().max() > 1e-2
