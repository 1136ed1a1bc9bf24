"""`from_huggingface` for an `IterableDataset`."""

import io
import itertools
import json

import datasets
import pytest
from datasets import ClassLabel, Dataset, Features, Image, IterableDataset, List, Value
from datasets.distributed import split_dataset_by_node
from PIL.Image import open as open_image

import raydata_feed as rf
from tests.promises import check_promises, epochs
from tests.sources.hugging_face import jpeg, offline, rows, samples, tokenized  # noqa: F401


def generate(shards):
    for shard in shards:
        yield from ({"n": 10 * shard + n, "ids": [n] * n} for n in range(3 + shard))


def generated(features=None, shards=(0, 1, 2)):
    return IterableDataset.from_generator(generate, features, {"shards": list(shards)})


@pytest.fixture
def streamed(tmp_path):
    for shard in range(3):
        lines = (f"{json.dumps(row)}\n" for row in generate([shard]))
        (tmp_path / f"{shard}.jsonl").write_text("".join(lines))
    return datasets.load_dataset(
        "json", data_files=f"{tmp_path}/*.jsonl", split="train", streaming=True
    )


def summed(batch):
    return {"n": list(itertools.accumulate(batch["n"]))}


STEPS = {
    "none": (lambda d: d, 3),
    "map": (lambda d: d.map(lambda row: {"twice": 2 * row["n"]}), 3),
    "filter": (lambda d: d.filter(lambda row: row["n"] % 2), 3),
    "columns": (lambda d: d.rename_column("n", "m").select_columns("m"), 3),
    "joined": (lambda d: datasets.concatenate_datasets([d, d]), 6),
    "map with indices": (lambda d: d.map(lambda row, at: {"at": at}, with_indices=True), 1),
    "batched map": (lambda d: d.map(summed, batched=True, batch_size=5), 1),
    "shuffle": (lambda d: d.shuffle(seed=1, buffer_size=4), 1),
    "take and skip": (lambda d: d.skip(2).take(7), 1),
    "interleave": (lambda d: datasets.interleave_datasets([d, d.skip(5)], [0.7, 0.3], seed=2), 1),
}


@pytest.mark.parametrize("step", STEPS)
def test_the_rows_are_those_of_a_loop_over_it(step, streamed):
    change, shards = STEPS[step]
    typed = generated(Features({"n": Value("int32"), "ids": List(Value("int8"))}))
    for dataset in map(change, (streamed, generated(), typed)):
        ((*_, got),) = epochs(rf.from_huggingface(dataset).batch(99))
        assert len({row.pop("id") >> 40 for row in got}) == shards
        assert got == list(dataset)


@pytest.mark.parametrize(("step", "readers"), [("filter", (1,)), ("shuffle", ())])
def test_it_keeps_the_promises(step, readers, streamed):
    dataset = STEPS[step][0](streamed)
    feed = rf.from_huggingface(dataset).shuffle(1).batch(4)
    check_promises(feed, readers, rows=len(list(dataset)))


def test_two_passes_at_once_do_not_disturb_each_other():
    source = rf.from_huggingface(generated().take(11))._recipe.source
    pairs = list(zip(source.open(0), source.open(0), strict=True))
    assert pairs == [(row, row) for row in generated().take(11)]


def test_images_are_their_stored_bytes_unless_a_function_changes_them(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(1))
    features = Features({"n": ClassLabel(names=["a", "b"]), "image": Image()})
    dataset = Dataset.from_dict({"n": [0, 1], "image": [jpeg(0), f"{tmp_path}/a.jpg"]}, features)
    stream = dataset.to_iterable_dataset(2)
    for each in (
        stream,
        stream.with_format("torch"),
        stream.rename_column("n", "m").rename_column("m", "n"),
        stream.filter(lambda row: row["image"].size == (6, 4)),
        stream.map(lambda row: {"width": row["image"].width}),
    ):
        assert [row["image"] for row in rows(rf.from_huggingface(each))] == [jpeg(0), jpeg(1)]
    assert rf.from_huggingface(stream).label_names == ["a", "b"]

    def blacken(row):
        row["image"].paste((0, 0, 0), (0, 0, 6, 4))
        return row

    for row in rows(rf.from_huggingface(stream.map(blacken))):
        assert open_image(io.BytesIO(row["image"])).getbbox() is None


def test_chats_and_nulls_reach_a_function():
    given = [{"n": 0, "chat": [{"role": "user", "content": None}]}, {"n": 1, "chat": None}]
    stream = Dataset.from_list(given).to_iterable_dataset()
    for each in (stream, stream.map(lambda row: row), stream.filter(lambda row: True)):
        feed = rf.from_huggingface(each)
        assert feed.schema["chat"] == rf.json() and samples(feed) == given


def test_what_would_differ_between_ranks_or_runs_is_refused():
    started = generated()
    started.set_epoch(1)
    for dataset, advice in (
        (generated().shuffle(), "pass seed=0"),
        (datasets.interleave_datasets([generated(), generated()], [0.5, 0.5]), "pass seed=0"),
        (split_dataset_by_node(generated(), 0, 2), "leave out split_dataset_by_node"),
        (started, "at its start"),
        (datasets.IterableDatasetDict(valid=generated()), r"dataset\['valid'\]"),
    ):
        with pytest.raises(rf.ArgumentError, match=advice):
            rf.from_huggingface(dataset)


def test_state_of_other_steps_or_data_is_refused():
    def loader(dataset):
        return rf.from_huggingface(dataset).batch(2).loader(0)

    for make in (
        lambda n: generated().shuffle(seed=n),
        lambda n: generated().take(5 + n),
        lambda n: generated(shards=[n, 5]),
        lambda n: generated().filter(lambda row: row["n"] > n),
        lambda n: tokenized().shuffle(n).to_iterable_dataset(2),
    ):
        state = loader(make(0)).state_dict()
        loader(make(0)).load_state_dict(state)
        with pytest.raises(rf.StateError):
            loader(make(1)).load_state_dict(state)


def test_an_error_names_its_row():
    def check(row):
        return 1 // (row["n"] - 12)

    with pytest.raises(ZeroDivisionError, match="on row 2 of shard 1"):
        typed = generated(Features({"n": Value("int32"), "ids": List(Value("int8"))}))
        rows(rf.from_huggingface(typed.filter(lambda row: check(row) < 9)))
