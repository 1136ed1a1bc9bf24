"""What planning costs at a size that cannot be read here: a billion rows, for 1,024 ranks.

The manifest is real, and lists 100,000 chunks in 1,000 empty, sparse files. A pool that reads
nothing answers each task at once with its counts. The time runs from `read_recordio` until every
rank has been handed its first block, and memory is the growth of the process's peak.
"""

import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import in_fresh_process, parser_of

import raydata_feed as rf
from raydata_feed.formats.layouts import COLUMNS, RecordLayout
from raydata_feed.formats.manifest import NAME, Manifest, Shard, shard_name
from raydata_feed.loading.config import budget_for
from raydata_feed.plan.batches import Share
from raydata_feed.recipe.windows import position_of
from raydata_feed.scheduler.hosts import SharedHost
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.tasks import Assemble
from raydata_feed.worker.worker import Summary

SHARDS, CHUNKS, CHUNK_ROWS, ROW_BYTES = 1000, 100, 10_000, 256
RANKS, BATCH, READERS = 1024, 32 * 1024, 64


class FakeReaders:
    is_remote = True
    size, depth, block_bytes, warning = READERS, 2 * READERS + 2, 32 * 2**20, ""

    def __init__(self, wake) -> None:
        self._wake, self._finished = wake, []

    def idle(self) -> list[int]:
        return list(range(len(self._finished), self.size))

    def submit(self, worker: int, job) -> None:
        task = job.task
        is_last = isinstance(task, Assemble)
        rows = int(task.layout.valid_rows.sum()) if is_last else len(task.chunks) * CHUNK_ROWS
        self._finished.append((job, Summary(rows, rows * ROW_BYTES)))
        self._wake()

    def finished(self) -> list:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        pass


def write_manifest(folder: Path) -> None:
    chunk, attempt = [CHUNK_ROWS * ROW_BYTES, 0, CHUNK_ROWS, CHUNK_ROWS * ROW_BYTES], "0" * 12
    shards = [Shard.of(shard_name(n, attempt), [chunk] * CHUNKS) for n in range(SHARDS)]
    for shard in shards:
        with open(folder / shard.name, "wb") as file:
            file.truncate(shard.size)
    layout = RecordLayout(COLUMNS, {"x": rf.dense("float32", ROW_BYTES // 4)})
    (folder / NAME).write_bytes(Manifest(layout, shards, attempt, None).encode())


def measure(folder: str, share: str) -> dict:
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    recipe = rf.read_recordio(folder).shuffle().batch(BATCH)._recipe
    step = int(float(share) * recipe.num_rows / BATCH)
    start = position_of(recipe, 0, step * BATCH, step)  # As saved state has it.
    program, budget = compile_recipe(recipe), budget_for(32 * 2**20 * RANKS)
    host = SharedHost(program, lambda wake: (FakeReaders(wake), {}), budget, RANKS)
    asked = [host.ask(host.open(start, Share(rank, RANKS), 0, None), 0) for rank in range(RANKS)]
    assert {answer.result().batches.first_step for answer in asked} == {step}
    seconds = time.perf_counter() - began
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "mb": (after - before) / 1000, "rows": recipe.num_rows}


def planned(folder: str, share: float, rounds: int) -> str:
    runs = [in_fresh_process(__file__, folder, share) for _ in range(rounds)]
    assert runs[0]["rows"] == 10**9
    seconds, mb = statistics.median(r["seconds"] for r in runs), max(r["mb"] for r in runs)
    return f"{seconds:.1f} s and {mb:.0f} MB"


def main() -> None:
    rounds = parser_of(__doc__).parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        write_manifest(Path(folder))
        first, resumed = (planned(folder, share, rounds) for share in (0, 0.9))
    print(
        f"Planning a billion rows in 100,000 chunks for 1,024 ranks takes {first}, or {resumed} "
        "to resume at 90%, with readers that read nothing."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main()
