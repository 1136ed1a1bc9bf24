"""`with_feeds` in one process. `test_two_processes.py` has what needs several."""

import json
from itertools import chain

import datasets
import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback

import raydata_feed as rf
from tests.huggingface import tiny

FeedTrainer = rf.huggingface.with_feeds(Trainer)
SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}


def trained(folder, data, model=None, resume=None, callbacks=None, **options):
    args = tiny.arguments(folder, **SPLIT | options)
    model = model or tiny.Regression()
    trainer = FeedTrainer(model, args, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def test_a_feed_trains_as_a_data_set_does_and_a_data_set_as_before(tmp_path):
    feed = tiny.points(16)
    dataset = datasets.Dataset.from_dict(dict(feed.batch(16).batch_at(0)))
    options = {"num_train_epochs": 2.5, "train_sampling_strategy": "sequential"}
    plain = Trainer(tiny.Regression(), tiny.arguments(tmp_path, **SPLIT | options), None, dataset)
    plain.train()
    for data in (feed, feed.batch(2), dataset):
        trainer = trained(tmp_path, data, **options)
        assert trainer.model.seen == plain.model.seen and trainer.state.max_steps == 8
        assert len(trainer.get_train_dataloader()) == 8
        tiny.assert_same_weights(trainer.model, plain.model)
        assert trainer.evaluate(data)["eval_loss"] == pytest.approx(
            plain.evaluate(dataset)["eval_loss"], rel=1e-4
        )


def test_a_feed_is_shuffled_as_a_data_set_would_be(tmp_path, caplog):
    def order(feed, **options):
        passes = trained(tmp_path, feed, max_steps=4, **options).model.seen
        return [row for rows in passes for row in rows]

    def epochs(feed):
        loader = feed.batch(12).loader(0)
        return [row for _ in range(2) for batch in loader for row in batch["n"].tolist()]

    feed = tiny.points(12)
    assert order(feed) == order(feed.batch(2)) == epochs(feed.shuffle(42)) != epochs(feed)
    assert order(feed, data_seed=0) == epochs(feed.shuffle(0))
    assert order(feed.shuffle(7), data_seed=0) == epochs(feed.shuffle(7))
    halves = [feed.subset(range(6)).shuffle(7), feed.subset(range(6, 12))]
    assert order(mixed := rf.mix(halves, [1, 1])) == epochs(mixed.shuffle(42))
    assert "does not shuffle" not in caplog.text
    stream = rf.from_generator(lambda: ({"x": [0.0] * 3, "n": n, "label": 0.0} for n in range(12)))
    assert order(stream) == epochs(feed) and "does not shuffle" in caplog.text


FEEDS = {
    "rows": (lambda feed: feed, {"num_train_epochs": 3}),
    "no len": (lambda feed: feed.filter(lambda row: row["n"] != 4), {"max_steps": 7}),
    "budget": (lambda feed: feed.batch(budget=24, weight="n"), {"num_train_epochs": 4}),
    "by epoch": (lambda feed: feed.filter(bool), {"max_steps": 8, "save_strategy": "epoch"}),
}


@pytest.mark.parametrize("kind", FEEDS)
def test_a_run_resumes_from_each_checkpoint_with_the_same_rows_and_dropout(tmp_path, kind):
    change, options = FEEDS[kind]
    feed = change(tiny.points(13).shuffle(seed=1))
    options = {"save_strategy": "steps", "save_steps": 1} | options
    passes = {}

    class Note(TrainerCallback):
        def on_step_end(self, args, state, control, model, **others):
            passes[state.global_step] = len(model.seen)

    whole = trained(tmp_path / "whole", feed, tiny.Regression(0.3), callbacks=[Note], **options)
    loader = (feed if kind == "budget" else feed.batch(1)).loader(0)
    epochs = [[int(n) for batch in loader for n in batch["n"]] for _ in range(4)]
    rows = [n for each in whole.model.seen for n in each]
    assert rows == [n for epoch in epochs for n in epoch][: len(rows)] and len(rows) > 26
    assert whole.state.global_step == whole.state.max_steps
    if "num_train_epochs" in options:
        assert len(rows) == 13 * options["num_train_epochs"] == 13 * whole.state.epoch
    checkpoints = list((tmp_path / "whole").glob("checkpoint-*"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        step = int(checkpoint.name.rpartition("-")[2])
        again = trained(tmp_path / "again", feed, tiny.Regression(0.3), checkpoint, **options)
        assert again.model.seen == whole.model.seen[passes[step] :]
        tiny.assert_same_weights(again.model, whole.model, atol=0)


def test_a_collators_draws_are_the_same_after_a_resume_and_in_an_epoch_cut_short(tmp_path):
    class Cut(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_epoch_stop = state.global_step == 2

    def noisy(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"x": batch["x"] + torch.randn(len(rows), 3)}

    def train(resume):
        args = tiny.arguments(tmp_path, save_strategy="epoch", **SPLIT)
        trainer = FeedTrainer(tiny.Regression(), args, noisy, tiny.points(19), callbacks=[Cut])
        trainer.train(resume)
        return trainer.model

    whole, again = train(None), train(str(tmp_path / "checkpoint-2"))
    assert again.seen == whole.seen[6:] and len(again.seen) == 20
    tiny.assert_same_weights(again, whole, atol=0)


def test_a_checkpoint_in_the_middle_of_a_step_has_the_position_before_it(tmp_path):
    class Signal(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **others):
            if state.global_step == 1:
                whole._save_checkpoint(whole.model, None)

    feed = tiny.points(13).shuffle()
    args = tiny.arguments(tmp_path, **SPLIT)
    whole = FeedTrainer(tiny.Regression(), args, None, feed, callbacks=[Signal])
    whole.train()
    again = trained(tmp_path, feed, resume=tmp_path / "checkpoint-1")
    assert again.model.seen == whole.model.seen[3:]


def test_a_checkpoint_that_does_not_fit_is_refused_with_a_way_on(tmp_path):
    feed, checkpoint = tiny.points(13).shuffle(), tmp_path / "checkpoint-4"
    whole = trained(tmp_path, feed, save_strategy="steps", save_steps=4)
    with pytest.raises(rf.StateError, match=r"(?s)size=9.*was size=6.*times the processes"):
        trained(tmp_path, feed, resume=checkpoint, per_device_train_batch_size=3)
    again = trained(tmp_path, feed, resume=checkpoint, ignore_data_skip=True)
    assert again.model.seen[0] == whole.model.seen[7]
    larger = tiny.arguments(tmp_path / "larger", **SPLIT | {"per_device_train_batch_size": 3})
    steered = FeedTrainer(tiny.Regression(), larger, None, feed)
    steered.allow_changes = True
    steered.train(str(checkpoint))
    rows, rest = [*chain(*steered.model.seen)], [*chain(*whole.model.seen[10:])]
    assert len(steered.model.seen[0]) == 3 and rows[: len(rest)] == rest[: len(rows)]

    columns = dict(tiny.points(13).batch(13).batch_at(0))
    other = rf.from_arrays(columns | {"unused": ["tent"] * 13}).shuffle()
    trainer = FeedTrainer(tiny.Regression(), tiny.arguments(tmp_path, **SPLIT), None, other)
    with pytest.raises(rf.StateError, match="same_feed"):
        trainer.train(str(checkpoint))
    trainer.same_feed = True
    trainer.train(str(checkpoint))
    assert trainer.model.seen == whole.model.seen[10:]
    assert trainer.feed_loader.stats(show=False)["steps"] == 5

    state = json.loads((checkpoint / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["raydata_feed"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    with pytest.raises(rf.StateError, match="run with no feed"):
        trained(tmp_path, feed, resume=checkpoint)


@pytest.mark.parametrize("is_named", [False, True])
def test_evaluation_keeps_its_loaders_and_changes_no_batch(tmp_path, monkeypatch, is_named):
    def count(prediction, compute_result):
        counted.append((len(prediction.label_ids), compute_result))
        return {"done": compute_result}

    counted, feed = [], tiny.points(13).shuffle()
    options = {"eval_strategy": "epoch", "batch_eval_metrics": True, "num_train_epochs": 2}
    args = tiny.arguments(tmp_path, **SPLIT | options)
    held_out = tiny.points(11).filter(bool)
    held_out = {"a": held_out, "b": tiny.points(3)} if is_named else held_out
    made, make = [], rf.Feed.loader
    monkeypatch.setattr(rf.Feed, "loader", lambda *a, **k: made.append(make(*a, **k)) or made[-1])
    trainer = FeedTrainer(tiny.Regression(), args, None, feed, held_out, compute_metrics=count)
    trainer.train()
    assert counted == [(8, False), (3, True), *[(3, True)] * is_named] * 2
    name = "eval_b_loss" if is_named else "eval_loss"
    assert [log["epoch"] for log in trainer.state.log_history if name in log] == [1, 2]
    assert len(made) == 2 + is_named
    for loader in made:
        with pytest.raises(rf.ReaderError, match="closed"):
            list(loader)
    assert trainer.model.seen == trained(tmp_path, feed, num_train_epochs=2).model.seen


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_teachers_fields_reach_compute_loss_beside_the_tokens(tmp_path, is_packed):
    def load():
        def score(batch):
            ids = batch["input_ids"]
            return {"logits": rf.Ragged(torch.eye(32)[ids.values], ids.offsets)}

        return score

    class Student(FeedTrainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, **others):
            ids, logits = inputs["input_ids"], inputs["logits_ids"]
            liked = (logits if is_packed else logits.pad()[0])[..., 0]
            assert torch.equal(liked.long(), ids) and "text" not in inputs
            own = {name: value for name, value in inputs.items() if "logits" not in name}
            return rf.losses.topk_kl_loss(model(**own).logits, inputs, "logits")

    outputs = {"logits": rf.TopK(2)}
    teacher = rf.Teacher(load, ["input_ids"], version=1, outputs=outputs, framework="torch")
    feed = rf.from_arrays({"input_ids": tiny.documents(9), "text": ["a"] * 9}).distill(teacher)
    feed = feed.pack("input_ids", 16) if is_packed else feed
    args = tiny.arguments(tmp_path, max_steps=2, **SPLIT)
    student = Student(tiny.llama(), args, None, feed, processing_class=tiny.tokenizer())
    assert student.train().training_loss > 0


def test_wrong_uses_are_refused(tmp_path):
    with pytest.raises(rf.ArgumentError, match="takes the class Trainer"):
        rf.huggingface.with_feeds(dict)
    with pytest.raises(rf.ArgumentError, match="pass the feed"):
        trained(tmp_path, tiny.points(4).batch(2).loader(0))
    with pytest.raises(rf.ArgumentError, match="set max_steps"):
        trained(tmp_path, tiny.points(4).filter(bool))
    with pytest.raises(rf.SchemaError, match="takes none of the feed's fields"):
        trained(tmp_path, tiny.points(4).select("unused"))
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=32, n_layer=1))
    with pytest.raises(rf.ArgumentError, match="takes position_ids"):
        trained(tmp_path, rf.from_arrays({"ids": tiny.documents(4)}).pack("ids", 16), bloom)
