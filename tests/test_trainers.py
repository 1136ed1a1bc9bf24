"""The examples under torchrun, Ray Train and Lightning end with the weights of a plain loop."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import raydata_feed as rf
from tests.processes import is_running, run_python, wait_until

TRAINERS = Path(__file__).parents[1] / "examples" / "trainers"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def unbroken(monkeypatch):
    """The weights after three epochs in one process, and each epoch's validation."""
    monkeypatch.syspath_prepend(TRAINERS)
    import task

    (training, held_out), model, results = task.feeds(), task.make_model(), []
    optimizer, loader = task.make_optimizer(model), training.loader(0, framework="torch")
    for epoch in range(3):
        for batch in loader:
            optimizer.zero_grad()
            task.loss_of(model, batch, batch.loss_scale).backward()
            optimizer.step()
        results.append(
            f"epoch {epoch}: {task.validate(model, held_out.loader(0, framework='torch'))}"
        )
    assert re.search(r"of 359 right \(9", results[-1])
    return model.state_dict(), results


def torchrun(ranks, script, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    return [*launcher, str(TRAINERS / script), *map(str, arguments)]


def names_of_processes_with(mark):
    """Ray's own. The embedded cluster is no rank's child, so only the environment tells."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() == "raylet" and mark in process.environ():
                found |= {p.pid: " ".join(p.cmdline()) for p in (process, *process.children(True))}
    return found


def test_ddp_shares_one_cluster_and_resumes_on_one_rank_after_a_kill(tmp_path, unbroken):
    (weights, results), checkpoint = unbroken, tmp_path / "state.pt"
    mark, seen = f"MARK_{secrets.token_hex(4)}", {}
    with open(tmp_path / "output", "w") as output:
        job = subprocess.Popen(
            [sys.executable, *torchrun(2, "ddp.py", checkpoint, "--crash-at", 41)],
            env=os.environ | ON_LOOPBACK | {mark: "1"},
            stdout=output,
            stderr=output,
        )
        while job.poll() is None:
            for pid, title in names_of_processes_with(mark).items():
                seen.setdefault(pid, set()).add(title)
            time.sleep(0.2)
    output = (tmp_path / "output").read_text()
    assert results[0] in output and "SIGKILL" in output, output
    kinds = ("raylet/raylet ", "ray::ServiceActor", "ray::Reader", "ray::Replica")
    own = [[pid for pid, titles in seen.items() if kind in str(titles)] for kind in kinds]
    assert list(map(len, own[1:])) == [1, 2, 1]
    # Between its fork and its exec, a raylet's child has the same command line, with the node's id.
    assert len({title for pid in own[0] for title in seen[pid] if kinds[0] in title}) == 1

    output = run_python(
        *torchrun(1, "ddp.py", checkpoint, "--readers", 0), env=os.environ | ON_LOOPBACK
    ).stdout
    assert output.splitlines() == ["resuming in epoch 1, after 15 steps", *results[1:]]
    torch.testing.assert_close(torch.load(checkpoint)["model"], weights, atol=1e-5, rtol=0)
    wait_until(lambda: not any(is_running(pid) for pids in own for pid in pids))


def test_the_ranks_of_a_model_parallel_group_get_the_same_rows():
    example = TRAINERS / "model_parallel.py", "--tensor=2", "--readers=0"
    options = {"env": os.environ | ON_LOOPBACK, "cwd": TRAINERS.parents[1]}
    lines = run_python("-m", "tests.forked_ranks", 4, *example, **options).stdout.splitlines()
    first, beside_first, second, beside_second = (
        json.loads(line)["rows"] for line in lines if line.startswith("{")
    )
    assert first == beside_first and second == beside_second
    whole = rf.from_arrays({"x": range(20)}).shuffle(seed=0).batch(8).loader(0)
    assert list(map(list.__add__, first, second)) == [batch["x"].tolist() for batch in whole]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loader_refuses_to_be_sharded_or_repeated_by_what_wraps_it():
    import datasets.distributed

    feed = rf.from_arrays({"x": np.arange(8)}).batch(4)

    def rows(**ranks):
        yield from ({"x": int(x)} for batch in feed.loader(0, **ranks) for x in batch["x"])

    class Wrapped(torch.utils.data.IterableDataset):
        def __init__(self, **ranks):
            self.ranks = ranks

        def __iter__(self):
            try:
                yield from rows(**self.ranks)
            except rf.ArgumentError as error:  # After an error, torch waits 5 s for each worker.
                yield str(error)

    def in_workers(workers, **ranks):
        return list(torch.utils.data.DataLoader(Wrapped(**ranks), None, num_workers=workers))

    half = {"rank": 0, "world_size": 2}
    assert re.search("sharded twice.*DataLoader's worker", in_workers(1, **half)[0])
    assert "2 workers would yield all" in in_workers(2)[0]
    assert [len(in_workers(0, **half)), len(in_workers(1))] == [4, 8]
    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs=half)
    for twice in (
        datasets.distributed.split_dataset_by_node(stream, 0, 2),
        torch.utils.data.datapipes.iter.IterableWrapper(rows(**half), False).sharding_filter(),
        rf.from_generator(lambda: rows(**half)).batch(2).loader(0, **half),
    ):
        with pytest.raises(rf.ArgumentError, match="sharded twice"):
            list(twice)


def test_ray_train(tmp_path, unbroken):
    weights, results = unbroken
    example = TRAINERS / "ray_train.py", tmp_path, "--readers", "1"
    quick = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2"}
    output = run_python(*example, env=os.environ | ON_LOOPBACK | quick).stdout
    state = torch.load(Path(re.search("^checkpoint: (.*)", output, re.M)[1], "state.pt"))
    assert results[-1] in output and state["loader"]["epoch"] == 3
    torch.testing.assert_close(state["model"], weights, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
@pytest.mark.parametrize(
    ("stop", "every"), [(30, 10), (46, 23), (46, 0)], ids=["mid-epoch", "last batch", "epoch's end"]
)
def test_lightning_resumes_from_its_own_checkpoint(tmp_path, unbroken, stop, every):
    from lightning_fit import main

    arguments = [str(tmp_path), "--readers=0", f"--save-every={every}"]
    main([*arguments, f"--steps={stop}"])
    loop = torch.load(tmp_path / "latest.ckpt")["loops"]["fit_loop"]
    (state,) = loop["state_dict"]["combined_loader"]
    assert state["epoch"] * 23 + state["step"] == stop
    torch.testing.assert_close(main(arguments).state_dict(), unbroken[0])


def test_a_batch_that_was_rebuilt_from_its_columns_makes_up_no_attribute():
    batch = rf.from_arrays({"x": np.arange(4), "t": list("abcd")}).batch(3).batch_at(1)
    moved, rebuilt = batch.to("cpu"), type(batch)(batch.items())
    assert (moved.step, moved.row_ids.tolist(), moved["t"]) == (1, [3], ["d"])
    assert torch.equal(moved["x"], torch.tensor([3])) and "x: int64" in repr(rebuilt)
    for name in ("loss_scale", "valid", "row_ids", "epoch"):
        with pytest.raises(AttributeError, match=f"has no {name}, since it was built from columns"):
            getattr(rebuilt, name)
