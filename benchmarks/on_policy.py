"""A training loop whose teacher scores each batch, beside the student's step alone.

The teacher and the step each compute on one thread, and the step is sized to take as long as the
teacher does in the calling process. The ways take turns in one process, whose replica has loaded.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from measuring import IS_SMALL, parser_of, print_table, with_spread

import raydata_feed as rf

CLASSES, WIDTH, TOKENS, K = 8192, 512, 128, 50
ROWS = [1] if IS_SMALL else [2, 4]
STEPS = 2 if IS_SMALL else 8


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


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def step_as_long_as(call: Callable[[], object], rows: int) -> Callable[[], None]:
    """Return a step of as many forward and backward passes as take the time of that call."""
    student, inputs = layers(1), torch.randn(rows * TOKENS // 2, WIDTH)

    def step(passes: int) -> None:
        for _ in range(passes):
            student(inputs).square().mean().backward()

    ratios = [seconds_of(call) / seconds_of(partial(step, 30)) for _ in range(2 if IS_SMALL else 5)]
    return partial(step, round(30 * statistics.median(ratios)))


def loop(step: Callable[[], None], submit: Callable[[], object], ahead: int) -> float:
    """Return the seconds of the steps, each of which uses a batch from `ahead` steps earlier."""
    futures = deque(submit() for _ in range(ahead))
    for number in range(-ahead, STEPS):
        if number == 0:  # The first steps only fill the queue.
            began = time.perf_counter()
        futures.append(submit())
        futures.popleft().result()
        step()
    seconds = time.perf_counter() - began
    futures[-1].result()
    return seconds


def compare(teacher: rf.Teacher, local: rf.Teacher, rows: int, rounds: int) -> list[str]:
    batch = {"ids": torch.randint(CLASSES, (rows, TOKENS))}
    call, submit = partial(local, batch), partial(teacher.submit, batch)
    call(), submit().result()
    step = step_as_long_as(call, rows)
    ways = (
        lambda: seconds_of(lambda: [step() for _ in range(STEPS)]),
        lambda: seconds_of(lambda: [call() for _ in range(STEPS // 2)]) * 2,
        lambda: seconds_of(lambda: [(teacher(batch), step()) for _ in range(STEPS // 2)]) * 2,
        partial(loop, step, submit, 1),
        partial(loop, step, submit, 2),
    )
    runs = [[way() for way in ways] for _ in range(rounds)]
    steps, calls, *others = zip(*runs, strict=True)
    times = (f"{statistics.median(each) / STEPS * 1000:.0f}" for each in (steps, calls))
    ratios = ([alone / own for alone, own in zip(steps, each, strict=True)] for each in others)
    return [f"{rows} of {TOKENS} tokens", *times, *map(with_spread, ratios)]


def main() -> None:
    args = parser_of(__doc__).parse_args()
    torch.set_num_threads(1)
    heads = ["Rows", "Step, ms", "Teacher, ms", "Ratio, `teacher(batch)`"]
    heads += ["Ratio, `submit` 1 step ahead", "Ratio, 2 steps ahead"]
    with teacher_of() as teacher:
        print_table(heads, (compare(teacher, teacher_of(), rows, args.rounds) for rows in ROWS))


if __name__ == "__main__":
    main()
