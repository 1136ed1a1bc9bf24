"""A training loop whose teacher scores each batch, beside the student's step alone.

The teacher and the step each compute on one thread, and the step is sized to take as long as the
teacher does in the calling process. The ways take turns in one process, whose replica has loaded.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch
from measuring import IS_SMALL, parser_of, print_table, rounded, with_spread

import raydata_feed as rf

CLASSES, WIDTH, TOKENS, K = 8192, 512, 128, 50
ROWS = [1] if IS_SMALL else [2, 8]
STEPS = 2 if IS_SMALL else 6


def layers(count: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def load_teacher():
    model = torch.nn.Sequential(
        torch.nn.Embedding(CLASSES, WIDTH), layers(12), torch.nn.Linear(WIDTH, CLASSES)
    )
    return lambda batch: {"logits": model(batch["ids"])}


def teacher_of() -> rf.Teacher:
    outputs = {"logits": rf.TopK(K)}
    return rf.Teacher(
        load_teacher, "ids", version=1, outputs=outputs, framework="torch", num_cpus=1
    )


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - began) / repeats


def step_as_long_as(call: Callable[[], object], rows: int) -> tuple[Callable[[], None], float]:
    """Return a step of as many backward passes as take the time of that call, and that time."""
    student, inputs = layers(1), torch.randn(rows * TOKENS // 2, WIDTH)

    def one_pass() -> None:
        student(inputs).square().mean().backward()

    one_pass()
    pairs = [(seconds_of(call), seconds_of(one_pass, 30)) for _ in range(1 if IS_SMALL else 3)]
    seconds, pass_seconds = map(statistics.median, zip(*pairs, strict=True))

    def step() -> None:
        for _ in range(round(seconds / pass_seconds)):
            one_pass()

    return step, seconds


def overlapped(step: Callable[[], None], submit: Callable[[], Future]) -> float:
    """Return the seconds of a step in a loop that submits each batch one step before its use."""
    futures = deque([submit()])

    def iteration() -> None:
        futures.append(submit())
        futures.popleft().result()
        step()

    iteration()  # The first call has no step to overlap with.
    seconds = seconds_of(iteration, STEPS)
    futures.pop().result()
    return seconds


def compare(teacher: rf.Teacher, local: rf.Teacher, rows: int, rounds: int) -> list[str]:
    batch = {"ids": torch.randint(CLASSES, (rows, TOKENS))}

    def one_round() -> tuple[float, ...]:
        step, call = step_as_long_as(partial(local, batch), rows)
        alone, blocking = seconds_of(step, 3), seconds_of(lambda: (teacher(batch), step()))
        submitted = overlapped(step, partial(teacher.submit, batch))
        return alone * 1000, call * 1000, alone / blocking, alone / submitted

    teacher(batch), local(batch)
    steps, calls, *ratios = zip(*(one_round() for _ in range(rounds)), strict=True)
    times = (rounded(statistics.median(each)) for each in (steps, calls))
    return [f"{rows} of {TOKENS} tokens", *times, *map(with_spread, ratios)]


def main() -> None:
    args = parser_of(__doc__).parse_args()
    torch.set_num_threads(1)
    heads = ["Rows", "Step, ms", "Teacher, ms", "Ratio, `teacher(batch)`", "Ratio, `submit`"]
    with teacher_of() as teacher:
        print_table(heads, (compare(teacher, teacher_of(), rows, args.rounds) for rows in ROWS))


if __name__ == "__main__":
    main()
