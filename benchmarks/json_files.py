"""Reading JSON beside pyarrow and Python's `json`, and how the time grows with files and keys.

Each time is the CPU time of one process, from building the feed to the end of an epoch with no
readers, and the best of the rounds. The peers only parse, and make no batches.
"""

import json
import random
import tempfile
import time
from pathlib import Path

from measuring import IS_SMALL, parser_of
from pyarrow import json as arrow_json

import raydata_feed as rf

MEGABYTES, FILES, KEYS = (8, 10, (2, 20)) if IS_SMALL else (64, 100_000, (200, 2_000))
WIDE_ROWS = 1_000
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
    for name, make_row, is_array in [
        ("Flat JSON Lines", flat, False),
        ("Chats with tool calls", chat, False),
        ("One array of flat objects", flat, True),
    ]:
        lines, path = lines_of(make_row), folder / ("a.json" if is_array else "a.jsonl")
        path.write_text("[" + ",\n".join(lines) + "]" if is_array else "\n".join(lines))
        size = path.stat().st_size / 1e6
        ours = size / seconds(rounds, read, rf.read_json if is_array else rf.read_jsonl, path)
        arrow = "pyarrow refuses it"
        if make_row is flat and not is_array:
            arrow = f"pyarrow at {size / seconds(rounds, with_pyarrow, path):.0f}"
        python = size / seconds(rounds, with_python, path)
        print(f"- {name}: {ours:.0f} MB/s. Python's `json` parses it at {python:.0f}, and {arrow}.")


def measure_growth(folder: Path, rounds: int) -> None:
    rng, small, path, times = random.Random(0), folder / "small", folder / "wide.jsonl", []
    small.mkdir()
    for number in range(FILES):
        (small / f"{number}.jsonl").write_text(json.dumps(flat(rng)) + "\n")
    for keys in KEYS:
        rows = (
            {f"k{key:04}": rng.randrange(1000) for key in range(keys)} for _ in range(WIDE_ROWS)
        )
        path.write_text("\n".join(map(json.dumps, rows)))
        times.append(seconds(rounds, read, rf.read_jsonl, path))
    print(
        f"- {FILES:,} JSON files of one line take {seconds(1, read, rf.read_jsonl, small):.0f} s. "
        f"{WIDE_ROWS:,} lines take {times[0]:.2f} s with {KEYS[0]:,} keys each, and "
        f"{times[1]:.2f} s with {KEYS[1]:,}."
    )


def main() -> None:
    rounds = parser_of(__doc__, rounds=2).parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        compare_speed(Path(folder), rounds)
        measure_growth(Path(folder), rounds)


if __name__ == "__main__":
    main()
