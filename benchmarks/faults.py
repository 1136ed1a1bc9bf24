"""Kills at seeded random moments on three Ray nodes, against the results of a calm run.

    python benchmarks/faults.py [--runs 50] [--first-seed 0]

A run distils rows into shards, while a writer and a teacher are killed. It then serves those
shards, with random draws and a teacher, to two ranks in processes of their own, while a reader, a
teacher and a rank are killed. In one of the two halves, a whole node dies too. The shards' bytes
and every batch must equal those that one process makes with no Ray.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import raydata_feed as rf

ROWS, BATCH, RANKS, EPOCHS = 3000, 50, 2, 2
STEPS = EPOCHS * ROWS // BATCH
DEADLINE_SECONDS = 240
AWAY = {"role": "worker"}


def feeds(folder: Path, pause: float) -> tuple[rf.Feed, Callable[[], rf.Feed]]:
    """To write, and to serve. Their code leaves its process's id in `folder`."""

    def sign(role: str, rows: int) -> None:
        with open(folder / role, "a") as file:
            file.write(f"{os.getpid()} {rows}\n")
        time.sleep(pause * rows)

    def score(batch: rf.Batch) -> dict:
        sign("teacher", batch.num_rows)
        return {"sum": batch["x"].sum(axis=1)}

    def add_noise(sample: dict, rng: np.random.Generator) -> dict:
        sign("reader", 1)
        return {"x": sample["x"] + rng.integers(100, size=len(sample["x"]))}

    def teacher() -> rf.Teacher:
        return rf.Teacher(lambda: score, ["x"], version="1", labels=AWAY, batch_size=8)

    def served() -> rf.Feed:
        rows = rf.read_recordio(folder / "shards").shuffle(1, window_bytes=6_000_000)
        return rows.random_map(add_noise).distill(teacher()).batch(BATCH)

    # Rows of 4 KB, so that blocks lie in the nodes' object stores, and die with them.
    source = rf.from_arrays({"x": np.random.default_rng(0).integers(1000, size=(ROWS, 512))})
    return source.shuffle().random_map(add_noise).distill(teacher()), served


def digest(batch: rf.Batch) -> str:
    arrays = (batch.row_ids, *batch.values())
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def write(feed: rf.Feed, folder: Path, workers: int) -> list[str]:
    options = {"num_workers": workers, "rows_per_shard": 100, "worker_labels": AWAY}
    shards = feed.write_recordio(folder / "shards", **options).shards
    return [hashlib.sha256(Path(shard).read_bytes()).hexdigest() for shard in shards]


def calm_run(folder: Path) -> tuple[list[str], list[list[str]]]:
    written, served = feeds(folder, 0)
    shards = write(written, folder, 0)
    loaders = (served().loader(0, rank=rank, world_size=RANKS) for rank in range(RANKS))
    return shards, [[digest(b) for _ in range(EPOCHS) for b in loader] for loader in loaders]


def lines_of(path: Path) -> list[str]:
    """Those that are whole."""
    return path.read_text().split("\n")[:-1] if path.exists() else []


def be_rank(name: str, rank: int, log: Path) -> None:
    """Each step's line is its checkpoint too."""
    with rf.connect(name, rank) as loader, open(log, "a", buffering=1) as file:
        for line in lines_of(log)[-1:]:
            loader.load_state_dict(json.loads(line)[1])
        for _ in range(loader.epoch, EPOCHS):
            for batch in loader:
                file.write(json.dumps([digest(batch), loader.state_dict()]) + "\n")
                time.sleep(0.03)


class Run:
    def __init__(self, cluster, folder: Path, seed: int) -> None:
        self.cluster, self.folder, self.rng = cluster, folder, random.Random(seed)
        self.name, self.ranks, self.killed = f"run {seed}", {}, []

    def go(self) -> tuple[list[str], list[list[str]]]:
        written, served = feeds(self.folder, 0.001)
        victims = [["writer", "teacher"], ["reader", "teacher", "rank"]]
        self.rng.choice(victims).append("node")
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(write, written, self.folder, 2)
            self.strike(victims[0], self.scored, lambda: self.is_over(writing))
            shards = writing.result(DEADLINE_SECONDS)
        logs = [self.folder / f"rank {rank}" for rank in range(RANKS)]
        with served().serve(self.name, RANKS, 2, prefetch_bytes=2**22, reader_labels=AWAY):
            try:
                for rank in range(RANKS):
                    self.start_rank(rank)
                self.strike(
                    victims[1],
                    lambda: len(lines_of(logs[0])) / STEPS,
                    lambda: all(rank.poll() is not None for rank in self.ranks.values()),
                )
                for rank in self.ranks.values():
                    if rank.wait(DEADLINE_SECONDS):
                        raise RuntimeError("a rank failed")
            finally:
                for rank in self.ranks.values():
                    rank.kill()
        return shards, [[json.loads(line)[0] for line in lines_of(log)] for log in logs]

    def scored(self) -> float:
        return sum(int(line.split()[1]) for line in lines_of(self.folder / "teacher")) / ROWS

    @staticmethod
    def is_over(writing: Future) -> bool:
        return writing.done() and bool(writing.result())

    def strike(self, victims: list[str], progress: Callable, is_over: Callable) -> None:
        """Each dies once a random share of the work, up to 60%, is done."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        for share, victim in sorted((self.rng.uniform(0.05, 0.6), victim) for victim in victims):
            pick = self.rng.randrange(2)
            while not (progress() >= share and self.kill(victim, pick)):
                if is_over():
                    return
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the work stood still after these died: {self.killed}")
                time.sleep(0.02)
            self.killed.append(victim)

    def kill(self, victim: str, pick: int) -> bool:
        if victim == "rank":
            self.ranks[pick].kill()
            self.ranks[pick].wait()
            self.start_rank(pick)
            return True
        role = "teacher" if victim == "teacher" or (victim == "node" and pick) else "reader"
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(lines_of(self.folder / role)[-1].split()[0]))
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            if victim != "node":
                process.send_signal(signal.SIGKILL)
                return True
            parents = {parent.pid for parent in process.parents()}
            for node in list(self.cluster.worker_nodes):
                if node.all_processes["raylet"][0].process.pid in parents:
                    self.cluster.remove_node(node, allow_graceful=False)
                    add_node(self.cluster)
                    return True
        return False

    def start_rank(self, rank: int) -> None:
        arguments = [self.name, str(rank), str(self.folder / f"rank {rank}")]
        self.ranks[rank] = subprocess.Popen([sys.executable, __file__, "--rank", *arguments])


def add_node(cluster) -> None:
    cluster.add_node(num_cpus=1, labels=AWAY, wait=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    # By default Ray takes 15 seconds or more to notice that a node is dead.
    os.environ |= {"RAY_health_check_period_ms": "300", "RAY_health_check_initial_delay_ms": "0"}
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    import ray
    from ray.cluster_utils import Cluster

    from raydata_feed.runtime.ray_internals import no_usage_report

    with tempfile.TemporaryDirectory() as folder:
        calm = calm_run(Path(folder))
    cluster, equal = Cluster(), 0
    try:
        with no_usage_report():
            cluster.add_node(num_cpus=0, include_dashboard=False)
        for _ in range(2):
            add_node(cluster)
        os.environ["RAY_ADDRESS"] = cluster.address
        ray.init(log_to_driver=False, logging_level="ERROR")  # Ray has much to say of each kill.
        for seed in range(args.first_seed, args.first_seed + args.runs):
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                run = Run(cluster, Path(folder), seed)
                is_equal = run.go() == calm
            equal += is_equal and len(run.killed) == 6
            print(
                f"seed {seed}: {'equal' if is_equal else 'DIFFERENT'} after "
                f"{time.monotonic() - began:.0f} s; killed {', '.join(run.killed)}",
                flush=True,
            )
    finally:
        ray.shutdown()
        cluster.shutdown()
    print(f"{equal} of {args.runs} runs had all their kills, and equal the calm run")
    sys.exit(equal < args.runs)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        be_rank(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
    else:
        main()
