"""Reading JSON beside pyarrow and Python's `json`, and how the time grows with files and keys.

    python benchmarks/json_files.py [--rounds 2]

Each time is the CPU time of one process, from building the feed to the end of an epoch with no
readers, and the best of the rounds. The peers only parse, and make no batches.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from measuring import judged
from pyarrow import json as arrow_json

import raydata_feed as rf
from raydata_feed.recipe.windows import ChunkPlan

MEGABYTES, MOST_GROWTH = 64, 12
FILES, KEYS, WIDE_ROWS = (10_000, 100_000), (200, 2_000), 1_000
WORDS = [f"word{n}" for n in range(1000)]


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def flat(rng: random.Random) -> dict:
    return {"id": rng.getrandbits(40), "text": words(rng, 30), "score": rng.random()}


def chat(rng: random.Random) -> dict:
    call = {"function": {"name": "find", "arguments": {"query": words(rng, 3)}}}
    return {
        "messages": [
            {"role": "user", "content": words(rng, 30)},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": [{"type": "text", "text": words(rng, 40)}]},
            {"role": "assistant", "content": words(rng, 80)},
        ]
    }


def lines_of(make_row) -> list[str]:
    rng = random.Random(0)
    lines = [json.dumps(make_row(rng)) for _ in range(2000)]
    return lines * (MEGABYTES * 10**6 // sum(map(len, lines)))


def read(reader, path: Path) -> None:
    with reader(path).batch(1024).loader(0) as loader:
        for _ in loader:
            pass


def with_pyarrow(path: Path) -> None:
    arrow_json.read_json(path, arrow_json.ReadOptions(use_threads=False))


def with_python(path: Path) -> None:
    with path.open() as file:
        for text in file if path.suffix == ".jsonl" else [file.read()]:
            json.loads(text)


def seconds(rounds: int, work, *arguments) -> float:
    times = []
    for _ in range(rounds):
        start = time.process_time()
        work(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def compare_speed(folder: Path, rounds: int) -> None:
    print("| File | MB/s | pyarrow, MB/s | Python's `json`, MB/s |\n|---|---|---|---|")
    for name, make_row, is_array in [
        ("Flat JSON Lines", flat, False),
        ("Chats with tool calls", chat, False),
        ("One array of flat objects", flat, True),
    ]:
        lines, path = lines_of(make_row), folder / ("a.json" if is_array else "a.jsonl")
        path.write_text("[" + ",\n".join(lines) + "]" if is_array else "\n".join(lines))
        size = path.stat().st_size / 1e6
        ours = size / seconds(rounds, read, rf.read_json if is_array else rf.read_jsonl, path)
        arrow = "refuses it"
        if make_row is flat and not is_array:
            arrow = f"{size / seconds(rounds, with_pyarrow, path):.0f}"
        python = size / seconds(rounds, with_python, path)
        print(f"| {name} | {ours:.0f} | {arrow} | {python:.0f} |")


def growth_row(name: str, few: float, many: float) -> str:
    ratio = judged(f"{many / few:.1f}", many / few <= MOST_GROWTH)
    return f"| {name} | {few:.2f} s | {many:.2f} s | {ratio} |"


def measure_growth(folder: Path, rounds: int) -> None:
    print(f"\n| Input | Small | Large | Ratio (target: {MOST_GROWTH} at most) |\n|---|---|---|---|")
    rng, small, times = random.Random(0), folder / "small", []
    small.mkdir()
    for start, stop in zip((0, *FILES), FILES, strict=False):
        for number in range(start, stop):
            (small / f"{number}.jsonl").write_text(json.dumps(flat(rng)) + "\n")
        times.append(seconds(1, read, rf.read_jsonl, small))
    plan = ChunkPlan(rf.read_jsonl(small)._recipe)
    tasks = sum(len(plan.loads(0, window, False)) for window in range(len(plan.windows(0))))
    print(growth_row(f"{FILES[0]:,} files of one line, then {FILES[1]:,} in {tasks} tasks", *times))
    path, times = folder / "wide.jsonl", []
    for keys in KEYS:
        rows = (
            {f"k{key:04}": rng.randrange(1000) for key in range(keys)} for _ in range(WIDE_ROWS)
        )
        path.write_text("\n".join(map(json.dumps, rows)))
        times.append(seconds(rounds, read, rf.read_jsonl, path))
    print(growth_row(f"{WIDE_ROWS:,} lines of {KEYS[0]:,} keys, then of {KEYS[1]:,}", *times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        compare_speed(Path(folder), rounds)
        measure_growth(Path(folder), rounds)


if __name__ == "__main__":
    main()
