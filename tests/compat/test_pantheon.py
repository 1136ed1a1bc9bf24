"""Online teachers, on threads and in processes, and the demo."""

import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.compat import fluid
from raydata_feed.compat.pantheon import Student, Teacher
from raydata_feed.compat.pantheon._post import Post
from raydata_feed.wire.client import Client
from tests.processes import run_python, wait_until

pytestmark = pytest.mark.slow

DEMO = Path(__file__).parents[2] / "examples" / "pantheon"


def in_thread(work):
    def run():
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    result = Future()
    threading.Thread(target=run, daemon=True).start()
    return result


@pytest.fixture(autouse=True)
def own_program():
    with fluid.program_guard(fluid.Program()):
        yield


@pytest.fixture
def school():
    """Starts a teacher for each function, and gives their student and their results."""

    def start(*works, **options):
        def teach(teacher, work):
            with teacher:
                teacher.start()
                return work(teacher)

        student, results = stack.enter_context(Student(**options)), []
        student.addresses = []
        for work in works:
            teacher = Teacher(out_port=0)
            results.append(in_thread(lambda teacher=teacher, work=work: teach(teacher, work)))
            student.register_teacher(in_address=teacher.address)
            student.addresses.append(teacher.address)
        student.start()
        return student, *results

    with ExitStack() as stack:
        yield start


def service(rows=range(20), size=4, program=None, schema=None, feed_list=("x",), **options):
    def samples():
        return ([row] for row in (rows() if callable(rows) else rows))

    config = {"sample_generator": samples, "batch_size": size, "drop_last": False}
    program = program or (lambda inputs: {"y": inputs["x"] * 2})
    return lambda teacher: teacher.start_knowledge_service(
        feed_list, schema or {"y": "y"}, program, config, None, **options
    )


def one_pass(student, size=7, name="y"):
    return [y for batch in student.get_knowledge_generator(size)() for y in batch[name].tolist()]


def free_port():
    """Above Ray's range and below the system's, so that nothing else takes it meanwhile."""
    while True:
        with socket.socket() as free, suppress(OSError):
            free.bind(("127.0.0.1", 20_000 + secrets.randbelow(10_000)))
            return free.getsockname()[1]


@pytest.mark.parametrize("online", [(True, True), (False, False), (True, False)], ids=str)
def test_the_demo_gives_4x_in_each_mode(tmp_path, online):
    kinds = ["sample_generator", "sample_list_generator", "batch_generator"][sum(online) % 2 :]
    late, places = [], []
    for number, is_online in enumerate(online):
        teacher = [DEMO / f"run_teacher{number + 1}.py", f"--generator_type={kinds[number]}"]
        teacher += [f"--batch_size={17 + 40 * number}", "--use_cuda", "False"]
        if is_online:
            port = free_port()
            late.append([*teacher, f"--out_port={port}", "--serving_times=2", "--test_send_recv"])
            places.append(f"--in_address{number}=127.0.0.1:{port}")
        else:
            run_python(*teacher, "--out_path", tmp_path / str(number))
            places.append(f"--in_path{number}={tmp_path / str(number)}")
    student = [DEMO / "run_student.py", *places, "--epochs=2", "--test_send_recv", "True"]
    runs = [in_thread(lambda each=each: run_python(*each)) for each in [student, *late]]
    output, *teachers = (run.result() for run in runs)
    assert output.stdout.count("the result is 4x for 1000 rows, and adds up to 1998000") == 2
    assert output.stdout.count("greetings from teacher") == len(late) and not output.stderr
    assert all("greetings from the student" in t.stdout and not t.stderr for t in teachers)


def test_the_order_of_calls_and_their_arguments(tmp_path):
    for wrong in [{}, {"out_path": "a", "out_port": 1}]:
        with pytest.raises(ValueError, match="out_path or out_port"):
            Teacher(**wrong)
    with pytest.raises(ValueError, match="'sum', 'mean'"):
        Student({"a": "max"})
    with Teacher(out_path=tmp_path / "a") as teacher:
        teacher.start()
        with pytest.raises(ValueError, match="one of the keys"):
            teacher.start_knowledge_service(["x"], {"y": "x"}, dict, {}, None)
        with pytest.raises(ValueError, match="buf_size"):
            service(buf_size=0)(teacher)
        with pytest.warns(rf.FeedWarning, match="times is 1"):
            config = {"sample_generator": lambda: [[1], [2], [3]], "batch_size": 2}
            teacher.start_knowledge_service(["x"], {"y": "x"}, dict, config, None, times=2)
    student = Student()
    for call in (student.get_knowledge_desc, student.start, student.register_teacher):
        with pytest.raises(ValueError, match=r"start\(\)|in_path or in_address"):
            call()
    student.register_teacher(tmp_path / "a")
    with pytest.warns(rf.FeedWarning, match="registered already"):
        student.register_teacher(tmp_path / "a")
    student.start()
    with pytest.warns(rf.FeedWarning, match="gets no message"):
        student.send(1)
    for call in (student.start, lambda: student.recv(0), lambda: student.recv(1)):
        with pytest.raises(ValueError, match=r"once|sends no message|no teacher 1"):
            call()
    reader = student.get_knowledge_generator(1)
    wait_until(lambda: student.get_knowledge_qsize() == 2)
    with pytest.warns(rf.FeedWarning, match="not finished"):
        assert student.get_knowledge_generator(1) is None
    assert [batch["y"].tolist() for batch in reader()] == [[1], [2]]
    with pytest.raises(ValueError, match="good for one pass"):
        reader()


def test_messages_keep_their_types_and_order_and_are_never_pickles(school, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    messages = [None, "é", b"\0", 2**80, -1.5, 1j, (1, [2, {3}]), {(1, 2): frozenset("a"), 5: True}]
    messages += [np.arange(6, dtype="u2").reshape(3, 2).T, np.float32(1), np.array(["a", "bc"])]
    student, done = school(lambda teacher: [teacher.send(teacher.recv()) for _ in range(12)])
    for wrong in (Trap(), np.array([None]), {"a": [print]}):
        with pytest.raises(TypeError, match="send takes"):
            student.send(wrong)
    assert student.addresses[0].startswith("127.0.0.1:")
    with pytest.raises(rf.TeacherError, match="not a message"):
        Client(student.addresses[0], 60)([np.frombuffer(pickle.dumps(Trap()), np.uint8)])
    for message in [*messages, OrderedDict(a=1)]:
        student.send(message)
    assert [repr(student.recv(0)) for _ in range(12)] == list(map(repr, [*messages, {"a": 1}]))
    done.result(60)
    with pytest.raises(rf.TeacherError, match="has ended"):
        student.recv(0)
    assert not (tmp_path / "ran").exists()


def test_a_hundred_messages_wait_and_are_handed_over_before_the_teacher_ends(school):
    sent = []
    student, done = school(lambda teacher: [(teacher.send(n), sent.append(n)) for n in range(130)])
    wait_until(lambda: len(sent) == 100)
    time.sleep(0.2)
    assert len(sent) == 100 and [student.recv(0) for _ in range(130)] == list(range(130))
    done.result(60)


def test_inputs_may_come_as_queries(school):
    def teach(teacher):
        config = {"batch_generator": lambda: iter(teacher.recv, None)}
        program = lambda inputs: {"y": torch.as_tensor(inputs["x"]).bfloat16() + 1}  # noqa: E731
        teacher.start_knowledge_service(["x"], {"y": "y"}, program, config, None)

    student, done = school(teach)
    batches = student.get_knowledge_generator(2)()
    for n in range(3):
        student.send((np.array([n, n]),))
        assert next(batches)["y"].tolist() == [n + 1, n + 1]
    student.send(None)
    assert not list(batches) and done.result(60) is None


def test_an_early_exit_uses_up_a_pass_and_locks_nothing(school, monkeypatch):
    monkeypatch.setattr("raydata_feed.compat.pantheon._post._IDLE_SECONDS", 0.2)
    sizes = iter([10**12, 10**12, 20])
    teach = service(lambda: range(next(sizes)), times=3)
    student, done = school(lambda teacher: (teach(teacher), teacher.recv())[1])
    assert next(student.get_knowledge_generator(3)())["y"].tolist() == [0, 2, 4]
    reader = student.get_knowledge_generator(3)
    wait_until(lambda: student.get_knowledge_qsize() == 100)
    del reader
    assert one_pass(student) == list(range(0, 40, 2))
    with pytest.raises(rf.TeacherError, match="has served all its passes"):
        one_pass(student)
    student.close()
    with pytest.raises(rf.TeacherError, match="has left"):
        done.result(60)


def test_fp16_restores_the_dtype_and_refuses_an_overflow(school):
    student, _ = school(service([0.1, 0.2], use_fp16=True))
    assert student.get_knowledge_desc() == {
        "y": {"shape": [-1], "dtype": "float64", "lod_level": 0}
    }
    assert one_pass(student) == np.array([0.2, 0.4], "f2").tolist()
    student, done = school(service([1.0, 1e5], use_fp16=True))
    with pytest.raises(rf.TeacherError, match="200000, which float16 cannot hold"):
        one_pass(student)
    assert isinstance(done.exception(60), rf.SchemaError)


def test_ragged_knowledge_and_widths_that_differ(school):
    rows = [[n] * (1 + n % 5) for n in range(9)]

    def program(inputs):
        ids = inputs["ids"]
        return {
            "wide": np.ones((len(ids), ids.lengths.max() + 1)),
            "twice": rf.Ragged(2 * ids.values, ids.offsets),
        }

    ids, wide = fluid.data("ids", [None], "int32", lod_level=1), fluid.data("wide", [None, None])
    student, *_ = school(
        service(rows, 2, program, {"ids": ids, "wide": wide, "twice": "twice"}, [ids]),
        service(rows, 3, program, {"wide": wide}, ["ids"]),
        merge_strategy={"wide": "sum"},
    )
    assert student.get_knowledge_desc()["wide"]["shape"] == [-1, -1]
    (batch,) = student.get_knowledge_generator(9)()
    assert batch["ids"].to_list() == rows and batch["twice"].to_list()[3] == [6] * 4
    assert batch["wide"][0].tolist() == [2, 2, 2, 1, 0, 0]


def test_different_orders_are_an_error_and_different_inputs_are_not(school):
    rules, shuffled = {"y": "sum"}, np.random.default_rng(0).permutation(1000).tolist()
    student, *_ = school(service(range(1000)), service(shuffled), merge_strategy=rules)
    with pytest.raises(rf.TeacherError, match="same rows in different orders"):
        one_pass(student)
    student, *_ = school(service(range(9)), service(range(100, 109), 5), merge_strategy=rules)
    assert one_pass(student) == list(range(200, 236, 4))
    student, *_ = school(service([1, 2]), service([2, 1]), merge_strategy=rules, check_order=False)
    assert one_pass(student) == [6, 6]


@pytest.mark.parametrize(
    ("teach", "error", "named"),
    [
        (service(lambda: (1 // (30 - n) for n in range(99))), ZeroDivisionError, "by zero"),
        (service(program=lambda inputs: {"y": np.ones(3)}), rf.SchemaError, "3 row"),
        (service(program=lambda inputs: {"z": 1}), rf.SchemaError, "schema names 'y'"),
        (service([]), rf.ArgumentError, "gave no batch"),
    ],
)
def test_a_teachers_exception_reaches_both_sides_and_leaves_no_file(
    school, tmp_path, teach, error, named
):
    student, done = school(teach)
    with pytest.raises(rf.TeacherError, match=f"failed with .*{named}"):
        one_pass(student)
    assert isinstance(done.exception(60), error)
    (teacher := Teacher(out_path=tmp_path / "a")).start()
    with pytest.raises(error, match=named):
        teach(teacher)
    assert not os.listdir(tmp_path)


def test_a_second_student_is_refused_until_the_first_has_left(school, monkeypatch):
    first, done = school(service(times=2))
    second = Student(timeout=1)
    second.register_teacher(in_address=first.addresses[0])
    with pytest.raises(rf.TeacherError, match="has another student"):
        second.start()
    assert one_pass(first) == list(range(0, 40, 2))
    first.close()
    with Student() as third:
        third.register_teacher(in_address=first.addresses[0])
        third.start()
        assert one_pass(third) == list(range(0, 40, 2)) and done.result(60) is None


def test_a_peer_that_never_comes_is_a_timeout():
    with (
        pytest.raises(TimeoutError, match=r"came within timeout=0\.2"),
        Teacher(out_port=0, timeout=0.2) as teacher,
    ):
        teacher.start()
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        (student := Student(timeout=0.2)).register_teacher(
            None, f"127.0.0.1:{silent.getsockname()[1]}"
        )
        with pytest.raises(TimeoutError, match="was not reached"):
            student.start()


def test_a_killed_teacher_is_an_error(monkeypatch):
    code = """if True:
        import itertools
        from raydata_feed.compat.pantheon import Teacher
        print((teacher := Teacher(out_port=0)).address, flush=True)
        teacher.start()
        config = {"batch_generator": lambda: itertools.repeat([[1]])}
        teacher.start_knowledge_service(["x"], {"x": "x"}, dict, config, None)
    """
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True
    ) as teacher:
        try:
            (student := Student()).register_teacher(in_address=teacher.stdout.readline().strip())
            student.start()
            batches = student.get_knowledge_generator(1)()
            next(batches)
        finally:
            monkeypatch.setattr("raydata_feed.wire.client._CONNECT_SECONDS", 0.5)
            teacher.kill()
    with pytest.raises(rf.TeacherError, match="has died"):
        list(batches)


def test_a_killed_student_ends_its_pass_and_the_last_is_an_error(monkeypatch):
    code = """if True:
        import os, sys
        from raydata_feed.compat.pantheon import Student
        (student := Student()).register_teacher(in_address=sys.argv[1])
        student.start()
        print(next(batches := student.get_knowledge_generator(2)())["y"], flush=True)
        if sys.argv[2] == "killed":
            os.kill(os.getpid(), 9)
    """
    monkeypatch.setattr("raydata_feed.compat.pantheon._post.TAKEOVER_SECONDS", 0.5)
    with Teacher(out_port=0) as teacher:
        done = in_thread(lambda: (teacher.start(), service(range(10**12), times=3)(teacher)))
        for fate, status in [
            ("killed", -signal.SIGKILL),
            ("exits", 0),
            ("killed", -signal.SIGKILL),
        ]:
            command = [sys.executable, "-c", code, teacher.address, fate]
            run = subprocess.run(command, capture_output=True, text=True, timeout=120)
            assert (run.returncode, run.stdout, run.stderr) == (status, "[0 2]\n", "")
        monkeypatch.setattr("raydata_feed.compat.pantheon._post._DEAD_SECONDS", 0.1)
        with pytest.raises(rf.TeacherError, match="has died"):
            done.result(60)


def test_a_second_service_has_a_description_of_its_own(school):
    def program(inputs):
        return {"a": inputs["x"], "b": -inputs["x"]}

    schemas = {"plus": "a", "minus": "b"}, {"minus": "b", "plus": "a"}
    student, _ = school(lambda t: [service([1, 2], 4, program, schema)(t) for schema in schemas])
    assert [one_pass(student, name="plus") for _ in schemas] == [[1, 2]] * 2


def test_widths_that_come_to_differ_are_not_merged(school):
    def program(growth):
        return lambda inputs: {"y": np.ones((1, 3 + growth * inputs["x"][0]))}

    teachers = (service([0, 1], 1, program(growth)) for growth in (0, 2))
    student, *_ = school(*teachers, merge_strategy={"y": "mean"})
    with pytest.raises(rf.SchemaError, match=r"its shapes are \[\(1, 3\), \(1, 5\)\]"):
        one_pass(student, size=1)


def test_waiting_does_not_spin(school, monkeypatch):
    looks, reply = [], Post._reply
    monkeypatch.setattr(Post, "_reply", lambda *arguments: looks.append(1) or reply(*arguments))
    student, _ = school(lambda teacher: (time.sleep(0.5), teacher.send("late")))
    assert student.recv(0) == "late" and 1 < len(looks) < 100


def test_a_teacher_that_crashes_with_a_message_unread_tells_its_student():
    code = """if True:
        from raydata_feed.compat.pantheon import Teacher
        print((teacher := Teacher(out_port=0)).address, flush=True)
        teacher.start()
        teacher.send("unread")
        raise KeyError("no model")
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as teacher, Student() as student:
        student.register_teacher(in_address=teacher.stdout.readline().strip())
        student.start()
        with pytest.raises(rf.TeacherError, match="failed with KeyError: 'no model'"):
            one_pass(student)
