"""`SFTTrainer` makes the same tokens and labels of a feed as of a data set."""

import datasets
import pytest
import torch
from trl import DPOTrainer, SFTConfig, SFTTrainer

import raydata_feed as rf
from tests.huggingface import tiny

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


@pytest.mark.parametrize("packing", [False, True])
def test_a_teachers_fields_are_cut_and_packed_with_the_tokens(tmp_path, packing):
    class Student(SFTTrainer):
        def compute_loss(self, model, inputs, **others):
            echo = inputs.pop("echo")
            assert torch.equal(echo if packing else echo.pad()[0], inputs["input_ids"])
            widths.append(inputs["input_ids"].shape[1])
            return super().compute_loss(model, inputs, **others)

    teacher = rf.Teacher(lambda: lambda rows: {"echo": rows["input_ids"]}, ["input_ids"], version=1)
    feed, widths = rf.from_arrays({"input_ids": IDS}).distill(teacher), []
    args = tiny.arguments(tmp_path, SFTConfig, max_steps=1, max_length=5, packing=packing)
    rf.huggingface.with_feeds(Student)(
        tiny.llama(), args, None, feed, None, tiny.tokenizer()
    ).train()
    assert widths == [5]


def test_what_it_cannot_train_on_is_refused(tmp_path):
    with pytest.raises(rf.ArgumentError, match="takes the class"):
        rf.huggingface.with_feeds(DPOTrainer)
    args, feed = tiny.arguments(tmp_path, SFTConfig), rf.from_arrays({"question": ASKED})
    with pytest.raises(rf.SchemaError, match="set dataset_text_field"):
        FeedTrainer(tiny.llama(), args, None, feed, None, tiny.tokenizer()).train()
