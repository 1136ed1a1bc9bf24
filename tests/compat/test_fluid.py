"""`DataFeeder`, the RecordIO writer and the reader decorators."""

import os
import random
import signal
import threading
from itertools import count, islice

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.compat import fluid, reader
from raydata_feed.compat.recordio_writer import (
    Compressor,
    convert_reader_to_recordio_file,
    convert_reader_to_recordio_files,
    create_recordio_writer,
)
from tests.files import GOLDEN
from tests.processes import is_running, wait_until


def feeder_of(*declarations, place=None):
    variables = [fluid.data(f"v{n}", *declared) for n, declared in enumerate(declarations)]
    return fluid.DataFeeder(variables, place or fluid.CPUPlace())


def numbered(batches):
    """A reader of batches of two samples, and its feeder."""
    samples = lambda: ((n, [n] * (n % 3)) for n in range(2 * batches))  # noqa: E731
    return reader.batch(samples, 2), feeder_of(([-1, 1], "int64"), ([-1, 1], "int32", 1))


def numbers_in(path):
    records = map(recordio.decode_tensors, recordio.read_records(path))
    return [int(tensors[0][0][0, 0]) // 2 for tensors in records]


@pytest.mark.parametrize("declare", [fluid.data, fluid.layers.data])
@pytest.mark.parametrize("batch_axis", [[], [-1], [None]])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_samples_take_the_declared_shape_and_dtype(declare, batch_axis, rows):
    declare("image", [*batch_axis, 1, 28, 28], dtype="float32")
    label = declare("label", [*batch_axis, 1], dtype=np.int64)
    fed = fluid.DataFeeder(["image", label], fluid.CPUPlace()).feed([([0.1] * 784, 7)] * rows)
    image, labels = np.full((rows, 1, 28, 28), 0.1, "f4"), np.full((rows, 1), 7)
    np.testing.assert_array_equal(np.array(fed["image"]), image, strict=True)
    np.testing.assert_array_equal(np.array(fed["label"]), labels, strict=True)


def test_levels_are_flattened_and_counted():
    (tensor,) = feeder_of(([-1, 1], "int64", 2)).feed([([[1, 2], [3]],), ([[4]],)]).values()
    assert np.array(tensor).tolist() == [[1], [2], [3], [4]] and tensor.shape() == [4, 1]
    assert tensor.recursive_sequence_lengths() == [[2, 1], [2, 1, 1]]
    assert tensor.lod() == [[0, 2, 3], [0, 2, 3, 4]]


@pytest.mark.parametrize(
    ("declared", "value", "named"),
    [
        (([-1, 3], "float32"), [1.0, 2.0], r"shape \[-1, 3\], which 1 value.* \[2\] do not fit"),
        (([-1, 2, 2], "float32"), [1.0] * 5, "do not fit"),
        (([-1, 2, 2], "float32"), [1.0] * 8, "do not fit"),
        (([-1], "int64", 1), [[1, 2]], "do not fit"),
        (([-1, 1], "int64"), 1.5, "cannot hold 1.5"),
        (([-1, 1], "uint8"), -1, "cannot hold -1"),
        (([-1, 1], "bool"), 2, "cannot hold 2"),
        (([-1, 1], "float16"), 1e6, "cannot hold 1000000"),
        (([-1, 1], "float64"), 2**53 + 1, "cannot hold"),
        (([-1, 1], "int64"), float("nan"), "cannot hold nan"),
        (([-1, 1], "int64"), None, "takes numbers"),
        (([-1, 1], "int64", 1), 3, "lod_level"),
    ],
)
def test_no_shape_goes_unchecked_and_no_cast_loses_a_value(declared, value, named):
    with pytest.raises(ValueError, match=named):
        feeder_of(declared).feed([(value,)])


def test_wrong_variables_and_field_counts():
    with pytest.raises(TypeError, match="variables or names"):
        fluid.DataFeeder([3], fluid.CPUPlace())
    with pytest.raises(ValueError, match="no variable is named 'unheard'"):
        fluid.DataFeeder(["unheard"], fluid.CPUPlace())
    with pytest.raises(AssertionError, match="sample 1 has 2 field"):
        feeder_of(([-1], "int64")).feed([(1,), (1, 2)])


def test_several_devices_are_checked_at_once_and_can_keep_the_tail(monkeypatch):
    batches, feeder = numbered(5)
    with pytest.raises(ValueError, match=r"each of 2 device.*got 5"):
        feeder.feed_parallel(batches(), 2)
    monkeypatch.setenv("CPU_NUM", "5")
    assert np.array(next(feeder.feed_parallel(batches()))["v0"]).tolist() == [[0], [1]]
    assert feeder.place == fluid.CPUPlace()
    assert list(map(len, feeder.decorate_reader(batches, True, 2)())) == [2, 2]
    assert list(map(len, feeder.decorate_reader(batches, True, 2, drop_last=False)())) == [2, 2, 1]
    assert [list(fed) for fed in feeder.decorate_reader(batches, False)()] == [["v0", "v1"]] * 5


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(rf.ResourceError, match=r"CUDAPlace\(99\)"):
        feeder_of(([-1], "int64"), place=fluid.CUDAPlace(99)).feed([(1,)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_cuda_place_gives_tensors_on_the_gpu():
    (tensor,) = feeder_of(([-1], "int64"), place=fluid.CUDAPlace(0)).feed([(1,), (2,)]).values()
    assert tensor.values.is_cuda and np.array(tensor).tolist() == [1, 2]


def test_the_writer_gives_paddles_bytes(tmp_path):
    golden = GOLDEN / "paddle" / "lod_none.recordio"
    with create_recordio_writer(tmp_path / "a", Compressor.NoCompress) as writer:
        for record in recordio.read_records(golden):
            for array, lod in recordio.decode_tensors(record):
                writer.append_tensor(fluid.LoDTensor(array, lod))
                array.fill(0)  # As a caller may, once it has handed the tensor over.
            writer.complete_append_tensor()
    assert (tmp_path / "a").read_bytes() == golden.read_bytes()


def test_one_file_has_a_record_for_each_batch_and_is_a_source(tmp_path):
    path = tmp_path / "a.recordio"
    assert convert_reader_to_recordio_file(path, *numbered(4), feed_order=["v1", "v0"]) == 4
    batch = rf.read_recordio(path, names=["ids", "n"]).batch(8).batch_at(0)
    assert batch["ids"].to_list() == [[[n]] * (n % 3) for n in range(8)]
    assert batch["n"].ravel().tolist() == list(range(8))


@pytest.mark.parametrize(
    ("batches", "per_file"), [(12, 3), (13, 3), (2, 3), (3, 3), (0, 3), (40, 1)]
)
def test_files_hold_their_count_of_batches_and_the_tail(tmp_path, batches, per_file):
    assert convert_reader_to_recordio_files(tmp_path / "p", per_file, *numbered(batches)) == batches
    expected = {
        f"p-{number:05d}": list(range(start, min(start + per_file, batches)))
        for number, start in enumerate(range(0, batches, per_file))
    }
    assert {path.name: numbers_in(path) for path in tmp_path.iterdir()} == expected


def test_the_later_spelling_and_files_of_an_earlier_run(tmp_path):
    def convert(batches):
        creator, feeder = numbered(batches)
        convert_reader_to_recordio_files(
            filename=tmp_path / "a.recordio",
            batch_per_file=2,
            reader_creator=creator,
            feeder=feeder,
        )

    convert(4)
    assert sorted(os.listdir(tmp_path)) == ["a-00000.recordio", "a-00001.recordio"]
    with pytest.warns(rf.FeedWarning, match=r"a-00001\.recordio is of an earlier"):
        convert(2)
    assert [path.name for path in tmp_path.glob("a*")] == ["a-00000.recordio"]
    assert [numbers_in(path) for path in tmp_path.glob(".a-00001*")] == [[2, 3]]


def test_a_run_that_fails_or_is_empty_leaves_the_earlier_files(tmp_path):
    batches, feeder = numbered(6)
    convert_reader_to_recordio_files(tmp_path / "p", 2, batches, feeder)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def failing():
        yield from islice(batches(), 1, None)
        raise KeyError("the reader")

    with pytest.raises(KeyError):
        convert_reader_to_recordio_files(tmp_path / "p", 2, failing, feeder)
    with pytest.raises(FileExistsError, match="gave no batch"):
        convert_reader_to_recordio_files(tmp_path / "p", 2, list, feeder)
    with pytest.raises(FileExistsError, match="gave no batch"):
        convert_reader_to_recordio_file(tmp_path / "p-00001", list, feeder)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_files_are_encoded_side_by_side(tmp_path, monkeypatch):
    both, close = threading.Barrier(2, timeout=60), recordio.Writer.close
    monkeypatch.setattr(recordio.Writer, "close", lambda self: (both.wait(), close(self)))
    convert_reader_to_recordio_files(tmp_path / "p", 3, *numbered(6))
    assert numbers_in(tmp_path / "p-00001") == [3, 4, 5]


def test_a_file_is_written_as_it_fills_and_an_exception_leaves_no_part(tmp_path):
    batches, feeder = numbered(10_000)

    def failing():
        yield from islice(batches(), 1900)
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".p-00001*")))
        raise KeyError("the reader")

    with pytest.raises(KeyError, match="the reader"):
        convert_reader_to_recordio_files(tmp_path / "p", 1000, failing, feeder, max_num_records=9)
    assert os.listdir(tmp_path) == ["p-00000"] and len(numbers_in(tmp_path / "p-00000")) == 1000


@pytest.mark.parametrize(
    ("is_completed", "named"), [(True, "Fluid has only"), (False, "lacks its")]
)
def test_a_bad_or_unfinished_record_leaves_no_file(tmp_path, is_completed, named):
    with pytest.raises(ValueError, match=named), create_recordio_writer(tmp_path / "a") as writer:
        writer.append_tensor(np.array(["text"]))
        if is_completed:
            writer.complete_append_tensor()
    assert not os.listdir(tmp_path)


def test_batch():
    assert list(reader.batch(lambda: range(5), 2)()) == [[0, 1], [2, 3], [4]]
    assert list(reader.batch(lambda: range(5), 4 / 2, drop_last=True)()) == [[0, 1], [2, 3]]
    for wrong in [(lambda: (), 0), (iter(()), 2)]:
        with pytest.raises(ValueError, match=r"at least 1|parentheses"):
            reader.batch(*wrong)


def test_shuffle_stays_within_stretches_and_takes_a_seed():
    one, other = (reader.shuffle(lambda: range(50), 20, seed=1) for _ in range(2))
    first = list(one())
    assert first == list(other()) != list(one()) and first[40:] != list(range(40, 50))
    assert [n // 20 for n in first] == [n // 20 for n in range(50)] and len(set(first)) == 50
    unseeded = reader.shuffle(lambda: range(50), 20)
    assert (random.seed(3), list(unseeded())) == (random.seed(3), list(unseeded()))


def test_buffered_takes_any_item_and_passes_on_an_exception():
    def failing():
        yield from (np.arange(3), None, "")
        raise KeyError("the reader")

    items = reader.buffered(failing, 2)()
    assert list(map(repr, islice(items, 3))) == ["array([0, 1, 2])", "None", "''"]
    with pytest.raises(KeyError, match="the reader"):
        next(items)


def test_buffered_reads_so_far_ahead_and_ends_its_thread_after_an_early_exit():
    made = []
    endless = lambda: (made.append(threading.current_thread()) or n for n in count())  # noqa: E731
    items = reader.buffered(endless, 5)()
    assert next(items) == 0
    wait_until(lambda: len(made) == 6)
    del items
    wait_until(lambda: not made[0].is_alive())
    assert len(made) <= 7


def test_multiprocess_reader_takes_any_samples_in_turn_and_ends_its_actors(tmp_path):
    def odd():
        (tmp_path / "called").touch(exist_ok=False)
        yield from [(os.getpid(), random.random()), None, "", np.arange(2), (1, (2,))]

    def endless():
        yield os.getpid(), random.random()
        yield from count()

    samples = reader.multiprocess_reader([odd, endless], use_pipe=False)()
    one, other, *rest = islice(samples, 12)
    assert repr(rest) == "[None, 0, '', 1, array([0, 1]), 2, (1, (2,)), 3, 4, 5]"
    assert len({os.getpid(), one[0], other[0]}) == 3 and one[1] != other[1]
    del samples
    wait_until(lambda: not is_running(one[0]) and not is_running(other[0]))


def test_a_seeded_shuffle_has_the_same_passes_inside_multiprocess_reader():
    alone, inside = (reader.shuffle(lambda: range(30), 30, seed=1) for _ in range(2))
    inside = reader.multiprocess_reader([inside])
    first, second = list(inside()), list(inside())
    assert first != second and [first, second] == [list(alone()), list(alone())]


def test_multiprocess_reader_outlives_a_killed_child_and_keeps_its_exception(tmp_path):
    def troubled():
        yield from range(100)
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield from range(100, 5000)
        raise KeyError("the reader")

    seen = []
    with pytest.raises(ValueError, match="reader 0 failed with KeyError: 'the reader'") as caught:
        seen += reader.multiprocess_reader([troubled])()
    assert isinstance(caught.value.__cause__, KeyError)
    assert len(seen) > 100 and seen == list(range(len(seen)))


def test_the_usual_conversion_script(tmp_path):
    with fluid.program_guard(program := fluid.Program(), fluid.Program()):
        fluid.layers.data(name="guarded", shape=[1], dtype="int64")
    with pytest.raises(ValueError, match="no variable is named 'guarded'"):
        fluid.DataFeeder(["guarded"], fluid.CPUPlace())
    feeder = fluid.DataFeeder(["guarded"], fluid.CPUPlace(), program)
    batches = reader.batch(reader.buffered(reader.shuffle(lambda: [(1,)] * 5, 1e4), 0), 2)
    assert (
        fluid.recordio_writer.convert_reader_to_recordio_file(tmp_path / "a", batches, feeder) == 3
    )


def test_the_other_decorators_are_feed_steps():
    def values(feed):
        return feed.batch(9).batch_at(0)["n"].tolist()

    a, b, names = lambda: iter([1, 2]), lambda: iter([3]), ["n", "m"]
    chained = rf.from_generator(lambda reader: reader(), shards=[a, b], names="n")
    assert values(chained) == [1, 2, 3] and values(chained.take(2).cache()) == [1, 2]
    assert values(rf.from_generator(lambda: zip(a(), a(), strict=True), names=names)) == [1, 2]
    with pytest.raises(ValueError, match="shorter"):
        values(rf.from_generator(lambda: zip(a(), b(), strict=True), names=names))
