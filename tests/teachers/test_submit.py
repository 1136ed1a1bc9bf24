"""`Teacher.submit`, on real replicas."""

import pickle
import random
import sys
from concurrent.futures import CancelledError, Future, wait
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import raydata_feed as rf
from raydata_feed.teachers.direct_call import DirectCall
from tests.processes import is_running, run_python, wait_until, write_script
from tests.promises import plain
from tests.teachers.echo import teacher_of


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def contents(batch):
    details = {name: values.tolist() for name, values in batch.details.items()}
    return {n: plain(c) for n, c in batch.items()}, details, batch.row_ids.tolist(), batch.teachers


def test_the_result_is_that_of_a_call_and_the_students_draws_are_its_own(tmp_path):
    def load():
        if (tmp_path / "closed").exists():
            wait_until((tmp_path / "open").exists)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 9), torch.nn.Dropout())
        return lambda batch: {
            "logits": rf.Ragged(model(batch["ids"].values), batch["ids"].offsets),
            "y": batch["x"] * random.random() + np.random.random(),
        }

    def batch_of(number):
        ids = rf.Ragged(torch.arange(6) + number, torch.tensor([0, 1, 4, 6]))
        batch = rf.Batch(ids=ids, x=torch.ones(3, requires_grad=True) * number, other=object())
        batch.row_ids = torch.arange(3) + 10 * number
        return batch

    outputs = {"logits": [rf.TopK(2, 2.0), rf.NextToken()], "y": None}
    teacher = rf.Teacher(load, ["ids", "x"], version=1, outputs=outputs, framework="torch")
    packed = {"ids": [[1, 2, 3]], "x": [1.0], "segment_ids": np.array([[2, 2, 1]])}
    expected = [*(teacher(batch_of(number)) for number in range(3)), teacher(packed, packed=True)]
    assert list(expected[0]) == [
        "logits_ids",
        "logits_logprobs",
        "logits_tail",
        "logits_logprob",
        "y",
    ]
    assert contents(expected[0])[1] == {"logits_temperature": [2] * 3, "logits_classes": [9] * 3}

    (tmp_path / "closed").touch()
    futures = []
    seed()
    try:
        for batch in map(batch_of, range(3)):
            futures.append(teacher.submit(batch))
            for tensor in (batch["ids"].values, *batch["ids"].offsets, batch["x"], batch.row_ids):
                tensor.detach().zero_()
        futures.append(teacher.submit(packed, packed=True))
        packed["ids"][0].clear()
        assert all(isinstance(future, Future) and not future.done() for future in futures)
        with pytest.raises(TimeoutError):
            futures[0].result(0.01)
        (tmp_path / "open").touch()
        drawn = [draws()]
        while wait(futures, 0.01).not_done:
            drawn.append(draws())
        drawn.append(draws())
        assert [contents(future.result()) for future in futures] == list(map(contents, expected))
    finally:
        teacher.close()
    seed()
    assert drawn == [draws() for _ in drawn]


@pytest.mark.slow
def test_calls_use_all_replicas_in_order_and_can_fail_be_cancelled_or_be_closed(
    spy, tmp_path, monkeypatch
):
    monkeypatch.setattr("raydata_feed.teachers.submitted._MOST_AT_ONCE", 8)

    def waits(batch):
        if (n := batch["n"][0]) < 0:
            (tmp_path / f"began{n}").touch()
            wait_until((tmp_path / f"end{n}").exists)
        assert 13 not in batch["n"], "unlucky"

    def occupy(*numbers):
        futures = [teacher.submit({"n": [n]}) for n in numbers]
        wait_until(lambda: all((tmp_path / f"began{n}").exists() for n in numbers))
        return futures

    def queue(n):
        future, calls = teacher.submit({"n": [n, n + 1]}), teacher._backend._submitted
        wait_until(lambda: not calls._waiting and not calls._turn.locked())
        assert teacher.replicas == 2  # The router has got the call when it answers this.
        return future

    with spy.teacher(waits, replicas=2, batch_size=1) as teacher:
        first, second = occupy(-1, -2)
        queued = list(map(queue, (2, 4, 6)))
        assert queued[1].cancel() and wait(queued[1:2], 60).done
        with pytest.raises(CancelledError):
            queued[1].result()
        queued.append(queue(8))
        (tmp_path / "end-2").touch()
        assert queued[3].result()["echo"].tolist() == [[8, -8], [9, -9]]
        assert second.result()["echo"].tolist() == [[-2, 2]] and not first.done()
        assert spy.rows.values() == [-2, 2, 3, 6, 7, 8, 9]

        with pytest.raises(AssertionError, match=r"(?s)unlucky.*teacher load_echo.*\[1\]"):
            teacher.submit({"n": [12, 13]}).result()
        with pytest.raises(rf.SchemaError, match=r"inputs= of teacher load_echo .* names 'n'"):
            raise teacher.submit({"m": [1]}).exception()
        many = [teacher.submit({"n": [n]}) for n in range(100, 130)]
        assert [future.result()["echo"][0, 0] for future in many] == list(range(100, 130))

        with teacher.serve("submitted"):
            student = rf.Teacher.connect("submitted")
            assert student.submit({"n": [1]}).result()["echo"].tolist() == [[1, -1]]
        pending = [first, *occupy(-3), teacher.submit({"n": [1]})]
    for future in pending:
        assert future.done()
        with pytest.raises(rf.TeacherError, match=r"teacher load_echo .* was closed before"):
            future.result()
    with pytest.raises(rf.TeacherError, match=r"(?s)was closed.*the 1 row\(s\) \[0\]"):
        student.submit({"n": [1]}).result()
    teacher.submit({"n": [1]})
    teacher.close()
    wait_until(lambda: not any(map(is_running, spy.loads.values())))
    assert teacher._backend._handle is None


def test_a_model_that_cannot_be_sent_fails_each_future():
    teacher = teacher_of(lambda batch, unsendable=(n for n in ()): batch)
    for future in [teacher.submit({"n": [n]}) for n in range(3)]:
        with pytest.raises(pickle.PicklingError, match="cannot pickle 'generator'"):
            future.result(60)
    teacher.close()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_ctrl_c_a_fork_and_the_programs_end_with_calls_pending(tmp_path, same_cluster):
    script = write_script(
        tmp_path,
        """
        import os, signal, time, warnings
        import raydata_feed as rf

        def score(batch):
            while batch["n"][0] and not os.path.exists(f"go{batch['n'][0]}"):
                time.sleep(0.01)
            return {"pid": [os.getpid()]}

        teacher = rf.Teacher(lambda: score, "n", version=1)
        future = teacher.submit({"n": [1]})
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            future.result()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            try:
                future.result()
            except rf.TeacherError as error:
                (pid,) = teacher({"n": [0]})["pid"]
                print("forked" in str(error), pid == os.getpid(), flush=True)
            os._exit(0)
        os.wait()
        open("go1", "w").close()
        print(future.result()["pid"][0])
        never = [teacher.submit({"n": [2]}) for _ in range(3)]
        """,
    )
    result = run_python(script, cwd=tmp_path, env=same_cluster)
    *lines, replica = result.stdout.splitlines()
    assert lines == ["interrupted", "True True"] and "Traceback" not in result.stderr
    wait_until(lambda: not is_running(int(replica)))


class OnGpu:
    """It stands in for a CUDA tensor, whose copy has its values only once its event has passed."""

    is_cuda, device, layout = True, "cuda:0", torch.strided

    def __init__(self, values, queued):
        self._values, self._queued = torch.tensor(values), queued

    def __len__(self):
        return len(self._values)

    def detach(self):
        return self

    def to(self, device, non_blocking=False):
        assert device == "cpu" and non_blocking
        copy = torch.zeros_like(self._values)
        self._queued.append(lambda: copy.copy_(self._values))
        return copy


def test_inputs_on_a_gpu_are_read_only_after_their_copies_have_arrived(monkeypatch):
    queued = []
    event = SimpleNamespace(synchronize=lambda: [copy() for copy in queued])
    stream = SimpleNamespace(record_event=lambda event: event)
    gpu = SimpleNamespace(current_stream=lambda device: stream, Event=lambda blocking: event)
    ids = rf.Ragged(OnGpu([1, 2, 3], queued), np.array([0, 1, 3]))
    batch = rf.Batch(n=OnGpu([4, 5], queued), ids=ids, rows=[OnGpu([6], queued)] * 2)
    batch.row_ids = OnGpu([8, 9], queued)
    call = DirectCall(teacher_of(dict, None)._backend, batch, None)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", gpu)
        call.copy_inputs()
    columns, _, row_ids, _ = contents(call.run())
    assert columns == {"n": [4, 5], "ids": [[1], [2, 3]], "rows": [[6], [6]]} and row_ids == [8, 9]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_submit_does_not_wait_for_the_gpu():
    values = torch.arange(4, device="cuda")
    with teacher_of(lambda batch: {"y": batch["n"]}) as teacher:
        teacher.submit({"n": values}).result()
        torch.cuda._sleep(2 * 10**9)
        future = teacher.submit({"n": values.add_(1)})
        assert not torch.cuda.current_stream().query()
        values.zero_()
        assert future.result()["y"].tolist() == [1, 2, 3, 4]
