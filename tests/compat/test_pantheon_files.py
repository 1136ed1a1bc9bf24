"""Knowledge files: Pantheon's pickles, and our RecordIO."""

import json
import os
import pickle
import subprocess
import sys
import textwrap
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.compat.pantheon import Student, Teacher
from tests.files import GOLDEN
from tests.processes import run_python
from tests.promises import plain

DESCRIPTION = {"x": {"shape": (-1, 2), "dtype": "float32", "lod_level": 0}}
VERSION_1 = Path(__file__).with_name("knowledge_v1.recordio")


def student_of(*paths, **options):
    student = Student(**options)
    for path in paths:
        student.register_teacher(in_path=path)
    student.start()
    return student


def read(*paths, size=1000, **options):
    return list(student_of(*paths, **options).get_knowledge_generator(size)())


def dumped(path, *batches):
    with Teacher(out_path=path) as teacher:
        teacher.start()
        for batch in batches:
            teacher.dump(batch)
    return path


@pytest.mark.parametrize("name", ["dump", "service_fp16"])
def test_golden_files_replay_with_their_described_dtypes(name):
    path = GOLDEN / "pantheon" / f"{name}.dat"
    stored, about = (
        np.load(path.with_suffix(".npz")),
        json.loads(path.with_suffix(".json").read_text()),
    )
    student = student_of(path)
    assert student.get_knowledge_desc() == about["description"]
    for size in (3, 100):
        batches = list(student.get_knowledge_generator(size)())
        for field, entry in about["description"].items():
            expected = np.concatenate([stored[f"b{n}_{field}"] for n in range(3)])
            ours = np.concatenate([batch[field] for batch in batches])
            np.testing.assert_array_equal(ours, expected.astype(entry["dtype"]), strict=True)


@pytest.mark.parametrize("protocol", range(6))
def test_every_pickle_protocol_and_layout(tmp_path, protocol):
    array = np.random.default_rng(0).normal(size=(300, 2)).astype("f4")
    arrays = [array, np.asfortranarray(array), array.astype(">f4"), array[:0], array.astype("f2")]
    items = [DESCRIPTION, OrderedDict(x=array), *({"x": one} for one in arrays)]
    (tmp_path / "a").write_bytes(b"".join(pickle.dumps(item, protocol) for item in items))
    (batch,) = read(tmp_path / "a", size=10_000)
    np.testing.assert_array_equal(batch["x"], np.concatenate([array, *arrays]), strict=True)


def test_python_2s_strings(tmp_path):
    array = rb"""cnumpy.core.multiarray
_reconstruct
(cnumpy
ndarray
(I0
tS'b'
tR(I1
(I1
I2
tcnumpy
dtype
(S'f4'
I0
I1
tR(I3
S'<'
NNNI-1
I-1
I0
tbI00
S'\x00\x00\x80?\n\xd7\xa3='
tb"""
    (tmp_path / "a").write_bytes(pickle.dumps(DESCRIPTION, 0) + b"(dS'x'\n" + array + b"s.")
    np.testing.assert_array_equal(read(tmp_path / "a")[0]["x"], np.array([[1, 0.08]], "f4"))


def test_no_code_runs_from_a_file(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for items, named in [
        ([Trap()], r"it would call \w+\.mkdir"),
        ([DESCRIPTION, {"x": Trap()}], r"it would call \w+\.mkdir"),
        ([DESCRIPTION, {"x": np.array([[None, 1]])}], "not of numbers"),
        ([DESCRIPTION, {"x": [[1.0, 2.0]]}], "not a dict of arrays"),
        ([DESCRIPTION, {"y": np.zeros((1, 2), "f4")}], r"has \['y'\], not \['x'\]"),
        ([{"x": 1}], "description"),
    ]:
        (tmp_path / "a").write_bytes(b"".join(map(pickle.dumps, items)))
        with pytest.raises(rf.DataError, match=named):
            read(tmp_path / "a")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", [GOLDEN / "pantheon" / "dump.dat", VERSION_1], ids=["old", "ours"])
def test_damage_is_an_error_of_ours(tmp_path, path):
    """Pantheon's files have no checksum, and a cut between two pickles looks like an end."""
    data, rng, unnoticed = path.read_bytes(), np.random.default_rng(0), []
    for at in range(0, len(data), 3):
        flipped = data[:at] + bytes([data[at] ^ rng.integers(1, 256)]) + data[at + 1 :]
        for kind, damaged in [("cut", data[:at]), ("flipped", flipped)]:
            (tmp_path / "a").write_bytes(damaged)
            try:
                read(tmp_path / "a")
                unnoticed.append(kind)
            except rf.FeedError:
                pass
    assert not unnoticed if path == VERSION_1 else unnoticed.count("cut") <= 3


def test_a_file_of_version_1_opens():
    student = student_of(VERSION_1)
    assert student.get_knowledge_desc() == {
        "ids": {"shape": [-1, 1], "dtype": "int64", "lod_level": 1},
        "logits": {"shape": [-1, 2], "dtype": "float32", "lod_level": 0},
    }
    (batch,) = student.get_knowledge_generator(9)()
    assert {name: plain(column) for name, column in batch.items()} == {
        "ids": [[], [[1]], [[2], [2]]],
        "logits": [[0, 0.5], [1, 0.5], [2, 0.5]],
    }


def test_a_cut_at_a_chunks_end_and_a_later_version_are_noticed_at_the_start(tmp_path):
    first, *records = recordio.read_records(VERSION_1)
    later = first.replace(b'"version": 1', b'"version": 2')
    for kept, named in [([first, *records[:-1]], "it is cut"), ([later, *records], "upgrade")]:
        with recordio.Writer(tmp_path / "a", "none", 1) as writer:
            for record in kept:
                writer.write(record)
        with pytest.raises(rf.DataError, match=named):
            student_of(tmp_path / "a")


def test_dump_holds_to_its_first_batch(tmp_path):
    teacher = Teacher(out_path=tmp_path / "a")
    with pytest.raises(ValueError, match=r"start\(\) before dump"):
        teacher.dump({"x": np.ones((1, 2))})
    teacher.start()
    teacher.dump({"x": np.ones((1, 2)), "y": np.ones(1)})
    for wrong in [[1], {"x": np.ones((1, 2))}, {"x": np.ones((1, 3)), "y": np.ones(1)}]:
        with pytest.raises(ValueError, match="knowledge"):
            teacher.dump(wrong)
    with pytest.raises(ValueError, match="equally many rows"):
        teacher.dump({"x": np.ones((2, 2)), "y": np.ones(1)})
    for call in (teacher.recv, lambda: teacher.send(1), teacher.start):
        with pytest.raises(ValueError, match=r"out_port|started already"):
            call()
    teacher.dump({"y": np.zeros(1), "x": np.zeros((1, 2))})
    assert read(tmp_path / "a")[0]["y"].tolist() == [1, 0]
    with pytest.raises(ValueError, match="finished"):
        teacher.dump({"y": np.zeros(1), "x": np.zeros((1, 2))})


def test_a_dump_with_no_close_is_finished_by_the_programs_end_unless_it_crashes(tmp_path):
    code = """if True:
        import sys
        from raydata_feed.compat.pantheon import Teacher
        teacher = Teacher(out_path=sys.argv[1])
        teacher.start()
        teacher.dump({"x": [1, 2]})
        assert sys.argv[1].endswith("whole")
    """
    run_python("-c", code, tmp_path / "whole")
    assert subprocess.run(
        [sys.executable, "-c", code, tmp_path / "cut"], capture_output=True
    ).returncode
    assert os.listdir(tmp_path) == ["whole"] and read(tmp_path / "whole")[0]["x"].tolist() == [1, 2]


ENDINGS = {
    "whole, exit 0": "t = dump(); sys.exit(0)",
    "whole, raised 0": "t = dump(); raise SystemExit",
    "whole, main": "sys.exit(dump() and 0)",
    "whole, dropped": "dump(); assert os.path.exists(name); sys.exit(1)",
    "whole, closed": "t = dump(); t.close(); sys.exit(1)",
    "whole, handled": "try: dump(KeyboardInterrupt)\nexcept KeyboardInterrupt: pass",
    "whole, end of data": "try: dump(EOFError, True)\nexcept EOFError: sys.exit(1)",
    "whole, in a thread": "threading.Thread(target=dump).start()",
    "exit 1": "t = dump(); sys.exit(1)",
    "exit with a message": "t = dump(); sys.exit('failed')",
    "raised 2": "t = dump(); raise SystemExit(2)",
    "caught": "try: dump(KeyError)\nexcept KeyError: sys.exit(1)",
    "caught and dropped": "try: dump(KeyError)\nexcept KeyError: pass\ngc.collect(); sys.exit(1)",
    "closed in finally": "dump(KeyError, True)",
    "main returns 1": "def main():\n t = dump(); t.dump({'x': [3]}); return 1\nsys.exit(main())",
    "thread fails": "threading.Thread(target=dump, args=[KeyError]).start()",
    "under a debugger": "sys.settrace(lambda *_: None); dump(); sys.exit(1)",
}


def test_a_dump_appears_only_if_its_program_ends_well(tmp_path):
    """Each program runs in a fork of one interpreter, to the interpreter's own end."""
    start = """if True:
        import gc, os, sys, threading
        from raydata_feed.compat.pantheon import Teacher
        def dump(error=None, closes=False):
            teacher = Teacher(out_path=name)
            teacher.start()
            try:
                teacher.dump({"x": [1, 2]})
                if error:
                    raise error
            finally:
                if closes:
                    teacher.close()
            return teacher
        for name in sys.argv[1:]:
            if not os.fork():
                break
            os.wait()
        else:
            sys.exit()
    """
    programs = "".join(
        f"\nif name == {name!r}:\n{textwrap.indent(code, ' ')}" for name, code in ENDINGS.items()
    )
    dumped(tmp_path / "caught", {"x": [9]})
    result = run_python("-c", start + programs, *ENDINGS, cwd=tmp_path)
    assert {path.name: read(path)[0]["x"].tolist() for path in tmp_path.iterdir()} == {
        "caught": [9],
        **{name: [1, 2] for name in ENDINGS if name.startswith("whole")},
    }
    assert "exit 1 was not written" in result.stderr


def test_closing_ends_the_tracing(tmp_path):
    before, teacher = sys.gettrace(), Teacher(out_path=tmp_path / "a")
    teacher.start()
    teacher.dump({"x": [1]})
    teacher.close()
    assert sys.gettrace() is before and read(tmp_path / "a")[0]["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("one", "other", "rule", "merged"),
    [
        (np.float16(60000), np.float16(60000), "sum", np.float32(120000)),
        (np.int8(100), np.int8(100), "sum", np.int64(200)),
        (np.int64(1), np.int64(2), "mean", np.float64(1.5)),
        (np.float32(1), np.float64(2), "mean", np.float64(1.5)),
    ],
)
def test_merging_neither_overflows_nor_truncates(tmp_path, one, other, rule, merged):
    paths = [dumped(tmp_path / str(n), {"r": [value]}) for n, value in enumerate([one, other])]
    student = student_of(*paths, merge_strategy={"r": rule})
    assert student.get_knowledge_desc()["r"]["dtype"] == merged.dtype.name
    (batch,) = student.get_knowledge_generator(1)()
    np.testing.assert_array_equal(batch["r"], np.array([merged]), strict=True)


@pytest.mark.parametrize(
    ("other", "rules", "named"),
    [
        (np.ones((4, 2)), {}, "both give 'r'"),
        (np.ones((4, 1)), {"r": "sum"}, "'r' cannot be merged"),
        (np.ones((4, 2), int), {"r": "sum"}, "'r' cannot be merged"),
        (np.ones((3, 2)), {"r": "sum"}, "b ends after 3 rows, but .*a goes on"),
        (np.ones((6, 2)), {"r": "sum"}, "a ends after 4 rows, but .*b goes on"),
    ],
)
def test_teachers_that_disagree_are_named(tmp_path, other, rules, named):
    paths = dumped(tmp_path / "a", {"r": np.ones((4, 2))}), dumped(tmp_path / "b", {"r": other})
    with pytest.raises(rf.FeedError, match=named):
        read(*paths, size=2, merge_strategy=rules)


@pytest.mark.parametrize("seed", range(5))
def test_streams_are_cut_and_joined_to_the_students_batches(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = [[[n] * int(k) for k in rng.integers(3, size=n % 4)] for n in range(1, 41)]
    feed = rf.from_arrays({"n": np.arange(40), "r": rows})
    paths = [
        dumped(tmp_path / name, *feed.batch(int(rng.integers(1, 50))).loader(0)) for name in "ab"
    ]
    student, size = student_of(*paths, merge_strategy={"n": "sum", "r": "mean"}), 3 + seed
    for drop_last in (False, True):
        batches = list(student.get_knowledge_generator(size, drop_last)())
        kept = 40 // size * size if drop_last else 40
        assert {len(batch["n"]) for batch in batches[:-1]} == {size}
        assert [row for batch in batches for row in batch["r"].to_list()] == rows[:kept]
        assert [n for batch in batches for n in batch["n"]] == list(range(0, 2 * kept, 2))


def test_a_forked_child_finishes_its_dump_unless_it_crashes(tmp_path):
    code = """if True:
        import multiprocessing
        from raydata_feed.compat.pantheon import Teacher
        def dump(name):
            global teacher
            (teacher := Teacher(out_path=name)).start()
            teacher.dump({"x": [1, 2]})
            assert name == "whole"
        for name in ("whole", "cut"):
            multiprocessing.get_context("fork").Process(target=dump, args=[name]).start()
    """
    run_python("-c", code, cwd=tmp_path)
    assert os.listdir(tmp_path) == ["whole"] and read(tmp_path / "whole")[0]["x"].tolist() == [1, 2]
